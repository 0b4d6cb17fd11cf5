"""Places an image or a video by pixels times steps, and prefers a rank with a batch that it can join."""

from adapter.card import ImageCard
from adapter.roles import ADAPTED_STAGES, Stage
from adapter.work import ImageWork
from router.placement.route import Hop, Placer, Route, with_paging
from router.ranks.pool import Pool
from router.ranks.state import RankState, Reservation

JOIN_DISCOUNT = 0.45  # an image that joins a batch doesn't queue, and shares each step's fixed cost


def place_image(placer: Placer, pool: Pool, work: ImageWork) -> Route | None:
    assert isinstance(pool.card, ImageCard)
    tokens = pool.card.tokens(work.width, work.height, work.frames)
    units = {stage: tokens * work.steps if stage is Stage.DENOISE else 1 for stage in work.stages}

    def blocks(rank: RankState) -> int:
        return min(rank.payload.blocks_for(tokens), rank.payload.max_block_num)

    def choose(stage: Stage, anchor: RankState | None) -> tuple[float, RankState] | None:
        lora = work.lora if stage in ADAPTED_STAGES else ""

        def fits(rank: RankState) -> bool:
            return rank.fits(blocks(rank)) and (not lora or rank.has_slot_for(lora))

        ranks = placer.candidates(pool.by_stage[stage], fits)
        if anchor and anchor.payload.splitwise_role.runs(stage):
            return 0.0, anchor

        def backed_off(rank: RankState) -> bool:
            return bool(anchor and placer.penalty(rank, anchor) + placer.penalty(anchor, rank))

        if not all(map(backed_off, pool.by_stage[stage])):
            ranks = [rank for rank in ranks if not backed_off(rank)]
        if not ranks or placer.settings.policy != "predicted":
            return (0.0, placer.baseline(ranks, stage)) if ranks else None
        unmeasured = max(rank.payload.speeds.get(stage, 0.0) for rank in ranks) or 1.0

        def cost(rank: RankState) -> float:
            seconds = (rank.backlog(stage) + units[stage]) / rank.payload.speeds.get(stage, unmeasured)
            if lora:
                return seconds if rank.has_loaded(lora) else with_paging(seconds)
            joins = stage is Stage.DENOISE and (work.width, work.height) in rank.payload.open_batches
            return seconds * (JOIN_DISCOUNT if joins else 1)

        return min(((cost(rank), rank) for rank in ranks), key=lambda pair: pair[0])

    # The longest stage chooses first. If it lands on a mixed rank, the others stay there.
    main = Stage.DENOISE if Stage.DENOISE in units else Stage.VAE
    if (chosen := choose(main, None)) is None:
        return None
    route = Route(0.0, [])
    for stage in work.stages:
        if (pick := chosen if stage is main else choose(stage, chosen[1])) is None:
            return None
        route.cost += pick[0]
        rank = pick[1]
        if not route.hops or route.hops[-1].rank is not rank:
            # A vae rank is not kept idle for as long as the image denoises: it queues what it is handed.
            later = stage is Stage.VAE and bool(route.hops)
            route.hops.append(Hop(rank, (), Reservation() if later else Reservation(1, blocks(rank))))
        route.hops[-1].stages += (stage,)
        route.hops[-1].reservation.work[stage] = units[stage]
        if stage in ADAPTED_STAGES:
            route.hops[-1].reservation.lora = work.lora
    return route
