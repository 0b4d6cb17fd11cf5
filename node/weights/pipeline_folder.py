"""What a diffusers folder holds, read without loading a model."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from node.settings import StartupError
from node.weights.config_files import read_json

# diffusion_pytorch_model.fp16.safetensors, model.fp16-00001-of-00002.safetensors, model-00001-of-00002.safetensors
_WEIGHTS = re.compile(r"[^.]+(?:\.(?P<variant>[^.-]+)(?:-\d+-of-\d+)?)?\.safetensors")
_DENOISER = re.compile(r"unet|transformer(_\w+)?")
PICKLES = (".bin", ".ckpt", ".pt", ".pth")
PIPELINE_INDEX = "model_index.json"
PIPELINE_INDEXES = (PIPELINE_INDEX, "modular_model_index.json")  # a pipeline with no ordinary form has only the second


def index_among(files: Container[str]) -> str | None:
    return next((name for name in PIPELINE_INDEXES if name in files), None)


def index_of(folder: Path) -> Path | None:
    return next((folder / name for name in PIPELINE_INDEXES if (folder / name).is_file()), None)


def components_of(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that an index names. A modular one also says where it came from."""
    return {
        name: (entry[0], entry[1])
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list) and len(entry) > 1 and isinstance(entry[0], str)
    }


def refuse_pickles(source: object, component: str, files: list[str]) -> None:
    """Unpickling can run code, and the fingerprint covers only safetensors."""
    pickles = sorted(name for name in files if name.endswith(PICKLES))
    if pickles and not any(name.endswith(".safetensors") for name in files):
        raise StartupError(
            f"The {component} of {source} has only pickled weights ({pickles[0]}), and Baton loads only safetensors. "
            "If you trust them, convert them with DiffusionPipeline.from_pretrained(OLD).save_pretrained(NEW)."
        )


class PipelineFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        index = read_json(file := index_of(path) or path / PIPELINE_INDEX)
        declared = index.get("_class_name")
        if not declared:
            raise StartupError(f"{file} has no _class_name. Save the pipeline with diffusers.")
        self.has_own_class = isinstance(declared, list)  # [module, class]
        self.class_name: str = declared[-1] if self.has_own_class else declared
        self.components = components_of(index)
        self.absent = [name for name, entry in index.items() if entry == [None, None]]  # such as T5, left out of SD3
        # The arguments of the pipeline itself, such as the boundary between Wan 2.2's denoisers
        self.settings = {name: entry for name, entry in index.items() if name not in self.components}

    def config(self, component: str) -> dict[str, Any]:
        """Empty for a component that is no model."""
        path = self.path / component / "config.json"
        return read_json(path) if path.exists() else {}

    @property
    def denoisers(self) -> list[str]:
        """Wan 2.2 has two: `transformer` for high noise, and `transformer_2` for low."""
        return sorted(filter(_DENOISER.fullmatch, self.components))

    @property
    def makes_video(self) -> bool:
        """A guess from the names of its classes, for the command line. Only a rank's card can tell."""
        return any(re.search("3DModel|Video", self.components[name][1]) for name in self.denoisers)

    def weight_files(self, component: str) -> list[Path]:
        """Those of the variant that is loaded."""
        variant, files = self.variant_of(component), sorted((self.path / component).glob("*"))
        return [file for file in files if (match := _WEIGHTS.fullmatch(file.name)) and match["variant"] == variant]

    def own_code(self) -> list[str]:
        """The classes that the folder's own Python files define."""
        classes = [
            class_name
            for name, (library, class_name) in self.components.items()
            if (self.path / name / f"{library}.py").exists()
        ]
        return [self.class_name, *classes] if self.has_own_class else classes

    def check(self, trust_remote_code: bool) -> None:
        if (classes := self.own_code()) and not trust_remote_code:
            raise StartupError(
                f"{self.path} brings its own code for {', '.join(classes)}. If you trust it, pass --trust-remote-code."
            )
        for name in self.components:
            refuse_pickles(self.path, name, [file.name for file in (self.path / name).glob("*")])
            if name not in self.denoisers and (quantization := self.config(name).get("quantization_config")):
                method = quantization.get("quant_method", "an unnamed method")
                raise StartupError(
                    f"The {name} of {self.path} is quantized with {method}, and Baton reads only a denoiser so. "
                    "Use that component's 16-bit or 32-bit weights."
                )

    def variants(self, component: str) -> set[Any]:
        """The component's weight variants, such as "fp16", with None for the plain weights."""
        matches = (_WEIGHTS.fullmatch(file.name) for file in (self.path / component).glob("*"))
        return {match["variant"] for match in matches if match}

    def variant(self) -> str | None:
        """Which weights to load: the plain ones, unless some model lacks them."""
        for name in self.components:
            variants = self.variants(name)
            if variants and None not in variants:
                return next((each for each in ("fp16", "bf16") if each in variants), min(variants))
        return None

    def variant_of(self, component: str) -> str | None:
        """The pipeline's variant, if the component has it."""
        return variant if (variant := self.variant()) in self.variants(component) else None
