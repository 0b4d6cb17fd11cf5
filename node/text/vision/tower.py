"""A vision model up to its text trunk: transformers' processor, tower and projector.

The model's own `forward` runs on a prompt of one picture, and is stopped as it calls the trunk. So nothing here knows
a family.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from adapter.vision import Expansion, PictureFormat, Size
from node.kernels.choice import choose_kernels
from node.linear.packer import Packer
from node.settings import ModelSettings
from node.text.layers.linear import Linear
from node.text.models.transformers.deferred import read, read_dense, read_in_place
from node.text.models.transformers.definition import Unsupported, read_definition
from node.text.models.transformers.packed_weight import PackedWeight, set_weight
from node.weights.checkpoint import PROCESSOR_FILES
from node.weights.config_files import read_json
from node.weights.formats.choice import open_source
from node.weights.processor import load_processor

_TEXT = " and so on"  # follows the picture, to show what becomes of later tokens


class Processed(NamedTuple):
    """A prompt of one picture, which spans its tokens from `start` to `end`."""

    inputs: dict[str, Any]  # the model's arguments
    start: int
    end: int
    positions: Tensor  # [axes, tokens], with no axis if they are just the tokens' numbers
    expansion: Expansion


class TrunkCall(Exception):
    """Stops the model, with what it would have given its trunk."""

    def __init__(self, arguments: dict[str, Any], looked_up: Tensor) -> None:
        self.arguments = arguments
        self.looked_up = looked_up  # the token ids, as its embedding got them


class Tower:
    """Any thread may call `process` and `expand`. Loading raises `Unsupported` or StartupError."""

    def __init__(self, folder: Path, settings: ModelSettings, device: str) -> None:
        definition = read_definition(folder, settings)
        self.dtype = definition.dtype_for(settings)
        self.kernels = choose_kernels(settings.kernels, device, self.dtype)
        self._processor, self._options = load_processor(folder, remote=settings.trust_remote_code), settings.processor
        if unknown := sorted(self._options.keys() - self._processor.image_processor.valid_kwargs.__annotations__):
            raise Unsupported(f"its processor takes no {unknown[0]!r}, which --mm-processor-kwargs gives")
        self._model = definition.load(open_source(folder, sliced=False), self.dtype, towers=True).base_model
        slot, template = self._model.config.image_token_id, self._processor.chat_template
        if slot >= definition.config.get_text_config().vocab_size:
            raise Unsupported(f"its picture's token, {slot}, lies outside its vocabulary")
        template = template.get("default") if isinstance(template, dict) else template
        self.format = PictureFormat(self._processor.image_token, slot, None if settings.chat_template else template)
        files = [read_json(folder / name, optional=True) for name in PROCESSOR_FILES]
        described = json.dumps([files, self._options, str(self.dtype), repr(self.format)], sort_keys=True)
        self.name = hashlib.sha256(described.encode()).hexdigest()[:16]  # for `Payload.processor`
        self._looked_up = torch.empty(0)
        self.modules, self.weight_bytes = self._read_weights()

    def process(self, picture: Image.Image) -> Processed:
        """Raises ValueError for a picture that the processor refuses, say for its shape."""
        inputs = self._processor(
            images=[picture],
            text=[self.format.placeholder + _TEXT],
            return_tensors="pt",
            return_text_replacement_offsets=True,
            images_kwargs={"input_data_format": "channels_last", **self._options},  # 1 or 3 rows look like channels
        )
        [[replaced]] = inputs.pop("text_replacement_offsets")
        ids = inputs["input_ids"][0]
        if not (slots := (ids == self.format.slot).nonzero()[:, 0].tolist()):
            raise ValueError("it would take no token.")
        start, end, positions, shift = slots[0], slots[-1] + 1, torch.empty(0, len(ids), dtype=torch.int64), 0
        if hasattr(self._model, "get_rope_index"):
            positions = self._model.get_rope_index(**inputs)[0][:, 0]
            shift = int(positions[0, end]) - end
        return Processed(dict(inputs), start, end, positions, Expansion(replaced["replacement"], end - start, shift))

    def expand(self, size: Size) -> tuple[PictureFormat, Expansion]:
        return self.format, self.process(Image.new("RGB", size)).expansion

    @torch.inference_mode()
    def run(self, processed: Processed) -> TrunkCall:
        kernels, inputs = self.kernels, dict(processed.inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[name] = value.to(kernels.device, kernels.activation_dtype if value.is_floating_point() else None)
        try:
            self._model(**inputs, use_cache=False)
        except TrunkCall as call:
            return call.with_traceback(None)  # the frames hold the tower's activations
        raise Unsupported("it never calls its text model")

    @torch.no_grad()
    def _read_weights(self) -> tuple[list[nn.Module], int]:
        """Gives the modules that pictures go through, and their size. --quantization leaves them alone."""
        model, kernels, packer = self._model, self.kernels, Packer(self.kernels)
        trunk = model.get_decoder()
        towers = [each for name, each in model.named_children() if trunk not in each.modules() and "audio" not in name]
        modules = [model, *(module for tower in towers for module in tower.modules())]
        for module in set(model.modules()) - set(modules):
            self._leave_unread(module, is_input=module is trunk.get_input_embeddings())
        trunk.forward = self._stop
        for module in modules:
            if type(module) is nn.Linear:
                bias = None if module.bias is None else read_dense(module.bias)
                vars(module)["forward"] = layer = Linear(kernels, packer.unchanged(read(module.weight), bias))
                set_weight(module, PackedWeight(layer))
        read_in_place(modules)
        for tower in towers:
            tower.to(kernels.device, torch.float32 if kernels.activation_dtype == torch.float32 else None)
            if getattr(tower, "_supports_sdpa", False):
                tower.set_attn_implementation("sdpa")
        for own in model.parameters(recurse=False):
            own.data = own.to(kernels.device, kernels.activation_dtype)
        return modules, packer.nbytes + sum(each.nbytes for tower in towers for each in tower.parameters())

    def _leave_unread(self, module: Any, *, is_input: bool) -> None:
        """The model may still ask for a weight's type or device, or look tokens up."""
        zero = torch.zeros((), dtype=self.kernels.activation_dtype, device=self.kernels.device)
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                tensors[name] = None if tensor is None else nn.Parameter(zero.expand(tensor.shape), False)

        def look_up(ids: Tensor) -> Tensor:
            self._looked_up = ids if is_input else self._looked_up
            return zero.new_zeros(*ids.shape, module.embedding_dim)

        if isinstance(module, nn.Embedding):
            vars(module)["forward"] = look_up

    def _stop(self, **arguments: Any) -> None:
        raise TrunkCall(arguments, self._looked_up)
