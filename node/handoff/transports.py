"""The ways in which a chunk's bytes get from the sender's cache into the puller's."""

import os
from typing import TYPE_CHECKING, Protocol

import numpy as np

from adapter.messages import Source
from node.handoff import memory
from node.handoff.exchange import Copy
from node.settings import Transport as Choice

if TYPE_CHECKING:
    from node.handoff.pages import Pages


class Transport(Protocol):
    name: str
    inline: bool  # the sender must put the bytes in the message

    def copy(self, copy: Copy, pages: "Pages") -> None:
        """Returns once the blocks are written. Raises ValueError or OSError if they can't be."""

    def close(self) -> None: ...


class Tcp:
    name, inline = "tcp", True

    def copy(self, copy: Copy, pages: "Pages") -> None:
        pages.write(copy.into, np.frombuffer(copy.data or b"", np.uint8).reshape(len(copy.into), pages.block_bytes))

    def close(self) -> None:
        pass


class SharedMemory:
    """Reads the sender's cache with `pread`. Unlike a mapping, that takes no page faults on either side."""

    name, inline = "shm", False

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def copy(self, copy: Copy, pages: "Pages") -> None:
        size = pages.block_bytes
        for target, block in zip(pages.targets(copy.into), copy.chunk.blocks, strict=True):
            if os.preadv(self._fd, [target.data], block * size) != size:
                raise ValueError(f"the sender has no block {block}")

    def close(self) -> None:
        os.close(self._fd)


def fastest(source: Source, choice: Choice) -> Transport:
    fd = memory.open_peer(source.segment, source.boot_id) if source.segment and choice == "auto" else None
    return Tcp() if fd is None else SharedMemory(fd)
