"""A model that is loaded and warm, with the scheduler that suits it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adapter.card import Card
from adapter.wire import encode
from node.handoff.pages import Pages
from node.hub import Runner
from node.scheduler import Scheduler


@dataclass
class Loaded:
    runner: Runner
    scheduler: Scheduler[Any, Any, Any]
    card: Card
    summary: str
    pages: Pages | None = None
    prepare: Callable[[str, Any], None] | None = None


def card_id(card: Card) -> str:
    return hashlib.sha256(encode(card)).hexdigest()[:16]
