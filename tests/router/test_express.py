"""A step that C takes from a rank's frame does what Python would, on real sockets."""

import asyncio
import socket
import sys
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter.clock import LONGEST_TICK, AwakeClock
from adapter.messages import Done, Reply, Report
from adapter.wire import Decoder, encode
from router.express import LONGEST, Express
from router.link import Link
from router.request import Outlet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is built only on Linux")
seeded = settings(derandomize=True, database=None, deadline=None)

SPECIAL, HUGE = 7, 8
QUOTED = tuple({SPECIAL: b"", HUGE: b"x" * 70_000}.get(id, b'"%d"' % id) for id in range(70_000))
IDS = st.sampled_from([0, 1, 127, 128, 255, 256, 65_535, 65_536, 69_999])  # at the edges of msgpack's widths


def frame(sent, ids, task_id=None, lease="a1", **fields):
    return encode(Reply(task_id, report=Report(lease, sent, 3, again=ids, **fields)))


def chunk(reader, id):
    event = b"%%d<%d>%b\n\n" % (reader, QUOTED[id])
    return b"%x\r\n%b\r\n" % (len(event), event)


class Batch:
    """An express that has taken step number `first` in Python, and whose readers have read it."""

    def __init__(self, size, first=1, room=1000, *, shared=False):
        self.loop, self.clock = uvloop.new_event_loop(), AwakeClock()
        self.link = link = Link("tcp://rank:1", 0.0)
        link.lease, link.received = "a1", first - 1
        self.transports, self.readers, outlets = [], [], []
        for number in range(size):
            transport = self.transports[0] if shared and number else self.connect()
            outlets.append(Outlet(room, QUOTED, transport, b"%%d<%d>" % number, b"\n\n", lambda count: None))
        self.flights = [SimpleNamespace(output=[], last_result=0.0, timing=Mock()) for _ in outlets]
        link.express = express = Express(link, [SimpleNamespace(flight=each) for each in self.flights], outlets)
        report = Report("a1", first, 3, again=[0] * size)
        assert express.take(report, self.clock())
        self.take = express.in_c(report, self.clock)
        assert self.take, "router/express.c was not built"
        assert b"".join(self.read()) == b"".join(chunk(number, 0) for number in range(size))

    def connect(self):
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        self.transports.append(self.run(self.loop.connect_accepted_socket(asyncio.Protocol, ours))[0])
        self.readers.append(theirs)
        return self.transports[-1]

    def run(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def read(self):
        """All that has been written to each."""
        texts = [b""] * len(self.readers)
        while True:
            behind = any(transport.get_write_buffer_size() for transport in self.transports)
            for number, reader in enumerate(self.readers):
                with suppress(OSError):
                    while data := reader.recv(2**20):
                        texts[number] += data
            if not behind:
                return texts
            self.run(asyncio.sleep(0))

    def close(self):
        for each in (*self.transports, *self.readers):
            each.close()
        self.run(asyncio.sleep(0))
        self.loop.close()


@seeded
@given(st.data(), st.sampled_from([1, 2, 15, 16, 64, 65, 130]), st.sampled_from([1, 126, 254, 65_534, 2**31]))
def test_each_reader_gets_its_tokens_and_the_books_get_them_all(data, size, first):
    steps = data.draw(st.lists(st.lists(IDS, min_size=size, max_size=size), min_size=1, max_size=4))
    with closing(Batch(size, first)) as batch:
        for sent, ids in enumerate(steps, first + 1):
            assert batch.take(frame(sent, ids))
            if data.draw(st.booleans()):
                batch.link.express.settle()
        batch.link.leave_express()
        assert batch.read() == [b"".join(chunk(number, ids[number]) for ids in steps) for number in range(size)]
        assert [flight.output for flight in batch.flights] == [[0, *ids] for ids in zip(*steps, strict=True)]
        assert batch.link.received == first + len(steps)


@pytest.mark.parametrize(
    "other",
    [
        frame(1, [1, 2]),
        frame(3, [1, 2]),
        frame(2, [1]),
        frame(2, [1, 2, 3]),
        frame(2, [1, SPECIAL]),
        frame(2, [1, -1]),
        frame(2, [1, len(QUOTED)]),
        frame(2, [1, 2**32 + 1]),
        frame(2, [1, 2], lease="a2"),
        frame(2, [1, 2], task_id="4"),
        frame(2, [1, 2], events=[Done("leg")]),
        frame(2, [1, 2]) + b"\0",
    ],
)
def test_any_other_frame_is_left_whole_to_python(other):
    with closing(Batch(2)) as batch:
        assert not batch.take(other)
        assert batch.take(frame(2, [3, 4]))
        assert batch.read() == [chunk(0, 3), chunk(1, 4)]


def test_a_damaged_frame_is_taken_only_as_msgpack_reads_it():
    whole, decode, taken = frame(2, [1, 300, 65_536]), Decoder[Reply](Reply), 0
    for place in range(len(whole)):
        for byte in (b"", b"\x02", b"\xcc", b"\xce", b"\xcf", b"\xff"):
            with closing(Batch(3)) as batch:
                assert not batch.take(whole[:place])
                if batch.take(damaged := whole[:place] + byte + whole[place + 1 :]):
                    ids, taken = decode(damaged).report.again, taken + 1
                    assert decode(damaged) == decode(frame(2, ids))
                    assert batch.read() == [chunk(*each) for each in enumerate(ids)]
                else:
                    assert batch.read() == [b""] * 3
    assert taken > 3


@pytest.mark.parametrize(("room", "steps"), [(3, 3), (1000, LONGEST)])
def test_it_stops_where_the_run_ends(room, steps):
    with closing(Batch(1, room=room)) as batch:
        assert [batch.take(frame(sent, [1])) for sent in range(2, steps + 2)] == [True] * (steps - 1) + [False]


def test_it_takes_nothing_once_the_express_is_left():
    with closing(Batch(1)) as batch:
        batch.link.leave_express()
        assert not batch.take(frame(2, [1]))
        assert not batch.take(frame(2, [1])[:-1])
        assert batch.read() == [b""]


def test_a_token_never_reaches_the_next_owner_of_a_descriptor():
    with closing(Batch(2)) as batch:
        descriptor = batch.transports[0].get_extra_info("socket").fileno()
        batch.transports[0].abort()
        batch.run(asyncio.sleep(0))
        assert batch.connect().get_extra_info("socket").fileno() == descriptor
        assert batch.take(frame(2, [1, 2]))
        assert batch.read() == [b"", chunk(1, 2), b""]


def test_a_reader_that_is_behind_gets_every_byte_in_order():
    ids = [HUGE, 1] * 20
    with closing(Batch(2)) as batch:
        early = b""
        for sent, id in enumerate(ids, 2):
            assert batch.take(frame(sent, [id, 2]))
            early += batch.readers[0].recv(40_000) if sent % 8 == 0 else b""  # so the socket has room again
        assert batch.transports[0].get_write_buffer_size()
        late, other = batch.read()
        assert early + late == b"".join(chunk(0, id) for id in ids)
        assert other == chunk(1, 2) * len(ids)


def test_the_choices_of_one_stream_are_written_one_after_the_other():
    with closing(Batch(3, shared=True)) as batch:
        assert [fd >= 0 for _, _, _, fd, _, _ in batch.link.express._sockets] == [True, False, False]
        for sent in range(2, 10):
            assert batch.take(frame(sent, [HUGE, 1, 2]))
        assert batch.read() == [(chunk(0, HUGE) + chunk(1, 1) + chunk(2, 2)) * 8]


def test_a_reader_that_has_gone_closes_its_transport_and_no_other():
    with closing(Batch(2)) as batch:
        batch.readers[0].close()
        assert batch.take(frame(2, [1, 2]))
        assert [bool(transport.is_closing()) for transport in batch.transports] == [True, False]
        assert batch.read()[1] == chunk(1, 2)


def test_a_step_has_the_time_of_the_routers_clock_which_leaves_out_a_pause():
    with closing(Batch(1)) as batch:
        before = batch.clock()
        assert batch.take(frame(2, [1]))
        batch.link.express.settle()
        assert before <= batch.link.heard <= (later := batch.clock())
        batch.clock.reading[0] -= 60
        assert batch.take(frame(3, [1]))
        batch.link.express.settle()
        assert batch.link.heard == later + LONGEST_TICK
