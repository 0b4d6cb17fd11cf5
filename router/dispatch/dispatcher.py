"""All of a router's decisions begin here.

A request that is submitted joins its model's `RequestQueue`. At each `flush`, the `RequestScheduler` takes the
requests whose turn it is, and finds each a route of ranks. The `AttemptTracker` sends it along that route, delivers
its results, and puts it back in the queue if a rank fails. Meanwhile the `RankMonitor` keeps track of the ranks.
"""

import random
from collections.abc import Sequence

from adapter.messages import Command, Reply, SetRole
from adapter.work import TextWork
from metrics.router import RouterMetrics
from router.dispatch.attempts import AttemptTracker
from router.dispatch.eligibility import Eligibility
from router.dispatch.queue import RequestQueue, size_of
from router.dispatch.request_state import Preference, RequestState
from router.dispatch.scheduler import RequestScheduler
from router.dispatch.traffic import Traffic
from router.placement.links import Links
from router.placement.rebalance import Rebalancer
from router.placement.route import Placer
from router.ranks.monitor import RankMonitor
from router.request import End, Model, Outcome, Refusal, Request
from router.settings import DispatchSettings
from router.tenant import Tenant

_QUEUE_IS_FULL = "The queue is full. Retry shortly."
_SHED = "The queue is full, and this request gave way to a more urgent one or to a lighter tenant. Retry shortly."


class Dispatcher:
    """A state machine with no sockets or clocks. Whoever drives it calls `flush` after each change."""

    def __init__(self, settings: DispatchSettings, rng: random.Random) -> None:
        self.settings = settings
        self.metrics = RouterMetrics()
        self.request_states: dict[Request, RequestState] = {}
        self.queues: dict[str, RequestQueue] = {}  # by model
        self.may_place = False  # if this still holds after a `flush`, call that again soon
        self._now = 0.0

        self.monitor = RankMonitor(
            settings,
            lambda rank, events: self.tracker.on_events(rank, events),
            lambda rank, loss: self.tracker.on_loss(rank, loss),
        )
        self.registry = self.monitor.registry
        self._links = Links(self.registry, self.monitor.rank)
        self._placer = Placer(settings, self._links, rng)
        self._rebalancer = Rebalancer(settings)
        self._traffic = Traffic(settings.traffic, rng)
        self._eligibility = Eligibility(self.registry, self._traffic, settings.recovery_timeout)
        self.tracker = AttemptTracker(self.monitor.index, self._placer, self.metrics, rng, self._requeue, self._forget)
        self.scheduler = RequestScheduler(self._eligibility, self._placer, self.monitor.index, self.tracker)

    # From clients.

    def version_of(self, model: Model, affinity: str | None = None) -> Model:
        return self._traffic.version_of(model, self.registry.pools_with(model.base, (), model.lora), affinity)

    def check_room(self, model: str, tenant: Tenant, priority: int) -> None:
        if model in self.queues and self.queues[model].to_shed(tenant, priority, 0) is None:
            self.tracker.metrics_of(model).refuse(tenant, Outcome.OVERLOADED, 1)
            raise Refusal(Outcome.OVERLOADED, _QUEUE_IS_FULL)

    def submit(self, requests: Sequence[Request], now: float) -> None:
        """Takes all the requests of one HTTP request. They have the same model, tenant and priority."""
        self._set_time(now)
        first = requests[0]
        name, tenant = first.model.base, first.origin.tenant
        if name not in self.queues:
            self.queues[name] = RequestQueue(self.settings.max_queue)
        preference = Preference(first.model.fingerprint, is_shared=len(requests) > 1)
        states, queue = [RequestState(request, now, preference) for request in requests], self.queues[name]
        shed = [] if states[0].is_preview else queue.to_shed(tenant, first.priority, size_of(requests))
        refusal = Refusal(Outcome.OVERLOADED, _QUEUE_IS_FULL) if shed is None else self._eligibility.refusal(first, now)
        if refusal:
            self.tracker.metrics_of(name).refuse(tenant, refusal.outcome, sum(not each.is_preview for each in states))
            raise refusal
        for state in shed or ():
            self.tracker.end(state, End(Outcome.OVERLOADED, _SHED))
        self.request_states.update(zip(requests, states, strict=True))
        queue.add(states, now)
        self.may_place = True

    def close(self, request: Request, outcome: Outcome, now: float) -> None:
        self._set_time(now)
        if state := self.request_states.get(request):
            self.tracker.end(state, End(outcome), quietly=True)

    def end_all(self, message: str) -> None:
        for state in list(self.request_states.values()):
            self.tracker.end(state, End(Outcome.NO_ROUTE, message))

    # From ranks.

    def on_reply(self, address: str, reply: Reply, now: float) -> None:
        self._set_time(now)
        self.monitor.on_reply(address, reply, now)

    def on_hangup(self, address: str, now: float) -> None:
        self._set_time(now)
        self.monitor.on_hangup(address)

    # From whoever drives it.

    def flush(self) -> list[tuple[str, Command]]:
        """Places what now fits, and gives what is to be sent, by address and in order."""
        self._refresh()
        if (room_grew := self.monitor.room_grew) or self.may_place:
            self.may_place = self.monitor.room_grew = False
            for queue in self.queues.values():
                if self.scheduler.serve(queue, self._now, room_grew=room_grew):
                    self.may_place = True
        # Polls go first: each counts only the dispatches that were made before it.
        outbox, self.monitor.outbox = self.monitor.outbox, []
        return outbox + self.tracker.dispatches()

    def tick(self, now: float) -> None:
        """Does what falls due with time: polls, probes, time-outs and changes of role."""
        self._set_time(now)
        self.monitor.wants_room = any(self.queues.values())
        self.monitor.lora_turns = self.scheduler.lora_turns.current(self.request_states)
        self.monitor.tick(now)
        self._refresh()
        self._probe()
        for name in self.registry.prune(now - self.settings.recovery_timeout):
            self._placer.forget_model(name)
        self.queues = {name: queue for name, queue in self.queues.items() if queue.in_use}
        self.may_place = True
        self._end_overdue()
        if self.settings.rebalance:
            for rank, role in self._rebalancer.changes(self.registry.pools, self._queued_tokens, now):
                self.tracker.order(rank, SetRole(role))

    @property
    def can_tick_slowly(self) -> bool:
        """Whether the next tick can wait for a whole heartbeat."""
        return self.monitor.can_tick_slowly and not self.settings.rebalance and not any(self.queues.values())

    def _set_time(self, now: float) -> None:
        self._now = self.tracker.now = self._placer.now = now

    def _refresh(self) -> None:
        if self.registry.refresh(self._now):
            self.may_place = self._links.ranks_changed = True
            self._probe()

    def _probe(self) -> None:
        for rank, probe in self._links.probes(self._now):
            self.tracker.order(rank, probe)

    def _end_overdue(self) -> None:
        seconds = self.settings.queue_timeout
        for queue in self.queues.values():
            for state in queue.overdue(self._now - seconds):
                self.tracker.end(state, End(Outcome.OVERLOADED, f"No rank had room for {seconds:g} s. Retry shortly."))

    def _queued_tokens(self, model: str) -> int:
        return sum(len(state.work.prompt) for state in self.queues.get(model, ()) if isinstance(state.work, TextWork))

    # From the attempt tracker.

    def _requeue(self, state: RequestState, displaced: bool) -> None:
        self.queues[state.request.model.base].requeue(state, self._now, displaced=displaced)
        self.may_place = True

    def _forget(self, state: RequestState) -> None:
        del self.request_states[state.request]
        self.queues[state.request.model.base].remove(state, self._now)
        self.scheduler.forget(state)
