"""An encode rank's scheduler. A task has its pictures encoded, and holds their embeddings until prefill has them."""

from collections.abc import Sequence

from msgspec import structs

from adapter.handoff import Chunk, Pull
from adapter.hashes import HintState
from adapter.messages import Offered, Submit
from adapter.payload import Payload
from adapter.roles import Stage
from adapter.vision import tokens_of
from adapter.work import TextWork
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase, Task
from node.text.step import RowResult, TextStep
from node.text.vision.queue import PictureQueue, check_pictures


class EncodeScheduler(Scheduler[Task, TextStep, RowResult]):
    """Blocks are only a count for pollers: one for each slot."""

    def __init__(self, identity: Payload, slots: int, speed: float, cache_bytes: int) -> None:
        super().__init__(structs.replace(identity, block_size=1, max_block_num=slots), slots, {Stage.ENCODE: speed})
        self._pictures = PictureQueue(self, cache_bytes)

    def _validate(self, order: Submit) -> str | None:
        work = order.work
        if not (isinstance(work, TextWork) and work.pictures) or order.stages != (Stage.ENCODE,) or order.source:
            return "this rank only encodes a vision model's pictures"
        return check_pictures(work)

    def _new_task(self, order: Submit, lease: Lease) -> Task:
        return Task(order, lease)

    def _add(self, task: Task) -> None:
        self.enqueue(task)
        if not self._pictures.lacking(task):  # it need not wait for the step that is under way
            self._admit(task)
            self._offer_if_done(task)

    def _free(self, task: Task) -> None:
        self._pictures.release(task)

    def _admit(self, task: Task) -> None:
        if len(self.admitted) < self.slots:
            self.admitted[task.id] = self.waiting.pop(task.id)
            task.enter(Phase.RUNNING)
            self._turns.served(task)

    def _offer_if_done(self, task: Task) -> None:
        if task.phase is Phase.RUNNING and not self._pictures.lacking(task):
            task.enter(Phase.HOLDING)
            task.emit(Offered(task.id))

    def _schedule(self) -> TextStep | None:
        for task in self._turns.order(self.waiting.values()):
            self._admit(task)
        for task in self.admitted.values():
            self._offer_if_done(task)
        running = self._turns.order(task for task in self.live_tasks() if task.phase is not Phase.HOLDING)
        self._pictures.begin((task, self._pictures.lacking(task)) for task in running if task.id in self.admitted)
        return self._pictures.step() if self._pictures.is_ready and not self.in_flight else None

    def _update(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        self._pictures.update(step.rows[0], results[0], seconds)
        self._turns.served(self.tasks[step.rows[0].task])

    def reset_prefix_cache(self) -> None:
        self._pictures.cache.clear()

    def predicted_seconds(self) -> float:
        return self._pictures.predicted_seconds()

    def hints(self) -> dict[int, HintState]:
        return self._pictures.cache.hints()

    def take_hint_changes(self) -> dict[int, HintState]:
        return self._pictures.cache.take_hint_changes()

    def _load(self) -> Payload:
        lacking = {picture.digest: picture for task in self.live_tasks() for picture in self._pictures.lacking(task)}
        return structs.replace(
            self.identity,
            block_num=self.slots - len(self.admitted),
            max_batch_size=self.slots,
            backlog={Stage.ENCODE: tokens_of(lacking.values())},
        )

    def next_chunk(self, task: Task, pull: Pull) -> Chunk | None:
        """One piece. The chunk's `tokens` are where its picture ends, which tells the receiver whose it is."""
        if task.phase is not Phase.HOLDING or not isinstance(work := task.order.work, TextWork):
            return None
        pieces = [(picture.end, piece) for picture in work.pictures for piece in self._pictures.held(task, picture)]
        end, piece = pieces[at := min(pull.start, len(pieces) - 1)]
        return Chunk(task.id, at, tokens=end, stage_output=piece, last=at == len(pieces) - 1)

    def destination(self, task: Task, chunk: Chunk) -> list[int] | None:
        return None

    def pulled(self, task: Task, last: Chunk) -> None:
        raise RuntimeError(f"task {task.id} pulls nothing")
