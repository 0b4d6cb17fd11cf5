"""Drives the dispatcher with real sockets and a real clock. This is the HTTP API's gateway."""

import asyncio
import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

import zmq

from adapter.auth import Keys
from adapter.client import RankClient
from adapter.clock import AwakeClock
from adapter.lora import Lora
from adapter.messages import (
    Command,
    ExpandPicture,
    GetImage,
    GetMetrics,
    GetPayload,
    PutImage,
    Reply,
    ResetPrefixCache,
    SetRole,
)
from adapter.roles import Role, Stage
from adapter.tiers import FILES
from adapter.vision import Expansion, PictureFormat, Size
from router.dispatch.dispatcher import Dispatcher
from router.ranks.loras import command_for
from router.ranks.state import RankState
from router.request import Model, Outcome, Refusal, Request
from router.settings import DispatchSettings
from router.tenant import Tenant

LONGEST_TICK = 0.25
CALL_SECONDS = 5.0
LOAD_SECONDS = 600.0  # for an adapter, which the rank may have to download
EXPAND_SECONDS = 30.0


class RouterRuntime:
    def __init__(self, settings: DispatchSettings, keys: Keys | None) -> None:
        self.dispatcher = Dispatcher(settings, random.SystemRandom())
        self.on_change: Callable[[], None] = lambda: None
        self.clock = AwakeClock()
        self.dispatcher.scheduler.lora_turns.epoch = time.time()
        self._keys = keys
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._clients: dict[str, RankClient] = {}
        self._loop = asyncio.get_running_loop()
        self._flushing = self._ticks_slowly = False
        self._ticked = self._loop.time()
        self._timer = self._loop.call_later(0, self._tick)

    @property
    def ranks(self) -> Mapping[str, RankState]:
        return self.dispatcher.registry.ranks

    def add(self, address: str) -> None:
        if address not in self._clients:
            self.dispatcher.monitor.add(address, self.clock())
            self._dial(address)
            self.flush_soon()

    def remove(self, address: str) -> None:
        self._clients.pop(address).close()
        self.dispatcher.monitor.remove(address)
        self.flush_soon()

    def stop(self) -> None:
        self._flush()
        self._timer.cancel()
        for client in self._clients.values():
            client.close()
        self._context.term()

    def _dial(self, address: str) -> None:
        def on_reply(reply: Reply) -> None:
            self.dispatcher.on_reply(address, reply, self.clock())
            self.flush_soon()

        def on_hangup() -> None:
            self.dispatcher.on_hangup(address, self.clock())
            self.flush_soon()

        self._clients[address] = RankClient(self._context, address, self._keys, on_reply, on_hangup)

    def _tick(self) -> None:
        self._ticked = self._loop.time()
        self._set_timer(slowly=self._ticks_slowly)
        self.dispatcher.tick(self.clock())
        redial, self.dispatcher.monitor.redial = self.dispatcher.monitor.redial, []
        for address in redial:
            self._clients[address].close()
            self._dial(address)
        self._flush()

    def _set_timer(self, *, slowly: bool) -> None:
        """A slow tick comes once a heartbeat. Time counts from the last tick, so no run of calls can delay one."""
        dispatcher = self.dispatcher
        seconds = dispatcher.monitor.heartbeat if slowly else min(dispatcher.settings.poll_interval, LONGEST_TICK)
        self._timer.cancel()
        self._timer = self._loop.call_at(self._ticked + seconds, self._tick)
        self._ticks_slowly = slowly

    def flush_soon(self) -> None:
        """Flushes once at the end of this turn of the event loop, so that a burst goes out as one dispatch."""
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flushing = False
        for address, command in self.dispatcher.flush():
            if client := self._clients.get(address):
                client.send(command)
        if self.dispatcher.may_place:
            self.flush_soon()
        if self._ticks_slowly != self.dispatcher.can_tick_slowly:
            self._set_timer(slowly=not self._ticks_slowly)
        self.on_change()

    async def _call(self, rank: RankState | None, make: Callable[[str], Command]) -> object:
        with suppress(TimeoutError):
            if rank and rank.lease:
                return (await self._clients[rank.address].call(make, CALL_SECONDS)).result
        return None

    async def set_role(self, rank: RankState, role: Role) -> bool:
        """Says whether the rank took the role."""
        self.dispatcher.tracker.order(rank, SetRole(role))
        self._flush()
        payload = await self._call(rank, GetPayload)  # answered after the order, which went first
        return isinstance(payload, dict) and payload.get("splitwise_role") == role

    async def reset_prefix_cache(self, rank: RankState, every_model: bool) -> str | None:
        """Says why the rank didn't, if so. It tells every router which prefixes it has dropped, before it answers."""
        with suppress(TimeoutError):
            if rank.lease:
                command = partial(ResetPrefixCache, every_model=every_model)
                return (await self._clients[rank.address].call(command, CALL_SECONDS)).error
        has_files = any(tier.name == FILES for tier in rank.payload.tiers)
        return "did not answer" + ", or is still deleting its files" * has_files

    async def change_lora(self, rank: RankState, change: Lora) -> Reply | None:
        """None if the rank is lost first. It tells every router of its new catalog before it answers."""
        return await self._long_call(rank, partial(command_for, change), LOAD_SECONDS)

    async def _long_call(self, rank: RankState, make: Callable[[str], Command], seconds: float) -> Reply | None:
        if (lease := rank.lease) is None:
            return None
        call = asyncio.create_task(self._clients[rank.address].call(make, seconds))
        try:
            while not call.done() and rank.lease == lease:
                await asyncio.wait([call], timeout=LONGEST_TICK)
            self._flush()
            return call.result() if call.done() and not call.exception() else None
        finally:
            call.cancel()

    async def rank_metrics(self) -> list[str]:
        pages = await asyncio.gather(
            *(self._call(rank, GetMetrics) for rank in self.ranks.values() if not rank.problem)
        )
        return [page for page in pages if isinstance(page, str)]

    # The gateway.

    def models(self) -> Mapping[str, Model]:
        return self.dispatcher.registry.served

    def version_of(self, model: Model, affinity: str | None) -> Model:
        return self.dispatcher.version_of(model, affinity)

    def card_ids(self) -> Collection[str]:
        return {*self.dispatcher.registry.cards, *(model.card_id for model in self.models().values())}

    def check_room(self, model: str, tenant: Tenant, priority: int) -> None:
        self.dispatcher.check_room(model, tenant, priority)

    def submit(self, requests: Sequence[Request]) -> None:
        self.dispatcher.submit(requests, self.clock())
        self._flush()  # now, so that what fits is not counted against the queue of the next caller

    def close(self, request: Request, outcome: Outcome) -> None:
        if request in self.dispatcher.request_states:
            self.dispatcher.close(request, outcome, self.clock())
            self.flush_soon()

    async def expand_picture(self, model: Model, size: Size) -> tuple[PictureFormat, Expansion]:
        deadline = self.clock() + self.dispatcher.settings.recovery_timeout
        while True:
            ranks = [rank for rank in self.ranks.values() if rank.ready and rank.payload.model == model.base]
            if ranks := [rank for rank in ranks if rank.payload.processor == model.processor]:
                rank = min(ranks, key=lambda rank: (not rank.payload.only_encodes, rank.decoding, random.random()))
                if reply := await self._long_call(rank, lambda task_id: ExpandPicture(task_id, *size), EXPAND_SECONDS):
                    if reply.expansion is None:
                        raise Refusal(Outcome.INVALID, reply.error or "")
                    return reply.expansion
            if self.clock() > deadline:
                raise Refusal(Outcome.NO_ROUTE, f"No rank of {model.base} that takes pictures is ready. See /ranks.")
            await asyncio.sleep(LONGEST_TICK)

    async def store_image(self, request: Request, image: bytes) -> str:
        maker = self.dispatcher.monitor.rank(request.route[Stage.VAE])
        others = [rank for rank in self.ranks.values() if rank.ready and rank is not maker]
        for rank in [*filter(None, [maker]), *others][:3]:
            if isinstance(key := await self._call(rank, lambda task_id: PutImage(task_id, image)), str):
                return f"{rank.payload.rank_id}_{key}"
        raise Refusal(Outcome.NO_ROUTE, "No rank could keep the image. Retry, or ask for b64_json.")

    async def fetch_image(self, key: str) -> bytes | None:
        rank_id, _, name = key.partition("_")
        image = await self._call(self.dispatcher.monitor.rank(rank_id), lambda task_id: GetImage(task_id, name))
        return image if isinstance(image, bytes) else None
