"""Which pools may serve a request, and what its client is told when none may."""

import math

from adapter.card import ImageCard, TextCard
from adapter.work import ImageWork, TextWork
from router.dispatch.request_state import RequestState
from router.dispatch.traffic import Traffic
from router.ranks.pool import Pool
from router.ranks.registry import RankRegistry
from router.request import Outcome, Refusal, Request


class Eligibility:
    """It goes by the ranks' roles, abilities, adapters and weights. Whether they have room is for placement to say."""

    def __init__(self, registry: RankRegistry, traffic: Traffic, recovery_timeout: float) -> None:
        self._registry, self._traffic, self._recovery_timeout = registry, traffic, recovery_timeout

    # For a request that has been admitted.

    def pools(self, state: RequestState) -> list[Pool]:
        """Once a request has results, it keeps to the weights that gave them.

        Until then it keeps to those that were drawn for it, and draws again if they can't serve it.
        """
        pools, preference = self.pools_of_any_weights(state), state.preference
        if not state.request.fingerprint and all(pool.fingerprint != preference.fingerprint for pool in pools):
            preference.fingerprint = self._traffic.draw(pools)
        fingerprint = state.request.fingerprint or preference.fingerprint
        return [pool for pool in pools if fingerprint in (None, pool.fingerprint)]

    def pools_of_any_weights(self, state: RequestState) -> list[Pool]:
        pools = self._registry.pools_with(state.request.model.base, state.work.needs, state.request.lora)
        return [pool for pool in pools if _could_serve(pool, state)]

    def weights_with_traffic(self, state: RequestState) -> set[str]:
        """The fingerprints among which --traffic divides such requests."""
        return set(self._traffic.shares(self.pools_of_any_weights(state)))

    # For one that has no route.

    def refusal(self, request: Request, now: float) -> Refusal | None:
        """For a new request. None if it has a route, or one may come soon."""
        if self._has_route(request, request.lora):
            return None
        if self._ranks_are_too_old(request) or self.adapter_is_lost(request):
            return Refusal(Outcome.INVALID, self.why_no_route(request))
        if request.lora and self._registry.loras.is_loading(request.model.name):
            return None
        restarting = now - self._registry.route_lost_at.get(request.model.base, -math.inf) < self._recovery_timeout
        return None if restarting else Refusal(Outcome.NO_ROUTE, self.why_no_route(request))

    def adapter_is_lost(self, request: Request) -> bool:
        return bool(request.lora) and request.lora not in self._registry.lora_digests

    def why_no_route(self, request: Request) -> str:
        name, work = request.model.base, request.work
        if self.adapter_is_lost(request):
            return f"The adapter {request.model.name} has been replaced or unloaded since this request began."
        if request.lora and self._has_route(request, lora=""):
            return f"Too few ready ranks of {name} have the adapter {request.model.name}. /ranks shows which do."
        pools = self._registry.pools_with(name, work.needs)
        missing = {stage.role for stage in work.stages if not any(pool.by_stage[stage] for pool in pools)}
        roles, fields = " or ".join(sorted(missing)), " and ".join(f"`{ability}`" for ability in work.needs)
        if missing and fields:
            return f"No ready {roles} rank of {name} supports {fields}. Upgrade its nodes, or leave that out."
        cause = f"no {roles} rank is ready" if missing else "no ready ranks fit together"
        return f"There is no route for {name}: {cause}. /ranks shows each rank's state."

    def _has_route(self, request: Request, lora: str) -> bool:
        pools = self._registry.pools_with(request.model.base, request.work.needs, lora)
        return any(pool.serves(request.work.stages) for pool in pools)

    def _ranks_are_too_old(self, request: Request) -> bool:
        """Whether the ready ranks lack only an ability, and no rank that has it may be about to come back."""
        name, work = request.model.base, request.work
        has_stages = any(pool.serves(work.stages) for pool in self._registry.pools.get(name, ()))
        if not has_stages or self._has_route(request, lora=""):
            return False
        return not any(payload.model == name and payload.can(work.needs) for payload in self._registry.away)


def _could_serve(pool: Pool, state: RequestState) -> bool:
    work, card = state.work, state.request.model.card
    if not pool.serves(work.stages) or (state.has_left_weights and pool.card_id != state.request.model.card_id):
        return False
    if isinstance(work, TextWork) and isinstance(card, TextCard) and isinstance(pool.card, TextCard):
        if work.pictures and pool.processor != state.request.model.processor:
            return False
        output = 0 if work.embed else work.max_tokens
        return len(work.prompt) + output <= pool.max_tokens and card.tokenizer == pool.card.tokenizer
    if isinstance(work, ImageWork) and work.image and isinstance(card, ImageCard) and "image" in card.options:
        # A rank that runs its pipeline whole takes no picture, though others of the model may.
        return isinstance(pool.card, ImageCard) and "image" in pool.card.options
    return type(card) is type(pool.card)
