"""What the page polls: `GET /status`. Its shape is the page's own, and may change with it."""

import time
from typing import Any

from adapter.card import EncoderCard, TextCard, kind_of
from adapter.payload import describe_pulls
from metrics.buckets import SECONDS
from router.observe.history import SLOT_SECONDS, add_up, slot_at
from router.ranks.registry import RankRegistry
from router.ranks.state import RankState
from router.request import Model
from router.tenant import Tenant
from router.workers import Snapshot, in_flight_of

SETTLE_SECONDS = 0.5  # after a slot's end, every worker has recorded the slot within this time
TIER_FIELDS = ("name", "size", "capacity", "speed", "problem")


def status(
    registry: RankRegistry, snapshots: list[Snapshot], viewer: Tenant | None, *, draining: bool
) -> dict[str, Any]:
    """A tenant sees only its own requests and models. With no `viewer`, everything is shown."""
    now, in_flight, may_use = time.time(), in_flight_of(snapshots), (viewer or Tenant()).may_use
    records = (record for snapshot in snapshots for record in snapshot.records)
    history = add_up(snapshot.history for snapshot in snapshots)
    return {
        "now": now,
        "workers": len(snapshots),
        "draining": draining,
        "models": [
            _model(registry, model, snapshots) for name, model in sorted(registry.models.items()) if may_use(name)
        ],
        "ranks": [_rank(registry, rank, in_flight[rank.address]) for rank in visible_ranks(registry, viewer)],
        "requests": [record for record in records if viewer is None or record.tenant == viewer.name],
        "history": {slot: {name: counts[name] for name in filter(may_use, counts)} for slot, counts in history.items()},
        "last_slot": slot_at(now - SETTLE_SECONDS) - 1,
        "slot_seconds": SLOT_SECONDS,
        "buckets": SECONDS,
    }


def visible_ranks(registry: RankRegistry, viewer: Tenant | None) -> list[RankState]:
    ranks = registry.ranks.values()
    return [rank for rank in ranks if viewer is None or viewer.may_use(rank.payload.model if rank.known else "")]


def _model(registry: RankRegistry, model: Model, snapshots: list[Snapshot]) -> dict[str, Any]:
    card = model.card
    if not isinstance(card, TextCard):
        kind: str = kind_of(card)
    elif card.generates:
        kind = "chat" if card.chat_template else "completion"
    else:
        kind = "reranker" if isinstance(card.encoder, EncoderCard) and card.encoder.scores else "embedding"
    return {
        "name": model.name,
        "kind": kind,
        "takes_pictures": bool(model.processor) if isinstance(card, TextCard) else "image" in card.options,
        "ready": registry.routable(model.name),
        "waiting": sum(snapshot.waiting.get(model.name, 0) for snapshot in snapshots),
        "running": sum(snapshot.running.get(model.name, 0) for snapshot in snapshots),
    }


def _rank(registry: RankRegistry, rank: RankState, in_flight: int) -> dict[str, Any]:
    """A fifth of what /ranks says, since the page may poll a thousand ranks every second."""
    row: dict[str, Any] = {"address": rank.address, "state": rank.state}
    if note := rank.problem or registry.notes.get(rank):
        row["note"] = note
    if rank.known:
        payload = rank.payload
        row |= {
            "id": payload.rank_id,
            "model": payload.model,
            "role": payload.splitwise_role,
            "host": payload.host,
            "cache": round(1 - payload.available_resource, 3),
            "running": payload.running_request_num,
            "queued": payload.unhandled_request_num,
            "in_flight": in_flight,
            "transports": sorted(set(payload.transports.values())),
            "pulls": describe_pulls(payload.transports, payload.pull_speeds),
        }
        if payload.version:
            row["version"] = payload.version
        if payload.tiers:
            row["tiers"] = [{field: getattr(tier, field) for field in TIER_FIELDS} for tier in payload.tiers]
        if payload.speculation and payload.acceptance:
            figures = {"acceptance": round(payload.acceptance, 2), "speedup": round(payload.speedup, 2)}
            row["speculation"] = {"proposer": payload.speculation, **figures}
    return row
