"""What happens when a rank's blocks run out."""

import pytest

from adapter.messages import Reason
from node.scheduling.task import Phase
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER

PREFIX = [token % 41 for token in range(384)]  # 96 of a rank's 128 blocks


def abandon_a_copy(cluster, decode):
    """Leaves 30 of the rank's blocks with a copy that doesn't end, until the returned function is called."""
    handoff, withheld = decode.core.handoff, []
    handoff.copied = lambda *arguments: withheld.append(arguments)
    leaver = cluster.submit(LONG)
    yield cluster.until(lambda: withheld, "a copy is under way")
    del handoff.copied
    leaver.cancel()
    yield cluster.until(lambda: not cluster.task(decode, leaver), "its task has ended")
    return lambda: decode.handle(lambda: handoff.copied(*withheld[0]))


@scripted
def test_streams_go_on_while_an_ended_requests_copy_never_finishes(cluster):
    _, decode = yield from cluster.start("prefill", "decode", blocks=80)
    end_copy = yield from abandon_a_copy(cluster, decode)
    streams = [cluster.submit([seed], 150) for seed in (1, 2)]  # each fits in what is left, but not both
    yield cluster.done()
    assert all(stream.right for stream in streams)
    assert cluster.retries(Reason.PREEMPTED) and not decode.core.stuck_because
    end_copy()


@scripted
def test_a_rank_whose_blocks_an_endless_copy_holds_says_that_it_is_stuck(cluster):
    _, decode = yield from cluster.start("prefill", "decode", blocks=48)
    end_copy = yield from abandon_a_copy(cluster, decode)
    yield cluster.sleep(60)
    assert cluster.rank_state(decode).state == "ready"  # nobody needs the blocks yet
    client = cluster.submit(OTHER)
    yield cluster.until(lambda: cluster.rank_state(decode).state == "stuck", "the router hears", 15)
    assert "copy" in decode.core.stuck_because
    end_copy()
    yield cluster.done(client)
    assert client.right


@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode"]])
@pytest.mark.parametrize("routers", [1, 2])
@scripted
def test_requests_that_share_a_prefix_of_most_of_the_cache_run_together(cluster, roles, routers):
    ranks = yield from cluster.start(*roles)
    for _ in range(1, routers):
        cluster.add_router(split="always")
    yield cluster.settled()
    clients = [cluster.submit([*PREFIX, n], 30, router=cluster.routers[n % routers]) for n in range(4)]
    yield cluster.done()
    assert max(len(step.rows) for step in ranks[-1].device.steps) == 4
    assert all(client.right for client in clients)


@scripted
def test_a_cached_prefix_that_nothing_holds_still_needs_room(cluster):
    yield from cluster.start("prefill", "decode")
    yield cluster.done(cluster.submit(PREFIX, 2))
    stream = cluster.submit([1] * 64, 64)  # it takes the 32 blocks that the prefix leaves
    yield cluster.tokens(stream, 2)
    repeat = cluster.submit([*PREFIX, 1], 30)
    yield cluster.tokens(stream, 60)
    assert repeat.request_state.attempts == 0
    yield cluster.done()
    assert repeat.right and not cluster.retries(Reason.REFUSED)


@pytest.mark.parametrize(("priorities", "victim"), [((5, 0), 0), ((0, 5), 1), ((0, 0), 1)])
@scripted
def test_the_lowest_priority_is_preempted_and_of_equals_the_youngest(cluster, priorities, victim):
    (rank,) = yield from cluster.start("mixed", blocks=60)
    clients = []
    for priority in priorities:
        clients.append(cluster.submit([len(clients)], 200, priority=priority))
        yield cluster.phase(rank, clients[-1], Phase.RUNNING)
    states = [client.request_state for client in clients]
    yield cluster.done()
    assert [state.attempts > 1 for state in states] == [index == victim for index in range(2)]
    assert all(client.right for client in clients)


@pytest.mark.parametrize("tokens", range(100, 124))
@scripted
def test_a_victim_whose_copy_is_under_way_takes_no_urgent_stream_with_it(cluster, tokens):
    _, decode = yield from cluster.start("prefill", "decode", blocks=60)
    decode.device.copy_seconds = lambda blocks: 0.05
    urgent = cluster.submit([1], 200, priority=-5)
    yield cluster.tokens(urgent, tokens)
    state, other = urgent.request_state, cluster.submit(LONG[:90], 20, priority=5)
    yield cluster.done()
    assert state.attempts == 1 and urgent.right and other.right
