"""Every flag of `serve`, `node` and `router`, and the settings that they make."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from adapter.auth import MIN_SECRET_LENGTH, is_loopback
from baton import lists
from baton.flags import flag
from node.logs import Level, LogSettings
from node.settings import Dtype, Kernels, ModelSettings, NodeSettings, RankSettings, StartupError, Transport
from router.settings import DispatchSettings, Policy, RouterSettings, Split

_MODEL, _RANK, _NODE, _DISPATCH = ModelSettings(), RankSettings(), NodeSettings(source=""), DispatchSettings()


@dataclass
class Access:
    """Network and access"""

    host: str = flag("127.0.0.1", "The address to bind. 0.0.0.0 is every interface.")
    api_key: str | None = flag(None, "The key that clients must send. A node shows it to a router that has no secret.")
    cluster_secret: str | None = flag(None, "Authenticates and encrypts all traffic between ranks and routers.")
    insecure: bool = flag(False, "Accept ranks and pollers from other hosts without a cluster secret.")
    grace_period: float = flag(30.0, "Seconds that open requests get after SIGTERM.", min=0)
    log_level: Level = flag("info", "The least severe messages to show.", case_sensitive=False)

    def __post_init__(self) -> None:
        # A value that was read from a file, or from a Kubernetes Secret, often ends in a newline.
        self.host = self.host.strip().strip("[]")
        self.api_key = self.api_key and self.api_key.strip()
        self.cluster_secret = self.cluster_secret and self.cluster_secret.strip()
        if self.api_key == "":
            raise StartupError("--api-key is empty. Give a key, or leave the flag out.")
        if self.cluster_secret is not None and len(self.cluster_secret) < MIN_SECRET_LENGTH:
            raise StartupError(
                f"--cluster-secret needs {MIN_SECRET_LENGTH} characters or more: `openssl rand -hex 32`."
            )

    @property
    def logs(self) -> LogSettings:
        return LogSettings(self.log_level)

    @property
    def exposed(self) -> bool:
        """Whether other hosts could reach an unguarded socket on `host`, and nobody has said that they may."""
        try:
            return not (is_loopback(self.host) or self.cluster_secret or self.insecure)
        except (OSError, UnicodeError):
            raise StartupError(f"--host {self.host!r} is neither an address nor a known name.") from None


@dataclass
class ModelOptions:
    """Model"""

    revision: str | None = flag(None, "The branch, tag or commit on the hub.")
    served_model_name: str | None = flag(None, "The name that clients use. The default is MODEL.")
    dtype: Dtype = flag(_MODEL.dtype, "The precision of the weights and the cache.", case_sensitive=False)
    kernels: Kernels = flag(_MODEL.kernels, "Force a set of text kernels.", case_sensitive=False)
    max_model_len: int | None = flag(None, "Limit the context to this many tokens.", min=2)
    chat_template: str | None = flag(None, "A Jinja chat template, or the file that holds one.")
    trust_remote_code: bool = flag(False, "Run Python code that comes with the checkpoint.")
    kv_blocks: int | None = flag(None, "Blocks in each rank's cache. The default fits the memory.", min=1)
    block_size: int = flag(_MODEL.block_size, "Tokens in a block: 16, 32, 64 and so on.", min=16, max=1024)
    max_batch: int = flag(_MODEL.max_batch, "Requests that a rank runs at once.", min=1)
    max_batch_tokens: int = flag(_MODEL.max_batch_tokens, "Tokens in one text step.", min=1)

    def settings(self) -> ModelSettings:
        if self.block_size.bit_count() != 1:
            raise StartupError(f"--block-size must be a power of two, not {self.block_size}.")
        template = self.chat_template
        if template is not None and "{{" not in template and "{%" not in template:
            try:
                template = Path(template).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise StartupError(f"--chat-template is neither a template nor a UTF-8 file: {error}") from None
        return ModelSettings(
            dtype=self.dtype,
            kernels=self.kernels,
            kv_blocks=self.kv_blocks,
            block_size=self.block_size,
            max_batch=self.max_batch,
            max_batch_tokens=self.max_batch_tokens,
            max_model_len=self.max_model_len,
            chat_template=template,
            trust_remote_code=self.trust_remote_code,
        )


@dataclass
class RankOptions:
    """Ranks"""

    ranks: str | None = flag(None, "Such as prefill=1,decode=1. The default suits the model and the hardware.")
    devices: str | None = flag(None, "cpu, cuda, or a list like cuda:0,cuda:1. The default is every GPU, or the CPU.")
    cpu_memory_utilization: float = flag(_NODE.cpu_memory_utilization, "The ranks' share of free RAM.", min=0, max=1)
    gpu_memory_utilization: float = flag(_NODE.gpu_memory_utilization, "Their share of each GPU's.", min=0, max=1)
    control_ports: str | None = flag(
        None, "One for each rank. The default is any.", also="FD_ZMQ_CONTROL_CMD_SERVER_PORTS"
    )
    handoff_ports: str | None = flag(None, "One for each rank. The default is any.")
    metrics_port: int = flag(0, "For the node's /metrics, /health and /ready. 0 is any.", min=0, max=65535)
    advertise_host: str | None = flag(None, "The address that peers dial. The default is the one that the router uses.")
    transport: Transport = flag(_RANK.transport, "How KV moves. auto is the fastest that works.", case_sensitive=False)
    handoff_encryption: Literal["on", "off"] = flag(
        "on", "off leaves tensors plain, which is faster.", case_sensitive=False
    )
    freeze_timeout: float = flag(_RANK.freeze_timeout, "Restart a rank that does nothing for this many seconds.", min=1)
    step_timeout: float = flag(_RANK.step_timeout, "Restart a rank whose step takes this many seconds.", min=1)

    def settings(self, source: str, model: ModelOptions, access: Access, host: str) -> NodeSettings:
        return NodeSettings(
            source=source.strip(),
            revision=model.revision,
            served_name=model.served_model_name,
            roles=lists.roles(self.ranks),
            rank=RankSettings(
                model=model.settings(),
                logs=access.logs,
                secret=access.cluster_secret,
                handoff_encryption=self.handoff_encryption == "on",
                transport=self.transport,
                advertise_host=self.advertise_host,
                freeze_timeout=self.freeze_timeout,
                step_timeout=self.step_timeout,
            ),
            devices=tuple(lists.items(self.devices and self.devices.lower())),
            cpu_memory_utilization=self.cpu_memory_utilization,
            gpu_memory_utilization=self.gpu_memory_utilization,
            host=host,
            control_ports=lists.ports(self.control_ports, "--control-ports"),
            handoff_ports=lists.ports(self.handoff_ports, "--handoff-ports"),
            grace_period=access.grace_period,
        )


@dataclass
class RouterOptions:
    """Routing"""

    port: int = flag(8000, "The HTTP port. 0 is any.", min=0, max=65535)
    split: Split = flag(_DISPATCH.split, "always puts each stage on a rank of its role.", case_sensitive=False)
    policy: Policy = flag(_DISPATCH.policy, "How to choose among ranks.", case_sensitive=False)
    first_token_target: float = flag(_DISPATCH.first_token_target, "Seconds; --split auto keeps to it.", min=0.001)
    gap_target: float = flag(_DISPATCH.gap_target, "Seconds between tokens; likewise.", min=0.001, max=3600)
    poll_interval: float = flag(_DISPATCH.poll_interval, "Seconds between polls of a rank.", min=0.001, max=5)
    rank_timeout: float = flag(_DISPATCH.rank_timeout, "Move a rank's work after this many silent seconds.", min=0.5)
    max_queue: int = flag(_DISPATCH.max_queue, "Requests that may wait for each model, before a 429.", min=1)
    queue_timeout: float = flag(_DISPATCH.queue_timeout, "Seconds that one may wait, before a 429.", min=0)
    recovery_timeout: float = flag(_DISPATCH.recovery_timeout, "Seconds to wait for a lost role, before a 503.", min=0)

    def settings(self, ranks: tuple[str, ...], access: Access, *, rank_metrics: bool = False) -> RouterSettings:
        return RouterSettings(
            dispatch=DispatchSettings(**{name: getattr(self, name) for name in DispatchSettings.__struct_fields__}),
            ranks=ranks,
            api_key=access.api_key,
            secret=access.cluster_secret,
            insecure=access.insecure,
            grace_period=access.grace_period,
            rank_metrics=rank_metrics,
        )
