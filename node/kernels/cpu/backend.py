"""The CPU back end. It checks every shape and index, since the C behind it trusts what it is given."""

import ctypes
from array import array
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from node.cache.kv_cache import CacheShape, KvCache
from node.kernels.batch import Batch
from node.kernels.cpu.library import FORMATS, Kind, Level, Library, MatrixView, NormView, Op, Paging, Rows
from node.kernels.cpu.packing import Arena, pack_matrix
from node.kernels.interface import Kernels, Matrix, Norm, Rotary


class PagedBatch:
    """A batch and its cache as the C sees them, and the arrays that it points into."""

    def __init__(self, batch: Batch, cache: KvCache) -> None:
        if not cache.pages.is_cpu:
            raise ValueError(f"The cache is on {cache.pages.device}, but the native kernels need it on the CPU.")
        self.batch, self.cache, shape = batch, cache, cache.shape
        self._spans, self._tables = array("i"), array("i")
        for span, table in zip(batch.spans, batch.tables(shape.block_size, cache.blocks), strict=True):
            self._spans.extend((span.first, span.length, span.start, len(self._tables)))
            self._tables.extend(table)
        self.paging = Paging(
            cache.pages.data_ptr(),
            self._spans.buffer_info()[0],
            self._tables.buffer_info()[0],
            len(batch.spans),
            FORMATS[shape.dtype],
            shape.kv_heads,
            shape.head_dim,
            shape.block_size,
            shape.block_bytes,
        )


class NativeKernels(Kernels):
    def __init__(self, library: Library, level: Level, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = level.name.lower()
        self._library = library
        self._level = level
        self._arena = Arena()
        self._paged: PagedBatch | None = None
        self._recording: list[Op] | None = None
        # The token count and the cache's shape are in the key because the recorded checks hold only for them.
        self._recordings: dict[tuple[Hashable, int, CacheShape], ctypes.Array[Op]] = {}

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        # Widening in registers is exact, so a float32 model keeps a 16-bit checkpoint's weights as they are.
        if self.dtype != torch.float32 or weight.dtype not in FORMATS:
            weight = weight.to(self.dtype)
        return pack_matrix(weight, bias, gated, self._arena, one_stream=self._level is not Level.AVX2)

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < matrix.outputs:
            raise IndexError(f"Tokens run from {min(tokens)} to {max(tokens)}, but there are {matrix.outputs}.")
        ids = array("i", tokens)
        rows = _rows(out, len(ids), matrix.inputs)
        self._library.run(
            self._level, Op(Kind.EMBED, len(ids), out=rows, matrix=_matrix(matrix), ids=ids.buffer_info()[0])
        )

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        tokens, width = x.shape
        rows = _rows(x, tokens, width), _rows(out, tokens, width)
        self._submit(Op(Kind.NORMALIZE, tokens, *rows, _norm(norm, width), width=width))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        tokens = x.shape[0]
        rows = _rows(x, tokens, matrix.inputs), _rows(out, tokens, matrix.outputs)
        self._submit(Op(Kind.LINEAR, tokens, *rows, _norm(norm, matrix.inputs), _matrix(matrix), add))

    def attend_into(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        batch: Batch,
        cache: KvCache,
        layer: int,
        scale: float,
        window: int | None = None,
        rotary: Rotary | None = None,
    ) -> None:
        tokens, width, shape = len(batch), query.shape[1], cache.shape
        kv_width = shape.kv_heads * shape.head_dim
        if width % kv_width or not 0 <= layer < shape.layers:
            raise ValueError(f"Layer {layer} with queries of width {width} does not fit a cache of {shape}.")
        if scale <= 0 or (window or 0) < 0:
            raise ValueError(f"The scale is {scale} and the window {window}, but both must be positive.")
        op = Op(Kind.ATTEND, tokens, _rows(query, tokens, width), _rows(out, tokens, width))
        op.key, op.value = _rows(key, tokens, kv_width), _rows(value, tokens, kv_width)
        op.layer, op.heads, op.window, op.scale = layer, width // shape.head_dim, window or 0, scale
        if rotary:
            op.cos_sin = _rows(rotary.cos_sin, rotary.cos_sin.shape[0], shape.head_dim)
            op.positions = rotary.cos_sin.shape[0]
            op.norm, op.key_norm = _norm(rotary.query_norm, shape.head_dim), _norm(rotary.key_norm, shape.head_dim)
        self._submit(op, self._paging(batch, cache))

    def replay(self, key: Hashable, batch: Batch, cache: KvCache, operations: Callable[[], None]) -> None:
        """Runs a whole step as one C call, which releases and retakes the GIL only once."""
        ops = self._recordings.get((key, len(batch), cache.shape))
        if ops is None:
            recorded: list[Op] = []
            self._recording = recorded
            try:
                operations()
            finally:
                self._recording = None
            ops = self._recordings[key, len(batch), cache.shape] = (Op * len(recorded))(*recorded)
        self._library.run(self._level, ops, self._paging(batch, cache))

    def invalidate_recordings(self) -> None:
        super().invalidate_recordings()
        self._recordings.clear()

    def _submit(self, op: Op, paging: Paging | None = None) -> None:
        if self._recording is None:
            self._library.run(self._level, op, paging)
        else:
            self._recording.append(op)

    def _paging(self, batch: Batch, cache: KvCache) -> Paging:
        if self._paged is None or self._paged.batch is not batch or self._paged.cache is not cache:
            self._paged = PagedBatch(batch, cache)
        return self._paged.paging


def _rows(x: Tensor, tokens: int, width: int) -> Rows:
    if x.shape != (tokens, width) or x.dtype != torch.float32 or not x.is_cpu or (x.stride(1) != 1 and width > 1):
        raise ValueError(
            f"Got {x.dtype} {list(x.shape)} with strides {x.stride()} on {x.device}. "
            f"The native kernels need float32 {[tokens, width]} with contiguous rows on the CPU."
        )
    return Rows(x.data_ptr(), x.stride(0))


def _norm(norm: Norm | None, width: int) -> NormView:
    if norm is None:
        return NormView()
    weight = norm.weight
    if weight.shape != (width,) or weight.dtype != torch.float32 or not weight.is_contiguous():
        raise ValueError(f"A norm's weight is {weight.dtype} {list(weight.shape)}. It must be float32 [{width}].")
    return NormView(weight.data_ptr(), norm.eps)


def _matrix(matrix: Matrix) -> MatrixView:
    bias = None if matrix.bias is None else matrix.bias.data_ptr()
    data = matrix.data
    return MatrixView(data.data_ptr(), bias, FORMATS[data.dtype], matrix.inputs, matrix.outputs, matrix.gated)
