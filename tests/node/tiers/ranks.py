"""A real rank's model, cache and tiers in this process. Every job runs at once, on the test's own thread."""

import secrets
import socket

from msgspec import structs

from adapter.handoff import Fetch
from adapter.messages import Output, Started, Submit
from adapter.payload import Payload
from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from node.handoff.fetcher import Fetcher
from node.process.messages import Boot
from node.rank.boot.text import load
from node.rank.boot.tiers import open_tiers
from node.scheduling.lease import Lease
from node.settings import ModelSettings, RankSettings, TierSettings, WorkerSpec
from node.tiers.disk import Disk
from node.tiers.jobs import Load, Save

IDENTITY = Payload(
    splitwise_role=Role.MIXED,
    block_size=0,
    max_input_token_num=0,
    rank_id="rank",
    boot_id="",
    model="model",
    fingerprint="weights",
    layout="",
    card_id="",
)


class Rank:
    def __init__(self, checkpoint, folder, draft=None, **model):
        model = ModelSettings(kv_blocks=16, max_batch=1, max_batch_tokens=48, **model)
        settings, spec = RankSettings(model=model, tiers=TierSettings(folder=str(folder))), WorkerSpec(role=Role.MIXED)
        boot = Boot("rank", "model", str(checkpoint), spec, settings, "127.0.0.1", [], draft and str(draft))
        boot = structs.replace(boot, boot_id=secrets.token_hex(6), handoff_port=1)
        self.loaded = load(boot, structs.replace(IDENTITY, boot_id=boot.boot_id), lambda doing: None)
        self.scheduler, self.store = self.loaded.scheduler, self.loaded.store
        self.scheduler.speeds[Stage.PREFILL] = 100.0  # or so small a model might be quicker than its files
        self.tiers, self.memory = open_tiers(boot, self.loaded, settings.tiers)
        self._disk = Disk(settings.tiers, self.tiers.host.geometry, self.memory)
        self._fetcher = Fetcher(self.store, None, "auto")

    def generate(self, prompt, count=6):
        """The tokens, and how many of the prompt's were cached."""
        scheduler, lease = self.scheduler, Lease("", (), 0)
        scheduler.submit(Submit(secrets.token_hex(4), "", TextWork(prompt, count), TEXT_STAGES, b""), lease)
        while self._do_jobs() or scheduler.tasks:
            if step := scheduler.schedule():
                scheduler.complete(step, self.loaded.runner.run(step), 0.01)
        (started,) = (event for event in lease.events if isinstance(event, Started))
        return [event.result.id for event in lease.events if isinstance(event, Output)], started.cached_tokens

    def _do_jobs(self):
        self.tiers.advance(0)
        jobs, self.tiers.jobs = self.tiers.jobs, []
        for job in jobs:
            if isinstance(job, Save):
                self.memory.save(job, self._offer)
            elif isinstance(job, Load):
                self.memory.load(
                    job, lambda source, chunk, into: self._fetcher.copy(Fetch(b"", 0, source, chunk, into))
                )
            else:
                self._disk.run(job)
            assert not job.fault, job.problem
            self.tiers.done(job, 0)
        return jobs

    def _offer(self, chunk):
        return structs.replace(self.store.offer(chunk), shards=[self.store.shard])

    def close(self):
        for store in (self.store, self.memory._store):
            store.listener.shutdown(socket.SHUT_RDWR)
            store.listener.close()
