"""A text task: its tokens, its blocks, and how far the cache has got."""

from adapter.hashes import PrefixHashes
from adapter.messages import Submit
from adapter.results import Score
from adapter.roles import Stage
from adapter.work import TextWork
from node.scheduling.lease import Lease
from node.scheduling.task import Phase, Task

RESERVE_TOKENS = 64  # of output, for which a task takes blocks when it is admitted


class TextTask(Task):
    def __init__(self, order: Submit, lease: Lease, work: TextWork, block_size: int) -> None:
        super().__init__(order, lease)
        self.work = work
        self.prefills = Stage.PREFILL in order.stages
        self.decodes = Stage.DECODE in order.stages
        self.tokens = work.prompt + work.output
        self.given = len(self.tokens)  # the tokens that prefill covers
        self.hashes = PrefixHashes(work.cache_salt, block_size)
        self.blocks: list[int] = []
        self.published = 0  # blocks offered to the prefix cache, or taken from it
        self.computed = 0  # tokens whose KV is in the cache
        self.planned = 0  # the same, once the steps under way have returned
        self.sampling = 0  # tokens that those steps will add
        self.unprepared = work.sampling.grammar is not None and bool(order.stages)
        self.prompt_scores: list[Score] = []

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.work.prompt)

    @property
    def joining(self) -> bool:
        """Its first token comes from another rank, and it has made none here."""
        handed = self.decodes and not self.prefills
        return handed and len(self.tokens) <= self.given + 1 and self.phase is not Phase.ENDED

    @property
    def longest(self) -> int:
        """The most tokens that it can ever hold KV for. The last token of an output is never fed back."""
        return len(self.work.prompt) + self.work.max_tokens - 1 if self.decodes else self.given

    @property
    def reserved(self) -> int:
        """The tokens for which it must have blocks to be admitted."""
        return min(self.given + RESERVE_TOKENS, self.longest)

    @property
    def reusable(self) -> int:
        """The tokens that may come from a cache. Prefill must compute the last, for its logits."""
        if not self.prefills:
            return self.given
        return 0 if self.work.prompt_logprobs is not None else self.given - 1

    @property
    def unplanned(self) -> int:
        """The tokens that a step could feed now."""
        return 0 if self.unprepared else min(len(self.tokens) + self.sampling, self.longest) - self.planned
