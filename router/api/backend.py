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
        models = self.models(tenant)
        if not self.gateway.models():
            raise ApiError(503, "No rank has offered a model yet. Start a node, or wait for /ready.", code="no_route")
        if name not in models:
            message = f"The model {name[:200]!r} is not served here. Served: {', '.join(sorted(models)) or 'none'}."
            raise ApiError(404, message, "model", "model_not_found")
        return models[name]

    def find(self, client: Client, name: str | None, kind: Kind, weights: str | None = None) -> Model:
        """The model of this name, or with no name the only one of its kind, where adapters yield to their base.

        `weights` is the fingerprint of the version on which the work began, if another router began it.
        """
        models = self.models(client.tenant)
        fitting = sorted(model.name for model in models.values() if kind_of(model.card) == kind)
        defaults = [each for each in fitting if models[each].parent not in models]
        if not name and self.gateway.models() and len(defaults) != 1:
            raise invalid("model", f"must name a served {kind} model. Served: {', '.join(fitting) or 'none'}.")
        model = self.named(client.tenant, name or "".join(defaults))
        if kind_of(model.card) != kind:
            raise invalid("model", f"{name!r} is no {kind} model. Those served: {', '.join(fitting) or 'none'}.")
        return self.gateway.version_of(structs.replace(model, fingerprint=weights) if weights else model)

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
