"""What a router keeps of a request, which is all that it takes to carry on elsewhere."""

from msgspec import Struct, structs

from adapter.payload import Payload
from adapter.results import Score
from adapter.roles import Stage
from adapter.work import TextWork, Work
from router.dispatch.timeline import Timeline
from router.placement.route import Hop
from router.ranks.state import RankState
from router.request import Request
from router.tenant import Tenant

# A request gets a strike when a rank crashes or raises while running it. Most such requests are bystanders, so a
# suspect runs only while no other suspect does, and only one that goes on breaking ranks then is given up.
SUSPECT_STRIKES = 2
MAX_STRIKES = 5
MAX_FAILURES = 10  # attempts lost in a row to any fault. Drains, refusals and preemptions don't count.
PROGRESS_TOKENS = 16  # this many new tokens, or a new checkpoint, reset both counts
REFUSABLE_ATTEMPTS = 6  # after these, a rank keeps the request even if it is busier than its payload said


class RemoteTask(Struct, eq=False):
    """One rank's part of an attempt."""

    id: str
    request_state: "RequestState"
    rank: RankState
    stages: tuple[Stage, ...]
    hop: Hop
    next: "RemoteTask | None" = None
    source_ready_at: float = 0.0  # when the previous task had all its tensors ready

    @property
    def work(self) -> Work:
        """Pictures' files go only where they may be encoded. Prefill gets them in case its cache has changed."""
        work = self.request_state.work
        if not isinstance(work, TextWork) or not work.pictures or Stage.PREFILL in self.stages:
            return work
        if self.hop.pictures:
            return TextWork(work.prompt, 1, cache_salt=work.cache_salt, pictures=self.hop.pictures)
        return structs.replace(work, pictures=[structs.replace(picture, file=b"") for picture in work.pictures])


class Account:
    """How much a tenant has been served: tokens, divided by its weight."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.served = 0.0

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.tenant.weight


class Preference(Struct):
    """The weights on which all the requests of one HTTP request begin, so that its reply comes from one set."""

    fingerprint: str | None
    is_shared: bool  # by several requests


class RequestState:
    account: Account  # the queue sets it

    def __init__(self, request: Request, now: float, preference: Preference) -> None:
        self.request, self.preference = request, preference
        self.arrived = self.queued = now

        self.output = list(request.work.output) if isinstance(request.work, TextWork) else []
        self.scored = False  # the prompt's scores were delivered
        self.scores: list[Score] = []  # those that this attempt has given so far
        self.previews = 0
        self.checkpoint_steps = 0
        self.hints: dict[int, list[int]] = {}  # the prefix hints of `work`, by stride

        self.attempts = 0
        self.tasks: list[RemoteTask] = []  # of the current attempt
        self.key = b""  # the attempt's secret, which its ranks show each other in a handoff
        self.work: Work = request.work  # what is left to do, as of when it was queued

        self.strikes = self.failures = 0
        self.output_at_failure = 0
        self.no_route_since: float | None = None
        # If its weights are gone, it may go on with others. Not with an adapter, which was trained for one base. Nor
        # if it came with a fingerprint: another router began that job, perhaps with another tokenizer.
        self.may_leave_weights = not (request.lora or request.fingerprint)
        self.has_left_weights = False

        # For metrics.
        self.started = False
        self.stage: Stage | None = None
        self.stage_began = self.last_result = now
        self.recovering = False
        self.timeline = Timeline(now)

    @property
    def is_preview(self) -> bool:
        return self.work.stages == (Stage.VAE,)

    @property
    def suspect(self) -> bool:
        return self.strikes >= SUSPECT_STRIKES

    @property
    def is_hopeless(self) -> bool:
        return self.strikes >= MAX_STRIKES or self.failures >= MAX_FAILURES

    def count_failure(self, *, strike: bool) -> None:
        self.failures += 1
        self.strikes += strike
        self.output_at_failure = len(self.output)
        self.recovering = True

    def clear_failures(self) -> None:
        self.strikes = self.failures = 0

    def answered_by(self, rank: Payload) -> None:
        self.request.fingerprint, self.request.version = rank.fingerprint, rank.version

    def leave_weights(self, now: float) -> None:
        """Lets it go on with any weights that have its card. A text keeps its tokens, and an image begins again."""
        request, self.has_left_weights = self.request, True
        request.fingerprint = request.checkpoint = self.no_route_since = None
        if not isinstance(request.work, TextWork):
            request.work, self.checkpoint_steps = structs.replace(request.work, checkpoint=None), 0
        self.rewind(now)

    def rewind(self, now: float) -> None:
        """Prepares another attempt, which starts from what the client already has."""
        work = self.request.work
        if isinstance(work, TextWork):
            scores = None if self.scored else work.prompt_logprobs
            self.work = structs.replace(work, output=list(self.output), prompt_logprobs=scores)
        else:
            self.work = structs.replace(work, checkpoint=self.request.checkpoint or work.checkpoint)
        self.queued, self.stage, self.hints, self.scores = now, None, {}, []
