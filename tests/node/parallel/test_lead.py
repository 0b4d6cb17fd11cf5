"""The lead's calls, against followers that the test plays."""

import pytest
import zmq
from msgspec import structs

from adapter.auth import Keys
from adapter.payload import Process
from adapter.roles import Role
from adapter.sockets import dial, listen
from adapter.wire import Decoder, encode
from node.parallel.calls import Call, Done, Joined, Logits
from node.parallel.lead import Lead
from node.process.messages import Boot, RankFailure, WorkerGroup
from node.settings import RankSettings, Sharding, WorkerSpec

SECRET = "a secret of some length"


@pytest.fixture
def rank():
    """A lead and its two followers. Two strangers have tried to join first."""
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    group = WorkerGroup(
        key=b"key", lead_host="127.0.0.1", calls_port=port, rendezvous_port=0, calls_fd=listener.detach()
    )
    settings = RankSettings(sharding=Sharding(tp=3), secret=SECRET, step_timeout=2)
    joined, keys, context = Joined(9, group.key, Process("", 0, "cpu"), "", "", None), Keys(SECRET), zmq.Context()
    callers = [(None, {}), (keys, {"key": b"a guess"}), (keys, {"worker": 2}), (keys, {"worker": 1})]
    dealers = [dial(context, f"tcp://127.0.0.1:{port}", keys) for keys, _ in callers]
    for dealer, (_, fields) in zip(dealers, callers, strict=True):
        dealer.send(encode(structs.replace(joined, **fields)))
    lead = Lead(Boot("0", "", "", WorkerSpec(role=Role.MIXED), settings, "127.0.0.1", [], group=group))
    yield lead, dealers[3], dealers[2]
    context.destroy()
    lead._server.close()


def test_only_the_ranks_own_workers_join_and_each_gets_every_call(rank):
    lead, *followers = rank
    assert [joined.worker for joined in lead.followers] == [1, 2]
    with lead.calling(Logits(7)):
        for follower in followers:
            assert Decoder(Call)(follower.recv()) == Logits(7)
            follower.send(encode(Done()))


def test_a_refusal_names_its_worker_and_the_rank_goes_on(rank):
    lead, first, second = rank
    with pytest.raises(ValueError, match="worker 2: too large"), lead.calling(Logits(1)):
        first.send(encode(Done()))
        second.send(encode(Done("too large")))
    with lead.calling(Logits(1)):
        first.send(encode(Done()))
        second.send(encode(Done()))


def test_a_worker_that_does_not_finish_in_time_ends_the_rank(rank):
    lead, first, _ = rank
    with pytest.raises(RankFailure, match="worker 2 has not finished a call in 2 s"), lead.calling(Logits(1)):
        first.send(encode(Done()))


def test_the_leads_own_error_ends_the_rank_and_not_just_the_step(rank):
    with pytest.raises(RankFailure, match="MemoryError: full") as caught, rank[0].calling(Logits(1)):
        raise MemoryError("full")
    assert not isinstance(caught.value, Exception)
