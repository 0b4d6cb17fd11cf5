"""Which picture a rank encodes next, and the embeddings that it keeps. Part of a scheduler, so it has no tensors."""

from collections.abc import Iterable
from typing import Any

from adapter.hashes import HintState, hint, picture_key
from adapter.messages import Reason, Started
from adapter.roles import Stage
from adapter.vision import PromptPicture, tokens_of
from adapter.work import TextWork
from node.scheduling.scheduler import Scheduler
from node.scheduling.speeds import update_speed
from node.scheduling.task import Task
from node.text.step import Embeddings, Row, RowResult, TextStep

MOST_PROCESSED = 4  # pictures that the processor may be ahead of the tower, since their pixels take much memory


class EmbeddingCache:
    """The least recently used go first. A task keeps its own reference, so it loses nothing."""

    def __init__(self, size: int) -> None:
        self._room = size  # in bytes
        self._entries: dict[bytes, Embeddings] = {}
        self._changes: dict[int, HintState] = {}

    def get(self, key: bytes) -> Embeddings | None:
        if found := self._entries.pop(key, None):
            self._entries[key] = found
        return found

    def put(self, key: bytes, embeddings: Embeddings) -> None:
        if self.get(key) is None:
            self._entries[key], self._changes[hint(key)] = embeddings, HintState.EVICTABLE
            self._room -= sum(map(len, embeddings))
        while self._room < 0:
            self._evict()

    def clear(self) -> None:
        while self._entries:
            self._evict()

    def _evict(self) -> None:
        key = next(iter(self._entries))
        self._room += sum(map(len, self._entries.pop(key)))
        self._changes[hint(key)] = HintState.EVICTED

    def hints(self) -> dict[int, HintState]:
        return dict.fromkeys(map(hint, self._entries), HintState.EVICTABLE)

    def take_hint_changes(self) -> dict[int, HintState]:
        changes, self._changes = self._changes, {}
        return changes


class PictureQueue:
    """A picture goes through the processor while its task is `preparing`, and then through the tower in a step."""

    def __init__(self, scheduler: Scheduler[Any, TextStep, RowResult], cache_bytes: int) -> None:
        self.cache = EmbeddingCache(cache_bytes)
        self._scheduler = scheduler
        self._held: dict[Task, dict[bytes, Embeddings]] = {}  # by digest
        self._begun: dict[Task, PromptPicture] = {}  # oldest first

    def held(self, task: Task, picture: PromptPicture) -> Embeddings:
        return self._held[task][picture.digest]

    def hold(self, task: Task, picture: PromptPicture, embeddings: Embeddings) -> None:
        self._held.setdefault(task, {})[picture.digest] = embeddings
        self.cache.put(_key(task, picture), embeddings)

    def release(self, task: Task) -> None:
        self._held.pop(task, None)
        self._end(task)

    def lacking(self, task: Task, after: int = 0) -> list[PromptPicture]:
        """The task's pictures that end after this many tokens and are still to be encoded. It holds the cached ones."""
        lacking = {}
        for picture in _work(task).pictures:
            if picture.end <= after or picture.digest in self._held.get(task, ()):
                continue
            if cached := self.cache.get(_key(task, picture)):
                self.hold(task, picture, cached)
                self._scheduler.count(self._scheduler.metrics.picture_hits, 1)
            else:
                lacking[picture.digest] = picture
        return list(lacking.values())

    def begin(self, wanted: Iterable[tuple[Task, list[PromptPicture]]]) -> None:
        """Has the processor start on what these tasks lack. Of tasks that lack one picture, only the first does."""
        for task, pictures in wanted:
            if task in self._begun or task.preparing or len(self._begun) >= MOST_PROCESSED:
                continue
            under_way = {_key(*each) for each in self._begun.items()}
            if picture := next((each for each in pictures if _key(task, each) not in under_way), None):
                self._begun[task] = task.preparation = picture
                self._scheduler.prepare(task)
                task.emit(Started(task.id, Stage.ENCODE))

    def has_begun(self, task: Task) -> bool:
        return task in self._begun

    @property
    def is_ready(self) -> bool:
        return any(not task.preparing for task in self._begun)

    def step(self) -> TextStep:
        """Only while it `is_ready`, and no step is in flight."""
        task = next(task for task in self._begun if not task.preparing)
        task.steps_in_flight += 1
        return TextStep([Row(task.id, _work(task), [], 0, [], last=False, encodes=self._begun[task])])

    def update(self, row: Row, result: RowResult, seconds: float) -> None:
        """The embeddings are kept even if their task has ended, since its client may well try again."""
        scheduler, picture = self._scheduler, row.encodes
        assert picture is not None
        self._end(task := scheduler.tasks[row.task])
        update_speed(scheduler.speeds, Stage.ENCODE, tokens_of([picture]) / seconds)
        scheduler.prompt_seconds += seconds
        scheduler.count(scheduler.metrics.encoded_pictures, 1)
        task.lease.payload_due = True
        if not result.error:
            self.hold(task, picture, result.embeddings)
        elif not task.ended:
            scheduler.give_back(task, Reason.INVALID, result.error)

    def predicted_seconds(self) -> float:
        """Of the step in flight, if it encodes. Attention makes a large picture slower for each token."""
        pictures = [row.encodes for step in self._scheduler.in_flight for row in step.rows[:1] if row.encodes]
        return 4 * tokens_of(pictures) / self._scheduler.speeds[Stage.ENCODE]

    def _end(self, task: Task) -> None:
        self._begun.pop(task, None)
        task.preparation = task.order.work


def check_pictures(work: TextWork) -> str | None:
    """What is wrong with the work's pictures, if anything."""
    fit = all(0 <= picture.start < picture.end <= len(work.prompt) for picture in work.pictures)
    return None if fit else "a picture lies outside the prompt"


def _work(task: Task) -> TextWork:
    assert isinstance(task.order.work, TextWork)
    return task.order.work


def _key(task: Task, picture: PromptPicture) -> bytes:
    return picture_key(_work(task).cache_salt, picture)
