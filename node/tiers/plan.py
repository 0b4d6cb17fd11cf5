"""Chooses how much of a task's prefix to restore, and from which tiers, by their speeds and that of prefill."""

from typing import NamedTuple

from node.text.task import TextTask
from node.tiers.folder import FolderTier
from node.tiers.host import HostTier
from node.tiers.tier import Name, Tier


class Plan(NamedTuple):
    hit: int  # the tokens that the cache has now
    target: int  # those that it has afterwards, if all goes well
    sources: dict[Name, Tier | None]  # where each block that the cache lacks is; None for one that takes no pages

    @property
    def gain(self) -> int:
        return self.target - self.hit

    def blocks_in(self, tier: Tier | None) -> list[Name]:
        return [name for name, source in self.sources.items() if source is tier]


def plan_restore(task: TextTask, host: HostTier, folder: FolderTier | None, prefill_speed: float) -> Plan | None:
    """The plan that saves the most time: from host memory alone, or from files too. None if computing is quickest."""
    hit, cache = task.cache_hit(), task.cache.pool.prefix_cache
    best, most_saved = Plan(hit, hit, {}), 0.0
    choices: list[list[Tier]] = [[host], [host, folder]] if folder else [[host]]
    for tiers in choices:
        target = task.cache.longest_hit(task.max_cached_tokens, _Anywhere(task, tiers))
        if target <= best.target:
            continue
        names = (Name(*key, end) for key, end in task.cache.needed(target).items() if key not in cache)
        plan = Plan(hit, target, {name: next((tier for tier in tiers if name.key in tier), None) for name in names})
        sizes = {tier: host.geometry.size(plan.blocks_in(tier)) for tier in tiers}
        seconds = sum(tier.report().seconds(size) for tier, size in sizes.items() if size)
        if (saved := plan.gain / prefill_speed - seconds) > most_saved:
            best, most_saved = plan, saved
    return best if best.sources else None


class _Anywhere:
    """The keys of the blocks that a task could get."""

    def __init__(self, task: TextTask, tiers: list[Tier]) -> None:
        self._cache, self._tiers = task.cache.pool.prefix_cache, tiers
        self._block_pages = tiers[0].geometry.block_pages

    def __contains__(self, key: object) -> bool:
        assert isinstance(key, tuple)
        return key in self._cache or not self._block_pages[key[0]] or any(key in tier for tier in self._tiers)
