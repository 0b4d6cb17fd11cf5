"""One model's fair queue: whose request is placed next, who is shed when it is full, and who is preempted."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto

from adapter.work import ImageWork, TextWork
from router.dispatch.request_state import RequestState
from router.dispatch.shares import Batch, Level, Share
from router.request import Request
from router.tenant import Tenant

COURTESY_EVERY = 12  # one turn in so many goes to the priority that has waited longest for one, so that none starves
# A batch takes one place in the queue however large it is, so the batches' memory has a limit of its own.
MAX_BATCH_TOKENS = 16_000_000
SEQUENCE_TOKENS = 128  # a sequence's bookkeeping takes as much memory as so many tokens
# A request that has begun is never shed, so the queue may go past its limits, by up to this factor.
OVERCOMMIT = 2
PASSING_SHARE = 1 / 8  # of a blocked request's tokens: how much the smaller ones that pass it may hold between them
RESERVE_TOKENS = 64  # of a request's output, for which a rank keeps room


class Placement(Enum):
    """What came of trying to place a request."""

    GONE = auto()  # placed or ended
    NO_ROOM = auto()  # those behind it wait too, except a few small ones
    PASS = auto()  # it waits for something other than room, so others may pass it
    LATER = auto()  # the router has placed enough for one turn of its loop


def size_of(requests: Sequence[Request]) -> int:
    """What one HTTP request counts towards `MAX_BATCH_TOKENS`. A lone sequence is bounded by its place instead."""
    return sum(request.tokens + SEQUENCE_TOKENS for request in requests) if len(requests) > 1 else 0


class RequestQueue:
    """Knows each request from its arrival to its end. Its length and its iterator cover those that wait."""

    def __init__(self, max_queue: int) -> None:
        self.blocked: RequestState | None = None  # whose turn it is, if no rank has room for it
        self.stalled_since: float | None = None  # no room has come free by itself since then
        self.preempted_at: float | None = None  # while the room from a preemption has not been used
        self._max_queue = max_queue
        self._levels: dict[int, Level] = {}
        self._batches: dict[RequestState, Batch] = {}
        self._queued: dict[Batch, None] = {}
        self._waiting: dict[RequestState, None] = {}
        self._passers: dict[RequestState, int] = {}  # they passed the blocked request, and hold so many tokens
        self._tickets = itertools.count()  # a lower ticket has waited longer
        self._turns = 0  # since a less urgent priority last had one

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(list(self._waiting))

    @property
    def in_use(self) -> bool:
        return bool(self._batches)

    # Arriving and leaving.

    def to_shed(self, tenant: Tenant, priority: int, size: int) -> list[RequestState] | None:
        """The requests that must give way to a new HTTP request, or None if it is the one that must."""
        if len(self._queued) < self._max_queue and not size:
            return []
        newcomer = Batch(Share(tenant), priority, size, next(self._tickets), 0.0)
        staying, shed = [*self._queued, newcomer], list[RequestState]()
        if len(staying) > OVERCOMMIT * self._max_queue or _size(staying) > OVERCOMMIT * MAX_BATCH_TOKENS:
            return None
        while (too_many := len(staying) > self._max_queue) or _size(staying) > MAX_BATCH_TOKENS:
            batch = _gives_way({each: 1 if too_many else each.size for each in staying if too_many or each.size})
            if batch is newcomer:
                return None
            staying.remove(batch)
            shed += () if batch.begun else batch.waiting
        return shed

    def add(self, states: Sequence[RequestState], now: float) -> None:
        """Takes all the requests of one HTTP request."""
        priority, tenant = states[0].request.priority, states[0].request.origin.tenant
        if priority not in self._levels:
            self._levels[priority] = Level(next(self._tickets))
        share = self._levels[priority].shares.setdefault(tenant.name, Share(tenant))
        share.tenant = tenant  # its weight may have changed
        batch = Batch(share, priority, size_of([state.request for state in states]), next(self._tickets), now)
        batch.open, share.batches[batch] = len(states), None
        for state in states:
            self._batches[state], state.account = batch, share
            self._wait(state, resuming=state.is_preview)

    def requeue(self, state: RequestState, now: float, *, displaced: bool) -> None:
        """A request that was `displaced` waits for its turn, or it would take back the room that it gave up."""
        batch = self._batches[state]
        self._stop_running(state, now)
        self._wait(state, resuming=not displaced)
        if displaced:
            batch.waiting.move_to_end(state, last=False)
            self.preempted_at = now

    def remove(self, state: RequestState, now: float) -> None:
        self._stop_waiting(state)
        self._stop_running(state, now)
        batch = self._batches.pop(state)
        batch.open -= 1
        if batch.open:
            return
        share, level = batch.share, self._levels[batch.priority]
        del share.batches[batch]
        if not share.batches:
            del level.shares[share.tenant.name]
        if not level.shares:
            del self._levels[batch.priority]

    def overdue(self, before: float) -> list[RequestState]:
        """The requests that have waited since before then. A batch that has a request running is not waiting."""
        idle = (batch for batch in self._queued if not batch.running and batch.moved_at <= before)
        resuming = (state for level in self._levels.values() for state in level.resuming if state.queued <= before)
        return [*(state for batch in idle for state in batch.waiting), *resuming]

    def _wait(self, state: RequestState, *, resuming: bool) -> None:
        batch = self._batches[state]
        level = self._levels[batch.priority]
        self._waiting[state] = None
        if resuming:
            level.resuming[state] = None
            return
        if not batch.share.queued:
            level.catch_up(batch.share)
        batch.waiting[state] = batch.share.queued[batch] = self._queued[batch] = None

    def _stop_waiting(self, state: RequestState) -> None:
        batch = self._batches[state]
        for waiting in (self._waiting, self._levels[batch.priority].resuming, batch.waiting):
            waiting.pop(state, None)
        if not batch.waiting and batch in self._queued:
            del self._queued[batch], batch.share.queued[batch]

    def _stop_running(self, state: RequestState, now: float) -> None:
        batch = self._batches[state]
        if state in batch.running:
            del batch.running[state]
            self._passers.pop(state, None)
            batch.share.running -= 1
            batch.moved_at = now

    # Placing.

    def serve(self, place: Callable[[RequestState], Placement], now: float) -> None:
        """Calls `place` for each request in turn, until one finds no room."""
        self.blocked = None
        turns = {level: level.in_turn() for _, level in sorted(self._levels.items()) if level.has_waiting}
        courteous = self.preempted_at is None
        while turns:
            level = first = next(iter(turns))
            if courteous and self._turns >= COURTESY_EVERY - 1:
                level = min(turns, key=lambda level: level.ticket)
            if (state := next(turns[level], None)) is None:
                del turns[level]
            elif (answer := place(state)) is Placement.LATER:
                return
            elif answer is Placement.NO_ROOM and level is first:
                self.blocked = state
                self.stalled_since = now if self.stalled_since is None else self.stalled_since
                return self._let_pass(state, place, now)
            elif answer is Placement.NO_ROOM:  # a less urgent request that got a courtesy turn blocks nobody
                courteous, turns[level] = False, level.in_turn()
            elif answer is Placement.GONE and state in self._batches:
                self._turns = self._turns + 1 if level is first and len(turns) > 1 else 0
                self._start(state, level, now)
                if self.preempted_at is None:
                    self.stalled_since = None
                self.preempted_at = None
                self._passers.clear()
        self.stalled_since = self.preempted_at = None

    def _let_pass(self, blocked: RequestState, place: Callable[[RequestState], Placement], now: float) -> None:
        """Small requests use the room that a large one is collecting, for as long as it waits for others anyway."""
        if len(self._batches) - len(self._waiting) == len(self._passers):
            return
        allowance = PASSING_SHARE * _room_for(blocked) - sum(self._passers.values())
        for _, level in sorted(self._levels.items()):
            for state in level.in_turn():
                if (tokens := _room_for(state)) > allowance:
                    continue
                if (answer := place(state)) in (Placement.NO_ROOM, Placement.LATER):
                    return
                if answer is Placement.GONE and state in self._batches:
                    self._start(state, level, now)
                    self._passers[state], allowance = tokens, allowance - tokens

    def _start(self, state: RequestState, level: Level, now: float) -> None:
        batch, work = self._batches[state], state.work
        self._stop_waiting(state)
        batch.running[state] = None
        batch.share.running += 1
        batch.ticket = level.ticket = next(self._tickets)
        batch.begun, batch.moved_at = True, now
        if state.attempts == 1 and not state.is_preview:
            batch.share.charge(state.request.tokens * (work.steps if isinstance(work, ImageWork) else 1))

    def victims(self, helps: Callable[[RequestState], bool]) -> Iterator[RequestState]:
        """Of the running requests that `helps` accepts, those that may make room for the blocked one, in order."""
        if self.blocked is None or self.blocked.is_preview:
            return
        own = self._batches[self.blocked]
        for priority, level in sorted(self._levels.items(), reverse=True):
            if priority >= own.priority:
                yield from level.victims(helps, own if priority == own.priority else None)


def _size(batches: list[Batch]) -> int:
    return sum(batch.size for batch in batches)


def _room_for(state: RequestState) -> int:
    """The tokens of cache that a rank needs to admit it."""
    work = state.work
    return state.request.tokens + (
        len(work.output) + min(work.max_tokens, RESERVE_TOKENS) if isinstance(work, TextWork) else 0
    )


def _gives_way(loads: dict[Batch, int]) -> Batch:
    """The least urgent batch of the tenant that has the most load for its weight: the newest that has not begun."""
    tenants = defaultdict[str, int](int)
    for batch, load in loads.items():
        tenants[batch.share.tenant.name] += load

    def order(batch: Batch) -> tuple[float, int, bool, int]:
        tenant = batch.share.tenant
        return tenants[tenant.name] / tenant.weight, batch.priority, not batch.begun, batch.ticket

    return max(loads, key=order)
