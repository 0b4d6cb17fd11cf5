"""Who waits when other adapters hold all of the ranks' LoRA slots."""

from collections.abc import Container

from adapter.lora import Turn
from adapter.roles import ADAPTED_STAGES
from router.dispatch.request_state import RequestState
from router.ranks.pool import Pool
from router.request import Request


class LoraTurns:
    """A request that waits for a slot lets others pass.

    The first to run out of patience takes a `Turn`, and the ranks then free a slot for it. Only they can, since other
    routers' requests hold slots too.
    """

    def __init__(self, patience: float) -> None:
        self.epoch = 0.0  # the wall clock's time when the router's clock read 0
        self._patience = patience
        self._waiting: set[str] = set()  # the digests that have found no slot in this pass over a queue
        self._turns: dict[str, tuple[RequestState, Turn]] = {}  # by model

    def begin_pass(self) -> None:
        self._waiting.clear()

    def waits(self, state: RequestState, now: float) -> bool:
        """Whether its adapter has found no slot in this pass."""
        request = state.request
        if request.lora not in self._waiting:
            return False
        if now - state.queued > self._patience and request.model.base not in self._turns:
            self._turns[request.model.base] = state, Turn(self.epoch + now, request.lora)
        return True

    def lacks_slot(self, state: RequestState, pools: list[Pool], now: float) -> bool:
        """For a request that could not be placed."""
        digest, stages = state.request.lora, ADAPTED_STAGES.intersection(state.work.stages)
        for pool in pools:
            if all(any(rank.has_slot_for(digest) for rank in pool.by_stage[stage]) for stage in stages):
                return False
        self._waiting.add(digest)
        return self.waits(state, now)

    def current(self, open_requests: Container[Request]) -> dict[str, Turn]:
        """By model. A turn lasts until each rank on which its request needs a slot has been sent its task."""
        for model, (state, _) in list(self._turns.items()):
            slotted = (task for task in state.tasks if task.hop.reservation.lora)
            sent = state.tasks and all(task.rank.tasks.get(task.id) != 0 for task in slotted)
            if sent or state.no_route_since is not None or state.request not in open_requests:
                del self._turns[model]
        return {model: turn for model, (_, turn) in self._turns.items()}
