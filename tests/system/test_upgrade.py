"""A cluster upgrades pod by pod, so released routers and ranks must work beside today's, in every mix."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace

import pytest

from adapter.work import ImageWork
from node.rank.boot.loaded import card_id
from node.settings import ModelSettings
from node.text.card import read_card
from node.weights.checkpoint import Checkpoint
from node.weights.config_files import read_json
from tests.node.diffusion.pipelines import difference, reference
from tests.node.text.checkpoints import make_checkpoint, smollm_folder
from tests.processes import node, route_of, router
from tests.released import released_files
from tests.system.calls import draw, stream, together
from tests.system.test_sharding import PROMPTS, unsharded

RELEASE = "882137e"  # the first, which differs most from today's code
LATER_RELEASES = [*(pytest.param(commit, marks=pytest.mark.sweep) for commit in ("2ecb2bc", "c1b57ec")), "bb28f90"]
VERSIONS = ("released", "current")
PROMPT = "Once upon a time " * 10  # long enough for prefix hints


def running_the_code_in(folder):
    return {"cwd": folder, "env": {"PYTHONPATH": str(folder)}}


@pytest.fixture(scope="module")
def run_as(tmp_path_factory):
    """By version, the options that make a command run that version's code."""
    folder = released_files(RELEASE, tmp_path_factory.mktemp("released"))
    return {"released": running_the_code_in(folder), "current": {}}


@pytest.fixture(scope="module")
def text_ranks(run_as, tiny, tmp_path_factory):
    """The address of each version's prefill rank and decode rank."""
    flags = ("--served-model-name", "tiny", "--kernels", "torch", "--kv-blocks", 256)
    own = {"released": (), "current": ("--kv-host-gib", 0.1, "--kv-dir", tmp_path_factory.mktemp("kv"))}
    with ExitStack() as stack:
        nodes = {
            v: stack.enter_context(node(tiny, "prefill=1,decode=1", *flags, *own[v], **run_as[v])) for v in VERSIONS
        }
        yield {
            (version, role): SimpleNamespace(addresses=[address])
            for version, each in nodes.items()
            for role, address in zip(("prefill", "decode"), each.started().addresses, strict=True)
        }


@pytest.fixture(scope="module")
def expected(text_ranks):
    with router([text_ranks["current", "prefill"], text_ranks["current", "decode"]]) as server:
        return stream(server.started().until_ranks(2), PROMPT)


@pytest.mark.parametrize(("front", "prefill", "decode"), list(product(VERSIONS, repeat=3))[:-1])
def test_a_text_is_the_same_in_every_mix_of_versions(run_as, text_ranks, expected, front, prefill, decode):
    ranks = [text_ranks[prefill, "prefill"], text_ranks[decode, "decode"]]
    with router(ranks, "--split", "always", **run_as[front]) as server:
        server.started().until_ranks(2)
        assert ("express.c" in server.log) == (front == "released")  # which only that release mentions
        assert stream(server, PROMPT, priority=1) == expected
        # With nothing but text asked for, the released router would take its own fast paths.
        create = server.client().completions.create
        options = {"max_tokens": 40, "seed": 1, "temperature": 1.0, "extra_body": {"ignore_eos": True}}
        chunks = create(model="tiny", prompt=PROMPT, stream=True, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected[1]
        assert server.metric("baton_handoff_seconds_count") == 2
        assert server.metric("baton_cached_prompt_tokens_total") > 0
        assert server.metric("baton_retries_total") == 0
        server.until_idle()


@pytest.mark.parametrize("commit", LATER_RELEASES)
def test_a_later_release_hands_off_to_todays_ranks_and_back_under_either_router(
    text_ranks, expected, tiny, tmp_path, commit
):
    released = running_the_code_in(released_files(commit, tmp_path))
    flags = "--served-model-name", "tiny", "--kernels", "torch", "--kv-blocks", 256
    with node(tiny, "prefill=1,decode=1", *flags, **released) as old:
        prefill, decode = (SimpleNamespace(addresses=[address]) for address in old.started().addresses)
        pairs = [prefill, text_ranks["current", "decode"]], [text_ranks["current", "prefill"], decode]
        for ranks, front in zip(pairs, ({}, released), strict=True):
            with router(ranks, "--split", "always", **front) as server:
                assert stream(server.started().until_ranks(2), PROMPT) == expected
                assert (server.metric("baton_handoff_seconds_count"), server.metric("baton_retries_total")) == (1, 0)
                server.until_idle()


def test_released_routers_and_ranks_work_with_ranks_of_replicas_and_stripes(run_as, text_ranks, tiny):
    flags = "--served-model-name", "tiny", "--kv-blocks", 256, "--dp-attention", 2, "--cp", 2
    with node(tiny, "prefill=1,decode=1", *flags) as wide:
        prefill, decode = (SimpleNamespace(addresses=[address]) for address in wide.started().addresses)
        pairs = [prefill, text_ranks["released", "decode"]], [text_ranks["released", "prefill"], decode]
        for first, ranks in enumerate(pairs, 5):
            prompts = [[first, *prompt] for prompt in PROMPTS]
            with router(ranks, "--split", "always", **run_as["released"]) as server:
                server.started().until_ranks(2)
                answers = together(lambda prompt: stream(server, prompt, max_tokens=12, temperature=0)[0], prompts)
                assert answers == [unsharded(tiny, prompt) for prompt in prompts]
                assert (server.metric("baton_handoff_seconds_count"), server.metric("baton_retries_total")) == (3, 0)


def test_a_field_that_released_ranks_would_ignore_is_refused_until_there_are_new_ones(text_ranks):
    body = {"prompt": PROMPT, "allowed_token_ids": [70], "max_tokens": 3}
    with router([text_ranks["released", "prefill"], text_ranks["released", "decode"]]) as server:
        status, reply = server.started().until_ranks(2).http("/v1/completions", body)
        assert status == 400 and "supports `allowed_token_ids`. Upgrade" in reply
        new = [address for role in ("prefill", "decode") for address in text_ranks["current", role].addresses]
        assert server.http("/ranks", {"ports": [int(address.rpartition(":")[2]) for address in new]})[0] == 200
        server.until_ranks(4)
        assert {tuple(stream(server, PROMPT, max_tokens=3, allowed_token_ids=[70])[0]) for _ in range(4)} == {(70,) * 3}

        reset = json.loads(server.http("/reset_prefix_cache", {})[1])
        addresses = {rank["id"]: rank["address"] for rank in server.ranks()}
        assert not reset["success"]
        assert {addresses[rank["id"]] for rank in reset["ranks"] if rank["reset"]} == set(new)
        assert sum("older version" in (rank["note"] or "") for rank in reset["ranks"]) == 2


@pytest.mark.parametrize("front", VERSIONS)
def test_a_stream_moves_to_the_other_version_when_its_rank_is_killed(run_as, text_ranks, expected, front):
    with router(text_ranks.values(), "--split", "always", **run_as[front]) as server:
        create = server.started().until_ranks(4).client().completions.create
        extras = {"ignore_eos": True, "return_token_ids": True}
        with create(
            model="tiny", prompt=PROMPT, max_tokens=1500, seed=1, temperature=1.0, stream=True, extra_body=extras
        ) as chunks:
            (victim,) = server.ranks(id=route_of(chunks.response.headers)["decode"])
            ids = [token for _ in range(5) for token in next(chunks).choices[0].token_ids]
            os.kill(victim["pid"], signal.SIGKILL)
            ids += [token for chunk in chunks for token in chunk.choices[0].token_ids]
        assert len(ids) == 1500 and ids[:40] == expected[0]
        assert server.metric("baton_retries_total", cause="crash") == 1
        assert not any(rank["note"] for rank in server.ranks())


def test_an_image_passes_between_versions_in_both_directions(run_as, painter):
    flags, work = ("--served-model-name", "painter", "--dtype", "float32"), ImageWork("a cat", 64, 64, 4, seed=1)
    with (
        node(painter, "encode=1,vae=1", *flags, **run_as["released"]) as ends,
        node(painter, "denoise=1", *flags) as middle,
    ):
        for front in VERSIONS:
            with router([ends.started(), middle.started()], **run_as[front]) as server:
                assert difference(draw(server.started().until_ranks(3), work), reference(painter, work)) <= 2


def test_a_published_model_keeps_the_ids_by_which_ranks_pair(run_as):
    folder, model = smollm_folder(), {"context_length": 8192, "vocab_size": 49152, "hidden_size": 576, "has_head": True}
    script = f"""
from pathlib import Path
from types import SimpleNamespace
from node.checkpoint import Checkpoint
from node.loaded import card_id
from node.settings import ModelSettings
from node.text.card import read_card, read_json
folder = Path({str(folder)!r})
card = read_card(folder, read_json(folder / "config.json"), ModelSettings(), SimpleNamespace(**{model}))
print(card_id(card), Checkpoint(folder).fingerprint())
"""
    released = subprocess.check_output([sys.executable, "-c", script], cwd=run_as["released"]["cwd"], text=True)
    card = read_card(folder, read_json(folder / "config.json"), ModelSettings(), SimpleNamespace(**model))
    assert released.split() == [card_id(card), Checkpoint(folder).fingerprint()]


@pytest.mark.parametrize(("window_cache", "split"), [("window", "auto"), ("full", "always")])
def test_a_model_with_a_window_is_served_by_a_released_prefill_rank_and_a_new_decode_rank(
    run_as, tmp_path, window_cache, split
):
    """Released ranks keep every token, so the two pair only if the new one does too. If not, each works alone."""
    folder = make_checkpoint(tmp_path, "mistral")
    flags = ("--served-model-name", "tiny", "--kernels", "torch", "--kv-blocks", 64)
    with (
        node(folder, "prefill=1", *flags, **run_as["released"]) as old,
        node(folder, "decode=1", *flags, "--window-cache", window_cache) as new,
    ):
        for front in VERSIONS:
            with router([old.started(), new.started()], "--split", split, **run_as[front]) as server:
                given = stream(server.started().until_ranks(2), PROMPTS[1], max_tokens=12, temperature=0)[0]
                assert given == unsharded(folder, PROMPTS[1])
                assert server.metric("baton_handoff_seconds_count") == (window_cache == "full")
