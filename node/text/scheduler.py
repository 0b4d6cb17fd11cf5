"""Continuous batching over a paged cache, with chunked prefill, prefix reuse and preemption."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from adapter.handoff import Chunk
from adapter.hashes import HINT_TOKENS
from adapter.messages import Continue, Offered, Output, Reason, Started, Submit
from adapter.payload import Payload
from adapter.results import PromptScores, Token
from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from node.cache.block_pool import BlockPool
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase
from node.text.step import Row, RowResult, TextStep
from node.text.task import RESERVE_TOKENS, TextTask

CHUNK_BYTES = 4 * 2**20  # so that reading, sending and writing overlap, and a slow link still shows progress
LEAST_PREFILL = 8  # tokens in a step, however tight its gap
TIMED_PREFILL = 24  # a step with fewer prompt tokens says little about the speed of prefill
_UNBEGUN = (Phase.QUEUED, Phase.PULLING)


class TextScheduler(Scheduler[TextTask, TextStep, RowResult]):
    def __init__(self, identity: Payload, slots: int, speeds: dict[Stage, float], step_tokens: int) -> None:
        super().__init__(identity, slots, speeds)
        self.pool = BlockPool(identity.max_block_num)
        self._block_size = identity.block_size
        self._step_tokens = step_tokens

    # Taking work.

    def _problem(self, order: Submit) -> str | None:
        work = order.work
        if not isinstance(work, TextWork) or order.stages not in ((), TEXT_STAGES, TEXT_STAGES[:1], TEXT_STAGES[1:]):
            return "this rank serves a text model"
        if len(work.output) >= work.max_tokens or (order.stages == (Stage.DECODE,) and order.source is None):
            return "the task has nothing to start from, or nothing to add"
        if not order.stages:
            return None  # a lender needs room only for what it has
        tokens = len(work.prompt) + (work.max_tokens - 1 if Stage.DECODE in order.stages else len(work.output))
        limit = min(self.identity.max_input_token_num, self.pool.total * self._block_size)
        return f"the request needs room for {tokens} tokens, and this rank has {limit}" if tokens > limit else None

    def _new_task(self, order: Submit, lease: Lease) -> TextTask:
        assert isinstance(order.work, TextWork)
        return TextTask(order, lease, order.work, self._block_size)

    def _take(self, task: TextTask) -> None:
        if task.order.patience is not None and self._backlog(without=task) > task.order.patience:
            return self.give_back(task, Reason.REFUSED)
        if task.order.source is None and task.order.stages:
            self._enqueue(task)
        elif not self._admit(task, self._cached(task)):  # another rank holds blocks for it, so it must not wait
            return self.give_back(task, Reason.REFUSED)
        elif task.order.source:
            task.enter(Phase.PULLING)
        else:
            task.enter(Phase.HOLDING)
            task.emit(Offered(task.id))
        if task.unprepared:
            task.users += 1
            self.to_prepare.append(task)

    def prepared(self, task: TextTask, problem: str | None) -> None:
        task.unprepared = False
        super().prepared(task, problem)

    def resume(self, task: TextTask, order: Continue) -> None:
        if not task.prefills and len(task.tokens) == task.given:
            task.tokens.append(order.token)
            task.work = structs.replace(task.work, output=[*task.work.output, order.token])

    def set_role(self, role: Role) -> None:
        # Every text rank can run both stages. The role only tells routers what to send.
        if any(role.runs(stage) for stage in TEXT_STAGES):
            self.identity = structs.replace(self.identity, splitwise_role=role)

    def _cached(self, task: TextTask) -> list[int]:
        return self.pool.match(task.hashes.extend(task.tokens)[: task.reusable // self._block_size])

    def _admit(self, task: TextTask, cached: list[int]) -> bool:
        fresh = self.identity.blocks_for(task.reserved) - len(cached) if task.order.stages else 0
        if len(self.admitted) >= self.slots or (blocks := self.pool.take(cached, fresh)) is None:
            return False
        self.admitted[task.id] = task
        task.blocks, task.published = blocks, len(cached)
        task.computed = task.planned = len(cached) * self._block_size
        return True

    def _start_prefill(self, task: TextTask) -> None:
        task.enter(Phase.RUNNING)
        task.emit(Started(task.id, Stage.PREFILL, task.computed))
        if task.order.hands_off:
            task.emit(Offered(task.id))
        self.count(self.metrics.cache_queries, task.given)
        self.count(self.metrics.cache_hits, task.computed)

    def _free(self, task: TextTask) -> None:
        self.pool.release(task.blocks)
        task.blocks = []

    # Planning.

    def schedule(self) -> TextStep | None:
        """One token for each task that decodes, then prompts, oldest first, up to the step's budget."""
        rows = []
        for task in list(self.admitted.values()):
            if task.phase is Phase.RUNNING and task.planned >= task.given and task.unplanned and self._grow(task):
                rows.append(self._row(task, 1))
        decoding = len(rows)
        spent = 0
        for task in self._prompts():
            budget = self._budget(task, decoding)
            count = min(task.unplanned, budget - spent)
            if count > 0:
                rows.append(self._row(task, count))
                spent += count
            if spent >= budget:
                break
        return TextStep(rows) if rows else None

    def _budget(self, task: TextTask, decoding: int) -> int:
        tokens = self._step_tokens
        joining = [other for other in self.admitted.values() if other.joining] if task.order.gap else []
        if any(other.phase is Phase.RUNNING and len(other.tokens) > other.given for other in joining):
            tokens = 0  # its wait for a second token began before this step
        elif task.order.gap and (decoding or joining):
            tokens = min(tokens, int((task.order.gap - 1 / self.speeds[Stage.DECODE]) * self.speeds[Stage.PREFILL]))
        return max(tokens - decoding, min(LEAST_PREFILL, self._step_tokens))

    def _prompts(self) -> Iterable[TextTask]:
        """The tasks that have prompt left. One is admitted only when a step has room for it, so it sees a warm cache."""
        computing = [
            task for task in self.admitted.values() if task.phase is Phase.RUNNING and task.computed < task.given
        ]
        yield from [task for task in computing if task.planned < task.given]
        for task in list(self.queue.values()):
            if task.unprepared:
                continue
            cached = self._cached(task)
            at = slice(len(cached), len(cached) + 1)
            if len(cached) < task.reusable // self._block_size and any(
                other.hashes.digests[at] == task.hashes.digests[at] and other.published <= at.start
                for other in computing
            ):
                continue  # another task is about to cache its next block
            if not self._admit(task, cached):
                return
            del self.queue[task.id]
            self._start_prefill(task)
            computing.append(task)
            yield task

    def _grow(self, task: TextTask) -> bool:
        """Finds a block for the next token. The youngest task gives way, so the oldest always finishes."""
        while task.planned >= len(task.blocks) * self._block_size:
            if block := self.pool.take((), 1):
                task.blocks += block
            elif any(other.phase is Phase.ENDED for other in self.admitted.values()):
                return False  # its blocks come back when the step or copy that uses them ends
            else:
                self.give_back(next(reversed(self.admitted.values())), Reason.PREEMPTED)
                if task.phase is Phase.ENDED:
                    return False
        return True

    def _row(self, task: TextTask, count: int) -> Row:
        start = task.planned
        task.planned += count
        last = task.planned >= task.given
        task.sampling += last
        task.users += 1
        return Row(task.id, task.work, task.tokens[start : task.planned], start, task.blocks, last)

    # Results.

    def _apply(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        prompt_tokens = sampled = 0
        for row, result in zip(step.rows, results, strict=True):
            task = self.tasks[row.task]
            prompt_tokens += row.count if row.start < task.given else 0
            if task.phase is Phase.ENDED:
                continue
            if result.error:
                self.give_back(task, Reason.INVALID, result.error)
                continue
            task.computed += row.count
            task.prompt_scores += result.prompt_scores
            self._publish(task)
            if row.last:
                sampled += isinstance(result.value, Token)
                self._yield(task, result)
        self.count(self.metrics.prefill_tokens, prompt_tokens)
        self.count(self.metrics.decode_tokens, sampled)
        self._time(sum(row.count for row in step.rows), prompt_tokens, seconds)

    def _yield(self, task: TextTask, result: RowResult) -> None:
        assert result.value is not None
        position = task.output_length
        if task.work.prompt_logprobs is not None and not position:
            task.emit(Output(task.id, position, PromptScores(task.prompt_scores)))
        task.emit(Output(task.id, position, result.value))
        if not isinstance(result.value, Token):
            return self.finish(task)
        task.tokens.append(result.value.id)
        task.sampling -= 1
        if task.order.hands_off:
            task.enter(Phase.HOLDING)  # if this token ends the text, the router cancels both tasks
        elif not task.decodes or result.value.id in task.work.stop_tokens or position + 1 == task.work.max_tokens:
            self.finish(task)

    def _publish(self, task: TextTask) -> None:
        for index in range(task.published, task.computed // self._block_size):
            if index == len(task.hashes.digests):
                task.hashes.extend(task.tokens)
            task.published = index + 1
            hinted = task.published * self._block_size % HINT_TOKENS == 0
            self.pool.publish(task.blocks[index], task.hashes.digests[index], hinted=hinted)

    def _time(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        """Fits `seconds = 1 / decode speed + tokens / prefill speed`."""
        if prompt_tokens >= TIMED_PREFILL:
            self._measure(Stage.PREFILL, tokens / max(seconds - 1 / self.speeds[Stage.DECODE], seconds / 2))
        elif not prompt_tokens:
            self._measure(Stage.DECODE, 1 / max(seconds - tokens / self.speeds[Stage.PREFILL], seconds / 8))

    # Handoff.

    def chunk(self, task: TextTask, start: int) -> Chunk | None:
        whole = task.phase is Phase.HOLDING
        ready = self.identity.blocks_for(task.computed) if whole else task.computed // self._block_size
        if start >= ready and not whole:
            return None
        end = min(ready, start + max(1, CHUNK_BYTES // max(self.identity.block_bytes, 1)))
        tokens = min(task.computed, end * self._block_size)
        return Chunk(task.id, start, task.blocks[start:end], tokens, last=whole and end == ready)

    def first_missing(self, task: TextTask) -> int:
        return task.published

    def awaited(self, task: TextTask) -> list[int]:
        return task.blocks[task.published : self.identity.blocks_for(task.given)]

    def place(self, task: TextTask, chunk: Chunk) -> list[int] | None:
        end = chunk.start + len(chunk.blocks)
        whole = task.prefills or not chunk.last or chunk.tokens == task.given
        fits = chunk.tokens <= end * self._block_size and end <= self.identity.blocks_for(task.given)
        return task.blocks[chunk.start : end] if whole and fits else None

    def pulled(self, task: TextTask, last: Chunk) -> None:
        task.computed = task.planned = max(task.computed, min(last.tokens, task.reusable))
        self._publish(task)
        if task.prefills:
            self._start_prefill(task)
        else:
            task.enter(Phase.RUNNING)

    # Reporting.

    def hints(self) -> Iterable[int]:
        return self.pool.hints()

    def hint_changes(self) -> list[tuple[int, bool]]:
        changes, self.pool.hint_changes = self.pool.hint_changes, []
        return changes

    def _backlog(self, without: TextTask | None = None) -> int:
        tasks = (
            task
            for task in self.tasks.values()
            if task.prefills and task.phase is not Phase.ENDED and task is not without
        )
        return sum(
            max(task.given - (task.order.cached if task.phase in _UNBEGUN else task.computed), 0) for task in tasks
        )

    def _load(self) -> Payload:
        tasks = [task for task in self.tasks.values() if task.phase is not Phase.ENDED]
        return structs.replace(
            self.identity,
            block_num=self.pool.free,
            dec_token_num=RESERVE_TOKENS,
            max_batch_size=self._step_tokens,
            decoding_request_num=sum(task.decodes for task in tasks),
            queued_block_num=sum(self.identity.blocks_for(task.reserved) for task in self.queue.values()),
            backlog={Stage.PREFILL: self._backlog()},
        )
