"""Lets a real router use virtual ranks: real time, and a real control socket for each."""

import asyncio
import time
from functools import partial

import zmq

from adapter.messages import Command
from adapter.wire import Decoder, encode
from baton.virtual.world import World


class RealWorld(World):
    """It runs on the current event loop. Its ranks hand off to each other inside the process."""

    def __init__(self):
        super().__init__()
        self.loop, self.context, self.sockets = asyncio.get_running_loop(), zmq.Context(), {}
        self.context.set(zmq.MAX_SOCKETS, 20_000)
        self.decode = Decoder(Command)

    now = property(lambda self: time.monotonic(), lambda self, value: None)

    def after(self, seconds, event):
        self.loop.call_later(seconds, event)

    def listen(self, rank):
        socket = self.sockets[rank.address] = self.context.socket(zmq.ROUTER)
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        self.loop.add_reader(socket.fileno(), self.read, rank.address)
        self.read(rank.address)
        return f"tcp://127.0.0.1:{port}"

    def kill(self, rank):
        socket = self.sockets.pop(rank.address)
        self.loop.remove_reader(socket.fileno())
        socket.close(linger=0)
        rank.kill()

    def read(self, address):
        while (socket := self.sockets.get(address)) and socket.get(zmq.EVENTS) & 1:
            identity, _, body = socket.recv_multipart()
            rank = self.processes[address]
            rank.handle(partial(rank.receive, identity.hex(), self.decode(body), None))

    def send(self, sender, receiver, message, data=None, seconds=0.0):
        if receiver in self.processes:
            super().send(sender, receiver, message, data, seconds)
        elif sender in self.sockets and "://" not in receiver:  # a router, and not a rank that has died
            self.sockets[sender].send_multipart([bytes.fromhex(receiver), b"", encode(message)])
            self.loop.call_soon(self.read, sender)
