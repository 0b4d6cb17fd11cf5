"""Flags for splitting a rank among workers, and for starting them."""

from dataclasses import dataclass

from baton.options.flags import flag
from node.settings import Launcher, NodeSettings, Sharding, StartupError

MAX_WORKERS = 256
_NODE = NodeSettings(source="")


@dataclass
class ShardingOptions:
    """Workers"""

    tp: int = flag(1, "Text: split each layer among this many workers.", min=1)
    pp: int = flag(1, "Text: split the layers into this many runs, each on workers of its own.", min=1)
    ep: int = flag(1, "Text: deal whole experts out this many ways. Alone, it also sets --tp.", min=1)
    cfg_parallel: int = flag(1, "Images: 2 denoises for the prompt and the negative prompt at once.", min=1, max=2)
    cp: int = flag(1, "Images: split an image's tokens among this many workers.", min=1)
    launcher: Launcher = flag(_NODE.launcher, "What starts the workers.", case_sensitive=False)
    ray_address: str = flag(_NODE.ray_address, "HOST:PORT of the Ray head. auto finds a cluster that this host is in.")
    ray_cpus: int = flag(_NODE.ray_cpus, "The CPUs that each worker asks of Ray.", min=1)

    def sharding(self) -> Sharding:
        tp = self.ep if self.tp == 1 else self.tp
        sharding = Sharding(tp=tp, pp=self.pp, ep=self.ep, cfg_parallel=self.cfg_parallel, cp=self.cp)
        if sharding.workers > MAX_WORKERS:
            raise StartupError(f"{sharding} asks for {sharding.workers} workers. A rank has at most {MAX_WORKERS}.")
        if tp % self.ep:
            fitting = ", ".join(str(size) for size in range(1, tp + 1) if tp % size == 0)
            raise StartupError(f"--ep {self.ep} doesn't divide --tp {tp}. These would: --ep {fitting}.")
        return sharding
