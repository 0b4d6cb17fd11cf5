"""Batches images by step. Each stage and size is a lane, and the lanes share the rank's time evenly."""

from collections.abc import Sequence

from msgspec import structs

from adapter.card import ImageCard
from adapter.handoff import Chunk
from adapter.messages import Checkpoint, Offered, Output, Reason, Started, Submit
from adapter.payload import Payload
from adapter.roles import TEXT_STAGES, Stage
from adapter.work import ImageWork
from node.diffusion.step import ImageResult, ImageRow, ImageStep
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Leg, Phase

# A checkpoint is taken when either is reached. They bound the work that a crash can cost.
SAVE_SECONDS = 1.0
SAVE_STEPS = 10

Lane = tuple[Stage, int, int]


class ImageLeg(Leg):
    def __init__(self, order: Submit, lease: Lease, work: ImageWork, tokens: int, blocks: int) -> None:
        super().__init__(order, lease)
        self.work, self.tokens, self.blocks = work, tokens, blocks
        self.stages = list(order.stages)  # still to run
        self.started = False  # the first of them
        self.parcel: bytes | None = None  # that stage's input, or the last one's output
        self.steps_left = work.steps
        self.unsaved_steps = 0
        self.unsaved_seconds = 0.0

    @property
    def lane(self) -> Lane:
        stage = self.stages[0]
        return (stage, 0, 0) if stage is Stage.ENCODE else (stage, self.work.width, self.work.height)


class ImageScheduler(Scheduler[ImageLeg, ImageStep, ImageResult]):
    def __init__(self, identity: Payload, slots: int, card: ImageCard, step_tokens: int) -> None:
        super().__init__(identity, slots, {})
        self._card = card
        self._step_tokens = step_tokens
        self._served: dict[Lane, float] = {}  # seconds

    def _problem(self, order: Submit) -> str | None:
        role = self.identity.splitwise_role
        if not isinstance(order.work, ImageWork) or not order.stages or set(order.stages) & set(TEXT_STAGES):
            return "this rank serves an image model"
        return None if all(map(role.runs, order.stages)) else f"a {role} rank lacks the weights for that stage"

    def _new_leg(self, order: Submit, lease: Lease) -> ImageLeg:
        work = order.work
        assert isinstance(work, ImageWork)
        tokens = self._card.tokens(work.width, work.height)
        # An image larger than the whole budget runs alone.
        return ImageLeg(order, lease, work, tokens, min(self.identity.blocks_for(tokens), self.identity.max_block_num))

    def _take(self, leg: ImageLeg) -> None:
        # A parcel is small, so it is pulled at once and waits here. Turning it down would waste a whole stage.
        if leg.order.source:
            leg.enter(Phase.PULLING)
        else:
            self._enqueue(leg)

    def _free(self, leg: ImageLeg) -> None:
        leg.parcel = None

    @property
    def _free_blocks(self) -> int:
        return self.identity.max_block_num - sum(leg.blocks for leg in self.admitted.values())

    def _lanes(self) -> dict[Lane, list[ImageLeg]]:
        lanes: dict[Lane, list[ImageLeg]] = {}
        for leg in self.admitted.values():
            if leg.phase is Phase.RUNNING:
                lanes.setdefault(leg.lane, []).append(leg)
        return lanes

    def plan(self) -> ImageStep | None:
        for leg in list(self.queue.values()):
            if len(self.admitted) >= self.slots or leg.blocks > self._free_blocks:
                break
            self.admitted[leg.id] = self.queue.pop(leg.id)
            leg.enter(Phase.RUNNING)
        lanes = self._lanes()
        # A lane earns no credit while it is empty. It starts level with the one furthest behind, and wins the tie.
        level = min((seconds for lane, seconds in self._served.items() if lane in lanes), default=0.0)
        fresh = {lane: level for lane in lanes if lane not in self._served}
        self._served = fresh | {lane: seconds for lane, seconds in self._served.items() if lane in lanes}
        for lane in sorted(self._served, key=self._served.__getitem__):
            if idle := [leg for leg in lanes[lane] if not leg.users]:
                return ImageStep(lane[0], [self._row(leg) for leg in idle[: self._rows(idle[0])]])
        return None

    def _rows(self, leg: ImageLeg) -> int:
        return self.slots if leg.stages[0] is Stage.ENCODE else max(1, self._step_tokens // leg.tokens)

    def _row(self, leg: ImageLeg) -> ImageRow:
        if not leg.started:
            leg.started = True
            leg.emit(Started(leg.id, leg.stages[0]))
        leg.users += 1
        save = leg.unsaved_steps + 1 >= SAVE_STEPS or leg.unsaved_seconds >= SAVE_SECONDS
        return ImageRow(leg.id, leg.work, leg.parcel, save and leg.stages[0] is Stage.DENOISE)

    def _apply(self, step: ImageStep, results: Sequence[ImageResult], seconds: float) -> None:
        legs = [self.legs[row.leg] for row in step.rows]
        if (lane := legs[0].lane) in self._served:
            self._served[lane] += seconds
        denoising = step.stage is Stage.DENOISE
        self._measure(step.stage, len(legs) * (legs[0].tokens if denoising else 1) / seconds)
        self.count(self.metrics.denoise_steps, len(legs) * denoising)
        for leg, result in zip(legs, results, strict=True):
            if leg.phase is Phase.ENDED:
                continue
            if denoising:
                self._note_progress(leg, result, seconds)
            if result.error:
                self.give_back(leg, Reason.INVALID, result.error)
            elif result.picture:
                leg.emit(Output(leg.id, 0, result.picture))
                self.finish(leg)
            elif result.parcel is not None:
                self._end_stage(leg, result.parcel)

    def _note_progress(self, leg: ImageLeg, result: ImageResult, seconds: float) -> None:
        leg.steps_left = result.left
        leg.unsaved_steps += 1
        leg.unsaved_seconds += seconds
        if result.preview:
            leg.emit(Output(leg.id, result.preview.index, result.preview))
        if result.checkpoint:
            leg.emit(Checkpoint(leg.id, result.done, result.checkpoint))
            # When each step is slow enough, each is saved.
            leg.unsaved_steps, leg.unsaved_seconds = 0, seconds

    def _end_stage(self, leg: ImageLeg, parcel: bytes) -> None:
        leg.parcel, leg.started = parcel, False
        del leg.stages[0]
        if not leg.stages:
            leg.enter(Phase.HOLDING)
            leg.emit(Offered(leg.id))

    def chunk(self, leg: ImageLeg, start: int) -> Chunk | None:
        return Chunk(leg.id, parcel=leg.parcel) if leg.phase is Phase.HOLDING else None

    def first_missing(self, leg: ImageLeg) -> int:
        return 0

    def place(self, leg: ImageLeg, chunk: Chunk) -> list[int] | None:
        return [] if chunk.last and chunk.parcel is not None else None

    def pulled(self, leg: ImageLeg, last: Chunk) -> None:
        leg.parcel = last.parcel
        self._enqueue(leg)

    def _load(self) -> Payload:
        backlog = {stage: 0 for stage in Stage if stage not in TEXT_STAGES and self.identity.splitwise_role.runs(stage)}
        for leg in self.legs.values():
            for stage in leg.stages if leg.phase is not Phase.ENDED else ():
                backlog[stage] += leg.tokens * leg.steps_left if stage is Stage.DENOISE else 1
        batches = self._lanes().items()
        return structs.replace(
            self.identity,
            block_num=self._free_blocks,
            max_batch_size=self.slots,
            queued_block_num=sum(leg.blocks for leg in self.queue.values()),
            backlog=backlog,
            open_batches=[
                (width, height)
                for (stage, width, height), legs in batches
                if stage is Stage.DENOISE and len(legs) < self._rows(legs[0])
            ],
        )
