"""Names for token prefixes, which ranks and routers work out alike."""

import hashlib
from array import array
from collections.abc import Sequence
from enum import Enum, auto

from adapter.vision import PromptPicture

HINT_TOKENS = 64  # see `Payload.hint_stride`
_PICTURE = b"\xff" * 4  # no token has this id, so no text hashes as a picture does


class HintState(Enum):
    HELD = auto()  # cached, and in use by a task
    EVICTABLE = auto()  # cached, but its blocks count as free
    EVICTED = auto()


class PrefixHashes:
    """`digests[i]` names the first `(i + 1) * stride` tokens.

    It is a running hash, not a chain, so a prefix has one name whatever the stride. A picture's digest goes in
    just before its first token.
    """

    def __init__(self, salt: str, stride: int, pictures: Sequence[PromptPicture] = ()) -> None:
        self._hash = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
        self._stride = stride
        self._pictures = list(reversed(pictures))  # those still to come, the next one last
        self.digests: list[bytes] = []

    def extend(self, tokens: Sequence[int]) -> list[bytes]:
        """Takes the whole sequence, which has only grown since the last call."""
        stride, pictures, done = self._stride, self._pictures, len(self.digests) * self._stride
        fresh = memoryview(array("I", tokens[done:]))
        for end in range(stride, len(fresh) + 1, stride):
            at = end - stride
            while pictures and (start := pictures[-1].start - done) < end:
                self._hash.update(bytes(fresh[at:start]) + _PICTURE + pictures.pop().digest)
                at = start
            self._hash.update(fresh[at:end])
            self.digests.append(self._hash.digest())
        return self.digests


def hint(digest: bytes) -> int:
    """A short name. A collision only misleads placement, since ranks match on the whole digest."""
    return int.from_bytes(digest[:7])


def picture_key(salt: str, picture: PromptPicture) -> bytes:
    """Names a picture's embeddings. Routers hear of them by its `hint`, as they do of prefixes."""
    return hashlib.sha256(picture.digest + salt.encode()).digest()
