"""Batches images by step. Each stage, size and adapter forms a batch, and the batches share the rank's time evenly."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from adapter.card import ImageCard
from adapter.handoff import Chunk, Pull
from adapter.messages import Checkpoint, Offered, Output, Reason, Started, Submit
from adapter.payload import Payload
from adapter.results import Progress
from adapter.roles import ADAPTED_STAGES, TEXT_STAGES, Stage
from adapter.work import ImageWork
from node.diffusion.step import ImageResult, ImageRow, ImageStep
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.speeds import update_speed
from node.scheduling.task import Phase, Task

# A checkpoint is taken when either is reached. They bound the work that a crash can cost.
SAVE_SECONDS = 1.0
SAVE_STEPS = 10
# But a large one must first be worth its cost: at 100 MB/s to pack, send and store, this is a twentieth of the time.
SAVED_BYTES_PER_SECOND = 5e6


class BatchKey(NamedTuple):
    stage: Stage
    lora: str
    width: int = 0
    height: int = 0
    frames: int | None = None
    steps: int = 0  # only where rows run one after another, so that a short run doesn't wait for a long one


class ImageTask(Task):
    def __init__(self, order: Submit, lease: Lease, work: ImageWork, tokens: int, blocks: int) -> None:
        super().__init__(order, lease)
        self.work, self.tokens, self.blocks = work, tokens, blocks
        self.stages = list(order.stages)  # still to run
        self.started = False  # whether the first of those has begun
        self.stage_output: bytes | None = None  # that stage's input, or the last one's output
        self.steps_left = work.steps
        self.unsaved_steps = 0
        self.unsaved_seconds = 0.0
        self.checkpoint_bytes = len(work.checkpoint or b"")  # of the latest

    @property
    def should_save(self) -> bool:
        due = self.unsaved_steps + 1 >= SAVE_STEPS or self.unsaved_seconds >= SAVE_SECONDS
        affordable = self.unsaved_seconds * SAVED_BYTES_PER_SECOND >= self.checkpoint_bytes
        return self.stages[0] is Stage.DENOISE and due and affordable

    def report(self, share: float) -> None:
        """Tells a video's router how much of the current stage is done."""
        if self.work.clip:
            self.emit(Output(self.id, 0, Progress(self.stages[0], share)))


class ImageScheduler(Scheduler[ImageTask, ImageStep, ImageResult]):
    def __init__(self, identity: Payload, slots: int, card: ImageCard, step_tokens: int) -> None:
        super().__init__(identity, slots, {})
        self._card = card
        self._step_tokens = step_tokens
        self._served: dict[BatchKey, float] = {}  # the seconds that each batch has had

    def _validate(self, order: Submit) -> str | None:
        role = self.identity.splitwise_role
        if not isinstance(order.work, ImageWork) or not order.stages or set(order.stages) & set(TEXT_STAGES):
            return "this rank serves an image model"
        return None if all(map(role.runs, order.stages)) else f"a {role} rank lacks the weights for that stage"

    def _new_task(self, order: Submit, lease: Lease) -> ImageTask:
        work = order.work
        assert isinstance(work, ImageWork)
        tokens = self._card.tokens(work.width, work.height, work.frames)
        # An image larger than the whole budget runs alone.
        return ImageTask(order, lease, work, tokens, min(self.identity.blocks_for(tokens), self.identity.max_block_num))

    def _add(self, task: ImageTask) -> None:
        if task.work.lora and not ADAPTED_STAGES.isdisjoint(task.stages):
            task.lora = self.loras.hold(task.work.lora)
            if task.lora is None:
                return self.give_back(task, Reason.REFUSED)
        # A stage's output is small, so it is pulled at once and waits here. Turning it down would waste a whole stage.
        if task.order.source:
            task.enter(Phase.PULLING)
        else:
            self.enqueue(task)

    def _free(self, task: ImageTask) -> None:
        task.stage_output = None

    @property
    def _free_blocks(self) -> int:
        return self.identity.max_block_num - sum(task.blocks for task in self.admitted.values())

    def _batch_key(self, task: ImageTask) -> BatchKey:
        stage, work = task.stages[0], task.work
        lora = work.lora if stage in ADAPTED_STAGES else ""
        if stage is Stage.ENCODE:
            return BatchKey(stage, lora)
        in_turn = stage is Stage.DENOISE and self._step_tokens == 1
        return BatchKey(stage, lora, work.width, work.height, work.frames, work.steps if in_turn else 0)

    def _batches(self) -> dict[BatchKey, list[ImageTask]]:
        batches: dict[BatchKey, list[ImageTask]] = {}
        for task in self.admitted.values():
            if task.phase is Phase.RUNNING and not (task.lora and task.lora.paging):
                batches.setdefault(self._batch_key(task), []).append(task)
        return batches

    def _schedule(self) -> ImageStep | None:
        for task in self._turns.order(self.waiting.values()):
            if len(self.admitted) >= self.slots or task.blocks > self._free_blocks:
                break
            self.admitted[task.id] = self.waiting.pop(task.id)
            self._turns.served(task)
            task.enter(Phase.RUNNING)
        batches = self._batches()
        # A new batch starts level with the batch that has had the least time, and goes first.
        level = min((seconds for key, seconds in self._served.items() if key in batches), default=0.0)
        fresh = {key: level for key in batches if key not in self._served}
        self._served = fresh | {key: seconds for key, seconds in self._served.items() if key in batches}
        for key in sorted(self._served, key=self._served.__getitem__):
            if idle := [task for task in batches[key] if not task.steps_in_flight]:
                rows, slot = [self._row(task) for task in idle[: self._max_rows(idle[0])]], idle[0].lora
                return ImageStep(key.stage, rows, slot.number if slot else None)
        return None

    def _max_rows(self, task: ImageTask) -> int:
        return self.slots if task.stages[0] is Stage.ENCODE else max(1, self._step_tokens // task.tokens)

    def _row(self, task: ImageTask) -> ImageRow:
        if not task.started:
            task.started = True
            task.emit(Started(task.id, task.stages[0]))
            task.report(0.0)
        task.steps_in_flight += 1
        return ImageRow(task.id, task.work, task.stage_output, task.should_save)

    def _update(self, step: ImageStep, results: Sequence[ImageResult], seconds: float) -> None:
        tasks = [self.tasks[row.task] for row in step.rows]
        if (key := self._batch_key(tasks[0])) in self._served:
            self._served[key] += seconds
        denoising = step.stage is Stage.DENOISE
        pieces = max(1, results[0].done + results[0].left)  # of a video, in a vae stage
        update_speed(self.speeds, step.stage, len(tasks) * (tasks[0].tokens if denoising else 1 / pieces) / seconds)
        self.count(self.metrics.denoise_steps, len(tasks) * denoising)
        for task, result in zip(tasks, results, strict=True):
            if task.ended:
                continue
            if denoising:
                self._note_progress(task, result, seconds)
            if result.error:
                self.give_back(task, Reason.INVALID, result.error)
            elif output := result.picture or result.video:
                task.emit(Output(task.id, 0, output))
                self.finish(task)
            elif result.stage_output is not None:
                self._end_stage(task, result.stage_output)
            elif result.left:
                task.report(result.done / (result.done + result.left))

    def _note_progress(self, task: ImageTask, result: ImageResult, seconds: float) -> None:
        task.steps_left = result.left
        task.unsaved_steps += 1
        task.unsaved_seconds += seconds
        if result.preview:
            task.emit(Output(task.id, result.preview.index, result.preview))
        if result.checkpoint:
            task.emit(Checkpoint(task.id, result.done, result.checkpoint))
            task.checkpoint_bytes = len(result.checkpoint)
            # When each step is slow enough, each is saved.
            task.unsaved_steps, task.unsaved_seconds = 0, seconds

    def _end_stage(self, task: ImageTask, stage_output: bytes) -> None:
        task.stage_output, task.started = stage_output, False
        del task.stages[0]
        if not task.stages:
            task.enter(Phase.HOLDING)
            task.emit(Offered(task.id))

    def next_chunk(self, task: ImageTask, pull: Pull) -> Chunk | None:
        return Chunk(task.id, stage_output=task.stage_output) if task.phase is Phase.HOLDING else None

    def destination(self, task: ImageTask, chunk: Chunk) -> list[int] | None:
        return [] if chunk.last and chunk.stage_output is not None else None

    def pulled(self, task: ImageTask, last: Chunk) -> None:
        task.stage_output = last.stage_output
        self.enqueue(task)

    def _load(self) -> Payload:
        backlog = {stage: 0 for stage in Stage if stage not in TEXT_STAGES and self.identity.splitwise_role.runs(stage)}
        for task in self.tasks.values():
            for stage in task.stages if task.phase is not Phase.ENDED else ():
                backlog[stage] += task.tokens * task.steps_left if stage is Stage.DENOISE else 1
        batches = self._batches().items()
        return structs.replace(
            self.identity,
            block_num=self._free_blocks,
            max_batch_size=self.slots,
            queued_block_num=sum(task.blocks for task in self.waiting.values()),
            backlog=backlog,
            open_batches=[
                (key.width, key.height)
                for key, tasks in batches
                if key.stage is Stage.DENOISE and not key.lora and len(tasks) < self._max_rows(tasks[0])
            ],
        )
