"""One simulated run: a layout of ranks under a load."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec import structs

from adapter.card import TextCard
from adapter.payload import Payload
from adapter.roles import Role, Stage
from baton.simulate.clients import MODEL, Clients
from baton.simulate.costs import MAX_DEPTH, Costs
from baton.simulate.load import Arrival
from baton.simulate.misses import Diagnosis, RankMeter
from baton.simulate.summary import Summary, summarize
from baton.trace import Record
from baton.virtual.pipeline import PipelinedRank
from baton.virtual.rank import HANDOFF_PORT, VirtualRank
from baton.virtual.router import VirtualRouter
from baton.virtual.tiers import VirtualDisk
from baton.virtual.world import World
from node.cache.holders import Holders
from node.text.scheduler import TextScheduler
from node.text.speculation.policy import DepthPolicy
from router.settings import DispatchSettings

QUIET_SECONDS = 1.0  # between the last rank's start and the first request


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
    all_routers = [VirtualRouter(world, f"router-{index}", settings, seed=0) for index in range(routers)]
    for router in all_routers:
        for rank in ranks:
            router.add(rank.address)
    while not all(sum(map(len, each.dispatcher.registry.pools.get(MODEL, ()))) == len(ranks) for each in all_routers):
        world.step()

    clients, total = Clients(world, Diagnosis(meters, settings), settings, advance), sequences_of(records)
    for index, record in enumerate(records):
        arrival = record if isinstance(record, Arrival) else Arrival(*structs.astuple(record))
        router = all_routers[index % routers]
        router.after(QUIET_SECONDS + arrival.timestamp / 1000, partial(clients.send, router, arrival))
    while clients.ended < total:
        world.step()
    busy, seconds = dict.fromkeys(roles, 0.0), max(world.now - clients.answers[0].sent, 1e-9)
    for role, meter in zip(roles, meters, strict=True):
        busy[role] += meter.busy_seconds / seconds / roles.count(role)
    return summarize(clients.answers, busy)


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
