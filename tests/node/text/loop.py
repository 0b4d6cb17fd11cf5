"""Runs works through a rank's own scheduler and step loop, on this thread and with no sockets."""

import contextlib
import functools
import threading
from dataclasses import dataclass, field

import torch
from msgspec import structs

from adapter.messages import Claim, Dispatch, Output, Returned, Submit
from adapter.payload import Payload
from adapter.results import Result, Token
from adapter.roles import Role, Stage
from adapter.work import TextWork
from node.rank.boot.text import describe_cache
from node.rank.core import RankCore
from node.rank.locked_core import LockedCore
from node.rank.step_loop import StepLoop
from node.text.runner import TextRunner
from node.text.scheduler import TextScheduler
from node.text.speculation.policy import DepthPolicy
from node.text.vision_scheduler import VisionScheduler
from tests.scripted.toys import Reckless


@dataclass
class Answer:
    tokens: list[Token] = field(default_factory=list)
    others: list[Result] = field(default_factory=list)  # prompt scores and embeddings
    returned: Returned | None = None

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class _Idle(Exception):
    pass


class _EndsWhenIdle(threading.Event):
    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def wait(self, timeout=None):
        if not self._scheduler.tasks:
            raise _Idle
        assert super().wait(60), "a task is stuck"


def serve(runner: TextRunner, *works: TextWork, slots: int = 64, step_tokens: int = 512, speeds=None) -> list[Answer]:
    """Returns when the loop has nothing left to do, by which time every block must be free again.

    If the runner has a proposer, all that it proposes is verified. Given the rank's `speeds`, the real policy decides.
    """
    identity = Payload(
        splitwise_role=Role.MIXED,
        block_size=0,
        max_block_num=0,
        max_input_token_num=0,
        **dict.fromkeys(["rank_id", "boot_id", "model", "fingerprint", "layout", "card_id"], "test"),
    )
    proposer, kind = runner.proposer, DepthPolicy if speeds else Reckless
    policy = proposer and kind(proposer.max_depth, runs_model=proposer.runs_model)
    speeds = speeds or {Stage.PREFILL: 1.0, Stage.DECODE: 1.0}
    make = TextScheduler
    if runner.pictures:
        identity, speeds = structs.replace(identity, processor="test"), speeds | {Stage.ENCODE: 1.0}
        bidirectional = any(runner.pictures.format.wiring.bidirectional)
        make = functools.partial(VisionScheduler, cache_bytes=2**20, bidirectional=bidirectional)
    scheduler = make(describe_cache(identity, runner), slots, speeds, step_tokens, policy=policy)
    locked = LockedCore(RankCore(scheduler), runner.prepare)
    locked.changed = _EndsWhenIdle(scheduler)
    with locked.acquire() as (core, now):
        core.on_claim((), "", Claim(), now)
        orders = [Submit(str(i), str(i), work, work.stages, b"") for i, work in enumerate(works)]
        core.on_dispatch((), Dispatch("", next(iter(core.leases)), 1, orders), now)
        while scheduler.to_prepare:
            task = scheduler.to_prepare.pop()
            runner.prepare(task.id, task.work).result()
            scheduler.prepared(task, None)
    with contextlib.suppress(_Idle):
        StepLoop(locked, runner).run()
    assert (scheduler.tasks, scheduler.replicas.pools[0].num_free, locked.step_began) == (
        {},
        len(runner.cache.pages),
        None,
    )

    answers = [Answer() for _ in works]
    for event in (event for _, reply in locked.replies.take() for event in reply.report.events):
        if isinstance(event, Output) and isinstance(event.result, Token):
            answers[int(event.task)].tokens.append(event.result)
        elif isinstance(event, Output):
            answers[int(event.task)].others.append(event.result)
        elif isinstance(event, Returned):
            answers[int(event.task)].returned = event
    return answers


def watch(runner, fail_launch=None, fail_collect=None):
    """Notes launches as "(" and collections as ")". Those with the given numbers run out of memory."""
    launch, trace = runner.launch, []

    def watched(step):
        number, collect = trace.count("("), launch(step)
        trace.append("(")
        if number == fail_launch:
            raise torch.OutOfMemoryError("no room")

        def collected():
            trace.append(")")
            if number == fail_collect:
                raise torch.OutOfMemoryError("no room")
            return collect()

        return collected

    runner.launch = watched
    return trace


def ids(answers):
    assert [answer.returned for answer in answers if answer.returned] == []
    return [answer.ids for answer in answers]
