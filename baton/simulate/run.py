"""One simulated run: a layout of ranks under a load."""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from adapter.card import TextCard
from adapter.payload import Payload
from adapter.results import Result
from adapter.roles import Role, Stage
from adapter.work import TextWork
from baton.simulate.costs import MAX_DEPTH, Costs
from baton.simulate.load import Arrival, Prompts
from baton.simulate.misses import Diagnosis, Miss, RankMeter
from baton.trace import Record
from baton.virtual.pipeline import PipelinedRank
from baton.virtual.rank import HANDOFF_PORT, VirtualRank
from baton.virtual.router import VirtualRouter
from baton.virtual.tiers import VirtualDisk
from baton.virtual.world import World
from node.cache.holders import Holders
from node.text.scheduler import TextScheduler
from node.text.speculation.policy import DepthPolicy
from router.request import End, Model, Origin, Outcome, Refusal, Request
from router.settings import DispatchSettings

MODEL = "simulated"
QUIET_SECONDS = 1.0  # between the last rank's start and the first request


@dataclass(slots=True, eq=False)
class Answer:
    """What one client saw."""

    tenant: str
    prompt_tokens: int
    sent: float
    cached_tokens: int = 0
    first_token: float = float("inf")
    last: float = 0.0
    worst_gap: float = 0.0
    split: bool = False
    outcome: Outcome | None = None
    miss: Miss | None = None  # the cause of the first target that it missed

    @property
    def served(self) -> bool:
        return self.outcome is Outcome.LENGTH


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
    busy: dict[Role, float] = field(
        default_factory=dict
    )  # the share of their time that each role's ranks were in steps
    tenants: dict[str, "Summary"] = field(default_factory=dict)  # if there are several


def simulate(
    roles: Sequence[Role],
    records: Sequence[Record],
    costs: Costs | Mapping[Role, Costs],
    settings: DispatchSettings,
    routers: int = 1,
    advance: Callable[[], None] = lambda: None,
) -> Summary:
    """`advance` is called as each request ends."""
    world = World()
    card = TextCard(max(record.input_length + record.output_length + 1 for record in records), 2**31 - 1, "")
    by_role = dict.fromkeys(roles, costs) if isinstance(costs, Costs) else costs
    ranks = [costed_rank(world, f"rank-{index:04}", role, card, by_role[role]) for index, role in enumerate(roles)]
    disk = VirtualDisk()
    for rank, role in zip(ranks, roles, strict=True):
        if tiers := by_role[role].tiers:
            disk.speed = tiers.disk_speed
            rank.add_tiers(tiers.settings, by_role[role], disk, tiers.host_speed)
    meters = [RankMeter(rank, by_role[role]) for rank, role in zip(ranks, roles, strict=True)]
    diagnosis = Diagnosis(meters, settings)
    all_routers = [VirtualRouter(world, f"router-{index}", settings, seed=0) for index in range(routers)]
    for router in all_routers:
        for rank in ranks:
            router.add(rank.address)
    while not all(sum(map(len, each.dispatcher.registry.pools.get(MODEL, ()))) == len(ranks) for each in all_routers):
        world.step()

    arrivals = [each if isinstance(each, Arrival) else Arrival(*structs.astuple(each)) for each in records]
    prompts, answers, unanswered = Prompts(), list[Answer](), sequences_of(records)
    waiting: dict[Answer, float] = {}  # for their first tokens, oldest first; each with `prefill_seconds` as it came

    def prefill_load(answer: Answer) -> float:
        return (diagnosis.prefill_seconds() - waiting[answer]) / max(world.now - answer.sent, 1e-9)

    def end(answer: Answer, outcome: Outcome) -> None:
        nonlocal unanswered
        answer.outcome = outcome
        if outcome is Outcome.INVALID:
            answer.miss = Miss.TOO_LONG
        elif not answer.served and not answer.miss:
            answer.miss = diagnosis.shortage(prefill_load(next(iter(waiting))) if waiting else 0)
        waiting.pop(answer, None)
        unanswered -= 1
        advance()

    def make_request(router: VirtualRouter, model: Model, arrival: Arrival, origin: Origin) -> Request:
        answers.append(answer := Answer(arrival.tenant.name, arrival.input_length, world.now))
        waiting[answer] = diagnosis.prefill_seconds()
        work = TextWork(prompts(arrival), max(arrival.output_length, 1))
        states = router.dispatcher.request_states

        def deliver(result: Result | End) -> None:
            if isinstance(result, End):
                answer.cached_tokens = request.cached_tokens
                answer.split = len(set(request.route.values())) > 1
                request.deliver = lambda result: None  # break the reference cycle that keeps the prompt alive
                return end(answer, result.outcome)
            if not answer.last:
                answer.first_token = world.now - answer.sent
                if answer.first_token > settings.first_token_target:
                    answer.miss = diagnosis.late_first_token(states[request], prefill_load(answer))
                del waiting[answer]
            elif (gap := world.now - answer.last) > answer.worst_gap:
                answer.worst_gap = gap
                if gap > settings.gap_target and not answer.miss:
                    answer.miss = diagnosis.long_gap(states[request], answer.last - answer.sent, gap)
            answer.last = world.now

        request = Request(str(len(answers)), model, work, deliver, arrival.tenant.priority(arrival.priority), origin)
        return request

    def send(router: VirtualRouter, arrival: Arrival) -> None:
        model, origin = router.dispatcher.registry.models[MODEL], Origin(str(len(answers)), tenant=arrival.tenant)
        requests = [make_request(router, model, arrival, origin) for _ in range(arrival.prompts)]
        try:
            if arrival.input_length + max(arrival.output_length, 1) > model.max_tokens:
                raise Refusal(Outcome.INVALID, "too long")
            router.dispatcher.submit(requests, router.now)
        except Refusal as refusal:
            for answer in answers[-len(requests) :]:
                end(answer, refusal.outcome)

    for index, arrival in enumerate(arrivals):
        router = all_routers[index % routers]
        router.after(QUIET_SECONDS + arrival.timestamp / 1000, partial(send, router, arrival))
    while unanswered:
        world.step()
    names = sorted({answer.tenant for answer in answers})
    tenants = {name: _summarize([each for each in answers if each.tenant == name]) for name in names}
    busy, seconds = dict.fromkeys(roles, 0.0), max(world.now - answers[0].sent, 1e-9)
    for role, meter in zip(roles, meters, strict=True):
        busy[role] += meter.busy_seconds / seconds / roles.count(role)
    return replace(_summarize(answers), busy=busy, tenants=tenants if len(names) > 1 else {})


def sequences_of(records: Sequence[Record]) -> int:
    return sum(each.prompts if isinstance(each, Arrival) else 1 for each in records)


def costed_rank(world: World, name: str, role: Role, card: TextCard, costs: Costs) -> VirtualRank:
    pages, holders = max(1, costs.cache_tokens // costs.block_size), Holders.of(costs.sharding)
    identity = Payload(
        splitwise_role=role,
        block_size=costs.block_size,
        max_block_num=pages,
        max_input_token_num=min(card.context_length, costs.context_length),
        rank_id=name,
        boot_id=name,
        host=name,
        model=MODEL,
        fingerprint=MODEL,
        layout=MODEL,
        block_bytes=costs.block_size * costs.token_bytes,
        cache_groups=costs.cache_groups,
        max_page_num=pages if costs.cache_groups else 0,
        replicas=holders.replicas,
        stripes=holders.stripes,
        stripe_pages=pages // holders.stripes if holders.total > 1 else 0,
        card_id=MODEL,
        handoff_host=name,
        handoff_port=HANDOFF_PORT,
        speculation=MODEL if costs.acceptance else "",
    )
    speeds = {Stage.PREFILL: costs.prefill_speed, Stage.DECODE: 1 / max(costs.step_seconds, 1e-6)}
    policy = DepthPolicy(MAX_DEPTH) if costs.acceptance else None
    stages = costs.sharding.pp
    scheduler = TextScheduler(
        identity, costs.max_batch, speeds, costs.max_batch_tokens, policy=policy, pipeline_stages=stages
    )
    if stages > 1:
        return PipelinedRank(world, scheduler, card, costs, stages)
    return VirtualRank(world, scheduler, card, costs)


def _summarize(answers: list[Answer]) -> Summary:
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
