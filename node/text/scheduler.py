"""Continuous batching over a paged cache, with chunked prefill, prefix caching and preemption.

A router's `Submit` order starts a task, which runs prefill, decode or both; a task with no stages only holds a cached
prefix while another rank pulls it. The task's events go back to that router. One such event, `Offered`, says that the
next rank may start to pull.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from msgspec import structs

from adapter.handoff import Chunk, Edges, Pull
from adapter.hashes import HintState
from adapter.messages import Offered, Output, Reason, Started, Submit
from adapter.payload import Payload
from adapter.results import Embedding, PromptScores, Token
from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from node.cache.block import Block, Key
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase
from node.scheduling.turns import least_deserving
from node.text import pulls
from node.text.pacing import Pacing
from node.text.replicas import Replicas
from node.text.speculation.planner import Planner
from node.text.speculation.policy import DepthPolicy
from node.text.step import Row, RowResult, TextStep
from node.text.step_cost import StepCost
from node.text.task import RESERVE_TOKENS, TextTask

_VALID_STAGES = ((), (Stage.PREFILL,), (Stage.DECODE,), (Stage.PREFILL, Stage.DECODE))


class Restorer(Protocol):
    """Brings prefixes back from the tiers below the cache."""

    def takes(self, task: TextTask) -> bool:
        """Whether the task must wait for its prefix. One that is then `PULLING` comes back through `resume`."""

    def is_saving_for(self, task: TextTask) -> bool:
        """Whether the task must wait a moment, since it would evict blocks that are being saved."""

    def forget(self, task: TextTask) -> None: ...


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
        cost = StepCost(self.speeds, step_tokens, eager_seconds)
        self._pacing = Pacing(cost, self.tasks, self.in_flight, step_tokens)
        self._block_size = identity.block_size
        self._step_tokens = step_tokens
        self._pipeline_stages = pipeline_stages
        self.policy = policy
        self.restorer: Restorer | None = None
        self._planner = policy and Planner(policy, self.tasks, slots, step_tokens)

    # Admission.

    def _validate(self, order: Submit) -> str | None:
        work = order.work
        if not isinstance(work, TextWork) or order.stages not in _VALID_STAGES:
            return "this rank serves a text model"
        if len(work.output) >= work.max_tokens:
            return f"the output already has {len(work.output)} of its {work.max_tokens} tokens"
        if order.stages and (work.pictures or order.pulls_pictures) and not self.identity.processor:
            return "this rank takes no pictures"
        if order.stages == (Stage.DECODE,) and order.source is None:
            return "a task that only decodes needs a rank to pull its prompt from"
        if not order.stages:
            return None  # it holds only blocks that are cached already
        tokens = len(work.prompt) + (work.max_tokens - 1 if Stage.DECODE in order.stages else len(work.output))
        limit = min(self.identity.max_input_token_num, self.identity.max_block_num * self._block_size)
        return f"the request needs room for {tokens} tokens, and this rank has {limit}" if tokens > limit else None

    def _new_task(self, order: Submit, lease: Lease) -> TextTask:
        assert isinstance(order.work, TextWork)
        return TextTask(order, lease, order.work, self.replicas.pools[0], self.identity)

    def _add(self, task: TextTask) -> None:
        order = task.order
        if order.max_backlog is not None and self._backlog(without=task) > order.max_backlog:
            return self.give_back(task, Reason.REFUSED)
        if order.stages and task.work.lora:
            task.lora = self.loras.hold(task.work.lora)
            if task.lora is None:
                return self.give_back(task, Reason.REFUSED)
        if order.source is None and order.stages:
            self._enqueue(task)
            if self.restorer:
                self.restorer.takes(task)  # now, so that its prefix comes while it waits for its turn
        elif order.source and order.pulls_pictures:
            task.enter(Phase.PULLING)  # embeddings need no blocks, so it queues once it has them
        elif not self._admit_handoff(task):
            # A handoff never queues: two full ranks that each held blocks for the other would deadlock.
            return self.give_back(task, Reason.REFUSED)
        elif order.source:
            task.enter(Phase.PULLING)
        elif self.restorer:
            task.enter(Phase.PULLING)
            if not self.restorer.takes(task):
                self.resume(task)
        else:
            self._offer(task)
        if order.stages and task.work.sampling.grammar is not None:
            self._prepare(task)

    def _enqueue(self, task: TextTask) -> None:
        super()._enqueue(task)
        self.replicas.place(task)  # what it must restore or encode meanwhile depends on that replica's cache

    def _offer(self, task: TextTask) -> None:
        task.enter(Phase.HOLDING)
        task.emit(Offered(task.id))

    def _prepare(self, task: TextTask) -> None:
        task.preparing = True
        self.to_prepare.append(task)

    def add_first_token(self, task: TextTask, token: int) -> None:
        if not task.prefills and len(task.tokens) == task.prefill_length:
            task.tokens.append(token)
            task.work = structs.replace(task.work, output=[*task.work.output, token])

    def set_role(self, role: Role) -> None:
        # Every text rank can run both stages. The role only tells routers what to send.
        if any(role.runs(stage) for stage in TEXT_STAGES):
            self.identity = structs.replace(self.identity, splitwise_role=role)

    def reset_prefix_cache(self) -> None:
        for pool in self.replicas.pools:
            pool.reset_prefix_cache()

    def _admit_handoff(self, task: TextTask) -> bool:
        self.replicas.place(task, pulls=task.order.source is not None)
        if task.order.source:
            hit = task.cache.shared_prefix(task.max_cached_tokens)
            return self._admit(task, hit, task.admission_tokens, pulls=True)
        return self._admit(task, task.cache.longest_hit(task.max_cached_tokens), 0)

    def _can_start(self, task: TextTask, hit: int) -> bool:
        """Whether it has all that it needs, apart from room, to prefill from there."""
        return True

    def _admit_prefill(self, task: TextTask, hit: int) -> bool:
        if not self._admit(task, hit, task.admission_tokens):
            return False
        if not task.cache.resumes_anywhere:
            shared = [task.common_prefix(other) for other in self.waiting.values() if other is not task]
            task.cache.plan_checkpoints(
                hit, task.prefill_length, [task.cache.shared_prefix(task.prefill_length), *shared]
            )
        self._start_prefill(task)
        return True

    def _admit(self, task: TextTask, hit: int, tokens: int, *, pulls: bool = False) -> bool:
        """Gives the task a slot, its cached prefix, and room for `tokens` in all, if there is room."""
        if len(self.admitted) >= self.slots or not task.cache.admit(hit, tokens, pulls=pulls):
            return False
        self.admitted[task.id] = task
        task.num_computed = task.num_scheduled = 0 if pulls else hit
        return True

    def admit_restore(self, task: TextTask, hit: int) -> dict[Key, Block] | None:
        """Gives the task a slot, and blocks for what the cache lacks to resume at `hit`, if there is room."""
        task.cache.release()
        task.num_computed = task.num_scheduled = 0
        if task.id not in self.admitted and len(self.admitted) >= self.slots:
            return None
        blocks = task.cache.admit_restore(hit, self.identity.pages_for(task.admission_tokens) * task.prefills)
        if blocks is not None and task.id in self.waiting:
            self.admitted[task.id] = self.waiting.pop(task.id)
            task.enter(Phase.PULLING)
        return blocks

    def _start_prefill(self, task: TextTask) -> None:
        task.enter(Phase.RUNNING)
        task.emit(Started(task.id, Stage.PREFILL, task.num_computed))
        if task.order.hands_off:
            task.emit(Offered(task.id))  # the decode rank pulls each chunk as soon as it is computed
        self.count(self.metrics.cache_queries, task.prefill_length)
        self.count(self.metrics.cache_hits, task.num_computed)

    def _free(self, task: TextTask) -> None:
        task.cache.release()
        if self.restorer:
            self.restorer.forget(task)

    # Scheduling.

    def _schedule(self) -> TextStep | None:
        """One token for each task that decodes, then chunks of prompts in turn, then proposals, up to the budget."""
        if self._pipeline_stages == 1 and self._must_see_results():
            return None
        rows, num_decoding = self._stream_rows()
        prompts = self._prompt_rows(num_decoding)
        step = TextStep(rows + prompts, waits=bool(prompts) and self._pacing.first_token_is_near())
        if self._planner:
            self._planner.plan(step, overlaps=bool(self.in_flight) and self._pipeline_stages == 1)
        return step if step.rows else None

    def _stream_rows(self) -> tuple[list[Row], int]:
        """Also gives the tokens that streams take of a replica's budget."""
        rows, streams = list[Row](), [task for task in self.admitted.values() if task.is_streaming]
        # Each stage of a pipeline gets a step of its own, with an equal part of the streams.
        most = -(-len(streams) // self._pipeline_stages)
        for task in streams:
            if task.owes_token and task.phase is Phase.RUNNING and not task.preparing:
                rows.append(task.take_owed_row())
                continue
            if self._pipeline_stages > 1 and (task.num_placeholders or len(rows) >= most):
                continue  # a pipeline samples a token only once its step is back from the last stage
            decodes = task.phase is Phase.RUNNING and task.num_unscheduled
            # Only the first token of a block needs room.
            if decodes and (task.num_scheduled % self._block_size or self._grow(task, 1)):
                rows.append(self._row(task, 1))
        return rows, self.replicas.busiest(rows) if self._pipeline_stages == 1 else -(-most // self.identity.replicas)

    def _prompt_rows(self, num_decoding: int) -> list[Row]:
        rows = []
        prompt_tokens = dict.fromkeys(self.replicas.pools, 0)  # replicas work side by side, so each has the budget
        handed_off = [task for task in self.admitted.values() if not task.prefills and task.awaits_second_token]
        for task in self._prefilling():
            budget = self._pacing.prompt_budget(task, num_decoding, handed_off)
            taken = prompt_tokens[task.cache.pool]
            count = self._chunk(task, min(task.num_unscheduled, budget - taken), first=not taken)
            if count > 0 and not task.ended and self._grow(task, count):
                rows.append(self._row(task, count))
                prompt_tokens[task.cache.pool] += count
                self._turns.served(task)
            if min(prompt_tokens.values()) >= budget:
                break
        return rows

    def _chunk(self, task: TextTask, count: int, *, first: bool) -> int:
        """The prompt tokens that it takes, of the `count` that the step has for it."""
        return count

    def _must_see_results(self) -> bool:
        """Whether the next step has to wait for those in flight, though it could take their tokens on the device."""
        if any(row.last and row.work.sampling.grammar for step in self.in_flight for row in step.rows):
            return True  # a grammar runs on the host, and must see this token before it can mask the next
        return bool(self._planner and self._planner.holds_back(self.in_flight))

    def _prefilling(self) -> Iterator[TextTask]:
        """The tasks that have prompt left, in turn. A waiting one is admitted only as the caller asks for it.

        A task that is admitted late finds more of its prefix in the cache.
        """
        # This includes tasks whose last chunk is in flight: they need no more tokens, but will cache more blocks.
        running = [
            task
            for task in self.admitted.values()
            if task.phase is Phase.RUNNING and task.num_computed < task.prefill_length
        ]
        begun, has_room = [task for task in running if not task.prefill_is_scheduled], True
        for task in self._turns.order([*begun, *self.waiting.values()], self._is_short):
            if task.phase is not Phase.WAITING:
                yield task
                continue
            if task.preparing or not has_room:
                continue
            self.replicas.place(task)
            hit = task.cache.longest_hit(task.max_cached_tokens)
            if any(other.will_cache_more_of(task, hit) for other in running):
                continue
            if self.restorer and (self.restorer.takes(task) or self.restorer.is_saving_for(task)):
                continue
            if not self._can_start(task, hit):
                continue
            if has_room := self._admit_prefill(task, hit):
                del self.waiting[task.id]
                running.append(task)
                yield task

    def _is_short(self, task: TextTask) -> bool:
        return task.prefill_length <= self._step_tokens // 2

    def _grow(self, task: TextTask, count: int) -> bool:
        """Makes room for the task's next tokens, by preempting others if need be. False if it must skip this step."""
        while not task.cache.grow(task.num_scheduled, task.num_scheduled + count):
            if task.steps_in_flight and not task.cache.resumes_anywhere:
                return False  # that step lets go of older blocks
            neighbours = [other for other in self.admitted.values() if other.cache.pool is task.cache.pool]
            if any(other.ended and not other.copy_is_overdue for other in neighbours):
                return False  # an ended task's blocks come back as soon as the step or copy that uses them returns
            # A preempted task leaves the rank, and its router queues the request again.
            self.give_back(least_deserving([each for each in neighbours if not each.ended]), Reason.PREEMPTED)
            if task.ended:
                return False
        return True

    def _row(self, task: TextTask, count: int) -> Row:
        return task.take_row(count)

    # Results.

    def _update(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        if self._pipeline_stages > 1:
            seconds *= len(self.in_flight)  # from the time between two steps' ends to that of one through all stages
        prompt_tokens = sum(row.count for row in step.rows if self._pacing.is_prompt(row))
        sampled = sum(self._update_task(row, result) for row, result in zip(step.rows, results, strict=True))
        self.prompt_seconds += min(prompt_tokens / self.speeds[Stage.PREFILL], seconds)
        self.count(self.metrics.prefill_tokens, prompt_tokens)
        self.count(self.metrics.decode_tokens, sampled)
        if verifying := [(row, result) for row, result in zip(step.rows, results, strict=True) if row.proposed]:
            self.count(self.metrics.spec_drafts, len(verifying))
            self.count(self.metrics.spec_proposed, sum(row.proposed for row, _ in verifying))
            self.count(self.metrics.spec_accepted, sum(len(result.accepted) for _, result in verifying))
        if self._planner:
            seconds = self._planner.observe(step, results, seconds, 1 / self.speeds[Stage.PREFILL])
        tokens = self.replicas.busiest(step.rows)
        self._pacing.observe(tokens, prompt_tokens, seconds, pipelined=self._pipeline_stages > 1)

    def _update_task(self, row: Row, result: RowResult) -> int:
        """Gives the number of tokens that were added to its output."""
        task, sampled = self.tasks[row.task], len(result.accepted)
        if task.ended:
            return 0
        for token in result.accepted:  # none of these ends the output
            task.emit(Output(task.id, task.output_length, token))
            task.tokens.append(token.id)
        if result.error:
            self.give_back(task, Reason.INVALID, result.error)
            return sampled
        if self._planner:
            self._planner.settle(row, task, result)
        kept = row.count - row.proposed + len(result.accepted)
        task.num_computed += kept
        task.prompt_scores += result.prompt_scores
        # An output's blocks matter only once they are full.
        if row.start < task.prefill_length or task.num_computed % self._block_size < kept:
            task.cache.commit(task.num_computed, hands_off=task.order.hands_off)
        if result.prompt_scores and task.order.scores_in_parts and not row.last:
            task.emit(Output(task.id, 0, PromptScores(task.prompt_scores, more=True)))
            task.prompt_scores = []
        if result.late:
            task.owes_token = True
            task.num_placeholders -= 1
            self._prepare(task)
        elif row.last:
            assert result.value is not None
            sampled += isinstance(result.value, Token)
            self._output(task, result.value)
        return sampled

    def _output(self, task: TextTask, value: Token | Embedding) -> None:
        position = task.output_length
        if task.work.prompt_logprobs is not None and not position:
            task.emit(Output(task.id, position, PromptScores(task.prompt_scores)))
        task.emit(Output(task.id, position, value))
        if isinstance(value, Embedding):
            return self.finish(task)
        task.tokens.append(value.id)
        task.num_placeholders -= 1
        if task.order.hands_off:
            task.enter(Phase.HOLDING)  # if this token ends the text, the router cancels the tasks on both ranks
        elif not task.decodes or value.id in task.work.stop_tokens or position + 1 == task.work.max_tokens:
            self.finish(task)

    # Handoff.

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
        if not task.prefills:
            task.num_computed = task.num_scheduled = last.tokens
            return task.enter(Phase.RUNNING)
        self.resume(task)

    def resume(self, task: TextTask) -> None:
        """What it pulled is in the prefix cache now, so the task starts like any other, from the longest hit."""
        task.cache.release()
        del self.admitted[task.id]
        if task.prefills:
            hit = task.cache.longest_hit(task.max_cached_tokens)
            if not (self._can_start(task, hit) and self._admit_prefill(task, hit)):
                self._enqueue(task)
        elif self._admit_handoff(task):
            self._offer(task)
        else:
            self.give_back(task, Reason.REFUSED)

    # Accounts.

    def predicted_seconds(self) -> float:
        seconds = sum(map(self._pacing.cost.upper_bound, self.in_flight))
        if self.policy and self.policy.runs_model and any(row.depth for step in self.in_flight for row in step.rows):
            seconds += self._step_tokens / self.speeds[Stage.PREFILL]  # a draft may first have to catch up this far
        return seconds

    def hints(self) -> dict[int, HintState]:
        return self._as_routers_see(self.replicas.hints())

    def take_hint_changes(self) -> dict[int, HintState]:
        return self._as_routers_see(self.replicas.take_hint_changes())

    def _as_routers_see(self, hints: dict[int, HintState]) -> dict[int, HintState]:
        """Routers count a held prefix as free room. With windows or states, a task may not be able to use it."""
        if self.identity.cache_groups:
            return {name: HintState.EVICTABLE if state is HintState.HELD else state for name, state in hints.items()}
        return hints

    def _backlog(self, without: TextTask | None = None) -> int:
        """Prompt tokens to compute, for each replica. Until a task runs, its cache hit is the router's estimate."""
        backlog = 0
        for task in self.live_tasks():
            if task.prefills and task is not without:
                done = task.order.cached if task.phase in (Phase.WAITING, Phase.PULLING) else task.num_computed
                backlog += max(task.prefill_length - done, 0)
        return -(-backlog // self.identity.replicas)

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
            backlog={Stage.PREFILL: self._backlog()},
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
            assert held.issuperset([*written, *(p for state in row.states for p in state.pages)]), (
                "a step uses freed pages"
            )
