"""What a placement gives, and what the text and image placements share."""

import random
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from adapter.roles import Stage
from router.ranks.state import Booking, Link
from router.settings import DispatchSettings

# Up to FEW ranks are all compared. Of more, the best of a small random sample is nearly as good as the best of all.
FEW, SAMPLE = 16, 4
SHUN_SECONDS = (2.0, 60.0)  # after a pair's first failed handoff, and at most
SHUNNED = 1e6  # seconds added to the cost of such a pair, so that it is used only if there is no other
HANDOFF_SPEED = 5e9  # bytes per second, until a loan shows better; hopeful, so that one is tried
SPEED_SECONDS = 300.0  # for which a measured speed is believed


class Stop(Struct):
    """One rank of a route."""

    link: Link
    stages: tuple[Stage, ...]
    booking: Booking
    cached: int = 0
    patience: int | None = None
    gap: float | None = None
    hints: list[int] = []  # that the leg will leave in the cache


class Route(Struct):
    cost: float  # in predicted seconds
    stops: list[Stop]


class Chooser:
    def __init__(self, settings: DispatchSettings, rng: random.Random) -> None:
        self.settings = settings
        self.now = 0.0
        self._rng = random.Random(rng.random())  # `rng` may be the system's, which is slow
        self._speed, self._speed_until = HANDOFF_SPEED, 0.0
        self._turns: dict[tuple[str, Stage], int] = {}
        self._shunned: dict[tuple[Link, Link], tuple[float, float]] = {}  # until when, and for how long

    def candidates(self, links: Sequence[Link], fits: Callable[[Link], bool], first: Iterable[Link] = ()) -> list[Link]:
        if len(links) > FEW and self.settings.policy == "predicted":
            some = dict.fromkeys((*first, *self._rng.choices(links, k=SAMPLE)))
            if found := list(filter(fits, some)):
                return found
        found = list(filter(fits, links))
        return found[:FEW] if self.settings.policy == "predicted" else found

    def baseline(self, links: Sequence[Link], stage: Stage) -> Link:
        """The pick of a policy that predicts nothing."""
        if self.settings.policy == "least-loaded":
            return min(links, key=lambda link: link.decoding if stage is Stage.DECODE else link.backlog(stage))
        key = links[0].payload.model, stage
        self._turns[key] = self._turns.get(key, -1) + 1
        return links[self._turns[key] % len(links)]

    @property
    def handoff_speed(self) -> float:
        return self._speed if self.now < self._speed_until else HANDOFF_SPEED

    def time_loan(self, size: int, seconds: float) -> None:
        """Only a loan shows the links' speed, since other handoffs mostly overlap with computing."""
        if size:
            self._speed = 2 / (1 / self.handoff_speed + seconds / size)
            self._speed_until = self.now + SPEED_SECONDS

    def shun(self, sender: Link, receiver: Link) -> None:
        until, seconds = self._shunned.get((sender, receiver), (0.0, 0.0))
        if until <= self.now:  # one fault fails every handoff that was under way
            seconds = min(max(2 * seconds, SHUN_SECONDS[0]), SHUN_SECONDS[1])
            self._shunned[sender, receiver] = self.now + seconds, seconds

    def trust(self, sender: Link, receiver: Link) -> None:
        self._shunned.pop((sender, receiver), None)

    def forget(self, link: Link) -> None:
        self._shunned = {pair: shun for pair, shun in self._shunned.items() if link not in pair}

    def penalty(self, sender: Link, receiver: Link) -> float:
        shun = self._shunned.get((sender, receiver))
        return SHUNNED if shun and shun[0] > self.now else 0.0
