"""A client of a rank's sockets that knows nothing of Baton: plain pyzmq and msgpack."""

import secrets

import msgpack
import zmq

from tests.processes import PATIENCE


class Poller:
    def __init__(self, context, address, kind=zmq.DEALER, **options):
        self.socket = context.socket(kind)
        for name, value in {"linger": 0, "rcvtimeo": 1000 * PATIENCE, **options}.items():
            setattr(self.socket, name, value)
        self.events = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{secrets.token_hex()}")
        self.socket.connect(address)
        self._envelope = [b""] if kind == zmq.DEALER else []

    def send(self, message):
        self.socket.send_multipart([*self._envelope, message if isinstance(message, bytes) else msgpack.packb(message)])

    def receive(self):
        *envelope, body = self.socket.recv_multipart()
        assert envelope == self._envelope
        return msgpack.unpackb(body, strict_map_key=False)

    def ask(self, cmd, **fields):
        self.send({"task_id": "mine", "cmd": cmd, **fields})
        reply = self.receive()
        assert reply.keys() == {"task_id", "result"} and reply["task_id"] == "mine", reply
        return reply["result"]

    def hung_up_on(self):
        """Waits for an answer, or for the rank to close the connection. Says whether it was the second."""
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        poller.register(self.events, zmq.POLLIN)
        ready = dict(poller.poll(1000 * PATIENCE))
        assert ready, "the rank neither answered nor hung up"
        return self.socket not in ready

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.disable_monitor()
        self.events.close(linger=0)
        self.socket.close()


def handoff_address(rank):
    return f"tcp://127.0.0.1:{rank['payload']['handoff_port']}"
