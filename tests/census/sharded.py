"""Runs a model on real processes, over gloo, and compares their logits and caches with the unsharded model's."""

import gc
import multiprocessing
import os
import tempfile
import zlib
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from node.cache.layout import Cache
from node.cache.scratch import Scratch
from node.cache.share import runs_of
from node.kernels.batch import Batch
from node.settings import ModelSettings, Sharding, StartupError
from node.text.layers.part import WHOLE, Part
from node.text.models.model import load_model
from node.text.pipeline import run_stage
from node.weights.lora.weights import Update
from tests.processes import PATIENCE

TOKENS = [(index * 37) % 230 + 3 for index in range(48)]  # more than a window
CHUNKS = [range(40), range(40, 47), range(47, 48)]
DEFAULTS = ModelSettings(model_impl="transformers", max_model_len=512, max_batch_tokens=48)


class Job(NamedTuple):
    folder: Path
    sharding: Sharding
    settings: ModelSettings = DEFAULTS


class Outcome(NamedTuple):
    """Of one worker."""

    logits: np.ndarray | None
    cache: np.ndarray  # as floats, laid out as the unsharded cache is, and NaN where the worker has nothing
    weight_bytes: int
    page_bytes: int
    sums: int  # all-reduces in a step


def _update_for(module):
    """The same on every worker."""
    random = torch.Generator().manual_seed(zlib.crc32(module.path.encode()))
    a, b = (torch.randn(shape, generator=random) for shape in ((4, module.inputs), (module.outputs, 4)))
    return Update(a, b, 0.1 * module.inputs**-0.5)


def run(folder, settings, part=WHOLE):
    model = load_model(folder, settings, "cpu", part)
    for target in model.lora_targets:
        target.write(0, _update_for(target.module))
    pages, sums, logits = Scratch(model.cache_layout, len(TOKENS)), [], []
    cache = Cache(model.cache_layout, pages.end)
    cache.pages.fill_(255)
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda *arguments, **options: sums.append(all_reduce(*arguments, **options))
    try:
        for chunk in CHUNKS:
            row = TOKENS[chunk.start : chunk.stop], chunk.start, *pages.tables
            call = Batch([row], [pages.states(chunk.start, chunk.stop)]), cache, range(len(chunk))
            call[0].loras = [0] if settings.lora else ()
            with torch.inference_mode():
                hidden = model.forward(*call) if part.sharding.pp == 1 else run_stage(model, *call)()
                if model.has_head:
                    hidden = hidden.contiguous() if len(hidden) else hidden.new_empty(len(chunk), model.hidden_size)
                    if part.sharding.tp > 1:
                        dist.broadcast(hidden, 0, part.group)
                    logits.append(model.logits(hidden).numpy().copy())
    finally:
        dist.all_reduce = all_reduce
    sizes = model.weight_bytes, model.cache_layout.page_bytes, len(sums) // len(CHUNKS)
    return Outcome(np.concatenate(logits) if logits else None, unsharded(cache, pages), *sizes)


def unsharded(cache, pages):
    layout, tables, found = cache.layout, iter(pages.tables), []
    for group, runs in zip(layout.groups, runs_of(layout), strict=True):
        is_state = group.keeps == "state"
        blocks = (
            [pages.states(0, 1)[0].pages] if is_state else zip(*[next(tables) for _ in range(group.pages)], strict=True)
        )
        for block in blocks:
            own, whole = (
                cache.pages[list(block)].flatten().numpy(),
                np.full(group.pages * layout.whole.page_bytes, 255, "u1"),
            )
            for start, own_start, size in runs:
                whole[start : start + size] = own[own_start : own_start + size]
            found.append(whole.view(np.float32))
    return np.concatenate(found)


def _work(worker, meeting, jobs, patience):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gc.freeze()  # or each full collection would walk, and so copy, all that the fork server imported
    torch.set_num_threads(1)
    world = {"rank": worker, "world_size": jobs[0].sharding.workers, "timeout": timedelta(seconds=patience)}
    dist.init_process_group("gloo", f"file://{meeting}/rendezvous", **world)
    parts = {sharding: Part.joined(sharding, worker) for sharding in dict.fromkeys(job.sharding for job in jobs)}
    outcomes = [run(job.folder, job.settings, parts[job.sharding]) for job in jobs]
    dist.barrier()
    return outcomes


def run_sharded(jobs, patience=PATIENCE, start="forkserver"):
    """For each job, its workers' outcomes. One group of processes runs them all, so all need as many workers."""
    context, workers = multiprocessing.get_context(start), jobs[0].sharding.workers
    context.set_forkserver_preload(
        [__name__, "node.text.models.transformers.model", "transformers.models.llama.modeling_llama"]
    )
    with tempfile.TemporaryDirectory() as meeting, context.Pool(workers) as pool:
        pending = pool.imap_unordered(_numbered, [(worker, meeting, jobs, patience) for worker in range(workers)])
        outcomes = dict(pending.next(patience * len(jobs)) for _ in range(workers))  # the first error ends it
    return list(zip(*(outcomes[worker] for worker in range(workers)), strict=True))


def _numbered(arguments):
    return arguments[0], _work(*arguments)


def difference(whole, outcomes, tolerance=1e-3):
    """How the workers' results differ from those of the unsharded model, if they do."""
    if not (error := np.abs(outcomes[0].logits - whole.logits).max()) <= tolerance:
        return f"logits differ by {error:.2g}"
    caches, written = np.stack([each.cache for each in outcomes]), np.isfinite(whole.cache) & (whole.cache != 0)
    if not np.isfinite(caches).any(0)[written].all():
        return "no worker holds some of the cache"
    if (np.abs(caches - whole.cache)[:, written] > tolerance * (1 + np.abs(whole.cache[written]))).any():
        return "a worker's cache differs from its share of the whole"
    return None


def judge_sharded(folder, sharding, whole):
    """`equal`, `refused` or `wrong`, and the details."""
    job = Job(folder, sharding)
    try:
        [outcomes] = run_sharded([job], patience=60, start="fork")  # the workers inherit the family's imports
    except StartupError as refusal:
        return "refused", str(refusal).split("): ", 1)[-1].split(". docs/")[0]
    if why := difference(whole, outcomes):
        return "wrong", why
    weights, pages = (max(each[field] for each in outcomes) / whole[field] for field in (2, 3))
    return "equal", f"{weights:.2f} of the weights, {pages:.2f} of the cache, {outcomes[0].sums} all-reduces"
