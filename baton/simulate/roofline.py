"""The cost model of a sharded rank, from a model's sizes and a GPU's limits. docs/planning.md lists its assumptions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from adapter.cache_groups import FULL_ONLY, blocks_within, pages_for
from baton.simulate.costs import Costs, Rows
from baton.simulate.sizes import Attention, Gpu, ModelSizes
from node.cache.holders import Holders
from node.settings import Sharding
from node.text.step import Row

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

    def seconds(self, replicas: Sequence[Sequence[tuple[int, int, int]]], copies: int = 1) -> float:
        """For a step's `Rows`, by replica. Each list stands for so many replicas, and all wait for the slowest."""
        model, sharding = self._model, self._sharding
        tokens = [sum(size * number for size, _, number in rows) for rows in replicas]
        counts = [sum(number for *_, number in rows) for rows in replicas]
        if not any(tokens):
            return 0.0
        layers = (
            self._read(self._dense_bytes)
            + max(sum(self._row_seconds(size, start) * number for size, start, number in rows) for rows in replicas)
            + self._expert_seconds(
                max(sum(tokens) * copies / sharding.moe_dp, max(tokens) * min(self._sharers / sharding.cp, 1))
            )
            + self._collective_seconds(max(tokens), only_decodes=tokens == counts)
        )
        head = self._read(model.head.nbytes) + self._compute(2 * model.head.parameters * sum(counts) * copies)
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
        """For the tokens of one copy of the experts. They pick at random, and only what they pick is read."""
        model, sharding = self._model, self._sharding
        if not model.expert_count:
            return 0.0
        tokens = max(tokens, 1)
        groups = self._sharers * sharding.ep  # that hold whole experts
        picked = model.expert_count * (1 - (1 - model.active_share) ** tokens)
        read = min(_most(picked, groups, model.expert_count), model.expert_count / groups) * groups / model.expert_count
        picks = _most(tokens * model.active_experts, groups)
        flops = 2 * picks * model.experts.parameters / model.expert_count * sharding.ep / sharding.tp
        return self._read(read * self._expert_bytes) + self._compute(flops)

    def _collective_seconds(self, tokens: float, *, only_decodes: bool) -> float:
        """For a replica with this many tokens."""
        model, sharding = self._model, self._sharding
        tp, cp = sharding.tp, sharding.cp
        hidden = max(tokens / cp, 1) * model.hidden_bytes
        seconds = 2 * model.layers * self._exchange(2 * hidden, tp, tp)  # an all-reduce sends its tensor twice
        # A token goes to the holders of its experts. In a CUDA graph, whose sizes are fixed, it goes to all.
        copies = self._sharers * (1 if only_decodes else 1 - (1 - 1 / self._sharers) ** model.active_experts)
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

    def rows_seconds(self, rows: Iterable[Row]) -> float:
        holders, replicas = Holders.of(self.sharding), defaultdict[int, list[tuple[int, int, int]]](list)
        for row in rows:
            page = row.tables[0][-1] if row.tables else row.states[-1].pages[0]
            replicas[holders.replica(page)].append((row.count, row.start, 1))
        return self.worker.seconds(list(replicas.values()))

    def seconds_for(self, rows: Iterable[tuple[int, int, int]], replicas: int = 1) -> float:
        return self.worker.seconds([list(rows)], replicas)


def rank_costs(model: ModelSizes, gpu: Gpu, cache_bytes: float, limits: Costs) -> Roofline | None:
    """`cache_bytes` are each worker's. `limits` has all that no model decides. None if no request would fit."""
    sharding, size = limits.sharding, limits.block_size
    worker = Worker(model, gpu, sharding)
    pages = max(int(cache_bytes / (model.page_bytes * worker.cache_share)), 0) * sharding.cp  # of a replica
    context = -(-model.context_length // size)
    slots = -(-limits.max_batch // sharding.dp_attention)  # a node takes no more than a context for each
    pages = min(pages, slots * pages_for(model.cache_groups, context + 2 * sharding.cp))
    if (blocks := blocks_within(model.cache_groups, pages, context)) < 2 * sharding.cp:
        return None
    step, full = (worker.seconds([[Rows(tokens, 0)]]) for tokens in (1, limits.max_batch_tokens))
    costs = replace(
        limits,
        step_seconds=step,
        prefill_speed=limits.max_batch_tokens / max(full - step, full / 4),
        cache_tokens=pages * size,
        token_bytes=model.page_bytes // size,
        cache_groups=() if model.cache_groups == FULL_ONLY else model.cache_groups,
        context_length=min(model.context_length, blocks * size),
        link_speed=LINK_SHARE * gpu.link_speed * sharding.holders / worker.cache_share,
    )
    return Roofline(**vars(costs), worker=worker)
