"""Flags for the cache's tiers."""

import math
from dataclasses import dataclass

from msgspec import structs

from baton.options.flags import flag
from node.settings import NodeSettings, StartupError, TierSettings
from node.weights.paths import expanded

_TIERS = TierSettings()
_GIB, _HOUR = 2**30, 3600
_MOST = 1e9  # of any of these flags


@dataclass
class TierOptions:
    """Cache tiers"""

    kv_host_gib: float = flag(0.0, "Main memory for each text rank, to keep the blocks that leave its cache.", min=0)
    kv_dir: str | None = flag(
        None, "A folder for cached blocks, which outlast a restart. Nodes may share it.", metavar="DIR"
    )
    kv_dir_gib: float | None = flag(
        None, f"The most that all nodes' files there may take. The default is {_TIERS.folder_bytes // _GIB}."
    )
    kv_dir_hours: float | None = flag(
        None, f"Delete a file that is unused for this long. The default is {_TIERS.expiry_seconds / _HOUR:g}."
    )

    def added_to(self, settings: NodeSettings) -> NodeSettings:
        folder = (self.kv_dir or "").strip()
        for name, value in (("--kv-dir-gib", self.kv_dir_gib), ("--kv-dir-hours", self.kv_dir_hours)):
            if value is not None and not folder:
                raise StartupError(f"{name} limits the files of --kv-dir. Give that folder too, or leave {name} out.")
            if value is not None and not 0 < value <= _MOST:
                raise StartupError(f"{name} takes a number above 0 and up to {_MOST:,.0f}, not {value:g}.")
        if not self.kv_host_gib <= _MOST:
            raise StartupError(f"--kv-host-gib takes a number from 0 to {_MOST:,.0f}, not {self.kv_host_gib:g}.")
        if "://" in folder:
            raise StartupError(f"--kv-dir takes a folder, not the URL {folder}. Mount it, and give its path.")
        if not (folder or self.kv_host_gib):
            return settings
        if str(expanded(folder)).startswith("~"):  # the node would make a folder of that name, and fill it
            raise StartupError(f"--kv-dir {folder} begins with the home folder of an unknown user.")
        tiers = TierSettings(
            host_bytes=math.ceil(self.kv_host_gib * _GIB),
            folder=str(expanded(folder).absolute()) if folder else None,
            folder_bytes=math.ceil(self.kv_dir_gib * _GIB) if self.kv_dir_gib else _TIERS.folder_bytes,
            expiry_seconds=self.kv_dir_hours * _HOUR if self.kv_dir_hours else _TIERS.expiry_seconds,
        )
        return structs.replace(settings, rank=structs.replace(settings.rank, tiers=tiers))
