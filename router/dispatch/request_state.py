"""What a router keeps of a request, which is all that it takes to carry on elsewhere."""

from msgspec import Struct, structs

from adapter.roles import Stage
from adapter.work import TextWork, Work
from router.dispatch.timeline import Timeline
from router.placement.route import Hop
from router.ranks.state import RankState
from router.request import Request

# A request that was on a rank when it broke gets a strike. Most such requests are bystanders, so after a few
# strikes each is tried while no other suspect runs, and only one that goes on breaking ranks then is given up.
SUSPECT_STRIKES = 2
LAST_STRIKE = 5
LAST_SETBACK = 10  # attempts lost to any fault. Drains, refusals and preemptions are no faults.
CHOOSY_ATTEMPTS = 6  # after these, a request stays on a rank that turns out busier than it looked
CLEARING_TOKENS = 16  # this much progress, or a new checkpoint, wipes the record


class Task(Struct, eq=False):
    id: str
    request_state: "RequestState"
    rank: RankState
    stages: tuple[Stage, ...]
    hop: Hop
    next: "Task | None" = None
    source_done: float = 0.0  # when the task before it had all its tensors ready


class RequestState:
    def __init__(self, request: Request, now: float) -> None:
        self.request = request
        self.arrived = self.queued = now

        self.output: list[int] = []
        self.scored = False  # the prompt's scores were delivered
        self.previews = 0
        self.checkpoint: bytes | None = None
        self.checkpoint_steps = 0
        self.fingerprint: str | None = None  # set by the first result: the rest must come from the same weights
        self.hints: dict[int, list[int]] = {}  # by block size; of the tokens as they stood when it was queued

        self.attempts = 0
        self.tasks: list[Task] = []  # of the current attempt
        self.key = b""
        self.work: Work = request.work  # what is left to do, as of when it was queued

        self.strikes = self.setbacks = 0
        self.output_at_setback = 0
        self.no_route_since: float | None = None

        self.started = False
        self.stage: Stage | None = None
        self.stage_began = self.last_result = now
        self.recovering = False
        self.timeline = Timeline(now)

    @property
    def under_way(self) -> bool:
        """It has run before, or is the preview of an image that is running."""
        return self.attempts > 0 or self.work.stages == (Stage.VAE,)

    @property
    def suspect(self) -> bool:
        return self.strikes >= SUSPECT_STRIKES

    @property
    def hopeless(self) -> bool:
        return self.strikes >= LAST_STRIKE or self.setbacks >= LAST_SETBACK

    def set_back(self, *, strike: bool) -> None:
        self.setbacks += 1
        self.strikes += strike
        self.output_at_setback = len(self.output)
        self.recovering = True

    def clear_record(self) -> None:
        self.strikes = self.setbacks = 0

    def rewind(self, now: float) -> None:
        """Makes ready for another attempt, which starts from what the client already has."""
        work = self.request.work
        if isinstance(work, TextWork):
            scores = None if self.scored else work.prompt_logprobs
            self.work = structs.replace(work, output=list(self.output), prompt_logprobs=scores)
        else:
            self.work = structs.replace(work, checkpoint=self.checkpoint)
        self.queued, self.stage, self.hints = now, None, {}
