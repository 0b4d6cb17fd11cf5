"""vLLM's routes for loading and unloading LoRA adapters. The ranks read the files, and say which places they allow."""

import asyncio
import time
from typing import Annotated, ClassVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct, structs

from adapter.lora import NAME_RULE, Lora, is_name
from router.api.access import require_admin
from router.api.backend import BACKEND
from router.api.body import Unsupported, read_body
from router.api.openapi import takes
from router.errors import ApiError, invalid
from router.ranks.state import RankState
from router.runtime import RouterRuntime
from router.tenant import Tenant


class UnloadBody(Struct):
    unsupported: ClassVar[Unsupported] = {}

    lora_name: str


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Meta(max_length=4096)]
    load_inplace: bool = False  # replace an adapter of this name
    base_model_name: str = ""  # needed only if several models take adapters


class LoraRoutes:
    def __init__(self, runtime: RouterRuntime) -> None:
        self._runtime, self._registry = runtime, runtime.dispatcher.registry

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/load_lora_adapter", self.load), web.post("/v1/unload_lora_adapter", self.unload)]

    @takes(LoadBody)
    async def load(self, request: web.Request) -> web.Response:
        require_admin(request)
        body = await read_body(request, LoadBody)
        name, source = body.lora_name.strip(), body.lora_path.strip()
        if not is_name(name):
            raise invalid("lora_name", f"must have {NAME_RULE}.")
        if not source or not source.isprintable():
            raise invalid("lora_path", "must be a folder on the nodes, or a name on the hub.")
        known = self._runtime.models().get(name)
        if known and not known.lora:
            raise invalid("lora_name", f"{name!r} is a base model's name. Give the adapter another.")
        if known and not body.load_inplace:
            raise invalid("lora_name", f"{name!r} has already been loaded. To replace it, set `load_inplace` to true.")
        base = self._base(request, body.base_model_name.strip() or (known.base if known else ""))
        if known and known.base != base:
            raise invalid("lora_name", f"{name!r} is an adapter of {known.base}. Unload that first.")

        before = self._entry(base, name, known.lora) if known else Lora(name)
        # One rank says what the source holds, and the others must find the same.
        first, *others = ranks = [rank for rank in self._ranks(base) if rank.takes_lora_loads]
        reply = await self._runtime.change_lora(first, Lora(name, "", source, self._next_revision(base, name)))
        if reply is None:
            raise ApiError(503, f"Rank {first.payload.rank_id} did not answer. /v1/models shows if it loads {name!r}.")
        if reply.error:
            raise invalid("lora_path", f"can't be served. {reply.error}", "invalid_lora_adapter")
        lora = msgspec.convert(reply.result, Lora)
        problems = await self._spread(lora, others)
        if not self._registry.routable(base, lora.digest):
            cause = problems[0] if problems else "The other nodes lack --lora-dir or --lora-hub, or are down."
            await self._spread(structs.replace(before, revision=lora.revision + 1), ranks)
            raise ApiError(503, f"The ranks that could read {name!r} make no whole route, so nothing changed. {cause}")
        return web.Response(text="\n".join([f"Success: LoRA adapter '{name}' added successfully.", *problems]))

    @takes(UnloadBody)
    async def unload(self, request: web.Request) -> web.Response:
        require_admin(request)
        name = (await read_body(request, UnloadBody)).lora_name.strip()
        if (model := self._runtime.models().get(name)) is None or not model.lora:
            raise ApiError(404, f"No adapter is named {name[:200]!r}. /v1/models lists them.", "lora_name")
        ranks = [rank for rank in self._ranks(model.base) if rank.payload.max_loras]
        problems = await self._spread(Lora(name, revision=self._next_revision(model.base, name)), ranks)
        if len(problems) == len(ranks):  # one is enough, since routers pass a change on
            raise ApiError(503, f"No rank of {model.base} answered. /ranks shows each rank's state.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    def _ranks(self, model: str) -> list[RankState]:
        return [rank for pool in self._registry.pools.get(model, ()) for rank in pool.ranks]

    def _entry(self, model: str, name: str, digest: str) -> Lora:
        """The change that would give the name these weights again."""
        entries = [rank.loras.get(name) for rank in self._ranks(model)]
        entries.append(self._registry.loras.changes.get(model, {}).get(name))
        return next((lora for lora in entries if lora and lora.digest == digest), Lora(name))

    def _base(self, request: web.Request, name: str) -> str:
        bases = [base for base in self._registry.models if any(rank.takes_lora_loads for rank in self._ranks(base))]
        if name or not self._registry.models:
            request.app[BACKEND].named(Tenant(), name)
        if not bases or (name and name not in bases):
            message = f"No ready rank {f'of {name} ' * bool(name)}may load adapters."
            raise ApiError(400, f"{message} Start its node with --lora-dir or --lora-hub.", code="lora_loading_off")
        if not name and len(bases) > 1:
            raise invalid("base_model_name", f"must say which model the adapter is for: {', '.join(sorted(bases))}.")
        return name or bases[0]

    def _next_revision(self, model: str, name: str) -> int:
        """Later than the last change, even if another router's clock is ahead."""
        last = self._registry.loras.changes.get(model, {}).get(name)
        return max(time.time_ns() // 1000, last.revision + 1 if last else 0)

    async def _spread(self, change: Lora, ranks: list[RankState]) -> list[str]:
        """Gives a line for each rank that did not take the change."""
        replies = await asyncio.gather(*(self._runtime.change_lora(rank, change) for rank in ranks))
        return [
            f"Rank {rank.payload.rank_id} lacks it. {reply.error if reply else 'It did not answer.'}"
            for rank, reply in zip(ranks, replies, strict=True)
            if reply is None or reply.error
        ]
