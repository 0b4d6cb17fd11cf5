"""The tuned decoder: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE on the paged cache."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from adapter.handoff import Cells
from node.cache.kv_cache import CacheShape, KvCache
from node.kernels.batch import Batch
from node.kernels.choice import choose_kernels
from node.kernels.interface import Matrix, Rotary
from node.settings import ModelSettings, StartupError
from node.text.layers.experts import Experts
from node.text.layers.rope import Rope
from node.text.models.decoder_config import UnsupportedConfig, parse_config
from node.text.models.decoder_weights import DecoderWeights, Layer
from node.text.models.part import WHOLE, Part

_REPLAYED_TOKENS = 256  # in a longer step, Python's share of the time is too small to be worth a recording


def supports(config: Mapping[str, Any]) -> bool:
    """Whether the decoder computes exactly the model that this config.json describes."""
    try:
        parse_config(config)
    except UnsupportedConfig:
        return False
    return True


class Activations(NamedTuple):
    """The float32 [tokens, width] tensors that every layer reuses."""

    hidden: Tensor
    qkv: Tensor
    attended: Tensor
    inner: Tensor

    def first(self, tokens: int) -> "Activations":
        return self if tokens == self.hidden.shape[0] else Activations(*(x[:tokens] for x in self))


class Decoder:
    """Not thread-safe. With a `part`, it needs a subclass that joins the workers' results."""

    def __init__(
        self, folder: str | Path, settings: ModelSettings, device: str | torch.device = "cpu", part: Part = WHOLE
    ) -> None:
        path = Path(folder, "config.json")
        try:
            self._config = config = parse_config(json.loads(path.read_bytes()))
        except (OSError, json.JSONDecodeError) as error:
            raise StartupError(f"Can't read {path}: {error}. Name a folder that holds a checkpoint.") from None
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, config.dtype if settings.dtype == "auto" else settings.dtype)
        self.vocab_size = config.vocab_size
        self.hidden_size = config.hidden_size
        self.context_length = config.context_length  # the checkpoint's own, whatever `max_model_len` says
        try:
            self.whole_shape = CacheShape(
                config.num_hidden_layers, config.kv_heads, config.head_size, settings.block_size, self.dtype
            )
        except ValueError as error:
            raise StartupError(str(error)) from None
        layers, kv_heads = part.layers(config.num_hidden_layers), part.kv_heads(config.kv_heads)
        self.cells = Cells((layers.start, layers.stop), (kv_heads.start, kv_heads.stop))
        self.cache_shape = structs.replace(self.whole_shape, layers=len(layers), kv_heads=len(kv_heads))

        self.kernels = choose_kernels(settings.kernels, self.device, self.dtype)
        self._weights = DecoderWeights(Path(folder), config, self.kernels, part)
        self.weight_bytes = self._weights.nbytes
        self.has_head = self._weights.head is not None
        self._rope = Rope(config.rope_parameters, config.head_size, self.device)
        self._replayable = not any(isinstance(layer.mlp, Experts) for layer in self._weights.layers)
        self._widths = [
            len(heads) * config.head_size for heads in (part.share(config.num_attention_heads), kv_heads, kv_heads)
        ]
        self._inner_width = len(part.share(config.intermediate_size))
        self._reserved = self._activations(settings.max_batch_tokens)
        self._current = self._reserved  # the slice of `_reserved` that the last step used
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: KvCache, wanted: Sequence[int] | Tensor) -> Tensor:
        """Write the batch's KV, and give the `wanted` tokens' final hidden states, float32 [wanted, hidden_size]."""
        tokens = len(batch)
        wanted = wanted.tolist() if isinstance(wanted, Tensor) else list(wanted)
        state, weights = self._begin(batch), self._weights
        all_wanted = weights.norm is None or wanted == list(range(tokens))
        last = weights.layers[-1]

        def run_layers() -> None:
            for layer in weights.layers:
                self._attend(layer, state, batch, cache)
                if all_wanted or layer is not last:
                    self._finish_layer(layer, state)

        if self._replayable and tokens <= _REPLAYED_TOKENS:
            self.kernels.replay((tokens, all_wanted), batch, cache, run_layers)
        else:
            run_layers()
        if weights.norm is None:  # later layers are on other workers, which take every token
            return state.hidden

        final = state.hidden.new_empty(len(wanted), self.hidden_size)
        if wanted:
            if not all_wanted:  # the other tokens were needed only for their KV, so they skip the last MLP
                state = state.first(len(wanted)) if len(wanted) <= tokens else self._activations(len(wanted))
                state = state._replace(hidden=self._current.hidden[wanted], attended=self._current.attended[wanted])
                self._finish_layer(last, state)
            self.kernels.normalize(state.hidden, weights.norm, final)
        return final

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size]."""
        if self._weights.head is None:
            raise ValueError("This checkpoint has no output head, so it can embed text but not generate it.")
        logits = torch.empty(hidden.shape[0], self._weights.head.outputs, dtype=torch.float32, device=self.device)
        self.kernels.linear(hidden.float().contiguous(), self._weights.head, logits)
        return logits

    def decode(self, batch: Batch, cache: KvCache) -> Tensor:
        """`logits(forward(...))` for every token, with less Python. Needs inference mode. Reuses its output buffer."""
        tokens, weights = len(batch), self._weights
        if not self._replayable or tokens > _REPLAYED_TOKENS or weights.head is None:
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
            self.kernels.linear(state.hidden, head, logits, norm=weights.norm)

        self.kernels.replay("decode", batch, cache, run_all)
        return logits

    def _begin(self, batch: Batch) -> Activations:
        tokens = len(batch)
        if tokens > self._reserved.hidden.shape[0]:
            self._reserved = self._activations(tokens)
            self.kernels.invalidate_recordings()
        if self._rope.extend(max(batch.positions)):
            self.kernels.invalidate_recordings()
        if self._current.hidden.shape[0] != tokens:
            self._current = self._reserved.first(tokens)
        self._fill_input(batch.tokens, self._current.hidden)
        return self._current

    def _fill_input(self, tokens: Sequence[int], hidden: Tensor) -> None:
        """Fill `hidden` with the input of this worker's first layer."""
        assert self._weights.embedding is not None
        self.kernels.embed(self._weights.embedding, tokens, hidden)

    def _attend(self, layer: Layer, state: Activations, batch: Batch, cache: KvCache) -> None:
        self.kernels.linear(state.hidden, layer.qkv, state.qkv, norm=layer.attention_norm)
        query, key, value = state.qkv.split_with_sizes(self._widths, dim=1)
        rotary = Rotary(self._rope.cos_sin, layer.query_norm, layer.key_norm)
        scale = self._config.head_size**-0.5
        self.kernels.attend_into(
            query, key, value, state.attended, batch, cache, layer.index, scale, layer.window, rotary
        )

    def _finish_layer(self, layer: Layer, state: Activations) -> None:
        """The output projection and the MLP, in which tokens are independent."""
        self._add_product(state.attended, layer.output, state.hidden)
        if isinstance(layer.mlp, Experts):
            self._add_mixture(layer.mlp.outputs(state.hidden, layer.mlp_norm, self.kernels), state.hidden)
        else:
            self.kernels.linear(state.hidden, layer.mlp.gate_up, state.inner, norm=layer.mlp_norm)
            self._add_product(state.inner, layer.mlp.down, state.hidden)

    def _add_product(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        self.kernels.linear(x, matrix, hidden, add=True)

    def _add_mixture(self, outputs: Tensor, hidden: Tensor) -> None:
        # Sum in each token's own top-k order, so that the result does not depend on the rest of the batch.
        for output in outputs.unbind(1):
            hidden += output

    def _activations(self, tokens: int) -> Activations:
        widths = self.hidden_size, sum(self._widths), self._widths[0], self._inner_width
        return Activations(*(torch.empty(tokens, width, dtype=torch.float32, device=self.device) for width in widths))
