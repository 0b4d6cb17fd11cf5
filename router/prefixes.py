"""Which rank has, or is about to have, which prefixes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import islice

from adapter.hashes import HINT_TOKENS, PrefixHashes, hint
from router.link import Link

HOLDERS = 4  # that are worth comparing, of the many that may hold a popular prefix


def hints_of(tokens: Sequence[int], salt: str, block_size: int) -> list[int]:
    return [hint(digest) for digest in PrefixHashes(salt, stride_of(block_size)).extend(tokens)]


def stride_of(block_size: int) -> int:
    return max(HINT_TOKENS, block_size)  # both are powers of two


class PrefixIndex:
    """A hint is counted once when its rank reports it, and once for each leg that will cache it there."""

    def __init__(self) -> None:
        self._holders: dict[int, dict[Link, None]] = {}

    def add(self, link: Link, hints: Sequence[int]) -> None:
        link.hints.update(hints)
        for name in hints:
            self._holders.setdefault(name, {})[link] = None

    def remove(self, link: Link, hints: Iterable[int]) -> None:
        for name in hints:
            if (count := link.hints.pop(name, 0)) > 1:
                link.hints[name] = count - 1
            elif count:
                del self._holders[name][link]
                if not self._holders[name]:
                    del self._holders[name]

    def forget(self, link: Link) -> None:
        self.remove(link, list(link.hints.elements()))

    def holders(self, hints: Sequence[int]) -> list[Link]:
        """A few ranks that hold the most of this prompt."""
        found: dict[Link, None] = {}
        for name in reversed(hints[: bisect_left(hints, True, key=lambda name: name not in self._holders)]):
            found.update(dict.fromkeys(islice(self._holders.get(name, ()), HOLDERS)))
            if len(found) >= HOLDERS:
                break
        return list(found)


def cached_tokens(link: Link, hints: Sequence[int]) -> int:
    if not hints or hints[0] not in link.hints:
        return 0
    # A rank evicts tails first, so whatever it holds of a prompt is a prefix.
    return bisect_left(hints, True, key=lambda name: name not in link.hints) * stride_of(link.payload.block_size)
