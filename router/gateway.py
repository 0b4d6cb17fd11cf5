"""All that the HTTP API needs from the ranks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from adapter.vision import Expansion, PictureFormat, Size
from router.request import Model, Outcome, Request
from router.tenant import Tenant


class Gateway(Protocol):
    def models(self) -> Mapping[str, Model]:
        """The models that ranks have described, by name. One stays listed while its ranks restart."""

    def version_of(self, model: Model, affinity: str | None) -> Model:
        """The model as one request sees it, if several sets of weights have shares of its traffic.

        Requests with the same `affinity` get the same version, from any router.
        """

    def card_ids(self) -> Collection[str]:
        """Of every version of every model."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Admits all the requests of one HTTP request, or raises `Refusal` and admits none."""

    def check_room(self, model: str, tenant: Tenant, priority: int) -> None:
        """Raises `Refusal` if such a request would be refused now, so that it is not tokenized in vain."""

    def close(self, request: Request, outcome: Outcome) -> None:
        """Ends a request early and frees what it holds. Nothing more is delivered. Harmless once it has ended."""

    async def expand_picture(self, model: Model, size: Size) -> tuple[PictureFormat, Expansion]:
        """What the model's processor makes of a picture of this size. May raise `Refusal`."""

    async def store_image(self, request: Request, image: bytes) -> str:
        """Keeps an encoded image on a rank for a while, and returns a URL-safe key. May raise `Refusal`."""

    async def fetch_image(self, key: str) -> bytes | None:
        """The image that any router stored under this key, unless it has expired."""
