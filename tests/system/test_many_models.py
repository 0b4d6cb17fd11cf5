"""One router in front of two text models and an image model, the last both staged and mixed."""

import asyncio
import io
import os
import signal
import urllib.request
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from PIL import Image

from adapter.work import ImageWork
from tests.node.diffusion.pipelines import difference, reference
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import node, route_of, router, until
from tests.system.calls import draw, later, pixels, stream, together

BATCH = [
    ImageWork("a red fox", 64, 64, 8, 1),
    ImageWork("a lighthouse", 64, 64, 5, 2, guidance_scale=3.0, negative_prompt="fog"),
    ImageWork("rain", 64, 64, 11, 3, guidance_scale=1.0),
    ImageWork("a wide field", 96, 48, 6, 4),
]


@pytest.fixture(scope="module")
def nodes(tiny, painter, faults, tmp_path_factory):
    other = make_checkpoint(tmp_path_factory.mktemp("other"), "qwen3")
    plans = [
        (tiny, "mixed=1", "tiny"),
        (other, "mixed=1", "other"),
        (painter, "encode=1,denoise=1,vae=1", "painter"),
        (painter, "mixed=1", "whole"),
    ]
    with ExitStack() as stack:
        yield [
            stack.enter_context(node(folder, ranks, "--served-model-name", name, "--dtype", "float32", env=faults.env))
            for folder, ranks, name in plans
        ]


@pytest.fixture(scope="module")
def cluster(nodes):
    with router(nodes, "--split", "always") as server:
        for each in nodes:
            each.started()
        yield server.started()


@pytest.fixture
def server(cluster):
    yield cluster.until_ranks(6)
    cluster.until_idle()


def png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return "picture.png", file.getvalue()


def test_one_router_serves_every_model_at_once(server, painter):
    assert {model.id for model in server.client().models.list()} == {"tiny", "other", "painter", "whole"}
    alone = [stream(server, model=name) for name in ("tiny", "other")]
    image = later(draw, server, BATCH[0])
    assert together(lambda name: stream(server, model=name), ("tiny", "other")) == alone
    assert alone[0] != alone[1]
    assert difference(image(), reference(painter, BATCH[0])) <= 2


def test_the_openai_package_drives_the_text_routes_streamed_whole_and_async(server):
    client, options = server.client(), {"model": "tiny", "max_tokens": 20, "seed": 1}
    messages = [{"role": "user", "content": "Hello"}]
    whole = client.chat.completions.create(messages=messages, **options).choices[0].message.content
    chunks = client.chat.completions.create(messages=messages, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""

    async def call():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="none") as client_:
            return await client_.chat.completions.create(messages=messages, **options)

    assert asyncio.run(call()).choices[0].message.content == whole
    assert client.models.retrieve("other").id == "other"
    assert len(client.embeddings.create(model="other", input="Hello").data[0].embedding) == 72
    tokens = client.post(f"{server.url}/tokenize", body={"model": "tiny", "prompt": "Hé"}, cast_to=object)["tokens"]
    text = client.post(f"{server.url}/detokenize", body={"model": "tiny", "tokens": tokens}, cast_to=object)
    assert (len(tokens), text["prompt"]) == (3, "Hé")


def test_the_wrong_model_is_refused_by_name(server):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        server.client().completions.create(model="huge", prompt="x")
    with pytest.raises(openai.APIStatusError, match="painter") as refusal:
        server.client().completions.create(model="painter", prompt="x")
    assert refusal.value.status_code < 500


@pytest.mark.parametrize(("model", "role"), [("painter", "denoise"), ("whole", "mixed")])
def test_each_image_of_a_mixed_batch_is_what_diffusers_draws_alone(server, faults, painter, model, role):
    with faults.planted("hold", at=2):
        images = [later(draw, server, BATCH[0], model)]
        faults.victim()
        images += [later(draw, server, work, model) for work in BATCH[1:]]
        until(lambda: server.ranks(model=model, role=role)[0]["payload"]["unhandled_request_num"] == 3, "the rest wait")
    for image, work in zip(images, BATCH, strict=True):
        assert difference(image(), reference(painter, work)) <= 2


def test_each_stage_runs_on_its_own_rank_and_image_i_has_seed_plus_i(server, painter):
    extras = {"seed": 7, "num_inference_steps": 3}
    raw = server.client().images.with_raw_response.generate(model="painter", prompt="a", n=2, extra_body=extras)
    assert route_of(raw.headers) == {rank["role"]: rank["id"] for rank in server.ranks(model="painter")}
    for image, seed in zip(raw.parse().data, (7, 8), strict=True):
        assert difference(pixels(image), reference(painter, ImageWork("a", 64, 64, 3, seed))) <= 2


@pytest.mark.parametrize("model", ["painter", "whole"])
@pytest.mark.parametrize("masked", [False, True])
def test_an_edit_is_what_diffusers_draws(server, painter, model, masked):
    picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    mask = np.full((64, 64, 4), 255, np.uint8)
    mask[16:48, :32, 3] = 0
    files = {"image": png(picture)} | ({"mask": png(mask)} if masked else {})
    extras = {"seed": 5, "num_inference_steps": 6, "strength": 0.7}
    reply = server.client().images.edit(model=model, prompt="a hat", extra_body=extras, **files)
    repaint = (255 - mask[..., 3]).tobytes() if masked else None
    work = ImageWork("a hat", 64, 64, 6, 5, image=picture.tobytes(), mask=repaint, strength=0.7)
    assert difference(pixels(reply.data[0]), reference(painter, work)) <= 2


def test_a_preview_arrives_while_the_image_is_still_being_denoised(server, faults, painter):
    extras = {"seed": 1, "num_inference_steps": 8}
    with faults.planted("hold", at=7):
        generate = server.client().images.generate
        events = generate(model="painter", prompt="a red fox", stream=True, partial_images=1, extra_body=extras)
        preview = next(events)
    (final,) = events
    assert (preview.type, final.type) == ("image_generation.partial_image", "image_generation.completed")
    assert difference(pixels(final), reference(painter, BATCH[0])) <= 2 < difference(pixels(preview), pixels(final))


def test_an_images_url_works_through_another_router(server, nodes, painter):
    extras = {"seed": 1, "num_inference_steps": 8}
    reply = server.client().images.generate(
        model="painter", prompt="a red fox", response_format="url", extra_body=extras
    )
    assert reply.data[0].url.startswith(server.url)
    with router(nodes) as second:
        url = reply.data[0].url.replace(server.url, second.started().until_ranks(6).url)
        with urllib.request.urlopen(url) as file:
            assert difference(np.asarray(Image.open(file)), reference(painter, BATCH[0])) <= 2


def test_an_image_goes_on_from_its_checkpoint_when_the_denoise_rank_is_killed(server, nodes, faults, painter):
    work = ImageWork("a red fox", 64, 64, 30, 1)
    with faults.planted("hold", at=22):
        image = later(draw, server, work)
        os.kill(faults.victim(), signal.SIGKILL)
    assert difference(image(), reference(painter, work)) <= 2
    assert 8 <= nodes[2].metric("baton_rank_denoise_steps_total", role="denoise") < 18  # by the new process
    assert nodes[2].metric("baton_node_rank_restarts_total") == 1
