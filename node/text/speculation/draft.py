"""Proposes with a small model that has the target's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from adapter.hashes import PrefixHashes
from adapter.work import TextWork
from node.kernels.batch import Batch
from node.settings import ModelSettings, StartupError
from node.text.card import read_tokenizer
from node.text.graphs import with_graphs
from node.text.models.model import Model, load_model
from node.text.speculation.model_proposer import ModelProposer
from node.text.speculation.proposer import Stem
from node.text.step import Proposal, Row

# A family's base and chat models name a few reserved tokens differently. More than this share is another tokenizer.
MOST_DIFFERING = 0.02
RESTING_STEPS = 4  # after this many decode steps with no proposal, it stops computing prompts beside the target


class _Text:
    """A task's tokens, and how many of them the annex holds."""

    def __init__(self, work: TextWork, block_size: int) -> None:
        self.tokens = work.prompt + work.output
        self.hashes = PrefixHashes(work.cache_salt, block_size)
        self.computed = 0
        self.guesses: list[int] = []  # the proposals that were fed after those

    def extend(self, stem: Stem) -> None:
        self.tokens += stem.output[len(self.tokens) - len(stem.row.work.prompt) :]
        for guess, token in zip(self.guesses, self.tokens[self.computed : -1], strict=False):
            if guess != token:
                break
            self.computed += 1
        self.guesses = []


class DraftProposer(ModelProposer):
    """It computes a text only when it is wanted, so it costs nothing on a prefill rank or while the depth is 0.

    Its annex crosses no handoff. Each page is named by the hash of the tokens that it was computed for, and a page
    whose name is a task's own is not computed again.
    """

    name = "draft"

    def __init__(self, model: Model, settings: ModelSettings, vocab_size: int) -> None:
        """`vocab_size` is the target's. Either model's may be padded beyond the tokenizer's."""
        super().__init__(model.kernels, model.cache_layout, model.weight_bytes)
        self._model, self._settings, self._vocab_size = model, settings, vocab_size
        self._texts: dict[str, _Text] = {}
        self._names: dict[int, bytes] = {}  # by page
        self._idle_steps = RESTING_STEPS

    def start(self, target: Model, pages: int) -> None:
        super().start(target, pages)
        self._model = with_graphs(self._model, self.annex.cache, self._settings)

    def follow(self, rows: Sequence[Row], batch: Batch, hidden: Tensor | None) -> None:
        """While it is proposing, it computes prompts with the target, so that no stream stalls at its second token."""
        prompts = [row for row in rows if row.start < len(row.work.prompt)]
        self._idle_steps += len(prompts) < len(rows)
        if self._idle_steps < RESTING_STEPS:
            self._catch_up([(row, row.start + row.count) for row in prompts if row.decodes], wanted=False)

    def propose(self, stems: Sequence[Stem]) -> list[Proposal]:
        self._idle_steps = 0
        for stem in stems:
            self._text(stem.row).extend(stem)
        ready, hidden = self._catch_up([(stem.row, stem.position + 1) for stem in stems], wanted=True)
        proposals = {}
        if hidden is not None and ready:
            sampled = self._sample([stems[index] for index in ready], self._logits(hidden), self._feed)
            proposals = dict(zip(ready, sampled, strict=True))
        return [proposals.get(index) or Proposal([], []) for index in range(len(stems))]

    def release(self, task: str) -> None:
        self._texts.pop(task, None)

    def _text(self, row: Row) -> _Text:
        if row.task not in self._texts:
            self._texts[row.task] = _Text(row.work, self._settings.block_size)
        return self._texts[row.task]

    def _catch_up(self, goals: list[tuple[Row, int]], *, wanted: bool) -> tuple[list[int], Tensor | None]:
        """Computes each text up to its goal, as far as one step's tokens go.

        If `wanted`, it gives the indices of the goals that it reached, and their last hidden states.
        """
        size, budget = self._settings.block_size, max(self._settings.max_batch_tokens, len(goals))
        behind = []
        for index, (row, goal) in enumerate(goals):
            if goal <= self._model.context_length:
                text, table = self._text(row), row.tables[0]
                digests, block = text.hashes.extend(text.tokens), text.computed // size
                while (block + 1) * size < goal and self._names.get(table[block]) == digests[block]:
                    block += 1
                text.computed = min(max(text.computed, block * size), goal - 1)
                behind.append((goal - text.computed, index, text, table))
        rows, ready = [], []
        for missing, index, text, table in sorted(behind, key=lambda each: each[:2]):  # streams before long prompts
            if not (count := min(missing, budget)):
                break
            rows.append(self._row(text.tokens[text.computed : text.computed + count], text.computed, table))
            budget, first = budget - count, max(text.computed - self.max_depth, 0) // size
            text.computed += count
            self._names.update((table[at], text.hashes.digests[at]) for at in range(first, text.computed // size))
            if wanted and count == missing:
                ready.append(index)
        if not rows:
            return [], None
        batch = Batch(rows)
        return ready, self._model.forward(batch, self.annex.cache, batch.last_tokens[: len(ready)])

    def _reaches(self, stem: Stem, proposal: Proposal) -> bool:
        return stem.position + len(proposal.tokens) < self._model.context_length

    def _feed(self, _: list[int], growing: list[tuple[Stem, Proposal]]) -> Tensor:
        rows = []
        for stem, proposal in growing:
            self._texts[stem.row.task].guesses.append(proposal.tokens[-1])
            rows.append(self._row(proposal.tokens[-1:], stem.position + len(proposal.tokens), stem.row.tables[0]))
        return self._logits(self._model.forward(Batch(rows), self.annex.cache, range(len(rows))))

    def _row(self, tokens: list[int], start: int, table: list[int]) -> tuple[object, ...]:
        """For a batch. The pages that it will write lose their names."""
        size, known = self._settings.block_size, self._model.vocab_size
        for page in table[start // size : -(-(start + len(tokens)) // size)]:
            self._names.pop(page, None)
        return [token if token < known else 0 for token in tokens], start, *self.annex.tables(table)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self._vocab_size].contiguous()


def load_draft(path: Path, settings: ModelSettings, target: Model, target_tokenizer: str) -> DraftProposer:
    """`settings` are the draft's own."""
    model = load_model(path, settings, str(target.kernels.device))
    if not model.has_head:
        raise StartupError(f"{path} has no output head, so it can't propose tokens.")
    if model.cache_layout.states:
        raise StartupError(f"{path} has recurrent layers, and a draft model may have only attention.")
    _check_tokens(path, read_tokenizer(path, settings), target_tokenizer)
    return DraftProposer(model, settings, target.vocab_size)


def _check_tokens(path: Path, own: str, target: str) -> None:
    ours, theirs = ({n: piece for piece, n in Tokenizer.from_str(each).get_vocab().items()} for each in (own, target))
    differing = [number for number, piece in theirs.items() if ours.get(number) != piece]
    if len(differing) > MOST_DIFFERING * len(theirs):
        first = min(differing)
        raise StartupError(
            f"{path} has another tokenizer than the model: {len(differing):,} of {len(theirs):,} tokens differ. "
            f"Token {first} is {ours.get(first)!r}, not {theirs[first]!r}. Use a smaller model of the same family."
        )
