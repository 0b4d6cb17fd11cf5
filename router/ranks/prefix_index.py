"""Which rank has, or is about to have, which prefixes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import islice

from adapter.hashes import HINT_TOKENS, PrefixHashes, hint
from router.ranks.state import Link

HOLDERS = 4  # that are worth comparing, of the many that may hold a popular prefix


def hints_of(tokens: Sequence[int], salt: str, block_size: int) -> list[int]:
    return [hint(digest) for digest in PrefixHashes(salt, stride_of(block_size)).extend(tokens)]


def stride_of(block_size: int) -> int:
    return max(HINT_TOKENS, block_size)  # both are powers of two


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[int, dict[Link, None]] = {}

    def report(self, link: Link, added: Sequence[int], evicted: Sequence[int]) -> None:
        link.hints.update(added)
        link.hints.difference_update(evicted)
        self._enter(link, added)
        self._strike(link, evicted)

    def expect(self, link: Link, hints: Sequence[int]) -> None:
        link.expected.update(hints)
        self._enter(link, hints)

    def unexpect(self, link: Link, hints: Sequence[int]) -> None:
        for name in hints:
            if (count := link.expected.pop(name)) > 1:
                link.expected[name] = count - 1
        self._strike(link, hints)

    def forget(self, link: Link) -> None:
        self.report(link, (), list(link.hints))

    def _enter(self, link: Link, hints: Iterable[int]) -> None:
        for name in hints:
            self._holders.setdefault(name, {})[link] = None

    def _strike(self, link: Link, hints: Iterable[int]) -> None:
        for name in hints:
            if name not in link.hints and name not in link.expected and (holders := self._holders.get(name)):
                holders.pop(link, None)
                if not holders:
                    del self._holders[name]

    def holders(self, hints: Sequence[int]) -> list[Link]:
        """A few ranks that hold the most of this prompt."""
        found: dict[Link, None] = {}
        for name in reversed(hints[: bisect_left(hints, True, key=lambda name: name not in self._holders)]):
            found.update(dict.fromkeys(islice(self._holders.get(name, ()), HOLDERS)))
            if len(found) >= HOLDERS:
                break
        return list(found)


def cached_tokens(link: Link, hints: Sequence[int], *, soon: bool) -> int:
    """With `soon`, what the rank is about to compute counts too."""
    held, expected = link.hints, link.expected if soon else ()
    if not hints or (hints[0] not in held and hints[0] not in expected):
        return 0
    # A rank evicts tails first, so whatever it holds of a prompt is a prefix.
    count = bisect_left(hints, True, key=lambda name: name not in held and name not in expected)
    return count * stride_of(link.payload.block_size)
