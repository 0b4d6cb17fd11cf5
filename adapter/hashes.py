"""Names for token prefixes, which ranks and routers work out alike."""

import hashlib
from array import array
from collections.abc import Sequence
from enum import Enum, auto

HINT_TOKENS = 64  # see `Payload.hint_stride`


class HintState(Enum):
    HELD = auto()  # cached, and in use by a task
    EVICTABLE = auto()  # cached, but its blocks count as free
    EVICTED = auto()


class PrefixHashes:
    """`digests[i]` names the first `(i + 1) * stride` tokens.

    It is a running hash, not a chain, so a prefix has one name whatever the stride.
    """

    def __init__(self, salt: str, stride: int) -> None:
        self._hash = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
        self._stride = stride
        self.digests: list[bytes] = []

    def extend(self, tokens: Sequence[int]) -> list[bytes]:
        """Takes the whole sequence, which has only grown since the last call."""
        stride = self._stride
        fresh = memoryview(array("I", tokens[len(self.digests) * stride :]))
        for end in range(stride, len(fresh) + 1, stride):
            self._hash.update(fresh[end - stride : end])
            self.digests.append(self._hash.digest())
        return self.digests


def hint(digest: bytes) -> int:
    """A short name. A collision only misleads placement, since ranks match on the whole digest."""
    return int.from_bytes(digest[:7])
