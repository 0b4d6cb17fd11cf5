"""Launches the Triton kernels. Nothing here waits for the device, so a CUDA graph can record all of it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import TILE, KvCache
from node.cache.state_cache import StateCache
from node.kernels import shapes
from node.kernels.batch import Batch, DeviceTokens, pack_runs
from node.kernels.device import upload
from node.kernels.gpu import attention, linear, recurrent
from node.kernels.gpu.index import Index, StaticBatch
from node.kernels.interface import Convolution, Kernels, Matrix, Norm, Recurrence, Rotary
from node.kernels.reference.backend import ReferenceKernels

MAX_SPLITS = 32
GROUPED_TILE = 16, 64, 64  # rows, columns and summed channels
NO_WINDOW = 2**30  # a sliding window longer than any context
KEY_BYTES = 16 * 2**10  # keys per iteration of attention; fits the smallest GPU's 99 KiB of shared memory


class TritonKernels(Kernels):
    name = "triton"
    recordable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, processors: int) -> None:
        super().__init__(device, dtype)
        self._processors = processors
        self._reference = ReferenceKernels(device, dtype)

    @classmethod
    def tried_on(cls, device: torch.device, dtype: torch.dtype) -> "TritonKernels":
        """Raises unless a kernel can be compiled for this GPU, and launched."""
        if not isinstance(linear.normalize, triton.JITFunction):
            raise RuntimeError("TRITON_INTERPRET is set")
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            raise RuntimeError(f"it needs compute capability 8.0, and the {gpu.name} has {gpu.major}.{gpu.minor}")
        kernels, x = cls(device, dtype, gpu.multi_processor_count), torch.ones(1, 16, device=device)
        kernels.normalize(x, Norm(x[0], 1.0), torch.empty_like(x))
        torch.cuda.synchronize(device)
        return kernels

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._reference.pack(weight, bias, gated=gated)

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        if isinstance(tokens, DeviceTokens):
            ids = tokens.ids
        elif 0 <= min(tokens) <= max(tokens) < matrix.outputs:  # a bad id would be a sticky CUDA error
            ids = upload(np.array(tokens, np.int32), self.device)
        else:
            raise IndexError(f"Tokens run from {min(tokens)} to {max(tokens)}, but there are {matrix.outputs}.")
        out.copy_(matrix.data.index_select(0, ids))

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        tokens, width = x.shape
        block = _power_of_two(width)
        warps = min(max(block // 512, 1), 16)
        linear.normalize[(tokens,)](*_rows(x), *_norm(norm), *_rows(out), width, block, num_warps=warps)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        shapes.check_single(matrix)
        tokens, inputs, outputs = len(x), matrix.inputs, matrix.outputs
        if x.shape != (tokens, inputs) or out.shape != (tokens, outputs):
            raise ValueError(f"A matrix of {inputs} by {outputs} can't take {list(x.shape)} to {list(out.shape)}.")
        if tokens == 1:
            block = min(_power_of_two(inputs), 1024)
            rows = (2048 if matrix.gated else 4096) // block
            tensors = _rows(x)[0], matrix.data, matrix.bias, *_norm(norm), _rows(out)[0]
            linear.matvec[(-(-outputs // rows),)](*tensors, inputs, outputs, matrix.gated, add, rows, block)
            return
        if norm:
            rounded = x.new_empty(x.shape, dtype=self.dtype)
            self.normalize(x, norm, rounded)
        else:
            rounded = x.to(self.dtype)
        y = functional.linear(rounded, matrix.data, matrix.bias)
        if matrix.gated:
            linear.gate[tokens, -(-outputs // 1024)](y, *_rows(out), outputs, add, 1024)
        elif add:
            out.add_(y)
        else:
            out.copy_(y)

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: Tensor, out: Tensor) -> None:
        shapes.check_grouped(x, stack, groups, out)
        ordered, order = groups.flatten().sort()
        bounds = torch.searchsorted(ordered, torch.arange(stack.count + 1, device=self.device))
        rows, columns, block = GROUPED_TILE
        grid = len(order) // rows + min(stack.count, len(order)), -(-stack.outputs // columns)
        linear.grouped[grid](
            *_rows(x), stack.data, stack.bias, order, bounds, groups.shape[1], *_rows(out.zero_()),
            stack.count, _power_of_two(stack.count), stack.inputs, stack.outputs, stack.gated, rows, columns, block,
        )  # fmt: skip

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_convolve(x, convolution, out, len(batch), cache.shape)
        shape, width = cache.shape, 64
        recurrent.convolve[len(batch.spans), shape.heads, -(-shape.columns // width)](
            *_rows(x), _dense(convolution.weight), _dense(convolution.bias), *_rows(out),
            *_states(batch, cache), x.shape[1], convolution.silu, _power_of_two(shape.rows + 1), width,
        )  # fmt: skip

    def recur(self, inputs: Recurrence, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_recur(inputs, out, len(batch), cache.shape)
        shape, width = cache.shape, TILE
        beta = (None, 0) if inputs.beta is None else _rows(inputs.beta)
        recurrent.recur[len(batch.spans), shape.heads, -(-shape.columns // width)](
            *_rows(inputs.query), *_rows(inputs.key), *_rows(inputs.value), *_rows(inputs.log_decay), *beta,
            _dense(inputs.rates), float(inputs.scale), *_rows(out), *_states(batch, cache),
            shape.heads * shape.rows // inputs.key.shape[1], inputs.normalize, inputs.log_decay.shape[1] > shape.heads,
            _power_of_two(shape.rows), width,
        )  # fmt: skip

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
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        shape, dim = cache.shape, cache.shape.head_dim
        if shape.latent:  # a latent head is too wide for the tiles below
            return self._reference.attend_into(
                query, key, value, out, batch, cache, layer, scale, window, rotary, softcap=softcap, sinks=sinks
            )
        shapes.check_attend(query, key, value, out, len(batch), cache.shape, layer, scale, window, softcap, sinks)
        if rotary and batch.derived(_last_position) >= len(rotary.cos_sin):
            raise IndexError("A token's position lies beyond the rotary table. Extend the table first.")
        group = query.shape[1] // (shape.kv_heads * dim)
        width, heads = _power_of_two(shape.padded_dim), group * shape.kv_heads
        page = cache.pages.stride(0) // shape.dtype.itemsize
        sizes = page, shape.kv_heads, shape.block_size, shape.padded_dim, cache.pair, group, dim, width
        keys = min(max(KEY_BYTES // (width * self.dtype.itemsize), TILE), 128 // self.dtype.itemsize)
        members = _power_of_two(group)
        run_rows = max(keys, members)
        index = batch.index if isinstance(batch, StaticBatch) else batch.derived(Index.of, cache, run_rows // group)

        pages, queries = cache.pages.view(shape.dtype), query.new_empty(query.shape, dtype=self.dtype)
        cos_sin, norms = (rotary.cos_sin, (rotary.query_norm, rotary.key_norm)) if rotary else (None, (None, None))
        attention.store[len(batch), shape.kv_heads](
            *_rows(query), *_rows(key), *_rows(value), queries, pages, index.positions, index.blocks, layer,
            cos_sin, *_norm(norms[0]), *_norm(norms[1]), *sizes, members, num_warps=2,
        )  # fmt: skip

        window, softcap = min(window or NO_WINDOW, NO_WINDOW), float(softcap) if softcap else None
        arguments = layer, window, scale * math.log2(math.e), softcap, _dense(sinks), *sizes
        if runs := len(index.runs):
            attention.attend[runs, shape.kv_heads, 1](
                queries, pages, index.runs, index.tables, *_rows(out), None, *arguments, run_rows, keys, num_stages=2
            )
        if singles := len(index.singles):
            # A CUDA graph fixes the grid, so the number of splits can't depend on the contexts' lengths.
            splits = min(-(-4 * self._processors // (singles * shape.kv_heads)), MAX_SPLITS)
            parts, lse = out.new_empty(singles, heads, splits, dim), out.new_empty(singles, heads, splits)
            rows = max(members, 16)
            attention.attend[singles, shape.kv_heads, splits](
                queries, pages, index.singles, index.tables, parts, 0, lse, *arguments, rows, keys, num_stages=2
            )
            attention.merge[singles, heads](parts, lse, index.singles, *_rows(out), splits, dim, width, MAX_SPLITS)


def _states(batch: Batch, cache: StateCache) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    pages = cache.pages.view(torch.float32)
    index = batch.derived(_run_index, len(pages), cache.block_pages, pages.device)
    return pages, index, cache.places, pages.stride(0), cache.shape.rows, cache.shape.columns


def _run_index(batch: Batch, pages: int, block_pages: int, device: torch.device) -> Tensor:
    return upload(np.array(pack_runs(batch.runs(pages, block_pages)), np.int32), device)


def _last_position(batch: Batch) -> int:
    return max(batch.positions)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _rows(x: Tensor) -> tuple[Tensor, int]:
    if x.stride(1) != 1 and x.shape[1] > 1:
        raise ValueError(f"Got {list(x.shape)} with strides {x.stride()}. The Triton kernels need contiguous rows.")
    return x, x.stride(0)


def _dense(x: Tensor | None) -> Tensor | None:
    if x is not None and not x.is_contiguous():
        raise ValueError(f"Got {list(x.shape)} with strides {x.stride()}. The Triton kernels need it contiguous.")
    return x


def _norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, float(norm.eps)) if norm else (None, 0.0)
