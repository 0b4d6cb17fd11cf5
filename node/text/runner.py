"""Runs the text scheduler's steps: feeds rows to the model, then samples, scores or embeds."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from adapter.results import Embedding, Token
from adapter.vision import PromptPicture
from adapter.work import TextWork
from node.kernels.batch import Batch, DeviceTokens
from node.kernels.device import download, is_idle, upload, upload_indices
from node.settings import ModelSettings
from node.text.card import read_card
from node.text.loading import LoadedModel
from node.text.models.decoder import Decoder
from node.text.models.execution import summarize
from node.text.pipeline import Pipelined
from node.text.sampling.logprobs import SCORED_AT_ONCE, queue_scores
from node.text.sampling.output import Draw
from node.text.sampling.placeholders import fill_placeholders
from node.text.sampling.step_sampler import StepSampler
from node.text.speculation.proposer import Proposer, Stem
from node.text.step import NOT_FINITE, Cutoff, Proposal, Row, RowResult, TextStep
from node.text.vision.runner import PictureRunner
from node.weights.formats.choice import read_config

Finish = Callable[[], object]  # waits for some of a step's work, and fills in its rows' results


class _InputRow(Struct):
    """A row that goes to the model."""

    row: Row
    tokens: list[int]
    draw: Draw | None
    result: RowResult


class _Scoring(Struct):
    """The prompt tokens that follow those of a row, each to be scored beside the `top` likeliest."""

    targets: list[int]
    top: int
    result: RowResult


class _Readout:
    """What a step makes of its tokens' final hidden states: it samples from some, embeds some and scores some."""

    def __init__(self, fed: list[_InputRow], batch: Batch) -> None:
        self.draws: list[Draw] = []
        self.embedded: list[RowResult] = []
        self.scorings: list[_Scoring] = []
        to_sample: list[int] = []
        to_embed: list[int] = []
        to_score: list[int] = []
        for item, (first, length, start, _, _) in zip(fed, batch.spans, strict=True):
            work = item.row.work
            if item.draw is not None:
                self.draws.append(item.draw)
                to_sample += range(first + length - 1 - item.row.proposed, first + length)
            elif item.row.last:
                self.embedded.append(item.result)
                to_embed.append(first + length - 1)
            if work.prompt_logprobs is not None and (targets := work.prompt[start + 1 : start + length + 1]):
                self.scorings.append(_Scoring(targets, work.prompt_logprobs, item.result))
                to_score += range(first, first + len(targets))
        self.wanted = to_sample + to_embed + to_score  # indices in the batch
        self.counts = [len(to_sample), len(to_embed), len(to_score)]
        self.only_samples = len(batch) == len(to_sample) == len(self.wanted)  # from every token, as in decode


class TextRunner:
    """One thread calls everything but `prepare`.

    A row that gets an error may not have written its keys and values, so its blocks must not enter the prefix cache.
    """

    def __init__(
        self, folder: Path, settings: ModelSettings, loaded: LoadedModel, pictures: PictureRunner | None = None
    ) -> None:
        self.model, self.cache, self.proposer = loaded
        self.pictures = pictures
        self.card = read_card(folder, read_config(folder), settings, self.model)
        self.summary = summarize(self.model)
        self._sampler = StepSampler(self.card, self.model.kernels)
        # Tokens are sampled on the device, and stay there for the next step.
        self._on_device = self.cache.device.type != "cpu" or self.model.kernels.recordable
        self._stages = self.model.part.sharding.pp

    @property
    def max_in_flight(self) -> int:
        return self._stages if self._stages > 1 else 2 if self._on_device else 1

    def overlaps(self, step: TextStep) -> bool:
        """Whether to launch the step before the previous one is collected. Results that are ready go out first."""
        return self._stages > 1 or not (step.waits or is_idle(self.cache.device))

    def prepare(self, task: str, what: TextWork | PromptPicture) -> Future[Any]:
        """What a task must wait for before its next row: its grammar, or a picture. It fails with words for clients."""
        if isinstance(what, TextWork):
            return self._sampler.prepare(task, what)
        assert self.pictures
        return self.pictures.prepare(task, what)

    def index_vocabulary(self) -> None:
        """Does what would otherwise stall every stream when the first grammar comes."""
        with suppress(ValueError):  # requests with a grammar get the message
            _ = self._sampler.grammars.tokenizer

    def release(self, task: str) -> None:
        """Call it after the task's last step has run, since a row sets its task up again."""
        self._sampler.release(task)
        if self.pictures:
            self.pictures.release(task)
        if self.proposer:
            self.proposer.release(task)

    def run(self, step: TextStep) -> list[RowResult]:
        return self.launch(step)()

    @torch.inference_mode()
    def launch(self, step: TextStep) -> Callable[[], list[RowResult]]:
        """Queues the step on the device, and never waits for it. The returned function does, and gives the results."""
        if self.pictures and step.rows[0].encodes:
            return self.pictures.launch(step)
        results = [RowResult() for _ in step.rows]
        fed, late = [], []
        for row, result in zip(step.rows, results, strict=True):
            if row.samples_only:
                late.append(self._sampler.take_late(row, result))
                continue
            try:
                self._check(row)
                fed.append(_InputRow(row, *self._sampler.admit(row, result), result))
            except ValueError as error:
                result.error = str(error)
        finishes = self._feed(fed) if fed else []
        if late:
            sample = partial(self._sample_late, late)
            # A launch that raised now would free pages that a pipeline's later stages are still writing.
            finishes.append(sample() if self._stages == 1 else lambda: sample()())

        def collect() -> list[RowResult]:
            with torch.inference_mode():
                for finish in finishes:
                    finish()
                if self.proposer:
                    self._propose(self.proposer, fed, step.cutoff)
            return results

        return collect

    def _sample_late(self, late: list[tuple[Draw, Tensor]]) -> Finish:
        draws, logits = zip(*late, strict=True)
        return self._sampler.sample(torch.cat(logits), draws, on_device=self._on_device)

    def _propose(self, proposer: Proposer, fed: list[_InputRow], cutoff: Cutoff) -> None:
        began, end, stems, results = time.perf_counter(), 0, list[Stem](), list[RowResult]()
        for item in fed:
            row, result, end = item.row, item.result, end + len(item.tokens)
            if row.depth and item.draw and isinstance(result.value, Token):
                stems.append(Stem(row, item.draw.output.tokens, end - 1 - row.proposed + len(result.accepted), cutoff))
                results.append(result)
        if not stems:
            return
        proposals, vocabulary = proposer.propose(stems), range(self.card.vocab_size)
        seconds = (time.perf_counter() - began) / len(stems)
        for result, proposal in zip(results, proposals, strict=True):
            result.propose_seconds = seconds
            if tokens := list(takewhile(vocabulary.__contains__, proposal.tokens)):
                result.proposal = Proposal(tokens, proposal.confidences[: len(tokens)])

    def _check(self, row: Row) -> None:
        work, card, end = row.work, self.card, row.start + row.count
        if end > card.context_length:
            raise ValueError(f"The sequence has {end} tokens, but the context holds {card.context_length}.")
        if work.embed and not card.embedding_size:
            raise ValueError("This checkpoint's embedding is not its last token's, which is all that Baton gives.")
        if not card.generates and (not work.embed or work.prompt_logprobs is not None):
            raise ValueError("This checkpoint has no output head. Use /v1/embeddings.")
        if self.pictures:
            self.pictures.format.check(row)
        if row.tokens and not 0 <= min(row.tokens) <= max(row.tokens) < card.vocab_size:
            stray = next(token for token in row.tokens if not 0 <= token < card.vocab_size)
            raise ValueError(f"The input holds token {stray}, but this model's run from 0 to {card.vocab_size - 1}.")

    def _batch_of(self, fed: list[_InputRow]) -> Batch:
        rows = ((item.tokens, item.row.start, *item.row.tables) for item in fed)
        batch = Batch(rows, [item.row.states for item in fed])
        batch.loras = [item.row.lora for item in fed]
        if self.pictures and any(item.row.work.pictures for item in fed):
            kernels = self.model.kernels
            self.pictures.format.add_to(batch, [item.row for item in fed], kernels.device, kernels.activation_dtype)
        return batch

    def _feed(self, fed: list[_InputRow]) -> list[Finish]:
        batch = self._batch_of(fed)
        readout = _Readout(fed, batch)
        reads_hidden = self.proposer is not None and self.proposer.reads_hidden  # of every token
        if readout.only_samples and isinstance(self.model, Decoder) and not (self._on_device or reads_hidden):
            logits = self.model.decode(batch, self.cache)
            self._show_proposer(fed, batch, None)
            return [self._sampler.sample(logits, readout.draws, on_device=False)]

        if (picks := self._sampler.picks) is not None and min(batch.tokens) < 0:
            batch.tokens = DeviceTokens(fill_placeholders(upload_indices(batch.tokens, picks.device), picks))

        def read(hidden: Tensor) -> list[Finish]:
            self._show_proposer(fed, batch, hidden if reads_hidden else None)
            return self._read(
                hidden[upload_indices(readout.wanted, hidden.device)] if reads_hidden else hidden, readout
            )

        call = batch, self.cache, range(len(batch)) if reads_hidden else readout.wanted
        if self._stages == 1:
            return read(self.model.forward(*call))
        # The head is on the first pipeline stage, which launches other steps until this one comes back to it.
        arrival = cast(Pipelined, self.model).start(*call)
        return [lambda: [finish() for finish in read(arrival())]]

    def _read(self, hidden: Tensor, readout: _Readout) -> list[Finish]:
        """`hidden` has a row for each wanted token. Any columns beyond the model's width are for the proposer."""
        sampled, embeddings, scored = hidden[:, : self.model.hidden_size].contiguous().split(readout.counts)
        finishes: list[Finish] = []
        if readout.scorings:
            finishes.append(self._score_prompts(scored, readout.scorings))
        if readout.embedded:
            finishes.append(queue_embeddings(functional.normalize(embeddings.float(), dim=1), readout.embedded))
        if readout.draws:
            finishes.append(self._sampler.sample(self.model.logits(sampled), readout.draws, on_device=self._on_device))
        return finishes or [download(self.cache.device)]  # with nothing to read, still wait until the KV is written

    def _show_proposer(self, fed: list[_InputRow], batch: Batch, hidden: Tensor | None) -> None:
        if self.proposer:
            self.proposer.follow([item.row for item in fed], batch, hidden)

    def _score_prompts(self, hidden: Tensor, scorings: list[_Scoring]) -> Finish:
        targets = upload(np.concatenate([scoring.targets for scoring in scorings]), hidden.device)
        logprobs = (self.model.logits(part).log_softmax(1) for part in hidden.split(SCORED_AT_ONCE))
        tops = [scoring.top for scoring in scorings for _ in scoring.targets]
        wait = queue_scores(zip(logprobs, targets.split(SCORED_AT_ONCE), strict=True), tops)

        def finish() -> None:
            found = iter(wait())
            for scoring in scorings:
                scores = list(islice(found, len(scoring.targets)))
                if any(math.isnan(score.logprob) for score in scores):
                    scoring.result.error = NOT_FINITE
                else:
                    scoring.result.prompt_scores = scores

        return finish


def queue_embeddings(vectors: Tensor, results: list[RowResult]) -> Finish:
    wait = download(vectors.device, vectors, vectors.isfinite().all(1))

    def finish() -> None:
        for result, values, finite in zip(results, *wait(), strict=True):
            if finite:
                result.value = Embedding(values)
            else:
                result.error = NOT_FINITE

    return finish
