"""Reads an adapter's files, and matches its layers to the pipeline's, or says why it is not this pipeline's.

It needs only the models' configs. So a rank of any role checks the whole adapter, and all give it the same digest.
"""

import json
from pathlib import Path

import diffusers
from torch import Tensor

from node.diffusion.lora.layouts import FUSE, half_of, to_peft
from node.diffusion.packing.outline import adaptable_components, adaptable_layers, outline
from node.settings import StartupError
from node.weights.config_files import Json, read_json
from node.weights.lora.config import CONFIG, LoraConfig, lora_config
from node.weights.lora.locate import Located, is_for_low_noise
from node.weights.lora.weights import Update, map_copy
from node.weights.pipeline_folder import PipelineFolder
from node.weights.source import AGAIN

_METADATA = "lora_adapter_metadata"  # where diffusers saves peft's config, in the file's header


class PipelineLoraReader:
    def __init__(self, folder: PipelineFolder, max_rank: int) -> None:
        self._class = getattr(diffusers, folder.class_name, None)
        self._denoisers, self._max_rank = folder.denoisers, max_rank
        self._models = {name: outline(folder, name) for name in adaptable_components(folder)}
        self._layers = {name: adaptable_layers(model) for name, model in self._models.items()}

    def read(self, located: Located) -> dict[str, Update]:
        """By paths that begin with the component's name. A convolution's weights are flattened."""
        if len(located.files) > len(self._denoisers):
            raise StartupError(
                "It has files for a high-noise and a low-noise denoiser, and this model has one denoiser."
            )
        fields = read_json(located.folder / CONFIG) if located.is_peft else {}
        updates = {path: update for file in located.files for path, update in self._read_file(file, fields).items()}
        if (rank := max(len(update.a) for update in updates.values())) > self._max_rank:
            raise StartupError(
                f"Its rank is {rank}, over the limit of {self._max_rank}. Give nodes --max-lora-rank {rank}."
            )
        return dict(sorted(updates.items()))

    def _read_file(self, file: Path, fields: Json) -> dict[str, Update]:
        first, (tensors, metadata) = self._denoisers[0], map_copy(file)
        if not tensors:
            raise StartupError(f"{file} holds no tensors. {AGAIN}")
        configs = self._configs(file, metadata, fields)
        halves = dict[tuple[str, str], dict[str, Tensor]]()
        for key, tensor in to_peft(tensors, self._class, first, self._models[first], self._layers[first]).items():
            if (half := half_of(key)) is None:
                raise StartupError(f"It holds {key}, which is no layer's lora_A or lora_B. {FUSE}")
            component, _, path = half[0].partition(".")
            if halves.setdefault((component, path), {}).setdefault(half[1], tensor) is not tensor:
                raise StartupError(f"It holds several adapters' weights for {half[0]}. Save one at a time.")
        if not halves:
            raise StartupError(f"{file} adapts no layer of this model.")
        # Wan 2.2's two denoisers have the same layers, so only its name tells which of them a file is for.
        moved = {first: self._denoisers[-1]} if is_for_low_noise(file.name) else {}
        return dict(
            self._fit(moved.get(component, component), path, pair, configs.get(component))
            for (component, path), pair in halves.items()
        )

    def _configs(self, file: Path, metadata: dict[str, str], fields: Json) -> dict[str, LoraConfig]:
        """peft's settings for each component that has any. Without them, an update's scale is 1."""
        if _METADATA in metadata:
            try:
                fields = dict(json.loads(metadata[_METADATA]))
            except (ValueError, TypeError, RecursionError):
                raise StartupError(f"The {_METADATA} of {file} is no JSON object. {AGAIN}") from None
        by_component = dict[str, Json]()
        for key, value in fields.items():
            component, _, field = key.rpartition(".")
            by_component.setdefault(component or self._denoisers[0], {"peft_type": "LORA"})[field] = value
        return {component: lora_config(own, file) for component, own in by_component.items()}

    def _fit(self, component: str, path: str, pair: dict[str, Tensor], config: LoraConfig | None) -> tuple[str, Update]:
        layers, name = self._layers.get(component, {}), f"{component}.{path}"
        # transformers has taken text_model out of the paths of some CLIP classes.
        spellings = path, path.removeprefix("text_model."), f"text_model.{path}"
        if (own := next(filter(layers.__contains__, spellings), None)) is None:
            raise StartupError(
                f"It adapts {name}, which is no linear or convolution layer of this model's "
                f"{' or '.join(self._layers)}. It may be for another base model."
            )
        if missing := {"A", "B"} - pair.keys():
            raise StartupError(f"It lacks lora_{min(missing)} of {name}. {AGAIN}")
        a, b, (outputs, inputs) = pair["A"], pair["B"], layers[own].weight.flatten(1).shape
        if min(a.dim(), b.dim()) < 2 or (a[0].numel(), len(b), b[0].numel()) != (inputs, outputs, len(a)):
            raise StartupError(
                f"It is for another base model: its weights for {name} are {list(a.shape)} and {list(b.shape)}, "
                f"and this model's layer is {list(layers[own].weight.shape)}."
            )
        if config and config.rank(path) != len(a):
            raise StartupError(f"Its weights for {name} have rank {len(a)}, but its config says {config.rank(path)}.")
        return f"{component}.{own}", Update(a.flatten(1), b.flatten(1), config.scale(path) if config else 1.0)
