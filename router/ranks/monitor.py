"""Keeps a lease with every rank: polls it, checks what it sends for gaps, and notices when it is gone."""

import logging
from collections.abc import Callable
from operator import gt

from adapter.lora import Catalog, Turn
from adapter.messages import Command, Event, GetCard, Reply, Report
from adapter.payload import PROTOCOL, PROTOCOLS, Payload, State
from router.ranks.prefix_index import PrefixIndex
from router.ranks.registry import RankRegistry
from router.ranks.state import Loss, RankState
from router.settings import DispatchSettings

log = logging.getLogger("baton.router")

POLLS_PER_SECOND = 1300  # for all ranks together
BURST = 16  # polls that one tick may always send
REPOLL_SECONDS = 0.5  # after a poll that got no answer
REPOLL_DOWN_SECONDS = 0.1  # the same, for a rank that is down
# A rank that pushes its payload is polled only to renew the lease, and for a sign of life. A router with no queue reads
# its `AwakeClock` no more often, so this must stay below that clock's `LONGEST_TICK`.
HEARTBEAT_SECONDS = 0.75
CARD_SECONDS = 5.0  # before a card is asked for again


class RankMonitor:
    """A state machine. Whoever drives it sends what is in `outbox`, and reconnects to what is in `redial`."""

    def __init__(
        self,
        settings: DispatchSettings,
        on_events: Callable[[RankState, list[Event]], None],
        on_loss: Callable[[RankState, Loss], None],
    ) -> None:
        self.registry = RankRegistry(stand_in=settings.split == "auto")
        self.index = PrefixIndex()
        self.outbox: list[tuple[str, Command]] = []
        self.redial: list[str] = []
        self.room_grew = False
        self.wants_room = False  # requests are waiting in this router's queue
        self.lora_turns: dict[str, Turn] = {}  # by model
        self.can_tick_slowly = False  # every rank is healthy and pushes its payload, so one tick a heartbeat will do
        self.heartbeat = min(HEARTBEAT_SECONDS, settings.rank_timeout / 4)
        self._settings, self._on_events, self._on_loss = settings, on_events, on_loss
        self._by_rank: dict[str, RankState] = {}
        self._ticked = 0.0
        self._cards_asked: dict[str, float] = {}  # when to ask for each again

    def add(self, address: str, now: float) -> None:
        self.registry.ranks.setdefault(address, RankState(address, now))
        self.can_tick_slowly = False

    def remove(self, address: str) -> None:
        rank = self.registry.ranks.pop(address)
        self._lose(rank, Loss.REMOVED)
        self.registry.changed()

    def rank(self, rank_id: str) -> RankState | None:
        return self._by_rank.get(rank_id)

    def tick(self, now: float) -> None:
        interval = self._interval
        timeout = self._settings.rank_timeout + interval
        # Ranks that joined together would otherwise be polled together, and hold up every stream while they answer.
        polls_left = BURST + 2 * POLLS_PER_SECOND * (now - self._ticked)
        self._ticked = now
        self.outbox += self.registry.loras.commands(now)
        self.can_tick_slowly = not (self.wants_room or self.lora_turns) and len(self.registry.ranks) <= BURST
        for rank in self.registry.ranks.values():
            self.can_tick_slowly &= rank.pushes and now - rank.heard < 2 * self.heartbeat
            turn = self.lora_turns.get(rank.payload.model) if rank.lease and rank.lora_digests else None
            self.can_tick_slowly &= turn == rank.told_of_turn
            if (self.wants_room and not rank.told_of_queue) or turn != rank.told_of_turn:
                rank.next_poll = min(rank.next_poll, rank.polled + interval)
            if now - rank.heard > timeout:
                rank.heard = now
                self._lose(rank, Loss.SILENCE)
                self.redial.append(rank.address)  # TCP may take minutes to notice that a partition has healed
            elif now >= rank.next_poll and polls_left > 0:
                polls_left -= 1
                poll = rank.poll(now, self._settings.rebalance, self.wants_room, interval, turn)
                self.outbox.append((rank.address, poll))
                rank.next_poll = now + max(interval, REPOLL_SECONDS if rank.lease else REPOLL_DOWN_SECONDS)

    @property
    def _interval(self) -> float:
        return max(self._settings.poll_interval, len(self.registry.ranks) / POLLS_PER_SECOND)

    def on_hangup(self, address: str) -> None:
        self._lose(self.registry.ranks[address], Loss.CRASH)

    def on_reply(self, address: str, reply: Reply, now: float) -> None:
        rank = self.registry.ranks[address]
        if reply.card and reply.task_id in self._cards_asked:
            del self._cards_asked[reply.task_id]
            self.registry.cards[reply.task_id] = reply.card
            self.registry.changed()
        elif reply.report and self._under_lease(rank, reply.task_id, reply.report):
            self._on_report(rank, reply.report, now)
        elif not self.registry.loras.take_answer(rank, reply, now) and reply.error:
            log.warning("%s did not understand this router: %r", address, reply.error[:200])

    def _under_lease(self, rank: RankState, task_id: object, report: Report) -> bool:
        """Whether the report is the next one under the rank's lease. It takes up a new lease, or ends a broken one."""
        poll = int(task_id) if isinstance(task_id, str) and task_id.isdecimal() else 0
        if poll == rank.polls:
            # A little early, or the tick that is due would just miss it.
            rank.next_poll = rank.polled + 0.9 * max(self._interval, self.heartbeat * report.pushes)
        if report.lease != rank.lease:
            if poll < rank.first_poll or report.payload is None:
                return False  # it belongs to an earlier lease
            restarted = rank.known and report.payload.boot_id != rank.payload.boot_id
            self._lose(rank, Loss.CRASH if restarted else Loss.GAP)
            if report.payload.state is State.STUCK:
                rank.update(report.payload, 0)
                return False
            self._join(rank, report.lease, report.payload)
        expected = rank.received + bool(report.events)
        if report.sent > expected:
            self._lose(rank, Loss.GAP)
        return report.sent == expected and rank.lease is not None

    def _on_report(self, rank: RankState, report: Report, now: float) -> None:
        rank.heard, rank.received, rank.lead = now, report.sent, report.lead
        rank.pushes |= report.pushes
        if report.catalog and report.catalog.version > rank.catalog_version:
            self.registry.loras.report(rank, report.catalog)
            self.registry.changed()
            self.outbox += self.registry.loras.commands(now)
        self._on_events(rank, report.events)
        if (payload := report.payload) is None or report.received < rank.acknowledged:
            return
        before, room = rank.payload, rank.room
        rank.update(payload, report.received)
        rank.updated = now
        self.room_grew |= any(map(gt, rank.room, room))
        self.room_grew |= (payload.held_loras, payload.closing_lora) != (before.held_loras, before.closing_lora)
        if payload.state is State.STUCK:
            self._lose(rank, Loss.SILENCE)
        elif (payload.state, payload.splitwise_role) != (before.state, before.splitwise_role):
            self.registry.changed()
        if rank.problem and self._by_rank.setdefault(payload.rank_id, rank) is rank and payload.protocol in PROTOCOLS:
            rank.problem = None  # it was known under two addresses, and the other has gone
            self.registry.changed()
        if payload.card_id not in self.registry.cards and now >= self._cards_asked.get(payload.card_id, now):
            self._ask_for_card(rank, now)

    def _ask_for_card(self, rank: RankState, now: float) -> None:
        in_use = self.registry.card_ids()
        self._cards_asked = {card_id: again_at for card_id, again_at in self._cards_asked.items() if card_id in in_use}
        self._cards_asked[rank.payload.card_id] = now + CARD_SECONDS
        self.outbox.append((rank.address, GetCard(rank.payload.card_id)))

    def _join(self, rank: RankState, lease: str, payload: Payload) -> None:
        rank.adopt(lease)
        rank.set_catalog(Catalog(0, []))
        rank.update(payload, 0)
        first = self._by_rank.setdefault(payload.rank_id, rank)
        rank.problem = None
        if payload.protocol not in PROTOCOLS:
            rank.problem = f"speaks protocol {payload.protocol}, and this router {PROTOCOL}"
            log.warning("rank %s %s", payload.rank_id, rank.problem)
        elif first is not rank:
            rank.problem = f"is the same rank as {first.address}"
        else:
            log.info(
                "%s rank %s of %s is up at %s", payload.splitwise_role, payload.rank_id, payload.model, rank.address
            )
        self.registry.changed()

    def _lose(self, rank: RankState, loss: Loss) -> None:
        if rank.lease is None:
            return
        if rank.payload.state is State.DRAINING and not any(rank.tasks.values()):
            log.info("rank %s has left", rank.payload.rank_id)
        else:
            log.warning("lost rank %s (%s), with %d requests on it", rank.payload.rank_id, loss, len(rank.tasks))
        self._on_loss(rank, loss)
        rank.adopt(None)
        rank.next_poll, self.can_tick_slowly = min(rank.next_poll, rank.polled + self._interval), False
        self.index.forget(rank)
        self.registry.loras.forget(rank)
        if self._by_rank.get(rank.payload.rank_id) is rank:
            del self._by_rank[rank.payload.rank_id]
        self.registry.changed()
