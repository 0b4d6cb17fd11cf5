"""Moves requests from a queue onto ranks, and preempts for one that has waited too long."""

import logging

from adapter.work import TextWork, Work
from router.dispatch.attempts import AttemptTracker
from router.dispatch.eligibility import Eligibility
from router.dispatch.lora_turns import LoraTurns
from router.dispatch.queue import Placement, RequestQueue
from router.dispatch.request_state import RequestState
from router.dispatch.shortage import Shortage
from router.placement.image import place_image
from router.placement.route import Placer, Route
from router.placement.text import TextPlacement
from router.ranks.pool import Pool
from router.ranks.prefix_index import PrefixIndex, hints_of
from router.request import End, Outcome

log = logging.getLogger("baton.router")

PATIENCE_SHARE = 1 / 8  # of the first-token target: how long a queue may stand still before it preempts
FREEING_SECONDS = 2.0  # a rank frees a victim's room only when its step has ended
PLACING_BUDGET = 50_000  # for one pass over a queue, in the units of `_placing_cost`; about 10 ms
REQUEST_COST = 2000  # of that budget, for a request of any size


class RequestScheduler:
    """The queue says whose turn it is, and this decides what becomes of that request."""

    def __init__(self, eligibility: Eligibility, placer: Placer, index: PrefixIndex, tracker: AttemptTracker) -> None:
        self.lora_turns = LoraTurns(placer.settings.first_token_target)
        self._eligibility, self._placer, self._index, self._tracker = eligibility, placer, index, tracker
        self._settings = placer.settings
        self._running_suspect: dict[str, RequestState] = {}  # by model

        # Of the current pass over a queue.
        self._now = 0.0
        self._budget = 0
        self._cut_short = False
        self._full_weights: set[str] = set()  # their requests wait, and those for other weights pass them

    def serve(self, queue: RequestQueue, now: float, *, room_grew: bool) -> bool:
        """Makes one pass over the queue. Says whether it stopped early, to let the router's loop do other work."""
        self._now, self._budget, self._cut_short = now, PLACING_BUDGET, False
        self._full_weights.clear()
        self.lora_turns.begin_pass()
        queue.serve(self._try_to_place, now)
        self._preempt(queue, room_grew)
        return self._cut_short

    def forget(self, state: RequestState) -> None:
        if self._running_suspect.get(name := state.request.model.base) is state:
            del self._running_suspect[name]

    def _try_to_place(self, state: RequestState) -> Placement:
        if self._budget <= 0:
            self._cut_short = True
            return Placement.LATER
        if not (pools := self._eligibility.pools(state)):
            return self._wait_for_route(state)
        state.no_route_since = None
        if self._waits_for_another_suspect(state) or self.lora_turns.waits(state, self._now):
            return Placement.PASS
        with_room = (pool for pool in pools if pool.fingerprint not in self._full_weights)
        if routes := [route for pool in with_room if (route := self._best_route(pool, state))]:
            self._launch(state, min(routes, key=lambda route: (route.cost, len(route.hops[-1].rank.tasks))))
            return Placement.GONE
        lacks_slot = state.request.lora and self.lora_turns.lacks_slot(state, pools, self._now)
        return Placement.PASS if lacks_slot or self._other_weights_may_have_room(state, pools) else Placement.NO_ROOM

    def _best_route(self, pool: Pool, state: RequestState) -> Route | None:
        work = state.work
        if not isinstance(work, TextWork):
            return place_image(self._placer, pool, work)
        stride = pool.by_stage[work.stages[0]][0].payload.hint_stride
        if stride not in state.hints:
            state.hints[stride] = hints_of(work.prompt + work.output, work.prefix_salt, stride, work.pictures)
        waited = self._now - state.queued
        return TextPlacement(self._placer, self._index, pool, work, state.hints[stride], waited).best()

    def _launch(self, state: RequestState, route: Route) -> None:
        self._budget -= _placing_cost(state.work)
        if state.suspect:
            self._running_suspect[state.request.model.base] = state
        if state.preference.is_shared and not state.preference.fingerprint:  # the first placed decides for the rest
            state.preference.fingerprint = route.hops[-1].rank.payload.fingerprint
        self._tracker.launch(state, route)

    # Why a request waits.

    def _waits_for_another_suspect(self, state: RequestState) -> bool:
        """Requests that may be crashing ranks run one at a time, so that the next crash shows which one it is."""
        other = self._running_suspect.get(state.request.model.base)
        return bool(state.suspect and other and other.suspect and other.tasks)

    def _other_weights_may_have_room(self, state: RequestState, full: list[Pool]) -> bool:
        """For a request that must wait for these pools. If so, it notes their weights as full for this pass."""
        weights = self._full_weights | {pool.fingerprint for pool in full}
        if weights >= self._eligibility.weights_with_traffic(state):
            return False
        self._full_weights = weights
        return True

    def _wait_for_route(self, state: RequestState) -> Placement:
        """After the recovery time-out, the request goes on with other weights if it may, and otherwise fails."""
        request, eligibility = state.request, self._eligibility
        if state.no_route_since is None:
            state.no_route_since = self._now
        lost = eligibility.adapter_is_lost(request)
        if not lost and self._now - state.no_route_since < self._settings.recovery_timeout:
            return Placement.PASS
        cards = {pool.card_id for pool in eligibility.pools_of_any_weights(state)}
        if state.may_leave_weights and request.model.card_id in cards:
            log.warning("its weights are gone, so it goes on with others", extra={"request_id": request.log_id})
            state.leave_weights(self._now)
            return self._try_to_place(state)
        self._tracker.end(state, End(Outcome.INVALID if lost else Outcome.NO_ROUTE, eligibility.why_no_route(request)))
        return Placement.GONE

    def _preempt(self, queue: RequestQueue, room_grew: bool) -> None:
        """Makes room for the request whose turn it is, one victim at a time, unless room soon comes free anyway."""
        patience = PATIENCE_SHARE * self._settings.first_token_target
        if queue.stalled_since is None or self._now - queue.stalled_since < patience:
            return
        freeing = queue.preempted_at is not None and self._now - queue.preempted_at < FREEING_SECONDS
        if (blocked := queue.blocked) is None or (freeing and not room_grew):
            return
        shortage = Shortage(blocked, self._eligibility.pools(blocked))
        if victim := shortage.first_to_go(queue.victims(shortage.holds_room)):
            self._tracker.preempt(victim)


def _placing_cost(work: Work) -> int:
    """The time to place and send the work, in that of one prompt token."""
    if not isinstance(work, TextWork):
        return REQUEST_COST + (len(work.image or b"") + len(work.checkpoint or b"")) // 100
    sampling = work.sampling
    listed = len(work.prompt) + 2 * len(sampling.logit_bias) + sum(map(len, sampling.bad_words))
    copied = len(sampling.grammar or "") + len(sampling.grammar_prefix) + len(sampling.allowed_tokens or b"")
    copied += sum(len(picture.file) for picture in work.pictures)
    return REQUEST_COST + listed + copied // 100
