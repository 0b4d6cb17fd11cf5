"""All of a rank's decisions: which routers it works for, what it runs next, and what it hands off."""

import math
from typing import Any

from msgspec import structs

from adapter.lora import Lora
from adapter.messages import (
    Cancel,
    Claim,
    Continue,
    Dispatch,
    Order,
    Peer,
    Probe,
    Reason,
    Reply,
    ResetPrefixCache,
    Returned,
    SetRole,
    Source,
    Submit,
)
from adapter.payload import Payload, State
from node import logs
from node.handoff.state import HandoffState
from node.rank.leases import Leases
from node.rank.lora_catalog import LoraCatalog
from node.scheduling.lease import Lease
from node.scheduling.lora_slots import LoraSlot
from node.scheduling.scheduler import Scheduler
from node.tiers.state import Tiers

BLOCKED_SECONDS = 10.0  # then a rank that only a copy keeps from working says that it is stuck, and is restarted
LOAD_SECONDS = 1.0  # over which the payload's `prefill_load` is averaged


class RankCore:
    """A state machine with no I/O. Whoever drives it calls `flush` after each change, and sends what that returns."""

    def __init__(
        self, scheduler: Scheduler[Any, Any, Any], catalog: LoraCatalog | None = None, tiers: Tiers | None = None
    ) -> None:
        self.scheduler, self.tiers = scheduler, tiers
        self.catalog = catalog or LoraCatalog()
        self.handoff = HandoffState(scheduler)
        self.leases = Leases(self.catalog)
        self.draining = False
        self.step_is_hung = False  # the watchdog says so
        self.to_probe: list[Source] = []  # for whoever drives the core to measure, and pass to `probed`
        self._probing: set[str] = set()  # rank ids
        self._blocked_for = self._ticked_at = self._prefill_load = 0.0
        self._resets: list[tuple[Peer, str]] = []  # commands to answer, once the files are gone

    @property
    def stuck_because(self) -> str | None:
        if self.step_is_hung:
            return "its step no longer advanced"
        return "a copy that never ended held its blocks" if self._blocked_for > BLOCKED_SECONDS else None

    def payload(self) -> Payload:
        state = State.STUCK if self.stuck_because else State.DRAINING if self.draining else State.READY
        turns = filter(None, (lease.lora_turn for lease in self.leases.values()))
        turn = min((turn for turn in turns if turn.digest in self.catalog.digests), default=None)
        held, closing = self.scheduler.loras.outlook(turn.digest if turn else "")
        return structs.replace(
            self.scheduler.payload(),
            state=state,
            transports=self.handoff.pull_speeds.transports,
            pull_speeds=self.handoff.pull_speeds.speeds,
            pull_backlog=self.handoff.backlog,
            tiers=self.tiers.reports() if self.tiers else (),
            loaded_loras=self.scheduler.loras.loaded,
            held_loras=held,
            closing_lora=closing,
            prefill_load=round(min(self._prefill_load, 1.0), 2),
        )

    def check_invariants(self) -> None:
        """Raises AssertionError unless every slot, block, step and copy is accounted for. Tests call it constantly."""
        self.scheduler.check_invariants()
        self.handoff.check_invariants(self.tiers.loading if self.tiers else ())
        if self.tiers:
            self.tiers.check_invariants()
        for task in self.scheduler.live_tasks():
            assert self.leases.get(task.lease.id) is task.lease, f"task {task.id} has outlived its lease"

    # From routers.

    def on_claim(self, peer: Peer, task_id: str, claim: Claim, now: float) -> None:
        """Answers a router's poll, which renews its lease or gets it a new one."""
        self._share_hints()
        lease = self.leases.get(claim.lease)
        if lease and (claim.abandon or claim.sent > lease.received):
            self._revoke(lease)
            lease = None
        # A router that is too old to send adapters with image work gets no catalog. It would offer them as models, and
        # serve the base model's images under their names.
        version = None if self.catalog.of_pipeline and not claim.pipeline_loras else claim.catalog_version
        if lease is None:
            version = None if version is None else 0  # the router's catalog may be from an earlier boot
            lease = self.leases.grant(self.scheduler.identity.boot_id, peer, now)
            lease.hints, lease.tier_hints = self.scheduler.hints(), self.tiers.hints() if self.tiers else {}
        lease.renew(peer, now)
        lease.wants_lead, lease.wants_room = claim.wants_lead, claim.wants_room
        lease.push_interval, lease.checked_at, lease.catalog_version = claim.push_interval, now, version
        if lease.id == claim.lease and lease.lora_turn != claim.lora_turn:  # a new lease may never be taken up
            lease.lora_turn = claim.lora_turn
            self.leases.push_payload()
        self.leases.report(lease, self.payload(), task_id)

    def on_dispatch(self, peer: Peer, dispatch: Dispatch, now: float) -> None:
        lease = self.leases.get(dispatch.lease)
        if lease is None or dispatch.number <= lease.received:
            return  # late, or repeated
        if dispatch.number > lease.received + 1:
            return self._revoke(lease)  # a dispatch was lost; the router learns of this at its next poll
        lease.received += 1
        lease.renew(peer, now)
        if self.tiers:
            self.tiers.set_time(now)
        for order in dispatch.orders:
            self._on_order(order, lease, now)

    def _on_order(self, order: Order, lease: Lease, now: float) -> None:
        scheduler = self.scheduler
        match order:
            case Submit() if self.draining and order.source is None:  # a handoff under way may still come in
                lease.events.append(Returned(order.task, Reason.DRAINING))
                lease.payload_due = True
            case Submit(work=work) if work.lora and order.stages and work.lora not in self.catalog.digests:
                lease.events.append(Returned(order.task, Reason.REFUSED))
                lease.payload_due = True
            case Submit():
                _log_task(order, scheduler.identity)
                if (task := scheduler.submit(order, lease)) and order.source:
                    self.handoff.begin(task, order.source, now)
            case SetRole():
                scheduler.set_role(order.role)
                lease.payload_due = True
            case Probe(source) if source.rank_id not in self._probing:  # every router asks
                if not self.handoff.pull_speeds.is_fresh(source.rank_id, now):
                    self._probing.add(source.rank_id)
                    self.to_probe.append(source)
            case Continue() | Cancel() if (task := scheduler.live(order.task)) and task.lease is lease:
                if isinstance(order, Continue):
                    scheduler.add_first_token(task, order.token)
                else:
                    scheduler.abort(task)

    def probed(self, source: Source, measured: tuple[float, str] | None, now: float) -> None:
        """Takes a probe's bytes per second and its transport, or None if it failed."""
        self._probing.remove(source.rank_id)
        if measured:
            speed, transport = measured
            self.handoff.pull_speeds.probed(source.rank_id, transport, speed, now)
            self.leases.push_payload()

    def on_reset(self, peer: Peer, command: ResetPrefixCache) -> None:
        self.reset_prefix_cache(every_model=command.every_model)
        self._resets.append((peer, command.task_id))

    def reset_prefix_cache(self, *, every_model: bool = False) -> None:
        self.scheduler.reset_prefix_cache()
        if self.tiers:
            self.tiers.reset(every_model)
        self.leases.push_payload()

    def change_catalog(self, lora: Lora) -> bool:
        if changed := self.catalog.apply(lora):
            self.leases.push_payload()
        return changed

    def paged_in(self, slot: LoraSlot, problem: str | None) -> None:
        self.scheduler.loras.paged_in(slot, failed=bool(problem))
        self.scheduler.count(self.scheduler.metrics.lora_page_ins, int(not problem))
        for task in self.scheduler.live_tasks() if problem else ():
            if task.lora is slot:
                self.scheduler.give_back(task, Reason.ERROR, f"its adapter could not be paged in: {problem}")
        if not slot.holders:
            self.leases.push_payload()

    # From the clock and the engine.

    def tick(self, now: float) -> None:
        for lease in [lease for lease in self.leases.values() if lease.expires < now]:
            self._revoke(lease)
        self.handoff.tick(now)
        if self.tiers:
            self.tiers.tick(now)
        self._blocked_for = self._blocked_for + now - self._ticked_at if self._is_blocked() else 0.0
        self._average_load(now - self._ticked_at)
        self._ticked_at = now

    def _average_load(self, elapsed: float) -> None:
        if elapsed > 0:
            seconds, self.scheduler.prompt_seconds = self.scheduler.prompt_seconds, 0.0
            self._prefill_load += (1 - math.exp(-elapsed / LOAD_SECONDS)) * (seconds / elapsed - self._prefill_load)

    def _is_blocked(self) -> bool:
        """Whether requests wait while all that the rank holds belongs to ended tasks, whose copies haven't returned."""
        scheduler = self.scheduler
        wanted = bool(scheduler.waiting) or any(lease.wants_room for lease in self.leases.values())
        holders = scheduler.admitted.values()
        return wanted and bool(holders) and all(task.ended and task.copies_in_flight for task in holders)

    def _revoke(self, lease: Lease) -> None:
        self.leases.remove(lease)
        for task in self.scheduler.live_tasks():
            if task.lease is lease:
                self.scheduler.abort(task)

    def drain(self) -> None:
        """Stops admission. Tasks that have not begun go back to their routers at once."""
        self.draining = True
        if self.tiers:
            self.tiers.hurry()
        for task in list(self.scheduler.waiting.values()):
            if task.order.source is None:
                self.scheduler.give_back(task, Reason.DRAINING)
        self.leases.push_payload()

    @property
    def is_drained(self) -> bool:
        return self.draining and not self.scheduler.tasks and not (self.tiers and self.tiers.is_writing)

    def evict(self) -> None:
        """Ends a drain: every task that is left goes back to its router."""
        for task in self.scheduler.live_tasks():
            self.scheduler.give_back(task, Reason.DRAINING)

    # To routers.

    @property
    def push_interval(self) -> float | None:
        """How often to call `flush` even without a change, since the last change may have been too early to push."""
        return self.leases.push_interval(busy=bool(self.scheduler.tasks))

    def flush(self, now: float) -> list[tuple[Peer, Reply]]:
        """What to send on the control socket, in order. What the handoff needs done is left in `handoff.effects`."""
        if self.tiers:
            self.tiers.advance(now)
        self.handoff.answer_pulls()
        self._share_hints()
        replies = self.leases.flush(now, self.payload)
        if self._resets:
            replies += self._answer_resets()  # behind the reports that tell routers of it
        return replies

    def _answer_resets(self) -> list[tuple[Peer, Reply]]:
        folder = self.tiers and self.tiers.folder
        error = f"could not delete its files: {folder.clear_failure}" if folder and folder.clear_failure else None
        if not error and folder and folder.clearing:
            return []
        resets, self._resets = self._resets, []
        return [(peer, Reply(task_id, not error, error)) for peer, task_id in resets]

    def _share_hints(self) -> None:
        self.leases.add_hints(self.scheduler.take_hint_changes(), self.tiers.take_hint_changes() if self.tiers else {})


def _log_task(order: Submit, identity: Payload) -> None:
    source = order.source and order.source.rank_id
    fields = {"model": identity.model, "rank": identity.rank_id, "stages": order.stages, "source": source}
    what = "+".join(order.stages) or "a pull of its cached prefix"
    logs.tasks.info("took %s", what, extra={"request_id": order.request_id, "fields": fields})
