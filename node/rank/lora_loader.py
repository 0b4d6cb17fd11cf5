"""Does a rank's slow work on LoRA adapters, off its loops: one thread reads them, and another pages them in."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from adapter.lora import MAX_LORAS, Lora
from adapter.messages import LoadLora, Peer, Reply
from node.rank.core import RankCore
from node.rank.locked_core import LockedCore
from node.scheduling.lora_slots import LoraSlot
from node.settings import StartupError

if TYPE_CHECKING:
    from node.linear.lora.library import LoraLibrary, Updates

log = logging.getLogger("baton.rank")


class LoraLoader:
    """The library's weights change only under the core's lock, in step with its catalog."""

    def __init__(self, locked: LockedCore, library: "LoraLibrary") -> None:
        self._locked, self._library = locked, library
        self._reader, self._pager = ThreadPoolExecutor(1, "lora-read"), ThreadPoolExecutor(1, "lora-page")

    def load(self, peer: Peer, command: LoadLora) -> None:
        self._reader.submit(self._answer, peer, command)

    def _answer(self, peer: Peer, command: LoadLora) -> None:
        try:
            reply = Reply(command.task_id, self._load(command.lora))
        except StartupError as refusal:
            reply = Reply(command.task_id, error=str(refusal))
        except Exception as error:
            log.exception("loading the adapter %s failed", command.lora.name)
            reply = Reply(command.task_id, error=f"{type(error).__name__}: {error}")
        self._locked.replies.put([(peer, reply)])  # behind the reports that tell routers of it

    def _load(self, wanted: Lora) -> Lora:
        with self._locked.acquire(wake=False) as (core, _):
            if (known := core.catalog.by_name.get(wanted.name)) and not wanted.supersedes(known):
                return known  # every router asks
            has_room = core.catalog.has_room_for(wanted.name)
            if has_room and wanted.digest in core.catalog.digests:  # its files may be gone by now
                self.apply(core, wanted)
                return wanted
        if not has_room:
            raise StartupError(f"A rank keeps at most {MAX_LORAS} adapters. Unload some.")
        lora, updates = self._library.read(wanted)
        with self._locked.acquire(wake=False) as (core, _):
            self._library.weights[lora.digest] = updates
            self.apply(core, lora)
        return lora

    def apply(self, core: RankCore, lora: Lora) -> None:
        if core.change_catalog(lora):
            what = f"from {lora.source} ({lora.digest}) is loaded" if lora.digest else "is unloaded"
            log.info("the adapter %s %s", lora.name, what)
        self._library.weights = {digest: self._library.weights[digest] for digest in core.catalog.digests}

    def page_in(self, core: RankCore) -> None:
        """Starts on the slots that the scheduler has given to other adapters."""
        while core.scheduler.loras.to_page_in:
            slot = core.scheduler.loras.to_page_in.pop(0)
            self._pager.submit(self._page_in, slot, self._library.weights[slot.digest])

    def _page_in(self, slot: LoraSlot, updates: "Updates") -> None:
        try:
            problem = self._library.pager.page_in(slot.number, updates)
        except Exception as error:  # a follower has died
            problem = f"{type(error).__name__}: {error}"[:300]
        with self._locked.acquire() as (core, _):
            core.paged_in(slot, problem)
