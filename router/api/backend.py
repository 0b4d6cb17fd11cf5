"""What the handlers share: the gateway, the store, the thread pools, and each model's tokenizer and template."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiohttp import web
from msgspec import structs

from adapter.card import Kind, TextCard, kind_of
from router import limits
from router.api.client import Client
from router.api.pictures.reader import PictureReader
from router.api.read_budget import ReadBudget
from router.api.sse import EventStream
from router.api.thread_pools import BoundedPool
from router.errors import ApiError, invalid
from router.front_door.bodies import BodyBudget
from router.gateway import Gateway
from router.generate.grammar_check import GrammarCheck
from router.generate.text_model import TextModel
from router.request import Model
from router.settings import HttpSettings
from router.store.store import Store
from router.tenant import Tenant

_SMALL_BODY = 64 * 1024  # bytes; a body of this size tokenizes in some tens of milliseconds
_CACHE_KEY_LENGTH = 1024  # characters of a `prompt_cache_key` that count, since it is hashed on the loop


class Backend:
    def __init__(self, gateway: Gateway, settings: HttpSettings) -> None:
        self.gateway = gateway
        self.settings = settings
        self.store = Store(settings.store)
        self.reads = ReadBudget(settings.body_memory // 8)
        self.checkpoint_bytes = Counter[str]()  # by tenant: what this router's running videos have in the store
        self.bodies = BodyBudget(settings)
        self.text_pool = BoundedPool("text", threads=2, capacity=4096)
        self.long_text_pool = BoundedPool("long-text", threads=2, capacity=256)
        self.grammar_pool = BoundedPool("grammar", threads=2, capacity=1024)
        self.image_pool = BoundedPool("image", threads=2, capacity=64)
        self.picture_pool = BoundedPool("picture", threads=2, capacity=1024)
        self.pictures = PictureReader(gateway, self.picture_pool, settings.picture_hosts)
        self.check_grammar = GrammarCheck()
        self._text_models: dict[str, asyncio.Task[TextModel]] = {}

    def conversation_limit(self, tenant: Tenant) -> int:
        """In bytes of JSON. A few photos in base64 are more than any text."""
        takes_pictures = any(model.processor and tenant.may_use(name) for name, model in self.gateway.models().items())
        return limits.UPLOAD_BYTES if takes_pictures else limits.BODY_BYTES

    def pool_for(self, client: Client) -> BoundedPool:
        """The thread pool for a request's text work."""
        return self.text_pool if client.body_bytes <= _SMALL_BODY else self.long_text_pool

    def stream(self, http: web.Request, headers: Callable[[], dict[str, str]]) -> EventStream[Any]:
        return EventStream(http, headers, self.settings.keep_alive)

    def models(self, tenant: Tenant) -> dict[str, Model]:
        """Those that the tenant may use. It is not told of the others."""
        return {name: model for name, model in self.gateway.models().items() if tenant.may_use(name)}

    def named(self, tenant: Tenant, name: str) -> Model:
        if not (models := self.gateway.models()):
            raise ApiError(503, "No rank has offered a model yet. Start a node, or wait for /ready.", code="no_route")
        if name not in models or not tenant.may_use(name):
            served = ", ".join(sorted(self.models(tenant))) or "none"
            message = f"The model {name[:200]!r} is not served here. Served: {served}."
            raise ApiError(404, message, "model", "model_not_found")
        return models[name]

    def find(
        self, client: Client, name: str | None, kind: Kind, *, weights: str | None = None, cache_key: object = None
    ) -> Model:
        """The model of this name, or with no name the only one of its kind, as the version that is to serve it.

        `weights` is the fingerprint of the version on which the work began, if another router began it. A tenant's
        requests with the same `cache_key` get the same version.
        """
        tenant = client.tenant
        model = self.named(tenant, name or self._default_name(tenant, kind))
        if kind_of(model.card) != kind:
            raise invalid("model", f"{name!r} is no {kind} model. Those served: {self._list(tenant, kind)}.")
        key = cache_key[:_CACHE_KEY_LENGTH] if isinstance(cache_key, str) else ""
        affinity = f"{tenant.name} {key}" if key else None
        return self.gateway.version_of(structs.replace(model, fingerprint=weights) if weights else model, affinity)

    def _default_name(self, tenant: Tenant, kind: Kind) -> str:
        """Adapters yield to their base. It is empty if no model is known yet."""
        models = self.models(tenant)
        names = [name for name, model in models.items() if model.parent not in models and kind_of(model.card) == kind]
        if len(names) != 1 and self.gateway.models():
            raise invalid("model", f"must name a served {kind} model. Served: {self._list(tenant, kind)}.")
        return names[0] if names else ""

    def _list(self, tenant: Tenant, kind: Kind) -> str:
        names = (name for name, model in self.models(tenant).items() if kind_of(model.card) == kind)
        return ", ".join(sorted(names)) or "none"

    def check_room(self, client: Client, model: Model, priority: int) -> None:
        tenant = client.tenant
        self.gateway.check_room(model.base, tenant, tenant.priority(priority))

    async def text_model(self, model: Model) -> TextModel:
        """Loads a model's tokenizer once, however many requests are waiting for it."""
        assert isinstance(model.card, TextCard)
        if model.card_id not in self._text_models:
            served = self.gateway.card_ids()
            self._text_models = {key: task for key, task in self._text_models.items() if key in served}
            self._text_models[model.card_id] = asyncio.create_task(asyncio.to_thread(TextModel, model.card))
        return await asyncio.shield(self._text_models[model.card_id])

    async def close(self) -> None:
        for pool in (self.text_pool, self.long_text_pool, self.grammar_pool, self.image_pool, self.picture_pool):
            pool.close()
        self.check_grammar.close()
        await self.store.close()


BACKEND = web.AppKey("backend", Backend)
