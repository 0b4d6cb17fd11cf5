"""Admission: how a text task gets its slot and its blocks, and what it waits for until then."""

from collections.abc import Callable, Iterable
from typing import Protocol

from adapter.messages import Offered, Reason, Started, Submit
from adapter.payload import Payload
from adapter.roles import Stage
from adapter.work import TextWork
from node.cache.block import Block, Key
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase
from node.text.replicas import Replicas
from node.text.step import RowResult, TextStep
from node.text.task import TextTask

_VALID_STAGES = ((), (Stage.PREFILL,), (Stage.DECODE,), (Stage.PREFILL, Stage.DECODE))


def check_order(order: Submit, identity: Payload) -> str | None:
    """Why a rank like this one could never admit the order, if so."""
    work = order.work
    if not isinstance(work, TextWork) or order.stages not in _VALID_STAGES:
        return "this rank serves a text model"
    if len(work.output) >= work.max_tokens:
        return f"the output already has {len(work.output)} of its {work.max_tokens} tokens"
    if not order.stages:
        return None  # it holds only blocks that are cached already
    if (work.pictures or order.pulls_pictures) and not identity.processor:
        return "this rank takes no pictures"
    if order.stages == (Stage.DECODE,) and order.source is None:
        return "a task that only decodes needs a rank to pull its prompt from"
    tokens = len(work.prompt) + (work.max_tokens - 1 if Stage.DECODE in order.stages else len(work.output))
    limit = min(identity.max_input_token_num, identity.max_block_num * identity.block_size)
    return f"the request needs room for {tokens} tokens, and this rank has {limit}" if tokens > limit else None


class Restorer(Protocol):
    """Brings prefixes back from the tiers below the cache."""

    def takes(self, task: TextTask) -> bool:
        """Whether the task must wait for its prefix. One that is then `PULLING` comes back through `resume`."""

    def is_saving_for(self, task: TextTask) -> bool:
        """Whether the task must wait a moment, since it would evict blocks that are being saved."""

    def forget(self, task: TextTask) -> None: ...


class Admission:
    """A task gets its slot and its blocks together or not at all, and only here.

    A task that starts on this rank queues for them. Either end of a handoff gets them at once or is refused: if it
    queued, two full ranks that each held blocks for the other would deadlock.
    """

    def __init__(
        self,
        scheduler: Scheduler[TextTask, TextStep, RowResult],
        replicas: Replicas,
        can_start: Callable[[TextTask, int], bool],
    ) -> None:
        """`can_start` says whether a task has all that it needs, apart from room, to prefill from a position."""
        self.restorer: Restorer | None = None
        self._scheduler, self._replicas, self._can_start = scheduler, replicas, can_start

    # New tasks.

    def add(self, task: TextTask) -> bool:
        """Moves a new task to its first phase. False if the rank must refuse it."""
        order = task.order
        if order.max_backlog is not None and self.backlog(without=task) > order.max_backlog:
            return False
        if order.stages and task.work.lora:
            task.lora = self._scheduler.loras.hold(task.work.lora)
            if task.lora is None:
                return False
        if order.source is None and order.stages:
            self.enqueue(task)
            self.is_restoring(task)  # starts the restore now, so that the prefix comes while the task queues
        elif order.source and order.pulls_pictures:
            task.enter(Phase.PULLING)  # embeddings need no blocks, so it queues once it has them
        elif not self._admit_handoff(task):
            return False
        elif order.source:
            task.enter(Phase.PULLING)
        elif self.restorer:  # it only offers a prefix, some of which may be in a tier
            task.enter(Phase.PULLING)
            if not self.restorer.takes(task):
                self.resume(task)
        else:
            _offer(task)
        return True

    def backlog(self, without: TextTask | None = None) -> int:
        """Prompt tokens to compute, for each replica. Until a task runs, its cache hit is the router's estimate."""
        backlog = 0
        for task in self._scheduler.live_tasks():
            if task.prefills and task is not without:
                done = task.order.cached if task.phase in (Phase.WAITING, Phase.PULLING) else task.num_computed
                backlog += max(task.prefill_length - done, 0)
        return -(-backlog // self._scheduler.identity.replicas)

    # The queue.

    def enqueue(self, task: TextTask) -> None:
        self._scheduler.enqueue(task)
        self._replicas.place(task)  # what it must restore or encode meanwhile depends on that replica's cache

    def ready_from(self, task: TextTask, prefilling: Iterable[TextTask]) -> int | None:
        """The cache hit from which a waiting task should prefill now, or None if it waits for more than room."""
        if task.preparing:
            return None
        self._replicas.place(task)
        hit = task.cache_hit()
        if any(other.will_cache_more_of(task, hit) for other in prefilling):
            return None
        if self.restorer and (self.restorer.takes(task) or self.restorer.is_saving_for(task)):
            return None
        return hit if self._can_start(task, hit) else None

    def start_prefill(self, task: TextTask, hit: int) -> bool:
        """False if there is no room."""
        scheduler, cache = self._scheduler, task.cache
        if not self._admit(task, hit, task.admission_tokens):
            return False
        scheduler.waiting.pop(task.id, None)
        if not cache.resumes_anywhere:
            shared = [cache.shared_prefix(task.prefill_length), *map(task.common_prefix, scheduler.waiting.values())]
            cache.plan_checkpoints(hit, task.prefill_length, shared)
        task.enter(Phase.RUNNING)
        task.emit(Started(task.id, Stage.PREFILL, hit))
        if task.order.hands_off:
            task.emit(Offered(task.id))  # the decode rank pulls each chunk as soon as it is computed
        scheduler.count(scheduler.metrics.cache_queries, task.prefill_length)
        scheduler.count(scheduler.metrics.cache_hits, hit)
        return True

    # Prefixes that come from a tier or from another rank.

    def is_restoring(self, task: TextTask) -> bool:
        """Whether its prefix is on its way from a tier. Asking starts the restore, if one is worth it."""
        return self.restorer is not None and self.restorer.takes(task)

    def admit_restore(self, task: TextTask, hit: int) -> dict[Key, Block] | None:
        """Gives the task a slot, and blocks for what the cache lacks to resume at `hit`, if there is room."""
        scheduler = self._scheduler
        task.cache.release()
        task.num_computed = task.num_scheduled = 0
        if task.id not in scheduler.admitted and not scheduler.free_slots:
            return None
        blocks = task.cache.admit_restore(hit, scheduler.identity.pages_for(task.admission_tokens) * task.prefills)
        if blocks is not None and task.id in scheduler.waiting:
            scheduler.admitted[task.id] = scheduler.waiting.pop(task.id)
            task.enter(Phase.PULLING)
        return blocks

    def resume(self, task: TextTask) -> None:
        """What it pulled is in the prefix cache now, so the task starts like any other, from the longest hit."""
        task.cache.release()
        del self._scheduler.admitted[task.id]
        if task.prefills:
            hit = task.cache_hit()
            if not (self._can_start(task, hit) and self.start_prefill(task, hit)):
                self.enqueue(task)
        elif self._admit_handoff(task):
            _offer(task)
        else:
            self._scheduler.give_back(task, Reason.REFUSED)

    # Slots and blocks.

    def _admit_handoff(self, task: TextTask) -> bool:
        """The receiver gets room for all that it pulls. A task that only offers a prefix holds just what is cached."""
        self._replicas.place(task, pulls=task.order.source is not None)
        if task.order.source:
            hit = task.cache.shared_prefix(task.max_cached_tokens)
            return self._admit(task, hit, task.admission_tokens, pulls=True)
        return self._admit(task, task.cache_hit(), 0)

    def _admit(self, task: TextTask, hit: int, tokens: int, *, pulls: bool = False) -> bool:
        """Gives the task a slot, its cached prefix, and room for `tokens` in all, if there is room."""
        if not self._scheduler.free_slots or not task.cache.admit(hit, tokens, pulls=pulls):
            return False
        self._scheduler.admitted[task.id] = task
        task.num_computed = task.num_scheduled = 0 if pulls else hit
        return True

    def release(self, task: TextTask) -> None:
        task.cache.release()
        if self.restorer:
            self.restorer.forget(task)


def _offer(task: TextTask) -> None:
    task.enter(Phase.HOLDING)
    task.emit(Offered(task.id))
