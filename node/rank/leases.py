"""The routers that a rank works for, and when each of them gets a report."""

from collections.abc import Callable, Iterator, Mapping, ValuesView

from msgspec import structs

from adapter.hashes import HintState
from adapter.messages import Peer, Reply
from adapter.payload import Payload
from node.rank.lora_catalog import LoraCatalog
from node.scheduling.lease import Lease


class Leases(Mapping[str, Lease]):
    """By their ids, oldest first."""

    def __init__(self, catalog: LoraCatalog) -> None:
        self._catalog = catalog
        self._leases: dict[str, Lease] = {}
        self._granted = 0
        self._replies: list[tuple[Peer, Reply]] = []

    def __getitem__(self, lease_id: str) -> Lease:
        return self._leases[lease_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._leases)

    def __len__(self) -> int:
        return len(self._leases)

    def values(self) -> ValuesView[Lease]:
        return self._leases.values()

    def grant(self, boot_id: str, peer: Peer, now: float) -> Lease:
        self._granted += 1
        lease = Lease(f"{boot_id}-{self._granted}", peer, now)
        self._leases[lease.id] = lease
        return lease

    def remove(self, lease: Lease) -> None:
        del self._leases[lease.id]

    # What the routers have still to hear.

    def push_payload(self) -> None:
        """Every router gets a payload with the next `flush`, and with it any new hints and catalog."""
        for lease in self._leases.values():
            lease.payload_due = True

    def add_hints(self, cache: dict[int, HintState], tiers: dict[str, dict[int, bool]]) -> None:
        for lease in self._leases.values():
            lease.hints |= cache
            for tier, there in tiers.items():
                lease.tier_hints.setdefault(tier, {}).update(there)

    # Reports.

    def push_interval(self, *, busy: bool) -> float | None:
        """The shortest that any router wants. An idle rank pushes only to those that last saw it busy."""
        intervals = (
            lease.push_interval
            for lease in self._leases.values()
            if busy or (lease.last_payload and lease.last_payload.busy)
        )
        return min(filter(None, intervals), default=None)

    def report(self, lease: Lease, payload: Payload | None, poll_id: str | None = None) -> None:
        """Queues all that is pending for a router, as the answer to its poll or unasked."""
        lead = lease.wants_lead and lease is next(other for other in self._leases.values() if other.wants_lead)
        report = lease.report(payload, lead, polled=poll_id is not None)
        if lease.catalog_version is not None and lease.catalog_version < self._catalog.version:
            report = structs.replace(report, catalog=self._catalog.message())
            lease.catalog_version = self._catalog.version
        self._replies.append((lease.peer, Reply(poll_id, report=report)))

    def flush(self, now: float, make_payload: Callable[[], Payload]) -> list[tuple[Peer, Reply]]:
        """The reports to send, in order. A payload takes time to make, so it makes at most one."""
        leases, payload = self._leases.values(), None
        if any(lease.payload_due for lease in leases):
            # Routers with a queue hear first, or the router whose request has ended would always fill its place.
            for lease in leases:
                if lease.wants_room and not lease.payload_due:
                    self.report(lease, payload := payload or make_payload())
        for lease in leases:
            if lease.push_interval and now >= lease.checked_at + lease.push_interval:
                lease.checked_at = now
                lease.payload_due |= lease.is_outdated(payload := payload or make_payload())
            if lease.payload_due:
                lease.checked_at = now
                self.report(lease, payload := payload or make_payload())
            elif lease.events:
                self.report(lease, None)
        replies, self._replies = self._replies, []
        return replies
