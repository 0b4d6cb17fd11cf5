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
    dp_attention: int = flag(
        1, "Text: this many workers each take requests of their own, and share the experts.", min=1
    )
    moe_dp: int = flag(1, "Text: under --dp-attention or --cp, hold the experts in this many copies.", min=1)
    cfg_parallel: int = flag(1, "Images: 2 denoises for the prompt and the negative prompt at once.", min=1, max=2)
    cp: int = flag(1, "Split the tokens of a text and its cache, or of an image, among this many workers.", min=1)
    launcher: Launcher = flag(_NODE.launcher, "What starts the workers.", case_sensitive=False)
    ray_address: str = flag(_NODE.ray_address, "HOST:PORT of the Ray head. auto finds a cluster that this host is in.")
    ray_cpus: int = flag(_NODE.ray_cpus, "The CPUs that each worker asks of Ray.", min=1)

    def sharding(self) -> Sharding:
        tp = self.ep if self.tp == 1 else self.tp
        sharding = Sharding(
            tp=tp, pp=self.pp, ep=self.ep, cfg_parallel=self.cfg_parallel, cp=self.cp,
            dp_attention=self.dp_attention, moe_dp=self.moe_dp,
        )  # fmt: skip
        if sharding.workers > MAX_WORKERS:
            raise StartupError(f"{sharding} asks for {sharding.workers} workers. A rank has at most {MAX_WORKERS}.")
        if tp % self.ep:
            raise StartupError(f"--ep {self.ep} doesn't divide --tp {tp}. These would: --ep {_divisors(tp)}.")
        if sharding.holders % self.moe_dp:
            raise StartupError(
                f"--moe-dp {self.moe_dp} doesn't divide --dp-attention {self.dp_attention} times --cp {self.cp}. "
                f"These would: --moe-dp {_divisors(sharding.holders)}."
            )
        return sharding


def _divisors(count: int) -> str:
    return ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
