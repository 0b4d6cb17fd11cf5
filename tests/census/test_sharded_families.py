"""Four real processes, split in every way, compute what one does, and each keeps its share of that one's cache."""

from functools import partial

import pytest
from gguf import GGMLQuantizationType as Kind
from msgspec import structs
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from node.settings import LoraSettings, ModelSettings, Sharding, StartupError
from node.text.cache_share import CacheShare
from node.text.models.model import check_config, load_model
from node.text.models.transformers.stand_ins import LonePart
from tests.census.sharded import DEFAULTS, Job, difference, run, run_sharded
from tests.census.verdict import DEPLOYED, save_small
from tests.node.text.checkpoints import make_checkpoint
from tests.node.weights.gguf import files as gguf_files

TP, PP, BOTH = Sharding(tp=4), Sharding(pp=4), Sharding(tp=2, pp=2)
decoder = partial(
    make_checkpoint, num_hidden_layers=5, hidden_size=128, intermediate_size=250, num_attention_heads=8,
    num_key_value_heads=2,
)  # fmt: skip


def with_stacked_experts(folder):
    """As transformers holds them in memory, and some checkpoints on disk."""
    decoder(folder, "qwen3_moe")
    tensors = {name: each.clone() for name, each in AutoModelForCausalLM.from_pretrained(folder).state_dict().items()}
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, folder / "model.safetensors")


def as_gguf(path):
    model = gguf_files.make_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16, sliding_window=33)
    gguf_files.write(path, *gguf_files.convert(model, lambda name: Kind.MXFP4 if "exps" in name else Kind.Q8_0))


def small(model_type, **sizes):
    return partial(save_small, model_type=model_type, **sizes)


# Any other name is that of a family, whose small model has four heads and two KV heads.
MODELS = {
    "own llama2": partial(decoder, family="llama2"),
    "own llama": partial(decoder, family="llama"),
    "own qwen2": partial(decoder, family="qwen2"),
    "own uneven heads": partial(decoder, family="llama", num_attention_heads=6, num_key_value_heads=2, hidden_size=96),
    "own qwen3_moe": partial(decoder, family="qwen3_moe"),
    "own stacked experts": with_stacked_experts,
    "two heads": small("gpt_oss", num_attention_heads=2, num_key_value_heads=1, num_local_experts=6),
    "three latent heads": small("deepseek_v3", num_attention_heads=3, num_key_value_heads=3),
    "three recurrent heads": small("qwen3_5_text", linear_num_key_heads=3, linear_num_value_heads=6),
    "int4 gpt_oss": small("gpt_oss", intermediate_size=160),  # five groups of 32
    "gpt_oss.gguf": as_gguf,
    "adapted qwen3_next": small("qwen3_next"),
    "adapted two heads": small("phi3", num_attention_heads=2, num_key_value_heads=1),
}
CASES = [
    *((name, TP) for name in DEPLOYED),
    # Windows, per-layer inputs and shared KV, hybrids, latent attention, and a wrapper with towers.
    *((name, BOTH) for name in ["gpt_oss", "gemma4_text", "qwen3_next", "nemotron_h", "deepseek_v3", "qwen3_5_moe"]),
    # Fused projections, no plan, an MLP that looks across its channels, a plan in units of heads, and other mixers.
    *((name, TP) for name in ["phi3", "gpt2", "gemma3n_text", "minicpm5_moe", "kimi_linear", "jamba", "lfm2"]),
    ("zamba2", BOTH),  # its layers share weights, and read the embeddings
    ("two heads", Sharding(tp=4, ep=4)),
    ("three latent heads", TP),
    ("three recurrent heads", TP),
    ("int4 gpt_oss", TP),
    ("gpt_oss.gguf", Sharding(tp=4, ep=2)),
    ("adapted qwen3_next", BOTH),
    ("adapted two heads", TP),
    ("own llama2", BOTH),
    ("own llama", TP),
    ("own qwen2", PP),
    ("own uneven heads", TP),
    ("own qwen3_moe", Sharding(tp=2, ep=2, pp=2)),
    ("own qwen3_moe", Sharding(tp=4, ep=2)),
    ("own stacked experts", Sharding(tp=4, ep=2)),
]


def settings_of(name):
    # The reference kernels don't round a quantized layer's inputs, so the results can be compared.
    if name.endswith(".gguf"):
        return structs.replace(DEFAULTS, kernels="torch", dtype="float32")
    if name.startswith("adapted"):
        return structs.replace(DEFAULTS, lora=LoraSettings(slots=1, max_rank=4))
    if name.startswith("int4"):
        return structs.replace(DEFAULTS, quantization="int4", kernels="torch")
    return structs.replace(DEFAULTS, model_impl="baton", dtype="float32") if name.startswith("own") else DEFAULTS


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    for name in dict(CASES):
        MODELS.get(name, small(name))(root / name)
    return root


@pytest.fixture(scope="module")
def outcomes(root):
    jobs = [Job(root / name, sharding, settings_of(name)) for name, sharding in CASES]
    return dict(zip(CASES, run_sharded(jobs), strict=True))


@pytest.fixture(scope="module")
def wholes(root):
    return {name: run(root / name, settings_of(name)) for name in dict(CASES)}


@pytest.mark.parametrize(("name", "sharding"), CASES, ids=str)
def test_the_workers_give_the_unsharded_logits_and_cache_from_a_part_of_the_weights(outcomes, wholes, name, sharding):
    assert difference(wholes[name], outcomes[name, sharding]) is None
    # Every worker holds Gemma 3n's AltUp, LAuReL and per-layer projections, which are a third of its small model.
    most = 0.7 if name == "gemma3n_text" else 0.65
    assert max(each.weight_bytes for each in outcomes[name, sharding]) < most * wholes[name].weight_bytes


def test_an_adapter_changes_the_logits_that_are_compared(wholes):
    assert abs(wholes["adapted qwen3_next"].logits - wholes["qwen3_next"].logits).max() > 0.05


@pytest.mark.parametrize(
    ("name", "sharding", "share"),
    [("gpt_oss", BOTH, 1 / 4), ("nemotron_h", BOTH, 1 / 4), ("minimax_m2", TP, 1 / 2), ("qwen3_next", TP, 1 / 2)],
)
def test_a_worker_keeps_only_its_own_heads_and_states(outcomes, wholes, name, sharding, share):
    assert max(each.page_bytes for each in outcomes[name, sharding]) == share * wholes[name].page_bytes


@pytest.mark.parametrize(("name", "layers"), [("gpt_oss", 4), ("qwen3_5_text", 4), ("phi3", 3), ("gpt2", 3)])
def test_a_layer_takes_two_all_reduces_whatever_transformers_plans(outcomes, name, layers):
    assert outcomes[name, TP][0].sums == 1 + 2 * layers  # and one for the embedding


@pytest.mark.parametrize(
    ("name", "sharding", "cause"),
    [
        ("gemma2", Sharding(tp=2, ep=2), "--ep 2 is more than its 0 experts; --ep 1 would work"),
        ("gpt_oss", Sharding(tp=12, ep=12), "--ep 12 is more than its 8 experts; --ep 1, 2, 3, 4, 6 would work"),
        ("gpt_oss", Sharding(pp=5), "--pp 5 is more than its 4 layers; --pp 1 to 4 would work"),
        ("gemma4_text", PP, "--pp 4 is more than its 3 runs of layers that share KV; --pp 1 to 3 would work"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_would(root, name, sharding, cause):
    with pytest.raises(StartupError, match=cause):
        check_config(root / name, ModelSettings(), sharding)


@pytest.mark.parametrize(
    ("shard_layout", "replicas", "name"),
    [
        ("whole", 1, "fullx2-statex3-b16-0df74a98"),
        ("own", 1, "fullx1-statex3-b16-21271456-tp2"),
        ("own", 2, "fullx2-statex3-b16-0df74a98"),  # a copy between holders would give each worker the first's heads
    ],
)
def test_a_hybrid_under_tp_pairs_with_a_released_rank_that_is_unsharded_or_split(root, shard_layout, replicas, name):
    """The names are those that release c1b57ec gives."""
    settings = structs.replace(DEFAULTS, shard_layout=shard_layout)
    part = LonePart(Sharding(tp=2, dp_attention=replicas), 1)
    assert CacheShare.of(load_model(root / "qwen3_next", settings, "cpu", part)).layout == name
