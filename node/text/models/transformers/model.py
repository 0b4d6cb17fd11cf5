"""A model as transformers defines it, on Baton's layers and its paged cache."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from node.cache.layout import Cache, CacheLayout, KvShape
from node.cache.scratch import Scratch
from node.kernels.batch import Batch, token_ids
from node.kernels.choice import choose_kernels
from node.kernels.device import take_rows
from node.linear.packer import Packer
from node.process.machine import return_freed_memory
from node.settings import ModelSettings
from node.text.layers.inbox import Inbox
from node.text.layers.part import WHOLE, Part
from node.text.models.transformers.comparison import compare, trial_tokens
from node.text.models.transformers.deferred import read_in_place
from node.text.models.transformers.definition import Definition, Unsupported, read_definition
from node.text.models.transformers.dry_run import dry_run
from node.text.models.transformers.hooks import Pass, install_hooks
from node.text.models.transformers.paged_pass import PagedPass, WritingPass, Written
from node.text.models.transformers.pictures import trunk_inputs
from node.text.models.transformers.split_pass import SplitPass
from node.text.models.transformers.stages import Stage
from node.text.models.transformers.swap import Swap
from node.weights.formats.choice import open_source
from node.weights.source import Source

_CHECKED_CHUNK = 5  # tokens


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


def _drop_trunk(model: Any) -> None:
    """A multimodal model's towers go with it, since one module holds them and the trunk."""
    multimodal = model.config.get_text_config() is not model.config
    holder = model.base_model if multimodal else model.base_model.get_decoder()
    path = next(name for name, module in model.named_modules() if module is holder)
    model.set_submodule(path, _IdentityTrunk(holder))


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
        self.part, self.context_length = part, definition.context_length
        self.has_head = definition.has_head and part.first
        self.layer_count: int = getattr(definition.config.get_text_config(), "num_hidden_layers", 0)
        self.dtype = definition.dtype_for(settings)
        self.kernels = choose_kernels(settings.kernels, device, self.dtype)
        self._plan = plan = dry_run(definition, part, traces=not settings.has_own_layout(part.sharding))
        gc.collect(1)  # the dry run's modules refer to each other, and a rank starts up with the collector off
        self._mask = None if plan.mask is None else plan.mask.to(self.kernels.device)
        self._tapped: list[Tensor] = []
        self.whole_layout, self.cache_layout = self._layouts(settings)

        self._model = definition.load(piece[1] if piece else open_source(folder, sliced=part != WHOLE), self.dtype)
        self._trunk = self._model.base_model.get_decoder()
        self.vocab_size: int = self._trunk.get_input_embeddings().num_embeddings
        self._stage = Stage(plan.stage) if plan.stage else None
        self.inbox: Inbox | None = None
        if self._stage and plan.stage:
            self._stage.install(self._trunk)
            self.inbox = None if part.first else Inbox(self.kernels, settings, plan.stage.received_width)

        packer = Packer(self.kernels, settings.quantization, settings.lora)
        swap = Swap(packer, part, plan.splits)
        try:
            swap.apply(self._trunk, self._model.get_output_embeddings() if self.has_head else None)
        except Unsupported as why:
            raise definition.refusal(why) from None
        self.methods, self.lora_targets, self.embedding = packer.methods, packer.lora_targets, swap.embedding
        self.weight_bytes = packer.nbytes + self._read_the_rest()
        return_freed_memory()  # or the check's buffers would come on top of it

        # The check is of the model's structure, whose faults the rounding of an FP8 cache would hide or imitate.
        layout = self._layouts(structs.replace(settings, kv_cache_dtype="auto"))[1]
        with definition.refusing("a paged cache"):
            self._switch_to_cache(layout)
        return_freed_memory()

    def _read_the_rest(self) -> int:
        """Reads the weights that the swap left to torch, and gives their bytes. Towers stay unread, and are dropped."""
        model = self._model
        kept = [self._trunk, *(child for child in model.children() if child is not model.base_model and self.has_head)]
        read_in_place(module for each in kept for module in each.modules())
        # In 16 bits, they keep the types that transformers gave them, some of which are float32.
        widened = torch.float32 if self.kernels.activation_dtype == torch.float32 else None
        for module in kept:
            module.to(self.kernels.device, widened).requires_grad_(False)
        tensors = {tensor for module in kept for tensor in (*module.parameters(), *module.buffers())}
        return sum(tensor.nbytes for tensor in tensors)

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
        return self._run(PagedPass, token_ids(batch.tokens, self.kernels.device), batch, cache, wanted)

    @torch.inference_mode()
    def forward_layer(self, hidden: Tensor, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        """`forward` for a model of one layer, which gets `hidden` in place of the tokens' embeddings."""
        with suppress(Written):
            return self._run(PagedPass if wanted else WritingPass, hidden, batch, cache, wanted)
        return hidden[:0]

    def _run(self, kind: type[PagedPass], inputs: Tensor, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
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
        return take_rows(self._joined(sent) if sent else hidden, wanted)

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
        model, tokens = self._model, trial_tokens(self.vocab_size // 2, self.context_length)
        outputs: list[Any] = []
        self._stand_in_for_earlier_stages(tokens)
        with (
            self._trunk.register_forward_hook(lambda _, __, output: outputs.append(output)),
            self.kernels.beside_torch(),
            self._staged(len(tokens)) as sent,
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
            _drop_trunk(model)
            compare(self.logits(own_hidden), own.logits[0], self, "on a paged cache")
            self.vocab_size = own.logits.shape[2]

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
