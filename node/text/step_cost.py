"""How long a text step takes: `seconds = 1 / decode speed + tokens / prefill speed`."""

from adapter.roles import Stage
from node.scheduling.speeds import update_speed
from node.text.step import TextStep

MIN_TIMED_TOKENS = 24
# Two costs that the fit leaves out, both guessed high.
CONTEXT_TOKENS = 4096  # attention over this much context costs a token as much as all its other layers
MASK_SECONDS = 0.1  # for one row's grammar mask


class StepCost:
    """The first term is a step's fixed cost, mostly that of reading the weights. Both are fitted as steps end."""

    def __init__(self, speeds: dict[Stage, float], step_tokens: int) -> None:
        self._speeds = speeds
        self._step_tokens = step_tokens

    @property
    def _fixed_seconds(self) -> float:
        return 1 / self._speeds[Stage.DECODE]

    def tokens_within(self, seconds: float) -> int:
        return int((seconds - self._fixed_seconds) * self._speeds[Stage.PREFILL])

    def upper_bound(self, step: TextStep) -> float:
        tokens = sum(row.count * (1 + row.start / CONTEXT_TOKENS) for row in step.rows)
        masks = sum(row.work.sampling.grammar is not None for row in step.rows)
        return self._fixed_seconds + tokens / self._speeds[Stage.PREFILL] + masks * MASK_SECONDS

    def observe(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        """A step with prompts refits the cost of a token, and one without refits the fixed cost."""
        speeds = self._speeds
        # A step whose tokens cost less than its fixed part would measure little but noise, unless no step is larger.
        realistic = min(self.tokens_within(2 * self._fixed_seconds), self._step_tokens)
        if prompt_tokens >= MIN_TIMED_TOKENS and tokens >= realistic:
            update_speed(speeds, Stage.PREFILL, tokens / max(seconds - self._fixed_seconds, seconds / 2))
        elif not prompt_tokens:
            update_speed(speeds, Stage.DECODE, 1 / max(seconds - tokens / speeds[Stage.PREFILL], seconds / 8))
