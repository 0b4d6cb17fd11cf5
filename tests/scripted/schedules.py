"""Seeded random schedules. Replay one with `python -m tests.scripted.schedules SEED`, or run a range with two."""

import logging
import random
import sys
from contextlib import suppress

from adapter.handoff import Chunk
from adapter.messages import SetRole
from adapter.results import Preview
from adapter.roles import Role
from node.settings import TierSettings
from node.tiers.jobs import Fault
from router.dispatch.request_state import MAX_STRIKES
from router.request import Outcome, Refusal
from router.tenant import Tenant
from tests.scripted import toys
from tests.scripted.runtime import Cluster, parts

LAYOUTS = [
    ("prefill", "decode"),
    ("prefill", "prefill", "decode"),
    ("prefill", "decode", "decode"),
    ("mixed", "mixed"),
    ("prefill", "mixed", "decode"),
    ("encode", "denoise", "denoise", "vae"),
]
HOLDERS = [*[(1, 1)] * 8, (2, 1), (1, 3), (2, 2)]  # replicas and stripes; eleven choices, for the reason below

# A page is 1 KiB. The number of choices shares no factor with that of the caches or of the policies.
TIERS = [
    None,
    TierSettings(host_bytes=2**16),
    None,
    TierSettings(folder="shared"),
    None,
    TierSettings(host_bytes=2**20),
    None,
    TierSettings(host_bytes=2**15, folder="shared", folder_bytes=2**16),
    None,
]


class Schedule:
    """A few requests, and a few faults at random moments among them."""

    def __init__(self, seed):
        self.cache = toys.CACHES[seed % len(toys.CACHES)]
        self.speculate = list(toys.POLICIES)[seed % len(toys.POLICIES)]
        self.tiers = TIERS[seed % len(TIERS)]
        self.holders = HOLDERS[seed % len(HOLDERS)]
        self.rng = rng = random.Random(seed)
        self.cluster = Cluster(seed)
        self.roles = rng.choice(LAYOUTS)
        self.settings = {"split": rng.choice(["auto", "always", "always"]), "poll_interval": 0.25}
        self.heads = [[rng.randrange(50) for _ in range(rng.choice([8, 40, 70]))] for _ in range(2)]
        self.mishaps = 0  # messages still to be lost, repeated or delayed
        self.faults = 0

    def script(self):
        cluster, rng = self.cluster, self.rng
        sizes = {"blocks": rng.choice([52, 52, 80, 200]), "slots": rng.choice([2, 4, 8]), "depth": rng.choice([1, 2])}
        if rng.random() < 0.5:
            cluster.add_router(**self.settings)
        sizes |= {"cache": self.cache, "speculate": self.speculate, "tiers": self.tiers, "holders": self.holders}
        yield from cluster.start(*self.roles, **self.settings, **sizes)
        cluster.weather = self._weather
        faults = [self._kill, self._freeze, self._cut, self._drain, self._lose_router, self._break_step, self._swap]
        faults += [self._cancel, self._upset, self._lapse] * 3
        faults += [self._evict, self._evict, self._break_disk, self._damage, self._reset] * 2 * bool(self.tiers)
        actions = [self._request] * rng.randint(3, 10) + rng.choices(faults, k=rng.randint(1, 6))
        rng.shuffle(actions)
        for action in [self._request, *actions]:
            action()
            for _ in range(rng.choice([0, 3, 10, 40])):
                yield
        ended = cluster.until(
            lambda: all(client.end or not client.router.alive for client in cluster.clients), "every request ends", 300
        )
        yield ended
        self.mishaps = 0
        # Whatever the faults left in the prefix caches must be right too.
        yield cluster.settled()
        if self.tiers:
            yield cluster.sleep(0.3)
            for rank in cluster.ranks.values():
                self._evict(rank)
        for head in self.heads:
            self._request(head)
        yield ended
        yield cluster.sleep(0.01)  # a fault that was lying in wait may add a request
        yield ended
        for client in cluster.clients:
            self._judge(client)

    def _judge(self, client):
        assert client.output == client.expected()[: len(client.output)], f"{client.request.id} got a wrong output"
        previews = [result.index for result in client.results if isinstance(result, Preview)]
        assert previews == sorted(set(previews))
        if client.end and client.end.outcome is not Outcome.CANCELLED:
            unlucky = client.end.outcome is Outcome.FAILED and self.faults >= MAX_STRIKES
            assert client.right or unlucky, f"{client.request.id} ended with {client.end}"

    def _rank(self):
        return self.rng.choice(list(self.cluster.ranks.values()))

    def _request(self, head=None):
        cluster, rng = self.cluster, self.rng
        model = "image" if "vae" in self.roles else "text"
        routers = [router for router in cluster.routers if router.alive and model in router.dispatcher.registry.models]
        if not routers:
            return
        router = rng.choice(routers)
        # A router that has only just started refuses what it has no route for.
        with suppress(Refusal):
            if model == "image":
                extras = {"previews": rng.randrange(3), "image": rng.choice([None, b""])}
                size, steps = rng.choice([64, 128]), rng.randint(1, 25)
                cluster.draw(size=size, steps=steps, seed=rng.randrange(99), router=router, **extras)
            else:
                earlier = rng.choice(cluster.clients) if cluster.clients and not head and rng.random() < 0.3 else None
                turn = earlier and (earlier.work.prompt + [token.id for token in earlier.output])[:85]
                prompt = (head or turn or rng.choice(self.heads)) + [
                    rng.randrange(50) for _ in range(rng.randrange(12))
                ]
                extras = {"stop_tokens": rng.choice([[], [], [7]]), "grammar": rng.choice([None, None, "any", "slow"])}
                length = rng.choice([1, 2, 5, 20, 20, 110])
                extras["tenant"] = Tenant(rng.choice("ab"))
                cluster.submit_batch(
                    [prompt] * rng.choice([1, 1, 1, 1, 3]),
                    length,
                    seed=rng.randrange(99),
                    priority=rng.randrange(2),
                    router=router,
                    **extras,
                )

    def _weather(self, envelope, seconds):
        if not self.mishaps or self.rng.random() > (0.3 if len(parts(envelope.message)) > 1 else 0.15):
            return [seconds]
        self.mishaps -= 1
        late = self.rng.choice([0.005, 0.05, 0.3, 4, 12])
        return self.rng.choice([[], [late], [late], [seconds, late]])

    def _upset(self):
        self.mishaps += self.rng.randint(1, 2)

    def _cancel(self):
        self.rng.choice(self.cluster.clients[-3:]).cancel()

    def _kill(self, rank=None):
        rank = rank or self._rank()
        self.faults += 1
        rank.kill()
        self.cluster.world.after(self.rng.choice([0, 0.01, 2]), lambda: self.cluster.restart(rank))

    def _freeze(self):
        rank = self._rank()
        self.faults += 1
        rank.freeze()
        self.cluster.world.after(self.rng.choice([0.1, 1, 5, 12]), rank.thaw)

    def _cut(self):
        self.faults += 1
        self.cluster.partition(self._rank(), self.rng.choice([self._rank(), self.cluster.router]))
        self.cluster.world.after(self.rng.choice([0.02, 1, 6, 12]), self.cluster.cut.clear)

    def _drain(self):
        rank = self._rank()
        rank.handle(rank.core.drain)
        rank.after(grace := self.rng.choice([0.01, 0.2]), rank.core.evict)
        self.cluster.world.after(grace + 0.01, lambda: self._kill(rank))

    def _lapse(self):
        """A last chunk is slow on its way, and meanwhile one of its sender's leases runs out."""
        cluster, rng = self.cluster, self.rng

        def on_catch(trap):
            sender = cluster.world.processes[trap.envelope.sender]
            rng.choice(list(sender.core.leases.values())).expires = 0
            sender.after(0, sender.tick)
            cluster.world.after(0.001, self._request)
            cluster.world.after(rng.choice([0.05, 0.2]), trap.deliver)

        self.faults += 1
        cluster.hold_next(Chunk, lambda chunk: chunk.last).on_catch = on_catch

    def _lose_router(self):
        self.cluster.router.kill()
        self.cluster.add_router(**self.settings)

    def _break_step(self):
        device = self._rank().device
        self.faults += 1

        def fail(step):
            device.before_step = lambda step: None
            raise MemoryError

        device.before_step = fail

    def _evict(self, rank=None):
        """Other texts pass through a rank's cache, and overwrite all that no task holds."""
        rank = rank or self._rank()

        def overwrite():
            for pool in rank.scheduler.replicas.pools:
                for block in [pool.allocate(free, stripe) for stripe, free in enumerate(pool.free_by_stripe)]:
                    for page in block.pages:
                        rank.device.write(page, ["another text"] * toys.BLOCK_SIZE)
                    pool.free(block)

        if rank.tiers:
            rank.handle(overwrite)

    def _break_disk(self):
        disk, (trouble, how) = self.cluster.disks["shared"], self.rng.choice([("hangs", True), ("refuses", Fault.FULL)])
        setattr(disk, trouble, how)
        self.cluster.world.after(self.rng.choice([0.1, 2, 8]), lambda: setattr(disk, trouble, None))

    def _damage(self):
        files = self.cluster.disks["shared"].files
        for path in self.rng.sample(list(files), len(files) // 8):
            files[path].pages = None
            if self.rng.random() < 0.5:
                del files[path]

    def _reset(self):
        rank = self._rank()
        rank.handle(rank.core.reset_prefix_cache)

    def _swap(self):
        """A text rank changes its role."""
        router = self.cluster.router
        ranks = [rank for rank in router.dispatcher.registry.ranks.values() if rank.ready]
        if len(ranks) == len(self.roles) and "vae" not in self.roles:
            rank = self.rng.choice(ranks)
            router.handle(lambda: router.dispatcher.tracker.order(rank, SetRole(Role.MIXED)))


def run(seed):
    schedule = Schedule(seed)
    try:
        schedule.cluster.run(schedule.script())
    except Exception as error:
        error.add_note(f"Replay it with: python -m tests.scripted.schedules {seed}")
        raise


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else int(sys.argv[1]) + 1)
    logging.basicConfig(level=logging.DEBUG if len(seeds) == 1 else logging.ERROR)
    for seed in seeds:
        run(seed)
    print(f"{len(seeds)} schedules passed")
