"""Whole nodes and routers come and go while requests run."""

import signal
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.node.text.checkpoints import make_checkpoint
from tests.processes import free_ports, node, router, until
from tests.system.calls import later, stream, together

SEEDS = range(6)


def load(server):
    return together(lambda seed: stream(server, seed=seed, max_tokens=60), SEEDS)


@pytest.fixture(scope="module")
def steady(tiny, faults):
    with node(tiny, "mixed=1", "--served-model-name", "tiny", "--kv-blocks", 256, env=faults.env) as command:
        yield command.started()


@pytest.fixture(scope="module")
def expected(steady):
    with router([steady]) as server:
        return load(server.started().until_ranks(1))


@contextmanager
def terminated_under_load(leaving, steady, faults, at):
    """Gives a router, and its load's results. The steady node joins late, so that all the work is on the other."""
    with router([leaving], "--split", "always") as server:
        leaving.started()
        server.started().until_ranks(len(leaving.addresses))
        with ExitStack() as hold:
            hold.enter_context(faults.planted("hold", at=at))
            results = later(load, server)
            faults.victim()
            until(lambda: server.metric("baton_requests_running") == len(SEEDS), "the node has all the requests")
            assert server.http("/ranks", {"ports": [int(steady.addresses[0].rpartition(":")[2])]})[0] == 200
            server.until_ranks(len(leaving.addresses) + 1)
            leaving.process.terminate()
            yield server, results, hold.close
        assert leaving.wait() == 0
        assert server.metric("baton_retries_total") == server.metric("baton_retries_total", cause="draining")
        server.until_idle()


def test_a_node_with_sigterm_takes_nothing_new_and_finishes_a_handoff_under_way(tiny, steady, faults, expected):
    with (
        node(tiny, "prefill=1,decode=1", "--served-model-name", "tiny", env=faults.env) as leaving,
        terminated_under_load(leaving, steady, faults, at=0) as (server, results, release),
    ):
        until(lambda: len(server.ranks(state="draining")) == 2, "the ranks drain")
        assert leaving.http("/ready")[0] == 503
        assert stream(server, seed=0, max_tokens=60) == expected[0]
        release()
        assert results() == expected
        assert server.metric("baton_handoff_bytes_total") > 0


def test_a_node_whose_grace_period_is_over_moves_its_requests(tiny, steady, faults, expected):
    with (
        node(tiny, "mixed=1", "--served-model-name", "tiny", "--grace-period", 0, env=faults.env) as leaving,
        terminated_under_load(leaving, steady, faults, at=10) as (server, results, _),
    ):
        assert results() == expected
        assert server.metric("baton_retries_total") == len(SEEDS)


def test_a_router_with_sigterm_fails_ready_and_finishes_its_streams(steady, faults, expected):
    with router([steady]) as server:
        server.started().until_ranks(1)
        with faults.planted("hold", at=10):
            results = later(load, server)
            until(lambda: server.ranks()[0]["in_flight"] == len(SEEDS), "the requests run")
            server.process.terminate()
            until(lambda: server.http("/ready")[0] == 503, "/ready fails")
            assert server.http("/health")[0] == 200
            assert server.http("/v1/completions", {"prompt": "x"})[0] == 503
        assert results() == expected
        assert server.wait() == 0


def test_ranks_drop_the_work_of_a_dead_router_and_a_new_one_needs_no_state(steady, faults, expected):
    with router([steady]) as first, router([steady]) as second:
        first.started().until_ranks(1)
        second.started().until_ranks(1)
        before = steady.metric("baton_rank_decode_tokens_total")
        with faults.planted("hold", at=10):
            orphan = later(stream, first, max_tokens=3000)
            faults.victim()
            first.process.send_signal(signal.SIGKILL)
            with pytest.raises(Exception, match=r"(?i)connection|incomplete"):
                orphan()
            # The step holds its blocks for as long as it lasts, but the request no longer counts as decoding.
            until(lambda: second.ranks()[0]["payload"]["decoding_request_num"] == 1, "the other router sees the work")
            until(lambda: second.ranks()[0]["payload"]["decoding_request_num"] == 0, "the lease runs out")
        second.until_idle()
        assert steady.metric("baton_rank_decode_tokens_total") - before == 10
        assert load(second) == expected


def test_a_node_registers_with_routers_that_start_before_it_after_it_and_again(tiny, expected):
    early, late = free_ports(2)
    flags = ("--router", f"http://127.0.0.1:{early}/v1", "--router", f"127.0.0.1:{late}")
    with ExitStack() as stack:
        server = stack.enter_context(router([], "--port", early)).started()
        assert (server.http("/health")[0], server.http("/ready")[0]) == (200, 503)
        with pytest.raises(openai.InternalServerError, match="503"):
            stream(server)
        joining = stack.enter_context(node(tiny, "mixed=1", "--served-model-name", "tiny", *flags))
        joining.expect(f"can't register with http://127.0.0.1:{late}, and will keep trying")
        assert load(server.until_ranks(1)) == expected
        for _ in range(2):
            with router([], "--port", late) as server:
                assert load(server.started().until_ranks(1)) == expected


def test_ranks_with_other_weights_are_never_paired_and_the_router_says_why(tmp_path, tiny):
    other = make_checkpoint(tmp_path, seed=1, max_position_embeddings=8192)
    flags = ("--served-model-name", "tiny", "--kv-blocks", 16)
    with node(tiny, "prefill=1", *flags) as one, node(other, "decode=1", *flags) as two, router([one, two]) as server:
        server.started().expect("never paired with .* differs in weights")
        assert ["weights" in rank["note"] for rank in server.ranks()] == [True, True]
