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
from node.text.task import RESERVE_TOKENS, TextLeg

CHUNK_BYTES = 4 * 2**20  # so that reading, sending and writing overlap, and a slow link still shows progress
LEAST_PREFILL = 8  # tokens in a step, however tight its gap
TIMED_PREFILL = 24  # a step with fewer prompt tokens says little about the speed of prefill
_UNBEGUN = (Phase.QUEUED, Phase.PULLING)


class TextScheduler(Scheduler[TextLeg, TextStep, RowResult]):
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
            return "the leg has nothing to start from, or nothing to add"
        if not order.stages:
            return None  # a lender needs room only for what it has
        tokens = len(work.prompt) + (work.max_tokens - 1 if Stage.DECODE in order.stages else len(work.output))
        limit = min(self.identity.max_input_token_num, self.pool.total * self._block_size)
        return f"the request needs room for {tokens} tokens, and this rank has {limit}" if tokens > limit else None

    def _new_leg(self, order: Submit, lease: Lease) -> TextLeg:
        assert isinstance(order.work, TextWork)
        return TextLeg(order, lease, order.work, self._block_size)

    def _take(self, leg: TextLeg) -> None:
        if leg.order.patience is not None and self._backlog(without=leg) > leg.order.patience:
            return self.give_back(leg, Reason.REFUSED)
        if leg.order.source is None and leg.order.stages:
            self._enqueue(leg)
        elif not self._admit(leg, self._cached(leg)):  # another rank holds blocks for it, so it must not wait
            return self.give_back(leg, Reason.REFUSED)
        elif leg.order.source:
            leg.enter(Phase.PULLING)
        else:
            leg.enter(Phase.HOLDING)
            leg.emit(Offered(leg.id))
        if leg.unprepared:
            leg.users += 1
            self.to_prepare.append(leg)

    def prepared(self, leg: TextLeg, problem: str | None) -> None:
        leg.unprepared = False
        super().prepared(leg, problem)

    def resume(self, leg: TextLeg, order: Continue) -> None:
        if not leg.prefills and len(leg.tokens) == leg.given:
            leg.tokens.append(order.token)
            leg.work = structs.replace(leg.work, output=[*leg.work.output, order.token])

    def set_role(self, role: Role) -> None:
        # Every text rank can run both stages. The role only tells routers what to send.
        if any(role.runs(stage) for stage in TEXT_STAGES):
            self.identity = structs.replace(self.identity, splitwise_role=role)

    def _cached(self, leg: TextLeg) -> list[int]:
        return self.pool.match(leg.hashes.extend(leg.tokens)[: leg.reusable // self._block_size])

    def _admit(self, leg: TextLeg, cached: list[int]) -> bool:
        fresh = self.identity.blocks_for(leg.reserved) - len(cached) if leg.order.stages else 0
        if len(self.admitted) >= self.slots or (blocks := self.pool.take(cached, fresh)) is None:
            return False
        self.admitted[leg.id] = leg
        leg.blocks, leg.published = blocks, len(cached)
        leg.computed = leg.planned = len(cached) * self._block_size
        return True

    def _start_prefill(self, leg: TextLeg) -> None:
        leg.enter(Phase.RUNNING)
        leg.emit(Started(leg.id, Stage.PREFILL, leg.computed))
        if leg.order.hands_off:
            leg.emit(Offered(leg.id))
        self.count(self.metrics.cache_queries, leg.given)
        self.count(self.metrics.cache_hits, leg.computed)

    def _free(self, leg: TextLeg) -> None:
        self.pool.release(leg.blocks)
        leg.blocks = []

    # Planning.

    def plan(self) -> TextStep | None:
        """One token for each leg that decodes, then prompts, oldest first, up to the step's budget."""
        rows = []
        for leg in list(self.admitted.values()):
            if leg.phase is Phase.RUNNING and leg.planned >= leg.given and leg.unplanned and self._grow(leg):
                rows.append(self._row(leg, 1))
        decoding = len(rows)
        spent = 0
        for leg in self._prompts():
            budget = self._budget(leg, decoding)
            count = min(leg.unplanned, budget - spent)
            if count > 0:
                rows.append(self._row(leg, count))
                spent += count
            if spent >= budget:
                break
        return TextStep(rows) if rows else None

    def _budget(self, leg: TextLeg, decoding: int) -> int:
        tokens = self._step_tokens
        joining = [other for other in self.admitted.values() if other.joining] if leg.order.gap else []
        if any(other.phase is Phase.RUNNING and len(other.tokens) > other.given for other in joining):
            tokens = 0  # its wait for a second token began before this step
        elif leg.order.gap and (decoding or joining):
            tokens = min(tokens, int((leg.order.gap - 1 / self.speeds[Stage.DECODE]) * self.speeds[Stage.PREFILL]))
        return max(tokens - decoding, min(LEAST_PREFILL, self._step_tokens))

    def _prompts(self) -> Iterable[TextLeg]:
        """The legs that have prompt left. One is admitted only when a step has room for it, so it sees a warm cache."""
        computing = [leg for leg in self.admitted.values() if leg.phase is Phase.RUNNING and leg.computed < leg.given]
        yield from [leg for leg in computing if leg.planned < leg.given]
        for leg in list(self.queue.values()):
            if leg.unprepared:
                continue
            cached = self._cached(leg)
            at = slice(len(cached), len(cached) + 1)
            if len(cached) < leg.reusable // self._block_size and any(
                other.hashes.digests[at] == leg.hashes.digests[at] and other.published <= at.start
                for other in computing
            ):
                continue  # another leg is about to cache its next block
            if not self._admit(leg, cached):
                return
            del self.queue[leg.id]
            self._start_prefill(leg)
            computing.append(leg)
            yield leg

    def _grow(self, leg: TextLeg) -> bool:
        """Finds a block for the next token. The youngest leg gives way, so the oldest always finishes."""
        while leg.planned >= len(leg.blocks) * self._block_size:
            if block := self.pool.take((), 1):
                leg.blocks += block
            elif any(other.phase is Phase.ENDED for other in self.admitted.values()):
                return False  # its blocks come back when the step or copy that uses them ends
            else:
                self.give_back(next(reversed(self.admitted.values())), Reason.PREEMPTED)
                if leg.phase is Phase.ENDED:
                    return False
        return True

    def _row(self, leg: TextLeg, count: int) -> Row:
        start = leg.planned
        leg.planned += count
        last = leg.planned >= leg.given
        leg.sampling += last
        leg.users += 1
        return Row(leg.id, leg.work, leg.tokens[start : leg.planned], start, leg.blocks, last)

    # Results.

    def _apply(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        prompt_tokens = sampled = 0
        for row, result in zip(step.rows, results, strict=True):
            leg = self.legs[row.leg]
            prompt_tokens += row.count if row.start < leg.given else 0
            if leg.phase is Phase.ENDED:
                continue
            if result.error:
                self.give_back(leg, Reason.INVALID, result.error)
                continue
            leg.computed += row.count
            leg.prompt_scores += result.prompt_scores
            self._publish(leg)
            if row.last:
                sampled += isinstance(result.value, Token)
                self._yield(leg, result)
        self.count(self.metrics.prefill_tokens, prompt_tokens)
        self.count(self.metrics.decode_tokens, sampled)
        self._time(sum(row.count for row in step.rows), prompt_tokens, seconds)

    def _yield(self, leg: TextLeg, result: RowResult) -> None:
        assert result.value is not None
        position = leg.output_length
        if leg.work.prompt_logprobs is not None and not position:
            leg.emit(Output(leg.id, position, PromptScores(leg.prompt_scores)))
        leg.emit(Output(leg.id, position, result.value))
        if not isinstance(result.value, Token):
            return self.finish(leg)
        leg.tokens.append(result.value.id)
        leg.sampling -= 1
        if leg.order.hands_off:
            leg.enter(Phase.HOLDING)  # if this token ends the text, the router cancels both legs
        elif not leg.decodes or result.value.id in leg.work.stop_tokens or position + 1 == leg.work.max_tokens:
            self.finish(leg)

    def _publish(self, leg: TextLeg) -> None:
        for index in range(leg.published, leg.computed // self._block_size):
            if index == len(leg.hashes.digests):
                leg.hashes.extend(leg.tokens)
            leg.published = index + 1
            hinted = leg.published * self._block_size % HINT_TOKENS == 0
            self.pool.publish(leg.blocks[index], leg.hashes.digests[index], hinted=hinted)

    def _time(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        """Fits `seconds = 1 / decode speed + tokens / prefill speed`."""
        if prompt_tokens >= TIMED_PREFILL:
            self._measure(Stage.PREFILL, tokens / max(seconds - 1 / self.speeds[Stage.DECODE], seconds / 2))
        elif not prompt_tokens:
            self._measure(Stage.DECODE, 1 / max(seconds - tokens / self.speeds[Stage.PREFILL], seconds / 8))

    # Handoff.

    def chunk(self, leg: TextLeg, start: int) -> Chunk | None:
        whole = leg.phase is Phase.HOLDING
        ready = self.identity.blocks_for(leg.computed) if whole else leg.computed // self._block_size
        if start >= ready and not whole:
            return None
        end = min(ready, start + max(1, CHUNK_BYTES // max(self.identity.block_bytes, 1)))
        tokens = min(leg.computed, end * self._block_size)
        return Chunk(leg.id, start, leg.blocks[start:end], tokens, last=whole and end == ready)

    def first_missing(self, leg: TextLeg) -> int:
        return leg.published

    def awaited(self, leg: TextLeg) -> list[int]:
        return leg.blocks[leg.published : self.identity.blocks_for(leg.given)]

    def place(self, leg: TextLeg, chunk: Chunk) -> list[int] | None:
        end = chunk.start + len(chunk.blocks)
        whole = leg.prefills or not chunk.last or chunk.tokens == leg.given
        fits = chunk.tokens <= end * self._block_size and end <= self.identity.blocks_for(leg.given)
        return leg.blocks[chunk.start : end] if whole and fits else None

    def pulled(self, leg: TextLeg, last: Chunk) -> None:
        leg.computed = leg.planned = max(leg.computed, min(last.tokens, leg.reusable))
        self._publish(leg)
        if leg.prefills:
            self._start_prefill(leg)
        else:
            leg.enter(Phase.RUNNING)

    # Reporting.

    def hints(self) -> Iterable[int]:
        return self.pool.hints()

    def hint_changes(self) -> list[tuple[int, bool]]:
        changes, self.pool.hint_changes = self.pool.hint_changes, []
        return changes

    def _backlog(self, without: TextLeg | None = None) -> int:
        legs = (
            leg for leg in self.legs.values() if leg.prefills and leg.phase is not Phase.ENDED and leg is not without
        )
        return sum(max(leg.given - (leg.order.cached if leg.phase in _UNBEGUN else leg.computed), 0) for leg in legs)

    def _load(self) -> Payload:
        legs = [leg for leg in self.legs.values() if leg.phase is not Phase.ENDED]
        return structs.replace(
            self.identity,
            block_num=self.pool.free,
            dec_token_num=RESERVE_TOKENS,
            max_batch_size=self._step_tokens,
            decoding_request_num=sum(leg.decodes for leg in legs),
            queued_block_num=sum(self.identity.blocks_for(leg.reserved) for leg in self.queue.values()),
            backlog={Stage.PREFILL: self._backlog()},
        )
