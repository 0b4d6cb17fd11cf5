"""How many pages a rank's cache gets."""

import logging

import torch

from node.cache.holders import Holders
from node.cache.layout import Cache
from node.cache.scratch import Scratch
from node.cache.task_cache import MAX_STATES
from node.kernels.batch import Batch
from node.kernels.reference.backend import ReferenceKernels
from node.settings import ModelSettings, StartupError
from node.text.models.model import Model, served_length
from node.text.pacing import MIN_PROMPT_TOKENS
from node.text.sampling.logprobs import SCORED_AT_ONCE
from node.text.sampling.step_sampler import sample_costliest
from node.text.speculation.model_proposer import ModelProposer

log = logging.getLogger("baton.rank")

# What torch's allocator can't show in a profile: the CUDA context, loaded kernels, the graphs and NCCL's buffers. The
# driver's own figure is for the whole device, where another rank may be loading at this moment.
NON_TORCH_BYTES, NCCL_BYTES = 2**30, 2**30


class Budget:
    """A worker's memory, less what its steps need. All of a rank's workers must make one together, and only once."""

    def __init__(self, model: Model, settings: ModelSettings, memory: int, other_weights: int = 0) -> None:
        """`other_weights` are the bytes that a proposer has on the device."""
        tokens, device, context_length = settings.max_batch_tokens, model.kernels.device, served_length(model, settings)
        if device.type == "cuda":
            activations = _profile(model, context_length, settings) - model.weight_bytes - other_weights
            activations += NON_TORCH_BYTES + NCCL_BYTES * (model.part.sharding.workers > 1)
            torch.cuda.empty_cache()
            if (free := torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) < memory:
                log.warning("other processes leave this rank only %s of its %s on the GPU", _mib(free), _mib(memory))
                memory = free
        else:
            # A layer's float32 intermediates are some tens of hidden states wide, and logits exist in a few copies.
            logits = max(settings.max_batch, SCORED_AT_ONCE) * model.vocab_size
            activations = 4 * (32 * tokens * model.hidden_size + 4 * logits)
        self._model, self._context_length, self._settings = model, context_length, settings
        self._memory, self._activations = memory, activations

    def pages(self, proposer: ModelProposer | None = None) -> int:
        """How many pages one holder gets: its share of --kv-blocks if that is given.

        Otherwise as many as fit beside the weights, up to a whole context for every slot.
        """
        model, settings, memory, activations = self._model, self._settings, self._memory, self._activations
        layout, tokens = model.cache_layout, settings.max_batch_tokens
        weight_bytes, page_bytes, holders = model.weight_bytes, layout.page_bytes, Holders.of(model.part.sharding)
        if proposer:  # its activations are at most those of one of the target's layers, and a row of logits a request
            weight_bytes += proposer.weight_bytes
            page_bytes += holders.total * proposer.page_bytes  # the lead has the annex of every holder's pages
            activations += 4 * (
                8 * holders.replicas * tokens * model.hidden_size + 4 * settings.max_batch * model.vocab_size
            )
        if isinstance(model.kernels, ReferenceKernels):  # these build a mask, and copies of one layer's pages
            activations += 16 * tokens * self._context_length
            page_bytes += 3 * max((shape.kv_heads * shape.cell_bytes for shape in layout.sections), default=0)
        room = (memory - weight_bytes - activations) // page_bytes - 1  # less the spare page
        slots, context = -(-settings.max_batch // holders.replicas), -(-self._context_length // layout.block_size)
        blocks = -(-slots * (context + 2 * (holders.stripes - 1)) // holders.stripes)  # see `Holders.room`
        if settings.kv_blocks is not None:
            if settings.kv_blocks < (fewest := holders.total * min(holders.stripes, 2)):
                raise StartupError(f"--kv-blocks is {settings.kv_blocks}, but must be at least {fewest}.")
            blocks = -(-settings.kv_blocks // holders.total)
        # Recurrent states come on top of the blocks: one request's at least, and every slot's if they fit.
        block_pages, state_pages = len(layout.sections), MAX_STATES * layout.state_pages
        least = (blocks if settings.kv_blocks else min(holders.stripes, 2)) * block_pages + state_pages
        if least > room:
            fitting = (room - state_pages) // max(block_pages, 1) * holders.total
            smaller = "Use a smaller model, batch or --max-model-len"
            fix = f"Use --kv-blocks {fitting} or fewer" if fitting > 0 else smaller
            raise StartupError(
                f"This rank may fill {_mib(memory)}, but needs {_mib(weight_bytes)} for weights, "
                f"{_mib(activations)} for activations and {_mib(least * page_bytes)} for a "
                f"{settings.kv_blocks or 1}-block KV cache. {fix}, or put fewer ranks on the device."
            )
        return min(room, blocks * block_pages + min(-(-slots // holders.stripes), blocks) * state_pages)


def _profile(model: Model, context_length: int, settings: ModelSettings) -> int:
    """The most GPU memory that torch holds during the largest step, weights included."""
    device = model.kernels.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    try:
        run_largest_step(model, context_length, settings)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"A step of {settings.max_batch_tokens} tokens and {settings.max_batch} requests does not fit on {device} "
            f"beside {_mib(model.weight_bytes)} of weights. Lower --max-batch-tokens or --max-batch."
        ) from None
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_reserved(device)


@torch.inference_mode()
def run_largest_step(model: Model, context_length: int, settings: ModelSettings) -> None:
    """A full decode batch beside a full prefill chunk, with logprobs and the costliest sampling, on dummy tokens."""
    layout = model.cache_layout
    scratch = Scratch(layout, 1)  # every block of every row is this one
    cache = Cache(layout, scratch.end, model.kernels.device)
    cache.pages.zero_()
    tables = [table * -(-context_length // layout.block_size) for table in scratch.tables]
    prompt = max(settings.max_batch_tokens - settings.max_batch, MIN_PROMPT_TOKENS)
    lengths = [min(prompt - at, context_length) for at in range(0, prompt, context_length)]
    # A token at the last position makes the model build its whole rotary table now. The reference kernels skip it:
    # `Budget` estimates their memory for a long context instead.
    last = 0 if isinstance(model.kernels, ReferenceKernels) else context_length - 1
    rows = [*((length, 0) for length in lengths), *[(1, 0)] * (settings.max_batch - 1), (1, last)]
    states = [scratch.states(start, start + length) for length, start in rows]
    batch = Batch((([0] * length, start, *tables) for length, start in rows), states)
    hidden = model.forward(batch, cache, range(len(batch)))
    if model.has_head and len(hidden):
        logits = model.logits(hidden[: max(settings.max_batch, SCORED_AT_ONCE), : model.hidden_size].contiguous())
        sample_costliest(logits, model.kernels, context_length)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
