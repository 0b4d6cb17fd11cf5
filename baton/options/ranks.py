"""Flags for a node's ranks."""

from dataclasses import dataclass
from typing import Literal

from baton.options import lists
from baton.options.access import Access
from baton.options.flags import flag
from baton.options.model import ModelOptions
from baton.options.sharding import ShardingOptions
from node.settings import NodeSettings, RankSettings, Transport

_RANK, _NODE = RankSettings(), NodeSettings(source="")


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
    handoff_ports: str | None = flag(None, "One for each worker. The default is any.")
    stream_ports: str | None = flag(None, "For KV over TCP: one for each text worker. The default is any.")
    metrics_port: int = flag(0, "For the node's /metrics, /health and /ready. 0 is any.", min=0, max=65535)
    advertise_host: str | None = flag(None, "The address that peers dial. The default is the one that the router uses.")
    transport: Transport = flag(
        _RANK.transport, "How KV moves. auto is the fastest that works for each pair.", case_sensitive=False
    )
    handoff_encryption: Literal["on", "off"] = flag(
        "on", "off leaves tensors plain, which is faster.", case_sensitive=False
    )
    freeze_timeout: float = flag(
        _RANK.freeze_timeout, "Restart a rank that is silent or hung for this many seconds.", min=1
    )
    step_timeout: float = flag(_RANK.step_timeout, "Restart a rank whose step takes this many seconds.", min=1)

    def settings(
        self, source: str, model: ModelOptions, access: Access, host: str, workers: ShardingOptions
    ) -> NodeSettings:
        return NodeSettings(
            source=source.strip(),
            revision=model.revision,
            served_name=model.served_model_name,
            roles=lists.roles(self.ranks),
            rank=RankSettings(
                model=model.settings(),
                max_batch=model.max_batch,
                max_batch_tokens=model.max_batch_tokens,
                sharding=workers.sharding(),
                model_version=lists.version(model.model_version or ""),
                logs=access.logs,
                secret=access.cluster_secret,
                handoff_encryption=self.handoff_encryption == "on",
                transport=self.transport,
                stream_ports=lists.ports(self.stream_ports, "--stream-ports"),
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
            launcher=workers.launcher,
            ray_address=workers.ray_address.strip(),
            ray_cpus=workers.ray_cpus,
        )
