"""Times a rank's scheduler and step loop on a random-weight model, against transformers and the memory's bandwidth.

It needs no network. It fails if the two engines' log-probabilities differ, but not for being slow.
Run it from the repository's root: python -m benchmarks.gpu
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from adapter.roles import Role
from adapter.work import Sampling, TextWork
from node.settings import ModelSettings, WorkerSpec
from node.text.runner import TextRunner
from tests.node.text.checkpoints import save_tokenizer
from tests.node.text.loop import serve

GOAL = 0.7  # of the bandwidth limit, in decode
TOLERANCE = 0.25  # in a log-probability; bfloat16 rounds a logit of 4 by up to 0.016


class Plan(NamedTuple):
    config: dict[str, float]
    cases: list[tuple[int, int]]  # requests, and prompt tokens in each
    new_tokens: int
    copied_bytes: int


def _llama(vocab: int, hidden: int, layers: int, heads: int) -> dict[str, float]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
    }


# The shape of Llama 3.2 1B, and a toy that tests this script. Its weights are large so that a wrong layer shows.
FULL = Plan(_llama(128_256, 2048, 16, 32), [(1, 128), (1, 4096), (16, 512), (64, 128)], 128, 2**31)
TOY = Plan(_llama(512, 64, 2, 4) | {"initializer_range": 0.1}, [(1, 16), (3, 16)], 16, 2**22)


def best_seconds(run: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    times = []
    for _ in range(1 + repeats):  # the first warms up
        began = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def bandwidth(size: int, device: torch.device) -> float:
    """Bytes a second, read and written, in a plain copy."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    return 20 * size / best_seconds(lambda: [target.copy_(source) for _ in range(10)], device)


def disagreement(runner: TextRunner, peer: Any, prompts: list[list[int]], new_tokens: int) -> float:
    """The greatest difference in the log-probability of a token that Baton sampled."""
    works = [
        TextWork(prompt, new_tokens, sampling=Sampling(1.0, seed=i, logprobs=0)) for i, prompt in enumerate(prompts)
    ]
    differences = []
    for prompt, answer in zip(prompts, serve(runner, *works), strict=True):
        if answer.returned:
            sys.exit(f"A request failed: {answer.returned.message}")
        logits = peer(torch.tensor([prompt + answer.ids[:-1]], device=peer.device)).logits[0, len(prompt) - 1 :]
        theirs = logits.float().log_softmax(1).cpu()[range(new_tokens), answer.ids]
        differences.append(theirs - torch.tensor([token.score.logprob for token in answer.tokens]))
    return torch.cat(differences).abs().max().item()


def run_baton(runner: TextRunner, prompts: torch.Tensor, count: int) -> None:
    # Each call has a new scheduler, so nothing is in its prefix cache. All the prompts go into the first step.
    answers = serve(runner, *(TextWork(prompt, count) for prompt in prompts.tolist()), step_tokens=prompts.numel())
    if short := [answer for answer in answers if len(answer.tokens) != count]:
        sys.exit(f"A request failed: {short[0].returned}")


def run_peer(peer: Any, prompts: torch.Tensor, count: int) -> None:
    prompts = prompts.to(peer.device)
    peer.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count, do_sample=False)


@torch.no_grad()
def measure(plan: Plan, device: torch.device, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **plan.config, max_position_embeddings=8192, tie_word_embeddings=True, eos_token_id=None
    )
    with device:
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    peer.save_pretrained(folder)
    save_tokenizer(folder)
    limit = bandwidth(plan.copied_bytes, device)

    blocks = max(rows * ((length + plan.new_tokens) // 16 + 1) for rows, length in plan.cases)
    settings = ModelSettings(kv_blocks=blocks, max_batch_tokens=max(rows * length for rows, length in plan.cases))
    spec = WorkerSpec(role=Role.MIXED, device=str(device), memory=2**40)
    began = time.perf_counter()
    runner = TextRunner(folder, settings, spec, partial(torch.empty, dtype=torch.uint8, device=device))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU, at toy size"
    print(f"{name}; torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{peer.num_parameters():,} parameters; {runner.summary}; loaded in {time.perf_counter() - began:.0f} s")

    prompts = [torch.randint(config.vocab_size, (plan.cases[0][1] - cut,)).tolist() for cut in (0, 5, 15)]
    difference = disagreement(runner, peer, prompts, plan.new_tokens // 4)
    print(f"Log-probabilities differ from transformers' by at most {difference:.3f}.")
    if not difference < TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}, so the speeds would mean nothing.")

    print(f"A copy moves {limit / 1e9:,.0f} GB/s. The limit is one read of the weights and the KV for each step.")
    print(f"The goal is {GOAL:.0%} of it.\n")
    print("| Requests | Prompt | Prefill tokens/s | x transformers | Decode tokens/s | x transformers | Of the limit |")
    print("|---|---|---|---|---|---|---|")
    weight_bytes = sum(parameter.nbytes for parameter in peer.parameters())
    token_bytes = runner.cache.layout.page_bytes / runner.cache.layout.block_size
    for rows, length in plan.cases:
        batch, seconds = torch.randint(config.vocab_size, (rows, length)), []
        for run in (partial(run_baton, runner, batch), partial(run_peer, peer, batch)):
            first, whole = (best_seconds(partial(run, count), device) for count in (1, 1 + plan.new_tokens))
            seconds += first, (whole - first) / plan.new_tokens
        prefill, step, peer_prefill, peer_step = seconds
        read = weight_bytes + rows * (length + plan.new_tokens / 2) * token_bytes
        print(
            f"| {rows} | {length} | {rows * length / prefill:,.0f} | {peer_prefill / prefill:.1f} "
            f"| {rows / step:,.0f} | {peer_step / step:.1f} | {read / limit / step:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu runs a toy model")
    on_gpu = parser.parse_args().device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. To try this script without one, pass --device cpu.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        measure(FULL if on_gpu else TOY, torch.device("cuda:0" if on_gpu else "cpu"), Path(folder))


if __name__ == "__main__":
    main()
