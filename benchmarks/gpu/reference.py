"""Judges a server's tokens by transformers' logits.

Two right engines part ways at the first near-tie in bfloat16, so their texts can't be compared. Instead transformers
reads Baton's own text in float32, and each token must be its best one, or nearly so. How nearly is measured too: it
follows from how far transformers' own logits move when it runs in bfloat16.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

from benchmarks.gpu.answers import PENALTIES, Answer, Answers
from benchmarks.gpu.check import Check
from benchmarks.gpu.rounding import NONE, Rounding

DEVIATIONS = 6  # of bfloat16's noise, at the noisiest position
ROUNDING = 0.04  # bfloat16 rounds each of two logits between 4 and 8 by up to 0.016
BLIND = 2.0  # a tolerance that would let faults through: a random token is 3 to 5 below the best


@torch.no_grad()
def judge(
    check: Check,
    folder: Path,
    answers: Answers,
    prefix: str = "",
    rounding: Rounding = NONE,
    adapt: Callable[[torch.nn.Module], None] = lambda model: None,
    pictures: Callable[[Answer], dict[str, Tensor]] | None = None,
) -> None:
    """Reports a finding for each kind of answer. No server may hold the GPU's memory.

    For a vision model, `pictures` gives the processor's tensors for an answer's prompt.
    """
    if not (answers := {kind: group for kind, group in answers.items() if group}):
        return  # the parts that should have given them have reported why
    check.log(f"scoring {folder.name}'s tokens with transformers")
    auto = transformers.AutoModelForImageTextToText if pictures else transformers.AutoModelForCausalLM
    logits = partial(_logits, pictures=pictures or (lambda answer: {}))
    model = auto.from_pretrained(folder, dtype=torch.bfloat16, device_map=check.device, experts_implementation="eager")
    rounding.round_weights(model)
    adapt(model)
    with rounding.of_activations(model):
        rough = {kind: [logits(model, answer) for answer in group] for kind, group in answers.items()}
    model.float()
    exact = {kind: [logits(model, answer) for answer in group] for kind, group in answers.items()}
    noise = max((torch.cat(rough[kind]) - torch.cat(exact[kind])).std(dim=1).max().item() for kind in answers)
    for kind, group in answers.items():
        _report(check, f"{prefix}tokens, {kind}", group, exact[kind], DEVIATIONS * noise + ROUNDING)


def _logits(
    model: transformers.PreTrainedModel, answer: Answer, pictures: Callable[[Answer], dict[str, Tensor]]
) -> Tensor:
    """[tokens, vocabulary]: those from which each of the answer's tokens was picked."""
    ids = torch.tensor([answer.prompt + answer.tokens[:-1]], device=model.device)
    more = {name: tensor.to(model.device) for name, tensor in pictures(answer).items()}
    for name in more.keys() & {"token_type_ids", "mm_token_type_ids"}:  # the answer is text
        more[name] = torch.nn.functional.pad(more[name], (0, len(answer.tokens) - 1))
    return model(ids, use_cache=False, logits_to_keep=len(answer.tokens), **more).logits[0].float()


def _report(check: Check, name: str, answers: Sequence[Answer], logits: Sequence[Tensor], tolerance: float) -> None:
    shortfalls, drifts, swayed = [], [], 0
    for answer, scores in zip(answers, logits, strict=True):
        picked = range(len(answer.tokens)), answer.tokens
        if answer.logprobs:
            drifts.append((scores.log_softmax(1)[picked].cpu() - torch.tensor(answer.logprobs)).abs())
        if answer.penalized:
            unswayed, scores = scores.argmax(1), _penalize(scores, answer)
            swayed += (scores.argmax(1) != unswayed).sum().item()
            scores *= PENALTIES["repetition_penalty"]  # which has magnified the noise
        shortfalls.append((scores.amax(1) - scores[picked]).cpu())
    shortfall = torch.cat(shortfalls)
    worst, best = torch.cat([shortfall, *drifts]).max().item(), (shortfall == 0).sum().item()
    text = f"{best} of {len(shortfall)} are transformers' best; worst error {worst:.3f}, allowed {tolerance:.3f}"
    text += f"; penalties decided {swayed}" * bool(swayed)
    if not tolerance < BLIND:
        text += ", which is too much to tell right from wrong"
    elif not worst <= tolerance:
        text += _first_error(answers, shortfalls, tolerance)
    check.report(name, "ok" if worst <= tolerance < BLIND else "failed", text, worst=worst, tolerance=tolerance)


def _penalize(logits: Tensor, answer: Answer) -> Tensor:
    """As OpenAI and transformers define the penalties, and apart from Baton's code for them."""
    picks = torch.zeros_like(logits)
    picks[range(len(picks)), answer.tokens] = 1
    counts = picks.cumsum(0) - picks  # of the output before each position
    seen = counts > 0
    seen[:, answer.prompt] = True
    repetition = PENALTIES["repetition_penalty"]
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - PENALTIES["frequency_penalty"] * counts - PENALTIES["presence_penalty"] * (counts > 0)


def _first_error(answers: Sequence[Answer], shortfalls: Sequence[Tensor], tolerance: float) -> str:
    """Token 0 comes from prefill and the rest from decode, so the place says where to look."""
    for answer, shortfall in zip(answers, shortfalls, strict=True):
        if wrong := (shortfall > tolerance).nonzero().flatten().tolist():
            return f"; after a prompt of {len(answer.prompt)}, {len(wrong)} are wrong, from token {wrong[0]} on"
    return ", in a log-probability"
