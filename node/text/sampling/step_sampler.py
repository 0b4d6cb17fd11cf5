"""Samples a step's tokens from its logits, and keeps each task's output from step to step."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapter.card import TextCard
from adapter.results import Token
from adapter.work import Sampling, TextWork
from node.kernels.device import download, upload
from node.kernels.interface import Kernels
from node.kernels.reference.backend import ReferenceKernels
from node.text.sampling.device_sampler import pick_on_device
from node.text.sampling.grammar import Grammar
from node.text.sampling.grammar_threads import GrammarThreads, SharedGrammar
from node.text.sampling.logprobs import queue_scores
from node.text.sampling.output import Draw, Output
from node.text.sampling.penalties import LISTED_AT_ONCE, adjust, apply_masks, narrow_masks
from node.text.sampling.sampler import pick_tokens
from node.text.step import NOT_FINITE, Row, RowResult

# After its forward pass, a step waits for masks for this long, or for this share of the pass if that is longer.
MASK_WAIT_SECONDS, MASK_WAIT_SHARE = 0.005, 0.25

_ALL_MASKED = (
    "The request's rules leave no token to pick. Loosen allowed_token_ids, bad_words, min_tokens or structured output."
)
_NO_TOKEN = "No token was sampled for position {}, so the request can't go on here."


class StepSampler:
    """One thread calls everything but `prepare`, which never blocks.

    Grammar masks are computed on other threads, during the forward pass. A row whose mask is late gets no token. Its
    logits are kept, and a later step samples from them, so only that request waits.
    """

    def __init__(self, card: TextCard, kernels: Kernels) -> None:
        self.picks: Tensor | None = None  # the tokens of the last step that sampled, until it is collected
        self._pick_rows: dict[str, int] = {}  # each task's index in `picks`
        self._outputs: dict[str, Output] = {}
        self._prepared: dict[str, Future[Output]] = {}  # until the task's first row
        self._late: dict[str, tuple[Draw, Tensor]] = {}  # with the logits, [1, vocabulary]
        self._admitted_at = 0.0
        self.grammars = GrammarThreads(card)
        self._vocab_size = card.vocab_size
        self._triton = has_triton(kernels)

    def prepare(self, task: str, work: TextWork) -> Future[Any]:
        """What a task with a grammar must wait for: the mask that was late, or at first the compiled grammar."""
        if task in self._late and (mask := self._late[task][0].mask):
            return mask
        grammar = self.grammars.grammar(work.sampling.grammar or "")
        future = self._prepared[task] = grammar.submit(partial(self._constrained_output, grammar, work))
        return future

    def _constrained_output(self, grammar: SharedGrammar, work: TextWork) -> Output:
        output = Output(work, self._vocab_size)
        output.grammar = Grammar(
            grammar.matcher(), self.grammars.tokenizer, self._vocab_size, work.stop_tokens, work.sampling.grammar_prefix
        )
        output.shared_grammar = grammar
        output.parse()
        return output

    def release(self, task: str) -> None:
        """Also drops the task's jobs that have not begun."""
        self._outputs.pop(task, None)
        if prepared := self._prepared.pop(task, None):
            prepared.cancel()
        if (late := self._late.pop(task, None)) and late[0].mask:
            late[0].mask.cancel()

    def admit(self, row: Row, result: RowResult) -> tuple[list[int], Draw | None]:
        """The tokens to feed, which may be a placeholder, and what to sample after them. Raises ValueError."""
        task, work, tokens = row.task, row.work, row.tokens
        if tokens and task not in self._outputs and task not in self._prepared and work.sampling.grammar is not None:
            self.prepare(task, work)
        if task in self._prepared:
            self._outputs[task] = self._prepared.pop(task).result()
        if (output := self._outputs.get(task)) is not None:
            output.catch_up(work)
        elif tokens:
            output = self._outputs[task] = Output(work, self._vocab_size)
        # The row's position implies an output length. The output is shorter if the task's previous row failed.
        last = row.start + row.count - row.proposed - 1
        length = last + 1 - len(work.prompt)
        if output is None or (length < 1 and not tokens):
            raise ValueError(_NO_TOKEN.format(last))
        if length > len(output.tokens):
            if tokens or task not in self._pick_rows or output.grammar is not None:
                raise ValueError(_NO_TOKEN.format(last))
            tokens = [~self._pick_rows[task]]
        elif row.last and length < len(output.tokens):
            output.rewind(max(length, 0))
        tokens = tokens or [output.tokens[length - 1]]
        if work.embed or not row.last:
            return tokens, None
        known = len(tokens) - row.proposed
        draw = Draw(task, output, max(length, 0), tokens[known - 1], result, proposals=tokens[known:])
        return tokens, self._constrain(draw)

    def _constrain(self, draw: Draw) -> Draw:
        """Applies the rules that run on the host, and so need the whole output before the draw."""
        output = draw.output
        if output.thinking and draw.previous >= 0:  # see `TextTask.awaits_last_token`
            draw.forced = output.thinking.forced(output.tokens, self.grammars.tokenizer.decode_bytes)
        if output.shared_grammar:
            draw.mask = output.shared_grammar.submit(partial(output.mask, draw.may_stop))
            self._admitted_at = time.perf_counter()
        return draw

    def take_late(self, row: Row, result: RowResult) -> tuple[Draw, Tensor]:
        """What a row that only samples is to sample, and from which logits."""
        draw, logits = self._late.pop(row.task)
        draw.result, draw.proposals, draw.assumed = result, (), 0
        return draw, logits

    def sample(self, logits: Tensor, draws: Sequence[Draw], *, on_device: bool) -> Callable[[], None]:
        """Overwrites `logits`, which have a row for each draw, and after it one for each of the draw's proposals.

        The returned function waits for the tokens, and puts each in its output and result.
        """
        if len(draws) == len(logits):
            return self._pick(logits, draws, on_device)
        rows = accumulate((1 + len(draw.proposals) for draw in draws), initial=0)
        return self._verify(logits, dict(zip(rows, draws, strict=False)), on_device)

    def _verify(self, logits: Tensor, firsts: dict[int, Draw], on_device: bool) -> Callable[[], None]:
        """Samples each position as a step of its own would, as if the proposals before it had been picked.

        A grammar or a thinking budget only ever sees picked tokens, so a position that they rule on waits for a round
        of its own. Draws are keyed by their row of the logits.
        """
        draws, later = dict[int, Draw](), dict[int, Draw]()
        for row, draw in firsts.items():
            draws[row] = draw
            while (following := draws[row].following()) and not draw.output.needs_last_token(following.index):
                draws[row := row + 1] = following
            if following:
                later[row + 1] = following
        now = logits if len(draws) == len(logits) else logits[upload(np.array(list(draws)), logits.device)]
        picked = self._pick(now, list(draws.values()), on_device)

        def finish() -> None:
            picked()
            if reached := {row: self._constrain(draw) for row, draw in later.items() if draw.is_reached}:
                self._verify(logits, reached, on_device)()

        return finish

    def _pick(self, logits: Tensor, draws: Sequence[Draw], on_device: bool) -> Callable[[], None]:
        masks = self._collect_masks(logits, draws)
        narrow_masks(masks, draws, self._vocab_size)
        samplings, indices = [draw.output.work.sampling for draw in draws], [draw.index for draw in draws]
        if tops := {i: sampling.logprobs for i, sampling in enumerate(samplings) if sampling.logprobs is not None}:
            scored = upload(np.array(list(tops)), logits.device)
            logprobs = logits.index_select(0, scored).log_softmax(1)
        logits = logits.contiguous()
        adjust(logits, draws, self.picks)
        if masks:
            apply_masks(logits, masks)
        if on_device:
            tokens, peaks = pick_on_device(logits, samplings, indices, triton=self._triton)
            self.picks, self._pick_rows = tokens, {draw.task: i for i, draw in enumerate(draws)}
        else:
            tokens, peaks = _pick_on_cpu(logits, samplings, indices)
        picked = download(logits.device, tokens, peaks)
        scores = queue_scores([(logprobs, tokens.index_select(0, scored))], list(tops.values())) if tops else list

        def finish() -> None:
            if self.picks is tokens:
                self.picks, self._pick_rows = None, {}
            found = dict(zip(tops, scores(), strict=True))
            for i, (draw, token, peak) in enumerate(zip(draws, *picked(), strict=True)):
                output, result = draw.output, draw.result
                if draw.assumed:
                    if not draw.is_reached:
                        continue
                    assert isinstance(result.value, Token)
                    result.accepted.append(result.value)
                    result.value = None
                if result.error or result.late:
                    continue
                if len(output.tokens) != draw.index:  # the task's previous row failed after this launch
                    result.error = _NO_TOKEN.format(len(output.work.prompt) + draw.index - 1)
                elif math.isfinite(peak):
                    output.tokens.append(token)
                    result.value = Token(token, found.get(i))
                else:
                    result.error = _ALL_MASKED if peak == -math.inf else NOT_FINITE

        return finish

    def _collect_masks(self, logits: Tensor, draws: Sequence[Draw]) -> dict[int, NDArray[np.uint8]]:
        """The masks that are ready, by row. A draw whose grammar is stuck gets an error."""
        pending = {row: draw.mask for row, draw in enumerate(draws) if draw.mask}
        if pending:
            forward_seconds = time.perf_counter() - self._admitted_at
            wait(pending.values(), max(MASK_WAIT_SECONDS, MASK_WAIT_SHARE * forward_seconds))
        masks = {}
        for row, mask in pending.items():
            draw = draws[row]
            if not mask.done():
                draw.result.late = True
                self._late[draw.task] = draw, logits[row : row + 1].clone()
            elif error := mask.exception():
                draw.result.error = str(error)
            else:
                masks[row] = mask.result()
        return masks


def sample_costliest(logits: Tensor, kernels: Kernels, context_length: int) -> None:
    """Takes as much memory as sampling from such logits ever does, for a profile. It also compiles the kernels."""
    rows, vocab = logits.shape
    sampling = Sampling(1.0, top_k=2, top_p=0.5, repetition_penalty=2.0, frequency_penalty=1.0, bad_words=[[0, 0]])
    listed = min(max(context_length, vocab), LISTED_AT_ONCE // rows - 2)
    output = Output(TextWork([0], 1, [0] * listed, sampling=sampling), vocab)
    picks = logits.new_zeros(rows, dtype=torch.int64)
    logprobs = logits.clone().log_softmax(1)
    adjust(logits, [Draw("", output, listed + 1, ~0, RowResult())] * rows, picks)
    apply_masks(logits, dict.fromkeys(range(rows), np.full(-(-vocab // 8), 255, np.uint8)))
    tokens, _ = pick_on_device(logits, [sampling] * rows, [0] * rows, triton=has_triton(kernels))
    queue_scores([(logprobs, tokens)], [1] * rows)


def has_triton(kernels: Kernels) -> bool:
    """A GPU gets the reference kernels only if Triton does not work on it, or is not wanted."""
    return kernels.device.type == "cuda" and not isinstance(kernels, ReferenceKernels)


def _pick_on_cpu(logits: Tensor, samplings: Sequence[Sampling], indices: Sequence[int]) -> tuple[Tensor, Tensor]:
    """As `pick_on_device`. Callers only ask whether a greatest logit is finite, so 0 stands for any that is."""
    tokens = pick_tokens(logits, samplings, indices)
    peaks = [logits[i].max().item() if token is None else 0.0 for i, token in enumerate(tokens)]
    return torch.from_numpy(np.array([token or 0 for token in tokens])), torch.from_numpy(np.array(peaks))
