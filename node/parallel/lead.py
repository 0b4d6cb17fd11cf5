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
        self.expert_tokens: dict[int, list[int]] = {}  # the latest totals of each worker that counts them
        # No timeout: loading may be slow, and the engine kills this process if a follower dies.
        while len(self._peers) < settings.sharding.workers - 1:
            self._server.socket.poll()
            for peer, message in self._server.receive():
                if isinstance(message, Joined) and hmac.compare_digest(message.key, boot.group.key):
                    self._peers[peer] = message
        self.followers = sorted(self._peers.values(), key=lambda joined: joined.worker)
        self._calls, self._ended = 0, dict.fromkeys(self._peers, 0)  # a follower ends its calls in order

    @contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        """Sends the call to the followers; the `with` body is the lead's part. Raises ValueError if one refuses it."""
        with self.sending(call) as number:
            yield
        self.wait(number)

    @contextmanager
    def sending(self, call: Call) -> Iterator[int]:
        """As `calling`, but it gives the call's number, and leaves it to the caller to `wait` for that."""
        self._calls += 1
        for peer in self._peers:
            self._server.send(peer, call)
        with ending_the_rank():
            yield self._calls

    def wait(self, number: int) -> None:
        """Until every follower has ended this call, and so all before it."""
        deadline, refusals = time.monotonic() + self._timeout, []
        while waiting := [joined.worker for peer, joined in self._peers.items() if self._ended[peer] < number]:
            if not self._server.socket.poll(max(0, int(1000 * (deadline - time.monotonic())))):
                raise RankFailure(f"worker {min(waiting)} has not finished a call in {self._timeout:g} s")
            for peer, message in self._server.receive():
                if isinstance(message, Done) and peer in self._peers:
                    self._ended[peer] += 1
                    if message.refusal:
                        refusals.append(f"worker {self._peers[peer].worker}: {message.refusal}")
                    if message.expert_tokens:
                        self.expert_tokens[self._peers[peer].worker] = message.expert_tokens
        if refusals:
            raise ValueError(min(refusals))


@contextmanager
def ending_the_rank() -> Iterator[None]:
    """An error in the lead's part of a call leaves the workers at different points of a collective."""
    try:
        yield
    except Exception as error:
        raise RankFailure(f"{type(error).__name__}: {error}") from error
