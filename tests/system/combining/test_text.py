"""Each pair of features that the table allows for text runs on real ranks."""

import asyncio
import itertools
import operator
import os
import signal
from statistics import median

import pytest

from benchmarks.chaos.load import ask_all
from tests.everything import ADMIN, make_request
from tests.processes import node, router, serve, until
from tests.system.calls import later
from tests.system.combining.table import TABLE, allowed

PROPOSERS = {"N-grams": "ngram", "A draft model": "draft", "An MTP head": "mtp", "An EAGLE-3 head": "eagle"}
IN_EVERY_CASE = {"Quantized weights", "An FP8 cache", "LoRA adapters", "Grammars", "Pictures in", "Cache tiers"}
IN_EVERY_CASE |= {"A handoff", "Recovery"}
# A proposer, and the flags that split the prefill rank and the decode rank in two.
CASES = [
    ("An MTP head", "--tp --ep --pp", "--dp-attention --cp"),
    ("A draft model", "--dp-attention --cp", "--tp --ep --pp"),
    ("An MTP head", "--tp --ep --cp", "--tp --ep --pp"),
    ("A draft model", "--pp --dp-attention", "--dp-attention --cp"),
    ("N-grams", "--pp --cp", "--tp --ep --dp-attention"),
    ("N-grams", "--tp --ep --dp-attention", "--pp --cp"),
    ("An EAGLE-3 head", "--cp", "--tp --ep --dp-attention"),
    ("An EAGLE-3 head", "--dp-attention", "--cp"),
]
CASES_IN_CI = 2
NOISE = 0.001  # of a text's log-probabilities, at the median; a wrong block in its prompt moves them by 0.004
LOAD = [make_request(number, longest=32) for number in range(16)]


def test_every_pair_that_the_table_allows_for_text_has_a_case():
    def excludes(first, second):
        named = TABLE[first]["For text, not with"].split("; ")
        return second in named or ("Another proposer" in named and second in PROPOSERS)

    # Only a decode rank proposes.
    ranks = [{*prefill.split()} for _, prefill, _ in CASES] + [{name, *decode.split()} for name, _, decode in CASES]
    for pair in itertools.permutations(allowed("Text"), 2):
        assert any(set(pair) <= features | IN_EVERY_CASE for features in ranks) != excludes(*pair), pair


def ask(server):
    answers = asyncio.run(ask_all(server.url, LOAD, clients=len(LOAD)))
    assert not [error for error in answers if isinstance(error, str)]
    return answers


@pytest.fixture(scope="module")
def expected(everything):
    flags = "--ranks", "mixed=1", "--speculate", "off", "--kv-blocks", 256
    with serve(everything.model, *everything.weight_flags, *everything.access_flags, *flags) as server:
        return ask(server.started())


def assert_alike(answers, expected):
    """Sharding sums in another order, which may flip a token. The two texts then part."""
    gaps = []
    for answer, wanted in zip(answers, expected, strict=True):
        same = len(list(itertools.takewhile(bool, map(operator.eq, answer.tokens, wanted.tokens))))
        gaps.append([abs(a - b) for a, b in zip(answer.logprobs[:same], wanted.logprobs[:same], strict=True)])
    assert max(map(median, filter(None, gaps))) < NOISE
    assert sum(map(len, gaps)) > 0.8 * sum(len(each.tokens) for each in expected)


@pytest.mark.parametrize(
    ("proposer", "prefill", "decode"),
    [pytest.param(*case, marks=[pytest.mark.sweep] * (index >= CASES_IN_CI)) for index, case in enumerate(CASES)],
)
def test_text_features_work_at_once_through_the_death_of_both_ranks(
    everything, expected, faults, tmp_path, proposer, prefill, decode
):
    flags = *everything.weight_flags, *everything.proposer_flags(PROPOSERS[proposer]), "--max-batch", 16
    flags += "--kv-blocks", 256, "--max-batch-tokens", 96, "--kv-host-gib", 0.01, "--kv-dir", tmp_path
    prefill, decode = ([f"{flag}=2" for flag in layout.split()] for layout in (prefill, decode))
    with (
        node(everything.model, "prefill=1", *flags, *prefill) as prefill,
        node(everything.model, "decode=1", *flags, *decode, env=faults.env) as decode,
        router([prefill, decode], "--split", "always", *everything.access_flags) as server,
    ):
        server.key = ADMIN
        prefill.started(), decode.started(), server.started().until_ranks(2)
        assert_alike(ask(server), expected)
        assert server.metric("baton_handoff_seconds_count") >= len(LOAD)
        assert server.metric("baton_retries_total") == server.metric("baton_retries_total", cause="refused")
        assert decode.metric("baton_rank_spec_accepted_tokens_total") > 0

        until(lambda: any(tmp_path.rglob("*.kv")), "blocks have reached the files")
        with faults.planted("hold", at=6):
            answers = later(ask, server)
            faults.victim()
            for rank in server.ranks():
                os.kill(rank["pid"], signal.SIGKILL)
        assert_alike(answers(), expected)
        assert server.metric("baton_retries_total", cause="crash") > 0
        assert prefill.metric("baton_rank_tier_hit_tokens_total", tier="files") > 0
        assert not any(each.metric("baton_rank_tier_faults_total", cause="damaged") for each in (prefill, decode))
        server.until_idle()
