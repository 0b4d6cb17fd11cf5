import asyncio
import socket
from unittest.mock import Mock

from node.process import child


def test_a_child_that_a_hung_disk_keeps_alive_does_not_keep_its_parent(monkeypatch, caplog):
    monkeypatch.setattr(child, "JOIN_SECONDS", 0.0)
    monkeypatch.setattr(child, "KILL_SECONDS", 0.0)
    process, (ours, theirs) = Mock(child.Process, **{"poll.return_value": None}), socket.socketpair()

    async def stop():
        await child.Child(process, ours, int).stop(None)

    with theirs:
        asyncio.run(stop())
    process.kill.assert_called_once()
    assert "after SIGKILL" in caplog.text
