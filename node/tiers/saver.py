"""Decides which of the cache's blocks to copy to the tiers, and when. A state machine with no I/O.

Host memory gets a block shortly before the cache would evict it. Files get it as soon as it is finished, so that it
outlasts a crash. Windows and states are saved only at checkpoints, once their task has let go of them.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice

from adapter.tiers import FILES, HOST
from node.cache.block import Block
from node.cache.block_pool import BlockPool
from node.tiers.folder import MAX_KNOWN, FolderTier, Start
from node.tiers.host import Entry, HostTier
from node.tiers.jobs import Save, Write
from node.tiers.tier import Name

AHEAD = 1 / 4  # the share of host memory that holds blocks which the cache has not evicted yet
PATIENCE_SECONDS = 2.0  # the longest that an admission waits for one save
USES_AT_ONCE = 1024  # files to mark as used in one job
Savers = dict[BlockPool, "Saver"]


class Saver:
    """It watches one replica's prefix cache."""

    def __init__(
        self,
        pool: BlockPool,
        host: HostTier,
        folder: FolderTier | None,
        start: Start,
        count: Callable[[str, int], None],
        savers: Savers,
    ) -> None:
        """`count` takes a tier's name, and the bytes that were saved there. All the `savers` share the tiers."""
        self._pool, self._host, self._folder, self._start, self._count = pool, host, folder, start, count
        self._geometry, self._savers = host.geometry, savers
        self._ahead = int(AHEAD * host.capacity_pages / pool.holders.replicas)
        self.keeps_all = self._ahead >= pool.total  # host memory has room for a copy of the whole cache
        self.hurries = False  # the rank is about to exit
        # The last blocks in the order of eviction. All before them are in a tier, or on their way.
        self._leaving: OrderedDict[Block, None] = OrderedDict()
        self._leaving_pages = 0
        self._saving_leavers: Save | None = None
        # On the way to files.
        self._unwritten: OrderedDict[Name, None] = OrderedDict()
        self._staging: Save | None = None
        self._staged: deque[Entry] = deque()
        self._pages_for_files = 0  # pinned in host memory
        self._used: OrderedDict[Name, None] = OrderedDict()
        pool.prefix_cache.watcher = self

    # From the prefix cache.

    def cached(self, block: Block) -> None:
        if self._folder and block.pages and (name := _name(block)).group == 0 and name.key not in self._folder.known:
            self._write_later(name)

    def released(self, block: Block) -> None:
        self.taken(block)
        if not block.pages:
            return
        self._leaving[block] = None
        self._leaving_pages += len(block.pages)
        if self._folder and (name := _name(block)).key in self._folder.known:
            _put_last(self._used, name)
        elif self._folder:
            self._write_later(name)

    def taken(self, block: Block) -> None:
        if block in self._leaving:
            del self._leaving[block]
            self._leaving_pages -= len(block.pages)

    def _write_later(self, name: Name) -> None:
        if self._fits_folder(name):
            _put_last(self._unwritten, name)

    def _fits_folder(self, name: Name) -> bool:
        """A text that is longer than the cap would push its own head out."""
        geometry = self._geometry
        before = (name.end // geometry.identity.block_size - 1) * geometry.block_pages[0] * geometry.page_bytes
        return self._folder is not None and before + geometry.size([name]) <= self._folder.limit

    # Copies.

    @property
    def has_a_batch(self) -> bool:
        return len(self._unwritten) * self._geometry.block_pages[0] >= self._geometry.batch_pages

    def advance(self) -> None:
        self._save_leavers(self._ahead, self._geometry.batch_pages)
        if self._folder:
            self._stage(self._folder)
            self._write(self._folder)

    def is_saving_for(self, pages: int, now: float) -> bool:
        """Whether to put off taking this many of the free pages, because what they hold is being saved.

        That waits only for a copy to host memory, and never for a disk.
        """
        if pages <= self._pool.num_blank:
            return False
        self._save_leavers(pages, self._host.total_pages)
        save, safe = self._saving_leavers, self._pool.num_free - self._leaving_pages
        if save:
            safe -= sum(map(len, save.pages))
        elif self._leaving and _name(next(iter(self._leaving))).key in self._host.entries:
            save = self._staging
        return safe < pages and save is not None and now - save.began < PATIENCE_SECONDS

    def _save_leavers(self, pages: int, most: int) -> None:
        """Sees to it that the next `pages` to be allocated hold nothing that is only in the cache."""
        host, batch = self._host, list[tuple[Block, Entry]]()
        while not self._saving_leavers and self._leaving and self._pool.num_free - self._leaving_pages < pages:
            block = next(iter(self._leaving))
            name = _name(block)
            if name.key in host:
                host.keep(entry := host.pin(name.key))
                host.unpin(entry)
            elif name.key in host.entries or most <= 0:
                break
            elif host.capacity_pages or name in self._unwritten:
                if not (host.capacity_pages or self._can_stage(name)) or not (new := host.allocate(name)):
                    break
                batch.append((block, new))
                most -= len(new.pages)
                if not host.capacity_pages:
                    del self._unwritten[name]
                    self._pages_for_files += len(new.pages)
            self.taken(block)
        if batch:
            self._saving_leavers = self._save(batch, for_files=not host.capacity_pages)

    def _can_stage(self, name: Name) -> bool:
        staged = sum(saver._pages_for_files for saver in self._savers.values())
        return staged + self._geometry.pages([name]) <= self._geometry.staging_pages // 2

    def _stage(self, folder: FolderTier) -> None:
        host, cache, batch = self._host, self._pool.prefix_cache, list[tuple[Block, Entry]]()
        while self._unwritten and not self._staging:
            # A task lets go of its tail first, so the last in line is the head of the latest text.
            name = next(reversed(self._unwritten) if self.hurries else iter(self._unwritten))
            if name.key in folder.known:
                _put_last(self._used, name)
            elif name.key in host or name.key in cache:
                if not self._can_stage(name):
                    break
                if name.key in host:
                    self._staged.append(host.pin(name.key))
                elif name.key not in host.entries and (entry := host.allocate(name)):
                    batch.append((cache[name.key], entry))
                else:
                    break
                self._pages_for_files += self._geometry.pages([name])
            elif name.key in host.entries:
                break
            del self._unwritten[name]
        if batch:
            self._staging = self._save(batch, for_files=True)

    def _save(self, batch: list[tuple[Block, Entry]], *, for_files: bool) -> Save:
        save = Save([entry for _, entry in batch], [block.pages for block, _ in batch])

        def saved() -> None:
            leaves = save is self._saving_leavers
            self._saving_leavers, self._staging = (None, self._staging) if leaves else (self._saving_leavers, None)
            for block, entry in batch:
                # A block that leaves the cache never comes back, so one that is still there was not overwritten.
                entry.filled = block.key == entry.name.key and not (save.fault or save.stale)
                if entry.filled and (leaves or self.keeps_all) and self._host.capacity_pages:
                    self._host.keep(entry)
                    self._count(HOST, self._geometry.size([entry.name]))
                if not entry.filled:
                    self._host.forget(entry)
                if for_files and entry.filled:
                    self._staged.append(entry)
                elif for_files:
                    self._unstage(entry)
                else:
                    self._host.unpin(entry)

        self._start(save, saved)
        return save

    def _unstage(self, entry: Entry) -> None:
        self._pages_for_files -= len(entry.pages)
        self._host.unpin(entry)

    def _write(self, folder: FolderTier) -> None:
        if not (self._staged or self._used) or (room := folder.room()) <= 0:
            return
        geometry, write = self._geometry, Write([], list(islice(self._used, USES_AT_ONCE)))
        room = min(room, geometry.batch_pages * geometry.page_bytes)
        while self._staged and room > 0:
            write.entries.append(entry := self._staged.popleft())
            room -= geometry.size([entry.name])
        for name in write.used:
            del self._used[name]

        def written() -> None:
            self._count(FILES, write.written)
            if write.fault and not write.stale:
                return self._staged.extendleft(reversed(write.entries))
            for entry in write.entries:
                self._unstage(entry)
            if not write.stale:
                folder.learn(entry.name for entry in write.entries)
                folder.forget(write.absent)
                for name in write.absent:
                    self._write_later(name)

        folder.start(write, written)

    # Accounts.

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten or self._pages_for_files or self._used)

    def reset(self) -> None:
        while self._staged:
            self._unstage(self._staged.pop())
        for queue in (self._leaving, self._unwritten, self._used):
            queue.clear()
        self._leaving_pages = 0

    def pinned(self) -> Iterator[Entry]:
        """Apart from those in jobs."""
        return iter(self._staged)

    def check_invariants(self) -> None:
        assert self._leaving_pages == sum(len(block.pages) for block in self._leaving), "leavers are miscounted"
        assert all(block in self._pool.prefix_cache.evictable for block in self._leaving), "a leaver is not evictable"


def _name(block: Block) -> Name:
    assert block.key is not None
    return Name(*block.key, block.end)


def _put_last(queue: OrderedDict[Name, None], name: Name) -> None:
    queue[name] = None
    queue.move_to_end(name)
    if len(queue) > MAX_KNOWN:  # the disk has fallen far behind
        queue.popitem(last=False)
