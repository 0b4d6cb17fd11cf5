"""Asks the folder what it has of each new task's prompt, since other nodes write there too."""

from collections.abc import Callable

from node.text.task import TextTask
from node.tiers.folder import LOOKUP_SECONDS, FolderTier
from node.tiers.host import HostTier
from node.tiers.jobs import Lookup

LOOKUP_SHARE = 0.1  # a lookup may take this share of the time to compute what it could find,
QUICK_LOOKUP_SECONDS = 0.05  # or this long
LOOKUP_RETRY_SECONDS = 10.0  # after which a slow lookup no longer counts


class Lookups:
    """A task waits for its lookup, so none is made while the folder answers too slowly to be worth asking."""

    def __init__(self, host: HostTier, folder: FolderTier | None, on_end: Callable[[TextTask], None]) -> None:
        """`on_end` gets each task that stops waiting. By then the folder's accounts have what was found."""
        self._host, self._folder, self._on_end = host, folder, on_end
        self._awaited: dict[TextTask, Lookup] = {}
        self._last: Lookup | None = None  # the latest that has ended

    def __contains__(self, task: TextTask) -> bool:
        return task in self._awaited

    def begin(self, task: TextTask, prefill_speed: float, now: float) -> None:
        folder, cache, geometry = self._folder, task.cache, self._host.geometry
        size = geometry.identity.block_size
        blocks = task.max_cached_tokens // size
        tokens = blocks * size - task.cache_hit()
        if not folder or not folder.readable or not tokens or self._are_too_slow(tokens / prefill_speed, now):
            return
        digests, first = cache.digests[:blocks], cache.shared_prefix(task.max_cached_tokens) // size
        indices = range(first, blocks) if geometry.block_pages[0] else ()
        lacking = [index for index in indices if (0, digests[index]) not in self._host]
        if not lacking and cache.resumes_anywhere:
            return
        lookup = self._awaited[task] = Lookup(geometry.groups, size, digests, lacking)

        def found() -> None:
            self._last = lookup
            if not lookup.stale:
                folder.forget(lookup.absent)
                folder.learn(lookup.found)
            if self._awaited.get(task) is lookup:
                self._end(task)

        folder.start(lookup, found)

    def _are_too_slow(self, compute_seconds: float, now: float) -> bool:
        if self._last is None or now - self._last.began > LOOKUP_RETRY_SECONDS:
            return False
        return self._last.seconds > max(QUICK_LOOKUP_SECONDS, LOOKUP_SHARE * compute_seconds)

    def tick(self, now: float) -> None:
        for task in [task for task, lookup in self._awaited.items() if now - lookup.began > LOOKUP_SECONDS]:
            self._end(task)

    def _end(self, task: TextTask) -> None:
        del self._awaited[task]
        self._on_end(task)

    def forget(self, task: TextTask) -> None:
        self._awaited.pop(task, None)
