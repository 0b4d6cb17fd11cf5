"""The routes that list and register ranks, change their roles and empty their caches."""

import asyncio
from typing import Any, Literal

import msgspec
from aiohttp import web

from adapter.abilities import Ability
from adapter.addresses import address_of, split_address
from adapter.auth import Keys, is_loopback
from adapter.card import ImageCard, TextCard
from adapter.registration import SIGNATURE_HEADER, Registration
from adapter.roles import Role
from router import limits
from router.api.access import CALLER, require_admin, viewer_of
from router.api.backend import BACKEND
from router.api.body import json_reply
from router.api.openapi import takes
from router.errors import ApiError
from router.observe.page.status import visible_ranks
from router.ranks.state import RankState
from router.runtime import RouterRuntime
from router.settings import RouterSettings
from router.tenant import Tenant
from router.workers import Workers, in_flight_of


class RoleChange(msgspec.Struct):
    role: Literal["prefill", "decode", "mixed"]


class RankRoutes:
    def __init__(self, runtime: RouterRuntime, workers: Workers, settings: RouterSettings, keys: Keys | None) -> None:
        self._runtime, self._workers, self._settings, self._keys = runtime, workers, settings, keys
        self._registry = runtime.dispatcher.registry

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/ranks", self.ranks),
            web.post("/ranks", self.register),
            web.post("/ranks/{id}/role", self.set_role),
            web.post("/reset_prefix_cache", self.reset_prefix_cache),
        ]

    async def ranks(self, request: web.Request) -> web.Response:
        in_flight = in_flight_of(await self._workers.gather("ranks"))
        ranks = visible_ranks(self._registry, viewer := viewer_of(request))
        described = [self._describe(rank, in_flight[rank.address], viewer) for rank in ranks]
        return json_reply(msgspec.json.encode({"ranks": described}))

    def _describe(self, rank: RankState, in_flight: int, viewer: Tenant | None) -> dict[str, Any]:
        payload, may_use = rank.payload if rank.known else None, (viewer or Tenant()).may_use
        return {
            "id": payload and payload.rank_id,
            "model": payload and payload.model,
            "role": payload and payload.splitwise_role,
            "state": rank.state,
            "address": rank.address,
            "host": payload and payload.host,
            "pid": payload and payload.pid,
            "in_flight": in_flight,
            "payload": payload,
            "payload_age": payload and round(self._runtime.clock() - rank.updated, 3),
            "note": rank.problem or self._registry.notes.get(rank),
            "loras": {name: lora.digest for name, lora in rank.loras.items() if lora.digest and may_use(name)},
            "refused_loras": {} if viewer else self._registry.loras.refusals(rank),  # the causes name paths
        }

    @takes(Registration)
    async def register(self, request: web.Request) -> web.Response:
        if not self._keys:
            if CALLER not in request:
                needs = "--admin-key" if self._settings.admin_key else "--api-key"
                raise ApiError(401, f"This router has an API key and no cluster secret, so a node needs {needs} too.")
            require_admin(request)
        body, sender = await _small_body(request), request.remote or ""
        if self._keys:
            if not self._keys.verify(body, request.headers.get(SIGNATURE_HEADER, "")):
                raise ApiError(403, "The registration is not signed with this cluster's secret, or the clocks differ.")
        elif not self._settings.insecure and not is_loopback(sender):
            raise ApiError(403, "To register from another host, give both sides --cluster-secret, or both --insecure.")
        elif request.content_type != "application/json":  # a browser can't send this type cross-origin unasked
            raise ApiError(415, "A registration must have the content type application/json.")
        try:
            registration = msgspec.json.decode(body, type=Registration)
            addresses = [address_of(registration.host or sender, port) for port in registration.ports]
            self._workers.register([address_of(*split_address(address)) for address in addresses])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError(400, f"Bad registration: {error}") from None
        return json_reply({"registered": addresses})

    @takes(RoleChange)
    async def set_role(self, request: web.Request) -> web.Response:
        require_admin(request)
        try:
            role = Role(msgspec.json.decode(await _small_body(request), type=RoleChange).role)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise ApiError(400, 'Send {"role": "prefill"}, "decode" or "mixed".', "role") from None
        rank = self._runtime.dispatcher.monitor.rank(request.match_info["id"])
        if rank is None:
            raise ApiError(404, "No rank with that id is up. /ranks lists them.")
        if not isinstance(self._registry.cards.get(rank.payload.card_id), TextCard):
            raise ApiError(400, "Only text ranks can change roles: an image rank has only its own stage's weights.")
        if rank.payload.only_encodes:
            raise ApiError(400, "An encode rank can't change roles: it has only the tower's weights.")
        if not await self._runtime.set_role(rank, role):
            raise ApiError(503, "The rank did not confirm its new role. /ranks shows its state.")
        return json_reply({"id": rank.payload.rank_id, "role": role})

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        require_admin(request)
        ranks = [rank for rank in self._runtime.ranks.values() if self._may_cache_prefixes(rank)]
        if name := request.query.get("model"):
            base = request.app[BACKEND].named(Tenant(), name).base
            ranks = [rank for rank in ranks if rank.payload.model == base]
        results = await asyncio.gather(*(self._reset(rank, every_model=not name) for rank in ranks))
        return json_reply({"success": all(result["reset"] for result in results), "ranks": results})

    def _may_cache_prefixes(self, rank: RankState) -> bool:
        """Only a rank that this router uses, or has used, counts."""
        if not rank.known or rank.problem:
            return False
        return not isinstance(self._registry.cards.get(rank.payload.card_id), ImageCard)

    async def _reset(self, rank: RankState, *, every_model: bool) -> dict[str, Any]:
        payload = rank.payload
        note: str | None
        if not payload.can([Ability.RESET_PREFIX_CACHE]):
            note = "runs an older version of Baton, which empties its cache only by a restart"
        else:
            note = await self._runtime.reset_prefix_cache(rank, every_model)
        return {"id": payload.rank_id, "model": payload.model, "reset": note is None, "note": note}


async def _small_body(request: web.Request) -> bytes:
    if CALLER not in request and (request.content_length is None or "Content-Encoding" in request.headers):
        raise ApiError(411, "Send the body uncompressed, with its Content-Length.")
    with request.app[BACKEND].bodies.upload(request, "", limits.OPERATOR_BODY_BYTES) as upload:
        return await upload.read()
