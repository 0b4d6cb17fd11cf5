"""A cache in memory that other processes on the host can read.

It is a memfd, which peers open through /proc. So it needs no room in /dev/shm, and nothing is left behind when its
process is killed. Pages are committed only as they are first written.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

from adapter.payload import Segment

_MFD_CLOEXEC = 1


def _name(boot_id: str) -> str:
    return f"baton-cache-{boot_id}"


def create(size: int, boot_id: str) -> tuple[mmap.mmap, Segment | None]:
    if sys.platform != "linux":
        return mmap.mmap(-1, size), None
    # Through libc, since conda's Python is built without `os.memfd_create`.
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(_name(boot_id).encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), _name(boot_id))
    os.ftruncate(fd, size)
    return mmap.mmap(fd, size), Segment(os.getpid(), fd)


def _is_cache(path: Path, boot_id: str) -> bool:
    try:
        return str(path.readlink()) == f"/memfd:{_name(boot_id)} (deleted)"
    except OSError:
        return False


def _path(segment: Segment) -> Path:
    return Path(f"/proc/{segment.pid}/fd/{segment.fd}")


def exists(segment: Segment, boot_id: str) -> bool:
    """Whether the peer lives, on this host. Elsewhere its pid and fd name nothing, or another file."""
    return _is_cache(_path(segment), boot_id)


def open_peer(segment: Segment, boot_id: str) -> int:
    if exists(segment, boot_id):
        fd = os.open(_path(segment), os.O_RDONLY)
        if _is_cache(Path(f"/proc/self/fd/{fd}"), boot_id):  # the peer may have died between the two calls
            return fd
        os.close(fd)
    raise OSError(f"process {segment.pid} has gone, or is not on this host")
