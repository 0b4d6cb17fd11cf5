import asyncio
import signal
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


def test_a_death_by_a_signal_that_has_no_name_is_described_too():
    """An error here would end the rank's supervisor, and the rank would never be restarted."""
    assert child.describe_exit(-signal.SIGSEGV) == "exit code -11: signal SIGSEGV"
    assert child.describe_exit(-40) == "exit code -40: signal 40"
