import asyncio
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import uvloop
import zmq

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


def hear(context, keys, frames, heard):
    """What a client makes of these frames, until the connection breaks."""

    def answer(server):
        assert server.socket.poll(1000 * PATIENCE)
        ((peer, _),) = server.receive()
        for frame in frames:
            server.socket.send_multipart((*peer, frame))

    async def main(listener):
        gone = asyncio.Event()
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        with (
            closing(Server(listener.dup().detach(), keys, Command)) as server,
            closing(RankClient(context, address, keys, heard.append, gone.set, queue=True)) as client,
        ):
            client.send(GetPayload("poll"))
            await asyncio.to_thread(answer, server)
            await asyncio.wait_for(gone.wait(), PATIENCE)
        return [reply.task_id for reply in heard]

    with listen("127.0.0.1", 0) as listener:
        return uvloop.run(main(listener))


def test_junk_is_skipped_and_a_frame_past_the_limit_ends_the_connection(context, keys):
    frames = [b"\xc1junk", encode(Reply("good")), bytes(MAX_FRAME + 1), encode(Reply("too late"))]
    assert hear(context, keys, frames, []) == ["good"]


def test_a_handler_that_raises_does_not_hold_up_the_next_reply(context, caplog):
    class Fussy(list):
        def append(self, reply):
            assert reply.task_id != "bad"
            super().append(reply)

    frames = [encode(Reply("bad")), encode(Reply("good")), bytes(MAX_FRAME + 1)]
    assert hear(context, None, frames, Fussy()) == ["good"]
    assert "could not be handled" in caplog.text


def test_a_queued_call_waits_for_a_rank_that_is_not_listening_yet(context):
    async def main(listener):
        with closing(RankClient(context, f"tcp://127.0.0.1:{listener.getsockname()[1]}", None, queue=True)) as client:
            call = asyncio.create_task(client.call(lambda id: PutImage(id, b"late"), PATIENCE))
            await asyncio.sleep(0)  # the call has been sent
            listener.listen()
            with closing(Server(listener.dup().detach(), None, Command)) as server:
                await asyncio.to_thread(echo, server, 1)
                assert (await call).result == b"late"

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        uvloop.run(main(listener))


def test_a_name_is_looked_up_beside_the_other_ranks_traffic_and_until_it_has_an_address(context, keys):
    async def main(listener):
        loop, port = asyncio.get_running_loop(), listener.getsockname()[1]
        look_up, answer = loop.getaddrinfo, asyncio.Event()

        async def slow_dns(host, port, **options):
            if host == "rank.test" and not answer.is_set():
                await answer.wait()
                raise socket.gaierror("no such name yet")
            return await look_up("127.0.0.1", port, **options)

        loop.getaddrinfo = slow_dns
        with (
            closing(Server(listener.dup().detach(), keys, Command)) as server,
            closing(RankClient(context, f"tcp://rank.test:{port}", keys, queue=True)) as named,
            closing(RankClient(context, f"tcp://127.0.0.1:{port}", keys, queue=True)) as other,
        ):
            echoing = asyncio.create_task(asyncio.to_thread(echo, server, 2))
            late = asyncio.create_task(named.call(lambda id: PutImage(id, b"late"), PATIENCE))
            assert (await other.call(lambda id: PutImage(id, b"first"), PATIENCE)).result == b"first"
            assert not late.done()
            answer.set()
            assert (await late).result == b"late"
            await echoing

    with listen("127.0.0.1", 0) as listener:
        asyncio.run(main(listener))
