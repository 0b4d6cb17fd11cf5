"""For an encoder, an image model and a video model: all the features that the table allows, at once."""

import json
import os
import signal

import numpy as np
import pytest
import transformers

from tests.node.diffusion.adapters import ATTENTION, save_diffusers, write
from tests.node.diffusion.modular.checkpoints import save_wan
from tests.node.diffusion.modular.test_packing import wan_lora
from tests.node.diffusion.pipelines import difference, save_qwen_image
from tests.node.diffusion.ranks import HEIGHT, WIDTH, work
from tests.node.text.encoder.test_model import save as save_encoder
from tests.processes import serve
from tests.system.calls import draw, later
from tests.system.combining.table import allowed
from tests.system.test_sharding import with_two_heads
from tests.system.test_videos import frames_of

FLAGS = "--served-model-name", "base", "--dtype", "float32", "--quantization", "int8"
STAGES = "--ranks", "encode=1,denoise=1,vae=1"


def test_the_cases_below_have_all_that_the_table_allows():
    assert set(allowed("Encoders")) == (encoder := {"Quantized weights", "Recovery"})
    assert set(allowed("Video")) == (video := encoder | {"LoRA adapters", "A handoff"})
    assert set(allowed("Images")) == video | {"--cp", "--cfg-parallel"}


def through_a_death(server, faults, call, *, at):
    with faults.planted("hold", at=at):
        answer = later(call, server)
        os.kill(faults.victim(), signal.SIGKILL)
    result = answer()
    assert server.metric("baton_retries_total", cause="crash") > 0
    server.until_idle()
    return result


@pytest.mark.sweep
def test_an_encoder(tmp_path, faults):
    def score(server):
        return json.loads(server.http("/v1/score", {"text_1": "a query", "text_2": ["one", "and another"]})[1])["data"]

    save_encoder(tmp_path, auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    with serve(tmp_path, *FLAGS, "--ranks", "mixed=2", env=faults.env) as server:
        expected = score(server.started())
        assert "int8 weights" in server.log and through_a_death(server, faults, score, at=0) == expected


@pytest.mark.sweep
def test_images(tmp_path, faults):
    def paint(server, model="ink"):
        return draw(server, work(steps=14, negative_prompt="blurry"), model)

    folder = with_two_heads(save_qwen_image(tmp_path / "base"))
    adapter = save_diffusers(tmp_path / "ink", folder, {"transformer": ATTENTION}, lora_alpha=24)
    flags = *FLAGS, "--lora", f"ink={adapter}"
    with (
        serve(folder, *flags, "--ranks", "mixed=1") as plain,
        serve(folder, *flags, *STAGES, "--cfg-parallel", 2, "--cp", 2, env=faults.env) as server,
    ):
        expected = paint(plain.started())
        made = through_a_death(server.started(), faults, paint, at=12)
        assert difference(made, expected) <= 2 and difference(made, paint(plain, "base")) > 6


@pytest.mark.sweep
def test_video(tmp_path, faults):
    def film(server, model="ink"):
        videos, extras = server.client().videos, {"seed": 1, "num_inference_steps": 14, "num_frames": 5}
        job = videos.create(model=model, prompt="a kite", size=f"{WIDTH}x{HEIGHT}", extra_body=extras)
        assert videos.poll(job.id, poll_interval_ms=20).status == "completed"
        return frames_of(videos.download_content(job.id).content)

    folder, adapter = save_wan(tmp_path / "base"), write(tmp_path / "ink.safetensors", wan_lora(0))
    flags = *FLAGS, "--lora", f"ink={adapter}"
    with (
        serve(folder, *flags, "--ranks", "mixed=1", "--store", tmp_path / "one") as plain,
        serve(folder, *flags, *STAGES, "--store", tmp_path / "other", env=faults.env) as server,
    ):
        expected, unadapted = film(plain.started()), film(plain, "base")
        made = through_a_death(server.started(), faults, film, at=12)
        assert np.abs(made - expected).mean() < np.abs(made - unadapted).mean() / 4
