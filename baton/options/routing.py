"""Flags for a router."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec

from msgspec import structs

from baton.options import lists
from baton.options.access import Access
from baton.options.clients import ClientOptions
from baton.options.flags import flag
from node.settings import StartupError
from router.settings import DispatchSettings, Policy, RouterSettings, Split

log = logging.getLogger("baton.router")

_DISPATCH = DispatchSettings()


@dataclass
class RouterOptions:
    """Routing"""

    port: int = flag(8000, "The HTTP port. 0 is any.", min=0, max=65535)
    workers: int = flag(1, "Router processes that share the port.", min=1, max=64)
    split: Split = flag(_DISPATCH.split, "always puts each stage on a rank of its role.", case_sensitive=False)
    policy: Policy = flag(_DISPATCH.policy, "How to choose among ranks.", case_sensitive=False)
    first_token_target: float = flag(_DISPATCH.first_token_target, "Seconds; --split auto keeps to it.", min=0.001)
    gap_target: float = flag(_DISPATCH.gap_target, "Seconds between tokens; likewise.", min=0.001, max=3600)
    poll_interval: float = flag(_DISPATCH.poll_interval, "Seconds between payloads of a busy rank.", min=0.001, max=5)
    rank_timeout: float = flag(_DISPATCH.rank_timeout, "Move a rank's work after this many silent seconds.", min=0.5)
    max_queue: int = flag(_DISPATCH.max_queue, "HTTP requests that may wait for each model, before a 429.", min=1)
    queue_timeout: float = flag(_DISPATCH.queue_timeout, "Seconds that one may wait, before a 429.", min=0)
    recovery_timeout: float = flag(_DISPATCH.recovery_timeout, "Seconds to wait for a lost role, before a 503.", min=0)
    rebalance: bool = flag(False, "Change text ranks between prefill and decode as the load asks.")
    min_prefill: int = flag(_DISPATCH.min_prefill, "Prefill ranks that --rebalance leaves.", min=1)
    min_decode: int = flag(_DISPATCH.min_decode, "Decode ranks that --rebalance leaves.", min=1)
    traffic: list[str] | None = flag(
        None,
        "The share of its model's requests that a --model-version gets. Other versions get the rest. Repeat it.",
        metavar="VERSION=PERCENT",
    )
    vllm_metrics: bool = flag(False, "Give /metrics under vLLM's names too.")
    otlp_endpoint: str | None = flag(None, "Send traces to this OTLP/HTTP collector, such as http://HOST:4318.")

    def __post_init__(self) -> None:
        self.otlp_endpoint = _traces_url(self.otlp_endpoint or "")

    def settings(
        self,
        ranks: tuple[str, ...],
        access: Access,
        clients: ClientOptions,
        *,
        names: tuple[str, ...] = (),
        rank_metrics: bool = False,
    ) -> RouterSettings:
        if clients.tenants and not access.admin_key:
            log.warning("Without --admin-key, every tenant may change ranks' roles and see the others' requests.")
        dispatch = {name: getattr(self, name) for name in DispatchSettings.__struct_fields__}
        dispatch["traffic"] = lists.percents(self.traffic or ())
        return RouterSettings(
            dispatch=DispatchSettings(**dispatch),
            ranks=ranks,
            rank_names=names,
            http=structs.replace(clients.http, link_key=access.link_key()),
            api_keys=tuple(access.api_key or ()),
            admin_key=access.admin_key,
            tenants=clients.tenants,
            secret=access.cluster_secret,
            insecure=access.insecure,
            grace_period=access.grace_period,
            rank_metrics=rank_metrics,
            workers=self.workers,
            vllm_metrics=self.vllm_metrics,
            otlp_endpoint=self.otlp_endpoint,
        )


def _traces_url(endpoint: str) -> str | None:
    urls = lists.urls([endpoint], "--otlp-endpoint", example="http://HOST:4318")
    if not urls:
        return None
    if len(urls) > 1:
        raise StartupError(f"--otlp-endpoint takes one URL, not {len(urls)}.")
    try:
        found = find_spec("opentelemetry.exporter.otlp.proto.http")
    except ModuleNotFoundError:  # of a package above it
        found = None
    if not found:
        raise StartupError("--otlp-endpoint needs OpenTelemetry. In Baton's folder, run: pip install '.[otel]'")
    return urls[0].removesuffix("/v1/traces") + "/v1/traces"
