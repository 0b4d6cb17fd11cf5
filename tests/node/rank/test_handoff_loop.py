import threading
from concurrent.futures import Future

import pytest
import zmq

from adapter.handoff import Ask, Pending, Pull
from adapter.messages import Source
from adapter.roles import Stage
from adapter.server import Server
from adapter.sockets import listen
from adapter.wire import encode
from node.handoff.state import SendAsk
from node.rank.core import RankCore
from node.rank.handoff_loop import HandoffLoop
from node.rank.locked_core import LockedCore
from node.settings import RankSettings
from node.text.scheduler import TextScheduler
from tests.node.rank.test_speeds import IDENTITY

PATIENCE = 30  # seconds; only a failing test waits this long


def test_malformed_answers_are_dropped_but_a_bug_in_the_state_machine_ends_the_rank():
    core = RankCore(TextScheduler(IDENTITY, 1, {Stage.PREFILL: 1.0, Stage.DECODE: 1.0}, 16))
    locked, ended = LockedCore(core, None), Future()

    def on_answer(answer, data, now):
        raise ValueError(f"a bug, on {answer.task}")

    def run():
        try:
            HandoffLoop(locked, server, None, None, RankSettings()).run()
        except ValueError as error:
            server.context.destroy(linger=0)
            ended.set_exception(error)

    core.handoff.on_answer = on_answer
    server = Server(listen("127.0.0.1", 0).detach(), None, Ask)
    threading.Thread(target=run, daemon=True).start()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as sender:
        address = f"tcp://127.0.0.1:{sender.bind_to_random_port('tcp://127.0.0.1')}"
        for each in ("no address", address):
            locked.effects.put([SendAsk(Source("task", "rank", "boot", each), Pull("task", "boot", b"", 0))])
        assert sender.poll(1000 * PATIENCE)
        receiver = sender.recv_multipart()[0]
        for frames in ([b"one frame"], [b"", b"\xc1junk"], [b"", encode(Pending("the good answer"))]):
            sender.send_multipart([receiver, *frames])
        with pytest.raises(ValueError, match="a bug, on the good answer"):
            ended.result(PATIENCE)
