"""The scripted runtime.

A test is a generator that takes `cluster`. A bare `yield` lets one event happen: a message arrives, a step ends or
a timer fires. `yield cluster.until(...)` lets events happen until something holds. The accounts are checked after
every event, and once the test has returned the cluster must come to rest with nothing left held.
"""

import functools
import inspect
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from adapter.cache_groups import FULL_ONLY, pages_for
from adapter.messages import Dispatch, Reply
from adapter.payload import Payload
from adapter.results import Picture, Token, Video
from adapter.roles import Role, Stage
from adapter.work import ImageWork, Sampling, TextWork
from baton.virtual.rank import HANDOFF_PORT, VirtualRank
from baton.virtual.router import VirtualRouter
from baton.virtual.tiers import VirtualDisk
from baton.virtual.world import World
from node.cache.holders import Holders
from node.diffusion.scheduler import ImageScheduler
from node.text.scheduler import TextScheduler
from router.request import End, Origin, Outcome, Request
from router.settings import DispatchSettings
from router.tenant import Tenant
from tests.scripted import toys


@dataclass
class Wait:
    holds: Any
    what: str
    seconds: float = 120.0


def parts(message):
    """A message, and the orders or events in it."""
    if isinstance(message, Dispatch):
        return [message, *message.orders]
    if isinstance(message, Reply) and message.report:
        return [message, message.report, *message.report.events]
    return [message]


class Trap:
    """Catches the next message that holds a `kind` for which `where` is true."""

    def __init__(self, kind, where, action, sender=None, receiver=None):
        self._kind, self._where, self.action = kind, where, action
        self._ends = sender and sender.address, receiver and receiver.address
        self.envelope = self.message = None
        self.arrived = False
        self.on_catch = lambda trap: None

    def catches(self, envelope):
        if self._ends[0] not in (None, envelope.sender) or self._ends[1] not in (None, envelope.receiver):
            return False
        found = [part for part in parts(envelope.message) if isinstance(part, self._kind) and self._where(part)]
        if found:
            self.envelope, self.message = envelope, found[0]
        return bool(found)

    def deliver(self):
        self.envelope.deliver()
        self.arrived = True

    @property
    def caught(self):
        return Wait(lambda: self.envelope, f"a {self._kind.__name__} is sent")


class Client:
    """One request, as whoever sent it sees it."""

    def __init__(self, router, name, model, work, priority, origin):
        self.router, self.work = router, work
        self.results, self.times, self.end = [], [], None
        self.request = Request(name, model, work, self._deliver, priority, origin)

    def _deliver(self, result):
        assert self.end is None, f"{self.request.id} got {result} after it had ended with {self.end}"
        if isinstance(result, End):
            self.end = result
        else:
            self.results.append(result)
            self.times.append(self.router.world.now)

    @property
    def output(self):
        return [result for result in self.results if isinstance(result, Token | Picture | Video)]

    def expected(self, weights=0):
        if isinstance(self.work, TextWork):
            return toys.text_reference(self.work, weights)
        return [toys.image_reference(self.work, weights)]

    @property
    def right(self):
        return self.end.outcome in (Outcome.STOP, Outcome.LENGTH) and self.output == self.expected()

    @property
    def request_state(self):
        return self.router.dispatcher.request_states.get(self.request)

    def cancel(self):
        def close():
            self.end = self.end or End(Outcome.CANCELLED)
            self.router.dispatcher.close(self.request, Outcome.CANCELLED, self.router.now)

        self.router.handle(close)


class CheckedRank(VirtualRank):
    """It checks its accounts after each of its events."""

    def flush(self):
        super().flush()
        self.core.check_invariants()


class Cluster:
    rank_class = CheckedRank

    def __init__(self, seed=0):
        self.world = World()
        self.world.intercept = self._intercept
        self.ranks, self.routers, self.clients = {}, [], []
        self.disks = defaultdict(lambda: VirtualDisk(speed=2e6))  # by the `folder` of a rank's tiers
        self.cut = set()  # pairs of addresses between which nothing passes
        self.weather = lambda envelope, seconds: [seconds]  # the delay of each copy of a message that arrives
        self._traps, self._recipes = [], {}
        self._seed, self._serial = seed, itertools.count()

    # Processes.

    def start(self, *roles, split="always", **settings):
        """Starts a router and a rank for each role. Use as `a, b = yield from cluster.start("prefill", "decode")`."""
        sizes = {
            name: settings.pop(name)
            for name in (
                "blocks",
                "slots",
                "depth",
                "model",
                "step_tokens",
                "cache",
                "page_seconds",
                "speculate",
                "stages",
                "tiers",
                "holders",
            )
            if name in settings
        }
        self.add_router(split=split, **settings)
        ranks = [self.add_rank(role, **sizes) for role in roles]
        yield self.settled()
        return ranks

    def add_router(self, **settings):
        router = VirtualRouter(self.world, f"router-{next(self._serial)}", DispatchSettings(**settings), self._seed)
        self.routers.append(router)
        for rank in self.ranks.values():
            router.add(rank.address)
        return router

    @property
    def router(self):
        return self.routers[-1]

    def add_rank(
        self,
        role,
        *,
        model=None,
        name=None,
        blocks=128,
        slots=8,
        depth=1,
        weights=0,
        version="",
        layout="toy",
        step_tokens=16,
        cache="dense",
        page_seconds=0.002,
        speculate="off",
        stages=1,
        tiers=None,
        holders=(1, 1),
    ):
        """`cache` is one of `toys.CACHES`. A text of `blocks` blocks fits, and one more tail for each 64 of them."""
        name, role = name or f"rank-{len(self.ranks)}", Role(role)
        model = model or ("image" if role in (Role.ENCODE, Role.DENOISE, Role.VAE) else "text")
        depth = stages if stages > 1 else depth  # a pipeline has a step in flight for each stage
        sizes = {
            "blocks": blocks,
            "slots": slots,
            "depth": depth,
            "stages": stages,
            "weights": weights,
            "layout": layout,
        }
        sizes |= {"page_seconds": page_seconds, "speculate": speculate, "version": version}
        sizes |= {"tiers": tiers, "holders": holders}
        self._recipes[name] = functools.partial(
            self.add_rank, role, model=model, name=name, step_tokens=step_tokens, cache=cache, **sizes
        )
        groups = toys.cache_groups(cache, step_tokens) if model == "text" else ()
        pages = pages_for(groups, blocks) + blocks // 64 * pages_for(groups[1:], blocks) if groups else blocks
        identity = Payload(
            splitwise_role=role,
            block_size=toys.BLOCK_SIZE if model == "text" else 64,
            max_block_num=blocks,
            max_input_token_num=toys.TEXT_CARD.context_length,
            rank_id=name,
            boot_id=f"boot-{next(self._serial)}",
            model=model,
            fingerprint=f"weights-{weights}",
            version=version,
            layout=layout,
            block_bytes=1024,
            cache_groups=groups,
            max_page_num=pages if groups else 0,
            card_id=model,
            handoff_port=HANDOFF_PORT,
        )
        if model == "text" and holders != (1, 1):  # each replica has about as much room as a plain rank
            replicas, stripes = holders
            own = next(n for n in itertools.count() if Holders(*holders).room(n, groups or FULL_ONLY) >= pages)
            identity = structs.replace(identity, replicas=replicas, stripes=stripes, stripe_pages=own)
            pages = own * replicas * stripes
        if model == "text":
            speeds, policy = {Stage.PREFILL: 1000.0, Stage.DECODE: 100.0}, toys.POLICIES[speculate]()
            scheduler = TextScheduler(identity, slots, speeds, step_tokens, policy=policy, pipeline_stages=stages)
            rank = self.rank_class(self.world, scheduler, toys.TEXT_CARD, toys.ToyText(weights, pages, groups), depth)
            rank.device.scribbles = bool(policy and policy.runs_model)
            if tiers:
                rank.add_tiers(tiers, rank.device, self.disks[tiers.folder], host_speed=4e6, batch_bytes=8192)
        else:
            card, batch_tokens = (toys.VIDEO_CARD, 1) if model == "video" else (toys.IMAGE_CARD, 256)
            scheduler = ImageScheduler(identity, slots, card, batch_tokens)
            rank = self.rank_class(self.world, scheduler, card, toys.ToyImage(weights), depth)
        rank.id, rank.device.page_seconds = name, page_seconds
        self.ranks[name] = rank
        for router in self.routers:
            router.add(rank.address)
        return rank

    def restart(self, rank):
        self.ranks[rank.id].kill()
        return self._recipes[rank.id]()

    def rank_state(self, rank):
        return self.router.dispatcher.registry.ranks[rank.address]

    def retries(self, cause):
        read = self.router.dispatcher.metrics.registry.get_sample_value
        return read("baton_retries_total", {"model": "text", "cause": cause}) or 0

    # Requests.

    def submit(self, prompt, max_tokens=20, **options):
        return self.submit_batch([prompt], max_tokens, **options)[0]

    def submit_batch(
        self,
        prompts,
        max_tokens=20,
        *,
        priority=0,
        tenant=None,
        router=None,
        seed=0,
        logprobs=None,
        grammar=None,
        **fields,
    ):
        """One HTTP request, with a client for each prompt."""
        sampling = Sampling(seed=seed, logprobs=logprobs, grammar=grammar)
        works = [TextWork(list(prompt), max_tokens, sampling=sampling, **fields) for prompt in prompts]
        return self._submit("text", works, priority, tenant, router)

    def submit_work(self, work, model="text", router=None):
        return self._submit(model, [work], 0, None, router)[0]

    def draw(self, prompt="a cat", *, size=64, steps=30, seed=0, priority=0, router=None, **fields):
        return self._submit("image", [ImageWork(prompt, size, size, steps, seed, **fields)], priority, None, router)[0]

    def _submit(self, model, works, priority, tenant, router):
        router, first = router or self.router, len(self.clients)
        origin = Origin(f"request-{first}", tenant=tenant or Tenant())
        model = router.dispatcher.version_of(router.dispatcher.registry.served[model])
        clients = [Client(router, f"request-{n}", model, work, priority, origin) for n, work in enumerate(works, first)]
        router.handle(lambda: router.dispatcher.submit([client.request for client in clients], router.now))
        self.clients += clients
        return clients

    def task(self, rank, client):
        tasks = rank.scheduler.tasks.values()
        mine = (task for task in tasks if task.order.request_id == client.request.id and not task.ended)
        return next(mine, None)

    # The network.

    def _trap(self, action, kind, where=lambda message: True, **ends):
        self._traps.append(trap := Trap(kind, where, action, **ends))
        return trap

    hold_next = functools.partialmethod(_trap, "hold")  # never to call its `deliver` is to drop it
    repeat_next = functools.partialmethod(_trap, "repeat")

    def arrival(self, kind, where=lambda message: True, **ends):
        trap = self._trap("watch", kind, where, **ends)
        return Wait(lambda: trap.arrived, f"a {kind.__name__} arrives")

    def partition(self, one, other):
        self.cut |= {(one.address, other.address), (other.address, one.address)}

    def _intercept(self, envelope, seconds):
        if (envelope.sender, envelope.receiver) in self.cut:
            return
        trap = next((trap for trap in self._traps if trap.catches(envelope)), None)
        if trap is None:
            for delay in self.weather(envelope, seconds):
                self.world.after(delay, envelope.deliver)
            return
        self._traps.remove(trap)
        trap.on_catch(trap)
        for _ in range({"hold": 0, "watch": 1, "repeat": 2}[trap.action]):
            self.world.after(seconds, trap.deliver)

    # Waiting.

    def until(self, holds, what, seconds=120.0):
        return Wait(holds, what, seconds)

    def tokens(self, client, count):
        return Wait(lambda: len(client.results) >= count, f"{client.request.id} has {count} results")

    def phase(self, rank, client, phase):
        def holds():
            return (task := self.task(rank, client)) and task.phase is phase

        return Wait(holds, f"{client.request.id} is {phase.name} on {rank.id}")

    def done(self, *clients, seconds=120.0):
        return Wait(lambda: all(client.end for client in clients or self.clients), "the requests have ended", seconds)

    def sleep(self, seconds):
        until = self.world.now + seconds
        return Wait(lambda: self.world.now >= until, f"{seconds} s have passed", seconds + 1)

    def probed(self, sender, receiver):
        return Wait(lambda: sender.id in self.rank_state(receiver).payload.pull_speeds, "the router knows the link")

    def settled(self):
        def holds():
            live = {rank.address: rank.scheduler.identity.boot_id for rank in self.ranks.values() if rank.alive}
            for registry in (router.dispatcher.registry for router in self.routers if router.alive):
                pooled = (rank for pools in registry.pools.values() for pool in pools for rank in pool.ranks)
                if {rank.address: rank.payload.boot_id for rank in pooled} != live:
                    return False
            return True

        return Wait(holds, "every router uses every live rank")

    def run(self, script):
        for wait in script:
            for rank in self.ranks.values():  # the script may have changed any of them
                if rank.alive:
                    rank.core.check_invariants()
            if wait is None:
                self.world.step()
            else:
                self.wait(wait)
        self.wait(Wait(self._at_rest, "nothing is held any more", 60))

    def wait(self, wait):
        deadline = self.world.now + wait.seconds
        while not wait.holds():
            assert self.world.now < deadline, f"waited {wait.seconds:g} virtual seconds in vain until {wait.what}"
            self.world.step()

    def _at_rest(self):
        for router in (router for router in self.routers if router.alive):
            ranks = router.dispatcher.registry.ranks.values()
            if router.dispatcher.request_states or any(
                rank.tasks or rank.reserved.slots or rank.reserved.pages for rank in ranks
            ):
                return False
        for rank in (rank for rank in self.ranks.values() if rank.alive):
            payload = rank.core.payload()
            if rank.scheduler.tasks or (payload.block_num, payload.running_request_num) != (payload.max_block_num, 0):
                return False
        return True


def scripted(script):
    """Makes a pytest test of a generator, whose first parameter gets the cluster."""

    @functools.wraps(script)
    def test(**arguments):
        cluster = Cluster()
        cluster.run(script(cluster, **arguments))

    signature = inspect.signature(script)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    del test.__wrapped__
    return test
