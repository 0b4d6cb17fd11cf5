import asyncio
import subprocess
import sys

import zmq

from adapter.client import RankClient
from adapter.messages import GetPayload

ROUNDS, WORDS = 30, 200
# It answers a poll with many messages, and hangs up at once.
RANK = f"""
import zmq
from adapter.messages import Reply
from adapter.wire import encode

for _ in range({ROUNDS}):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        print(socket.bind_to_random_port("tcp://127.0.0.1"), flush=True)
        peer = socket.recv_multipart()[0]
        for number in range({WORDS}):
            socket.send_multipart([peer, b"", encode(Reply(number))])
"""


def test_all_that_a_rank_said_is_heard_before_its_hangup():
    """The last events of a drain come just before the connection closes."""

    async def listen(context, port):
        heard, gone = [], asyncio.Event()
        client = RankClient(context, f"tcp://127.0.0.1:{port}", None, lambda reply: heard.append(reply), gone.set)
        while not heard and not gone.is_set():
            client.send(GetPayload("poll"))
            await asyncio.sleep(0.005)
        await gone.wait()
        client.close()
        return [reply.task_id for reply in heard]

    with zmq.Context() as context, subprocess.Popen([sys.executable, "-c", RANK], stdout=subprocess.PIPE) as rank:
        try:
            for _ in range(ROUNDS):
                assert asyncio.run(listen(context, int(rank.stdout.readline()))) == list(range(WORDS))
        finally:
            rank.kill()
