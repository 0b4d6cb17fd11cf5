"""Why a simulated request missed its targets, and what would help."""

from enum import StrEnum

from adapter.roles import Stage
from baton.simulate.costs import Costs, Rows
from baton.virtual.rank import VirtualRank
from node.scheduling.task import Phase
from node.text.step import TextStep
from router.dispatch.request_state import RequestState
from router.dispatch.timeline import HANDOFF, RECOVERY
from router.settings import DispatchSettings

SATURATED = 0.8  # the share of a rank's time, slots or cache from which it holds requests up


class Miss(StrEnum):
    TOO_LONG = "too long"
    SLOW_PROMPT = "slow prompt"
    PREFILL_BUSY = "prefill busy"
    SLOTS_FULL = "slots full"
    CACHE_FULL = "cache full"
    SLOW_LINK = "slow link"
    SLOW_STEP = "slow step"
    LARGE_BATCH = "large batch"
    STALLED = "stalled"


# What happened, and what to change. The names in braces are the flags that give a rank more of something.
_EXPLANATIONS = {
    Miss.TOO_LONG: "They were refused, since no rank can hold so many tokens. More ranks won't help: {cache}.",
    Miss.SLOW_PROMPT: (
        "Their prompts take longer than the target even on an idle rank. "
        "More ranks won't help: {prefill}, or raise --first-token-target."
    ),
    Miss.PREFILL_BUSY: "They waited behind other prompts, or found the queue full of them. Add prefill ranks.",
    Miss.SLOTS_FULL: "They waited for a slot, or found the queue full. Raise --max-batch, or add decode ranks.",
    Miss.CACHE_FULL: "They waited for room in a cache, or were preempted from one. Add decode ranks, or {cache}.",
    Miss.SLOW_LINK: "They waited for a handoff. Raise --link-speed, or let the router avoid it with --split auto.",
    Miss.SLOW_STEP: (
        "A step with one stream is already too slow, and after a handoff a stream may wait for two. "
        "More ranks won't help: {decode}, or raise --gap-target."
    ),
    Miss.LARGE_BATCH: "So many streams shared a step that it took too long. Add decode ranks, or raise --gap-target.",
    Miss.STALLED: (
        "Prompts ran on the ranks that were decoding them, and lengthened the steps. "
        "Add prefill ranks, pass --split always, or lower --max-batch-tokens."
    ),
}
_BY_SPEEDS = {"cache": "raise --cache-tokens", "prefill": "raise --prefill-speed", "decode": "raise --decode-speed"}
_BY_MODEL = {
    "cache": "give a rank more GPUs or --kv-cache-dtype fp8, within the model's context",
    "prefill": "give --prefill-layout more --tp or --cp",
    "decode": "give --decode-layout more --tp, quantize",
}


def explain(miss: Miss, *, by_model: bool) -> str:
    """`by_model` says that the ranks' speeds came from a model's config, and not from flags."""
    return _EXPLANATIONS[miss].format_map(_BY_MODEL if by_model else _BY_SPEEDS)


class RankMeter:
    """What a rank has been doing."""

    def __init__(self, rank: VirtualRank, costs: Costs) -> None:
        self.scheduler, self.costs = rank.scheduler, costs
        self.busy_seconds = self.prompt_seconds = 0.0  # in steps, and in those with a prompt
        self.decoding_seconds = 0.0  # what its last step would have taken without prompts
        rank.on_step = self._count

    def _count(self, step: TextStep, seconds: float) -> None:
        self.decoding_seconds = self.costs.rows_seconds(row for row in step.rows if row.start >= len(row.work.prompt))
        self.busy_seconds += seconds
        last = step.rows[-1]  # prompts come after the rows that decode
        self.prompt_seconds += seconds * (last.start < len(last.work.prompt))

    def runs(self, stage: Stage) -> bool:
        return self.scheduler.identity.splitwise_role.runs(stage)


class Diagnosis:
    """Names the cause of a miss as it happens, from the state of the ranks."""

    def __init__(self, meters: list[RankMeter], settings: DispatchSettings) -> None:
        self._meters, self._settings = {meter.scheduler.identity.rank_id: meter for meter in meters}, settings

    def prefill_seconds(self) -> float:
        """The time that an average prefill rank has spent on prompts so far."""
        seconds = [meter.prompt_seconds for meter in self._meters.values() if meter.runs(Stage.PREFILL)]
        return sum(seconds) / max(len(seconds), 1)

    def late_first_token(self, state: RequestState, prefill_load: float) -> Miss:
        request = state.request
        costs = self._meters[request.route[Stage.PREFILL]].costs
        if costs.prompt_seconds(request.tokens, request.cached_tokens) > self._settings.first_token_target:
            return Miss.SLOW_PROMPT
        return self.shortage(prefill_load)

    def shortage(self, prefill_load: float) -> Miss:
        """Why requests queue, given the share of the wait that the prefill ranks spent on prompts."""
        if prefill_load >= SATURATED:  # it comes first, since a waiting prompt holds room on its decode rank too
            return Miss.PREFILL_BUSY
        decoders = [meter.scheduler for meter in self._meters.values() if meter.runs(Stage.DECODE)]
        tasks = [task for scheduler in decoders for task in scheduler.admitted.values()]
        if 2 * sum(task.phase is Phase.PULLING and task.has_first_token for task in tasks) > len(tasks):
            return Miss.SLOW_LINK
        loads = [scheduler.payload() for scheduler in decoders]
        slots = len(tasks) / sum(scheduler.slots for scheduler in decoders)
        if slots >= SATURATED or any(not load.available_batch for load in loads):
            return Miss.SLOTS_FULL
        largest = max((len(task.tokens) for task in tasks), default=0)
        no_room = any(load.free_pages < 2 * load.pages_for(largest) for load in loads)
        return (
            Miss.CACHE_FULL
            if no_room or max(load.available_resource for load in loads) < 1 - SATURATED
            else Miss.PREFILL_BUSY
        )

    def long_gap(self, state: RequestState, began: float, seconds: float) -> Miss:
        """The gap `began` at this age of the request, and its latest token has just ended it."""
        parts = [part for part in state.timeline.parts if part.end is not None and part.end > began]
        if any(part.name == RECOVERY for part in parts):
            return Miss.CACHE_FULL
        handoff = sum((part.end or 0) - part.start for part in parts if part.name == HANDOFF)
        if handoff > seconds / 2:
            return Miss.SLOW_LINK
        meter = self._meters[state.request.route[Stage.DECODE]]
        allowed = (self._settings.gap_target - handoff) / (2 if handoff else 1)  # it also waits out the step under way
        if meter.costs.seconds_for([Rows(1, state.request.tokens + len(state.output))]) > allowed:
            return Miss.SLOW_STEP if handoff < self._settings.gap_target / 2 else Miss.SLOW_LINK
        return Miss.LARGE_BATCH if meter.decoding_seconds > allowed else Miss.STALLED
