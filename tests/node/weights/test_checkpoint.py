import json
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from node.diffusion.families import is_staged
from node.settings import StartupError
from node.weights.checkpoint import Checkpoint
from node.weights.download import files_to_fetch
from node.weights.locate import locate
from node.weights.pipeline_folder import PipelineFolder

WEIGHTS = {"a": np.arange(10_000, dtype=np.float32), "b": np.ones(3, np.float32)}
INDEX = {"_class_name": "SomePipeline", "unet": ["diffusers", "UNet"], "vae": ["diffusers", "Vae"]}


def save(folder, *shards, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors")
    return Checkpoint(folder)


def test_the_fingerprint_is_the_same_however_the_weights_were_saved(tmp_path):
    sharded = save(tmp_path / "sharded", {"b": WEIGHTS["b"]}, {"a": WEIGHTS["a"]}, transformers_version="9")
    assert sharded.fingerprint() == save(tmp_path / "whole", WEIGHTS).fingerprint()


def test_the_fingerprint_tells_a_fine_tune_and_another_config_apart(tmp_path):
    tuned = WEIGHTS | {"a": WEIGHTS["a"] + 0.01}
    found = save(tmp_path / "base", WEIGHTS), save(tmp_path / "tuned", tuned), save(tmp_path / "rope", WEIGHTS, rope=1)
    assert len({checkpoint.fingerprint() for checkpoint in found}) == 3


def test_the_checksum_shows_an_edit_that_the_fingerprint_samples_past(tmp_path):
    table = np.zeros((1000, 64), np.float32)
    before, copy = (save(tmp_path / name, {"embedding": table}) for name in ("before", "copy"))
    table[100, 3] = 1
    edited = save(tmp_path / "edited", {"embedding": table})
    assert edited.fingerprint() == before.fingerprint()
    assert edited.checksum() != before.checksum() == copy.checksum()


def test_a_pipelines_fingerprint_covers_each_of_its_parts(tmp_path):
    for name, vae in (("one", WEIGHTS), ("two", {"b": WEIGHTS["b"]})):
        save(tmp_path / name / "unet", WEIGHTS)
        save(tmp_path / name / "vae", vae)
        (tmp_path / name / "model_index.json").write_text(json.dumps(INDEX))
    one, two = (locate(str(tmp_path / name), None, with_code=False) for name in ("one", "two"))
    assert one.is_diffusion
    assert one.fingerprint() != two.fingerprint()
    before = one.fingerprint()
    save(tmp_path / "one/text_encoders", WEIGHTS)
    assert one.fingerprint() == before


@pytest.mark.parametrize(
    ("source", "revision", "cause"),
    [
        ("model/config.json", None, "is a file. Give the folder"),
        ("./modle", None, "There is no folder ./modle"),
        (".", None, "neither config.json nor model_index.json"),
        ("model", "main", "--revision picks a version on the hub"),
    ],
)
def test_a_wrong_path_is_explained(tmp_path, monkeypatch, source, revision, cause):
    save(tmp_path / "model", WEIGHTS)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=cause):
        locate(source, revision, with_code=False)


def test_without_the_hub_a_cached_model_is_used_and_another_is_explained(tmp_path, monkeypatch):
    def unreachable(*args, **options):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached = save(tmp_path / "models--org--cached/snapshots" / ("a" * 40), WEIGHTS)
    (cached.folder / "tokenizer.json").touch()
    assert locate("org/cached", "a" * 40, with_code=False) == cached
    with pytest.raises(StartupError, match=r"org/other is not a folder, and can't be downloaded.*no network"):
        locate("org/other", None, with_code=False)


def test_a_text_model_is_fetched_once_as_safetensors():
    wanted = ["config.json", "tokenizer.model", "chat_template.jinja", "1_Pooling/config.json", "model-1.safetensors"]
    wanted += ["additional_chat_templates/tool_use.jinja", "2_Dense/config.json", "2_Dense/model.safetensors"]
    unwanted = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "modeling.py", "README.md"]
    assert sorted(files_to_fetch(wanted + unwanted)) == sorted(wanted)


def test_each_part_of_a_pipeline_is_fetched_in_one_variant():
    name = "diffusion_pytorch_model"
    wanted = ["model_index.json", "unet/config.json", f"unet/{name}.safetensors", f"vae/{name}.fp16.safetensors"]
    unwanted = ["v1-5.safetensors", f"unet/{name}.fp16.safetensors", f"unet/{name}.non_ema.safetensors"]
    unwanted += ["text_encoders/t5.safetensors", "text_encoders/config.json"]
    assert sorted(files_to_fetch(wanted + unwanted, ["unet", "vae"])) == sorted(wanted)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [("model.safetensors", "download of org/cached failed: disk full"), ("model.bin", "unet of org/cached .* pickled")],
)
def test_a_download_that_cannot_finish_is_not_hidden_by_the_cache(tmp_path, monkeypatch, weights, cause):
    def full(*args, **options):
        raise OSError("disk full")

    index = save(tmp_path / "models--org--cached/snapshots" / ("a" * 40)).folder / "model_index.json"
    index.write_text(json.dumps(INDEX))
    info = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in (index.name, f"unet/{weights}")])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *args, **options: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args, **options: index)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", full)
    with pytest.raises(StartupError, match=cause):
        locate("org/cached", "a" * 40, with_code=False)


def test_only_a_known_pipeline_without_its_own_code_is_staged(tmp_path):
    save(tmp_path / "unet")
    found = []
    for name in ("SomePipeline", ["own", "FluxPipeline"], "FluxPipeline"):
        (tmp_path / "model_index.json").write_text(json.dumps(INDEX | {"_class_name": name, "unet": ["own", "Own"]}))
        found.append(is_staged(PipelineFolder(tmp_path)))
    (tmp_path / "unet/own.py").touch()
    assert [*found, is_staged(PipelineFolder(tmp_path))] == [False, False, True, False]


@pytest.mark.parametrize("source", ["~no-such-user/model", "~no-such-user/model:Q8_0", "./" + "x" * 300])
def test_a_path_that_the_system_cannot_look_up_is_no_folder(source):
    with pytest.raises(StartupError, match="There is no folder"):
        locate(source, None, with_code=False)
