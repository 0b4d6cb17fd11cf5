"""Fills each step with whole texts, end to end. A task runs in one step, so there are no chunks and no handoffs."""

from collections.abc import Sequence

from msgspec import structs

from adapter.handoff import Chunk, Pull
from adapter.messages import Output, Reason, Started, Submit
from adapter.payload import Payload
from adapter.roles import Stage
from adapter.work import TextWork
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase, Task
from node.text.step import Row, RowResult, TextStep
from node.text.step_cost import StepCost


class EncoderTask(Task):
    def __init__(self, order: Submit, lease: Lease, work: TextWork) -> None:
        super().__init__(order, lease)
        self.work, self.length = work, len(work.prompt)


class EncoderScheduler(Scheduler[EncoderTask, TextStep, RowResult]):
    """Blocks are only a count for pollers. There are enough for a text of any length in every slot."""

    def __init__(
        self, identity: Payload, slots: int, speeds: dict[Stage, float], step_tokens: int, vocab_size: int
    ) -> None:
        blocks = slots * identity.blocks_for(identity.max_input_token_num)
        super().__init__(structs.replace(identity, max_block_num=blocks, step_tokens=step_tokens), slots, speeds)
        self._cost = StepCost(self.speeds, step_tokens)
        self._step_tokens, self._vocab_size = step_tokens, vocab_size

    def _validate(self, order: Submit) -> str | None:
        work, limit = order.work, self.identity.max_input_token_num
        if not isinstance(work, TextWork) or not work.embed or work.prompt_logprobs is not None:
            return "this rank serves an encoder, which only embeds or scores"
        if order.stages != (Stage.PREFILL,) or order.source or order.hands_off:
            return "an encoder runs a text on one rank"
        if len(work.prompt) > limit:
            return f"the text has {len(work.prompt)} tokens, and this rank takes {limit}"
        if (highest := max(work.prompt)) >= self._vocab_size:
            return f"the text holds token {highest}, but this model's run from 0 to {self._vocab_size - 1}"
        return None

    def _new_task(self, order: Submit, lease: Lease) -> EncoderTask:
        assert isinstance(order.work, TextWork)
        return EncoderTask(order, lease, order.work)

    def _add(self, task: EncoderTask) -> None:
        if task.order.max_backlog is not None and self._backlog() - task.length > task.order.max_backlog:
            return self.give_back(task, Reason.REFUSED)
        self.enqueue(task)

    def _free(self, task: EncoderTask) -> None:
        """A task holds nothing but its slot."""

    def _schedule(self) -> TextStep | None:
        """The step ends with the text that reaches its budget, so a text of any length gets its turn."""
        rows, tokens = [], 0
        for task in self._turns.order(self.waiting.values()):
            if tokens >= self._step_tokens or len(self.admitted) >= self.slots:
                break
            self.admitted[task.id] = self.waiting.pop(task.id)
            task.enter(Phase.RUNNING)
            task.emit(Started(task.id, Stage.PREFILL))
            task.steps_in_flight += 1
            self._turns.served(task)
            rows.append(Row(task.id, task.work, task.work.prompt, 0, [], last=True))
            tokens += task.length
        return TextStep(rows) if rows else None

    def _update(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        for row, result in zip(step.rows, results, strict=True):
            if not (task := self.live(row.task)):
                continue
            if result.value is None:
                self.give_back(task, Reason.INVALID, result.error or "")
            else:
                task.emit(Output(task.id, 0, result.value))
                self.finish(task)
        tokens = sum(row.count for row in step.rows)
        self.prompt_seconds += seconds
        self.count(self.metrics.prefill_tokens, tokens)
        self._cost.observe(tokens, tokens, seconds)

    def predicted_seconds(self) -> float:
        return sum(map(self._cost.upper_bound, self.in_flight))

    def _backlog(self) -> int:
        return sum(task.length for task in self.live_tasks())

    def _load(self) -> Payload:
        blocks_for = self.identity.blocks_for
        return structs.replace(
            self.identity,
            block_num=self.identity.max_block_num - sum(blocks_for(task.length) for task in self.admitted.values()),
            max_batch_size=self.slots,
            queued_block_num=sum(blocks_for(task.length) for task in self.waiting.values()),
            backlog={Stage.PREFILL: self._backlog()},
        )

    # No task is ever offered to another rank, or pulls from one.

    def next_chunk(self, task: EncoderTask, pull: Pull) -> Chunk | None:
        return None

    def destination(self, task: EncoderTask, chunk: Chunk) -> list[int] | None:
        return None

    def pulled(self, task: EncoderTask, last: Chunk) -> None:
        raise RuntimeError(f"task {task.id} pulls nothing")
