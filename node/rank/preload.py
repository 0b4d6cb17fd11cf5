"""The slow imports of a model's workers, for their fork server. What is left out, each worker imports itself."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from node.diffusion.families import MODULAR
from node.process.messages import Preload
from node.settings import StartupError
from node.weights.checkpoint import Checkpoint

_RANK = ("node.rank.lead", "node.rank.follower")
# transformers and diffusers import their parts on first use. These take seconds, and every model needs them.
_TRANSFORMERS = (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.masking_utils",
    "transformers.generation.utils",
    "transformers.models.auto.tokenization_auto",
)
_DIFFUSERS = ("diffusers.pipelines.pipeline_utils", "diffusers.loaders.lora_pipeline", "diffusers.models.autoencoders")


def preload(model: Preload) -> None:
    with suppress(StartupError):  # the workers will meet it too, and report it
        for module in (*_RANK, *_modules(model)):
            import_module(module)


def _modules(model: Preload) -> tuple[str, ...]:
    checkpoint = Checkpoint(Path(model.folder))
    if checkpoint.is_diffusion:
        modular = ["node.diffusion.modular.pipeline"] * (checkpoint.pipeline.class_name in MODULAR)
        return ("node.rank.boot.diffusion", *modular, *_TRANSFORMERS, *_DIFFUSERS)
    if checkpoint.is_encoder:
        return ("node.rank.boot.encoder", *_TRANSFORMERS)
    from node.text.models.model import runs_on_decoder

    if runs_on_decoder(checkpoint.folder, model.settings.model, model.settings.sharding):
        return ("node.rank.boot.text",)
    return ("node.rank.boot.text", "node.text.models.transformers.model", *_TRANSFORMERS)
