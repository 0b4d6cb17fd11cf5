"""Decoder-only models that the tuned decoder does not cover: transformers' layers on Baton's paged cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from node.cache.kv_cache import CacheShape, KvCache
from node.kernels.batch import Batch
from node.kernels.choice import choose_kernels
from node.settings import ModelSettings
from node.text.models.transformers_attention import NAME, Pass, UnusualAttention
from node.text.models.transformers_loading import load_pretrained, refusal

_CHECKED_TOKENS = 24


class _IdentityTrunk(torch.nn.Module):
    """Replaces the trunk, so that the model's own `forward` runs only its head, logit scaling and soft-capping."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)


class TransformersModel:
    def __init__(self, folder: Path, settings: ModelSettings, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        model, self.has_head, self.context_length = load_pretrained(folder, settings, self.device)
        self._model, self._trunk = model, model.get_decoder() if self.has_head else model
        self.dtype: torch.dtype = model.dtype
        self.kernels = choose_kernels(settings.kernels, self.device, self.dtype)
        self.vocab_size: int = model.config.vocab_size
        self.weight_bytes: int = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        try:
            self._use_paged_attention(settings.block_size)
        except UnusualAttention as why:
            raise refusal(folder, model.config.model_type, str(why)) from None
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            why_not = f"its layers fail on a paged cache, with {error!r}"
            raise refusal(folder, model.config.model_type, why_not) from error

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: KvCache, wanted: Sequence[int]) -> Tensor:
        def attend(query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float, window: int | None) -> Tensor:
            return self.kernels.attend(query, key, value, batch, cache, layer, scale, window)

        hidden: Tensor = Pass(attend).run(self._trunk, batch.tokens, batch.positions, self.device).last_hidden_state
        return hidden[0, list(wanted)].float()

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden.to(self.dtype)[None], use_cache=False).logits
        return logits[0].float()

    @torch.inference_mode()
    def _use_paged_attention(self, block_size: int) -> None:
        """Switches the model to paged attention, and checks that it still computes what it did."""
        model, count = self._model, min(_CHECKED_TOKENS, self.context_length)
        if not model._can_set_attn_implementation():
            raise UnusualAttention("its attention is its own, and does not go through transformers' AttentionInterface")
        tokens = [(7919 * index + 13) % min(self.vocab_size, 10_000) for index in range(count)]
        input_ids = torch.tensor([tokens], device=self.device)
        own = self._trunk(input_ids=input_ids, use_cache=False)
        own_logits = model(input_ids=input_ids, use_cache=False).logits[0] if self.has_head else None
        own_hidden = own.last_hidden_state[0].float()
        self.hidden_size: int = own_hidden.shape[1]

        model.set_attn_implementation(NAME)
        self.cache_shape = self._find_shape(block_size)
        self._compare(self._run_in_chunks(tokens), own_hidden)
        if own_logits is not None:
            path = next(name for name, module in model.named_modules() if module is self._trunk)
            model.set_submodule(path, _IdentityTrunk(type(own)))
            self._compare(self.logits(own_hidden), own_logits.float())
            self.vocab_size = own_logits.shape[1]

    def _find_shape(self, block_size: int) -> CacheShape:
        """Configs name these sizes in many ways, so they are read off the tensors that reach attention."""
        shapes = set()

        def note(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
            shapes.update([key.shape[1:], value.shape[1:]])
            return value.new_zeros(*query.shape[:2], value.shape[2])

        probe = Pass(note)
        probe.run(self._trunk, [0, 0], [0, 1], self.device)
        if len(shapes) != 1:
            found = sorted(tuple(shape) for shape in shapes)
            raise UnusualAttention(f"its keys and values must all have one shape, but (heads, width) are {found}")
        kv_heads, head_dim = shapes.pop()
        return CacheShape(probe.layers, kv_heads, head_dim, block_size, self.dtype)

    def _run_in_chunks(self, tokens: list[int]) -> Tensor:
        """Runs short chunks, each behind an unrelated row, to expose any state or position kept outside the cache."""
        blocks = -(-len(tokens) // self.cache_shape.block_size)
        cache = KvCache(self.cache_shape, blocks + 1, self.device)
        pieces = []
        for start in range(0, len(tokens), 6):
            chunk = tokens[start : start + 6]
            batch = Batch([(tokens[-2:], 0, [blocks]), (chunk, start, range(blocks))])
            pieces.append(self.forward(batch, cache, range(2, len(batch))))
        return torch.cat(pieces)

    def _compare(self, ours: Tensor, own: Tensor) -> None:
        # The median ignores the odd token for which rounding picks another expert.
        error = ((ours - own).norm(dim=1) / own.norm(dim=1).clamp_min(1e-12)).median().item()
        if not error <= (1e-3 if self.dtype == torch.float32 else 0.1):
            hint = "" if self.dtype == torch.float32 else "; if rounding is the cause, --dtype float32 will pass"
            raise UnusualAttention(f"on a paged cache its outputs differ from its own by {error:.1%}{hint}")
