"""Baton's own decoder: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, with a whole step replayed as one call."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node.cache.layout import Cache, CacheLayout, KvShape
from node.kernels.batch import Batch
from node.kernels.choice import choose_kernels
from node.kernels.device import upload_indices
from node.kernels.interface import Rotary
from node.linear.packer import Packer
from node.settings import ModelSettings
from node.text.layers.experts import Mlp
from node.text.layers.inbox import Inbox
from node.text.layers.norm import RmsNorm
from node.text.layers.part import WHOLE, Part
from node.text.layers.rope import Rope
from node.text.models.decoder_config import UnsupportedConfig, parse_config
from node.text.models.decoder_weights import DecoderWeights, Layer
from node.weights.formats.choice import read_config

_REPLAYED_TOKENS = 256  # in a longer step, Python's share of the time is too small to be worth a recording


def supports(config: Mapping[str, Any]) -> bool:
    """Whether the decoder computes exactly the model that this config.json describes."""
    try:
        parse_config(config)
    except UnsupportedConfig:
        return False
    return True


class Activations(NamedTuple):
    """The [tokens, width] tensors that every layer reuses."""

    hidden: Tensor
    qkv: Tensor
    attended: Tensor
    inner: Tensor

    def first(self, tokens: int) -> "Activations":
        return self if tokens == self.hidden.shape[0] else Activations(*(x[:tokens] for x in self))


class Decoder:
    """Not thread-safe."""

    definition = "baton"
    graphs = ""

    def __init__(
        self, folder: str | Path, settings: ModelSettings, device: str | torch.device = "cpu", part: Part = WHOLE
    ) -> None:
        self._config = config = parse_config(read_config(Path(folder)))
        self.part = part
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, config.dtype if settings.dtype == "auto" else settings.dtype)
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.context_length = config.context_length  # the checkpoint's own, whatever `max_model_len` says
        layers, (heads, kv_heads) = config.num_hidden_layers, part.heads(config.num_attention_heads, config.kv_heads)
        # A replay has one page table, so layers drop what lies behind their window only if all have the same.
        windows = {config.window(layer) or 0 for layer in range(layers)}
        window = windows.pop() if len(windows) == 1 else 0
        self.kernels = choose_kernels(settings.kernels, self.device, self.dtype)
        needs = [KvShape(config.kv_heads, config.head_size, window)] * layers
        self.whole_layout = CacheLayout(needs, self.dtype, settings, self.context_length, self.kernels.page_order)
        self.cache_layout = self.whole_layout.share(dict.fromkeys(part.layers(layers), (kv_heads,)))
        self.inbox = None if part.first else Inbox(self.kernels, settings, self.hidden_size)

        packer = Packer(self.kernels, settings.quantization, settings.lora)
        self._weights = DecoderWeights(Path(folder), config, packer, part)
        self.weight_bytes, self.methods = self._weights.nbytes, packer.methods
        self.lora_targets = packer.lora_targets
        self.has_head = self._weights.head is not None
        self.layer_count, self.embedding = layers, self._weights.embedding
        self._taps: list[int] = []
        self._rope = Rope(config.rope_parameters, config.head_size, self.device)
        # The CPU's recordings hold neither torch's operations, which choose experts, nor collectives.
        dense = all(isinstance(layer.mlp, Mlp) for layer in self._weights.layers)
        self.replayable = dense and part.sharding.tp == part.sharding.cp == 1
        self._widths = [len(own) * config.head_size for own in (heads, kv_heads, kv_heads)]
        self._inner_width = len(part.channels(config.intermediate_size))
        self._step_tokens, self._reserved = settings.max_batch_tokens, self._activations(0)
        self._current = self._reserved  # the slice of `_reserved` that the last step used
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        """Write the batch's KV, and give the `wanted` tokens' final hidden states, [wanted, hidden_size]."""
        tokens = len(batch)
        wanted = list(wanted)
        state, weights = self._begin(batch), self._weights
        all_wanted = weights.norm is None or wanted == list(range(tokens))
        if self._taps and not all_wanted:
            return self.forward(batch, cache, range(tokens))[upload_indices(wanted, self.device)]
        last = weights.layers[-1]

        def run_layers(first: int, end: int) -> None:
            for layer in weights.layers[first:end]:
                self._attend(layer, state, batch, cache)
                if all_wanted or layer is not last:
                    self._finish_layer(layer, state)

        tapped: list[Tensor] = []
        for run in pairwise([0, *self._taps, len(weights.layers)]):
            if self.replayable and tokens <= _REPLAYED_TOKENS and run[0] < run[1]:
                self.kernels.replay((run, all_wanted), batch, cache.sections[0], partial(run_layers, *run))
            else:
                run_layers(*run)
            if len(tapped) < len(self._taps):
                with self.kernels.beside_torch():
                    tapped.append(state.hidden.clone())
        if weights.norm is None:  # later layers are on other workers, which take every token
            return state.hidden

        final = state.hidden.new_empty(len(wanted), self.hidden_size)
        if wanted:
            if not all_wanted:  # the other tokens were needed only for their KV, so they skip the last MLP
                rows, whole = upload_indices(wanted, self.device), state
                state = state.first(len(wanted)) if len(wanted) <= tokens else self._activations(len(wanted))
                state = state._replace(hidden=whole.hidden[rows], attended=whole.attended[rows])
                self.kernels.use_loras(batch, wanted)
                self._finish_layer(last, state)
            self.kernels.normalize(state.hidden, weights.norm, final)
        return torch.cat([final, *tapped], dim=1) if tapped else final

    def tap(self, layers: Sequence[int]) -> None:
        self._taps = sorted(layers)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size]."""
        if self._weights.head is None:
            raise ValueError("This checkpoint has no output head, so it can embed text but not generate it.")
        return self._weights.head(hidden).float()

    def decode(self, batch: Batch, cache: Cache) -> Tensor:
        """`logits(forward(...))` for every token, with less Python. Needs inference mode. Reuses its output buffer."""
        tokens, weights = len(batch), self._weights
        if not self.replayable or tokens > _REPLAYED_TOKENS or weights.head is None:
            return self.logits(self.forward(batch, cache, range(tokens)))
        if tokens > self._logits.shape[0]:
            rows = 1 << (tokens - 1).bit_length()  # a power of two, since growing invalidates the recordings
            self._logits = torch.empty(rows, weights.head.outputs, dtype=torch.float32, device=self.device)
            self.kernels.invalidate_recordings()
        state, head, logits = self._begin(batch), weights.head, self._logits[:tokens]

        def run_all() -> None:
            for layer in weights.layers:
                self._attend(layer, state, batch, cache)
                self._finish_layer(layer, state)
            head.into(state.hidden, logits, norm=weights.norm)

        self.kernels.replay("decode", batch, cache.sections[0], run_all)
        return logits

    def _begin(self, batch: Batch) -> Activations:
        tokens = len(batch)
        if self._rope.extend(batch.longest - 1):  # a CUDA graph's batch asks for the whole context at once
            self.kernels.invalidate_recordings()
        state = self._activations(tokens) if self.kernels.recordable else self._fixed_activations(tokens)
        self._fill_input(batch.tokens, state.hidden)
        self.kernels.use_loras(batch)
        return state

    def _fixed_activations(self, tokens: int) -> Activations:
        """At the addresses that the CPU's recordings hold. A CUDA graph keeps its own."""
        if tokens > self._reserved.hidden.shape[0]:
            self._reserved = self._activations(max(tokens, self._step_tokens))
            self.kernels.invalidate_recordings()
        if self._current.hidden.shape[0] != tokens:
            self._current = self._reserved.first(tokens)
        return self._current

    def _fill_input(self, tokens: Sequence[int], hidden: Tensor) -> None:
        """Fill `hidden` with the input of this worker's first layer."""
        if self.inbox:
            with self.kernels.beside_torch():
                hidden.copy_(self.inbox.rows(len(tokens)))
        elif self._weights.embedding:
            self._weights.embedding.into(tokens, hidden)

    def _attend(self, layer: Layer, state: Activations, batch: Batch, cache: Cache) -> None:
        layer.qkv.into(state.hidden, state.qkv, norm=layer.attention_norm)
        query, key, value = state.qkv.split_with_sizes(self._widths, dim=1)
        rotary = Rotary(self._rope.cos_sin, layer.query_norm, layer.key_norm)
        layer.attention.into(query, key, value, state.attended, batch, cache, rotary)

    def _finish_layer(self, layer: Layer, state: Activations) -> None:
        """The output projection and the MLP, in which tokens are independent."""
        layer.output.into(state.attended, state.hidden, add=True)
        if isinstance(layer.mlp, Mlp):
            layer.mlp.gate_up.into(state.hidden, state.inner, norm=layer.mlp_norm)
            layer.mlp.down.into(state.inner, state.hidden, add=True)
        else:
            with self.kernels.beside_torch():
                state.hidden.add_(layer.mlp(RmsNorm(self.kernels, layer.mlp_norm)(state.hidden)))

    def _activations(self, tokens: int) -> Activations:
        widths = self.hidden_size, sum(self._widths), self._widths[0], self._inner_width
        dtype = self.kernels.activation_dtype
        return Activations(*(torch.empty(tokens, width, dtype=dtype, device=self.device) for width in widths))
