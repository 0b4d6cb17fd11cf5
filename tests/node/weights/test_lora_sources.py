"""Where adapters may come from: flags, allowed folders, and the hub."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from baton.options.lora import LoraOptions
from node.engine.lora_sources import check_base, with_loras_located
from node.settings import LoraSettings, NodeSettings, StartupError
from node.weights.checkpoint import Checkpoint
from node.weights.lora.config import CONFIG
from node.weights.lora.locate import WEIGHTS, locate_allowed_lora, locate_lora
from tests.node.weights.gguf.hub import mock_hub

FILES = {CONFIG: b'{"peft_type": "LORA", "r": 4, "rank_pattern": {"q_proj": 24}}', WEIGHTS: b"weights"}


def save(folder, files=FILES):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def settings(**flags):
    return LoraOptions(**flags).added_to(NodeSettings(source="base"))


@pytest.mark.parametrize(
    "given",
    [
        ["a=./x y", "b=org/name@v1,2"],
        [" a = ./x y, b=org/name@v1,2"],
        ["a=./x y b=org/name@v1,2", "a=./x y"],
        ['{"name": "a", "path": "./x y", "base_model_name": "base"}', "b=org/name@v1,2"],
    ],
)
def test_the_flag_and_its_variable_as_people_type_them(monkeypatch, given):
    expected = ("a", "./x y"), ("b", "org/name@v1,2")
    assert settings(lora=given).rank.model.lora.adapters == expected
    monkeypatch.setenv("BATON_LORA", "\r\n".join(given) + "\n")
    assert settings().rank.model.lora.adapters == expected


def test_a_folder_that_a_sweep_named_after_its_settings_is_one_path(tmp_path):
    folder = save(tmp_path / "lr=3e-4,r=8" / "final")
    assert settings(lora=[f"a={folder}"]).rank.model.lora.adapters == (("a", str(folder)),)


@pytest.mark.parametrize(
    ("given", "cause"),
    [(["./x"], "takes NAME=PATH"), (["a="], "takes NAME=PATH"), (["a=x", "a=y"], "both x and y"), (["base=x"], "base")],
)
def test_a_bad_flag_is_refused(given, cause):
    with pytest.raises(StartupError, match=cause):
        settings(lora=given)


def test_room_is_kept_for_what_the_flags_can_bring(tmp_path):
    given = [f"a={save(tmp_path / 'a')}"]
    assert settings().rank.model.lora is None
    own, more = (
        with_loras_located(settings(lora=given, **flags)).rank.model.lora for flags in ({}, {"lora_hub": ["o"]})
    )
    assert (own.slots, own.max_rank, more.slots, more.hub) == (1, 24, 8, ("o/*",))


def test_pickled_weights_are_never_loaded(tmp_path):
    with pytest.raises(StartupError, match="Pickled weights can run code"):
        locate_lora(str(save(tmp_path / "old", {CONFIG: b"{}", "adapter_model.bin": b""})))


def test_a_request_reaches_only_the_allowed_places(tmp_path):
    inside, outside = save(tmp_path / "allowed" / "team" / "a"), save(tmp_path / "allowed-not")
    (inside.parent / "link").symlink_to(outside)
    (save(inside.parent / "half", {CONFIG: b"{}"}) / WEIGHTS).symlink_to(outside / WEIGHTS)
    allowed = LoraSettings(folders=(str(tmp_path / "allowed"),), hub=("team/*",))
    for source in ("team/a", f"{inside}/", f"{inside}/{WEIGHTS}"):
        assert locate_allowed_lora(source, allowed).source == str(inside)
    for source in (
        str(outside),
        "../allowed-not",
        f"{inside.parent}/link",
        f"{inside.parent}/half",
        f"{inside.parent}/half/{CONFIG}",
        "teams/a",
        "~",
        "\0",
    ):
        with pytest.raises(StartupError, match="--lora-dir"):
            locate_allowed_lora(source, allowed)


def test_a_hub_name_is_pinned_to_its_commit_and_then_needs_no_network(tmp_path):
    script = """
import huggingface_hub
from node.settings import LoraSettings
from node.weights.lora.locate import locate_allowed_lora, locate_lora
print(source := locate_allowed_lora("Team/sql", LoraSettings(hub=("team/*",))).source)
print(file := locate_lora("Team/sql/v2/b[1].safetensors").source)
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(locate_lora(source).source, locate_lora(file).source)
"""
    others = ["optimizer.pt", f"checkpoint-5/{WEIGHTS}", "v2/a.safetensors", named := "v2/b[1].safetensors"]
    with mock_hub(FILES | {name: name.encode() for name in others}, tmp_path) as hub:
        lines = subprocess.check_output([sys.executable, "-c", script], env=os.environ | hub.env, text=True).split()
    assert lines == [f"Team/sql@{hub.commit}", f"Team/sql/{named}@{hub.commit}"] * 2
    assert sorted(hub.downloads) == [*sorted(FILES), named]


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["style.safetensors", "._style.safetensors", "README.md"], ["style.safetensors"]),
        (["pytorch_lora_weights.safetensors", "kohya.safetensors"], ["pytorch_lora_weights.safetensors"]),
        (["a_LOW.safetensors", "b_HighNoise.safetensors"], ["b_HighNoise.safetensors", "a_LOW.safetensors"]),
        (["high.safetensors", "flow.safetensors"], "several adapters. Add one's name to the path: flow.safetensors"),
        (["model.safetensors", "config.json"], "nor any other adapter's safetensors"),
        (["style.ckpt"], "Pickled"),
    ],
)
def test_which_files_of_a_folder_are_a_pipelines_adapter(tmp_path, names, chosen):
    folder = save(tmp_path / "a", dict.fromkeys(names, b""))
    if isinstance(chosen, str):
        with pytest.raises(StartupError, match=chosen):
            locate_lora(str(folder))
    else:
        assert [file.name for file in locate_lora(str(folder)).files] == chosen


def test_a_lone_file_tells_its_rank_and_may_not_lead_out_of_the_allowed_places(tmp_path):
    save_file({"x.lora_down.weight": np.ones((40, 64, 3, 3), np.float16)}, file := tmp_path / "style.safetensors")
    assert with_loras_located(settings(lora=[f"a={file}"])).rank.model.lora.max_rank == 40
    (save(tmp_path / "allowed" / "a", {}) / file.name).symlink_to(file)
    for source in ("a", f"a/{file.name}"):
        with pytest.raises(StartupError, match="--lora-dir"):
            locate_allowed_lora(source, LoraSettings(folders=(str(tmp_path / "allowed"),)))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StartupError, match=r"adapter a\. Can't read"):
        with_loras_located(settings(lora=[f"a={file}"]))


def test_an_adapter_beside_the_weights_is_pointed_out(tmp_path, caplog):
    folder = save(tmp_path / "both", FILES | {"config.json": b'{"model_type": "llama"}'})
    with caplog.at_level(logging.WARNING, "baton.engine"):
        check_base(NodeSettings(source=str(folder)), Checkpoint(folder))
    assert f"--lora NAME={folder}" in caplog.text


def test_a_text_model_takes_only_pefts_folders(tmp_path):
    folder = save(tmp_path / "llama", {"config.json": b'{"model_type": "llama"}', "style.safetensors": b""})
    with pytest.raises(StartupError, match="not an adapter that peft saved"):
        check_base(settings(lora=[f"a={folder}/style.safetensors"]), Checkpoint(folder))


def test_an_encoder_takes_no_adapter(tmp_path):
    folder = save(tmp_path / "bert", {"config.json": b'{"model_type": "bert"}'})
    with pytest.raises(StartupError, match="base is an encoder"):
        check_base(settings(lora=["a=x"]), Checkpoint(folder))
