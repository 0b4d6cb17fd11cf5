"""The routes for operators and nodes: health, readiness, metrics, ranks, caches and the status page."""

import asyncio
import re
import time
from collections import Counter
from typing import Any, Literal

import msgspec
from aiohttp import web

from adapter.abilities import Ability
from adapter.addresses import address_of, split_address
from adapter.auth import Keys, is_loopback
from adapter.card import ImageCard, TextCard
from adapter.registration import SIGNATURE_HEADER, Registration
from adapter.roles import Role
from adapter.version import VERSION
from metrics.exposition import CONTENT_TYPE, add, join, page_of, render
from metrics.payload import PayloadGauges
from metrics.vllm import CacheSize, as_vllm, lora_requests
from router import limits
from router.api.access import CALLER, require_admin
from router.api.backend import BACKEND
from router.api.openapi import describe, takes
from router.errors import ApiError
from router.observe.history import History
from router.observe.page.shell import shell
from router.observe.page.status import in_flight_of, status, visible_ranks
from router.observe.request_log import RequestLog
from router.ranks.discovery import Discovery
from router.ranks.state import RankState
from router.runtime import RouterRuntime
from router.settings import RouterSettings
from router.tenant import Tenant
from router.tenants.keyring import Keyring
from router.workers import Snapshot, Topic, WorkerChannel, Workers


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


class RoleChange(msgspec.Struct):
    role: Literal["prefill", "decode", "mixed"]


class OperatorRoutes:
    def __init__(
        self,
        runtime: RouterRuntime,
        discovery: Discovery,
        request_log: RequestLog,
        settings: RouterSettings,
        keys: Keys | None,
        keyring: Keyring,
        channel: WorkerChannel | None,
    ) -> None:
        self.draining = False
        self.history = History(runtime.dispatcher)
        self.workers = Workers(channel, self._snapshot, discovery.register)
        self._runtime, self._request_log, self._settings, self._keys = runtime, request_log, settings, keys
        self._dispatcher, self._registry = runtime.dispatcher, runtime.dispatcher.registry
        self._keyring = keyring
        self._rendering = asyncio.Lock()
        self._renders, self._latest_page = 0, (0, b"")  # the page comes with the number of its render
        self._openapi: asyncio.Future[bytes] | None = None
        live = PayloadGauges("baton_payload", lambda: [rank.payload for rank in runtime.ranks.values() if _live(rank)])
        self._dispatcher.metrics.shared_registry.register(live)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self.page),
            web.get("/status", self.status),
            web.get("/health", self.health),
            web.get("/ready", self.ready),
            web.get("/version", self.version),
            web.get("/openapi.json", self.openapi),
            web.get("/metrics", self.metrics),
            web.get("/ranks", self.ranks),
            web.post("/ranks", self.register),
            web.post("/ranks/{id}/role", self.set_role),
            web.post("/reset_prefix_cache", self.reset_prefix_cache),
        ]

    def _snapshot(self, topic: Topic, since: int) -> Snapshot:
        if topic == "tenants":
            return Snapshot(tenants=self._keyring.file)
        in_flight = {address: len(rank.tasks) for address, rank in self._runtime.ranks.items() if _live(rank)}
        if topic == "ranks":
            return Snapshot(in_flight=in_flight)
        metrics = self._dispatcher.metrics
        states, queues = self._dispatcher.request_states.values(), self._dispatcher.queues
        open_requests = Counter(state.request.model.base for state in states if not state.is_preview)
        waiting = {name: sum(not state.is_preview for state in queues.get(name, ())) for name in self._registry.models}
        running = {name: open_requests[name] - count for name, count in waiting.items()}
        if topic == "status":
            records, history = self._request_log.records(), self.history.since(since)
            return Snapshot("", in_flight, waiting, running, records=records, history=history)
        for name in waiting:
            self._dispatcher.tracker.metrics_of(name)  # creates the model's series, at zero
            metrics.waiting.labels(name).set(waiting[name])
            metrics.running.labels(name).set(running[name])
        snapshot = Snapshot(render(metrics.registry))
        for request, state in self._dispatcher.request_states.items():
            if request.lora:
                (snapshot.running_loras if state.tasks else snapshot.waiting_loras).add(request.model.name)
        return snapshot

    async def page(self, request: web.Request) -> web.Response:
        return shell(admitted=CALLER in request)

    async def status(self, request: web.Request) -> web.Response:
        if not re.fullmatch(r"[0-9]{1,12}", since := request.query.get("since", "0")):
            raise ApiError(400, "`since` is the number of a slot.", "since")
        snapshots = await self.workers.gather("status", int(since))
        return _json(status(self._registry, snapshots, _viewer(request), draining=self.draining))

    async def health(self, request: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def ready(self, request: web.Request) -> web.Response:
        if self.draining:
            raise ApiError(503, "This router is shutting down.")
        if not (models := [name for name in self._registry.models if self._registry.routable(name)]):
            raise ApiError(503, "No model has a whole route yet. /ranks shows each rank's state.")
        return _json({"status": "ready", "models": models})

    async def version(self, request: web.Request) -> web.Response:
        return _json({"version": VERSION})

    async def openapi(self, request: web.Request) -> web.Response:
        self._openapi = self._openapi or asyncio.create_task(asyncio.to_thread(describe, request.app.router.routes()))
        return web.Response(body=await asyncio.shield(self._openapi), content_type="application/json")

    async def metrics(self, request: web.Request) -> web.Response:
        """Needs no key, so scrapes that come together share one page: the first that is begun after they came."""
        earlier = self._renders
        async with self._rendering:
            if self._latest_page[0] <= earlier:
                self._renders += 1
                self._latest_page = self._renders, await self._render_metrics()
        return web.Response(body=self._latest_page[1], headers={"Content-Type": CONTENT_TYPE})

    async def _render_metrics(self) -> bytes:
        snapshots = await self.workers.gather("metrics")
        pages = [snapshot.metrics for snapshot in snapshots]
        page = pages[0] if len(pages) == 1 else await asyncio.to_thread(add, pages)
        if self._settings.vllm_metrics:
            page += page_of(as_vllm(page, self._cache_sizes()))
            if slots := max(
                (rank.payload.max_loras for rank in self._runtime.ranks.values() if _live(rank)), default=0
            ):
                running = {name for snapshot in snapshots for name in snapshot.running_loras}
                waiting = {name for snapshot in snapshots for name in snapshot.waiting_loras}
                page += page_of([lora_requests(slots, running, waiting, time.time())])
        self._read_gauges()
        page += render(self._dispatcher.metrics.shared_registry)
        if self._settings.rank_metrics:
            page = await asyncio.to_thread(join, [page, *await self._runtime.rank_metrics()])
        return page.encode()

    def _cache_sizes(self) -> dict[str, CacheSize]:
        """Of all the live ranks of each text model."""
        sizes = {name: CacheSize() for name, model in self._registry.models.items() if isinstance(model.card, TextCard)}
        for payload in (rank.payload for rank in self._runtime.ranks.values() if _live(rank)):
            if size := sizes.get(payload.model):
                size.add(payload.block_size, payload.max_block_num, payload.block_num)
        return sizes

    def _read_gauges(self) -> None:
        metrics = self._dispatcher.metrics
        for name in self._registry.models:
            metrics.routable.labels(name).set(self._registry.routable(name))
        metrics.ranks.clear()
        for rank in self._runtime.ranks.values():
            if rank.known:
                metrics.ranks.labels(rank.payload.model, rank.payload.splitwise_role, rank.state).inc()

    async def ranks(self, request: web.Request) -> web.Response:
        in_flight = in_flight_of(await self.workers.gather("ranks"))
        ranks = visible_ranks(self._registry, viewer := _viewer(request))
        return _json({"ranks": [self._describe(rank, in_flight[rank.address], viewer) for rank in ranks]})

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
            self.workers.register([address_of(*split_address(address)) for address in addresses])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError(400, f"Bad registration: {error}") from None
        return _json({"registered": addresses})

    @takes(RoleChange)
    async def set_role(self, request: web.Request) -> web.Response:
        require_admin(request)
        try:
            role = Role(msgspec.json.decode(await _small_body(request), type=RoleChange).role)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise ApiError(400, 'Send {"role": "prefill"}, "decode" or "mixed".', "role") from None
        rank = self._dispatcher.monitor.rank(request.match_info["id"])
        if rank is None:
            raise ApiError(404, "No rank with that id is up. /ranks lists them.")
        if not isinstance(self._registry.cards.get(rank.payload.card_id), TextCard):
            raise ApiError(400, "Only text ranks can change roles: an image rank has only its own stage's weights.")
        if rank.payload.only_encodes:
            raise ApiError(400, "An encode rank can't change roles: it has only the tower's weights.")
        if not await self._runtime.set_role(rank, role):
            raise ApiError(503, "The rank did not confirm its new role. /ranks shows its state.")
        return _json({"id": rank.payload.rank_id, "role": role})

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        require_admin(request)
        ranks = [rank for rank in self._runtime.ranks.values() if self._may_cache_prefixes(rank)]
        if name := request.query.get("model"):
            base = request.app[BACKEND].named(Tenant(), name).base
            ranks = [rank for rank in ranks if rank.payload.model == base]
        results = await asyncio.gather(*(self._reset(rank, every_model=not name) for rank in ranks))
        return _json({"success": all(result["reset"] for result in results), "ranks": results})

    def _may_cache_prefixes(self, rank: RankState) -> bool:
        """Only a rank that this router uses, or has used, counts."""
        if not rank.known or rank.problem:
            return False
        return not isinstance(self._registry.cards.get(rank.payload.card_id), ImageCard)

    async def _reset(self, rank: RankState, *, every_model: bool) -> dict[str, Any]:
        payload, note = rank.payload, None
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


def _viewer(request: web.Request) -> Tenant | None:
    """None for an admin, who sees everything."""
    return None if request[CALLER].is_admin else request[CALLER].tenant


def _live(rank: RankState) -> bool:
    return rank.lease is not None and not rank.problem
