"""Builds a rank's core and its loops around a loaded model. Only the lead worker has them."""

from collections.abc import Callable

from adapter.auth import Keys
from adapter.card import TextCard
from adapter.handoff import Ask, TransferRequest
from adapter.messages import Command
from adapter.server import Server
from node.process.child import Channel
from node.process.messages import Boot, ToRank
from node.rank.boot.loaded import Loaded
from node.rank.boot.tiers import open_disk, open_tiers
from node.rank.control_loop import ControlLoop
from node.rank.core import RankCore
from node.rank.handoff_loop import HandoffLoop
from node.rank.locked_core import LockedCore
from node.rank.lora_catalog import LoraCatalog
from node.rank.lora_loader import LoraLoader
from node.rank.step_loop import StepLoop
from node.rank.tier_loops import TierLoops
from node.rank.watchdog import Watchdog


def build_loops(
    boot: Boot, engine: Channel[ToRank], loaded: Loaded
) -> tuple[Callable[[], None], dict[str, Callable[[], None]]]:
    """The step loop, which the calling thread must run, and the other loops by the names of their threads."""
    settings = boot.settings
    keys = Keys(settings.secret) if settings.secret else None
    tiers, host_memory = (settings.tiers and open_tiers(boot, loaded, settings.tiers)) or (None, None)
    locked = LockedCore(RankCore(loaded.scheduler, _catalog(loaded), tiers), loaded.prepare)
    handoff = _handoff_loop(boot, loaded, locked, keys)
    control = ControlLoop(
        locked,
        Server[Command](boot.control_fd, keys, Command),
        engine,
        loaded.card,
        Watchdog(settings, computes_on_this_thread=boot.spec.device == "cpu" and not boot.group),
        keys=keys if settings.handoff_encryption else None,
        measure=handoff.measure,
        transport=settings.transport if loaded.store else "tcp",  # an image rank's tensors go in its messages
        loras=LoraLoader(locked, loaded.loras) if loaded.loras else None,
        expand=loaded.expand,
    )
    loops: dict[str, Callable[[], None]] = {"control": control.run, "handoff": handoff.run}
    if settings.tiers and tiers and host_memory:
        disk = open_disk(boot, tiers, host_memory, settings.tiers)
        loops |= TierLoops(locked, tiers, host_memory, handoff, disk).loops
    return StepLoop(locked, loaded.runner).run, loops


def _catalog(loaded: Loaded) -> LoraCatalog | None:
    if not (library := loaded.loras):
        return None
    of_pipeline = not isinstance(loaded.card, TextCard)
    return LoraCatalog(library.from_flags, takes_loads=library.settings.takes_loads, of_pipeline=of_pipeline)


def _handoff_loop(boot: Boot, loaded: Loaded, locked: LockedCore, keys: Keys | None) -> HandoffLoop:
    settings, messages = boot.settings, Ask | TransferRequest
    server = Server[Ask | TransferRequest](boot.handoff_fd, keys if settings.handoff_encryption else None, messages)
    followers = [(joined.address, joined.shard) for joined in loaded.followers if joined.shard]
    return HandoffLoop(locked, server, loaded.store, keys, settings, followers, boot.group.key if boot.group else None)
