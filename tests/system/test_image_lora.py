"""Adapters on a quantized, sharded image model, through the real commands."""

import json

import torch

from tests.node.diffusion.adapters import ATTENTION, kohya, save_diffusers, write
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import work
from tests.processes import serve
from tests.system.calls import draw, together


def test_adapters_from_flags_and_from_loads_draw_as_diffusers(painter, tmp_path):
    targets = {"unet": [*ATTENTION, "conv1"], "text_encoder": ["q_proj", "fc2"]}
    files = {name: save_diffusers(tmp_path / name, painter, targets, seed) for seed, name in enumerate(["ink", "oil"])}
    write(tmp_path / "dora.safetensors", kohya({"lora_unet_x": (8, 8)}) | {"lora_unet_x.dora_scale": torch.ones(8)})
    flags = ["--served-model-name", "painter", "--ranks", "mixed=1", "--cfg-parallel", 2, "--dtype", "float32"]
    flags += ["--quantization", "int8", "--lora", f"ink={files['ink']}", "--lora-dir", tmp_path, "--max-loras", 1]
    each, names = work(steps=3, guidance_scale=2.0), ["ink", "oil", "painter"]
    with serve(painter, *flags) as server:
        server.started()
        status, why = server.http("/v1/load_lora_adapter", {"lora_name": "oil", "lora_path": "dora.safetensors"})
        assert status == 400 and "DoRA" in why
        assert server.http("/v1/load_lora_adapter", {"lora_name": "oil", "lora_path": "oil"})[0] == 200
        assert sorted(model["id"] for model in json.loads(server.http("/v1/models")[1])["data"]) == names
        pictures = together(lambda name: draw(server, each, name), names)
        assert server.http("/v1/unload_lora_adapter", {"lora_name": "oil"})[0] == 200
        assert server.http("/v1/images/generations", {"model": "oil", "prompt": "a"})[0] == 404
        server.until_idle()
    expected = [reference(painter, each, lora=files.get(name)) for name in names]
    gaps = [[difference(picture, other) for other in expected] for picture in pictures]
    assert all(gap <= 4 if row == column else gap > 20 for row in range(3) for column, gap in enumerate(gaps[row])), (
        gaps
    )
