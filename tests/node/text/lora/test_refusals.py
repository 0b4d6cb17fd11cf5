"""An adapter that Baton would not compute as peft does is refused, with the cause."""

import json
import re
import shutil

import pytest
import torch
from msgspec import structs

from node.settings import LoraSettings, ModelSettings, StartupError
from node.text.lora.fit import fit
from node.text.lora.library import pager_of, text_library
from node.text.models.model import load_model
from node.weights.lora.config import CONFIG, LoraConfig
from node.weights.lora.locate import WEIGHTS
from node.weights.lora.weights import read_lora
from tests.node.text.checkpoints import make_checkpoint
from tests.node.text.lora.adapters import edit_lora, make_lora

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def shapes(base):
    return pager_of(load_model(base, ModelSettings(lora=LoraSettings()), "cpu")).shapes


@pytest.fixture
def lora(tmp_path, adapters):
    return shutil.copytree(adapters[0], tmp_path / "lora")


def refusal(folder, shapes, max_rank=16):
    with pytest.raises(StartupError) as raised:
        fit(read_lora(folder), shapes, max_rank)
    return str(raised.value)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "replaces whole layers (modules_to_save is ['norm'])"),
        ({"lora_bias": True}, "has biases"),
        ({"bias": "all"}, "changes its base's biases"),
        ({"init_lora_weights": "pissa"}, "path_initial_model_for_weight_conversion"),
        ({"target_modules": ["lm_head"]}, "It adapts lm_head"),
        ({"target_modules": ["embed_tokens"]}, "can't adapt embeddings"),
        ({"r": 17}, "Its rank is 17, over the limit of 16. Give nodes --max-lora-rank 17."),
    ],
)
def test_what_peft_saves_with_a_feature_that_baton_lacks(tmp_path, base, shapes, config, cause):
    assert cause in refusal(make_lora(tmp_path, base, **{"target_modules": ["q_proj"]} | config), shapes)


@pytest.mark.parametrize(
    ("sizes", "evidence"),
    [
        ({"hidden_size": 48}, "down_proj has 100 inputs and 48 outputs, and this model's has 100 and 72"),
        ({"num_hidden_layers": 3}, "this model has no linear layer model.layers.2."),
        ({"num_hidden_layers": 1}, "it has no weights for model.layers.1."),
    ],
)
def test_an_adapter_for_another_base(tmp_path, shapes, sizes, evidence):
    other = make_checkpoint(tmp_path / "other", "qwen2", **sizes)
    why = refusal(make_lora(tmp_path / "lora", other, target_modules=["down_proj"]), shapes)
    assert why.startswith(f"It is for another base model ({other})") and evidence in why


@pytest.mark.parametrize(
    ("trained_on", "refused"),
    [
        ("meta-llama/Llama-3.1-8B", True),
        ("/home/me/hub/models--meta-llama--Llama-3.2-8B-Instruct/snapshots/1f/", True),
        ("meta-llama/Llama-3.1-8B-Instruct", False),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit", False),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", False),
        ("C:\\runs\\final", False),
    ],
)
def test_where_shapes_fit_the_hubs_names_tell_bases_apart(base, lora, trained_on, refused):
    served = "/hub/models--bartowski--Meta-Llama-3.1-8B-Instruct-GGUF/snapshots/9a/Llama-Q4_K_M.gguf"
    settings = LoraSettings(adapters=(("a", str(edit_lora(lora, base_model_name_or_path=trained_on))),))
    model = load_model(base, ModelSettings(lora=settings), "cpu")
    if refused:
        with pytest.raises(StartupError, match=r"adapter a\. It is for another base model .* --lora-any-base"):
            text_library(model, served, settings)
    assert text_library(model, served, structs.replace(settings, any_base=refused)).from_flags[0].name == "a"


def test_an_adapter_for_only_some_layers_is_for_this_base(tmp_path, base, shapes):
    lora = make_lora(tmp_path, base, target_modules=["v_proj"], layers_to_transform=0)
    assert list(fit(read_lora(lora), shapes, 8)) == ["layers.0.self_attn.v_proj"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_type": "IA3"}, "Its peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "Its task_type is 'SEQ_CLS'"),
        ({"alora_invocation_tokens": [5]}, "only after certain tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "such as experts"),
        ({"r": 8}, "gives it rank 8"),
        ({"r": 0}, "Expected `int` >= 1 - at `$.r`"),
        ({"lora_alpha": "high"}, "`$.lora_alpha`"),
        ({"rank_pattern": {"(": 2}}, "'(', which is no regular expression"),
        ({"target_modules": ["q_proj"]}, "which target_modules in adapter_config.json leaves out"),
    ],
)
def test_a_config_that_is_wrong(lora, shapes, fields, cause):
    assert cause in refusal(edit_lora(lora, **fields), shapes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{Q}.lora_B.weight"), "lacks lora_B of model.layers.0.self_attn.q_proj"),
        (lambda tensors: tensors[f"{Q}.lora_A.weight"][1].fill_(torch.nan), "NaN or infinite"),
        (lambda tensors: tensors.update({f"{Q}.lora_A.weight": torch.ones(16, 72).char()}), "are torch.int8"),
        (lambda tensors: tensors.update({f"{Q}.lora_A.other.weight": torch.ones(1)}), "several adapters' weights"),
        (dict.clear, "holds no tensors"),
    ],
)
def test_weights_that_are_wrong(lora, shapes, change, cause):
    assert cause in refusal(edit_lora(lora, change), shapes)


def test_a_pattern_for_each_layer_of_a_large_model_is_compiled_once(monkeypatch):
    paths, compiled, original = [f"layers.{number}.up_proj" for number in range(600)], [], re.compile
    config = LoraConfig(rank_pattern=dict.fromkeys(paths, 4))
    monkeypatch.setattr(re, "compile", lambda pattern: compiled.append(pattern) or original(pattern))
    assert [config.rank(f"model.{path}") for path in paths[-2:]] == [4, 4] and len(compiled) <= len(paths)


def test_a_file_that_is_cut_short(lora, shapes):
    (lora / WEIGHTS).write_bytes((lora / WEIGHTS).read_bytes()[:-9])
    assert refusal(lora, shapes).startswith(f"Can't read {lora / WEIGHTS}")


def test_the_digest_follows_what_an_adapter_computes_and_not_how_it_is_saved(lora):
    def keep_own_name(tensors):
        for key in list(tensors):
            tensors[key.replace(".weight", ".default.weight")] = tensors.pop(key)

    first = read_lora(lora)
    edit_lora(lora, keep_own_name, lora_dropout=0.3, r="16", lora_alpha=8.0, a_later_field=None)
    (lora / CONFIG).write_text(json.dumps(json.loads((lora / CONFIG).read_text()), indent=1), "utf-16")
    assert read_lora(lora).digest == first.digest
    (lora / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 16, "lora_alpha": 9}))
    assert read_lora(lora).digest != first.digest
    edit_lora(lora, lambda tensors: tensors[f"{Q}.lora_A.default.weight"][3, 5].add_(1), lora_alpha=8)
    assert read_lora(lora).digest != first.digest
