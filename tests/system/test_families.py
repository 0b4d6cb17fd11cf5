"""Each deployed family, on real ranks: split, in a batch, over turns of a conversation, and through a kill."""

import os
import signal

import pytest

from tests.census.verdict import DEPLOYED, LONG, PROMPTS, save_small
from tests.node.text.driver import own_logits
from tests.processes import serve
from tests.system.calls import later, stream, together
from tests.system.test_sharding import split

FLAGS = ("--model-impl", "transformers", "--max-batch-tokens", 48)
# Each has the kinds of cache and of layer of a family that CI runs here, and the census checks its tokens.
SWEPT = {"qwen3_5_text", "qwen3_next", "gemma2", "glm4_moe", "minimax_m2", "ministral3"}


def greedy(server, model, prompt, count=12):
    """The server's tokens, which must be transformers' own."""
    tokens = stream(server, prompt, max_tokens=count, temperature=0)[0]
    assert tokens == own_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()
    assert len(tokens) == count
    return tokens


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SWEPT)) for name in DEPLOYED]
)
def test_a_family_is_right_when_split_after_a_cache_hit_and_after_a_kill(tmp_path, faults, model_type):
    model = save_small(tmp_path, model_type)
    flags = ("--served-model-name", "tiny", "--ranks", "prefill=1,decode=1", "--split", "always", *FLAGS)
    with serve(tmp_path, *flags, env=faults.env) as server:
        server.started()
        together(lambda prompt: greedy(server, model, prompt), PROMPTS[1:3])
        history = LONG + greedy(server, model, LONG, 60)
        assert server.metric("baton_handoff_seconds_count") == 3

        # A hybrid's next turn resumes from the rank that decoded. With full attention alone, so short an answer is
        # quicker to compute again.
        reused = history if server.ranks()[0]["payload"]["cache_groups"] else LONG
        before = server.metric("baton_cached_prompt_tokens_total")
        greedy(server, model, [*history, 5, 6, 7])
        assert server.metric("baton_cached_prompt_tokens_total") - before >= len(reused) - 16

        with faults.planted("hold", at=20):
            answer = later(greedy, server, model, LONG[::-1], 40)
            os.kill(faults.victim(), signal.SIGKILL)
            answer()
        assert server.metric("baton_retries_total", cause="crash") == 1
        server.until_idle()


@pytest.mark.parametrize(
    ("model_type", "prefill", "decode"),
    [("qwen3_next", "--tp=2", "--pp=2"), ("gemma2", "--pp=2", "--tp=1"), ("deepseek_v3", "--tp=1", "--tp=2")],
)
def test_sharded_ranks_hand_off_each_kind_of_cache(tmp_path, model_type, prefill, decode):
    model = save_small(tmp_path, model_type)
    # The reference kernels keep pages in another order than the native ones.
    sender, receiver = (prefill, *FLAGS), (decode, "--transport", "tcp", "--kernels", "torch", *FLAGS)
    with split(tmp_path, sender, receiver) as server:
        together(lambda prompt: greedy(server, model, prompt), PROMPTS)
        assert server.metric("baton_handoff_seconds_count") == len(PROMPTS)
        server.until_idle()
