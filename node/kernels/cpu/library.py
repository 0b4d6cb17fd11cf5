"""The native library as ctypes sees it. The structs mirror `csrc/ops.h` field by field."""

import ctypes
import importlib.util
import platform
from ctypes import Structure, c_double, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum

import torch

from node.weights.quantized import Method

_REVISION = 2  # as in csrc/ops.h
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
CACHE_FORMATS = FORMATS | {torch.float8_e4m3fn: 3}

METHODS = {Method.INT4: 1, Method.INT5: 2, Method.INT6: 3, Method.INT8: 4, Method.FP4: 5, Method.FP8: 6}


class Level(IntEnum):
    """Instruction sets. A CPU that has one has those before it."""

    NONE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3


class Kind(IntEnum):
    EMBED = 0
    NORMALIZE = 1
    LINEAR = 2
    ATTEND = 3
    CONVOLVE = 4
    RECUR = 5
    LAYER_NORM = 6


class Status(IntEnum):
    DONE = 0
    NO_MEMORY = 1
    BEYOND_ROPE_TABLE = 2


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class NormView(Structure):
    _fields_ = (("weight", c_void_p), ("eps", c_double))


class MatrixView(Structure):
    _fields_ = (
        *_fields(c_void_p, "data bias"),
        *_fields(c_int64, "format inputs outputs gated count stride one_stream method span affine"),
        ("unit", c_double),
        ("order", c_void_p),
    )


class LoraRowsView(Structure):
    _fields_ = (*_fields(c_void_p, "slots bands low"), ("band_count", c_int64))


class LoraView(Structure):
    _fields_ = (
        *_fields(c_void_p, "rows a b ranks scales panels"),
        *_fields(c_int64, "format layers max_rank panel_count"),
    )


class States(Structure):
    _fields_ = (
        *_fields(c_void_p, "pages index places"),
        *_fields(c_int64, "sequences page_bytes heads rows columns"),
    )


class StripeView(Structure):
    _fields_ = (*_fields(c_int64, "number ways"), ("lse", c_void_p))


class _StatesOrStripe(ctypes.Union):
    _fields_ = (("states", States), ("stripe", StripeView))


class Op(Structure):
    _anonymous_ = ("of_kind",)
    _fields_ = (
        *_fields(c_int64, "kind tokens"),
        *_fields(Rows, "x out"),
        ("norm", NormView),
        ("matrix", MatrixView),
        *_fields(c_int64, "add gelu"),
        ("lora", LoraView),
        *_fields(c_void_p, "ids groups"),
        *_fields(c_int64, "choices width"),
        *_fields(Rows, "key value cos_sin"),
        ("key_norm", NormView),
        *_fields(c_int64, "layer heads window ahead positions"),
        *_fields(c_double, "scale softcap"),
        ("sinks", c_void_p),
        ("of_kind", _StatesOrStripe),
        *_fields(c_void_p, "weights bias"),
        *_fields(Rows, "log_decay beta"),
        *_fields(c_int64, "silu normalize decay_per_row"),
    )


class Paging(Structure):
    _fields_ = (
        *_fields(c_void_p, "pages spans tables"),
        *_fields(c_int64, "rows format kv_heads head_dim block_size page_bytes latent"),
    )


class Unavailable(Exception):
    """Why the native kernels can't run here."""


class Library:
    def __init__(self, path: str | None = None) -> None:
        path = path or _installed_path()
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise Unavailable(f"{error}; install Baton again") from None
        self._library.baton_struct_bytes.restype = c_size_t
        if self._library.baton_struct_bytes() != ctypes.sizeof(Op) + ctypes.sizeof(Paging) + _REVISION:
            raise Unavailable(f"{path} was built from other sources; install Baton again")
        self._library.baton_run.argtypes = c_int, c_int, c_void_p, c_int, ctypes.POINTER(Paging)
        self.level = Level(self._library.baton_level())
        self.one_stream = bool(self._library.baton_one_stream())
        self.threads: int | None = None  # None: as many as torch has

    def run(self, level: Level, ops: "Op | ctypes.Array[Op]", paging: Paging | None = None) -> None:
        count = 1 if isinstance(ops, Op) else len(ops)
        threads = self.threads or torch.get_num_threads()
        status = self._library.baton_run(level, threads, ctypes.addressof(ops), count, paging)
        if status == Status.BEYOND_ROPE_TABLE:
            raise IndexError("A token's position lies beyond the rotary table. Extend the table first.")
        if status == Status.NO_MEMORY:
            raise MemoryError("The native kernels ran out of scratch memory. Allow fewer tokens in a step.")


def _installed_path() -> str:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        raise Unavailable(f"the native kernels are for x86-64, and this CPU is {platform.machine()}")
    spec = importlib.util.find_spec("node.kernels.cpu._native")
    if spec is None or spec.origin is None:
        raise Unavailable("the native kernels were not built; install a C compiler, then install Baton again")
    return spec.origin
