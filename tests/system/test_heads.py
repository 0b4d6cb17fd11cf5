"""A head on real ranks."""

import json

import pytest

from tests.census.verdict import LONG
from tests.node.text.driver import own_logits
from tests.node.text.speculation.heads import Eagle, Mtp, save_target
from tests.processes import until
from tests.system.calls import stream, together
from tests.system.test_sharding import split


def test_a_head_is_accepted_on_a_sharded_rank_after_a_handoff_and_shows_in_the_metrics(tmp_path):
    model = save_target(tmp_path / "model", "llama", num_hidden_layers=8)
    Eagle(head := tmp_path / "head", model, "authors")
    with split(tmp_path / "model", ("--draft-model", head), ("--draft-model", head, "--tp", 2)) as server:
        tokens = stream(server, LONG, max_tokens=60, temperature=0)[0]
        assert tokens == own_logits(model, LONG + tokens[:-1])[len(LONG) - 1 :].argmax(1).tolist()
        assert server.metric("baton_handoff_seconds_count") == 1
        accepted = server.decode.metric("baton_rank_spec_accepted_tokens_total")
        assert 0 < accepted <= server.decode.metric("baton_rank_spec_proposed_tokens_total")
        until(lambda: server.metric("baton_payload_spec_acceptance_ratio", proposer="eagle"), "the router knows")
        shown = {rank["role"]: rank.get("speculation") for rank in json.loads(server.http("/status")[1])["ranks"]}
        assert (shown["prefill"], shown["decode"]["proposer"]) == (None, "eagle")


@pytest.mark.sweep
@pytest.mark.parametrize("proposer", ["mtp", "draft"])
def test_a_pipeline_accepts_proposals_with_several_steps_in_flight(tmp_path, proposer):
    if proposer == "mtp":
        model, flags = Mtp(tmp_path, "qwen3_5_text").target, ("--speculate", "mtp")
    else:
        model, flags = save_target(tmp_path, "llama"), ("--draft-model", tmp_path)
    prompts, flags = [LONG, LONG[::-2], LONG[5:6]], (*flags, "--pp", 2, "--max-batch-tokens", 48)
    with split(tmp_path, flags, flags) as server:
        answers = together(lambda prompt: stream(server, prompt, max_tokens=60, temperature=0)[0], prompts)
        for prompt, tokens in zip(prompts, answers, strict=True):
            assert tokens == own_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()
        assert (server.metric("baton_handoff_seconds_count"), server.metric("baton_retries_total")) == (3, 0)
        assert server.decode.metric("baton_rank_spec_accepted_tokens_total") > 0
