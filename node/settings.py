"""What a node and its ranks are told at start-up."""

from typing import Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType, structs

from adapter.chat_settings import ChatSettings
from adapter.roles import Role
from node.logs import LogSettings

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Transport = Literal["auto", "tcp", "nixl"]
Launcher = Literal["local", "ray"]
ModelImpl = Literal["auto", "baton", "transformers"]
Quantization = Literal["int8", "int4", "fp8"]
KvCacheDtype = Literal["auto", "fp8"]
WindowCache = Literal["window", "full"]
ShardLayout = Literal["whole", "own"]
Kernels = Literal["auto", "avx512", "avx2", "torch"]
Speculate = Literal["auto", "off", "ngram", "draft", "mtp", "eagle"]
DraftQuantization = Literal["auto", "none", "int8", "int4", "fp8"]


class StartupError(Exception):
    """A cause that the user can mend. It is shown as one message, without a traceback."""


class LoraSettings(Struct, frozen=True, kw_only=True):
    adapters: tuple[tuple[str, str], ...] = ()  # each name, with its folder or hub name
    # The places from which an admin may load more.
    folders: tuple[str, ...] = ()
    hub: tuple[str, ...] = ()  # patterns of OWNER/NAME
    slots: int = 8
    max_rank: int = 16  # 0 until the engine has read the adapters, if no flag gives it
    any_base: bool = False  # take an adapter that names another base model, if its shapes fit

    @property
    def takes_loads(self) -> bool:
        return bool(self.folders or self.hub)


class ModelSettings(Struct, frozen=True, kw_only=True):
    """How to load and run a checkpoint."""

    dtype: Dtype = "auto"
    quantization: Quantization | None = None  # of a 16-bit checkpoint, as it loads
    kv_cache_dtype: KvCacheDtype = "auto"  # auto is `dtype`
    kernels: Kernels = "auto"
    model_impl: ModelImpl = "auto"
    window_cache: WindowCache = "window"  # what a sliding-window layer keeps
    shard_layout: ShardLayout = "whole"  # whose pages a rank under --tp has: the unsharded model's, or a worker's
    kv_blocks: int | None = None  # None sizes the cache from the rank's memory
    commit_cache: bool = False  # otherwise a cache in main memory takes each page when it is first written
    block_size: int = 16
    max_batch: int = 64  # requests that a rank runs at once
    max_batch_tokens: int = 512  # tokens in one text step
    enforce_eager: bool = False  # no CUDA graphs
    max_model_len: int | None = None
    chat_template: str | None = None  # the template's text
    chat: ChatSettings | UnsetType = UNSET  # unset if no flag gives any, so that the card stays as it was released
    trust_remote_code: bool = False
    lora: LoraSettings | None = None  # None keeps no room for adapters
    speculate: Speculate = "auto"
    draft_model: str | None = None  # a draft model or an EAGLE-3 head, named as `NodeSettings.source` is
    draft_quantization: DraftQuantization = "auto"
    pictures: bool = True  # load a vision model's tower
    processor: dict[str, Any] = {}  # options for its image processor
    picture_cache_bytes: int = 2**29  # of main memory, for embeddings

    def has_own_layout(self, sharding: "Sharding") -> bool:
        """Older releases had such a layout only under --tp alone, and a handoff can copy it only between those."""
        return self.shard_layout == "own" and sharding.workers == sharding.tp

    def fingerprint(self, of_checkpoint: str) -> str:
        """A rank's. Quantizing changes the text, so ranks that differ in it neither pair nor resume one another."""
        cache = f"kv-{self.kv_cache_dtype}" if self.kv_cache_dtype != "auto" else None
        return "+".join(filter(None, [of_checkpoint, self.quantization, cache]))


class TierSettings(Struct, frozen=True, kw_only=True):
    """Where a text rank keeps blocks besides its cache."""

    host_bytes: int = 0  # of main memory, for each rank
    folder: str | None = None
    folder_bytes: int = 32 * 2**30  # for all the ranks that share the folder
    expiry_seconds: float = 24 * 3600.0  # since a file's last use


class Sharding(Struct, frozen=True, kw_only=True):
    """How a rank's model is split among its workers. Fields have their flags' names."""

    tp: int = 1  # tensor parallelism: workers that share each layer
    pp: int = 1  # pipeline parallelism: groups of `tp` workers, each with consecutive layers
    ep: int = 1  # expert parallelism: how many ways a group splits the experts; it divides `tp`
    cfg_parallel: int = 1  # groups that split the rows of a denoiser call, such as the two passes of CFG
    cp: int = 1  # context parallelism: how many ways each row's tokens are split, and a text's cache
    dp_attention: int = 1  # replicas of all but the experts, each with requests and a cache of its own
    moe_dp: int = 1  # copies of the experts, each spread over `holders / moe_dp` holders

    @property
    def holders(self) -> int:
        """Of a text rank: the groups of `tp` workers in a pipeline stage. Each has its own tokens and pages."""
        return self.dp_attention * self.cp

    def holder_of(self, worker: int) -> int:
        return worker // self.tp % self.holders

    @property
    def stage_workers(self) -> int:
        return self.holders * self.tp

    @property
    def expert_holders(self) -> int:
        """Those that share one copy of the experts."""
        return self.holders // self.moe_dp

    @property
    def workers(self) -> int:
        return self.stage_workers * self.pp * self.cfg_parallel

    def __str__(self) -> str:
        sizes = ((name.replace("_", "-"), getattr(self, name)) for name in self.__struct_fields__)
        return " ".join(f"--{name} {size}" for name, size in sizes if size > 1)


class WorkerSpec(Struct, frozen=True, kw_only=True):
    """A rank's role, and a worker's share of the machine."""

    role: Role
    device: str = "cpu"
    cores: tuple[int, ...] = ()
    threads: int = 1
    memory: int = 2**31  # bytes of its device that the rank may fill: weights, cache and activations
    followers: tuple["WorkerSpec", ...] = ()  # on a lead: the specs of the rank's other workers


class RankSettings(Struct, frozen=True, kw_only=True):
    """What all of a node's ranks have in common. Times are in seconds."""

    model: ModelSettings = ModelSettings()
    # As the flags give them. Once a rank has its devices, the engine puts these, or limits that suit those, in `model`.
    max_batch: int | None = None
    max_batch_tokens: int | None = None
    sharding: Sharding = Sharding()
    model_version: str = ""
    tiers: TierSettings | None = None
    logs: LogSettings = LogSettings()
    secret: str | None = None
    handoff_encryption: bool = True  # if there is a secret
    transport: Transport = "auto"
    stream_ports: tuple[int, ...] = ()  # each text worker takes one that is free; none picks any
    advertise_host: str | None = None
    freeze_timeout: float = 10.0  # for a rank that is silent, or whose step has hung; see `Watchdog`
    step_timeout: float = 1800.0  # for any step

    @property
    def encrypts_handoffs(self) -> bool:
        return bool(self.secret) and self.handoff_encryption


class NodeSettings(Struct, frozen=True, kw_only=True):
    source: str  # a Hugging Face name, a folder, a GGUF file, or REPO:QUANT
    revision: str | None = None
    served_name: str | None = None
    roles: tuple[Role, ...] = ()  # one for each rank; none picks what suits the model and the hardware
    rank: RankSettings = RankSettings()
    devices: tuple[str, ...] = ()  # none takes every GPU, or else the CPU
    cpu_memory_utilization: float = 0.8
    gpu_memory_utilization: float = 0.9
    host: str = "127.0.0.1"
    control_ports: tuple[int, ...] = ()  # none picks free ones
    handoff_ports: tuple[int, ...] = ()
    grace_period: float = 30.0
    launcher: Launcher = "local"
    ray_address: str = "auto"
    ray_cpus: int = 1  # for each worker

    def with_model(self, **changes: object) -> Self:
        """A copy in which these fields of its ranks' `ModelSettings` differ."""
        model = structs.replace(self.rank.model, **changes)
        return structs.replace(self, rank=structs.replace(self.rank, model=model))
