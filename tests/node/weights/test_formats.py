"""Quantized safetensors give what their own tools dequantize them to."""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import weakref
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from node.linear.packer import Packer
from node.settings import ModelSettings, Sharding, StartupError
from node.text.models.model import check_config, load_model
from node.weights import rounding
from node.weights.formats.choice import open_source
from node.weights.quantized import Method, Quantized, Scheme, dense
from tests.census.verdict import save_small
from tests.node.text.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.node.text.driver import make_runner, own_logits
from tests.node.weights import quantizers
from tests.node.weights.quantizers import fp8, modelopt, mxfp4, scheme_of
from tests.node.weights.workers import EXACT, PROMPT, logits_of, work
from tests.processes import PATIENCE

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16, "num_hidden_layers": 1}
DENSE = partial(make_checkpoint, family="qwen2", **SIZES)  # some of its layers have biases
EXPERTS = partial(make_checkpoint, family="qwen3_moe", moe_intermediate_size=64, num_experts=4, **SIZES)
INT4, INT5, INT8, FP4, FP8 = map(Method, ("int4", "int5", "int8", "fp4", "fp8"))


def small(model_type, **fields):
    return partial(save_small, model_type=model_type, **fields)


def compressed(preset, pattern=quantizers.LINEAR, act_order=False, **weights):
    scheme = scheme_of(preset, **weights)
    return lambda folder: quantizers.compressed_tensors(folder, scheme, pattern=pattern, act_order=act_order)


def mixed(folder):
    quantizers.compressed_tensors(folder, scheme_of("W8A16", group_size=32), scheme_of("W4A16", group_size=64))


def stacked(folder):
    """As transformers holds experts in memory, and some checkpoints on disk."""
    model = AutoModelForCausalLM.from_pretrained(EXPERTS(folder))
    model.save_pretrained(folder, save_original_format=False)


def stacked_and_transposed(folder):
    """As Qwen3-VL's checkpoints hold their experts."""
    save_small(folder, "qwen3_vl_moe", moe_intermediate_size=96)

    def transpose(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            inputs = 64 if "gate_up" in name else 96
            tensors[name] = tensors[name].mT.contiguous() if tensors[name].shape[-1] == inputs else tensors[name]

    edit_tensors(folder, transpose)


BLOCKS = partial(fp8, pattern=rf"{quantizers.LINEAR}|_proj$", weight_block_size=(16, 32))
W4 = compressed("W4A16", group_size=16)
# The model, how it is quantized, and the scheme of its last down_proj. A dict holds auto-round's arguments.
FORMATS = {
    "fp8-tensor": (DENSE, compressed("FP8"), Scheme(FP8, 128, False)),
    "fp8-channel": (EXPERTS, compressed("FP8_DYNAMIC"), Scheme(FP8, 64, False)),
    "fp8-short-blocks": (DENSE, compressed("FP8_BLOCK", block_structure=[48, 48]), Scheme(FP8, 48, False)),
    "int8": (DENSE, compressed("W8A8"), Scheme(INT8, 128, False)),
    "int4": (EXPERTS, compressed("W4A16", group_size=32), Scheme(INT4, 32, False)),
    "int4-zeros": (DENSE, compressed("W4A16_ASYM", group_size=32), Scheme(INT4, 32, True)),
    "int4-act-order": (EXPERTS, compressed("W4A16_ASYM", act_order=True, group_size=16), Scheme(INT4, 16, True)),
    "int4-with-head": (DENSE, compressed("W4A16", r"proj\.weight|lm_head", group_size=32), Scheme(INT4, 32, False)),
    "int5": (DENSE, compressed("W5A16", group_size=32), Scheme(INT5, 32, False)),
    "int8-beside-int4": (DENSE, mixed, Scheme(INT4, 64, False)),
    "only-some-layers": (DENSE, compressed("W8A8", r"(q|up|down)_proj\.weight"), Scheme(INT8, 128, False)),
    "nvfp4": (EXPERTS, compressed("NVFP4"), Scheme(FP4, 16, False)),
    "mxfp4": (DENSE, compressed("MXFP4A16"), Scheme(FP4, 32, False)),
    "mxfp8": (DENSE, compressed("MXFP8A16"), Scheme(FP8, 32, False)),
    "blocks": (EXPERTS, BLOCKS, Scheme(FP8, 32, False)),
    "blocks-stacked": (stacked, BLOCKS, Scheme(FP8, 32, False)),
    "blocks-ue8m0": (DENSE, partial(BLOCKS, scale_fmt="ue8m0"), Scheme(FP8, 32, False)),
    "fp8-without-blocks": (DENSE, partial(fp8, weight_block_size=None), Scheme(FP8, 128, False)),
    "modelopt-fp8": (DENSE, partial(modelopt, algorithm="FP8"), Scheme(FP8, 128, False)),
    "modelopt-nvfp4": (EXPERTS, partial(modelopt, algorithm="NVFP4", beside=True), Scheme(FP4, 16, False)),
    "awq": (EXPERTS, {"format": "auto_awq", "sym": False}, Scheme(INT4, 32, True)),
    "gptq": (DENSE, {"format": "auto_gptq"}, Scheme(INT4, 32, False)),
    "gptq-8": (DENSE, {"format": "auto_gptq", "bits": 8, "group_size": -1}, Scheme(INT8, 128, False)),
    "gptq-3": (DENSE, {"format": "auto_gptq", "bits": 3, "sym": False}, Scheme(INT4, 32, True)),
    "gptq-act-order": (
        partial(DENSE, intermediate_size=64),
        {"format": "auto_gptq", "sym": False, "desc_act": True},
        Scheme(INT4, 32, True),
    ),
    "auto-round-v2-zeros": (DENSE, {"format": "auto_round", "bits": 2, "sym": False}, Scheme(INT4, 32, True)),
    "auto-round-mixed": (
        DENSE,
        {"format": "auto_round", "layer_config": {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}}},
        Scheme(INT8, 64, False),
    ),
}
FAMILIES = {
    "gpt-oss": (small("gpt_oss", intermediate_size=64, num_hidden_layers=2), mxfp4, Scheme(FP4, 32, False)),
    "deepseek-v3": (
        small("deepseek_v3", num_hidden_layers=2),
        partial(BLOCKS, weight_block_size=(8, 16)),
        Scheme(FP8, 16, False),
    ),
    "qwen3.5": (small("qwen3_5_moe", shared_expert_intermediate_size=64), compressed("NVFP4"), Scheme(FP4, 16, False)),
    "gemma3": (small("gemma3"), W4, Scheme(INT4, 16, False)),
    "gemma3n": (small("gemma3n_text"), W4, Scheme(INT4, 16, False)),  # a weight of its own ends in "output_scale"
    "qwen3-vl": (stacked_and_transposed, partial(BLOCKS, weight_block_size=(32, 32)), Scheme(FP8, 32, False)),
}
CASES = FORMATS | FAMILIES
SHARDED = [
    *((name, impl, 1) for name in ("int4-zeros", "fp8-short-blocks", "nvfp4") for impl in ("baton", "transformers")),
    *((name, "transformers", ep) for name in ("gpt-oss", "deepseek-v3") for ep in (1, 2)),
    ("blocks-stacked", "baton", 2),
    ("qwen3.5", "transformers", 2),
    ("gemma3", "transformers", 1),
]
ROUNDED_AGAIN = [("int4-act-order", impl, 1) for impl in ("baton", "transformers")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's folder, which is made when it is first wanted."""
    root = tmp_path_factory.mktemp("formats")

    @cache
    def auto_round_all():
        """Gives its exit status, so that a failure is not repeated for every test."""
        jobs = {name: (build, job) for name, (build, job, _) in CASES.items() if isinstance(job, dict)}
        arguments = {str(build(root / name)): {"group_size": 32} | job for name, (build, job) in jobs.items()}
        command = [sys.executable, "-m", "tests.node.weights.auto_rounded", json.dumps(arguments)]
        return subprocess.run(command, cwd=Path(__file__).parents[3]).returncode

    @cache
    def folder_of(name):
        build, quantize, _ = CASES[name]
        if isinstance(quantize, dict):
            assert auto_round_all() == 0
        else:
            build(root / name)
            quantize(root / name)
        return root / name

    return folder_of


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "model")


@pytest.fixture
def packed(monkeypatch):
    """The scheme, or else None, of each weight that the real back end is given."""
    schemes, begin = [], Packer.__init__

    def spy(packer, kernels, *arguments):
        begin(packer, kernels, *arguments)
        if kernels.name != "dry":
            pack = kernels.pack
            kernels.pack = lambda w, *a, **o: schemes.append((w.shape, getattr(w, "scheme", None))) or pack(w, *a, **o)

    monkeypatch.setattr(Packer, "__init__", spy)
    return schemes


@cache
def reference(folder):
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return own_logits(auto.from_pretrained(folder / "dequantized", attn_implementation="eager"), PROMPT)


def assert_close(logits, folder):
    torch.testing.assert_close(logits, reference(folder), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_a_reader_gives_the_tools_own_values_in_the_checkpoints_own_scheme(saved, name):
    source, expected = open_source(saved(name), sliced=False), load_file(saved(name) / "dequantized/model.safetensors")
    assert source.keys() == expected.keys()
    for key, stored in source.items():
        values = dense(stored.read()).float()
        assert stored.shape == expected[key].shape
        torch.testing.assert_close(values.mT if stored.transposed else values, expected[key], atol=1e-6, rtol=1e-6)
    last = max(key for key in source if re.search(r"down_proj(\.weight)?$", key))
    assert source[last].read().scheme == CASES[name][2]


@pytest.mark.parametrize(
    ("name", "impl"), [*((name, "baton") for name in FORMATS), *((name, "transformers") for name in CASES)]
)
def test_a_model_is_packed_as_it_is_stored_and_gives_transformers_logits(saved, packed, name, impl):
    model = load_model(saved(name), ModelSettings(model_impl=impl, **EXACT), "cpu")
    assert_close(logits_of(model), saved(name))
    assert CASES[name][2] in [scheme for _, scheme in packed]
    # Of the stacks, only latent attention's two are ever dequantized.
    assert sum(len(shape) == 3 and not scheme for shape, scheme in packed) == (4 if name == "deepseek-v3" else 0)
    assert packed[0][1] is None  # the embedding


@pytest.mark.parametrize("name", ["int4-act-order", "awq", "blocks", "gpt-oss", "deepseek-v3"])
def test_the_native_kernels_stay_near(saved, name):
    runner = make_runner(saved(name), max_model_len=128)
    errors = (logits_of(runner.model) - reference(saved(name))).norm(dim=1) / reference(saved(name)).norm(dim=1)
    assert errors.median() < 0.05


@pytest.fixture(scope="module")
def sharded(saved, tmp_path_factory):
    cases, meeting = SHARDED + ROUNDED_AGAIN, tmp_path_factory.mktemp("workers")
    jobs = [(saved(name), impl, ep) for name, impl, ep in cases]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pending = [pool.apply_async(work, (worker, meeting, jobs)) for worker in range(2)]
        first, _ = (each.get(PATIENCE) for each in pending)
    return dict(zip(cases, first, strict=True))


@pytest.mark.parametrize(("name", "impl", "ep"), SHARDED)
def test_two_workers_give_transformers_logits(saved, sharded, name, impl, ep):
    logits = sharded[name, impl, ep]
    assert not isinstance(logits, str), logits
    assert_close(torch.from_numpy(logits), saved(name))


def test_act_order_under_tensor_parallelism_costs_only_a_rounding_to_8_bits(saved, sharded):
    for case in ROUNDED_AGAIN:
        expected = reference(saved(case[0]))
        assert ((torch.from_numpy(sharded[case]) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.02


@pytest.mark.parametrize(
    ("model_type", "transposed"), [("gpt_oss", "experts"), ("deepseek_v3", "^$"), ("jamba", "^$"), ("gpt2", r"\.c_")]
)
def test_quantization_spares_routers_and_gives_the_vocabulary_8_bits(tmp_path, model_type, transposed):
    model = save_small(tmp_path, model_type)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not re.search(r"bias|conv1d|A_log|wpe|kv_b_proj|router|gate\.weight", name):
            by_output = weight.data.mT if re.search(transposed, name) else weight.data
            by_output.copy_(rounding.quantize(by_output, INT8 if len(weight) == 259 else INT4).dequantize())
    logits = logits_of(load_model(tmp_path, ModelSettings(quantization="int4", **EXACT), "cpu"))
    torch.testing.assert_close(logits, own_logits(model, PROMPT), atol=1e-3, rtol=0)


@pytest.mark.parametrize("impl", ["baton", "transformers"])
def test_quantization_of_a_quantized_checkpoint_changes_only_what_it_left_in_16_bits(saved, packed, impl):
    load_model(saved("int4-zeros"), ModelSettings(model_impl=impl, quantization="fp8", **EXACT), "cpu")
    assert {(shape[0] == 259, scheme.method) for shape, scheme in packed} == {(True, INT8), (False, INT4)}


def test_transformers_definition_holds_one_layer_unpacked_at_a_time(saved, monkeypatch):
    folder, alive, most, check = saved("qwen3.5"), weakref.WeakSet(), [], Quantized.__post_init__

    def count(weight):
        check(weight)
        alive.add(weight)
        most.append(sum(each.codes.numel() for each in alive))

    monkeypatch.setattr(Quantized, "__post_init__", count)
    load_model(folder, ModelSettings(**EXACT), "cpu")
    gate_up = 8 * 2 * 32 * 64
    assert gate_up <= max(most) <= 3 * gate_up and not alive


@pytest.mark.parametrize("impl", ["baton", "transformers"])
def test_the_biases_of_zeros_that_autogptq_added_are_ignored_and_no_others(saved, copy, impl):
    folder, settings, name = copy("gptq"), ModelSettings(model_impl=impl, **EXACT), "model.layers.0.mlp.up_proj.bias"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(128)}))
    assert_close(logits_of(load_model(folder, settings, "cpu")), saved("gptq"))
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(128)}))
    with pytest.raises(StartupError, match=r"not explain.*up_proj\.bias"):
        load_model(folder, settings, "cpu")


def test_gptqs_first_version_may_borrow_between_zeros(copy):
    folder, name = copy("auto-round-v2-zeros"), "model.layers.0.mlp.down_proj"
    edit_tensors(folder, lambda tensors: tensors[f"{name}.qzeros"].bitwise_and_(~0b11))
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 2, "group_size": 32, "format": "gptq_v2"})
    expected = open_source(folder, sliced=False)[f"{name}.weight"].read().dequantize()
    edit_tensors(folder, lambda tensors: tensors[f"{name}.qzeros"].sub_(0x5555_5555))
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 2, "group_size": 32})
    assert torch.equal(open_source(folder, sliced=False)[f"{name}.weight"].read().dequantize(), expected)


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, r"\(bitsandbytes\): Baton reads only auto-round, awq"),
        ({"load_in_4bit": True}, "does not name"),
        ("int4", "does not name"),
        ({"quant_method": "awq", "version": "gemv"}, "does not read 'gemv'"),
        ({"quant_method": "awq", "bits": 3}, "does not read 3"),
        ({"quant_method": "gptq"}, "missing required field `bits`"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:fake"}, "auto_round:fake"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "NVFP4_SVD"}}}, "'NVFP4_SVD'"),
        (group() | {"format": "marlin-24"}, "'marlin-24'"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, r"sparse \(sparse-24-bitmask\)"),
        (group() | {"transform_config": {"config_groups": {"R1": {}}}}, "rotated"),
        (group(type="float", num_bits=6), "float with 6 bits"),
        (group(type="codebook"), "'codebook'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_scheme_is_refused_from_the_config_alone(tmp_path, given, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": given}))
    with pytest.raises(StartupError, match=rf"config\.json says is quantized .*{cause}"):
        check_config(tmp_path, ModelSettings(), Sharding())


def test_schemes_that_are_declared_elsewhere_are_refused_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization": {"bits": 4}}))
    with pytest.raises(StartupError, match=r"\(MLX\)"):
        check_config(tmp_path, ModelSettings(), Sharding())
    edit_config(tmp_path, "quantization")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(StartupError, match=r"hf_quant_config\.json says.*'W4A16_AWQ'"):
        check_config(tmp_path, ModelSettings(), Sharding())


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("int4", "weight_scale", None, "weight_scale is missing"),
        ("int4", "weight_scale", lambda x: x[:, :1], r"weight_scale \(64, 1\) do not fit"),
        ("int4", "weight_scale", lambda x: x / 0, "not finite"),
        ("int4", "weight_shape", lambda x: x * 2, "do not fit"),
        ("int4", "weight_packed", lambda x: x.float(), "is F32, not I32 or U8"),
        ("int4-zeros", "weight_zero_point", None, "do not fit"),
        ("int4-act-order", "weight_g_idx", lambda x: x // 2, "16 inputs in each group"),
        ("nvfp4", "weight_global_scale", None, "do not fit"),
        ("blocks", "weight_scale_inv", None, "scales are missing"),
        ("blocks", "weight_scale_inv", lambda x: x.T, "do not fit"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("awq", "qzeros", lambda x: x[:1], "do not fit"),
        ("gptq", "qweight", lambda x: x[1:], "do not fit"),
        ("gptq-act-order", "g_idx", None, "desc_act calls for"),
        ("gpt-oss", "scales", lambda x: x[1:], "do not fit"),
        ("gpt-oss", "scales", lambda x: x | 255, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layer_whose_tensors_disagree_is_named_with_its_file(copy, name, ending, change, cause):
    def damage(tensors):
        old = tensors.pop(key := max(key for key in tensors if re.search(f"down_proj.{ending}$", key)))
        tensors.update({key: change(old).contiguous()} if change else {})

    edit_tensors(folder := copy(name), damage)
    with pytest.raises(StartupError, match=rf"down_proj\S* in \S*model\.safetensors: .*{cause}"):
        load_model(folder, ModelSettings(**EXACT), "cpu")


@pytest.mark.parametrize("impl", ["baton", "transformers"])
def test_a_quantized_file_is_refused_if_it_is_cut_off_or_its_config_is_not_its_own(copy, impl):
    folder, settings = copy("blocks"), ModelSettings(model_impl=impl, **EXACT)
    edit_config(folder, moe_intermediate_size=32)
    with pytest.raises(StartupError, match=r"has shape .* but the config implies"):
        load_model(folder, settings, "cpu")
    edit_config(folder, "quantization_config", moe_intermediate_size=64)
    with pytest.raises(StartupError, match=r"is F8_E4M3|not explain"):
        load_model(folder, settings, "cpu")
    os.truncate(folder / "model.safetensors", 50_000)
    with pytest.raises(StartupError, match=r"model\.safetensors.*Download"):
        load_model(folder, settings, "cpu")


def rewrite_config(folder, *dropped):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {*dropped}}))


@pytest.mark.parametrize("impl", ["baton", "transformers"])
def test_a_quantized_checkpoint_that_names_no_dtype_runs_in_bfloat16(copy, impl):
    rewrite_config(folder := copy("int8"), "dtype", "torch_dtype")
    assert load_model(folder, ModelSettings(model_impl=impl), "cpu").dtype == torch.bfloat16


def test_packed_tensors_with_no_quantization_config_are_named_as_the_cause(copy):
    rewrite_config(folder := copy("int4"), "quantization_config")
    with pytest.raises(StartupError, match=r"is quantized, but config\.json has no quantization_config"):
        load_model(folder, ModelSettings(), "cpu")
