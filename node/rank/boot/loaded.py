"""A model that is loaded and warm, with the scheduler that suits it."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from adapter.card import Card
from adapter.vision import Expansion, PictureFormat, Size
from adapter.wire import encode
from node.handoff.store import Store
from node.scheduling.runner import Runner
from node.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from node.linear.lora.library import LoraLibrary
    from node.parallel.calls import Joined

Expand = Callable[[Size], Future[tuple[PictureFormat, Expansion]]]


@dataclass
class Loaded:
    runner: Runner
    scheduler: Scheduler[Any, Any, Any]
    card: Card
    summary: str
    store: Store | None = None
    prepare: Callable[[str, Any], Future[Any]] | None = None
    followers: Sequence["Joined"] = ()
    loras: "LoraLibrary | None" = None
    expand: Expand | None = None  # if it takes pictures


def card_id(card: Card) -> str:
    return hashlib.sha256(encode(card)).hexdigest()[:16]
