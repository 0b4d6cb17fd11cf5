"""An encoder as transformers defines it, on Baton's layers: from texts to their embeddings or scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from node.kernels.choice import choose_kernels
from node.kernels.device import upload_indices
from node.linear.packer import Packer
from node.process.machine import return_freed_memory
from node.settings import ModelSettings
from node.text.encoder.attention import EncoderPass
from node.text.encoder.definition import EncoderDefinition
from node.text.encoder.heads import Layer, load_layer, split_off_head
from node.text.encoder.linear import Focus
from node.text.encoder.pooling import POOLINGS
from node.text.encoder.swap import EncoderSwap
from node.text.models.transformers.comparison import compare, trial_tokens
from node.text.models.transformers.deferred import read_in_place
from node.text.models.transformers.definition import Unsupported
from node.text.models.transformers.hooks import install_hooks
from node.weights.formats.choice import open_source


class Text(NamedTuple):
    tokens: list[int]
    second: int = 0  # in a pair, where the tokens of type 1 begin


class Encoder:
    definition = "transformers"
    graphs = ""

    def __init__(self, definition: EncoderDefinition, settings: ModelSettings, device: str, *, typed: bool) -> None:
        """`typed` says that the model is told which text of a pair each token belongs to."""
        self._definition, self._typed = definition, typed and getattr(definition.config, "type_vocab_size", 0) > 1
        self.dtype = definition.dtype_for(settings)
        self.kernels = choose_kernels(settings.kernels, device, self.dtype)
        model = definition.load(open_source(definition.folder, sliced=False), self.dtype)
        self._trunk = model.base_model
        self.vocab_size: int = self._trunk.get_input_embeddings().num_embeddings
        # Attention of a model's own would let the texts of a step see each other, so it gets one text at a time.
        self._packs: bool = self._trunk._can_set_attn_implementation()
        self._focus = Focus()
        packer = Packer(self.kernels, settings.quantization)
        self.methods = packer.methods
        with definition.refusing("Baton's"):
            self._swap(model, packer)
            self._switch_to_packing(model)
        return_freed_memory()

    @torch.inference_mode()
    def encode(self, texts: Sequence[Text]) -> Tensor:
        """Float32 [texts, size]. A score is given before its activation."""
        recipe, lengths = self._definition.recipe, self._upload([len(text.tokens) for text in texts])
        with self.kernels.beside_torch():
            states = self._states(texts, lengths.cumsum(0) - lengths if recipe.pooling == ["cls"] else None).float()
            x = torch.cat([POOLINGS[mode](states, lengths) for mode in recipe.pooling], 1)
            x = x.to(self.kernels.activation_dtype)
            for layer in self._head:
                x = layer(x)
        return x[:, : recipe.kept].float()

    def _states(self, texts: Sequence[Text], wanted: Tensor | None = None) -> Tensor:
        """[tokens, width], with the texts end to end. If only some tokens are `wanted`, the rest may hold anything."""
        if not self._packs:
            return torch.cat([self._alone(self._trunk, text)[0][0] for text in texts])
        tokens = self._upload(np.concatenate([text.tokens for text in texts]))
        positions = self._upload(np.concatenate([self._positions(text.tokens) for text in texts]))
        mask = torch.zeros(1, 1, 1, 1, device=self.kernels.device)  # a model that is given a mask builds none

        def after_layer(count: int) -> None:
            self._focus.tokens = wanted if count == self._definition.config.num_hidden_layers else None

        packed = EncoderPass(self.kernels, (text.tokens for text in texts), after_layer)
        try:
            states: Tensor = packed.run(self._trunk, tokens, positions, mask, **self._types(texts))[0][0]
        finally:
            self._focus.tokens = None
        return states

    def _alone(self, model: Any, text: Text) -> Any:
        return model(input_ids=self._upload(text.tokens)[None], **self._types([text]))

    def _positions(self, tokens: list[int]) -> Any:
        if (padding := self._definition.padding) is None:
            return np.arange(len(tokens))
        counted = np.array(tokens) != padding
        return counted.cumsum() * counted + padding

    def _types(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        if not self._typed:
            return {}
        types = [np.arange(len(tokens)) >= (second or len(tokens)) for tokens, second in texts]
        return {"token_type_ids": self._upload(np.concatenate(types))[None]}

    def _upload(self, numbers: Any) -> Tensor:
        return upload_indices(numbers, self.kernels.device)

    def _swap(self, model: Any, packer: Packer) -> None:
        recipe = self._definition.recipe
        if not recipe.classifies:
            self._trunk.pooler = None  # only a classification head reads it
        EncoderSwap(packer, self._focus).apply_to(model)
        read_in_place(model.modules())
        model.to(self.kernels.device, self.kernels.activation_dtype).requires_grad_(False)
        self._head: list[Layer] = []
        width = self._definition.config.hidden_size * len(recipe.pooling)
        for module in recipe.layers:
            layer, width = load_layer(module, width, packer)
            self._head.append(layer)
        self.size: int = 1 if recipe.classifies else min(width, recipe.kept or width)
        if recipe.scores and self.size != 1:
            raise Unsupported(f"it gives {self.size} values for a pair, and a reranker gives one score")

    @torch.inference_mode()
    def _switch_to_packing(self, model: Any) -> None:
        """Installs the hooks, and checks that a text behind another gives what it gave alone, on its own attention."""
        tokens = trial_tokens(self.vocab_size, self._definition.context_length)
        text = Text(tokens, len(tokens) // 2)
        with self.kernels.beside_torch():
            own = self._alone(self._trunk, text)[0][0]
            if self._definition.recipe.classifies:
                self._head.append(split_off_head(model))
                vars(self._trunk)["pooler"] = None
            if self._packs:
                install_hooks(self._trunk)
            compare(self._states([Text(text.tokens[-2:]), text])[2:], own, self, "in a batch")
