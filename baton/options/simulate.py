"""Flags for `baton simulate`."""

from dataclasses import dataclass

from baton.options.flags import flag
from node.settings import Dtype, KvCacheDtype, NodeSettings, Quantization
from router.settings import DispatchSettings, Policy, Split

MEASURED = "prefill_speed", "decode_speed", "context_speed", "cache_tokens", "token_bytes"  # a MODEL replaces these
GPU_LINK_SPEED = 50e9
_DISPATCH, _NODE = DispatchSettings(), NodeSettings(source="")


@dataclass
class LoadOptions:
    """Load"""

    trace: str | None = flag(None, "A file in Mooncake's format.", metavar="PATH")
    time_scale: float = flag(1.0, "Multiplies the trace's times, so 2 halves the rate.", min=0)
    load: str = flag(
        "4:2048/128",
        "Without a trace: RATE:PROMPT/OUTPUT. Shapes that mix are joined by +, and phases that take turns by commas. "
        "100x512/16 is a batch of 100 prompts, and 512/16@5 has priority 5.",
    )
    tenant: list[str] | None = flag(None, "One tenant's load, in place of --load. Repeat it.", metavar="NAME=LOAD")
    tenants: str | None = flag(None, "A router's tenants file, for their weights and priorities.", metavar="FILE")
    phase_seconds: float = flag(60.0, "How long each phase lasts.", min=0.01)
    duration: float | None = flag(None, "Seconds of arrivals. The default is the whole trace, or 60 a phase.", min=0.01)
    max_output: int | None = flag(None, "Cut answers to this many tokens, to size prefill alone, quickly.", min=1)
    seed: int = flag(0, "Fixes the arrivals.")


@dataclass
class CostOptions:
    """A rank"""

    prefill_speed: float = flag(8000.0, "Tokens per second: speeds.prefill in /ranks.", min=0.001)
    decode_speed: float = flag(66.0, "Empty steps per second: speeds.decode in /ranks.", min=0.001)
    context_speed: float | None = flag(
        None, "Cached tokens per second that decoding reads. The default is free.", min=1
    )
    acceptance: float = flag(
        0.0, "The chance that a proposed token is right if those before it are. 0 is no speculation.", min=0, max=1
    )
    draft_speed: float | None = flag(None, "Steps per second of the proposer. The default is free.", min=0.001)
    cache_tokens: int = flag(2_048_000, "max_block_num times block_size in /ranks.", min=512)
    token_bytes: int = flag(131_072, "Of the cache: block_bytes over block_size in /ranks.", min=1)
    link_speed: float | None = flag(
        None, "Bytes per second of a handoff: 10e9. With MODEL, of each GPU's link to other hosts: 50e9.", min=1
    )
    max_batch: int | None = flag(None, "Requests that a rank runs at once: 64, or with MODEL as for a node.", min=1)
    max_batch_tokens: int | None = flag(None, "Tokens in one step: 2048, or with MODEL as for a node.", min=1)
    kv_host_gib: float = flag(0.0, "As for a node.", min=0, max=1e9)
    kv_dir_gib: float = flag(0.0, "The cap of a folder that all ranks share. 0 is no folder.", min=0, max=1e9)
    host_speed: float = flag(20e9, "Bytes per second between a rank's cache and its host memory.", min=1)
    disk_speed: float = flag(5e9, "Bytes per second at which each rank reads that folder, and writes it.", min=1)

    @property
    def draft_seconds(self) -> float:
        return 1 / self.draft_speed if self.draft_speed else 0.0


@dataclass
class GpuOptions:
    """With MODEL, in place of a rank's speeds. The defaults are an H100's."""

    gpus: str = flag("8", "Numbers of GPUs to plan for, such as 64 or 32,48,64.")
    arithmetic: float = flag(798e12, "A GPU's floating-point operations per second.", min=1e9)
    bandwidth: float = flag(3e12, "Bytes per second that a GPU reads from its memory.", min=1e9)
    gpu_memory_gib: float = flag(80.0, "A GPU's memory.", min=1, max=1e6)
    gpu_memory_utilization: float = flag(_NODE.gpu_memory_utilization, "As for a node.", min=0.01, max=1)
    gpus_per_host: int = flag(8, "A rank with more spans hosts.", min=1)
    host_link_speed: float = flag(450e9, "Bytes per second from a GPU to the others of its host.", min=1)
    prefill_layout: list[str] | None = flag(
        None,
        "A node's flags, such as '--tp 8 --pp 2' or tp=8,pp=2. Repeat it. The default is the best.",
        metavar="FLAGS",
    )
    decode_layout: list[str] | None = flag(None, "The same, for decode ranks.", metavar="FLAGS")
    dtype: Dtype = flag("auto", "As for a node.", case_sensitive=False)
    quantization: Quantization | None = flag(None, "As for a node.", case_sensitive=False)
    kv_cache_dtype: KvCacheDtype = flag("auto", "As for a node.", case_sensitive=False)
    max_model_len: int | None = flag(None, "As for a node.", min=2)


@dataclass
class PlanOptions:
    """Cluster and targets"""

    prefill: str = flag("1-4", "Numbers of prefill ranks to try, such as 2, 1-4 or 2,4,8.")
    decode: str = flag("1-4", "Numbers of decode ranks to try.")
    routers: int = flag(1, "Routers, which take the requests in turn.", min=1, max=64)
    first_token_target: float = flag(_DISPATCH.first_token_target, "Seconds.", min=0.001)
    gap_target: float = flag(_DISPATCH.gap_target, "Seconds, for every gap between tokens.", min=0.001, max=3600)
    attainment: float = flag(0.9, "The share of requests that must meet both.", min=0, max=1)
    split: Split = flag(_DISPATCH.split, "As for a router.", case_sensitive=False)
    policy: Policy = flag(_DISPATCH.policy, "As for a router.", case_sensitive=False)
    rebalance: bool = flag(False, "As for a router.")
    max_queue: int = flag(_DISPATCH.max_queue, "As for a router.", min=1)
    poll_interval: float = flag(
        0.25, "As for a router, but longer, since polls are most of the work.", min=0.001, max=5
    )
    output: str = flag("simulation", "Write PATH.json and PATH.html.", metavar="PATH")
