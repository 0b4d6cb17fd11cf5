"""A router's view of one rank: its lease, its latest payload, and the work reserved since."""

from collections import Counter
from enum import StrEnum

from msgspec import Struct

from adapter.addresses import address_of, split_address
from adapter.lora import Catalog, Lora, Turn
from adapter.messages import Claim, Dispatch, GetPayload, Order, Source, Submit
from adapter.payload import Payload, State
from adapter.roles import Stage


class Loss(StrEnum):
    """Why a lease ended."""

    CRASH = "crash"
    SILENCE = "silence"  # frozen, stuck or cut off
    GAP = "gap"  # a message was lost, or this router was away for too long
    REMOVED = "removed"


class Reservation(Struct):
    """What a task will take from its rank."""

    slots: int = 0
    pages: int = 0
    decoding: int = 0
    work: dict[Stage, int] = {}
    pulled: int = 0  # bytes
    lora: str = ""  # the adapter whose slot it holds

    def add(self, other: "Reservation", sign: int) -> None:
        self.slots += sign * other.slots
        self.pages += sign * other.pages
        self.decoding += sign * other.decoding
        self.pulled += sign * other.pulled
        for stage, units in other.work.items():
            self.work[stage] = self.work.get(stage, 0) + sign * units


class RankState:
    payload: Payload  # only once `known`

    def __init__(self, address: str, now: float) -> None:
        self.address = address
        self.known = False  # it has sent a payload
        self.problem: str | None = None  # why it is not used although it answers
        self.heard = now  # when its last message came
        self.updated = now  # when its last payload came

        # The lease.
        self.lease: str | None = None
        self.lead = False  # this router is the one that may change the rank's role
        self.pushes = False  # the rank sends its payload whenever that changes
        self.orders: list[list[Order]] = []  # the dispatches still to go out
        self.sent = 0  # dispatches
        self.received = 0  # reports with events
        self.acknowledged = 0  # dispatches that the payload includes
        self._abandoned = ""  # the previous lease, which the rank is told to drop

        # Polling.
        self.polls = 0
        self.first_poll = 1  # answers to earlier polls belong to an earlier lease
        self.next_poll = self.polled = now
        self.told_of_queue = False  # the latest poll said that requests are waiting for room
        self.told_of_turn: Turn | None = None

        # This router's tasks. Each id maps to the number of the dispatch that submitted it, or 0 until then.
        self.tasks: dict[str, int] = {}
        self.reserved = Reservation()  # for the tasks that the payload doesn't include yet
        self._reservations: dict[str, Reservation] = {}

        # The rank's prefix cache, which `PrefixIndex` keeps up to date.
        self.hints: set[int] = set()
        self.held_hints: set[int] = set()  # those whose blocks running tasks hold
        self.expected: Counter[int] = Counter()  # those that this router's tasks are about to cache

        # The rank's LoRA catalog, which `LoraDirectory` keeps up to date.
        self.catalog_version = 0  # under this lease
        self.loras: dict[str, Lora] = {}  # by name
        self.lora_digests: set[str] = set()  # all that it can serve
        self.takes_lora_loads = False

    @property
    def state(self) -> str:
        if self.lease is None:
            return "stuck" if self.known and self.payload.state is State.STUCK else "down"
        return "unusable" if self.problem else self.payload.state.value

    @property
    def live(self) -> bool:
        """It answers and this router can use it, though it may be draining."""
        return self.lease is not None and not self.problem

    @property
    def ready(self) -> bool:
        return self.lease is not None and not self.problem and self.payload.state is State.READY

    # The lease.

    def poll(
        self, now: float, wants_lead: bool, wants_room: bool, push_interval: float, turn: Turn | None
    ) -> GetPayload:
        self.polls += 1
        self.polled, self.told_of_queue, self.told_of_turn = now, wants_room, turn
        lease, version = self.lease or self._abandoned, self.catalog_version
        claim = Claim(
            lease,
            self.sent,
            self.lease is None,
            wants_lead,
            wants_room,
            push_interval,
            version,
            turn,
            pipeline_loras=True,
        )
        return GetPayload(str(self.polls), claim)

    def adopt(self, lease: str | None) -> None:
        self._abandoned = self.lease or self._abandoned
        self.lease, self.lead, self.pushes = lease, False, False
        self.sent = self.received = self.acknowledged = self.catalog_version = 0
        self.first_poll = self.polls + 1
        self.orders = []

    def order(self, order: Order) -> int:
        """Gives the number of the dispatch that will carry it."""
        if not self.orders or isinstance(order, Submit):  # several pictures or grammars could outgrow a frame
            self.orders.append([])
        self.orders[-1].append(order)
        return self.sent + len(self.orders)

    def dispatches(self) -> list[Dispatch]:
        made = [
            Dispatch("", self.lease or "", number, orders) for number, orders in enumerate(self.orders, self.sent + 1)
        ]
        self.sent, self.orders = self.sent + len(made), []
        return made

    def source(self, task: str) -> Source:
        payload = self.payload
        address = address_of(payload.handoff_host or split_address(self.address)[0], payload.handoff_port)
        return Source(task, payload.rank_id, payload.boot_id, address, payload.handoff_encrypted, payload.segment)

    # LoRA adapters.

    def set_catalog(self, catalog: Catalog) -> None:
        self.catalog_version, self.takes_lora_loads = catalog.version, catalog.takes_loads
        self.loras = {lora.name: lora for lora in catalog.loras}
        self.lora_digests = catalog.digests

    def lacks(self, change: Lora) -> bool:
        """Whether it could take this load or unload, and has not yet."""
        own = self.loras.get(change.name)
        return change.supersedes(own) and (self.takes_lora_loads if change.digest else bool(own and own.digest))

    @property
    def held_loras(self) -> set[str]:
        return {*self.payload.held_loras, *(each.lora for each in self._reservations.values())} - {""}

    def has_slot_for(self, digest: str) -> bool:
        is_open = digest in self.lora_digests and digest != self.payload.closing_lora
        return is_open and len(self.held_loras | {digest}) <= self.payload.max_loras

    def has_loaded(self, digest: str) -> bool:
        return digest in self.payload.loaded_loras or digest in self.held_loras

    # Room.

    def reserve(self, task: str, reservation: Reservation) -> None:
        self._reservations[task] = reservation
        self.reserved.add(reservation, 1)

    def release(self, task: str) -> None:
        if reservation := self._reservations.pop(task, None):
            self.reserved.add(reservation, -1)

    def update(self, payload: Payload, received: int) -> None:
        self.payload, self.known, self.acknowledged = payload, True, received
        for task in [task for task in self._reservations if 0 < self.tasks[task] <= received]:
            self.release(task)

    @property
    def room(self) -> tuple[int, int]:
        """The slots and pages that are neither in use nor promised to a task."""
        payload = self.payload
        return (
            payload.available_batch - payload.unhandled_request_num - self.reserved.slots,
            payload.free_pages - payload.queued_block_num - self.reserved.pages,
        )

    def fits(self, pages: int) -> bool:
        slots, free = self.room
        return slots > 0 and pages <= free

    def backlog(self, stage: Stage) -> int:
        return self.payload.backlog.get(stage, 0) + self.reserved.work.get(stage, 0)

    @property
    def pull_backlog(self) -> int:
        return self.payload.pull_backlog + self.reserved.pulled

    @property
    def decoding(self) -> int:
        return self.payload.decoding_request_num + self.reserved.decoding
