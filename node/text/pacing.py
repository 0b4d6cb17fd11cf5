"""How many prompt tokens a text step may take, when it is launched, and what its measured time says of the rank."""

from collections.abc import Mapping, Sequence

from node.scheduling.task import Phase
from node.text.step import Row, TextStep
from node.text.step_cost import StepCost
from node.text.task import TextTask

MIN_PROMPT_TOKENS = 8  # prompt tokens that a step may always take, so that no prompt starves


class Pacing:
    def __init__(
        self, cost: StepCost, tasks: Mapping[str, TextTask], in_flight: Sequence[TextStep], step_tokens: int
    ) -> None:
        """`tasks` and `in_flight` are the scheduler's own."""
        self.cost, self._tasks, self._in_flight, self._step_tokens = cost, tasks, in_flight, step_tokens

    def is_prompt(self, row: Row) -> bool:
        return row.start < self._tasks[row.task].prefill_length

    def prompt_budget(self, task: TextTask, stream_tokens: int, handed_off: list[TextTask]) -> int:
        """The prompt tokens that this step may have. Streams wait for the whole step, so they shorten it."""
        tokens = self._step_tokens
        if max_seconds := task.order.max_step_seconds:
            if any(other.phase is Phase.RUNNING and other.has_first_token for other in handed_off):
                tokens = 0  # take only the minimum: this stream has already waited through its handoff
            elif stream_tokens or handed_off:
                tokens = min(tokens, self.cost.tokens_within(max_seconds))
        return max(tokens - stream_tokens, min(MIN_PROMPT_TOKENS, self._step_tokens))

    def first_token_is_near(self) -> bool:
        """Whether the step in flight ends a prompt, and would end before the host had launched another prompt."""
        rows = self._in_flight[-1].rows if self._in_flight else []
        ends_prompt = any(row.last and self.is_prompt(row) for row in rows)
        return ends_prompt and self.cost.is_short(sum(row.count for row in rows))

    def observe(self, tokens: int, prompt_tokens: int, seconds: float, *, pipelined: bool) -> None:
        """Of the oldest step in flight, which has just ended."""
        if tokens and (pipelined or not (self.cost.is_short(tokens) and self._prompt_was_launched_ahead())):
            self.cost.observe(tokens, min(prompt_tokens, tokens), seconds)

    def _prompt_was_launched_ahead(self) -> bool:
        """Such a launch outlasts a short step before it, whose measured time is then that of the launch."""
        ahead = self._in_flight[-1]
        return len(self._in_flight) > 1 and not ahead.waits and self.is_prompt(ahead.rows[-1])
