"""A cluster to simulate."""

from dataclasses import dataclass
from typing import NamedTuple

from adapter.roles import Role
from baton.simulate.costs import Costs
from node.settings import Sharding


class Ranks(NamedTuple):
    """A layout's ranks of one role."""

    number: int
    costs: Costs

    @property
    def sharding(self) -> Sharding:
        return self.costs.sharding

    @property
    def gpus(self) -> int:
        return self.number * self.sharding.workers

    def __str__(self) -> str:
        return f"{self.number} x {self.sharding}" if self.sharding.workers > 1 else str(self.number)


@dataclass(frozen=True, eq=False)
class Layout:
    ranks: dict[Role, Ranks]
    limit: float | None = None  # an estimate of the most requests that it can serve in a second

    @property
    def gpus(self) -> int:
        return sum(each.gpus for each in self.ranks.values())

    @property
    def roles(self) -> list[Role]:
        return [role for role, each in self.ranks.items() for _ in range(each.number)]

    def __str__(self) -> str:
        if all(each.sharding.workers == 1 for each in self.ranks.values()):
            return ",".join(f"{role}={each.number}" for role, each in self.ranks.items())
        return " and ".join(f"{role}={each.number} {each.sharding}".strip() for role, each in self.ranks.items())
