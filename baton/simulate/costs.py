"""The cost model: how long a rank's steps and copies take."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random
from typing import NamedTuple

from adapter.cache_groups import CacheGroup
from adapter.results import Token
from baton.options.simulate import CostOptions
from node.handoff.state import CHUNK_SECONDS
from node.settings import Sharding, TierSettings
from node.text.step import Proposal, Row, RowResult, TextStep

MAX_DEPTH = 8  # of a proposal
_TOKEN = Token(0)
_SAMPLED, _NOTHING = RowResult(_TOKEN), RowResult()


class Rows(NamedTuple):
    """Rows of a step that are alike."""

    tokens: int
    start: int  # the tokens that each has in the cache
    number: int = 1


class TierCosts(NamedTuple):
    settings: TierSettings  # all ranks share the folder, if there is one
    host_speed: float = 20e9  # bytes per second between a rank's cache and its host memory
    disk_speed: float = 5e9  # at which each rank reads the folder, and writes it


def tier_costs(rank: CostOptions) -> TierCosts | None:
    host, folder = (int(gib * 2**30) if gib > 0 else 0 for gib in (rank.kv_host_gib, rank.kv_dir_gib))
    settings = TierSettings(host_bytes=host, folder="shared" if folder else None, folder_bytes=folder)
    return TierCosts(settings, rank.host_speed, rank.disk_speed) if host or folder else None


@dataclass(frozen=True)
class Costs:
    """Also stands in for the device of every simulated rank. Being stateless, one instance serves them all."""

    prefill_speed: float = 8000.0  # tokens per second
    step_seconds: float = 0.015  # what a step takes however few tokens it has
    context_speed: float = float("inf")  # cached tokens per second that a row attends to
    attention_speed: float = float("inf")  # pairs of a token and an earlier one per second, in a prompt's attention
    acceptance: float = 0.0  # of a proposed token, if those before it were accepted; with 0, ranks don't speculate
    draft_seconds: float = 0.0  # for the proposer to add a token to each of a step's proposals
    cache_tokens: int = 2_048_000
    block_size: int = 512
    max_batch: int = 64
    max_batch_tokens: int = 2048
    token_bytes: int = 131_072
    link_speed: float = 10e9  # bytes per second, into each rank and out of it
    context_length: int = 2**31
    sharding: Sharding = field(default_factory=Sharding)  # `cache_tokens` and `max_batch_tokens` are each replica's
    # Only for a cache with windows or states, as in a payload. `token_bytes` is then a page's bytes over `block_size`.
    cache_groups: tuple[CacheGroup, ...] = ()
    tiers: TierCosts | None = None

    def seconds(self, step: TextStep) -> float:
        return self.rows_seconds(step.rows) + self._depth(step) * self.draft_seconds

    def rows_seconds(self, rows: Iterable[Row]) -> float:
        """Through all the stages of a pipeline, and with no proposals to make."""
        return self.seconds_for((row.count, row.start, 1) for row in rows)

    def seconds_for(self, rows: Iterable[tuple[int, int, int]], replicas: int = 1) -> float:
        """The same, if so many replicas each have these `Rows`."""
        tokens = context = pairs = 0
        for count, start, number in rows:
            tokens += number * count
            context += number * start
            pairs += number * (count - 1) * (start + count // 2)
        attention = context / self.context_speed + pairs / self.attention_speed
        return self.step_seconds + tokens / self.prefill_speed + attention

    def prompt_seconds(self, tokens: int, cached: int = 0) -> float:
        """On an idle rank. Its chunks follow each other through a pipeline."""
        size, stages = self.max_batch_tokens, self.sharding.pp
        chunks = [self.seconds_for([Rows(min(size, tokens - at), at)]) for at in range(cached, tokens, size)]
        return (sum(chunks) + (stages - 1) * max(chunks, default=0)) / stages

    def run(self, step: TextStep) -> list[RowResult]:
        if not self.acceptance:
            return [_SAMPLED if row.last else _NOTHING for row in step.rows]
        depth = self._depth(step)
        share = depth * self.draft_seconds / max(sum(row.depth > 0 for row in step.rows), 1)
        return [self._verify(row, min(depth, row.depth), share) if row.last else _NOTHING for row in step.rows]

    def _depth(self, step: TextStep) -> int:
        """Of the step's longest proposal."""
        most, depth = max(row.depth for row in step.rows) if self.acceptance else 0, 0
        while depth < most and step.cutoff.allows_more([self.acceptance] * depth):
            depth += 1
        return depth

    def _verify(self, row: Row, depth: int, propose_seconds: float) -> RowResult:
        """The text is all one token, so any other is a wrong proposal."""
        right = takewhile(lambda token: token == _TOKEN.id, row.tokens[row.count - row.proposed :])
        result = RowResult(_TOKEN, accepted=[_TOKEN for _ in right])
        if depth:
            random = Random(f"{row.task} {row.start}")
            tokens = [_TOKEN.id + (random.random() >= self.acceptance) for _ in range(depth)]
            result.proposal = Proposal(tokens, [self.acceptance] * depth)
            result.propose_seconds = propose_seconds
        return result

    @property
    def chunk_bytes(self) -> int:
        return int(CHUNK_SECONDS * self.link_speed)

    def copy_seconds(self, blocks: int) -> float:
        return blocks * self.block_size * self.token_bytes / self.link_speed

    def copy(self, source: object, blocks: list[int], into: list[int]) -> None:
        """There are no bytes to move."""

    def read(self, page: int) -> None:
        pass

    def write(self, page: int, data: None) -> None:
        pass
