"""Picks the few layouts that are worth simulating, by an estimate of what each sharding can serve."""

import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from adapter.cache_groups import FULL_ONLY, pages_for
from adapter.roles import Role
from baton.simulate.costs import Costs, Rows
from baton.simulate.layout import Layout, Ranks
from baton.trace import Record
from node.settings import Sharding
from router.settings import DispatchSettings


class Option(NamedTuple):
    """One way to make a rank for a role."""

    costs: Costs
    suits: int  # 0 if it can't hold the longest request, 1 if a lone request misses its target, or else 2
    rate: float  # requests per second

    @property
    def sharding(self) -> Sharding:
        return self.costs.sharding

    def ranks(self, gpus: int, link_speed: float) -> Ranks:
        return Ranks(gpus // self.sharding.workers, replace(self.costs, link_speed=link_speed))


class Estimate:
    """For a steady load of average requests, none of which finds its prefix cached."""

    def __init__(self, records: Sequence[Record], settings: DispatchSettings) -> None:
        prompts = sorted(each.input_length for each in records)
        self._prompt, self._long_prompt = statistics.fmean(prompts), prompts[int(0.9 * len(prompts))]
        self._position = statistics.fmean(prompts, prompts) / 2  # of an average prompt token
        outputs = [max(each.output_length, 1) for each in records]
        self._output = statistics.fmean(outputs)
        self._context = round(
            statistics.fmean([each.input_length + each.output_length / 2 for each in records], outputs)
        )
        self._longest = max(each.input_length + each.output_length for each in records)
        self._settings = settings

    def option(self, role: Role, costs: Costs) -> Option:
        stages = {Role.PREFILL: [self._prefill], Role.DECODE: [self._decode], Role.MIXED: [self._prefill, self._decode]}
        in_time, seconds = zip(*(stage(costs) for stage in stages[role]), strict=True)
        return Option(costs, (self._longest < costs.context_length) * (1 + all(in_time)), 1 / sum(seconds))

    def _prefill(self, costs: Costs) -> tuple[bool, float]:
        """Whether a long prompt leaves half the target for queueing, and the rank's seconds for a request."""
        chunk, sharding = min(round(self._prompt), costs.max_batch_tokens), costs.sharding
        start = round(max(self._position - chunk / 2, 0))

        def step(prompts: int) -> float:
            return costs.seconds_for([Rows(chunk, start, prompts)], sharding.dp_attention)

        allowed, most = self._settings.first_token_target / 2, min(costs.max_batch_tokens // chunk, self._room(costs))
        prompts = bisect_right(range(1, most + 1), allowed, key=step)
        in_time = prompts > 0 and costs.prompt_seconds(self._long_prompt) <= allowed
        prompts = prompts or most
        return in_time, step(prompts) * self._prompt / (chunk * prompts * sharding.dp_attention * sharding.pp)

    def _decode(self, costs: Costs) -> tuple[bool, float]:
        """A step may take half the gap target, since a stream that is handed off waits for up to two."""
        sharding = costs.sharding

        def step(streams: int) -> float:
            return costs.seconds_for([Rows(1, self._context, streams)], sharding.dp_attention)

        streams = bisect_right(range(1, self._room(costs) + 1), self._settings.gap_target / 2, key=step)
        return streams > 0, self._output * step(streams or 1) / ((streams or 1) * sharding.dp_attention * sharding.pp)

    def _room(self, costs: Costs) -> int:
        """The requests that one replica can have in one step."""
        each = pages_for(costs.cache_groups or FULL_ONLY, -(-self._context // costs.block_size))
        held = min(costs.cache_tokens // costs.block_size // each, costs.max_batch // costs.sharding.dp_attention)
        return max(min(held // costs.sharding.pp, costs.max_batch_tokens), 1)


def split_layouts(prefills: list[Option], decodes: list[Option], gpus: int, count: int) -> list[Layout]:
    """The best `count` ways to divide the GPUs between the two roles."""
    found: list[tuple[tuple[int, float, float], Layout]] = []
    for share in range(1, gpus):
        if (prefill := _best(prefills, share)) and (decode := _best(decodes, gpus - share)):
            link = min(prefill.costs.link_speed, decode.costs.link_speed)
            senders, receivers = prefill.ranks(share, link), decode.ranks(gpus - share, link)
            rates = senders.number * prefill.rate, receivers.number * decode.rate
            layout = Layout({Role.PREFILL: senders, Role.DECODE: receivers}, min(rates))
            found.append(((min(prefill.suits, decode.suits), min(rates), max(rates)), layout))
    found.sort(key=itemgetter(0), reverse=True)
    return list(islice(_distinct(layout for _, layout in found), count))


def mixed_layouts(options: list[Option], gpus: int) -> list[Layout]:
    """The best, if any fits."""
    if (best := _best(options, gpus)) is None:
        return []
    ranks = best.ranks(gpus, best.costs.link_speed)
    return [Layout({Role.MIXED: ranks}, ranks.number * best.rate)]


def _best(options: list[Option], gpus: int) -> Option | None:
    def merit(option: Option) -> tuple[int, float, int]:
        return option.suits, gpus // option.sharding.workers * option.rate, -option.sharding.workers

    return max((each for each in options if each.sharding.workers <= gpus), key=merit, default=None)


def _distinct(layouts: Iterator[Layout]) -> Iterator[Layout]:
    """Leaves out each that gives neither role more GPUs than an earlier one does."""
    earlier: list[Layout] = []
    for layout in layouts:
        if not any(
            all(other.ranks[role].gpus >= ranks.gpus for role, ranks in layout.ranks.items()) for other in earlier
        ):
            earlier.append(layout)
            yield layout
