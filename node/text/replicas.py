"""A rank's replicas under --dp-attention: which of them takes a task, and how they look to a router as one cache.

Any other rank has one replica.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping

from adapter.cache_groups import FULL_ONLY, blocks_within
from adapter.hashes import HintState
from adapter.payload import Payload
from node.cache.block import Block
from node.cache.block_pool import BlockPool
from node.cache.holders import Holders
from node.text.step import Row
from node.text.task import RESERVE_TOKENS, TextTask


class Replicas:
    def __init__(self, identity: Payload, admitted: Mapping[str, TextTask]) -> None:
        """`admitted` is the scheduler's own table."""
        self._identity, self._admitted, self._holders = identity, admitted, Holders(identity.replicas, identity.stripes)
        pages = identity.stripe_pages or identity.max_page_num or identity.max_block_num
        self.pools = [BlockPool(pages, self._holders, replica) for replica in range(identity.replicas)]
        self._hints: dict[int, dict[BlockPool, HintState]] = {}  # of the replicas that have each prefix

    def place(self, task: TextTask, *, pulls: bool = False) -> None:
        """Moves a task that holds nothing to a replica with room, if any has: the one with the least work to do.

        That work includes the part of the task's prompt that the replica lacks. So a prefix stays where it is, until
        its replica is so much busier than another that computing it there too is worth it.
        """
        if len(self.pools) == 1:
            return
        work = Counter[BlockPool]()
        for other in self._admitted.values() if task.order.stages else ():
            work[other.cache.pool] += _work_left(other)

        def cost(pool: BlockPool) -> tuple[bool, int, int]:
            task.cache.move_to(pool)
            hit = task.cache.shared_prefix(task.max_cached_tokens) if pulls else task.cache_hit()
            fits = task.cache.fits(hit, task.admission_tokens if task.order.stages else 0, pulls=pulls)
            return not fits, work[pool] - hit, -pool.num_free

        task.cache.move_to(min(self.pools, key=cost))

    def busiest(self, rows: Iterable[Row]) -> int:
        """The most tokens that any replica has in these rows, apart from proposals. They set the time of a step."""
        if len(self.pools) == 1:
            return sum(row.count - row.proposed for row in rows)
        tokens = Counter[BlockPool]()
        for row in rows:
            if task := self._admitted.get(row.task):
                tokens[task.cache.pool] += row.count - row.proposed
        return max(tokens.values(), default=0)

    # A router sees the replica with the most room, since a request can't be spread over several.

    def _room(self, pool: BlockPool) -> int:
        return self._holders.room(min(pool.free_by_stripe), self._identity.cache_groups or FULL_ONLY)

    @property
    def free_pages(self) -> int:
        return max(map(self._room, self.pools))

    @property
    def free_blocks(self) -> int:
        """The free pages as blocks of tokens, which is how pollers count."""
        identity, pages = self._identity, self.free_pages
        context = identity.blocks_for(identity.max_input_token_num)
        return blocks_within(identity.cache_groups, pages, context) if identity.cache_groups else pages

    def queued_pages(self, waiting: Iterable[TextTask]) -> int:
        """How far `free_pages` falls if each of these tasks in turn goes to the replica with the most room."""
        taken = sorted(-self._room(pool) for pool in self.pools)
        before = taken[0]
        for task in waiting:
            heapq.heapreplace(taken, taken[0] + self._identity.pages_for(task.admission_tokens))
        return taken[0] - before

    @property
    def requests(self) -> tuple[int, ...]:
        if len(self.pools) == 1:
            return ()
        counts = Counter(task.cache.pool for task in self._admitted.values())
        return tuple(counts[pool] for pool in self.pools)

    def hints(self) -> dict[int, HintState]:
        """As of the last `take_hint_changes`, or later."""
        if len(self.pools) == 1:
            return self._as_routers_see(self.pools[0].prefix_cache.hints())
        return self._as_routers_see({name: self._merged(name) for name in self._hints})

    def take_hint_changes(self) -> dict[int, HintState]:
        if len(self.pools) == 1:
            return self._as_routers_see(self.pools[0].prefix_cache.take_hint_changes())
        changed = set[int]()
        for pool in self.pools:
            for name, state in pool.prefix_cache.take_hint_changes().items():
                changed.add(name)
                self._hints.setdefault(name, {})[pool] = state
                if state is HintState.EVICTED:
                    del self._hints[name][pool]
                    if not self._hints[name]:
                        del self._hints[name]
        return self._as_routers_see({name: self._merged(name) for name in changed})

    def _merged(self, name: int) -> HintState:
        """Routers count a held prefix as free room, which it surely is only if every replica holds it."""
        if not (states := list(self._hints.get(name, {}).values())):
            return HintState.EVICTED
        return HintState.HELD if states.count(HintState.HELD) == len(self.pools) else HintState.EVICTABLE

    def _as_routers_see(self, hints: dict[int, HintState]) -> dict[int, HintState]:
        """With windows or states, a held prefix is never reported as such: a task may not be able to resume from it."""
        if self._identity.cache_groups:
            return {name: HintState.EVICTABLE if state is HintState.HELD else state for name, state in hints.items()}
        return hints

    def check_invariants(self, references: Counter[Block]) -> None:
        """Takes how often each block appears in the tasks' tables."""
        if len(self.pools) == 1:
            return self.pools[0].check_invariants(references)
        for pool in self.pools:
            tasks = (task for task in self._admitted.values() if task.cache.pool is pool)
            pool.check_invariants(Counter(block for task in tasks for block in task.cache.held()))


def _work_left(task: TextTask) -> int:
    """In tokens. Nobody knows how long an output will be, so each counts as much."""
    if task.ended:
        return 0
    return max(task.prefill_length - task.num_scheduled, 0) * task.prefills + RESERVE_TOKENS * task.decodes
