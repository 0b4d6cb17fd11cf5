"""Tensors as the C kernels see them. Each is checked here, since the C trusts what it is given.

A view holds only addresses, so its tensor must outlive it.
"""

import torch
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.cache.state_cache import StateCache
from node.kernels.batch import Batch, pack_runs
from node.kernels.cpu.library import (
    CACHE_FORMATS,
    FORMATS,
    METHODS,
    MatrixView,
    NormView,
    Paging,
    Rows,
    States,
)
from node.kernels.cpu.packing import span_of
from node.kernels.interface import CenteredNorm, Matrix, Norm


class PagedBatch:
    """A batch and its cache as the C sees them, and the arrays that it points into."""

    def __init__(self, batch: Batch, cache: KvCache) -> None:
        _check_on_cpu(cache)
        shape = cache.shape
        self._spans, self._tables = batch.extents(shape.block_size), batch.tables(cache)
        self.paging = Paging(
            cache.pages.data_ptr(),
            self._spans.ctypes.data,
            self._tables.ctypes.data,
            len(batch.spans),
            CACHE_FORMATS[shape.dtype],
            shape.kv_heads,
            shape.head_dim,
            shape.block_size,
            cache.pages.stride(0),
            shape.latent,
        )


def states_view(batch: Batch, cache: StateCache) -> States:
    _check_on_cpu(cache)
    index, shape = batch.derived(pack_runs, len(cache.pages), cache.block_pages), cache.shape
    pointers = cache.pages.data_ptr(), index.ctypes.data, cache.places.data_ptr()
    return States(*pointers, len(batch.spans), cache.pages.stride(0), shape.heads, shape.rows, shape.columns)


def address_of(x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int | None:
    if x is None:
        return None
    if x.shape != shape or x.dtype != dtype or not x.is_cpu or not x.is_contiguous():
        raise ValueError(f"Got {x.dtype} {list(x.shape)}. The native kernels need contiguous {dtype} {list(shape)}.")
    return x.data_ptr()


def rows_view(x: Tensor, tokens: int, width: int) -> Rows:
    if x.shape != (tokens, width) or x.dtype != torch.float32 or not x.is_cpu or (x.stride(1) != 1 and width > 1):
        raise ValueError(
            f"Got {x.dtype} {list(x.shape)} with strides {x.stride()} on {x.device}. "
            f"The native kernels need float32 {[tokens, width]} with contiguous rows on the CPU."
        )
    return Rows(x.data_ptr(), x.stride(0))


def norm_view(norm: Norm | CenteredNorm | None, width: int) -> NormView:
    return NormView() if norm is None else NormView(address_of(norm.weight, (width,)), norm.eps)


def matrix_view(matrix: Matrix, one_stream: bool) -> MatrixView:
    bias = None if matrix.bias is None else matrix.bias.data_ptr()
    data = matrix.data
    sizes = matrix.inputs, matrix.outputs, matrix.gated, matrix.count, data.nbytes // matrix.count, one_stream
    if matrix.scheme is None:
        return MatrixView(data.data_ptr(), bias, FORMATS[data.dtype], *sizes)
    assert matrix.scales is not None
    method, group, affine = matrix.scheme
    codes = METHODS[method], span_of(group, matrix.inputs), affine, matrix.scales.item()
    order = None if matrix.order is None else matrix.order.data_ptr()
    return MatrixView(data.data_ptr(), bias, 0, *sizes, *codes, order)


def _check_on_cpu(cache: KvCache | StateCache) -> None:
    if not cache.pages.is_cpu:
        raise ValueError(f"The cache is on {cache.pages.device}, but the native kernels need it on the CPU.")
