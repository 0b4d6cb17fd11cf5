"""Estimates the memory that a rank's weights will take, before any are loaded."""

import math
import platform
import re
from collections import Counter
from contextlib import suppress

from safetensors import SafetensorError, safe_open

from node.settings import ModelSettings, Quantization, Sharding
from node.weights.checkpoint import Checkpoint
from node.weights.config_files import is_quantized, read_json

# Of the 16-bit size, scales included. Under int4, the embedding and the head keep 8 bits, and are taken to be a fifth.
_SHARES: dict[Quantization, float] = {"int8": 0.54, "int4": 0.34, "fp8": 0.51}
# A GGUF file of these types grows as it loads, from the bits in its name to about these.
_CONVERTED_BITS = {r"[IT]Q([1-4])_": 8.5, r"Q([23])_K": 5.0}


def loaded_bytes(checkpoint: Checkpoint, settings: ModelSettings, *, on_gpu: bool) -> float:
    size, quantized = checkpoint.weight_bytes, _may_be_quantized(checkpoint)
    if settings.kernels == "torch" or not (on_gpu or platform.machine() == "x86_64"):
        return 4 * size if quantized else size  # the reference kernels dequantize as they load
    for pattern, bits in _CONVERTED_BITS.items():
        if checkpoint.folder.is_file() and (match := re.search(pattern, checkpoint.folder.name.upper())):
            return size * bits / int(match[1])
    return size if quantized or settings.quantization is None else size * _SHARES[settings.quantization]


def copies_held(checkpoint: Checkpoint, sharding: Sharding) -> float:
    """Of a text model, by all of a rank's workers together. Under --dp-attention and --cp they share only experts."""
    if sharding.holders == 1:
        return 1
    experts = _experts_share(checkpoint)
    return experts * sharding.moe_dp + (1 - experts) * sharding.holders


def _experts_share(checkpoint: Checkpoint) -> float:
    """Of the bytes in safetensors files. A GGUF file counts as having none, which errs toward needing more memory."""
    bits = Counter[bool]()
    for path in checkpoint.folder.glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:  # loading says what is wrong
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                width = re.search(r"\d+", tensor.get_dtype())
                bits[".experts." in name] += math.prod(tensor.get_shape()) * (int(width[0]) if width else 8)
    return bits[True] / max(bits.total(), 1)


def _may_be_quantized(checkpoint: Checkpoint) -> bool:
    folder = checkpoint.folder
    if folder.is_file() or (folder / "hf_quant_config.json").is_file():  # GGUF, and ModelOpt
        return True
    return is_quantized(read_json(folder / "config.json", optional=True))
