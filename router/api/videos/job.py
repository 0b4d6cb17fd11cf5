"""The job of a video: it runs the request, and keeps its progress, its last checkpoint and its files in the store."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Raw, structs

from adapter.results import Progress, Result, Video
from adapter.roles import Stage
from adapter.work import ImageWork
from router.api.access import Access
from router.api.backend import Backend
from router.api.client import Client
from router.api.jobs import Job, Jobs
from router.api.stored_json import encode
from router.api.submission import new_request, submitted
from router.api.videos import record
from router.api.videos.record import FIRST_PIECE, PIECE_BYTES, Opening, Place, Plan, State, StoredVideo
from router.errors import ApiError, failure
from router.request import End, Model, Request
from router.store.entries import Key, Lease
from router.store.store import StoreDown

log = logging.getLogger("baton.router")

STORING_SHARE = 0.05  # of the time, at most, goes to storing a video's checkpoints
# Of a tenant's room in the store, for each router. More would push out its finished videos and responses, and once
# checkpoints filled the room, it could store nothing new.
CHECKPOINT_ROOM_SHARE = 0.25
_PERCENTS = {Stage.DENOISE: (0, 90), Stage.VAE: (90, 99)}  # at a stage's start and end


class VideoJob(Job[State]):
    id_prefix = record.ID_PREFIX

    def __init__(self, backend: Backend, key: Key, holder: str | None = None) -> None:
        super().__init__(backend, key, holder)
        self._state = self._written = State("queued", time.time())
        self._last_checkpoint: bytes | None = None  # that was stored, or had no room
        self._checkpoint_bytes = 0  # in the store
        self._next_checkpoint_at = 0.0

    @staticmethod
    def lease_names(base: str) -> list[str]:
        return [f"{base} as video"]  # a router from before videos doesn't look for this name

    async def start(self, jobs: Jobs, client: Client, model: Model, work: ImageWork, priority: int) -> StoredVideo:
        request, now = self._request(client, model, work, priority), time.time()
        assert work.clip and isinstance(request.work, ImageWork)
        client.quota.check(request.tokens, time.monotonic())
        opening = Opening(
            id=self.key.id,
            created_at=int(now),
            expires_at=int(now + self._backend.settings.store.seconds),
            model=model.name,
            prompt=work.prompt,
            size=f"{work.width}x{work.height}",
            frames=work.clip.frames,
            fps=work.clip.fps,
            seed=work.seed,
            plan=Raw(encode(Plan(structs.replace(request.work, image=None), priority, sorted(request.work.needs)))),
        )
        chunks = [b""] * FIRST_PIECE
        chunks[Place.OPENING], chunks[Place.IMAGE] = encode(opening), work.image or b""
        await self._store.create(self.key, chunks, Lease(self.holder, *self.lease_names(model.base)))
        # A write that has timed out may still land. This first state shows that the client got no error for it.
        await self._put({Place.STATE: encode(self._state)})
        jobs.spawn(self, self.begin(client, self._make(client, request)))
        return StoredVideo(opening, self._state)

    def _request(self, client: Client, model: Model, work: ImageWork, priority: int) -> Request:
        return new_request(client, self.key.id, model, work, lambda result: None, priority)

    async def _resume(self, access: Access) -> State:
        if (stored := await record.read_video(self._store, self.key)) is None:
            await self._abandon()
        self._state = self._written = stored.state
        self._progressed_at, plan = stored.state.progressed_at, stored.plan
        with self._admitted(access, 0) as client:
            model = self._backend.find(client, stored.opening.model, "video", weights=stored.state.fingerprint)
            self._backend.check_room(client, model, plan.priority)  # before the large chunks are read in vain
            image = await self._read([Place.IMAGE])
            checkpoint = await self._read(range(*stored.state.checkpoint))
            work = structs.replace(plan.work, image=image, checkpoint=checkpoint)
            # The name of an adapter may stand for other weights by now.
            request = self._request(client, structs.replace(model, lora=work.lora), work, plan.priority)
            request.fingerprint = stored.state.fingerprint
            log.info("Taking over a video at %d%%", stored.state.progress, extra={"request_id": client.origin.id})
            self._count_checkpoint(len(checkpoint or b""))
            return await self._make(client, request)

    async def _make(self, client: Client, request: Request) -> State:
        results = asyncio.Queue[Result | End]()
        request.deliver = results.put_nowait
        try:
            with submitted(client, self._backend.gateway, [request]):
                while isinstance(result := await results.get(), Progress):
                    self._note(result)
                    await self._store_checkpoint(request)
        finally:
            self._count_checkpoint(0)
        if isinstance(result, End):
            raise failure(result.outcome, result.message)
        assert isinstance(result, Video)
        await self._put({Place.THUMBNAIL: result.thumbnail, Place.SPRITESHEET: result.spritesheet})
        place = (await self._put_pieces(result.file)).start
        return State("completed", time.time(), 100, frames=result.frames, file_bytes=len(result.file), file_place=place)

    def _note(self, progress: Progress) -> None:
        """The percentage never falls, though a recovery repeats some steps."""
        start, end = _PERCENTS.get(progress.stage, (0, 0))
        percent = int(start + progress.share * (end - start))
        if percent > self._state.progress or self._state.status == "queued":
            self._progressed_at = now = time.time()
            self._state = structs.replace(self._state, status="in_progress", progress=percent, progressed_at=now)

    async def _store_checkpoint(self, request: Request) -> None:
        checkpoint, began = request.checkpoint, time.monotonic()
        if checkpoint is None or checkpoint is self._last_checkpoint or began < self._next_checkpoint_at:
            return
        others = self._backend.checkpoint_bytes[self.key.tenant] - self._checkpoint_bytes
        if others + len(checkpoint) > CHECKPOINT_ROOM_SHARE * self._backend.settings.store.tenant_bytes:
            self._last_checkpoint = checkpoint
            message = "A video's checkpoint of %d bytes has no room in the store. Raise --store-mib."
            log.warning(message, len(checkpoint), extra={"request_id": request.log_id})
            return
        self._count_checkpoint(len(checkpoint))
        fingerprint = request.fingerprint
        with suppress(StoreDown):  # a store too slow for a checkpoint may still take the video
            places = await self._put_pieces(checkpoint)
            self._state = structs.replace(self._state, checkpoint=(places.start, places.stop), fingerprint=fingerprint)
            await self._put({Place.STATE: encode(self._state)})
            self._last_checkpoint = checkpoint
            await self._empty_pieces(but=places)
        self._next_checkpoint_at = began + (time.monotonic() - began) / STORING_SHARE

    def _count_checkpoint(self, size: int) -> None:
        self._backend.checkpoint_bytes[self.key.tenant] += size - self._checkpoint_bytes
        self._checkpoint_bytes = size

    async def _read(self, places: Iterable[int]) -> bytes | None:
        return b"".join([await record.read_chunk(self._store, self.key, place) for place in places]) or None

    async def _put_pieces(self, data: bytes) -> range:
        """Puts them before or after the stored checkpoint, which stays whole in case this router dies meanwhile."""
        start, stop = self._state.checkpoint
        places = record.places_for(len(data), FIRST_PIECE)
        if places.stop > start:
            places = record.places_for(len(data), stop)
        for offset, place in zip(range(0, len(data), PIECE_BYTES), places, strict=True):
            state = structs.replace(self._state, places=max(self._state.places, place + 1))
            await self._put({Place.STATE: encode(state), place: data[offset : offset + PIECE_BYTES]})
            self._state = state
        return places

    async def _empty_pieces(self, but: range) -> None:
        for place in range(FIRST_PIECE, self._state.places):
            if place not in but:
                await self._put({place: b""})

    async def _put(self, chunks: dict[int, bytes]) -> bool:
        return await self._store.write(self.key, self.holder, chunks)

    @property
    def _has_news(self) -> bool:
        return self._state is not self._written

    async def _write_news(self) -> bool:
        news: dict[int, bytes] = {Place.STATE: encode(self._state)} if self._has_news else {}
        self._written = self._state
        return await self._put(news)

    def _failure(self, error: ApiError) -> State:
        code = {400: "invalid_request", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        return State("failed", time.time(), self._state.progress, error={"code": code, "message": error.text})

    async def _finish(self, ending: State) -> None:
        await self._empty_pieces(but=record.places_for(ending.file_bytes, ending.file_place))
        chunks: dict[int, bytes] = {Place.STATE: encode(ending), Place.IMAGE: b""}
        await self._store.write(self.key, self.holder, chunks, None)
