"""The lead's side of a sharded rank: it gives each call to all the followers, and waits for them all."""

import hmac
import time
from collections.abc import Iterator
from contextlib import contextmanager

from adapter.auth import Keys
from adapter.messages import Peer
from adapter.server import Server
from node.parallel.calls import Call, Done, Joined
from node.process.messages import Boot, RankFailure


class Lead:
    """Not thread-safe."""

    def __init__(self, boot: Boot) -> None:
        assert boot.group is not None
        settings = boot.settings
        keys = Keys(settings.secret) if settings.secret else None
        self._server = Server[Joined | Done](boot.group.calls_fd, keys, Joined | Done)
        self._timeout = settings.step_timeout
        self._peers: dict[Peer, Joined] = {}
        # No timeout: loading may be slow, and the engine kills this process if a follower dies.
        while len(self._peers) < settings.sharding.workers - 1:
            self._server.socket.poll()
            for peer, message in self._server.receive():
                if isinstance(message, Joined) and hmac.compare_digest(message.key, boot.group.key):
                    self._peers[peer] = message
        self.followers = sorted(self._peers.values(), key=lambda joined: joined.worker)

    @contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        """Sends the call to the followers; the `with` body is the lead's part. Raises ValueError if one refuses it.

        Any other error leaves the workers at different points of a collective, so it ends the rank.
        """
        deadline = time.monotonic() + self._timeout
        for peer in self._peers:
            self._server.send(peer, call)
        try:
            yield
        except Exception as error:
            raise RankFailure(f"{type(error).__name__}: {error}") from error
        waiting, refusals = dict(self._peers), []
        while waiting:
            if not self._server.socket.poll(max(0, int(1000 * (deadline - time.monotonic())))):
                late = min(joined.worker for joined in waiting.values())
                raise RankFailure(f"worker {late} has not finished a call in {self._timeout:g} s")
            for peer, message in self._server.receive():
                if isinstance(message, Done) and (joined := waiting.pop(peer, None)) and message.refusal:
                    refusals.append(f"worker {joined.worker}: {message.refusal}")
        if refusals:
            raise ValueError(min(refusals))
