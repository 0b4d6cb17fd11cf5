"""A download may be cut short, or run in two processes at once."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest

from node.settings import StartupError
from node.weights.locate import locate
from tests.node.weights.gguf.hub import mock_hub
from tests.node.weights.gguf.test_locate import located

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
MODULES = [{"type": "Transformer", "path": ""}, {"type": "Dense", "path": "2_Dense"}]
TEXT = dict.fromkeys(("config.json", "tokenizer.json", *SHARDS), b"{}")
DENSE = {"modules.json": json.dumps(MODULES).encode(), "2_Dense/config.json": b"{}", "2_Dense/model.safetensors": b"-"}
INDEX = {"unet": ["diffusers", "UNet"], "scheduler": ["diffusers", "Scheduler"]}
PIPELINE = {"model_index.json": json.dumps(INDEX).encode(), "scheduler/scheduler_config.json": b"{}"}
PIPELINE |= {"unet/config.json": b"{}", "unet/diffusion_pytorch_model.safetensors": b"-"}


def test_two_nodes_at_once_complete_a_half_cached_model_and_fetch_each_file_once(tmp_path):
    files = {name: name.encode() for name in SHARDS} | {"config.json": b"{}", "tokenizer.json": b"{ }"}
    with mock_hub(files, tmp_path) as hub, ThreadPoolExecutor() as pool:
        whole = located(hub.env, "org/model")
        shard = tmp_path / "hub/models--org--model/snapshots" / hub.commit / SHARDS[1]
        for path in (shard.resolve(), shard):
            path.unlink()
        hub.downloads.clear()
        assert list(pool.map(located, [hub.env] * 2, ["org/model"] * 2)) == [whole, whole]
        assert hub.downloads == [SHARDS[1]]


@pytest.mark.parametrize(
    ("files", "lost", "named"),
    [
        (TEXT, SHARDS, "its weights"),
        (TEXT, SHARDS[1:], SHARDS[1]),
        (TEXT, ["tokenizer.json"], "its tokenizer"),
        (TEXT | DENSE, ["2_Dense/model.safetensors"], "the weights of 2_Dense"),
        (PIPELINE, ["unet/diffusion_pytorch_model.safetensors"], "the weights of unet"),
        (PIPELINE, ["scheduler/scheduler_config.json"], "scheduler/"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_without_the_hub_a_half_cached_model_is_refused_with_what_it_lacks(tmp_path, monkeypatch, files, lost, named):
    def unreachable(*args, **options):
        raise OSError("no network")

    def cache(names):
        for name in names:
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).write_bytes(files[name])

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--org--model/snapshots" / ("a" * 40)
    cache(files.keys() - lost)
    with pytest.raises(StartupError, match=f"only partly in the cache, which lacks {named}, .*no network"):
        locate("org/model", "a" * 40, with_code=False)
    cache(lost)
    assert locate("org/model", "a" * 40, with_code=False).folder == snapshot


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "It is an adapter"),
        (["params.json", "consolidated.safetensors"], "neither config.json nor model_index.json"),
        (["config.json", "pytorch_model.bin"], "has no safetensors weights"),
        (["config.json", "model.safetensors", "2_Dense/pytorch_model.bin"], "2_Dense has no safetensors weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_list_of_files_alone_can_refuse_a_model(monkeypatch, files, cause):
    info = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *args, **options: info)
    monkeypatch.delattr("node.weights.hub.downloading")
    with pytest.raises(StartupError, match=cause):
        locate("org/model", None, with_code=False)
