"""What a rank says of itself when it is polled, and when that changes."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from adapter.cache_groups import FULL_ONLY, CacheGroup, pages_for
from adapter.hashes import HINT_TOKENS
from adapter.roles import Role, Stage
from adapter.tiers import TierReport

PROTOCOL = 1  # goes up only for a change that an older peer can't ignore
# That of a vision model's encode rank. It has no KV cache, which older routers take every text rank to have.
ENCODE_PROTOCOL = 2
PROTOCOLS = (PROTOCOL, ENCODE_PROTOCOL)


class State(StrEnum):
    READY = "ready"
    DRAINING = "draining"  # it finishes what it has, and takes nothing new
    STUCK = "stuck"  # it answers, but its steps no longer complete


class Segment(Struct, frozen=True):
    """Where a process on the same host can open a rank's cache."""

    pid: int
    fd: int


class Process(Struct, frozen=True):
    host: str
    pid: int
    device: str


class Payload(Struct, frozen=True, kw_only=True):
    # FastDeploy's ten fields.
    splitwise_role: Role
    block_size: int
    max_block_num: int = 0
    block_num: int = 0
    available_resource: float = 0.0
    dec_token_num: int = 0
    available_batch: int = 0
    max_batch_size: int = 0
    max_input_token_num: int
    unhandled_request_num: int = 0

    # Who the rank is. These hold for as long as the boot id does.
    protocol: int = PROTOCOL
    rank_id: str
    boot_id: str
    host: str = ""
    pid: int = 0
    model: str
    fingerprint: str  # of the weights, and of any quantization that flags ask for
    version: str = ""  # the operator's name for those weights
    layout: str  # of what it hands off; two ranks pair only if this and the fingerprint are equal
    page_order: str = "tiled"  # or "standard"; it has no part in pairing, since a copy converts
    block_bytes: int = 0  # of a page
    # Only for a cache with windows or states, in which a page is not a block of tokens.
    cache_groups: tuple[CacheGroup, ...] = ()
    max_page_num: int = 0
    # Only under --dp-attention or --cp. The counts of blocks and pages are then those of one replica, the one with the
    # most room, since that is all that a request can have.
    replicas: int = 1
    stripes: int = 1
    stripe_pages: int = 0  # that each worker holds
    card_id: str
    handoff_host: str | None = None  # None: the host at which its control socket was reached
    handoff_port: int = 0
    handoff_encrypted: bool = False
    segment: Segment | None = None
    step_tokens: int = 0  # the most in one step; a step's KV can be pulled only when it has ended
    probes: bool = False  # it takes `Probe` orders, and serves other ranks' probes
    abilities: tuple[str, ...] = ()  # values of `Ability`; a newer rank may name some that this router doesn't know
    speculation: str = ""  # its proposer, by its value of --speculate; empty if it has none
    processor: str = ""  # of a rank that takes pictures: names the settings by which it encodes them
    max_loras: int = 0  # slots for LoRA adapters
    workers: list[Process] = []  # of a sharded rank, lead first
    sibling_ports: list[int] = []  # the control ports of its node's other ranks

    # Its load.
    state: State = State.READY
    running_request_num: int = 0
    decoding_request_num: int = 0  # of those running or queued, how many will decode here
    page_num: int = 0  # free pages, if there are `cache_groups`
    replica_requests: tuple[int, ...] = ()  # the running requests of each replica, if there are several
    queued_block_num: int = 0  # pages that the queued requests will take
    # Work is counted in tokens for prefill and a vision model's encode, latent tokens times steps for denoise, and
    # images for the other image stages. The speed of decode is the steps per second that it would make with nothing in
    # them.
    backlog: dict[Stage, int] = {}
    speeds: dict[Stage, float] = {}
    open_batches: list[tuple[int, int]] = []  # image sizes whose next denoising step has room for one more
    transports: dict[str, str] = {}  # by rank id: how it last pulled from each of its latest peers
    pull_speeds: dict[str, Annotated[float, Meta(gt=0)]] = {}  # for those peers: bytes per second; oldest first
    loaded_loras: tuple[str, ...] = ()  # the digests of the adapters in its slots
    held_loras: tuple[str, ...] = ()  # those that tasks hold, or that a free slot is kept for
    closing_lora: str = ""  # routers send no more work for it, so that its slot comes free
    pull_backlog: int = 0  # bytes that its tasks have still to pull
    tiers: tuple[TierReport, ...] = ()  # below its cache, fastest first
    prefill_load: float = 0.0  # the share of the last seconds that it spent on prompts
    acceptance: float = 0.0  # the share of its recent proposals that it kept
    speedup: Annotated[float, Meta(gt=0)] = 1.0  # how many times as fast speculation has lately made its streams

    @property
    def busy(self) -> bool:
        return bool(self.running_request_num or self.unhandled_request_num)

    @property
    def only_encodes(self) -> bool:
        """It is a vision model's encode rank."""
        return bool(self.processor) and self.splitwise_role is Role.ENCODE

    def can(self, abilities: Iterable[str]) -> bool:
        return all(ability in self.abilities for ability in abilities)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def pages_for(self, tokens: int) -> int:
        return pages_for(self.cache_groups or FULL_ONLY, self.blocks_for(tokens))

    @property
    def free_pages(self) -> int:
        return self.page_num if self.cache_groups else self.block_num

    @property
    def hint_stride(self) -> int:
        """Routers hear of the cached prefixes whose length is a multiple of this."""
        # Windows and states resume only at the ends of earlier texts, so routers must see where those are.
        return self.block_size if self.cache_groups else max(HINT_TOKENS, self.block_size)


def describe_pulls(transports: dict[str, str], speeds: dict[str, float]) -> list[str]:
    """For operators: each transport with the range of its measured speeds, such as "tcp 0.9-1.2 GB/s"."""
    described = []
    for name in sorted(set(transports.values())):
        measured = sorted(speed for peer, speed in speeds.items() if transports.get(peer) == name)
        ends = dict.fromkeys(f"{speed / 1e9:g}" for speed in measured[:1] + measured[-1:])
        described.append(f"{name} {'-'.join(ends)} GB/s" if ends else name)
    return described
