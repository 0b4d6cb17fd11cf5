"""Sets up a text rank's tiers. It leaves --kv-dir alone, so a large or hung folder doesn't delay the rank."""

from msgspec import structs

from adapter.payload import Payload
from node.process.messages import Boot
from node.rank.boot.loaded import Loaded
from node.settings import StartupError, TierSettings
from node.text.scheduler import TextScheduler
from node.tiers.disk import Disk
from node.tiers.memory import HostMemory
from node.tiers.state import Tiers
from node.tiers.tier import Geometry


def open_tiers(boot: Boot, loaded: Loaded, settings: TierSettings) -> tuple[Tiers, HostMemory] | None:
    """None for a rank that has no cache, such as a vision model's encode rank."""
    scheduler, store = loaded.scheduler, loaded.store
    if not (isinstance(scheduler, TextScheduler) and store):
        return None
    if scheduler.identity.layout != store.layout.whole.name:
        raise StartupError("--shard-layout own can't go with --kv-host-gib or --kv-dir. Leave it out.")
    geometry = Geometry(scheduler.identity)
    block_bytes = max(geometry.block_pages) * geometry.page_bytes
    if 0 < settings.host_bytes < block_bytes:
        raise StartupError(f"--kv-host-gib has no room for one block, which takes {block_bytes / 2**20:.3g} MiB.")
    if settings.folder and settings.folder_bytes < 3 * block_bytes:
        raise StartupError(f"--kv-dir-gib must have room for three blocks, of {block_bytes / 2**20:.3g} MiB each.")
    tiers = Tiers(scheduler, settings, geometry)
    return tiers, HostMemory(boot, store, tiers.host.total_pages)


def open_disk(boot: Boot, tiers: Tiers, memory: HostMemory, settings: TierSettings) -> Disk | None:
    if not settings.folder:
        return None
    assert boot.checksum
    return Disk(settings, geometry_of_files(tiers.host.geometry.identity, boot.checksum), memory)


def geometry_of_files(identity: Payload, checksum: str) -> Geometry:
    """Files outlive an edit of the weights, which the payload's fingerprint may miss, so theirs covers every byte."""
    return Geometry(structs.replace(identity, fingerprint=f"{identity.fingerprint}:{checksum}"))
