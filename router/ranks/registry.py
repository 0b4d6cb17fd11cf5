"""The ranks that a router knows, sorted into models and into pools whose members can pair."""

import logging
from functools import partial

from msgspec import structs

from adapter.abilities import Ability
from adapter.card import Card
from adapter.payload import Payload
from adapter.roles import Role
from router.ranks.loras import LoraDirectory
from router.ranks.pool import Pool, PoolKey, pool_key
from router.ranks.state import RankState
from router.request import Model

log = logging.getLogger("baton.router")


class RankRegistry:
    def __init__(self, stand_in: bool) -> None:
        self.ranks: dict[str, RankState] = {}  # by address
        self.cards: dict[str, Card] = {}
        self.models: dict[str, Model] = {}  # those that ranks name
        self.served: dict[str, Model] = {}  # those and their adapters
        self._hidden: set[tuple[str, str]] = set()  # adapters whose names are taken, each with its base
        self.loras = LoraDirectory(self.ranks)
        self.lora_digests: set[str] = set()  # of the adapters that have a name, or that some rank has kept
        self.away: list[Payload] = []  # the last of each rank that is not ready
        self.pools: dict[str, list[Pool]] = {}  # by model
        self._able_pools: dict[tuple[str, tuple[Ability, ...], str], list[Pool]] = {}
        self.route_lost_at: dict[str, float] = {}  # for a model with no whole route, when it last had one
        self.notes: dict[RankState, str] = {}  # why a rank pairs with none of another pool
        self._stand_in = stand_in  # a text rank may take the stage of a role that has no rank left
        # Requests normally wait only for a role that this router has seen. Under an orchestrator they wait for any,
        # since a router may start while a role's only node is being replaced.
        self.orchestrated = False
        self._roles_seen: dict[str, set[Role]] = {}
        self.stale = False

    def changed(self) -> None:
        self.stale = True

    def refresh(self, now: float) -> bool:
        """Sorts the ranks again, if one has come, gone or changed. Says whether it did."""
        if not self.stale:
            return False
        self.stale, self._able_pools = False, {}
        self.route_lost_at |= {name: now for name in self.models if self.routable(name)}
        self.away = [rank.payload for rank in self.ranks.values() if rank.known and not rank.ready]
        self.pools = self._sort_into_pools(now)
        encoders = [rank for rank in self.ranks.values() if rank.ready and rank.payload.only_encodes]
        for name, of_model in self.pools.items():
            for pool in of_model:
                self._assign_stages(pool)
                pool.assign_pictures(encoders)
            if of_model:
                self._describe(name, max(of_model, key=lambda pool: (pool.whole, len(pool))))
        self._list_served()
        self._explain()
        self.cards = {card_id: self.cards[card_id] for card_id in self.card_ids() & self.cards.keys()}
        return True

    def _sort_into_pools(self, now: float) -> dict[str, list[Pool]]:
        pools: dict[str, dict[PoolKey, Pool]] = {name: {} for name in self.models}
        for rank in self.ranks.values():
            if rank.ready and not rank.payload.only_encodes and (card := self.cards.get(rank.payload.card_id)):
                payload, key = rank.payload, pool_key(rank.payload)
                by_key = pools.setdefault(payload.model, {})
                pool = by_key[key] = by_key.get(key) or Pool(payload.model, key, card)
                pool.add(rank)
                if self.orchestrated and payload.model not in self._roles_seen:
                    self._roles_seen[payload.model], self.route_lost_at[payload.model] = set(Role), now
                self._roles_seen.setdefault(payload.model, set()).add(payload.splitwise_role)
        return {name: list(by_key.values()) for name, by_key in pools.items()}

    def _assign_stages(self, pool: Pool) -> None:
        pool.assign_stages(self._roles_seen[pool.model] if self._stand_in else set())

    def _describe(self, name: str, pool: Pool) -> None:
        # While a rank is away, the limit stays as it was: its requests wait, and are not refused as too long.
        known = self.models.get(name)
        if known and not pool.whole:
            return
        away = [payload for payload in self.away if pool_key(payload) == pool.key]
        kept = known.max_tokens if known and away else 0
        processors = [each.processor for each in (pool, *self.pools[name])] + [each.processor for each in away]
        processor = next(filter(None, processors), "")
        self.models[name] = Model(name, pool.card, pool.card_id, max(pool.max_tokens, kept), processor=processor)

    def _list_served(self) -> None:
        served, hidden = dict(self.models), set[tuple[str, str]]()
        for base, model in sorted(self.models.items()):  # so that all routers settle a clash of names alike
            for name, digest in self._adapters_of(base).items():
                if name in served:
                    hidden.add((name, base))
                else:
                    served[name] = structs.replace(model, name=name, lora=digest, parent=base)
        for name, base in hidden - self._hidden:
            log.warning("the adapter %s of %s is not served, since another model has that name", name, base)
        self.served, self._hidden = served, hidden
        kept = (rank.lora_digests for rank in self.ranks.values())
        self.lora_digests = {model.lora for model in served.values() if model.lora}.union(*kept)

    def _adapters_of(self, base: str) -> dict[str, str]:
        """The digest for each name."""
        has_route = partial(self.routable, base)
        before = {name: model.lora for name, model in self.served.items() if model.parent == base}
        # While a base has no route, its ranks may be gone, and its adapters stay listed.
        digests = ({} if has_route("") else before) | self.loras.served(base, has_route)
        for name, old in before.items():
            # A name keeps its weights until those that replace them have a whole route.
            if (new := digests.get(name)) and new != old and not has_route(new) and has_route(old):
                digests[name] = old
        return {name: digest for name, digest in digests.items() if digest}

    def _explain(self) -> None:
        notes = {}
        for rank in (rank for rank in self.ranks.values() if rank.ready and rank.payload.processor):
            pools, own = self.pools.get(rank.payload.model, []), self.pool_of(rank)
            used = own.processor == rank.payload.processor if own else any(rank in pool.encoders for pool in pools)
            if pools and not used:
                notes[rank] = "sent no pictures, since its weights or its processor's settings differ from the others'"
        for pools in self.pools.values():
            for pool in pools if len(pools) > 1 else ():
                other = next(other for other in pools if other is not pool)
                peer, reasons = other.ranks[0].payload.rank_id, pool.differences(other)
                for rank in pool.ranks:
                    notes[rank] = f"never paired with {peer}, from which it differs in {reasons}"
                    if rank not in self.notes:
                        log.warning("rank %s is %s", rank.payload.rank_id, notes[rank])
        self.notes = notes

    def prune(self, since: float) -> list[str]:
        """Forgets and returns each model that has had no route since then, and whose ranks have all been removed."""
        gone = []
        for name, pools in list(self.pools.items()):
            if pools or self.route_lost_at.get(name, since) > since:
                continue
            if not any(rank.known and rank.payload.model == name for rank in self.ranks.values()):
                del self.pools[name], self.models[name], self._roles_seen[name]
                self.route_lost_at.pop(name, None)
                gone.append(name)
        if gone:
            self._list_served()
        return gone

    def card_ids(self) -> set[str]:
        """The cards that ranks have named, including ranks that are down."""
        return {rank.payload.card_id for rank in self.ranks.values() if rank.known}

    def pools_with(self, model: str, abilities: tuple[Ability, ...], lora: str = "") -> list[Pool]:
        """The model's pools, as they would be without the ranks that lack one of these abilities, or this adapter."""
        pools = self.pools.get(model, [])
        if not (abilities or lora) or not pools:
            return pools
        if (model, abilities, lora) not in self._able_pools:
            found = self._able_pools[model, abilities, lora] = []
            for pool in pools:
                if able := pool.narrowed(abilities, lora):
                    self._assign_stages(able)
                    found.append(able)
        return self._able_pools[model, abilities, lora]

    def pool_of(self, rank: RankState) -> Pool | None:
        pools = self.pools.get(rank.payload.model, ()) if rank.ready else ()
        return next((pool for pool in pools if pool.key == pool_key(rank.payload)), None)

    def routable(self, model: str, lora: str = "") -> bool:
        return any(pool.whole for pool in self.pools_with(model, (), lora))
