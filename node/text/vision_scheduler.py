"""The text scheduler of a rank that takes pictures.

A task waits until it has the embeddings of every picture beyond its cached prefix. It pulls them from an encode rank,
finds them in this rank's cache, or has them encoded here, in steps of their own.
"""

from collections.abc import Container, Sequence
from itertools import groupby
from typing import Any

from msgspec import structs

from adapter.handoff import Chunk
from adapter.hashes import HintState
from adapter.messages import Submit
from adapter.payload import Payload
from adapter.roles import Stage
from adapter.vision import PromptPicture, tokens_of
from adapter.work import TextWork
from node.scheduling.turns import Turns
from node.text.scheduler import TextScheduler
from node.text.step import Embeddings, Row, RowResult, TextStep
from node.text.task import TextTask
from node.text.vision.queue import PictureQueue, check_pictures


class VisionScheduler(TextScheduler):
    def __init__(
        self, *arguments: Any, cache_bytes: int, bidirectional: bool, text_only: Container[str] = (), **options: Any
    ) -> None:
        """If a run of slots is `bidirectional`, its first token depends on its last, so no chunk ends inside it.

        The adapters in `text_only` change the tower too, which has no room for any.
        """
        super().__init__(*arguments, **options)
        self._pictures, self._bidirectional = PictureQueue(self, cache_bytes), bidirectional
        self._text_only = text_only
        self._picture_turns = Turns()
        self._pulled: dict[TextTask, dict[int, Embeddings]] = {}  # unconfirmed, by where each picture ends
        self._text_seconds = 0.0  # for which prompts may go on before the next picture

    def _validate(self, order: Submit) -> str | None:
        work = order.work
        if (problem := super()._validate(order)) or not isinstance(work, TextWork):
            return problem
        if problem := check_pictures(work):
            return problem
        if work.pictures and work.lora in self._text_only:
            return "this adapter changes the vision tower, so it takes no pictures; merge it into its base"
        longest = max(map(len, self._runs(work)), default=0)
        if Stage.PREFILL in order.stages and longest > self._step_tokens:
            return f"a picture's {longest} tokens need one step, and --max-batch-tokens is {self._step_tokens}"
        return None

    def _free(self, task: TextTask) -> None:
        super()._free(task)
        self._pictures.release(task)
        self._pulled.pop(task, None)

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self._pictures.cache.clear()

    # Scheduling.

    def _schedule(self) -> TextStep | None:
        """After a picture comes at least one text step, and more while they have prompts, for as long as it took."""
        # A picture inside a prefix that comes back from a tier needs no encoding.
        tasks = [task for task in self._with_pictures() if not self.admission.is_restoring(task)]
        self._pictures.begin((task, self._lacking(task)) for task in self._picture_turns.order(tasks))
        if self.in_flight and self.in_flight[0].rows[0].encodes:
            return None
        ready = self._pictures.is_ready
        if (not ready or self._text_seconds > 0) and (step := super()._schedule()):
            return step
        return self._pictures.step() if ready and not self.in_flight else None

    def _with_pictures(self) -> list[TextTask]:
        return [task for task in self.waiting.values() if task.work.pictures]

    def _lacking(self, task: TextTask) -> list[PromptPicture]:
        return self._pictures.lacking(task, task.cache_hit())

    def _can_start(self, task: TextTask, hit: int) -> bool:
        return not self._pictures.has_begun(task) and not self._pictures.lacking(task, hit)

    def _chunk(self, task: TextTask, count: int, *, first: bool) -> int:
        """A step's first chunk may go past the budget, or short steps would never let a picture through."""
        start, end = task.num_scheduled, task.num_scheduled + count
        for run in self._runs(task.work) if count > 0 else ():
            if run.start < end < run.stop:
                return run.stop - start if first and run.start <= start else max(run.start - start, 0)
        return count

    def _runs(self, work: TextWork) -> list[range]:
        """Those that can't be cut."""
        runs = []
        for picture in work.pictures if self._bidirectional else ():
            start = picture.start
            for token, same in groupby(work.prompt[picture.start : picture.end]):
                run = range(start, start := start + len(list(same)))
                runs += [run] * (token == work.prompt[picture.start])
        return runs

    def _row(self, task: TextTask, count: int) -> Row:
        row = super()._row(task, count)
        if row.start < len(task.work.prompt):
            shown = (each for each in task.work.pictures if each.start < row.start + count and each.end > row.start)
            row.pictures = [(picture, self._pictures.held(task, picture)) for picture in shown]
            if row.last:
                self._pictures.release(task)
        return row

    def _update(self, step: TextStep, results: Sequence[RowResult], seconds: float) -> None:
        if (row := step.rows[0]).encodes:
            self._text_seconds = seconds
            self._picture_turns.served(self.tasks[row.task])
            return self._pictures.update(row, results[0], seconds)
        self._text_seconds = self._text_seconds - seconds if self._pacing.is_prompt(step.rows[-1]) else 0.0
        super()._update(step, results, seconds)

    # The handoff from an encode rank.

    def pages_to_pull(self, task: TextTask) -> tuple[int, list[int]]:
        return (0, []) if task.order.pulls_pictures else super().pages_to_pull(task)

    def destination(self, task: TextTask, chunk: Chunk) -> list[int] | None:
        if not task.order.pulls_pictures:
            return super().destination(task, chunk)
        if not chunk.stage_output or all(picture.end != chunk.tokens for picture in task.work.pictures):
            return None
        self._pulled.setdefault(task, {}).setdefault(chunk.tokens, []).append(chunk.stage_output)
        return []

    def pulled(self, task: TextTask, last: Chunk) -> None:
        if not task.order.pulls_pictures:
            return super().pulled(task, last)
        pulled = self._pulled.pop(task)
        for picture in task.work.pictures:
            if picture.end in pulled:
                self._pictures.hold(task, picture, pulled[picture.end])
        self.admission.enqueue(task)

    # Accounts.

    def predicted_seconds(self) -> float:
        return super().predicted_seconds() + self._pictures.predicted_seconds()

    def hints(self) -> dict[int, HintState]:
        return super().hints() | self._pictures.cache.hints()

    def take_hint_changes(self) -> dict[int, HintState]:
        return super().take_hint_changes() | self._pictures.cache.take_hint_changes()

    def _load(self) -> Payload:
        payload = super()._load()
        lacking = {picture.digest: picture for task in self._with_pictures() for picture in self._lacking(task)}
        return structs.replace(payload, backlog=payload.backlog | {Stage.ENCODE: tokens_of(lacking.values())})
