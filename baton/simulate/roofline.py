"""The cost model of a sharded rank, from a model's sizes and a GPU's limits. docs/planning.md lists its assumptions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from adapter.cache_groups import FULL_ONLY, blocks_within
from baton.simulate.costs import Costs, Rows
from baton.simulate.sizes import Attention, Gpu, ModelSizes
from node.settings import Sharding

READ_SHARE, ARITHMETIC_SHARE, LINK_SHARE = 0.75, 0.55, 0.8  # of each limit, which a step is assumed to reach
HOST_LATENCY, NETWORK_LATENCY = 10e-6, 30e-6  # seconds of a collective, however little it moves


class Worker:
    """The share of a model that the busiest of a rank's workers has, and its time for a step."""

    def __init__(self, model: ModelSizes, gpu: Gpu, sharding: Sharding) -> None:
        self._model, self._gpu, self._sharding = model, gpu, sharding
        tp = sharding.tp
        self._layer_share = math.ceil(model.layers / sharding.pp) / model.layers
        self._sharers = sharding.expert_holders
        self._dense_bytes = model.split.nbytes / tp + model.whole.nbytes
        self._expert_bytes = model.experts.nbytes / (tp * self._sharers)
        self._token_flops = 2 * (model.split.parameters / tp + model.whole.parameters)

    @property
    def weight_bytes(self) -> float:
        ends = self._model.head.nbytes, self._model.lookup.nbytes  # under --pp, they are on different workers
        vocabulary = (sum(ends) if self._sharding.pp == 1 else max(ends)) / self._sharding.tp
        return (self._dense_bytes + self._expert_bytes) * self._layer_share + vocabulary

    @property
    def cache_share(self) -> float:
        """Of a page that it has a part of."""
        model = self._model
        own = sum(map(self._token_bytes, model.attention))
        return self._layer_share * (own / model.token_bytes if own else 1 / self._sharding.tp)

    def _token_bytes(self, kind: Attention) -> int:
        return kind.layers * math.ceil(kind.kv_heads / self._sharding.tp) * kind.head_bytes

    def seconds(self, rows: list[tuple[int, int, int]]) -> float:
        """A step goes through a full pipeline as `pp` batches, so it takes as long as all layers do for one of them."""
        model, sharding = self._model, self._sharding
        tokens, count = sum(size * number for size, _, number in rows), sum(number for *_, number in rows)
        if not tokens:
            return 0.0
        batches = min(sharding.pp, tokens)
        tokens_each, rows_each = tokens / batches, max(count / batches, 1)
        # A request is on one of the --dp-attention workers, so a step is no quicker than its largest row.
        costs = [self._row_seconds(size, start) for size, start, _ in rows]
        total = sum(cost * number for cost, (*_, number) in zip(costs, rows, strict=True)) / batches
        largest = max(cost / min(batches, size) for cost, (size, *_) in zip(costs, rows, strict=True) if size)
        own_share = max(largest / total, 1 / sharding.dp_attention)
        head = self._read(model.head.nbytes) + self._compute(2 * model.head.parameters * rows_each * own_share)
        layers = (
            self._read(self._dense_bytes)
            + total * own_share
            + self._expert_seconds(tokens_each)
            + self._collective_seconds(tokens_each * own_share)
        )
        return layers * self._layer_share * sharding.pp + head / sharding.tp

    def _row_seconds(self, tokens: int, start: int) -> float:
        """In all but the experts: its arithmetic, and the cache that it reads."""
        tp, cp = self._sharding.tp, self._sharding.cp
        flops, nbytes = tokens / cp * self._token_flops, 2 * self._model.state_bytes / tp
        for kind in self._model.attention:
            window = kind.window or math.inf
            flops += kind.layers * kind.pair_flops * tokens * min(start + (tokens + 1) / 2, window) / (tp * cp)
            nbytes += self._token_bytes(kind) * min(start + tokens, window) / cp
        return self._compute(flops) + self._read(nbytes)

    def _expert_seconds(self, tokens: float) -> float:
        """Tokens pick their experts at random. Only those that are picked are read."""
        model, sharding = self._model, self._sharding
        if not model.expert_count:
            return 0.0
        tokens = max(tokens / sharding.moe_dp, 1)  # for one copy
        groups = self._sharers * sharding.ep  # that hold whole experts
        picked = model.expert_count * (1 - (1 - model.active_share) ** tokens)
        read = min(_most(picked, groups, model.expert_count), model.expert_count / groups) * groups / model.expert_count
        picks = _most(tokens * model.active_experts, groups)
        flops = 2 * picks * model.experts.parameters / model.expert_count * sharding.ep / sharding.tp
        return self._read(read * self._expert_bytes) + self._compute(flops)

    def _collective_seconds(self, tokens: float) -> float:
        """For this many tokens of its own."""
        model, sharding = self._model, self._sharding
        tp, cp = sharding.tp, sharding.cp
        hidden = max(tokens / cp, 1) * model.hidden_bytes
        seconds = 2 * model.layers * self._exchange(2 * hidden, tp, tp)  # an all-reduce sends its tensor twice
        copies = self._sharers * (1 - (1 - 1 / self._sharers) ** model.active_experts)  # workers that a token goes to
        seconds += 2 * model.expert_layers * self._exchange(copies * hidden, self._sharers, self._sharers * tp)
        for kind in model.attention:  # the queries go out, and each share's result comes back
            seconds += 2 * kind.layers * self._exchange(tokens * kind.pair_flops / 2 / tp, cp, cp * tp)
        return seconds + (sharding.pp - 1) * self._exchange(2 * hidden, 2, sharding.workers)

    def _exchange(self, nbytes: float, workers: int, span: int) -> float:
        """Each of `workers` deals out so many bytes among them all. They lie within `span` neighbouring GPUs."""
        if workers == 1:
            return 0.0
        gpu = self._gpu
        latency, speed = (
            (HOST_LATENCY, gpu.host_link_speed) if span <= gpu.per_host else (NETWORK_LATENCY, gpu.link_speed)
        )
        return latency + nbytes * (1 - 1 / workers) / (LINK_SHARE * speed)

    def _read(self, nbytes: float) -> float:
        return nbytes / (READ_SHARE * self._gpu.bandwidth)

    def _compute(self, flops: float) -> float:
        return flops / (ARITHMETIC_SHARE * self._gpu.arithmetic)


def _most(items: float, groups: int, among: float = math.inf) -> float:
    """About how many of them the fullest group gets, if they fall at random on `among` places."""
    mean = items / groups
    return min(mean + math.sqrt(2 * mean * max(1 - items / among, 0) * math.log(groups)), items)


@dataclass(frozen=True, kw_only=True)
class Roofline(Costs):
    """Its speeds are only the rank's first guesses, as after a warm-up."""

    worker: Worker

    def seconds_for(self, rows: Iterable[tuple[int, int, int]]) -> float:
        return self.worker.seconds(list(rows))


def rank_costs(model: ModelSizes, gpu: Gpu, sharding: Sharding, cache_bytes: float, limits: Costs) -> Roofline | None:
    """`cache_bytes` are each worker's, and `limits` has the batch limits and speculation. None if no request fits."""
    worker, size = Worker(model, gpu, sharding), limits.block_size
    pages = int(cache_bytes / (model.page_bytes * worker.cache_share)) * sharding.cp  # that one request may fill
    blocks = max(blocks_within(model.cache_groups, max(pages, 0), -(-model.context_length // size)), 0)
    if not blocks:
        return None
    groups = () if model.cache_groups == FULL_ONLY else model.cache_groups
    costs = Roofline(
        worker=worker,
        acceptance=limits.acceptance,
        draft_seconds=limits.draft_seconds,
        block_size=size,
        tiers=limits.tiers,
        max_batch=limits.max_batch,
        max_batch_tokens=limits.max_batch_tokens,
        cache_tokens=pages * sharding.dp_attention * size,
        token_bytes=model.page_bytes // size,
        cache_groups=groups,
        context_length=min(model.context_length, blocks * size),
        link_speed=LINK_SHARE * gpu.link_speed * sharding.holders / worker.cache_share,
    )
    step = costs.seconds_for([Rows(1, 0)])
    chunk = max(limits.max_batch_tokens // sharding.dp_attention, 1)
    full = costs.seconds_for([Rows(chunk, 0, sharding.dp_attention)])
    return replace(costs, step_seconds=step, prefill_speed=limits.max_batch_tokens / max(full - step, full / 4))
