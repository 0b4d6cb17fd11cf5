"""Continuous batching over a paged cache, with chunked prefill, prefix caching and preemption.

A router's `Submit` order starts a task, which runs prefill, decode or both; a task with no stages only holds a cached
prefix while another rank pulls it. The task's events go back to that router.

The step loop calls `schedule` for a step, runs it, and passes its results to `complete`. Those two, and how a task
ends, are in the base class. This file decides what goes into a step, with these parts:

    admission.py   when a task gets its slot and its blocks
    task.py        a task's tokens, and how far the cache has got with them
    pacing.py      how many prompt tokens fit beside the streams
    pulls.py       which pages a handoff moves
    replicas.py    the block pools: one, or several under --dp-attention
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import structs

from adapter.handoff import Chunk, Edges, Pull
from adapter.hashes import HintState
from adapter.messages import Reason, Submit
from adapter.payload import Payload
from adapter.results import Embedding, Token
from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase
from node.scheduling.turns import least_deserving
from node.text import pulls
from node.text.admission import Admission, check_order
from node.text.pacing import Pacing
from node.text.replicas import Replicas
from node.text.speculation.planner import Planner
from node.text.speculation.policy import DepthPolicy
from node.text.step import Row, RowResult, TextStep
from node.text.step_cost import StepCost
from node.text.task import RESERVE_TOKENS, TextTask


class TextScheduler(Scheduler[TextTask, TextStep, RowResult]):
    def __init__(
        self,
        identity: Payload,
        slots: int,
        speeds: dict[Stage, float],
        step_tokens: int,
        eager_seconds: float = 0.0,
        policy: DepthPolicy | None = None,
        pipeline_stages: int = 1,
    ) -> None:
        """It speculates if it has a `policy`, and the runner must then have a proposer."""
        super().__init__(identity, slots, speeds)
        self.replicas = Replicas(identity, self.admitted)
        self.identity = structs.replace(
            self.identity, max_block_num=self.replicas.free_blocks, step_tokens=step_tokens, probes=True
        )
        self.admission = Admission(self, self.replicas, self._can_start)
        self.policy = policy
        self._planner = policy and Planner(policy, self.tasks, slots, step_tokens)
        self._pacing = Pacing(
            StepCost(self.speeds, step_tokens, eager_seconds), self.tasks, self.in_flight, step_tokens
        )
        self._block_size = identity.block_size
        self._step_tokens = step_tokens
        self._pipeline_stages = pipeline_stages
        self._pipelined = pipeline_stages > 1

    # Building a step.

    def _schedule(self) -> TextStep | None:
        """One token for each task that decodes, then chunks of prompts in turn, then proposals, up to the budget."""
        if not self._pipelined and self._must_see_results():
            return None
        streams, stream_tokens = self._stream_rows()
        prompts = self._prompt_rows(stream_tokens)
        step = TextStep(streams + prompts, waits=bool(prompts) and self._pacing.first_token_is_near())
        if self._planner:
            self._planner.plan(step, overlaps=bool(self.in_flight) and not self._pipelined)
        return step if step.rows else None

    def _must_see_results(self) -> bool:
        """Whether the next step has to wait for those in flight, though it could take their tokens on the device."""
        if any(row.last and row.work.sampling.grammar for step in self.in_flight for row in step.rows):
            return True  # a grammar runs on the host, and must see this token before it can mask the next
        return bool(self._planner and self._planner.holds_back(self.in_flight))

    def _stream_rows(self) -> tuple[list[Row], int]:
        """A row for each task that can decode now, and the tokens that streams take of a replica's budget."""
        rows, streams = list[Row](), [task for task in self.admitted.values() if task.is_streaming]
        # Each stage of a pipeline gets a step of its own, with an equal part of the streams.
        most = -(-len(streams) // self._pipeline_stages)
        for task in streams:
            if task.phase is not Phase.RUNNING:
                continue  # an earlier stream has just preempted it
            if task.owes_token and not task.preparing:
                rows.append(task.take_owed_row())
            elif self._pipelined and (task.num_placeholders or len(rows) >= most):
                continue  # a pipeline samples a token only once its step is back from the last stage
            elif task.num_unscheduled and (task.num_scheduled % self._block_size or self._grow(task, 1)):
                rows.append(self._row(task, 1))  # only the first token of a block needed room
        return rows, -(-most // self.identity.replicas) if self._pipelined else self.replicas.busiest(rows)

    def _prompt_rows(self, stream_tokens: int) -> list[Row]:
        rows = []
        prompt_tokens = dict.fromkeys(self.replicas.pools, 0)  # replicas work side by side, so each has the budget
        handed_off = [task for task in self.admitted.values() if not task.prefills and task.awaits_second_token]
        for task in self._prompts_in_turn():
            budget = self._pacing.prompt_budget(task, stream_tokens, handed_off)
            taken = prompt_tokens[task.cache.pool]
            count = self._chunk(task, min(task.num_unscheduled, budget - taken), first=not taken)
            if count > 0 and not task.ended and self._grow(task, count):
                rows.append(self._row(task, count))
                prompt_tokens[task.cache.pool] += count
                self._turns.served(task)
            if min(prompt_tokens.values()) >= budget:
                break
        return rows

    def _prompts_in_turn(self) -> Iterator[TextTask]:
        """The tasks that have prompt left. A waiting one is admitted only as the caller asks for it.

        A task that is admitted late finds more of its prefix in the cache. None passes one that found no room.
        """
        # This includes tasks whose last chunk is in flight: they need no more tokens, but will cache more blocks.
        prefilling = [
            task
            for task in self.admitted.values()
            if task.phase is Phase.RUNNING and task.num_computed < task.prefill_length
        ]
        begun, has_room = [task for task in prefilling if not task.prefill_is_scheduled], True
        for task in self._turns.order([*begun, *self.waiting.values()], self._is_short):
            if task.phase is not Phase.WAITING:
                yield task
            elif has_room and (hit := self.admission.ready_from(task, prefilling)) is not None:
                has_room = self.admission.start_prefill(task, hit)
                if has_room:
                    prefilling.append(task)
                    yield task

    def _is_short(self, task: TextTask) -> bool:
        return task.prefill_length <= self._step_tokens // 2

    def _grow(self, task: TextTask, count: int) -> bool:
        """Makes room for the task's next tokens, by preempting others if need be. False if it must skip this step."""
        while not task.cache.grow(task.num_scheduled, task.num_scheduled + count):
            if task.steps_in_flight and not task.cache.resumes_anywhere:
                return False  # its windows and states let go of older blocks when its step in flight ends
            neighbours = [other for other in self.admitted.values() if other.cache.pool is task.cache.pool]
            if any(other.ended and not other.copy_is_overdue for other in neighbours):
                return False  # an ended task's blocks come back as soon as the step or copy that uses them returns
            # A preempted task leaves the rank, and its router queues the request again.
            self.give_back(least_deserving([each for each in neighbours if not each.ended]), Reason.PREEMPTED)
            if task.ended:
                return False
        return True

    # `VisionScheduler` overrides these three, for prompts with pictures.

    def _can_start(self, task: TextTask, hit: int) -> bool:
        """Whether it has all that it needs, apart from room, to prefill from there."""
        return True

    def _chunk(self, task: TextTask, count: int, *, first: bool) -> int:
        """The prompt tokens that it takes, of the `count` that the step has for it."""
        return count

    def _row(self, task: TextTask, count: int) -> Row:
        return task.take_row(count)

    # A step's results.

    def _update(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        if self._pipelined:
            seconds *= len(self.in_flight)  # from the time between two steps' ends to that of one through all stages
        prompt_tokens = sum(row.count for row in step.rows if self._pacing.is_prompt(row))
        sampled = sum(self._update_task(row, result) for row, result in zip(step.rows, results, strict=True))
        self.prompt_seconds += min(prompt_tokens / self.speeds[Stage.PREFILL], seconds)
        self.count(self.metrics.prefill_tokens, prompt_tokens)
        self.count(self.metrics.decode_tokens, sampled)
        if self._planner:
            self._count_proposals(step, results)
            seconds = self._planner.observe(step, results, seconds, 1 / self.speeds[Stage.PREFILL])
        self._pacing.observe(self.replicas.busiest(step.rows), prompt_tokens, seconds, pipelined=self._pipelined)

    def _update_task(self, row: Row, result: RowResult) -> int:
        """Gives the number of tokens that were added to its output."""
        task, sampled = self.tasks[row.task], len(result.accepted)
        if task.ended:
            return 0
        for token in result.accepted:  # none of these ends the output
            task.output(token)
        if result.error:
            self.give_back(task, Reason.INVALID, result.error)
            return sampled
        if self._planner:
            self._planner.settle(row, task, result)
        task.complete_row(row, result)
        if result.late:
            self.prepare(task)  # it waits for its grammar's mask
        elif row.last:
            assert result.value is not None
            sampled += isinstance(result.value, Token)
            self._output(task, result.value)
        return sampled

    def _output(self, task: TextTask, value: Token | Embedding) -> None:
        task.output(value)
        if isinstance(value, Embedding):
            self.finish(task)
        elif task.order.hands_off:
            task.enter(Phase.HOLDING)  # if this token ends the text, the router cancels the tasks on both ranks
        elif not task.decodes or value.id in task.work.stop_tokens or task.output_length == task.work.max_tokens:
            self.finish(task)

    def _count_proposals(self, step: TextStep, results: Sequence[RowResult]) -> None:
        if proposed := [row.proposed for row in step.rows if row.proposed]:
            self.count(self.metrics.spec_drafts, len(proposed))
            self.count(self.metrics.spec_proposed, sum(proposed))
            self.count(self.metrics.spec_accepted, sum(len(result.accepted) for result in results))

    # Orders from routers.

    def _validate(self, order: Submit) -> str | None:
        return check_order(order, self.identity)

    def _new_task(self, order: Submit, lease: Lease) -> TextTask:
        assert isinstance(order.work, TextWork)
        return TextTask(order, lease, order.work, self.replicas.pools[0], self.identity)

    def _add(self, task: TextTask) -> None:
        if not self.admission.add(task):
            self.give_back(task, Reason.REFUSED)
        elif task.order.stages and task.work.sampling.grammar is not None:
            self.prepare(task)

    def _free(self, task: TextTask) -> None:
        self.admission.release(task)

    def add_first_token(self, task: TextTask, token: int) -> None:
        if not task.prefills and not task.has_first_token:
            task.tokens.append(token)
            task.work = structs.replace(task.work, output=[*task.work.output, token])

    def set_role(self, role: Role) -> None:
        # Every text rank can run both stages. The role only tells routers what to send.
        if any(role.runs(stage) for stage in TEXT_STAGES):
            self.identity = structs.replace(self.identity, splitwise_role=role)

    def reset_prefix_cache(self) -> None:
        for pool in self.replicas.pools:
            pool.reset_prefix_cache()

    # The handoff.

    def next_chunk(self, task: TextTask, pull: Pull) -> Chunk | None:
        return pulls.next_chunk(task, pull, self.identity)

    def pages_to_pull(self, task: TextTask) -> tuple[int, list[int]]:
        return task.cache.num_cached_pages, task.cache.unwritten_pages(task.prefill_length)

    def destination(self, task: TextTask, chunk: Chunk) -> list[int] | None:
        return pulls.destination(task, chunk, self.identity)

    def edges(self, task: TextTask, pages: Sequence[int]) -> Edges:
        return task.cache.edges(pages)

    def pulled(self, task: TextTask, last: Chunk) -> None:
        task.cache.commit(last.tokens)
        if task.prefills:
            self.admission.resume(task)
        else:
            task.num_computed = task.num_scheduled = last.tokens
            task.enter(Phase.RUNNING)

    # Accounts.

    def predicted_seconds(self) -> float:
        seconds = sum(map(self._pacing.cost.upper_bound, self.in_flight))
        if self.policy and self.policy.runs_model and any(row.depth for step in self.in_flight for row in step.rows):
            seconds += self._step_tokens / self.speeds[Stage.PREFILL]  # a draft may first have to catch up this far
        return seconds

    def hints(self) -> dict[int, HintState]:
        return self.replicas.hints()

    def take_hint_changes(self) -> dict[int, HintState]:
        return self.replicas.take_hint_changes()

    def _load(self) -> Payload:
        return structs.replace(
            self.identity,
            block_num=self.replicas.free_blocks,
            page_num=self.replicas.free_pages if self.identity.cache_groups else 0,
            dec_token_num=RESERVE_TOKENS,
            max_batch_size=self._step_tokens,  # a step can start one request for each token
            decoding_request_num=sum(task.decodes for task in self.live_tasks()),
            replica_requests=self.replicas.requests,
            queued_block_num=self.replicas.queued_pages(self.waiting.values()),
            backlog={Stage.PREFILL: self.admission.backlog()},
            acceptance=round(self.policy.acceptance, 2) if self.policy else 0.0,
            speedup=round(self.policy.speedup, 2) if self.policy else 1.0,
        )

    def check_invariants(self) -> None:
        super().check_invariants()
        references = Counter(block for task in self.tasks.values() for block in task.cache.held())
        self.replicas.check_invariants(references)
        for task in self.tasks.values():
            assert task.id in self.admitted or not task.cache.held(), f"task {task.id} has blocks without a slot"
            assert task.num_computed <= task.num_scheduled
            task.cache.check_invariants(references, task.num_scheduled)
        for row in (row for step in self.in_flight for row in step.rows):
            held = {page for block in self.tasks[row.task].cache.held() for page in block.pages}
            written = [table[(row.start + row.count - 1) // self._block_size] for table in row.tables]
            written += (page for state in row.states for page in state.pages)
            assert held.issuperset(written), "a step uses freed pages"
