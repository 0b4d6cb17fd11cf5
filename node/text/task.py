"""A text task: its tokens, its share of the cache, and how many of its tokens are in there."""

from bisect import bisect_left

from adapter.messages import Output, Submit
from adapter.payload import Payload
from adapter.results import Embedding, PromptScores, Score, Token
from adapter.roles import Stage
from adapter.work import TextWork
from node.cache.block_pool import BlockPool
from node.cache.task_cache import TaskCache
from node.scheduling.lease import Lease
from node.scheduling.task import Phase, Task
from node.text.step import Proposal, Row, RowResult

RESERVE_TOKENS = 64  # output tokens for which a task gets blocks when it is admitted


class TextTask(Task):
    def __init__(self, order: Submit, lease: Lease, work: TextWork, pool: BlockPool, identity: Payload) -> None:
        super().__init__(order, lease)
        self.work = work
        self.prefills = Stage.PREFILL in order.stages
        self.decodes = Stage.DECODE in order.stages
        self.tokens = work.prompt + work.output
        self.prefill_length = len(self.tokens)  # the prompt, and the output of any earlier attempt
        self.cache = TaskCache(pool, identity, self.tokens, work.prefix_salt, work.pictures)
        self._block_size = identity.block_size
        self.num_computed = 0  # tokens whose KV is in the cache
        self.num_scheduled = 0  # the same, counting the steps in flight
        self.num_placeholders = 0  # tokens that the steps in flight will sample
        self.owes_token = False  # the runner keeps the logits of its last step, whose grammar mask was late
        self.tail_tokens: int | None = None  # the position of the windows and states that it is pulling
        self.prompt_scores: list[Score] = []
        self.proposal: Proposal | None = None  # of what follows `tokens`

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.work.prompt)

    @property
    def prefill_is_scheduled(self) -> bool:
        return self.num_scheduled >= self.prefill_length

    @property
    def is_streaming(self) -> bool:
        return self.phase is Phase.RUNNING and self.prefill_is_scheduled

    @property
    def has_first_token(self) -> bool:
        return len(self.tokens) > self.prefill_length

    @property
    def awaits_second_token(self) -> bool:
        """It was handed off to this rank, which has not sampled a token for it yet."""
        return self.decodes and not self.prefills and len(self.tokens) <= self.prefill_length + 1 and not self.ended

    @property
    def awaits_last_token(self) -> bool:
        """Where its thinking budget runs out, the host must see one token before it can tell what the next must be."""
        budget, unseen = self.work.sampling.thinking_budget, self.num_placeholders
        return budget is not None and unseen > 0 and budget.may_force(self.output_length + unseen)

    @property
    def max_kv_tokens(self) -> int:
        """The most tokens that it can ever hold KV for. The last token of an output is never fed back."""
        return len(self.work.prompt) + self.work.max_tokens - 1 if self.decodes else self.prefill_length

    @property
    def admission_tokens(self) -> int:
        """The tokens for which it must get blocks to be admitted."""
        return min(self.prefill_length + RESERVE_TOKENS, self.max_kv_tokens)

    @property
    def max_cached_tokens(self) -> int:
        """The tokens that may come from a cache. Prefill computes the last one for its logits, or all to score them."""
        if self.decodes and not self.prefills:
            return self.prefill_length
        return 0 if self.work.prompt_logprobs is not None else self.prefill_length - 1

    @property
    def num_unscheduled(self) -> int:
        """The tokens that a step could take now."""
        if self.preparing or self.awaits_last_token or (self.lora and self.lora.paging):
            return 0
        return min(len(self.tokens) + self.num_placeholders, self.max_kv_tokens) - self.num_scheduled

    def cache_hit(self) -> int:
        """The tokens of its prompt that the prefix cache could give it now."""
        return self.cache.longest_hit(self.max_cached_tokens)

    def common_prefix(self, other: "TextTask") -> int:
        """In tokens of whole blocks."""
        ours, theirs = self.cache.digests, other.cache.digests
        blocks = bisect_left(range(min(len(ours), len(theirs))), True, key=lambda index: ours[index] != theirs[index])
        return blocks * self._block_size

    def will_cache_more_of(self, waiting: "TextTask", hit: int) -> bool:
        """Whether it is about to cache more than `hit` tokens of that task's prompt, which is worth waiting for."""
        if self.ended or self.cache.pool is not waiting.cache.pool:
            return False
        shared = min(self.common_prefix(waiting), waiting.max_cached_tokens)
        points = [hit + self._block_size] if self.cache.resumes_anywhere else self.cache.checkpoints
        return any(max(hit, self.num_computed) < point <= shared for point in points)

    # A row's way through a step.

    def take_row(self, count: int) -> Row:
        """Its next tokens, for a step. Its cache must have room for them."""
        start, end = self.num_scheduled, self.num_scheduled + count
        self.num_scheduled = end
        samples = self.prefill_is_scheduled  # a prompt's last chunk, or a decode step
        self.num_placeholders += samples
        self.steps_in_flight += 1
        tables, states = self.cache.page_tables, self.cache.advance(start, end)
        tokens, lora = self.tokens[start:end], self.lora.number if self.lora else None
        return Row(self.id, self.work, tokens, start, tables, samples, states, lora=lora, decodes=self.decodes)

    def take_owed_row(self) -> Row:
        """A row that only samples, now that its grammar's mask has come."""
        self.owes_token = False
        self.num_placeholders += 1
        self.steps_in_flight += 1
        return Row(self.id, self.work, [], self.num_scheduled, [], last=True, samples_only=True)

    def complete_row(self, row: Row, result: RowResult) -> None:
        """The row's tokens are in the cache now, apart from rejected proposals."""
        kept = row.count - row.proposed + len(result.accepted)
        self.num_computed += kept
        self.num_placeholders -= row.last
        # An output's blocks matter only once they are full.
        if row.start < self.prefill_length or self.num_computed % self._block_size < kept:
            self.cache.commit(self.num_computed, hands_off=self.order.hands_off)
        self.prompt_scores += result.prompt_scores
        if result.prompt_scores and self.order.scores_in_parts and not row.last:
            self.emit(Output(self.id, 0, PromptScores(self.prompt_scores, more=True)))
            self.prompt_scores = []
        if result.late:
            self.owes_token = True

    def output(self, value: Token | Embedding) -> None:
        """Sends its router the next token, or its embedding. The prompt's scores go before the first."""
        position = self.output_length
        if self.work.prompt_logprobs is not None and not position:
            self.emit(Output(self.id, position, PromptScores(self.prompt_scores)))
        self.emit(Output(self.id, position, value))
        if isinstance(value, Token):
            self.tokens.append(value.id)
