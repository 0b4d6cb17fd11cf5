"""Serves one family's small model through a rank's scheduler, and compares it with transformers."""

from pathlib import Path
from typing import NamedTuple

import torch

from adapter.work import Sampling, TextWork
from node.settings import ModelSettings, Sharding, StartupError
from node.text.models.model import check_config
from tests.census.small_models import CONTEXT, Unbuildable, small_model
from tests.node.text.checkpoints import save_tokenizer
from tests.node.text.driver import make_runner, own_logits
from tests.node.text.loop import serve

STEP_TOKENS, NEW_TOKENS, TOLERANCE = 48, 8, 1e-3
# Longer than the window and than a step. The ids stay below those that mark pictures.
LONG = [(index * 37) % 230 + 3 for index in range(120)]
PROMPTS = [LONG, LONG[::-2], LONG[5:6], LONG[:100] + LONG[:15]]  # the last waits for a slot, and shares a prefix
SETTINGS = {"model_impl": "transformers", "max_model_len": CONTEXT, "max_batch_tokens": STEP_TOKENS}


class Verdict(NamedTuple):
    outcome: str  # equal, refused, wrong or not built
    detail: str = ""


# The families that people deploy, and multimodal checkpoints that hold some of them.
DEPLOYED = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3_moe", "gemma2", "gemma4_text"),
    *("gpt_oss", "deepseek_v3", "glm4_moe", "minimax_m2", "nemotron_h", "ministral3"),
]
MULTIMODAL = ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma3", "mistral3", "kimi_k25", "glm4v_moe"]


def save_small(folder: Path, model_type: str, **overrides):
    model = small_model(model_type, **overrides)
    model.save_pretrained(folder)
    save_tokenizer(folder, tokenizer_class="TokenizersBackend")
    return model


def worst_error(model, prompt: list[int], tokens: list[int], logprobs: list[float]) -> float:
    """Of the log-probabilities, against those of transformers' greedy tokens."""
    own = own_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
    given = torch.tensor(logprobs)
    return torch.cat([own[range(len(tokens)), tokens] - given, own.amax(1) - given]).abs().max().item()


def judge(model_type: str, folder: Path) -> Verdict:
    try:
        model = save_small(folder, model_type)
    except Unbuildable as why:
        return Verdict("not built", str(why))
    stage = ""
    try:
        check_config(folder, ModelSettings(**SETTINGS), Sharding())
        stage = " (once its weights are loaded)"
        runner = make_runner(folder, **SETTINGS)
    except StartupError as refusal:
        return Verdict("refused", str(refusal).split("): ", 1)[-1].split(". docs/")[0] + stage)
    works = [TextWork(prompt, NEW_TOKENS, sampling=Sampling(logprobs=0)) for prompt in PROMPTS]
    for prompt, answer in zip(PROMPTS, serve(runner, *works, slots=3, step_tokens=STEP_TOKENS), strict=True):
        if len(answer.ids) < NEW_TOKENS:
            return Verdict("wrong", f"it ended early: {answer.returned}")
        error = worst_error(model, prompt, answer.ids, [token.score.logprob for token in answer.tokens])
        if not error <= TOLERANCE:
            return Verdict("wrong", f"log-probabilities differ by {error:.2g} after {len(prompt)} tokens")
    layout = runner.cache.layout
    kinds = [group.keeps.value for group in layout.groups if group.pages]
    return Verdict(
        "equal", " + ".join(kinds).replace("full", "latent" if any(s.latent for s in layout.sections) else "full")
    )
