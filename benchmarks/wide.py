"""What each worker holds under --dp-attention and --cp, and what a step sends, beside the least that it could.

python -m benchmarks.wide

It counts, and times nothing. Four processes run a mixture of experts with random weights, in float32.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch.distributed as dist

from node.kernels.batch import Batch
from node.kernels.stripe import Stripe
from node.settings import ModelSettings, Sharding
from node.text.cache_size import Budget
from node.text.layers.experts import Experts
from node.text.layers.part import WHOLE, Part
from tests.node.text.wide.workers import Texts, on_workers, start_worker

WORKERS, LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, EXPERTS = 4, 4, 512, 16, 2, 32, 32
TEXTS, PROMPT, LONG_PROMPT = 32, 64, 32_768
SETTINGS = ModelSettings(dtype="float32", kv_blocks=4096)
LAYOUTS = [
    Sharding(dp_attention=4),
    Sharding(dp_attention=4, moe_dp=2),
    Sharding(cp=4),
    Sharding(dp_attention=2, cp=2),
]
PREFILL = [(text, 0, PROMPT) for text in range(TEXTS)]
DECODE = [(text, PROMPT, PROMPT + 1) for text in range(TEXTS)]


@contextmanager
def counting(part: Part) -> Iterator[Counter[str]]:
    """This worker's collectives, the bytes that it sends to others, and the least that its experts' traffic needs."""
    counts = Counter[str]()
    gather, exchange, send, call = dist.all_gather, dist.all_to_all_single, dist.send, Experts.__call__

    def all_gather(outputs: Any, own: Any, group: Any) -> None:
        counts.update(collectives=1, bytes=own.nbytes * (group.size() - 1))
        gather(outputs, own, group)

    def all_to_all(out: Any, rows: Any, received: Any = None, sent: Any = None, group: Any = None) -> None:
        kept = sent[group.rank()] if sent else len(rows) // group.size()
        counts.update(collectives=1, bytes=rows[kept:].nbytes)
        exchange(out, rows, received, sent, group)

    def to_lead(rows: Any, worker: int) -> None:
        counts.update(bytes=rows.nbytes)
        send(rows, worker)

    def experts(layer: Experts, x: Any, chosen: Any, weights: Any) -> Any:
        first = part.worker // (ways := part.sharding.expert_holders) * ways
        for other in set(range(first, first + ways)) - {part.worker}:
            held = Part(part.sharding, other).experts(EXPERTS)
            tokens = ((chosen >= held.start) & (chosen < held.stop)).any(1).sum().item()
            counts.update(least=2 * tokens * 4 * HIDDEN)  # there and back
        return call(layer, x, chosen, weights)

    replaced = mock.patch.multiple(dist, all_gather=all_gather, all_to_all_single=all_to_all, send=to_lead)
    with replaced, mock.patch.object(Experts, "__call__", experts):
        yield counts


def least_apart_from_experts(sharding: Sharding, batch: Batch) -> int:
    """A query goes to each other stripe and a part comes back. Keys and values go to their block's worker."""
    cp, floats, seen = sharding.cp, 0, Counter[int]()
    for text, span in enumerate(batch.spans):
        replica = text % sharding.dp_attention
        for position in range(span.start, span.end):
            stripe, block = seen[replica] % cp, position // SETTINGS.block_size
            others = len(set(range(min(block + 1, cp))) - {stripe})  # that hold any key which it sees
            floats += LAYERS * (others * HEADS * (2 * HEAD_DIM + 1) + (block % cp != stripe) * 2 * KV_HEADS * HEAD_DIM)
            floats += HIDDEN * (position == span.end - 1 and (replica, stripe) != (0, 0))  # to the lead
            seen[replica] += 1
    return 4 * floats


def holdings(model: Any) -> tuple[int, int]:
    """The bytes of its cache and of its experts."""
    stacks = [layer.mlp.experts.stacks for layer in model._weights.layers]
    cache = Budget(model, SETTINGS, 2**34).pages() * model.cache_layout.page_bytes
    return cache, sum(each.up.nbytes + each.down.nbytes for each in stacks)


def work(worker: int, folder: Path) -> list[Any]:
    results = []
    for sharding in LAYOUTS:
        model, cache = start_worker(folder, SETTINGS, part := Part.joined(sharding, worker))
        texts, steps, begin = Texts(model, [PROMPT + 1] * TEXTS), {}, part.dispatch.begin
        for name, rows in {"prefill": PREFILL, "decode": DECODE, "decode, as in a CUDA graph": DECODE}.items():
            if "graph" in name:
                part.dispatch.begin = lambda live, _, begin=begin: begin(live, TEXTS // WORKERS)
            with counting(part) as counts:
                model.forward(batch := texts.batch(rows), cache, batch.last_tokens)
            steps[name] = counts, least_apart_from_experts(sharding, batch)
        results.append((holdings(model), steps))
    return results


def busiest_stripe(ways: int) -> float:
    """Its pairs of a query and a key in a long prompt, over the mean."""
    ends = np.arange(1, LONG_PROMPT + 1)
    pairs = [Stripe(number, ways).before(ends, SETTINGS.block_size).sum() for number in range(ways)]
    return float(max(pairs) / np.mean(pairs))


def main() -> None:
    from tests.node.text.checkpoints import make_checkpoint

    with tempfile.TemporaryDirectory() as scratch:
        folder = make_checkpoint(
            Path(scratch), "qwen3_moe", num_hidden_layers=LAYERS, hidden_size=HIDDEN, num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS, head_dim=HEAD_DIM, num_experts=EXPERTS, num_experts_per_tok=4,
            moe_intermediate_size=64, mlp_only_layers=[],
        )  # fmt: skip
        whole, by_worker = holdings(start_worker(folder, SETTINGS, WHOLE)[0]), on_workers(WORKERS, work, folder)
    for sharding, results in zip(LAYOUTS, zip(*by_worker, strict=True), strict=True):
        cache, experts = (max(held[kind] for held, _ in results) / whole[kind] for kind in (0, 1))
        print(f"{sharding}: the fullest worker has {cache:.3f} of the cache and {experts:.3f} of the experts")
        if sharding.cp > 1:
            print(
                f"  the busiest stripe has {busiest_stripe(sharding.cp):.4f} of the mean work of {LONG_PROMPT:,} tokens"
            )
        fewest = 2 * LAYERS * ((sharding.cp > 1) + (sharding.expert_holders > 1))
        for name, (own, besides) in results[0][1].items():
            total = sum((steps[name][0] for _, steps in results), Counter[str]())
            sent, least = total["bytes"], total["least"] + besides
            print(
                f"  {name}: {own['collectives']} collectives (least {fewest}), "
                f"{sent / 1024:,.0f} KiB (least {least / 1024:,.0f}): {sent / least:.2f}x"
            )


if __name__ == "__main__":
    main()
