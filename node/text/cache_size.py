"""How many blocks a rank's KV cache gets."""

from node.kernels.twins import TorchKernels
from node.settings import ModelSettings, StartupError
from node.text.model import Model
from node.text.scores import SCORED_AT_ONCE


def count_blocks(model: Model, context_length: int, settings: ModelSettings, memory: int) -> int:
    """`kv_blocks` if given. Else what fits beside weights and activations, up to a whole context for every slot."""
    shape, tokens = model.cache_shape, settings.max_batch_tokens
    # A layer's float32 intermediates are some tens of hidden states wide, and logits exist in a few copies.
    activations = 4 * (32 * tokens * model.hidden_size + 4 * max(settings.max_batch, SCORED_AT_ONCE) * model.vocab_size)
    block_bytes = shape.block_bytes
    if isinstance(model.kernels, TorchKernels):  # they build a mask, and copies of one layer's pages
        activations += 16 * tokens * context_length
        block_bytes += 3 * shape.block_bytes // shape.layers
    room = (memory - model.weight_bytes - activations) // block_bytes
    useful = settings.max_batch * -(-context_length // shape.block_size)
    blocks = max(min(room, useful), 1) if settings.kv_blocks is None else settings.kv_blocks
    if blocks < 1:
        raise StartupError(f"--kv-blocks is {blocks}, but must be at least 1.")
    if blocks > room:
        fix = f"Use --kv-blocks {room} or fewer" if room > 0 else "Use a smaller model, batch or --max-model-len"
        raise StartupError(
            f"This rank may fill {_mib(memory)}, but needs {_mib(model.weight_bytes)} for weights, "
            f"{_mib(activations)} for activations and {_mib(blocks * block_bytes)} for a {blocks}-block KV cache. "
            f"{fix}, or put fewer ranks on the device."
        )
    return blocks


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
