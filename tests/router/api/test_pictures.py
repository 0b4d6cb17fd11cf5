"""Requests with pictures, up to the work that ranks would get."""

import asyncio
import io
from contextlib import closing

import pytest
from msgspec import structs
from PIL import Image

from adapter.vision import Expansion, PictureFormat
from router import limits
from router.tenant import Tenant
from tests.router.api import cards
from tests.router.api.gateway import Server, saying
from tests.router.api.test_picture_urls import host
from tests.router.api.wire import send

CHAT = "/v1/chat/completions"
TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<unk>' }}{% endfor %}"


def seeing(**settings):
    async def expand_picture(model, size):
        return PictureFormat("<unk>", 0, TEMPLATE), Expansion("<unk>" * 3, 3, 0)

    server = Server({"seer": cards.sentencepiece()}, **settings)
    gateway = server.gateway
    gateway.served["seer"] = structs.replace(gateway.served["seer"], processor="toy")
    gateway.script, gateway.expand_picture = saying("a b"), expand_picture
    return closing(server)


def png(size):
    Image.new("RGB", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def asking(url, **fields):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]} | fields


def inline(file):
    return "data:,%" + file.hex("%")


def test_each_api_takes_a_picture_from_a_listed_host():
    async def story():
        async with host(file := png((8, 6))) as listed:
            url = str(listed.make_url("/moved?to=/picture"))
            item = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
            message = {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": url}}]}
            bodies = {
                CHAT: asking(url),
                "/v1/responses": {"input": [item], "store": False},
                "/v1/messages": {"messages": [message], "max_tokens": 9},
            }
            with seeing(picture_hosts=(f"127.0.0.1:{listed.port}",)) as server:
                for path, body in [*bodies.items(), (CHAT, asking(inline(file)))]:
                    reply = await asyncio.to_thread(send, server, path, body)
                    assert reply.status == 200, reply.body
                first, *others = (request.work.pictures for request in server.gateway.requests)
            assert [(each.file, each.size) for each in first] == [(file, (8, 6))] and others == [first] * 3

    asyncio.run(story())


def test_only_a_body_that_may_have_pictures_may_be_larger(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    conversations = [CHAT, "/tokenize", "/v1/messages", "/v1/messages/count_tokens"]
    conversations += "/v1/responses", "/v1/responses/input_tokens"
    others = ["/v1/completions", "/v1/embeddings", "/detokenize", "/v1/images/generations"]
    with seeing() as server:
        assert [path for path in conversations + others if send(server, path, b" " * 101).status == 413] == others
        assert server.backend.conversation_limit(Tenant(models=frozenset({"another"}))) == 100


@pytest.mark.parametrize("size", [(501, 1), (2, 1001)])
def test_a_sliver_reaches_no_rank_whose_processor_would_scale_it_up(size):
    with seeing() as server:
        error = send(server, CHAT, asking(inline(png(size)))).error
    assert error["param"] == "messages[0].content[0].image_url" and "500 times the other" in error["message"]


def test_choices_multiply_pictures_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "SENT_PICTURE_BYTES", 2 * len(file := png((8, 6))))
    with seeing() as server:
        two, three = (send(server, CHAT, asking(inline(file), n=n)) for n in (2, 3))
    assert (two.status, three.status, three.error["param"]) == (200, 400, "n")
