"""The GPU back end. It checks every shape, and never waits for the device, so a CUDA graph can record all of it."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
import triton
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.cache.state_cache import StateCache
from node.kernels import shapes
from node.kernels.batch import Batch, DeviceTokens, token_ids
from node.kernels.gpu import experts, linear, lora, packing, recurrent
from node.kernels.gpu.attention import PagedLayer, Scores
from node.kernels.gpu.flashinfer_prefill import FlashInferPrefill
from node.kernels.gpu.launch import Gpu
from node.kernels.gpu.packing import PackedMatrix
from node.kernels.gpu.quantized import QuantizedProducts
from node.kernels.interface import Convolution, ExpertStacks, Kernels, Matrix, Norm, Recurrence, Rotary
from node.kernels.lora import LoraRows
from node.kernels.reference.backend import ReferenceKernels
from node.kernels.stripe import Partial
from node.weights.quantized import Quantized, Weight


class TritonKernels(Kernels):
    name = "triton"
    recordable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu, *, flashinfer: bool = False) -> None:
        super().__init__(device, dtype)
        self.activation_dtype, self._gpu = dtype, gpu
        self._quantized = QuantizedProducts(gpu, dtype)
        self._flashinfer = FlashInferPrefill(device, gpu) if flashinfer else None

    @property
    def note(self) -> str | None:
        if not self._flashinfer:
            return None
        return "FlashInfer for prompts" if self._flashinfer.in_use else self._flashinfer.failure

    @classmethod
    def tried_on(cls, device: torch.device, dtype: torch.dtype) -> Self:
        """Raises unless a kernel can be compiled for this GPU, and launched."""
        if triton.knobs.runtime.interpret:
            raise RuntimeError("TRITON_INTERPRET is set")
        if (gpu := Gpu.of(device)).capability < 80:
            raise RuntimeError(f"it needs compute capability 8.0, and this GPU has {gpu.capability / 10}")
        kernels = cls(device, dtype, gpu, flashinfer=importlib.util.find_spec("flashinfer") is not None)
        x = torch.ones(1, 16, device=device)
        kernels.normalized(x, Norm(x[0], 1.0))
        torch.cuda.synchronize(device)
        return kernels

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        if isinstance(weight, Quantized):
            shapes.check_pack(weight, bias, gated)
            return packing.pack(weight, bias, gated, self.device, self.dtype)
        return ReferenceKernels(self.device, self.dtype).pack(weight, bias, gated=gated)

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        # A bad id would be a sticky CUDA error.
        if not isinstance(tokens, DeviceTokens) and not 0 <= min(tokens) <= max(tokens) < matrix.outputs:
            raise IndexError(f"Tokens run from {min(tokens)} to {max(tokens)}, but there are {matrix.outputs}.")
        ids = token_ids(tokens, self.device)
        if not isinstance(matrix, PackedMatrix):
            torch.index_select(matrix.data, 0, ids, out=out)
        elif out.shape == (len(ids), matrix.inputs):
            self._quantized.dequantize(matrix, ids, out)
        else:
            raise ValueError(f"{len(ids)} rows of {matrix.inputs} don't fit {list(out.shape)}.")

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        linear.normalize(x, norm, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        shapes.check_single(matrix)
        tokens, inputs, outputs = len(x), matrix.inputs, matrix.outputs
        if x.shape != (tokens, inputs) or out.shape != (tokens, outputs):
            raise ValueError(f"A matrix of {inputs} by {outputs} can't take {list(x.shape)} to {list(out.shape)}.")
        # Even with no adapter in the batch, since a graph may record it.
        if rows := self._rows_to_adapt(matrix, tokens):
            self._adapted_linear(x, matrix, out, norm, add, rows)
        elif isinstance(matrix, PackedMatrix):
            self._quantized.linear(x, matrix, out, norm, add)
        else:
            linear.linear(x, matrix, out, norm, add)

    def _adapted_linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, norm: Norm | None, add: bool, rows: LoraRows
    ) -> None:
        """The base and the updates share one norm, and the gate follows both."""
        assert matrix.lora is not None
        if norm:
            linear.normalize(x, norm, normed := x.new_empty(x.shape, dtype=self.dtype))
            x = normed
        base = replace(matrix, outputs=sum(matrix.lora.shape.widths), gated=False, lora=None)
        both = x.new_empty(len(x), base.outputs) if matrix.gated else out
        self.linear(x, base, both, add=add and not matrix.gated)
        lora.add_updates(x, matrix.lora, rows, both)
        if matrix.gated:
            linear.gate(both, out, add=add)

    def mix(self, x: Tensor, stacks: ExpertStacks, chosen: Tensor, weights: Tensor) -> Tensor:
        shapes.check_mix(x, stacks, chosen, weights)
        return experts.mix(self._gpu, self.dtype, x, stacks, chosen, weights)

    def by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        if x.shape[1:] != (stack.count, stack.inputs):
            raise ValueError(f"{stack.count} matrices of {stack.inputs} inputs can't take {list(x.shape)}.")
        if isinstance(stack, PackedMatrix):
            return self._quantized.by_head(x, stack)
        weights, out = (
            stack.data.view(stack.count, stack.outputs, stack.inputs),
            x.new_empty(*x.shape[:2], stack.outputs),
        )
        torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
        return out

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_convolve(x, convolution, out, len(batch), cache.shape)
        recurrent.convolve(x, convolution, out, batch, cache)

    def recur(self, inputs: Recurrence, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_recur(inputs, out, len(batch), cache.shape)
        recurrent.recur(inputs, out, batch, cache, self.dtype)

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
        if rotary and batch.longest > len(rotary.cos_sin):
            raise IndexError("A token's position lies beyond the rotary table. Extend the table first.")
        paged, scores = (
            PagedLayer(self._gpu, batch, cache, layer, query.shape[1], self.dtype),
            Scores(scale, window, softcap, sinks, ahead, partial),
        )
        query = paged.store(query, key, value, rotary)
        if batch.prefills:
            flashinfer = None if ahead or partial else self._flashinfer  # it is planned for plain causal attention
            if not (flashinfer and flashinfer.attend(query, out, batch, cache, layer, scores)):
                paged.attend(query, out, scores, prefill=True)
        if batch.decodes:
            paged.attend(query, out, scores, prefill=False)
