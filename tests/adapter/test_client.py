import asyncio
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import uvloop
import zmq

from adapter import plain_dealer
from adapter.auth import Keys
from adapter.client import RankClient
from adapter.messages import Command, GetPayload, PutImage, Reply
from adapter.server import Server
from adapter.sockets import listen
from adapter.wire import MAX_FRAME, encode

SECRET = "a secret of some length"
PATIENCE = 60  # seconds; only a failing test waits this long
ROUNDS, WORDS = 30, 200
# It answers a poll with many messages, and hangs up at once.
RANK = f"""
import sys
import zmq
from adapter.auth import Keys
from adapter.messages import Reply
from adapter.wire import encode

keys = sys.argv[1] and Keys(sys.argv[1])
for _ in range({ROUNDS}):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        guard = keys and keys.guard(socket)
        print(socket.bind_to_random_port("tcp://127.0.0.1"), flush=True)
        peer = socket.recv_multipart()[0]
        if guard:
            guard.stop()
        for number in range({WORDS}):
            socket.send_multipart([peer, b"", encode(Reply(number))])
"""
# What a ROUTER without a secret says first, from RFC 23's grammar.
GREETING = b"\xff" + bytes(7) + b"\x01\x7f\x03\x01NULL" + bytes(48)
READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06ROUTER"


@pytest.fixture(params=["", SECRET], ids=["plain", "curve"])
def secret(request):
    return request.param


@pytest.fixture
def keys(secret):
    return Keys(secret) if secret else None


@pytest.fixture
def context():
    with zmq.Context() as context:
        yield context


def test_all_that_a_rank_said_is_heard_before_its_hangup(context, secret, keys):
    """The last events of a drain come just before the connection closes."""

    async def listen(port):
        heard, gone = [], asyncio.Event()
        with closing(RankClient(context, f"tcp://127.0.0.1:{port}", keys, heard.append, gone.set)) as client:
            while not heard and not gone.is_set():
                client.send(GetPayload("poll"))
                await asyncio.sleep(0.005)
            await gone.wait()
        return [reply.task_id for reply in heard]

    with subprocess.Popen([sys.executable, "-c", RANK, secret], stdout=subprocess.PIPE) as rank:
        try:
            for _ in range(ROUNDS):
                assert uvloop.run(listen(int(rank.stdout.readline()))) == list(range(WORDS))
        finally:
            rank.kill()


def echo(server, count):
    while count:
        assert server.socket.poll(1000 * PATIENCE)
        for peer, command in server.receive():
            server.send(peer, Reply(command.task_id, command.image))
            count -= 1


def test_messages_of_every_size_go_both_ways_and_again_after_a_restart(context, keys):
    images = [bytes([size % 251]) * size for size in (0, *range(180, 280), 70_000, 5_000_000)]

    async def main(listener):
        gone = asyncio.Event()
        address = f"tcp://localhost:{listener.getsockname()[1]}"
        with closing(RankClient(context, address, keys, on_hangup=gone.set, queue=True)) as client:
            for _ in range(2):
                with closing(Server(listener.dup().detach(), keys, Command)) as server:
                    calls = [client.call(lambda id, image=image: PutImage(id, image), PATIENCE) for image in images]
                    *replies, _ = await asyncio.gather(*calls, asyncio.to_thread(echo, server, len(images)))
                    gone.clear()
                assert [reply.result for reply in replies] == images
                await gone.wait()

    with listen("127.0.0.1", 0) as listener:
        uvloop.run(main(listener))


def hear(context, pieces, heard=None):
    """What a client without keys makes of these writes, until it hangs up."""
    heard = [] if heard is None else heard

    async def main(listener):
        gone = asyncio.Event()
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        with closing(RankClient(context, address, None, heard.append, gone.set)):
            loop = asyncio.get_running_loop()
            with (await loop.sock_accept(listener))[0] as rank:
                rank.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for piece in pieces:
                    rank.sendall(piece)
                    await asyncio.sleep(0)
                await gone.wait()
        return [reply.task_id for reply in heard]

    with listen("127.0.0.1", 0) as listener:
        return uvloop.run(main(listener))


TOO_LONG = b"\x02" + (MAX_FRAME + 1).to_bytes(8)


def framed(task_id):
    body = encode(Reply(task_id))
    return b"\x01\x00" + (b"\x00" + bytes([len(body)]) if len(body) < 256 else b"\x02" + len(body).to_bytes(8)) + body


def test_a_stream_may_be_cut_anywhere_and_ends_at_a_frame_past_the_limit(context):
    words = ["short", "long" * 100, "last"]
    stream = GREETING + READY + b"".join(map(framed, words)) + TOO_LONG
    assert hear(context, [stream]) == hear(context, [bytes([byte]) for byte in stream]) == words


@pytest.mark.parametrize(
    "opening",
    [
        b"HTTP/1.1 400 Bad Request\r\n".ljust(64),
        GREETING.replace(b"NULL\0", b"CURVE"),
        GREETING.replace(b"\x03", b"\x02"),
        GREETING + b"\x04\x09\x05ERROR\x02no",
    ],
    ids=["not zmq", "wants a secret", "old zmq", "refuses"],
)
def test_nothing_is_heard_after_a_failed_handshake(context, opening):
    assert hear(context, [opening + READY + framed("word")]) == []


def test_a_handler_that_raises_is_not_taken_for_the_ranks_crash(context, caplog):
    class Fussy(list):
        def append(self, reply):
            assert reply.task_id != "bad"
            super().append(reply)

    assert hear(context, [GREETING + READY + framed("bad") + framed("good") + TOO_LONG], Fussy()) == ["good"]
    assert "could not be handled" in caplog.text


def test_a_queued_call_outlasts_a_slow_name_and_a_refused_connection(context, monkeypatch):
    monkeypatch.setattr(plain_dealer, "CONNECT_SECONDS", 0.5)

    async def main(listener):
        lookups, again = [], asyncio.Event()
        look_up = asyncio.get_running_loop().getaddrinfo

        async def slowly(host, port, **options):
            await asyncio.sleep(plain_dealer.CONNECT_SECONDS + 0.1)
            lookups.append(host)
            if len(lookups) == 2:
                listener.listen()
                again.set()
            return await look_up("127.0.0.1", port, **options)

        asyncio.get_running_loop().getaddrinfo = slowly
        with closing(RankClient(context, f"tcp://rank:{listener.getsockname()[1]}", None, queue=True)) as client:
            call = asyncio.create_task(client.call(lambda id: PutImage(id, b"late"), PATIENCE))
            await again.wait()
            with closing(Server(listener.dup().detach(), None, Command)) as server:
                await asyncio.to_thread(echo, server, 1)
                assert (await call).result == b"late"

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        asyncio.run(asyncio.wait_for(main(listener), PATIENCE))
