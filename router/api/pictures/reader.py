"""Checks a conversation's pictures, and learns from a rank which tokens each of them takes."""

import hashlib
from itertools import islice
from typing import TypeVar

from adapter import picture_files
from adapter.vision import Expansion, PictureFormat, Size
from router import limits
from router.api.client import Client
from router.api.pictures import urls
from router.api.thread_pools import BoundedPool
from router.errors import invalid
from router.gateway import Gateway
from router.generate.conversation import Message, PicturePart, pictures_of
from router.generate.picture_prompt import PicturePrompt, ReadPicture
from router.request import Model, Outcome, Refusal

REMEMBERED = 4096  # files, and sizes
LOW_DETAIL_SIDE = 512  # as OpenAI has it

K = TypeVar("K")
V = TypeVar("V")


class PictureReader:
    """A conversation sends its pictures again with every turn, so it remembers what it found."""

    def __init__(self, gateway: Gateway, pool: BoundedPool, hosts: tuple[str, ...]) -> None:
        self._gateway, self._pool, self._hosts = gateway, pool, hosts
        self._sizes: dict[tuple[str, bytes], Size] = {}  # of sound files, by tenant and hash
        self._expansions: dict[tuple[str, Size], Expansion] = {}  # by processor
        self._formats: dict[str, PictureFormat] = {}

    async def read(self, client: Client, model: Model, messages: list[Message]) -> PicturePrompt | None:
        """None if they have no picture."""
        if not (parts := list(islice(pictures_of(messages), limits.PICTURES + 1))):
            return None
        if not model.processor:
            problem = f"is a picture, and {model.name} takes only text. /v1/models shows which models take pictures."
            raise invalid(parts[0].path, problem, "unsupported_parameter")
        if len(parts) > limits.PICTURES:
            raise invalid(parts[limits.PICTURES].path, f"is one picture too many: the limit is {limits.PICTURES}.")
        files, total_bytes, total_pixels = [], 0, 0
        for part in parts:
            file, digest, (width, height) = await self._open(client, part)
            if max(width, height) > limits.PICTURE_RATIO * min(width, height):
                problem = (
                    f"has {width}x{height} pixels, and no side may be over {limits.PICTURE_RATIO} times the other."
                )
                raise invalid(part.path, f"{problem} Crop it.")
            total_bytes, total_pixels = total_bytes + len(file), total_pixels + width * height
            if total_bytes > limits.UPLOAD_BYTES or total_pixels > limits.PICTURE_PIXELS:
                most = f"{limits.UPLOAD_BYTES} bytes or {limits.PICTURE_PIXELS} pixels"
                raise invalid(part.path, f"takes the request's pictures past {most}. Scale them down.")
            scale = min(LOW_DETAIL_SIDE / max(width, height), 1) if part.detail == "low" else 1
            files.append((file, digest, (max(round(width * scale), 1), max(round(height * scale), 1))))
        pictures = []
        for part, (file, digest, size) in zip(parts, files, strict=True):
            digest = hashlib.sha256(digest + f"{size} {model.processor}".encode()).digest()
            pictures.append(ReadPicture(part.path, file, digest, size, await self._expand(model, size, part.path)))
        return PicturePrompt(self._formats[model.processor], pictures)

    async def _open(self, client: Client, part: PicturePart) -> tuple[bytes, bytes, Size]:
        def hashed(fetched: bytes | None) -> tuple[bytes, bytes]:
            file = urls.read_data(part) if fetched is None else fetched
            return file, hashlib.sha256(file).digest()

        fetched = None if urls.is_data(part) else await urls.fetch(part, self._hosts)
        file, digest = await self._pool.admit(client, hashed, fetched)
        if (size := self._sizes.get(key := (client.tenant.name, digest))) is None:
            try:
                size = await self._pool.run(client, lambda: picture_files.decode(file).size)
            except picture_files.BadPicture as why:
                raise invalid(part.path, str(why)) from None
        return file, digest, _remember(self._sizes, key, size)

    async def _expand(self, model: Model, size: Size, path: str) -> Expansion:
        if (expansion := self._expansions.get(key := (model.processor, size))) is None:
            try:
                self._formats[model.processor], expansion = await self._gateway.expand_picture(model, size)
            except Refusal as refusal:
                if refusal.outcome is not Outcome.INVALID:
                    raise
                raise invalid(path, f"has {size[0]}x{size[1]} pixels, which this model can't take: {refusal}") from None
        return _remember(self._expansions, key, expansion)


def _remember(table: dict[K, V], key: K, value: V) -> V:
    """Forgets the entry that was used least recently."""
    table.pop(key, None)
    table[key] = value
    if len(table) > REMEMBERED:
        del table[next(iter(table))]
    return value
