"""Pictures on real ranks and through the real clients, against transformers' own answers."""

import json
import os
import re
import signal
from types import SimpleNamespace

import anthropic
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from node.weights.locate import locate
from tests.browser import chromium, give, png, send, tab
from tests.node.text.lora.adapters import make_lora, with_peft
from tests.node.text.vision.checkpoints import Reference, chat, data_url, picture, save_vision_model
from tests.node.text.vision.ranks import CONVERSATIONS
from tests.processes import node, route_of, router, serve, until
from tests.released import released_files
from tests.system.calls import later, stream, together

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NAME = ("--served-model-name", "tiny")
CAT, TALL = picture(1), picture(3, (90, 210))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Qwen3-VL has positions in three dimensions, and features for several layers."""
    folder = tmp_path_factory.mktemp("qwen3_vl")
    return folder, save_vision_model(folder, "qwen3_vl")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(*checkpoint)


@pytest.fixture(scope="module")
def ranks(checkpoint, faults):
    flags = (*NAME, "--max-batch-tokens", 24)
    with node(checkpoint[0], "encode=1,prefill=1,decode=1", *flags, env=faults.env) as ranks:
        yield ranks.started()


@pytest.fixture(scope="module")
def server(ranks, tmp_path_factory):
    with router([ranks], "--split", "always", "--store", tmp_path_factory.mktemp("store") / "store") as server:
        yield server.started().until_ranks(3)


def ask(server, *turns, tokens=8, model="tiny"):
    """The prompt's ids and the answer's, and the route."""
    extras = {"ignore_eos": True, "return_token_ids": True}
    reply = server.client().chat.completions.with_raw_response.create(
        model=model, messages=chat(*turns), max_tokens=tokens, temperature=0, extra_body=extras
    )
    body = json.loads(reply.text)
    [choice] = body["choices"]
    prompt = body.get("prompt_token_ids") or choice["prompt_token_ids"]
    assert body["usage"]["prompt_tokens"] == len(prompt)
    return (prompt, choice["token_ids"]), route_of(reply.headers)


def prompt_of(server, messages):
    status, reply = server.http("/tokenize", {"messages": messages})
    assert status == 200, reply
    return json.loads(reply)["tokens"]


def test_three_ranks_answer_as_transformers_over_turns_and_encode_each_picture_once(server, ranks, reference):
    assert server.client().models.retrieve("tiny").takes_pictures
    first = [["Compare", CAT, "with", TALL, "please"]]
    answer, route = ask(server, *first)
    assert answer == reference.answer(*first)[:2]
    assert list(route) == ["encode", "prefill", "decode"] and len(set(route.values())) == 3

    second = [*first, ["They differ."], [picture(4), CAT, "And these?"]]
    assert ask(server, *second)[0] == reference.answer(*second)[:2]
    assert server.metric("baton_cached_prompt_tokens_total") >= len(answer[0]) - 16
    assert ranks.metric("baton_rank_encoded_pictures_total", role="encode") == 3
    assert ranks.metric("baton_rank_encoded_pictures_total") == 3

    others = [[[picture(seed), "What?"]] for seed in range(5, 9)] + [[["Only text"]], [[picture(9, (3, 1)), "Tiny"]]]
    answers = together(lambda turns: ask(server, *turns)[0], others[:-1])
    assert answers == [reference.answer(*turns)[:2] for turns in others[:-1]]
    assert ask(server, *others[-1])[0][1]
    server.until_idle()


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])  # Gemma's pictures attend both ways
def test_replicas_and_stripes_answer_as_transformers(tmp_path, family):
    reference = Reference(tmp_path, save_vision_model(tmp_path, family))
    with serve(tmp_path, *NAME, "--ranks", "mixed=1", "--dp-attention", 2, "--cp", 2) as server:
        server.started()
        answers = together(lambda turns: ask(server, *turns)[0], CONVERSATIONS)
    assert answers == [reference.answer(*turns)[:2] for turns in CONVERSATIONS]


def test_the_three_apis_give_one_answer_and_one_count(server):
    client, url = server.client(), data_url(CAT)
    messages = chat([CAT, "What is it?"])
    told = client.chat.completions.create(model="tiny", messages=messages, max_tokens=6, temperature=0)
    expected = told.choices[0].message.content, told.usage.prompt_tokens
    assert len(prompt_of(server, messages)) == expected[1]

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is it?"}]
    given = {"model": "tiny", "input": [{"role": "user", "content": content}]}
    response = client.responses.create(**given, max_output_tokens=6, temperature=0)
    assert (response.output_text, response.usage.input_tokens) == expected
    assert client.responses.input_tokens.count(**given).input_tokens == expected[1]
    job = client.responses.create(**given, max_output_tokens=6, temperature=0, background=True)
    until(lambda: client.responses.retrieve(job.id).status == "incomplete", "the job has ended")
    assert client.responses.retrieve(job.id).output_text == expected[0]
    again = client.responses.create(model="tiny", input="More", previous_response_id=response.id, max_output_tokens=2)
    assert again.usage.input_tokens == len(prompt_of(server, chat([CAT, "What is it?"], [expected[0]], ["More"])))

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    given = {"model": "tiny", "messages": [{"role": "user", "content": blocks}]}
    with anthropic.Anthropic(base_url=server.url, api_key="none") as claude:
        message = claude.messages.create(**given, max_tokens=6, extra_body={"temperature": 0})
        assert message.content[0].text == expected[0]
        assert claude.messages.count_tokens(**given).input_tokens == expected[1]

        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]}
        counted = claude.messages.count_tokens(model="tiny", messages=[use, result]).input_tokens
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    items = [call, {"type": "function_call_output", "call_id": "1", "output": content}]
    assert client.responses.create(model="tiny", input=items, max_output_tokens=1).usage.input_tokens == counted
    assert counted > expected[1]


def test_the_playground_asks_about_pictures_over_turns(server):
    with chromium() as browser, tab(browser, server) as page:
        page.goto(server.url)
        expect(page.locator(".stage h3")).to_have_text(["Router", "encode", "prefill", "decode"])
        page.get_by_label("Max tokens").fill("3")
        for number, (event, colour) in enumerate([("paste", "red"), ("drop", "blue")]):
            give(page, event, png(f"{colour}.png", colour))
            expect(page.get_by_label(f"Remove {colour}.png")).to_be_visible()
            with page.expect_request("**/v1/chat/completions") as sent:
                send(page, "What is it?")
            expect(page.locator(".turn.model small").nth(number)).to_contain_text(re.compile("encode .+ → prefill"))
        asked = [[part["type"] for part in each["content"]] for each in sent.value.post_data_json["messages"][::2]]
        assert asked == [["image_url", "text"]] * 2
        expect(page.locator(".turn.user img")).to_have_count(2)


def test_text_that_spells_the_placeholder_stays_text(server, checkpoint):
    slot = checkpoint[1].config.image_token_id
    (plain, _), (spelt, _) = (ask(server, [text, CAT, text])[0] for text in ("x" * 13, "<|image_pad|>"))
    assert (len(spelt), spelt.count(slot)) == (len(plain), plain.count(slot))


def test_a_bad_picture_is_a_400_that_names_its_place(server):
    def refusal(path, body):
        status, reply = server.http(path, body)
        assert status == 400, reply
        return json.loads(reply)["error"]["message"]

    def chat_refusal(*urls, **fields):
        parts = [{"type": "text", "text": "Hi"}, *({"type": "image_url", "image_url": url} for url in urls)]
        return refusal("/v1/chat/completions", {"messages": [{"role": "user", "content": parts}]} | fields)

    good, place = data_url(CAT), "`messages[0].content[2].image_url` "
    assert chat_refusal(good, good[:400]).startswith(place + "is not a whole PNG")
    assert chat_refusal(good, "data:image/png;base64,?").startswith(place + "has data that is not base64")
    assert chat_refusal(good, None).startswith(place + "is required")
    assert chat_refusal(good, data_url(picture(1, (900, 2)))).startswith(place + "has 900x2 pixels, which this model")
    assert "--allowed-media-domains" in chat_refusal(server.url + "/health")
    assert "maximum context length is 512" in chat_refusal(*[good] * 20)
    assert "one picture too many" in chat_refusal(*[good] * 101)
    assert "can't cut a prompt with pictures" in chat_refusal(good, truncate_prompt_tokens=9)
    item = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    assert refusal("/v1/responses", {"input": [item]}).startswith("`input[0].content[0].image_url` is not")
    message = {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]}
    assert refusal("/v1/messages", {"messages": [message]}).startswith("`messages[0].content[0].source` is not")
    assert server.http(f"/ranks/{server.ranks(role='encode')[0]['id']}/role", {"role": "mixed"})[0] == 400


def test_a_released_router_serves_text_beside_an_encode_rank(server, ranks, tmp_path):
    released_files("c1b57ec", tmp_path)
    with router([ranks], "--store", tmp_path / "store", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}) as released:
        assert stream(released.started().until_ranks(2)) == stream(server)
        until(lambda: released.ranks(role="encode", state="unusable"), "it has set the encode rank aside")
        assert "Traceback" not in released.log


@pytest.mark.sweep
def test_a_released_rank_pairs_for_text_and_gets_no_picture(checkpoint, ranks, reference, tmp_path):
    released = {"cwd": released_files("c1b57ec", tmp_path), "env": {"PYTHONPATH": str(tmp_path)}}
    with node(checkpoint[0], "decode=1", *NAME, "--kernels", "torch", "--kv-blocks", 64, **released) as old:
        encode_and_prefill, decode = (
            SimpleNamespace(addresses=each) for each in (ranks.addresses[:2], ranks.addresses[2:])
        )
        with router([encode_and_prefill, old.started()], "--split", "always") as server:
            answer, route = ask(server.started().until_ranks(3), ["Only text"])
            assert answer == reference.answer(["Only text"])[:2] and route["decode"] != route["prefill"]
            status, reply = server.http("/v1/chat/completions", {"messages": chat([CAT, "What?"])})
            assert status == 400 and "No ready decode rank of tiny supports `image_url`" in reply
        with router([encode_and_prefill, decode, old], "--split", "always") as server:
            server.started().until_ranks(4)
            asked = [[picture(seed), "What?"] for seed in range(20, 26)]
            for turns, (answer, own) in zip(asked, together(lambda turns: ask(server, turns), asked), strict=True):
                assert answer == reference.answer(turns)[:2] and own["decode"] != route["decode"]


@pytest.mark.parametrize("role", ["encode", "decode"])
def test_an_answer_outlives_its_rank(server, reference, faults, role):
    turns = [picture(role), "Describe it"]
    prompt, tokens, _ = reference.answer(turns, tokens=20)
    with faults.planted("hold", at=-len(prompt) if role == "encode" else 10):
        answer = later(ask, server.until_ranks(3), turns, tokens=20)
        assert faults.victim() == server.ranks(role=role)[0]["payload"]["pid"]
        os.kill(faults.victim(), signal.SIGKILL)
        assert answer()[0] == (prompt, tokens)
    server.until_idle()


def test_a_sharded_rank_takes_pictures_with_an_adapter(checkpoint, reference, tmp_path):
    (folder, model), turns = checkpoint, ["Compare", CAT, "with", TALL]
    adapter = make_lora(tmp_path / "text", model, r=4, target_modules=r".*language_model.*\.(q_proj|down_proj)")
    adapted = with_peft(transformers.AutoModelForImageTextToText.from_pretrained(folder), adapter)
    in_tower = make_lora(tmp_path / "tower", model, r=4, target_modules=["q_proj", "qkv"])
    flags = ("--ranks", "encode=1,mixed=1", "--tp", 2, "--lora", f"tuned={adapter}", "--max-batch-tokens", 24)
    with serve(folder, *NAME, *flags, "--lora", f"tower={in_tower}") as server:
        plain, tuned = together(lambda name: ask(server.started(), turns, model=name)[0], ["tiny", "tuned"])
        status, reply = server.http("/v1/chat/completions", {"model": "tower", "messages": chat(turns)})
        assert status == 400 and "changes the vision tower" in reply
        assert ask(server, ["Only text"], model="tower")
    assert plain == reference.answer(turns)[:2] != tuned
    assert tuned == Reference(folder, adapted).answer(turns)[:2]


def test_smolvlm_gives_transformers_answer():
    folder, options = locate(SMOLVLM, None, with_code=False).folder, {"size": {"longest_edge": 512}}
    sign = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(sign).ellipse((80, 40, 240, 200), fill="red")
    turns = [sign, "What colour is the circle?"]
    flags = ("--ranks", "mixed=1", "--dtype", "float32", "--mm-processor-kwargs", json.dumps(options))
    with serve(SMOLVLM, *NAME, *flags, "--kv-blocks", 64) as server:
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        prompt, tokens, _ = Reference(folder, model, **options).answer(turns, tokens=4)
        assert ask(server.started(), turns, tokens=4)[0] == (prompt, tokens)
        assert "red" in server.http("/detokenize", {"tokens": tokens})[1].lower()
