"""A virtual rank under --pp."""

from functools import partial
from typing import Any

from adapter.card import Card
from baton.virtual.rank import Device, VirtualRank
from baton.virtual.world import World
from node.scheduling.scheduler import Scheduler


class PipelinedRank(VirtualRank):
    """A step spends an equal part of its time in each stage, and a stage runs one step at a time."""

    def __init__(
        self, world: World, scheduler: Scheduler[Any, Any, Any], card: Card, device: Device, stages: int
    ) -> None:
        super().__init__(world, scheduler, card, device, depth=stages)
        self._free_at = [0.0] * stages

    def _launch(self) -> None:
        share, at = self.device.seconds(self.scheduler.in_flight[-1]) / len(self._free_at), self.now
        since = max(self._free_at[-1], at)  # a rank times a step from the end of the one before
        for stage, free_at in enumerate(self._free_at):
            at = self._free_at[stage] = max(at, free_at) + share
        self.after(at - self.now, partial(self._complete_step, at - since))
