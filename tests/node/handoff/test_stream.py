import socket
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from msgspec import structs

from adapter.auth import Keys
from adapter.handoff import NO_TICKET, Cells
from node.handoff import fetcher
from node.handoff.pages import Buffers
from node.handoff.transports import choice, host_path, sealing, stream, stream_server
from node.handoff.transports.stream import Channel, Stream
from node.handoff.transports.wire import Wire
from tests.node.handoff.workers import BLOCKS, KEYS, PAGE
from tests.system.calls import later


def connect(rank, keys=None):
    port = rank.workers[0].shard.access.stream_port
    return closing(Stream("127.0.0.1", port, rank.boot_id, keys))


def tcp_pair():
    """A `Channel` sets TCP options, which the Unix sockets of `socket.socketpair` refuse."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


@pytest.mark.parametrize("kind", ["tls"])
def test_only_a_member_gets_an_encrypted_stream(ranks, monkeypatch):
    rank, stranger = ranks(), Keys("some other cluster's secret")
    with connect(rank, Keys("a secret of some length")):
        pass
    sealing._tls_context(stranger, server=False).verify_mode = 0  # so that the refusal is the server's
    with pytest.raises(OSError):
        connect(rank, stranger)
    monkeypatch.setattr(stream, "CONNECT_SECONDS", 0.1)
    with pytest.raises(OSError):
        connect(rank)


@pytest.mark.parametrize("kind", ["plain"])
@pytest.mark.parametrize(
    ("ticket", "page", "heads", "complaint"),
    [(b"a guess", 0, 2, "ticket"), (NO_TICKET, BLOCKS - 1, 2, "ticket"), (NO_TICKET, BLOCKS + 2, 3, "lacks")],
)
def test_a_stream_refuses_a_bad_read_and_says_why(ranks, ticket, page, heads, complaint):
    cells, rows = Cells((0, 3), (0, heads)), np.zeros((1, PAGE), np.uint8)
    with connect(ranks()) as connection, pytest.raises(ValueError, match=complaint):
        connection.fill(Buffers(rows, cells), [page], cells, ticket)
    assert not rows.any()


@pytest.mark.parametrize("kind", ["plain"])
@pytest.mark.parametrize("port_is", ["closed", "another rank's"])
def test_the_handoff_port_alone_is_enough(ranks, port_is, caplog):
    sender, puller, other = ranks(), ranks(), ranks()
    worker = sender.workers[0]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1] if port_is == "closed" else other.workers[0].shard.access.stream_port
        worker.shard = structs.replace(worker.shard, access=structs.replace(worker.shard.access, stream_port=port))
        assert puller.fetch(sender, sender.chunk([3]), [0]) == {"tcp"}
    assert np.array_equal(puller.workers[0].cache[0], sender.before[3])
    assert f"by its stream port, {port}" in caplog.text


@pytest.mark.parametrize("kind", ["plain", "tls"])
def test_a_stream_that_has_not_been_used_lasts_as_long_as_the_receiver_keeps_it(ranks, kind, monkeypatch):
    rank, timeouts = ranks(), []
    monkeypatch.setattr(Wire, "set_timeout", lambda wire, seconds: timeouts.append((wire, seconds)))
    with connect(rank, KEYS if kind == "tls" else None) as connection:
        theirs = [seconds for wire, seconds in timeouts if wire is not connection._channel.wire]
    assert theirs[-1] > host_path.IDLE_SECONDS


@pytest.mark.parametrize("kind", ["plain"])
def test_a_copy_goes_on_over_the_streams_that_the_sender_has_room_for(ranks, monkeypatch):
    monkeypatch.setattr(stream_server, "MAX_STREAMS", 1)
    monkeypatch.setattr(host_path, "PIECE_BYTES", PAGE)
    sender, puller = ranks(), ranks()
    for _ in range(8):
        assert puller.fetch(sender, sender.chunk(list(range(BLOCKS))), list(range(BLOCKS))) == {"tcp"}
    assert puller.holds(sender.before)


@pytest.mark.parametrize("kind", ["plain"])
def test_a_read_with_no_ticket_gets_no_more_than_the_trial_pages(ranks):
    rank, cells = ranks(), Cells((0, 3), (0, 2))
    pages = [rank.workers[0].store.trial_pages.start] * 100
    with connect(rank) as connection, pytest.raises(ValueError, match="ticket"):
        connection.fill(Buffers(np.zeros((100, PAGE), np.uint8), cells), pages, cells, NO_TICKET)


@pytest.mark.parametrize("kind", ["plain"])
def test_a_closed_stream_port_is_tried_once_for_a_host_and_again_much_later(ranks, monkeypatch):
    sender, puller = ranks(tp=2), ranks()
    with mock.patch.object(choice, "Stream", side_effect=TimeoutError) as dialled:
        for _ in range(2):
            assert puller.fetch(sender, sender.chunk([3]), [0]) == {"tcp"}
        assert dialled.call_count == 1
        monkeypatch.setattr(fetcher, "RETRY_SECONDS", 0)
        assert puller.fetch(sender, sender.chunk([3]), [0]) == {"tcp"}
        assert dialled.call_count == 2


@pytest.mark.parametrize("keys", [None, KEYS], ids=["plain", "tls"])
def test_more_buffers_than_one_system_call_takes_arrive_whole_however_each_end_cuts_them(keys):
    sent = np.random.default_rng(0).integers(0, 256, 3000 * 2048, np.uint8)
    received = np.zeros_like(sent)
    near, far = tcp_pair()

    def send():
        with closing(Channel(far, keys, server=True)) as channel:
            channel.send("hello", [row.data for row in sent.reshape(3000, -1)])
            assert channel.receive(stream._decode_greeting) == "thanks"

    done = later(send)
    with closing(Channel(near, keys, server=False)) as channel:
        assert channel.receive(stream._decode_greeting) == "hello"
        channel.wire.receive_into([row.data for row in received.reshape(2048, -1)])
        channel.send("thanks")
        done()
    assert np.array_equal(received, sent)


@pytest.mark.parametrize("size", [4, 200, 4096, 70_000])  # msgpack writes each in another number of bytes
def test_served_bytes_begin_on_a_cache_line_of_the_stream(size):
    near, far = tcp_pair()

    def send():
        with closing(Channel(far, None, server=True)) as channel:
            channel.serve([memoryview(b"\xff" * size)])

    done = later(send)
    with near, near.makefile("rb") as incoming:
        sent = incoming.read()
    done()
    assert stream._decode_served(sent[4:64]).size == size
    assert sent[64:] == b"\xff" * size


@pytest.mark.parametrize("damage", ["none", "a flipped bit", "a repeated record", "a record sent back"])
def test_an_encrypted_record_is_unreadable_and_is_taken_only_whole_and_in_its_turn(damage):
    ends, text = socket.socketpair(), b"the keys and values of a secret prompt"
    accepted = later(lambda: sealing.SealedWire(ends[0], KEYS, server=True))
    with closing(sealing.SealedWire(ends[1], KEYS, server=False)) as receiver, closing(accepted()) as sender:
        origin, tap = (receiver, sender) if damage == "a record sent back" else (sender, receiver)
        origin.send([memoryview(text)])
        sealed, got = bytearray(tap._socket.recv(1000)), bytearray(len(text))
        assert b"secret" not in sealed
        sealed[3] ^= damage == "a flipped bit"
        sender._socket.sendall(2 * sealed)
        if damage in ("none", "a repeated record"):
            receiver.receive_into([memoryview(got)])
            assert got == text
        if damage != "none":
            with pytest.raises(ConnectionError, match="changed on its way"):
                receiver.receive_into([memoryview(got)])
