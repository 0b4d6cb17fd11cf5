"""All of a router's decisions: which requests it takes in, and when and where each runs."""

import logging
import math
import random
from collections.abc import Sequence

from adapter.card import ImageCard, TextCard
from adapter.messages import Command, Reply, SetRole
from adapter.roles import Role
from adapter.work import ImageWork, TextWork, Work
from metrics.router import RouterMetrics
from router.dispatch.attempts import AttemptTracker
from router.dispatch.lora_turns import LoraTurns
from router.dispatch.queue import Placement, RequestQueue, size_of
from router.dispatch.request_state import Preference, RequestState
from router.dispatch.shortage import Shortage
from router.dispatch.traffic import Traffic
from router.placement.image import place_image
from router.placement.links import Links
from router.placement.rebalance import Balance
from router.placement.route import Placer, Route
from router.placement.text import TextPlacement
from router.ranks.monitor import RankMonitor
from router.ranks.prefix_index import hints_of
from router.ranks.registry import Pool, PoolKey
from router.request import End, Model, Outcome, Refusal, Request
from router.settings import DispatchSettings
from router.tenant import Tenant

log = logging.getLogger("baton.router")

PATIENCE_SHARE = 1 / 8  # of the first-token target: how long a queue may stand still before it preempts
FREEING_SECONDS = 2.0  # a rank frees a victim's room only when its step has ended
PLACING_BUDGET = 50_000  # for one `flush`, in the units of `_placing_cost`; about 10 ms

_QUEUE_IS_FULL = "The queue is full. Retry shortly."
_SHED = "The queue is full, and this request gave way to a more urgent one or to a lighter tenant. Retry shortly."


class Dispatcher:
    """A state machine with no sockets or clocks. Whoever drives it calls `flush` after each change."""

    def __init__(self, settings: DispatchSettings, rng: random.Random) -> None:
        self.settings = settings
        self.metrics = RouterMetrics()
        self.request_states: dict[Request, RequestState] = {}
        self.queues: dict[str, RequestQueue] = {}
        self.monitor = RankMonitor(
            settings,
            lambda rank, events: self.tracker.on_events(rank, events),
            lambda rank, loss: self.tracker.on_loss(rank, loss),
        )
        self.registry = self.monitor.registry
        self._links = Links(self.registry, self.monitor.rank)
        self._placer = Placer(settings, self._links, rng)
        self.tracker = AttemptTracker(self.monitor.index, self._placer, self.metrics, rng, self._requeue, self._forget)
        self.monitor.wants_lead = settings.rebalance
        self._balances: dict[tuple[str, PoolKey], Balance] = {}
        self._now = 0.0
        self.may_place = False  # if this still holds after a `flush`, call that again soon
        self._placing_budget = 0
        self.lora_turns = LoraTurns(settings.first_token_target)
        self._traffic = Traffic(settings.traffic, rng)
        self._full_weights: set[str] = set()  # in this pass over a queue: those whose requests are being passed
        self._running_suspect: dict[str, RequestState] = {}  # by model

    def _set_time(self, now: float) -> None:
        self._now = self.tracker.now = self._placer.now = now

    # From clients.

    def version_of(self, model: Model) -> Model:
        return self._traffic.version_of(model, self.registry.pools_with(model.base, (), model.lora))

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
        preference = Preference(first.model.fingerprint, len(requests) > 1)
        states, queue = [RequestState(request, now, preference) for request in requests], self.queues[name]
        shed = [] if states[0].is_preview else queue.to_shed(tenant, first.priority, size_of(requests))
        if refusal := Refusal(Outcome.OVERLOADED, _QUEUE_IS_FULL) if shed is None else self._no_route(first):
            self.tracker.metrics_of(name).refuse(tenant, refusal.outcome, sum(not each.is_preview for each in states))
            raise refusal
        for state in shed or ():
            self.tracker.end(state, End(Outcome.OVERLOADED, _SHED))
        self.request_states.update(zip(requests, states, strict=True))
        queue.add(states, now)
        self.may_place = True

    def _no_route(self, request: Request) -> Refusal | None:
        name, work = request.model.base, request.work
        if any(pool.serves(work.stages) for pool in self.registry.pools_with(name, work.needs, request.lora)):
            return None
        if self._ranks_are_too_old(request) or self._adapter_is_lost(request):
            return Refusal(Outcome.INVALID, self._why_no_route(request))
        if request.lora and self.registry.loras.is_loading(request.model.name):
            return None
        restarting = self._now - self.registry.route_lost_at.get(name, -math.inf) < self.settings.recovery_timeout
        return None if restarting else Refusal(Outcome.NO_ROUTE, self._why_no_route(request))

    def _ranks_are_too_old(self, request: Request) -> bool:
        """Whether the ready ranks lack only an ability, and no rank that has it may be about to come back."""
        name, work = request.model.base, request.work
        if any(pool.serves(work.stages) for pool in self.registry.pools_with(name, work.needs)):
            return False
        away = (rank.payload for rank in self.registry.ranks.values() if rank.known and not rank.ready)
        has_route = any(pool.serves(work.stages) for pool in self.registry.pools.get(name, ()))
        return has_route and not any(payload.model == name and payload.can(work.needs) for payload in away)

    def _adapter_is_lost(self, request: Request) -> bool:
        return bool(request.lora) and self.registry.has_lost(request.lora)

    def _why_no_route(self, request: Request) -> str:
        name, work = request.model.base, request.work
        if self._adapter_is_lost(request):
            return f"The adapter {request.model.name} has been replaced or unloaded since this request began."
        pools = self.registry.pools_with(name, work.needs)
        if request.lora and any(pool.serves(work.stages) for pool in pools):
            return f"Too few ready ranks of {name} have the adapter {request.model.name}. /ranks shows which do."
        missing = {stage.role for stage in work.stages if not any(pool.by_stage[stage] for pool in pools)}
        roles, fields = " or ".join(sorted(missing)), " and ".join(f"`{ability}`" for ability in work.needs)
        if missing and fields:
            return f"No ready {roles} rank of {name} supports {fields}. Upgrade its nodes, or leave that out."
        cause = f"no {roles} rank is ready" if missing else "no ready ranks fit together"
        return f"There is no route for {name}: {cause}. /ranks shows each rank's state."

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

    def tick(self, now: float) -> None:
        self._set_time(now)
        self.monitor.wants_room = any(self.queues.values())
        self.monitor.lora_turns = self.lora_turns.current(self.request_states)
        self.monitor.tick(now)
        self._refresh()
        self._probe()
        for name in self.registry.prune(now - self.settings.recovery_timeout):
            self._placer.forget_model(name)
        self.queues = {name: queue for name, queue in self.queues.items() if queue.in_use}
        self.may_place = True
        for queue in self.queues.values():
            for state in queue.overdue(now - self.settings.queue_timeout):
                message = f"No rank had room for {self.settings.queue_timeout:g} s. Retry shortly."
                self.tracker.end(state, End(Outcome.OVERLOADED, message))
        if self.settings.rebalance:
            self._rebalance()

    @property
    def can_tick_slowly(self) -> bool:
        """Whether the next tick can wait for a whole heartbeat."""
        return self.monitor.can_tick_slowly and not self.settings.rebalance and not any(self.queues.values())

    def _rebalance(self) -> None:
        now, before, self._balances = self._now, self._balances, {}
        for name, pools in self.registry.pools.items():
            works = [state.work for state in self.queues.get(name, ())]
            queued = sum(len(work.prompt) for work in works if isinstance(work, TextWork))
            for pool in pools:
                balance = before.get((name, pool.key)) or Balance(len(pool.by_role[Role.PREFILL]), now, now)
                self._balances[name, pool.key] = balance
                if change := balance.review(pool, queued, self.settings, now):
                    rank, role = change
                    log.info("the load asks for another %s rank: changing %s", role, rank.payload.rank_id)
                    self.tracker.order(rank, SetRole(role))

    def flush(self) -> list[tuple[str, Command]]:
        """Places what now fits, and gives what is to be sent, by address and in order."""
        self._refresh()
        if (room_grew := self.monitor.room_grew) or self.may_place:
            self.may_place = self.monitor.room_grew = False
            for queue in self.queues.values():
                self._placing_budget = PLACING_BUDGET
                self.lora_turns.begin_pass()
                self._full_weights.clear()
                queue.serve(self._try_to_place, self._now)
                self._preempt(queue, room_grew)
        # Polls go first: each counts only the dispatches that were made before it.
        outbox, self.monitor.outbox = self.monitor.outbox, []
        outbox += [(rank.address, dispatch) for rank in self.tracker.ordered for dispatch in rank.dispatches()]
        self.tracker.ordered.clear()
        return outbox

    def _refresh(self) -> None:
        if self.registry.refresh(self._now):
            self.may_place = self._links.ranks_changed = True
            self._probe()

    def _probe(self) -> None:
        for rank, probe in self._links.probes(self._now):
            self.tracker.order(rank, probe)

    # The queue.

    def _requeue(self, state: RequestState, displaced: bool) -> None:
        self.queues[state.request.model.base].requeue(state, self._now, displaced=displaced)
        self.may_place = True

    def _preempt(self, queue: RequestQueue, room_grew: bool) -> None:
        """Makes room for the request whose turn it is, one victim at a time, unless room soon comes free anyway."""
        patience = PATIENCE_SHARE * self.settings.first_token_target
        if queue.stalled_since is None or self._now - queue.stalled_since < patience:
            return
        freeing = queue.preempted_at is not None and self._now - queue.preempted_at < FREEING_SECONDS
        if (blocked := queue.blocked) is None or (freeing and not room_grew):
            return
        shortage = Shortage(blocked, self._pools_for(blocked))
        if victim := shortage.first_to_go(queue.victims(shortage.holds_room)):
            self.tracker.preempt(victim)

    def _forget(self, state: RequestState) -> None:
        name = state.request.model.base
        del self.request_states[state.request]
        self.queues[name].remove(state, self._now)
        if self._running_suspect.get(name) is state:
            del self._running_suspect[name]

    def _try_to_place(self, state: RequestState) -> Placement:
        if self._placing_budget <= 0:
            self.may_place = True
            return Placement.LATER
        name = state.request.model.base
        if not (pools := self._pools_for(state)):
            return self._wait_for_route(state)
        state.no_route_since = None
        other = self._running_suspect.get(name)
        if state.suspect and other and other.suspect and other.tasks:
            return Placement.PASS
        if self.lora_turns.waits(state, self._now):
            return Placement.PASS
        with_room = (pool for pool in pools if pool.fingerprint not in self._full_weights)
        routes = [route for pool in with_room if (route := self._place(pool, state))]
        if not routes:
            lacks_slot = state.request.lora and self.lora_turns.lacks_slot(state, pools, self._now)
            return Placement.PASS if lacks_slot or self._others_may_have_room(state, pools) else Placement.NO_ROOM
        self._placing_budget -= _placing_cost(state.work)
        if state.suspect:
            self._running_suspect[name] = state
        route = min(routes, key=lambda route: (route.cost, len(route.hops[-1].rank.tasks)))
        if state.preference.is_shared and not state.preference.fingerprint:
            state.preference.fingerprint = route.hops[-1].rank.payload.fingerprint
        self.tracker.launch(state, route)
        return Placement.GONE

    def _others_may_have_room(self, state: RequestState, full: list[Pool]) -> bool:
        """For a request that must wait for these pools. If so, those that are meant for other weights pass it."""
        weights = self._full_weights | {pool.fingerprint for pool in full}
        if weights.issuperset(self._traffic.shares(self._able_pools(state))):
            return False
        self._full_weights = weights
        return True

    def _pools_for(self, state: RequestState) -> list[Pool]:
        """A request with results keeps to their weights. One without keeps to its preference while that has a route."""
        pools, preference = self._able_pools(state), state.preference
        if not state.request.fingerprint and all(pool.fingerprint != preference.fingerprint for pool in pools):
            preference.fingerprint = self._traffic.draw(pools)
        fingerprint = state.request.fingerprint or preference.fingerprint
        return [pool for pool in pools if fingerprint in (None, pool.fingerprint)]

    def _able_pools(self, state: RequestState) -> list[Pool]:
        pools = self.registry.pools_with(state.request.model.base, state.work.needs, state.request.lora)
        return [pool for pool in pools if self._could_serve(pool, state)]

    @staticmethod
    def _could_serve(pool: Pool, state: RequestState) -> bool:
        work, card = state.work, state.request.model.card
        if not pool.serves(work.stages) or (state.has_left_weights and pool.card_id != state.request.model.card_id):
            return False
        if isinstance(work, TextWork) and isinstance(card, TextCard) and isinstance(pool.card, TextCard):
            if work.pictures and pool.processor != state.request.model.processor:
                return False
            fits = len(work.prompt) + work.max_tokens - work.embed <= pool.max_tokens
            return fits and card.tokenizer == pool.card.tokenizer
        if isinstance(work, ImageWork) and work.image and isinstance(card, ImageCard) and "image" in card.options:
            return isinstance(pool.card, ImageCard) and "image" in pool.card.options  # no pipeline edits when whole
        return type(card) is type(pool.card)

    def _wait_for_route(self, state: RequestState) -> Placement:
        if state.no_route_since is None:
            state.no_route_since = self._now
        lost = self._adapter_is_lost(state.request)
        if not lost and self._now - state.no_route_since < self.settings.recovery_timeout:
            return Placement.PASS
        cards = {pool.card_id for pool in self._able_pools(state)}
        if state.may_leave_weights and state.request.model.card_id in cards:
            log.warning("its weights are gone, so it goes on with others", extra={"request_id": state.request.log_id})
            state.leave_weights(self._now)
            return self._try_to_place(state)
        self.tracker.end(state, End(Outcome.INVALID if lost else Outcome.NO_ROUTE, self._why_no_route(state.request)))
        return Placement.GONE

    def _place(self, pool: Pool, state: RequestState) -> Route | None:
        work = state.work
        if not isinstance(work, TextWork):
            return place_image(self._placer, pool, work)
        stride = pool.by_stage[work.stages[0]][0].payload.hint_stride
        if stride not in state.hints:
            state.hints[stride] = hints_of(work.prompt + work.output, work.prefix_salt, stride, work.pictures)
        waited = self._now - state.queued
        return TextPlacement(self._placer, self.monitor.index, pool, work, state.hints[stride], waited).best()


def _placing_cost(work: Work) -> int:
    """The time to place and send the work, in that of one prompt token."""
    if not isinstance(work, TextWork):
        return 2000 + (len(work.image or b"") + len(work.checkpoint or b"")) // 100
    sampling = work.sampling
    listed = len(work.prompt) + 2 * len(sampling.logit_bias) + sum(map(len, sampling.bad_words))
    copied = len(sampling.grammar or "") + len(sampling.grammar_prefix) + len(sampling.allowed_tokens or b"")
    copied += sum(len(picture.file) for picture in work.pictures)
    return 2000 + listed + copied // 100
