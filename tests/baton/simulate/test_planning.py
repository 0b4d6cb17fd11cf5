"""Plans from a model's config. The counts are checked against transformers' own models."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from typer.testing import CliRunner

from adapter.roles import Role
from baton.cli import app
from baton.simulate.costs import Costs, Rows
from baton.simulate.model import read_sizes
from baton.simulate.roofline import ARITHMETIC_SHARE, READ_SHARE, Worker, rank_costs
from baton.simulate.run import simulate
from baton.simulate.sizes import Gpu
from baton.trace import Record
from node.settings import ModelSettings, Sharding, StartupError
from node.text.models.model import check_config
from router.settings import DispatchSettings
from tests.census.small_models import small_config, small_model

H100 = Gpu(798e12, 3e12, 72 * 2**30, 50e9, 450e9, 8)
# Full widths with few layers, since a dry run takes time for each. transformers' defaults are the published sizes.
DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "dtype": "bfloat16"}
LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 8, "dtype": "bfloat16"}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return read_sizes(saved(tmp_path_factory.mktemp("deepseek"), DEEPSEEK), ModelSettings())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return read_sizes(saved(tmp_path_factory.mktemp("llama"), LLAMA), ModelSettings())


def costs_of(model, **sharding):
    return rank_costs(model, H100, 2**30, Costs(block_size=64, max_batch=1024, sharding=Sharding(**sharding)))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gpt_oss", "qwen3_next", "gemma2", "mixtral"])
def test_the_counts_are_those_of_transformers_model_on_the_meta_device(tmp_path, family):
    (config := small_config(family)).save_pretrained(tmp_path)
    sizes = read_sizes(tmp_path, ModelSettings())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert sizes.parameters == model.num_parameters()
    assert sizes.experts.parameters == sum(
        each.numel() for name, each in model.named_parameters() if ".experts." in name
    )

    with torch.no_grad():
        cache = small_model(family)(torch.zeros(1, 1, dtype=torch.long), use_cache=True).past_key_values
    kept = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    padding = 8 * 4 * config.num_hidden_layers if family == "deepseek_v3" else 0  # of 40 channels, to whole tiles
    assert sizes.token_bytes == sum(each.nbytes for each in kept if each is not None) + padding
    assert bool(sizes.state_bytes) == (family == "qwen3_next")


@pytest.mark.parametrize(
    ("stored", "flag", "bits"),
    [
        (None, "int4", (4.5, 4.5)),
        ({"quant_method": "fp8"}, "int4", (8, 8)),
        ({"quant_method": "awq", "bits": 4}, None, (4.5, 4.5)),
        ({"quant_method": "mxfp4"}, None, (16, 4.25)),
        ({"quant_algo": "NVFP4"}, None, (4.5, 4.5)),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}, None, (8, 8)),
    ],
)
def test_weights_have_the_bits_of_their_format(tmp_path, stored, flag, bits):
    config = small_config("mixtral", num_hidden_layers=1).to_dict() | {"quantization_config": stored}
    sizes = read_sizes(saved(tmp_path, config), ModelSettings(dtype="bfloat16", quantization=flag))
    assert (sizes.split.bits, sizes.experts.bits, sizes.head.bits) == (*bits, 16)


def test_each_flag_divides_what_it_says(deepseek, llama):
    def weights(**sharding):
        return Worker(deepseek, H100, Sharding(**sharding)).weight_bytes

    experts = 256 * 3 * 7168 * 2048 * 2
    assert weights() - weights(dp_attention=8) == weights() - weights(cp=8) == experts * 7 / 8
    assert weights() - weights(dp_attention=8, moe_dp=2) == experts * 3 / 4
    assert deepseek.token_bytes == 2 * 576 * 2

    def tokens(model, **sharding):
        return costs_of(model, **sharding).cache_tokens / costs_of(model).cache_tokens

    assert [tokens(deepseek, tp=8), tokens(deepseek, cp=2), tokens(deepseek, pp=2)] == pytest.approx([1, 2, 2], 0.01)
    assert [tokens(llama, tp=8), tokens(llama, tp=16), tokens(llama, dp_attention=4)] == pytest.approx([8, 8, 1], 0.01)


def test_a_lone_stream_waits_for_the_weights_that_it_picks_and_a_prompt_for_arithmetic(deepseek):
    active = deepseek.split.parameters + deepseek.whole.parameters + deepseek.experts.parameters * 8 / 256
    reading = 2 * (active + deepseek.head.parameters) / (READ_SHARE * H100.bandwidth)
    assert costs_of(deepseek).seconds_for([Rows(1, 0)]) == pytest.approx(reading, 0.02)

    everything = sum(each.nbytes for each in deepseek.weights) - deepseek.lookup.nbytes
    flops = 8192 * 2 * active + 2 * 8192**2 / 2 * 2 * 128 * (576 + 512)
    expected = flops / (ARITHMETIC_SHARE * H100.arithmetic) + everything / (READ_SHARE * H100.bandwidth)
    assert costs_of(deepseek).seconds_for([Rows(8192, 0)]) == pytest.approx(expected, 0.01)


@pytest.mark.parametrize(("sharding", "alone", "together"), [("pp", 1, 2.5), ("dp_attention", 1, 4), ("cp", 3, 3)])
def test_four_stages_or_replicas_add_throughput_and_only_stripes_speed_up_one_prompt(llama, sharding, alone, together):
    def gain(prompts):
        records, llama_ = [Record(0, 2000, 1, ())] * prompts, replace(llama, context_length=4096)
        one, four = (
            simulate([Role.MIXED], records, costs, DispatchSettings()).throughput
            for costs in (costs_of(llama_), costs_of(llama_, **{sharding: 4}))
        )
        return four / one

    assert 0.7 * alone < gain(1) < 1.35 * alone
    assert 0.75 * together < gain(16) < 4.2


def run(tmp_path, *flags):
    flags = ["--duration", "2", "--load", "4:500/8", "--output", tmp_path / "plan", *flags]
    return CliRunner().invoke(app, ["simulate", *map(str, flags)])


def test_a_plan_fits_its_gpus_and_a_node_would_start_with_its_flags(tmp_path):
    widths = {"hidden_size": 2**11, "head_dim": 16, "intermediate_size": 2**16}
    config = small_config("mixtral", num_hidden_layers=2, num_local_experts=4, **widths).to_dict()
    # 12 GiB of experts, in a file as Notepad saves it.
    (file := tmp_path / "my model.json").write_text(json.dumps(config, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    result = run(tmp_path, file, "--gpus", "8", "--gpu-memory-gib", 10)
    assert "my model.json has 3.22 billion parameters, 1.61 billion of them active, in 12 GiB" in result.output
    assert "Simulated: " in result.output and "is the smallest layout" in result.output
    layouts = json.loads((tmp_path / "plan.json").read_text())["layouts"]
    assert [list(each["ranks"]) for each in layouts][-2:] == [["prefill", "decode"], ["mixed"]]
    for layout in layouts:
        gpus = 0
        for role, ranks in layout["ranks"].items():
            words = ranks["flags"].replace("--", "").replace("-", "_").split()
            sharding = Sharding(**dict(zip(words[::2], map(int, words[1::2]), strict=True)))
            check_config(saved(tmp_path, config), ModelSettings(), sharding)
            assert sharding.workers > 1
            gpus += layout[role] * sharding.workers
        assert gpus == layout["gpus"] <= 8


def test_layouts_that_are_asked_for_are_compared_however_they_are_typed(tmp_path):
    flags = "--prefill-layout", "--tp 2  --pp=2", "--decode-layout", "TP = 2", "--decode-layout", "dp_attention=2,"
    assert run(tmp_path, saved(tmp_path, LLAMA), "--gpus", 6, *flags).exit_code == 0
    layouts = json.loads((tmp_path / "plan.json").read_text())["layouts"]
    found = [[ranks["flags"] for ranks in each["ranks"].values()] for each in layouts]
    assert found == [["--tp 2 --pp 2", "--tp 2"], ["--tp 2 --pp 2", "--dp-attention 2"]]


def test_a_layout_is_refused_in_a_nodes_own_words(tmp_path):
    with pytest.raises(StartupError) as refusal:
        check_config(saved(tmp_path, LLAMA), ModelSettings(), Sharding(pp=5))
    assert f"Error: {refusal.value}" in run(tmp_path, tmp_path, "--decode-layout", "pp=5").output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("MODEL --gpus 0", "--gpus takes numbers"),
        ("MODEL --gpus 1 --gpu-memory-gib 2", "--gpus 1 is too few for one rank"),
        ("MODEL --gpu-memory-gib 2 --decode-layout tp=1", "One GPU leaves no room for a cache"),
        ("MODEL --gpus 4 --decode-layout tp=4", "too few for a prefill rank and a decode rank"),
        ("MODEL --prefill-layout dp=2", "--prefill-layout takes sizes of"),
        ("MODEL --prefill-speed 100", "--prefill-speed goes with measured speeds"),
        ("MODEL --arithmetic nan", "--arithmetic"),
        ("--gpus 64", "--gpus needs a model"),
        ("--link-speed inf", "--link-speed"),
        ("--prefill-speed inf", "--prefill-speed"),
        ("./nowhere.json", "There is no file or folder"),
        ("BROKEN", "broken.json has no model_type"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, words):
    (tmp_path / "broken.json").write_text("{}")
    names = {"MODEL": saved(tmp_path, LLAMA), "BROKEN": tmp_path / "broken.json"}
    result = run(tmp_path, *(names.get(each, each) for each in flags.split()))
    assert result.exit_code in (1, 2) and words in result.output, result.output
