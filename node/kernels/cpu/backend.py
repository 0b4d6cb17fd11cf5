"""The CPU back end. Each operation becomes an `Op` for the C library, which runs it now or as part of a recording."""

import ctypes
import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from node.cache.kv_cache import CacheShape, KvCache
from node.cache.state_cache import StateCache
from node.kernels import shapes
from node.kernels.batch import Batch, DeviceTokens
from node.kernels.cpu.elementwise import make_batch_invariant
from node.kernels.cpu.library import (
    FORMATS,
    Kind,
    Level,
    Library,
    LoraView,
    Op,
    Paging,
    Rows,
    StripeView,
)
from node.kernels.cpu.lora import CurrentRows, PanelStack
from node.kernels.cpu.packing import Arena, pack_matrix, pack_quantized
from node.kernels.cpu.views import PagedBatch, address_of, matrix_view, norm_view, rows_view, states_view
from node.kernels.grouped import GroupedKernels
from node.kernels.interface import CenteredNorm, Convolution, Matrix, Norm, Recurrence, Rotary
from node.kernels.lora import LoraShape, LoraStack
from node.kernels.stripe import Partial
from node.weights.quantized import Quantized, Weight


class NativeKernels(GroupedKernels):
    page_order = "tiled"

    def __init__(self, library: Library, level: Level, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = level.name.lower()
        self._library = library
        self._level = level
        self._arena = Arena()
        self._lora_arena, self._current_loras = Arena(), CurrentRows()
        self._one_stream = library.one_stream
        self._recording: list[Op] | None = None
        # The token count and the cache's shape are in the key because the recorded checks hold only for them.
        self._recordings: dict[tuple[Hashable, int, CacheShape], ctypes.Array[Op]] = {}
        self._prepared: WeakKeyDictionary[Matrix | Norm, Op] = WeakKeyDictionary()  # all but the rows filled in

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        shapes.check_pack(weight, bias, gated)
        if isinstance(weight, Quantized):
            return pack_quantized(weight, bias, gated, self._arena, one_stream=self._one_stream)
        # Widening in registers is exact, so a float32 model keeps a 16-bit checkpoint's weights as they are.
        if self.dtype != torch.float32 or weight.dtype not in FORMATS:
            weight = weight.to(self.dtype)
        return pack_matrix(weight, bias, gated, self._arena, one_stream=self._one_stream)

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        tokens = tokens.ids.tolist() if isinstance(tokens, DeviceTokens) else tokens
        if tokens and not 0 <= min(tokens) <= max(tokens) < matrix.outputs:
            raise IndexError(f"Tokens run from {min(tokens)} to {max(tokens)}, but there are {matrix.outputs}.")
        ids = array("i", tokens)
        rows, view = rows_view(out, len(ids), matrix.inputs), matrix_view(matrix, self._one_stream)
        self._library.run(self._level, Op(Kind.EMBED, len(ids), out=rows, matrix=view, ids=ids.buffer_info()[0]))

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        tokens, width = x.shape
        rows = rows_view(x, tokens, width), rows_view(out, tokens, width)
        self._submit(Op(Kind.NORMALIZE, tokens, *rows, norm_view(norm, width), width=width))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        shapes.check_single(matrix)
        tokens = x.shape[0]
        rows = rows_view(x, tokens, matrix.inputs), rows_view(out, tokens, matrix.outputs)
        op = Op(Kind.LINEAR, tokens, *rows, norm_view(norm, matrix.inputs), matrix_view(matrix, self._one_stream), add)
        if matrix.lora:
            op.lora = self._lora(matrix, tokens)
        self._submit(op)

    def lora_stack(self, shape: LoraShape) -> LoraStack:
        stack = PanelStack(shape, self.dtype, self._lora_arena, self._current_loras.view)
        self._current_loras.make_room_for(stack)
        return stack

    def use_loras(self, batch: Batch, tokens: Sequence[int] | None = None) -> None:
        super().use_loras(batch, tokens)
        assert self._lora_rows is not None
        self._current_loras.set(self._lora_rows)

    def _lora(self, matrix: Matrix, tokens: int) -> LoraView:
        assert isinstance(matrix.lora, PanelStack)
        return matrix.lora.view if self._rows_to_adapt(matrix, tokens) else LoraView()

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, gelu=False)

    def gelu_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, gelu=True)

    def _product(self, x: Tensor, matrix: Matrix, *, gelu: bool) -> Tensor:
        if (op := self._prepared.get(matrix)) is None:
            shapes.check_single(matrix)
            rows = Rows(None, matrix.inputs), Rows(None, matrix.outputs)
            op = self._prepared[matrix] = Op(Kind.LINEAR, 0, *rows, matrix=matrix_view(matrix, self._one_stream))
        op.gelu = gelu
        if matrix.lora:
            op.lora = self._lora(matrix, x.numel() // matrix.inputs)
        return self._run_prepared(op, x, matrix.inputs, matrix.outputs)

    def normalized(self, x: Tensor, norm: Norm) -> Tensor:
        if (op := self._prepared.get(norm)) is None:
            rows = Rows(None, width := len(norm.weight))
            op = self._prepared[norm] = Op(Kind.NORMALIZE, 0, rows, rows, norm_view(norm, width), width=width)
        return self._run_prepared(op, x, op.width, op.width)

    def layer_norm(self, x: Tensor, norm: CenteredNorm) -> Tensor:
        rows = Rows(None, width := len(norm.weight))
        op = Op(
            Kind.LAYER_NORM, 0, rows, rows, norm_view(norm, width), width=width, bias=address_of(norm.bias, (width,))
        )
        return self._run_prepared(op, x, width, width)

    def _run_prepared(self, op: Op, x: Tensor, inputs: int, outputs: int) -> Tensor:
        *outer, width = x.shape
        if width != inputs or x.dtype is not torch.float32 or not x.is_cpu:
            raise ValueError(f"Got {x.dtype} {list(x.shape)} on {x.device}, not float32 rows of {inputs} on the CPU.")
        x, out = x.contiguous(), x.new_empty((*outer, outputs))
        op.tokens, op.x.data, op.out.data = math.prod(outer), x.data_ptr(), out.data_ptr()
        self._library.run(self._level, op)
        return out

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: Tensor, out: Tensor) -> None:
        shapes.check_grouped(x, stack, groups, out)
        tokens, choices = groups.shape
        rows = rows_view(x, tokens, stack.inputs), rows_view(out, tokens * choices, stack.outputs)
        op = Op(Kind.LINEAR, tokens * choices, *rows, matrix=matrix_view(stack, self._one_stream), choices=choices)
        op.groups = address_of(groups, (tokens, choices), torch.int64)
        self._library.run(self._level, op)

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_convolve(x, convolution, out, len(batch), cache.shape)
        tokens, width = x.shape
        op = Op(Kind.CONVOLVE, tokens, rows_view(x, tokens, width), rows_view(out, tokens, width), width=width)
        op.weights = address_of(convolution.weight, (cache.shape.rows + 1, width))
        op.bias = address_of(convolution.bias, (width,))
        op.states, op.silu = states_view(batch, cache), convolution.silu
        self._library.run(self._level, op)

    def recur(self, inputs: Recurrence, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_recur(inputs, out, len(batch), cache.shape)
        tokens, shape, key_width = len(batch), cache.shape, inputs.key.shape[1]
        width, key_heads = shape.heads * shape.columns, key_width // shape.rows
        op = Op(
            Kind.RECUR,
            tokens,
            rows_view(inputs.query, tokens, key_width),
            rows_view(out, tokens, width),
            heads=key_heads,
        )
        op.key, op.value = rows_view(inputs.key, tokens, key_width), rows_view(inputs.value, tokens, width)
        decays = inputs.log_decay.shape[1]
        op.log_decay, op.decay_per_row = rows_view(inputs.log_decay, tokens, decays), decays > shape.heads
        op.weights = address_of(inputs.rates, (shape.heads, shape.rows, shape.columns))
        if inputs.beta is not None:
            op.beta = rows_view(inputs.beta, tokens, shape.heads)
        op.states, op.normalize, op.scale = states_view(batch, cache), inputs.normalize, inputs.scale
        self._library.run(self._level, op)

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
        ahead: int = 0,
        partial: Partial | None = None,
    ) -> None:
        shapes.check_attend(self, query, key, value, out, len(batch), cache, layer, scale, window, softcap, sinks)
        shapes.check_partial(partial, query, cache, sinks)
        tokens, width, shape = len(batch), query.shape[1], cache.shape
        kv_width = shape.kv_heads * shape.head_dim
        heads = width // shape.head_dim
        op = Op(Kind.ATTEND, tokens, rows_view(query, tokens, width), rows_view(out, tokens, heads * shape.value_dim))
        op.key, op.value = rows_view(key, tokens, kv_width), rows_view(value, tokens, shape.kv_heads * shape.value_dim)
        op.layer, op.heads, op.window, op.scale = layer, heads, window or 0, scale
        op.softcap, op.sinks, op.ahead = softcap or 0, address_of(sinks, (heads,)), max(ahead, 0)
        op.stripe = (
            StripeView(*partial.stripe, address_of(partial.lse, (tokens, heads))) if partial else StripeView(0, 1)
        )
        if rotary:
            op.cos_sin = rows_view(rotary.cos_sin, rotary.cos_sin.shape[0], shape.head_dim)
            op.positions = rotary.cos_sin.shape[0]
            op.norm, op.key_norm = (
                norm_view(rotary.query_norm, shape.head_dim),
                norm_view(rotary.key_norm, shape.head_dim),
            )
        self._submit(op, batch.derived(PagedBatch, cache).paging)

    @contextmanager
    def beside_torch(self) -> Iterator[None]:
        """Leaves torch one thread. Two pools that each spin between jobs would take the cores from each other."""
        make_batch_invariant()
        outer, threads = self._library.threads, torch.get_num_threads()
        self._library.threads = outer or threads
        torch.set_num_threads(1)
        try:
            yield
        finally:
            self._library.threads = outer
            torch.set_num_threads(threads)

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
        self._library.run(self._level, ops, batch.derived(PagedBatch, cache).paging)

    def invalidate_recordings(self) -> None:
        self._recordings.clear()

    def _submit(self, op: Op, paging: Paging | None = None) -> None:
        if self._recording is None:
            self._library.run(self._level, op, paging)
        else:
            self._recording.append(op)
