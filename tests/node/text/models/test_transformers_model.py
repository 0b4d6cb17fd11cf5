import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.models.olmo2 import modeling_olmo2

from adapter.work import TextWork
from node.settings import ModelSettings, Sharding, StartupError
from node.text.models.model import check_config
from tests.node.text.checkpoints import edit_config, make_checkpoint, save_tokenizer
from tests.node.text.driver import drive, generate, make_runner, own_logits

PROMPT = [(index * 37) % 250 + 3 for index in range(70)]
SIZES = {"vocab_size": 259, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_LIKE = {"intermediate_size": 40, "num_key_value_heads": 2, "max_position_embeddings": 128, "pad_token_id": 0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
# Windows are longer than the start-up check, so that only these tests see them.
FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 40},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 32},
    "phi3": LLAMA_LIKE | {"sliding_window": 33},
    "gemma": LLAMA_LIKE | {"head_dim": 16},
    "gemma3_text": LLAMA_LIKE
    | {"sliding_window": 33, "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 2.0},
    "olmo2": LLAMA_LIKE,
    "granite": LLAMA_LIKE | {"logits_scaling": 3.0, "attention_multiplier": 0.7, "embedding_multiplier": 2.0},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 4, "sliding_window": 33},
    "llama": LLAMA_LIKE | {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
}


def save(folder, model_type, auto=AutoModelForCausalLM, **fields):
    fields = SIZES | {"bos_token_id": 1, "eos_token_id": 2} | FAMILIES.get(model_type, {}) | fields
    model = auto.from_config(AutoConfig.for_model(model_type, **fields), attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = noise * parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else parameter.data + noise * 0.2
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def assert_scores_match(runner, model, tolerance=1e-4):
    """In chunks, beside another request, and on through decoding."""
    _, results = drive(runner, TextWork(PROMPT[::-2], 9), TextWork(PROMPT, 5, prompt_logprobs=0), chunk=19)
    output = [result.value.id for result in results if result.value]
    expected = own_logits(model, PROMPT + output[:-1]).log_softmax(1)
    scores = [score.logprob for result in results for score in result.prompt_scores]
    assert scores == pytest.approx(expected[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), abs=tolerance)
    decoded = expected[len(PROMPT) - 1 :]
    assert decoded[range(5), output].tolist() == pytest.approx(decoded.amax(1).tolist(), abs=tolerance)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_matches_transformers(tmp_path, model_type):
    model = save(tmp_path, model_type)
    runner = make_runner(tmp_path)
    assert "transformers' definition" in runner.summary
    assert_scores_match(runner, model)


def test_bfloat16_stays_near_float32(tmp_path):
    model = save(tmp_path, "gpt2")
    assert_scores_match(make_runner(tmp_path, dtype="bfloat16"), model, tolerance=0.1)


def test_published_gpt2_matches_generate_when_it_decodes_from_the_pages_alone():
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    runner = make_runner(folder)
    text = "In 1969, after  years of work, the first people to walk on the Moon came home, and they said that"
    prompt = Tokenizer.from_str(runner.card.tokenizer).encode(text).ids
    assert prompt == AutoTokenizer.from_pretrained(folder).encode(text)
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([prompt]), max_new_tokens=8)

    [first] = generate(runner, TextWork(prompt, 1), chunk=16)
    [rest] = generate(runner, TextWork(prompt, 8, output=first), start=len(prompt))
    assert prompt + first + rest == expected[0].tolist()
    assert (runner.card.context_length, runner.card.stop_tokens) == (1024, [50256])


def test_a_headless_checkpoint_embeds(tmp_path):
    hidden = save(tmp_path, "olmo2", AutoModel)(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    runner = make_runner(tmp_path)
    [results] = drive(runner, TextWork(PROMPT, 1, embed=True), chunk=32)
    assert results[-1].value.values == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-5)
    assert not runner.card.generates


def test_files_with_a_byte_order_mark_load(tmp_path):
    model = save(tmp_path, "gpt2")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_scores_match(make_runner(tmp_path), model)


def test_longrope_is_served_only_below_the_length_at_which_it_changes(tmp_path):
    model = save(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=96)
    with pytest.raises(StartupError, match=r"longrope.*--max-model-len 96"):
        make_runner(tmp_path)
    assert_scores_match(make_runner(tmp_path, max_model_len=96), model)


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\)"),
        ({"model_type": "big_bird"}, "an encoder of a kind"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "llava", "text_config": {"quantization_config": {"quant_method": "eetq"}}}, "quantized"),
        ({"model_type": "deepseek_v32"}, "sparse attention"),
        ({"model_type": "xglm"}, "AttentionInterface"),
        ({"model_type": "doge"}, "mask is neither causal nor a sliding window"),
        ({"model_type": "minimax"}, "mixes tokens in a way of its own"),
        ({"model_type": "pegasus", "is_encoder_decoder": False}, "ignores the positions"),
        ({"model_type": "bloom"}, "ALiBi"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "llama4_text"}, "chunked attention"),
        ({"model_type": "qwen3", "is_causal": False}, "bidirectional"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "llama", "hidden_size": "wide"}, r"config\.json"),
        ({"model_type": "unheard_of"}, "unheard_of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_served_is_refused_before_its_weights_are_read(tmp_path, config, why):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(StartupError) as refusal:
        make_runner(tmp_path)
    refusal.value.args = (str(refusal.value).replace(str(tmp_path), ""),)  # the folder is named after this test
    refusal.match(why)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_5_moe", "gpt_oss", "gemma4", "nemotron_h"])
def test_a_config_of_full_size_is_accepted_without_its_weights(tmp_path, model_type):
    fewer_layers = {"num_hidden_layers": 5} if model_type == "deepseek_v3" else {}  # the last 58 are all alike
    AutoConfig.for_model(model_type, **fewer_layers).save_pretrained(tmp_path)
    check_config(tmp_path, ModelSettings(), Sharding(tp=2, pp=4))


def test_a_model_whose_own_attention_does_more_than_it_says_fails_the_start_up_check(tmp_path, monkeypatch):
    save(tmp_path, "olmo2")
    attend = modeling_olmo2.eager_attention_forward
    monkeypatch.setattr(modeling_olmo2, "eager_attention_forward", lambda m, q, *a, **o: attend(m, 2 * q, *a, **o))
    with pytest.raises(StartupError, match="differ from its own"):
        make_runner(tmp_path)


def test_model_impl_chooses_whose_definition_runs(tmp_path):
    model = save(tmp_path / "llama", "llama", hidden_act="silu", rope_parameters={"rope_type": "default"})
    for choice, definition in {"auto": "baton", "baton": "baton", "transformers": "transformers"}.items():
        runner = make_runner(tmp_path / "llama", model_impl=choice)
        assert runner.model.definition == definition
        assert_scores_match(runner, model)
    save(tmp_path / "gpt2", "gpt2")
    with pytest.raises(StartupError, match=r"own decoder can't run this config\.json: model_type is 'gpt2'"):
        make_runner(tmp_path / "gpt2", model_impl="baton")


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"n_layer": 3}, r"are missing, such as transformer\.h\.2"),
        ({"n_layer": 1}, "not explain"),
        ({"n_embd": 8}, "Can't load the weights"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, fields, why):
    save(tmp_path, "gpt2")
    edit_config(tmp_path, **fields)
    with pytest.raises(StartupError, match=why):
        make_runner(tmp_path)


def test_pickled_weights_are_never_loaded(tmp_path):
    save(tmp_path, "gpt2")
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="Pickled"):
        make_runner(tmp_path)
    save_file({"unrelated": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        make_runner(tmp_path)


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, witness = tmp_path / "model", tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = save(folder, "olmo2")
    (folder / "homemade.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(witness)!r}).touch()\n"
        "class Config(transformers.Olmo2Config):\n    model_type = 'homemade'\n"
        "class HomemadeForCausalLM(transformers.Olmo2ForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.HomemadeForCausalLM"}
    edit_config(folder, model_type="homemade", auto_map=classes, architectures=["HomemadeForCausalLM"])
    with pytest.raises(StartupError, match="--trust-remote-code"):
        make_runner(folder)
    assert not witness.exists()
    assert_scores_match(make_runner(folder, trust_remote_code=True), model)
    assert witness.exists()


def test_a_refusal_of_a_checkpoints_own_code_points_to_transformers_definition(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = save(folder, "olmo2")
    (folder / "older.py").write_text(
        "import transformers\nclass OlderForCausalLM(transformers.Olmo2ForCausalLM):\n"
        "    def __init__(self, config):\n        raise KeyError('rope_theta')\n"
    )
    edit_config(folder, auto_map={"AutoModelForCausalLM": "older.OlderForCausalLM"})
    with pytest.raises(StartupError, match="try without --trust-remote-code"):
        make_runner(folder, trust_remote_code=True)
    assert_scores_match(make_runner(folder), model)


@pytest.mark.parametrize(("asked", "definition"), [("auto", "baton"), ("transformers", "transformers")])
def test_a_mistral_with_full_and_sliding_layers_matches_transformers(tmp_path, asked, definition):
    edit_config(make_checkpoint(tmp_path, "mistral"), layer_types=["full_attention", "sliding_attention"])
    runner = make_runner(tmp_path, model_impl=asked)
    assert runner.model.definition == definition
    assert_scores_match(runner, AutoModelForCausalLM.from_pretrained(tmp_path))
