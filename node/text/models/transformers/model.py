"""A model as transformers defines it, on Baton's layers and its paged cache."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from node.cache.layout import Cache, CacheLayout, KvShape
from node.cache.scratch import Scratch
from node.cache.state_cache import StateShape
from node.kernels.batch import Batch, token_ids
from node.kernels.choice import choose_kernels
from node.kernels.device import upload
from node.kernels.interface import Convolution, Kernels, Recurrence, as_rows
from node.linear.packer import Packer
from node.process.machine import return_freed_memory
from node.settings import ModelSettings
from node.text.layers import recurrent
from node.text.layers.attention import Attention
from node.text.layers.inbox import Inbox
from node.text.layers.part import WHOLE, Part
from node.text.models.execution import Execution
from node.text.models.transformers.deferred import read_in_place
from node.text.models.transformers.definition import Definition, Unsupported, read_definition
from node.text.models.transformers.dry_run import Plan, dry_run
from node.text.models.transformers.hooks import Pass, install_hooks
from node.text.models.transformers.pictures import bidirectional_runs, trunk_inputs
from node.text.models.transformers.split_pass import SplitPass
from node.text.models.transformers.stages import Stage
from node.text.models.transformers.swap import Swap
from node.weights.formats.choice import open_source
from node.weights.quantized import Method
from node.weights.source import Source

_CHECKED_TOKENS, _CHECKED_CHUNK = 12, 5


class _PagedPass(Pass):
    def __init__(self, kernels: Kernels, plan: Plan, batch: Batch, cache: Cache) -> None:
        self._kernels, self._needs, self._batch, self._cache = kernels, plan.needs, batch, cache
        self._calls = iter(plan.calls)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        need = self._needs[index := next(self._calls)]
        assert isinstance(need, KvShape)
        extras = options["scaling"], need.window or None, options.get("softcap"), options.get("s_aux")
        out = query.new_empty(*query.shape[:2], value.shape[2])
        q, k, v = (as_rows(x, x.shape[1] * x.shape[2]) for x in (query, key, value))
        runs = self._batch.whole.derived(bidirectional_runs, bool(need.window))
        Attention(self._kernels, index, *extras).into(q, k, v, out.flatten(1), self._batch, self._cache, both_ways=runs)
        return out

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return recurrent.convolve(self._kernels, x, convolution, self._batch, self._cache.states[next(self._calls)])

    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor:
        return recurrent.recur(self._kernels, inputs, self._batch, self._cache.states[next(self._calls)])


class _Written(Exception):
    pass


class _WritingPass(_PagedPass):
    """For a model of one layer whose output is not wanted. It ends once the keys and values are in the cache."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        super().attend(query, key, value, latent, options)
        raise _Written


class _Output:
    """What a trunk gives, with only its last hidden state."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _IdentityTrunk(torch.nn.Module):
    """Replaces the trunk, so that the model's own `forward` runs only its head, logit scaling and soft-capping."""

    def __init__(self, trunk: torch.nn.Module) -> None:
        super().__init__()
        vars(self).update((name, value) for name, value in vars(trunk).items() if not name.startswith("_"))

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _Output:
        return _Output(inputs_embeds)


class TransformersModel:
    definition = "transformers"
    graphs = ""

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        device: str = "cpu",
        part: Part = WHOLE,
        piece: tuple[Definition, Source] | None = None,
    ) -> None:
        """`piece` is a model within the checkpoint other than its main one, such as the layer of an MTP head."""
        definition = piece[0] if piece else read_definition(folder, settings)
        self.part, self.has_head, self.context_length = (
            part,
            definition.has_head and part.first,
            definition.context_length,
        )
        self.dtype: torch.dtype = definition.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self.kernels = choose_kernels(settings.kernels, device, self.dtype)
        self._plan = plan = dry_run(definition, part, traces=not settings.has_own_layout(part.sharding))
        self.whole_layout, self.cache_layout = self._layouts(settings)

        source = piece[1] if piece else open_source(folder, sliced=part != WHOLE)
        self._model = model = definition.load(source, self.dtype)
        del source  # it keeps the files open
        self.layer_count: int = getattr(definition.config.get_text_config(), "num_hidden_layers", 0)
        self._tapped: list[Tensor] = []
        self._trunk = model.base_model.get_decoder()
        self.vocab_size: int = self._trunk.get_input_embeddings().num_embeddings
        packer = Packer(self.kernels, settings.quantization, settings.lora)
        self._stage = Stage(plan.stage) if plan.stage else None
        self.inbox: Inbox | None = None
        if self._stage and plan.stage:
            self._stage.install(self._trunk)
            self.inbox = None if part.first else Inbox(self.kernels, settings, plan.stage.received_width)
        swap = Swap(packer, part, plan.splits)
        try:
            swap.apply(self._trunk, model.get_output_embeddings() if self.has_head else None)
        except Unsupported as why:
            raise definition.refusal(why) from None
        self.methods, self.lora_targets = packer.methods, packer.lora_targets
        self.embedding = swap.embedding
        # A multimodal model holds its text trunk and its towers side by side. The towers stay unread, and are dropped.
        self._holder = model.base_model if model.config.get_text_config() is not model.config else self._trunk
        kept = [self._trunk, *(child for child in model.children() if child is not model.base_model and self.has_head)]
        read_in_place(module for each in kept for module in each.modules())
        # In 16 bits, what is left keeps the types that transformers gave it, some of which are float32.
        widened = torch.float32 if self.kernels.activation_dtype == torch.float32 else None
        for module in kept:
            module.to(self.kernels.device, widened).requires_grad_(False)
        self._mask = None if self._plan.mask is None else self._plan.mask.to(self.kernels.device)
        tensors = {tensor for module in kept for tensor in (*module.parameters(), *module.buffers())}
        self.weight_bytes: int = packer.nbytes + sum(tensor.nbytes for tensor in tensors)
        # The check is of the model's structure, whose faults the rounding of an FP8 cache would hide or imitate.
        layout = self._layouts(structs.replace(settings, kv_cache_dtype="auto"))[1]
        try:
            self._switch_to_cache(layout)
        except Unsupported as why:
            raise definition.refusal(why) from None
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            raise definition.refusal(f"its layers fail on a paged cache, with {error!r}") from error
        return_freed_memory()

    def _layouts(self, settings: ModelSettings) -> tuple[CacheLayout, CacheLayout]:
        """The unsharded cache's, and this worker's."""
        plan, options = self._plan, (self.dtype, settings, self.context_length, self.kernels.page_order)
        whole = CacheLayout(plan.needs, *options)
        own = whole if plan.held is None else whole.share(plan.held)
        if own.cells or not settings.has_own_layout(self.part.sharding):
            return whole, own
        needs = [
            structs.replace(need, kv_heads=len(own.held[index][0])) if isinstance(need, KvShape) else need
            for index, need in enumerate(plan.needs)
        ]
        return whole, CacheLayout(needs, *options)

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        return self._run(_PagedPass, token_ids(batch.tokens, self.kernels.device), batch, cache, wanted)

    @torch.inference_mode()
    def forward_layer(self, hidden: Tensor, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        """`forward` for a model of one layer, which gets `hidden` in place of the tokens' embeddings."""
        with suppress(_Written):
            return self._run(_PagedPass if wanted else _WritingPass, hidden, batch, cache, wanted)
        return hidden[:0]

    def _run(self, kind: type[_PagedPass], inputs: Tensor, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        device = self.kernels.device
        self.kernels.use_loras(batch)
        self._tapped.clear()
        with (
            self.kernels.beside_torch(),
            trunk_inputs(self._trunk, batch, device) as (positions, more),
            self._staged(len(batch)) as sent,
        ):
            paged: Pass = kind(self.kernels, self._plan, batch, cache)
            paged = SplitPass(paged, self._plan.cuts, self.part) if self._plan.cuts else paged
            hidden: Tensor = paged.run(self._trunk, inputs, positions, self._mask, **more)[0][0]
            hidden = torch.cat([hidden, *self._tapped], dim=1) if self._tapped else hidden
        hidden = self._joined(sent) if sent else hidden
        return hidden if list(wanted) == list(range(len(batch))) else hidden[upload(np.array(wanted, np.int64), device)]

    def _staged(self, tokens: int) -> AbstractContextManager[list[Tensor]]:
        """As `Stage.running`."""
        if self._stage is None:
            return nullcontext([])
        return self._stage.running(self.inbox.rows(tokens) if self.inbox else None)

    def _joined(self, sent: list[Tensor]) -> Tensor:
        with self.kernels.beside_torch():
            return torch.cat([columns.to(self.kernels.activation_dtype) for columns in sent], dim=1)

    def tap(self, layers: Sequence[int]) -> None:
        stacks = (each for each in self._trunk.modules() if isinstance(each, torch.nn.ModuleList))
        stack = next(each for each in stacks if len(each) == self.layer_count)

        def keep_input(_: Any, arguments: Any, options: Any) -> None:
            self._tapped.append((arguments[0] if arguments else options["hidden_states"])[0].clone())

        def keep_output(_: Any, __: Any, output: Any) -> None:
            self._tapped.append((output[0] if isinstance(output, tuple) else output)[0])

        for number in layers:
            if number < len(stack):
                stack[number].register_forward_pre_hook(keep_input, with_kwargs=True)
            else:
                stack[-1].register_forward_hook(keep_output)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        with self.kernels.beside_torch():
            logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        return logits[0].float()

    @torch.inference_mode()
    def _switch_to_cache(self, layout: CacheLayout) -> None:
        """Installs the hooks, and checks that the model still computes what its own attention and recurrences did."""
        model, count = self._model, min(_CHECKED_TOKENS, self.context_length)
        tokens = [(7919 * index + 13) % min(self.vocab_size // 2, 10_000) for index in range(count)]
        outputs: list[Any] = []
        self._stand_in_for_earlier_stages(tokens)
        with (
            self._trunk.register_forward_hook(lambda _, __, output: outputs.append(output)),
            self.kernels.beside_torch(),
            self._staged(count) as sent,
        ):
            own = (model if self.has_head else model.base_model)(
                input_ids=torch.tensor([tokens], device=self.kernels.device), use_cache=False
            )
        own_hidden = outputs[0][0][0]
        self.hidden_size: int = own_hidden.shape[1]

        install_hooks(self._trunk)
        compare(
            self._run_in_chunks(tokens, layout), self._joined(sent) if sent else own_hidden, self, "on a paged cache"
        )
        if self.has_head:
            path = next(name for name, module in model.named_modules() if module is self._holder)
            model.set_submodule(path, _IdentityTrunk(self._holder))
            compare(self.logits(own_hidden), own.logits[0], self, "on a paged cache")
            self.vocab_size = own.logits.shape[2]
        del self._holder

    def _run_in_chunks(self, tokens: list[int], layout: CacheLayout) -> Tensor:
        """Runs short chunks, each behind an unrelated row, to expose any state or position kept outside the cache."""
        own = Scratch(layout, len(tokens))
        other = Scratch(layout, 2, own.end)
        cache, pieces = Cache(layout, other.end, self.kernels.device), []
        for start in range(0, len(tokens), _CHECKED_CHUNK):
            chunk = tokens[start : start + _CHECKED_CHUNK]
            rows = (tokens[-2:], 0, *other.tables), (chunk, start, *own.tables)
            batch = Batch(rows, [other.states(0, 2), own.states(start, start + len(chunk))])
            self._stand_in_for_earlier_stages(batch.tokens)
            pieces.append(self.forward(batch, cache, range(2, len(batch))))
        return torch.cat(pieces)

    def _stand_in_for_earlier_stages(self, tokens: list[int]) -> None:
        """Each stage checks itself alone, on inputs that depend only on the token."""
        if self.inbox:
            rows = self.inbox.rows(len(tokens))
            rows.copy_((torch.tensor(tokens)[:, None] * torch.arange(1, 1 + rows.shape[1])).sin())


def compare(ours: Tensor, own: Tensor, model: Execution, where: str) -> None:
    """Raises `Unsupported` unless the rows are equal but for the model's rounding."""
    # The median ignores the odd token for which rounding picks another expert.
    error = ((ours.float() - own).norm(dim=1) / own.float().norm(dim=1).clamp_min(1e-12)).median().item()
    # Quantized layers round their inputs, which magnifies any small difference. A GPU's FP8 is the coarsest.
    rounding = 0.25 if Method.FP8 in model.methods and model.kernels.device.type == "cuda" else 0.1
    if not error <= (1e-3 if model.dtype == torch.float32 and not model.methods else rounding):
        exact = "--dtype float32" * (model.dtype != torch.float32), "--kernels torch" * bool(model.methods)
        hint = f"; if rounding is the cause, {' '.join(filter(None, exact))} will pass" if any(exact) else ""
        raise Unsupported(f"{where} its outputs differ from its own by {error:.1%}{hint}")
