"""A cache in memory that other processes on the host can read.

It is a memfd, which peers open through /proc. So it needs no room in /dev/shm, and nothing is left behind when its
process is killed. Pages are committed only as they are first written.
"""

import mmap
import os
import sys
from pathlib import Path

from adapter.payload import Segment


def _name(boot_id: str) -> str:
    return f"baton-cache-{boot_id}"


def create(size: int, boot_id: str) -> tuple[mmap.mmap, Segment | None]:
    if sys.platform != "linux":
        return mmap.mmap(-1, size), None
    fd = os.memfd_create(_name(boot_id))
    os.ftruncate(fd, size)
    return mmap.mmap(fd, size), Segment(os.getpid(), fd)


def open_peer(segment: Segment, boot_id: str) -> int | None:
    """Opens the peer's cache if it is on this host. Elsewhere its pid and fd name nothing, or another file."""
    path = Path(f"/proc/{segment.pid}/fd/{segment.fd}")
    expected = f"/memfd:{_name(boot_id)} (deleted)"
    try:
        if str(path.readlink()) != expected:
            return None
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    if str(Path(f"/proc/self/fd/{fd}").readlink()) == expected:  # the peer may have died between the two calls
        return fd
    os.close(fd)
    return None
