"""Where a request that no rank has room for lacks it, and whose preemption would free enough."""

from collections.abc import Iterable

from adapter.roles import Stage
from adapter.work import TextWork
from router.dispatch.request_state import RequestState
from router.ranks.pool import Pool
from router.ranks.state import RankState


class Shortage:
    def __init__(self, state: RequestState, pools: list[Pool]) -> None:
        self._lacking: dict[RankState, tuple[int, int]] = {}  # slots and pages, on the ranks of a stage that is full
        for pool in pools:
            # The last stage comes first, as it keeps a request longest. But a vae rank queues what it is handed.
            for stage in (stage for stage in reversed(state.work.stages) if stage is not Stage.VAE):
                lacking = {rank: _lack(rank, state, stage) for rank in pool.by_stage[stage]}
                if all(max(lack) > 0 for lack in lacking.values()):
                    self._lacking |= lacking
                    break

    def holds_room(self, other: RequestState) -> bool:
        return any(task.rank in self._lacking and task.id in task.rank.tasks for task in other.tasks)

    def first_to_go(self, victims: Iterable[RequestState]) -> RequestState | None:
        """The first of them on a rank where they free enough between them. None if there is no such rank."""
        lacking, firsts = dict(self._lacking), dict[RankState, RequestState]()
        for victim in victims:
            for task in victim.tasks:
                if (rank := task.rank) in lacking and task.id in rank.tasks:
                    firsts.setdefault(rank, victim)
                    slots, pages = lacking[rank]
                    lacking[rank] = slots - 1, pages - _pages(rank, victim, task.stages[-1] if task.stages else None)
                    if max(lacking[rank]) <= 0:
                        return firsts[rank]
        return None


def _lack(rank: RankState, state: RequestState, stage: Stage) -> tuple[int, int]:
    slots, pages = rank.room
    return 1 - slots, _pages(rank, state, stage) - pages


def _pages(rank: RankState, state: RequestState, stage: Stage | None) -> int:
    """An estimate, which takes no prefix to be shared."""
    work, payload = state.work, rank.payload
    if not isinstance(work, TextWork):
        return min(payload.blocks_for(state.request.tokens), payload.max_block_num)
    output = len(work.output) + payload.dec_token_num if stage is Stage.DECODE else 0
    return payload.pages_for(len(work.prompt) + min(max(output, len(state.output)), work.max_tokens))
