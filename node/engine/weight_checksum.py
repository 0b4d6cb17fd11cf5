"""The checksum of a checkpoint's weights, by which the files in --kv-dir are keyed. It may read gigabytes."""

import asyncio
import threading
from concurrent.futures import Future

from adapter.roles import Role
from node.settings import RankSettings, StartupError, WorkerSpec
from node.weights.checkpoint import Checkpoint


def needs_checksum(settings: RankSettings, lead: WorkerSpec) -> bool:
    return bool(settings.tiers and settings.tiers.folder) and lead.role is not Role.ENCODE


class WeightChecksum:
    """One for all of a node's ranks and their restarts.

    A rank that restarts loads the files as they are by then, so they are read again if any has changed.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._stamps: list[tuple[int, ...]] | None = None  # of the files that `_checksum` is of
        self._checksum = ""

    def read(self) -> str:
        """Raises StartupError."""
        with self._lock:
            try:
                stats = (path.stat() for path in self._checkpoint.weight_files)
                stamps: list[tuple[int, ...]] = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
                if stamps != self._stamps:
                    self._checksum, self._stamps = self._checkpoint.checksum(), stamps
            except OSError as error:
                raise StartupError(f"Can't read the weights in {self._checkpoint.folder}: {error}.") from None
            return self._checksum

    async def read_off_loop(self) -> str:
        """On a daemon thread. With `asyncio.to_thread`, a node that gets Ctrl-C would first read to the end."""
        future = Future[str]()
        future.set_running_or_notify_cancel()

        def read() -> None:
            try:
                future.set_result(self.read())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=read, name="checksum", daemon=True).start()
        return await asyncio.wrap_future(future)
