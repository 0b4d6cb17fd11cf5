"""Divides a model's requests among the sets of weights that serve it under one name."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import structs

from adapter.card import kind_of
from router.ranks.pool import Pool
from router.request import Model


class Traffic:
    def __init__(self, percents: Mapping[str, float], rng: random.Random) -> None:
        """`percents` are by the names that nodes give with --model-version."""
        self._percents, self._rng = percents, rng

    def shares(self, pools: Iterable[Pool]) -> dict[str, float]:
        """By fingerprint. Empty if none of these pools' versions has a percentage, so that placement is free to choose.

        The versions without one have what is left. Weights that have a percentage in common divide it by their ranks.
        """
        named: dict[str | None, Counter[str]] = {}  # ranks, by version and then by fingerprint
        for pool in pools if self._percents else ():
            version = min(pool.versions & self._percents.keys(), default=None)
            named.setdefault(version, Counter())[pool.fingerprint] += len(pool)
        if not any(named):
            return {}
        percents = {version: self._percents[version] for version in named if version}
        rest, shares = max(100 - sum(percents.values()), 0), dict[str, float]()
        for version, ranks in named.items():
            percent = percents[version] if version else rest
            for fingerprint, count in ranks.items():
                shares[fingerprint] = shares.get(fingerprint, 0) + percent * count / ranks.total()
        return {fingerprint: share for fingerprint, share in shares.items() if share}

    def draw(self, pools: Iterable[Pool], affinity: str | None = None) -> str | None:
        """A fingerprint. An `affinity` seeds the draw, so all routers give it the same one with no table."""
        if not (shares := self.shares(pools)):
            return None
        rng, fingerprints = random.Random(affinity) if affinity else self._rng, sorted(shares)
        return rng.choices(fingerprints, [shares[each] for each in fingerprints])[0]

    def version_of(self, model: Model, pools: list[Pool], affinity: str | None) -> Model:
        """The model as one request sees it. A version is drawn this early since it may have its own tokenizer.

        A model that already has a fingerprint keeps it, if those weights have a route.
        """
        pools = [pool for pool in pools if pool.whole and kind_of(pool.card) == kind_of(model.card)]
        is_kept = any(pool.fingerprint == model.fingerprint for pool in pools)
        if (fingerprint := model.fingerprint if is_kept else self.draw(pools, affinity)) is None:
            return model
        pool = max((pool for pool in pools if pool.fingerprint == fingerprint), key=len)
        if pool.card_id != model.card_id:
            model = structs.replace(model, card=pool.card, card_id=pool.card_id, max_tokens=pool.max_tokens)
        return structs.replace(model, fingerprint=fingerprint, processor=pool.processor)
