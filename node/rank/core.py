"""All of a rank's decisions: which routers it works for, what it runs next, and what it hands off."""

from typing import Any

from msgspec import structs

from adapter.messages import Cancel, Claim, Continue, Dispatch, Order, Peer, Reason, Reply, Returned, SetRole, Submit
from adapter.payload import Payload, State
from node.handoff.state import HandoffState
from node.logs import tasks
from node.scheduling.lease import Lease
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase, Task


class RankCore:
    """A state machine. Whoever drives it calls `flush` after each change, and carries out what has piled up."""

    def __init__(self, scheduler: Scheduler[Any, Any, Any]) -> None:
        self.scheduler = scheduler
        self.handoff = HandoffState(scheduler)
        self.leases: dict[str, Lease] = {}  # oldest first
        self.draining = False
        self.stuck = False
        self._granted = 0
        self._replies: list[tuple[Peer, Reply]] = []

    def payload(self) -> Payload:
        state = State.STUCK if self.stuck else State.DRAINING if self.draining else State.READY
        return structs.replace(self.scheduler.payload(), state=state, transports=dict(self.handoff.transports))

    def on_claim(self, peer: Peer, task_id: str, claim: Claim, now: float) -> None:
        self._share_hints()
        lease = self.leases.get(claim.lease)
        if lease and (claim.abandon or claim.sent > lease.received):
            self._revoke(lease)
            lease = None
        if lease is None:
            self._granted += 1
            lease = Lease(f"{self.scheduler.identity.boot_id}-{self._granted}", peer, now)
            lease.note_hints((hint, True) for hint in self.scheduler.hints())
            self.leases[lease.id] = lease
        lease.renew(peer, now)
        lease.wants_lead, lease.wants_room = claim.wants_lead, claim.wants_room
        lease.every, lease.looked = claim.every, now
        self._report(lease, task_id, self.payload())

    def on_dispatch(self, peer: Peer, dispatch: Dispatch, now: float) -> None:
        lease = self.leases.get(dispatch.lease)
        if lease is None or dispatch.number <= lease.received:
            return  # late, or repeated
        if dispatch.number > lease.received + 1:
            return self._revoke(lease)  # the router's next poll finds that out
        lease.received += 1
        lease.renew(peer, now)
        for order in dispatch.orders:
            self._obey(order, lease, now)

    def _obey(self, order: Order, lease: Lease, now: float) -> None:
        scheduler = self.scheduler
        match order:
            case Submit() if self.draining and order.source is None:  # an attempt under way may still pass through
                lease.events.append(Returned(order.task, Reason.DRAINING))
                lease.room_changed = True
            case Submit():
                _log_part(order, scheduler.identity)
                if (task := scheduler.submit(order, lease)) and order.source:
                    self.handoff.begin(task, order.source, now)
            case SetRole():
                scheduler.set_role(order.role)
                lease.room_changed = True
            case Continue() | Cancel() if (task := scheduler.live(order.task)) and task.lease is lease:
                if isinstance(order, Continue):
                    scheduler.resume(task, order)
                else:
                    scheduler.drop(task)

    def tick(self, now: float) -> None:
        for lease in [lease for lease in self.leases.values() if lease.expires < now]:
            self._revoke(lease)
        self.handoff.tick(now)

    def _revoke(self, lease: Lease) -> None:
        del self.leases[lease.id]
        for task in self._live_tasks():
            if task.lease is lease:
                self.scheduler.drop(task)

    def drain(self) -> None:
        """Stops admission. What has not begun goes back to its router at once."""
        self.draining = True
        for task in list(self.scheduler.queue.values()):
            if task.order.source is None:
                self.scheduler.give_back(task, Reason.DRAINING)
        for lease in self.leases.values():
            lease.room_changed = True

    def evict(self) -> None:
        """Ends a drain: what is still here goes back to its router."""
        for task in self._live_tasks():
            self.scheduler.give_back(task, Reason.DRAINING)

    def _live_tasks(self) -> list[Task]:
        return [task for task in self.scheduler.tasks.values() if task.phase is not Phase.ENDED]

    @property
    def push_interval(self) -> float | None:
        """How often `flush` is due even without a change, since one may have come too soon to be told."""
        busy = (lease for lease in self.leases.values() if self.scheduler.tasks or (lease.told and lease.told.busy))
        return min((lease.every for lease in busy if lease.every), default=None)

    def flush(self, now: float) -> list[tuple[Peer, Reply]]:
        """What to send on the control socket, in order. The handoff's share is left in `exchange.effects`."""
        self.handoff.announce()
        self._share_hints()
        payload = None
        if any(lease.room_changed for lease in self.leases.values()):
            # Or the router whose request has ended would always be the one to fill its place.
            for lease in self.leases.values():
                if lease.wants_room and not lease.room_changed:
                    self._report(lease, None, payload := payload or self.payload())
        for lease in self.leases.values():
            if lease.every and now >= lease.looked + lease.every:
                lease.looked = now
                lease.room_changed |= lease.is_news(payload := payload or self.payload())
            if lease.room_changed:
                lease.looked = now
                self._report(lease, None, payload := payload or self.payload())
            elif lease.events:
                self._report(lease, None, None)
        replies, self._replies = self._replies, []
        return replies

    def _share_hints(self) -> None:
        if changes := self.scheduler.hint_changes():
            for lease in self.leases.values():
                lease.note_hints(changes)

    def _report(self, lease: Lease, task_id: str | None, payload: Payload | None) -> None:
        lead = lease.wants_lead and lease is next(other for other in self.leases.values() if other.wants_lead)
        report = lease.report(payload, lead, polled=task_id is not None)
        self._replies.append((lease.peer, Reply(task_id, report=report)))


def _log_part(order: Submit, identity: Payload) -> None:
    source = order.source and order.source.rank_id
    fields = {"model": identity.model, "rank": identity.rank_id, "stages": order.stages, "source": source}
    what = "+".join(order.stages) or "a loan"
    tasks.info("took %s", what, extra={"request_id": order.request_id, "fields": fields})
