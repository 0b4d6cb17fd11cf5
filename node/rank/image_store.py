"""Finished images that any router can fetch, which is what makes an image's URL work on every replica."""

import secrets

MAX_BYTES = 256 * 2**20
EXPIRY_SECONDS = 3600.0


class ImageStore:
    def __init__(self) -> None:
        self._images: dict[str, tuple[float, bytes]] = {}  # oldest first
        self._size = 0

    def put(self, image: bytes, now: float) -> str:
        key = secrets.token_hex(16)
        self._images[key] = now, image
        self._size += len(image) + 256  # with its entry's own weight
        self.expire(now)
        return key

    def get(self, key: str) -> bytes | None:
        return self._images[key][1] if key in self._images else None

    def expire(self, now: float) -> None:
        while self._images:
            key, (since, image) = next(iter(self._images.items()))
            if self._size <= MAX_BYTES and now - since < EXPIRY_SECONDS:
                break
            del self._images[key]
            self._size -= len(image) + 256
