"""Keeps a lease with every rank: polls it, checks what it sends for gaps, and notices when it is gone."""

import logging
from collections.abc import Callable
from operator import gt

from adapter.messages import Command, Event, GetCard, Reply, Report
from adapter.payload import PROTOCOL, Payload, State
from router.ranks.prefix_index import PrefixIndex
from router.ranks.registry import Fleet
from router.ranks.state import Link, Loss
from router.settings import DispatchSettings

log = logging.getLogger("baton.router")

POLLS_PER_SECOND = 1300  # for all ranks together
BURST = 16
REPOLL_SECONDS = 0.5  # after a poll that got no answer
KNOCK_SECONDS = 0.1  # the same, for a rank that is down
# A rank that volunteers its changes is polled only for the lease, and for a sign of life. A calm router reads its clock
# no more often, so this must stay below `LONGEST_TICK`.
HEARTBEAT_SECONDS = 0.75
CARD_SECONDS = 5.0  # before a card is asked for again


class Watch:
    """A state machine. Whoever drives it sends what is in `outbox`, and reconnects to what is in `redial`."""

    def __init__(
        self,
        settings: DispatchSettings,
        on_events: Callable[[Link, list[Event]], None],
        on_loss: Callable[[Link, Loss], None],
    ) -> None:
        self.fleet = Fleet(stand_in=settings.split == "auto")
        self.index = PrefixIndex()
        self.outbox: list[tuple[str, Command]] = []
        self.redial: list[str] = []
        self.room_grew = False
        self.wants_lead = self.wants_room = False
        self.calm = False  # nothing is due before the next heartbeat
        self.heartbeat = min(HEARTBEAT_SECONDS, settings.rank_timeout / 4)
        self._settings, self._on_events, self._on_loss = settings, on_events, on_loss
        self._by_rank: dict[str, Link] = {}
        self._ticked = 0.0
        self._cards_asked: dict[str, float] = {}

    def add(self, address: str, now: float) -> None:
        self.fleet.links.setdefault(address, Link(address, now))
        self.calm = False

    def remove(self, address: str) -> None:
        link = self.fleet.links.pop(address)
        self._lose(link, Loss.REMOVED)

    def rank(self, rank_id: str) -> Link | None:
        return self._by_rank.get(rank_id)

    def tick(self, now: float) -> None:
        interval = self._interval
        patience = self._settings.rank_timeout + interval
        # Ranks that joined together would otherwise be polled together, and hold up every stream while they answer.
        allowance = BURST + 2 * POLLS_PER_SECOND * (now - self._ticked)
        self._ticked = now
        self.calm = not self.wants_room and len(self.fleet.links) <= BURST
        for link in self.fleet.links.values():
            self.calm &= link.volunteers and now - link.heard < 2 * self.heartbeat
            if self.wants_room and not link.told_of_queue:
                link.next_poll = min(link.next_poll, link.polled + interval)
            if now - link.heard > patience:
                link.heard = now
                self._lose(link, Loss.SILENCE)
                self.redial.append(link.address)  # TCP may take minutes to notice that a partition has healed
            elif now >= link.next_poll and allowance > 0:
                allowance -= 1
                self.outbox.append((link.address, link.poll(now, self.wants_lead, self.wants_room, interval)))
                link.next_poll = now + max(interval, REPOLL_SECONDS if link.lease else KNOCK_SECONDS)

    @property
    def _interval(self) -> float:
        return max(self._settings.poll_interval, len(self.fleet.links) / POLLS_PER_SECOND)

    def on_hangup(self, address: str) -> None:
        self._lose(self.fleet.links[address], Loss.CRASH)

    def on_reply(self, address: str, reply: Reply, now: float) -> None:
        link = self.fleet.links[address]
        if reply.card and reply.task_id in self._cards_asked:
            self.fleet.cards.setdefault(reply.task_id, reply.card)
            self.fleet.changed()
        elif reply.report and self._under_lease(link, reply.task_id, reply.report):
            self._on_report(link, reply.report, now)
        elif reply.error:
            log.warning("%s did not understand this router: %r", address, reply.error[:200])

    def _under_lease(self, link: Link, task_id: object, report: Report) -> bool:
        poll = int(task_id) if isinstance(task_id, str) and task_id.isdecimal() else 0
        if poll == link.polls:
            # A little early, or the tick that is due would just miss it.
            link.next_poll = link.polled + 0.9 * max(self._interval, self.heartbeat * report.volunteers)
        if report.lease != link.lease:
            if poll < link.first_poll or report.payload is None:
                return False  # late
            restarted = link.known and report.payload.boot_id != link.payload.boot_id
            self._lose(link, Loss.CRASH if restarted else Loss.GAP)
            if report.payload.state is State.STUCK:
                link.update(report.payload, 0)
                return False
            self._join(link, report.lease, report.payload)
        expected = link.received + bool(report.events)
        if report.sent > expected:
            self._lose(link, Loss.GAP)
        return report.sent == expected and link.lease is not None

    def _on_report(self, link: Link, report: Report, now: float) -> None:
        link.heard, link.received, link.lead = now, report.sent, report.lead
        link.volunteers |= report.volunteers
        self._on_events(link, report.events)
        if (payload := report.payload) is None or report.received < link.acknowledged:
            return
        before, room = link.payload, link.room
        link.update(payload, report.received)
        link.updated = now
        self.room_grew |= any(map(gt, link.room, room))
        if payload.state is State.STUCK:
            self._lose(link, Loss.SILENCE)
        elif (payload.state, payload.splitwise_role) != (before.state, before.splitwise_role):
            self.fleet.changed()
        if link.problem and self._by_rank.setdefault(payload.rank_id, link) is link and payload.protocol == PROTOCOL:
            link.problem = None  # its other address has gone
            self.fleet.changed()
        if payload.card_id not in self.fleet.cards and now >= self._cards_asked.get(payload.card_id, now):
            self._cards_asked[payload.card_id] = now + CARD_SECONDS
            self.outbox.append((link.address, GetCard(payload.card_id)))

    def _join(self, link: Link, lease: str, payload: Payload) -> None:
        link.adopt(lease)
        link.update(payload, 0)
        first = self._by_rank.setdefault(payload.rank_id, link)
        link.problem = None
        if payload.protocol != PROTOCOL:
            link.problem = f"speaks protocol {payload.protocol}, and this router {PROTOCOL}"
            log.warning("rank %s %s", payload.rank_id, link.problem)
        elif first is not link:
            link.problem = f"is the same rank as {first.address}"
        else:
            log.info(
                "%s rank %s of %s is up at %s", payload.splitwise_role, payload.rank_id, payload.model, link.address
            )
        self.fleet.changed()

    def _lose(self, link: Link, loss: Loss) -> None:
        if link.lease is None:
            return
        if link.payload.state is State.DRAINING and not any(link.legs.values()):
            log.info("rank %s has left", link.payload.rank_id)
        else:
            log.warning("lost rank %s (%s), with %d requests on it", link.payload.rank_id, loss, len(link.legs))
        self._on_loss(link, loss)
        link.adopt(None)
        link.next_poll, self.calm = min(link.next_poll, link.polled + self._interval), False
        self.index.forget(link)
        if self._by_rank.get(link.payload.rank_id) is link:
            del self._by_rank[link.payload.rank_id]
        self.fleet.changed()
