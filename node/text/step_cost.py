"""How long a text step takes: `seconds = 1 / decode speed + tokens / prefill speed`."""

from adapter.roles import Stage
from node.scheduling.speeds import update_speed

MIN_TIMED_TOKENS = 24  # a step with fewer prompt tokens says little about the speed of prefill


class StepCost:
    """The first term is a step's fixed cost, mostly that of reading the weights. Both are fitted as steps end."""

    def __init__(self, speeds: dict[Stage, float]) -> None:
        self._speeds = speeds

    @property
    def _fixed_seconds(self) -> float:
        return 1 / self._speeds[Stage.DECODE]

    def tokens_within(self, seconds: float) -> int:
        return int((seconds - self._fixed_seconds) * self._speeds[Stage.PREFILL])

    def observe(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        """A step with prompts refits the cost of a token, and one without refits the fixed cost."""
        speeds = self._speeds
        if prompt_tokens >= MIN_TIMED_TOKENS:
            update_speed(speeds, Stage.PREFILL, tokens / max(seconds - self._fixed_seconds, seconds / 2))
        elif not prompt_tokens:
            update_speed(speeds, Stage.DECODE, 1 / max(seconds - tokens / speeds[Stage.PREFILL], seconds / 8))
