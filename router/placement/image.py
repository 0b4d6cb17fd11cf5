"""Places an image by pixels times steps, and draws it to a batch that it can join."""

from adapter.card import ImageCard
from adapter.roles import Stage
from adapter.work import ImageWork
from router.placement.route import Chooser, Route, Stop
from router.ranks.registry import Pool
from router.ranks.state import Booking, Link

JOINING = 0.45  # a row that joins a batch waits for nobody, and shares each step's fixed cost


def place_image(chooser: Chooser, pool: Pool, work: ImageWork) -> Route | None:
    assert isinstance(pool.card, ImageCard)
    tokens = pool.card.tokens(work.width, work.height)
    units = {stage: tokens * work.steps if stage is Stage.DENOISE else 1 for stage in work.stages}

    def blocks(link: Link) -> int:
        return min(link.payload.blocks_for(tokens), link.payload.max_block_num)

    def choose(stage: Stage, anchor: Link | None) -> tuple[float, Link] | None:
        links = chooser.candidates(pool.by_stage[stage], lambda link: link.fits(blocks(link)))
        if anchor and anchor.payload.splitwise_role.runs(stage):
            return 0.0, anchor

        def shunned(link: Link) -> bool:
            return bool(anchor and chooser.penalty(link, anchor) + chooser.penalty(anchor, link))

        if not all(map(shunned, pool.by_stage[stage])):
            links = [link for link in links if not shunned(link)]
        if not links or chooser.settings.policy != "predicted":
            return (0.0, chooser.baseline(links, stage)) if links else None
        unmeasured = max(link.payload.speeds.get(stage, 0.0) for link in links) or 1.0

        def cost(link: Link) -> float:
            seconds = (link.backlog(stage) + units[stage]) / link.payload.speeds.get(stage, unmeasured)
            joins = stage is Stage.DENOISE and (work.width, work.height) in link.payload.open_batches
            return seconds * (JOINING if joins else 1)

        return min(((cost(link), link) for link in links), key=lambda pair: pair[0])

    # The longest stage chooses first. If it lands on a mixed rank, the others stay there.
    main = Stage.DENOISE if Stage.DENOISE in units else Stage.VAE
    if (chosen := choose(main, None)) is None:
        return None
    route = Route(0.0, [])
    for stage in work.stages:
        if (pick := chosen if stage is main else choose(stage, chosen[1])) is None:
            return None
        route.cost += pick[0]
        link = pick[1]
        if not route.stops or route.stops[-1].link is not link:
            # A vae rank is not kept idle for as long as the image denoises: it queues what it is handed.
            later = stage is Stage.VAE and bool(route.stops)
            route.stops.append(Stop(link, (), Booking() if later else Booking(1, blocks(link))))
        route.stops[-1].stages += (stage,)
        route.stops[-1].booking.work[stage] = units[stage]
    return route
