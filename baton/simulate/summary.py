"""The figures of a simulated run, from what its clients saw."""

import statistics
from collections import Counter
from dataclasses import dataclass, field, replace

from adapter.roles import Role
from baton.simulate.clients import Answer
from baton.simulate.misses import Miss


@dataclass(frozen=True)
class Summary:
    requests: int
    refused: int
    attainment: float  # the share of all requests that met both targets
    goodput: float  # requests that met both targets, per second of arrivals
    throughput: float  # requests served per second, from the first arrival to the last token
    first_token_mean: float  # these four are over the requests that were served
    first_token_p90: float
    worst_gap_p90: float
    latency_mean: float
    cache_hits: float  # the share of the served requests' prompt tokens
    split: float  # the share of all requests whose prefill and decode ran on two ranks
    misses: dict[Miss, float]  # the share of all requests that missed for each cause, largest first
    busy: dict[Role, float] = field(default_factory=dict)  # the share of its ranks' time that was in steps
    tenants: dict[str, "Summary"] = field(default_factory=dict)  # if there are several


def summarize(answers: list[Answer], busy: dict[Role, float]) -> Summary:
    names = sorted({answer.tenant for answer in answers})
    tenants = {name: _figures([each for each in answers if each.tenant == name]) for name in names}
    return replace(_figures(answers), busy=busy, tenants=tenants if len(names) > 1 else {})


def _figures(answers: list[Answer]) -> Summary:
    served = [answer for answer in answers if answer.served]
    misses = Counter(answer.miss for answer in answers if answer.miss)
    met = len(answers) - misses.total()

    def mean(values: list[float]) -> float:
        return statistics.fmean(values) if values else float("nan")

    def p90(values: list[float]) -> float:
        return sorted(values)[int(0.9 * len(values))] if values else float("nan")

    first_tokens = [answer.first_token for answer in served]
    return Summary(
        requests=len(answers),
        refused=len(answers) - len(served),
        attainment=met / len(answers),
        goodput=met / max(answers[-1].sent - answers[0].sent, 1.0),
        throughput=len(served) / (max(each.last for each in served) - answers[0].sent) if served else 0.0,
        first_token_mean=mean(first_tokens),
        first_token_p90=p90(first_tokens),
        worst_gap_p90=p90([answer.worst_gap for answer in served]),
        latency_mean=mean([answer.last - answer.sent for answer in served]),
        cache_hits=sum(each.cached_tokens for each in served) / max(sum(each.prompt_tokens for each in served), 1),
        split=sum(each.split for each in answers) / len(answers),
        misses={miss: count / len(answers) for miss, count in misses.most_common()},
    )
