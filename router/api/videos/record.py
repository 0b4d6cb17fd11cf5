"""A video as it is stored. A poll or a seek reads only the chunks that it needs.

Those of `Place` come first. After them lie the pieces of the checkpoint and of the file, where the state says.

Stored videos must open in every later release, so a field may be added only with a default. Any other change needs a
new version and a migration.
"""

import math
import re
import secrets
import time
from enum import IntEnum
from typing import Any, Literal

from msgspec import Raw, Struct

from adapter.abilities import Ability
from adapter.work import ImageWork
from router.api.stored_json import decode, decode_versioned
from router.errors import ApiError
from router.store.entries import Key
from router.store.store import Store

VERSION = 1
ID_PREFIX = "video_"
ID = re.compile(ID_PREFIX + "[0-9a-f]{48}")
PIECE_BYTES = 2**20  # a store answers nobody else while it writes one


class Place(IntEnum):
    OPENING = 0
    STATE = 1  # empty until the client is sure to get the id
    IMAGE = 2  # the work's; it is emptied when the job ends
    THUMBNAIL = 3
    SPRITESHEET = 4


FIRST_PIECE = len(Place)


class Plan(Struct):
    """What another router needs to carry on."""

    work: ImageWork  # with its seed, and without its image
    priority: int
    needs: list[Ability]  # so that a router that lacks a newer one refuses the job, and doesn't drop a field of it


class Opening(Struct, kw_only=True):
    version: int = VERSION
    id: str
    created_at: int
    expires_at: int
    model: str
    prompt: str
    size: str
    frames: int
    fps: float
    seed: int
    plan: Raw  # only a router that takes over decodes it


class State(Struct, omit_defaults=True):
    status: Literal["queued", "in_progress", "completed", "failed"]
    progressed_at: float
    progress: int = 0  # in percent
    checkpoint: tuple[int, int] = (FIRST_PIECE, FIRST_PIECE)  # the place of its first piece, and that after its last
    places: int = FIRST_PIECE  # how many have ever been written
    fingerprint: str | None = None  # of the weights that gave the checkpoint
    error: dict[str, str] | None = None
    frames: int = 0  # of the file; a pipeline may round the count that it was asked for
    file_bytes: int = 0
    file_place: int = FIRST_PIECE  # of its first piece


class StoredVideo(Struct):
    opening: Opening
    state: State

    @property
    def plan(self) -> Plan:
        return decode(self.opening.plan, Plan)

    def describe(self) -> dict[str, Any]:
        """OpenAI's object, and the settings that would make the same video again."""
        opening, state = self.opening, self.state
        frames = state.frames or opening.frames
        return {
            "id": opening.id,
            "object": "video",
            "model": opening.model,
            "status": state.status,
            "progress": state.progress,
            "created_at": opening.created_at,
            "completed_at": int(state.progressed_at) if state.status == "completed" else None,
            "expires_at": opening.expires_at,
            "prompt": opening.prompt,
            "size": opening.size,
            "seconds": f"{round((frames - 1) / opening.fps, 3):g}",  # from the first frame to the last
            "remixed_from_video_id": None,
            "error": state.error,
            "num_frames": frames,
            "fps": opening.fps,
            "seed": opening.seed,
        }


def new_video_id() -> str:
    """It begins with the time, so that the order of ids is that of their videos' age."""
    return f"{ID_PREFIX}{time.time_ns():016x}{secrets.token_hex(16)}"


def places_for(size: int, start: int) -> range:
    return range(start, start + math.ceil(size / PIECE_BYTES))


async def read_video(store: Store, key: Key) -> StoredVideo | None:
    chunks = await store.read(key, Place.OPENING, Place.STATE + 1) if ID.fullmatch(key.id) else None
    if not chunks or not chunks[Place.STATE]:
        return None
    return StoredVideo(decode_versioned(chunks[Place.OPENING], Opening, VERSION), decode(chunks[Place.STATE], State))


async def read_chunk(store: Store, key: Key, place: int) -> bytes:
    if not (chunks := await store.read(key, place, place + 1)):
        raise not_found(key.id)
    return chunks[0]


def not_found(id: str) -> ApiError:
    message = (
        f"There is no video {id[:80]!r}. It may have expired, or made room for newer ones. "
        "Routers see each other's videos only if they share a --store."
    )
    return ApiError(404, message, code="video_not_found")
