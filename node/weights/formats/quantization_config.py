"""Tells from a checkpoint's small files how its safetensors are quantized."""

from pathlib import Path

import msgspec

from node.settings import StartupError
from node.weights.config_files import Json, read_json, text_config
from node.weights.formats.compressed_tensors import CompressedTensors
from node.weights.formats.format import Format
from node.weights.formats.fp8 import Fp8
from node.weights.formats.gptq import AutoRound, Awq, Gptq
from node.weights.formats.modelopt import ModelOpt
from node.weights.formats.mxfp4 import Mxfp4

_FORMATS: dict[str, type[Format]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def read_format(folder: Path, config: Json) -> Format | None:
    """None if it is not quantized. Raises StartupError for a scheme that Baton can't read."""
    path = folder / "config.json"
    given = config.get("quantization_config") or config.get("compression_config")  # compressed-tensors' first name
    given = given or text_config(config).get("quantization_config")
    if not given and (beside := read_json(folder / "hf_quant_config.json", optional=True)):
        path, given = folder / "hf_quant_config.json", beside.get("quantization", beside)
    if not given and not config.get("quantization"):
        return None
    fields = given if isinstance(given, dict) else {}
    method = fields.get("quant_method", "modelopt" if "quant_algo" in fields else None)
    if method is None:
        method = "MLX" if config.get("quantization") else "a method that it does not name"
    if (kind := _FORMATS.get(str(method).lower())) is None:
        raise _refusal(path, method, f"Baton reads only {', '.join(_FORMATS)} and GGUF")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise _refusal(path, method, str(error).replace("Invalid enum value", "Baton does not read")) from None


def _refusal(path: Path, method: object, why: str) -> StartupError:
    return StartupError(
        f"Can't serve {path.parent}, which {path.name} says is quantized ({method}): {why}. "
        "Use a format that docs/quantization.md lists, or the 16-bit checkpoint with --quantization."
    )
