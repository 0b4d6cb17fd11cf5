"""The clients of a simulated run: they send its requests, and note what comes back."""

from collections.abc import Callable
from dataclasses import dataclass

from adapter.results import Result
from adapter.work import TextWork
from baton.simulate.load import Arrival, Prompts
from baton.simulate.misses import Diagnosis, Miss
from baton.virtual.router import VirtualRouter
from baton.virtual.world import World
from router.dispatch.request_state import RequestState
from router.request import End, Model, Origin, Outcome, Refusal, Request
from router.settings import DispatchSettings

MODEL = "simulated"


@dataclass(slots=True, eq=False)
class Answer:
    """What one client saw."""

    tenant: str
    prompt_tokens: int
    sent: float
    cached_tokens: int = 0
    first_token: float = float("inf")
    last: float = 0.0
    worst_gap: float = 0.0
    split: bool = False
    outcome: Outcome | None = None
    miss: Miss | None = None  # the cause of the first target that it missed

    @property
    def served(self) -> bool:
        return self.outcome is Outcome.LENGTH


class Clients:
    def __init__(
        self, world: World, diagnosis: Diagnosis, targets: DispatchSettings, on_end: Callable[[], None]
    ) -> None:
        self._world, self._diagnosis, self._targets, self._on_end = world, diagnosis, targets, on_end
        self._prompts = Prompts()
        self.answers: list[Answer] = []
        self.ended = 0
        # Those that have no first token yet, oldest first, each with the ranks' `prefill_seconds` when it was sent.
        self._waiting: dict[Answer, float] = {}

    def send(self, router: VirtualRouter, arrival: Arrival) -> None:
        model, origin = router.dispatcher.registry.models[MODEL], Origin(str(len(self.answers)), tenant=arrival.tenant)
        requests = [self._request(router, model, arrival, origin) for _ in range(arrival.prompts)]
        try:
            if arrival.input_length + max(arrival.output_length, 1) > model.max_tokens:
                raise Refusal(Outcome.INVALID, "too long")
            router.dispatcher.submit(requests, router.now)
        except Refusal as refusal:
            for answer in self.answers[-len(requests) :]:
                self._end(answer, refusal.outcome)

    def _request(self, router: VirtualRouter, model: Model, arrival: Arrival, origin: Origin) -> Request:
        self.answers.append(answer := Answer(arrival.tenant.name, arrival.input_length, self._world.now))
        self._waiting[answer] = self._diagnosis.prefill_seconds()
        work = TextWork(self._prompts(arrival), max(arrival.output_length, 1))
        states = router.dispatcher.request_states

        def deliver(result: Result | End) -> None:
            if not isinstance(result, End):
                return self._note_token(answer, states[request])
            answer.cached_tokens = request.cached_tokens
            answer.split = len(set(request.route.values())) > 1
            request.deliver = lambda result: None  # break the reference cycle that keeps the prompt alive
            self._end(answer, result.outcome)

        priority = arrival.tenant.priority(arrival.priority)
        request = Request(str(len(self.answers)), model, work, deliver, priority, origin)
        return request

    def _note_token(self, answer: Answer, state: RequestState) -> None:
        now = self._world.now
        if not answer.last:
            answer.first_token = now - answer.sent
            if answer.first_token > self._targets.first_token_target:
                answer.miss = self._diagnosis.late_first_token(state, self._prefill_load(answer))
            del self._waiting[answer]
        elif (gap := now - answer.last) > answer.worst_gap:
            answer.worst_gap = gap
            if gap > self._targets.gap_target and not answer.miss:
                answer.miss = self._diagnosis.long_gap(state, answer.last - answer.sent, gap)
        answer.last = now

    def _end(self, answer: Answer, outcome: Outcome) -> None:
        answer.outcome = outcome
        if outcome is Outcome.INVALID:
            answer.miss = Miss.TOO_LONG
        elif not answer.served and not answer.miss:
            oldest = next(iter(self._waiting), None)
            answer.miss = self._diagnosis.shortage(self._prefill_load(oldest) if oldest else 0)
        self._waiting.pop(answer, None)
        self.ended += 1
        self._on_end()

    def _prefill_load(self, answer: Answer) -> float:
        """The share of its wait that the prefill ranks have spent on prompts."""
        waited = max(self._world.now - answer.sent, 1e-9)
        return (self._diagnosis.prefill_seconds() - self._waiting[answer]) / waited
