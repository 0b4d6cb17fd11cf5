"""Random LoRA adapters for the tiny pipelines, in the layouts that trainers save, and ranks that serve them."""

from pathlib import Path

import diffusers
import peft
import torch
from safetensors.torch import save_file

from adapter.roles import Role
from node.diffusion.lora.library import pipeline_library
from node.settings import LoraSettings
from tests.node.diffusion.ranks import Ranks, runner

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def save_diffusers(folder: Path, base: Path, targets: dict, seed: int = 0, **config) -> Path:
    """As diffusers' training scripts do. `targets` has the target modules of each component."""
    pipeline, arguments = diffusers.DiffusionPipeline.from_pretrained(base), {}
    torch.manual_seed(seed)
    for name, modules in targets.items():
        own = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config, target_modules=modules, init_lora_weights=False)
        getattr(pipeline, name).add_adapter(own)
        arguments[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipeline, name))
        arguments[f"{name}_lora_adapter_metadata"] = own.to_dict()
    pipeline.save_lora_weights(folder, **arguments)
    return folder / "pytorch_lora_weights.safetensors"


def kohya(shapes: dict, rank: int = 4, alpha: float = 2.0, seed: int = 0) -> dict:
    """The tensors for layers that have these names, and weights of these shapes."""
    tensors, generator = {}, torch.Generator().manual_seed(seed)
    for name, (outputs, *inputs) in shapes.items():
        down = torch.randn(rank, *inputs, generator=generator)
        up = torch.randn(outputs, rank, *[1] * len(inputs[1:]), generator=generator)
        tensors[f"{name}.lora_down.weight"] = (down / down[0].numel() ** 0.5).half()
        tensors[f"{name}.lora_up.weight"], tensors[f"{name}.alpha"] = (up / 3).half(), torch.tensor(alpha).half()
    return tensors


def kohya_shapes(model, prefix: str, within: tuple[str, ...], renamed: dict | None = None) -> dict:
    """Of the layers whose paths have one of the words `within`."""
    shapes = {}
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and any(word in path for word in within):
            for ours, theirs in (renamed or {}).items():
                path = path.replace(ours, theirs)
            shapes[prefix + path.replace(".", "_")] = layer.weight.shape
    return shapes


def write(path: Path, tensors: dict, **metadata) -> Path:
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, metadata or None)
    return path


def adapted(base: Path, *files: Path, roles=(Role.MIXED,), **settings) -> Ranks:
    """Ranks with each adapter in the slot of its place. `digests` has what each rank calls them."""
    lora = LoraSettings(adapters=tuple((str(n), str(file)) for n, file in enumerate(files)), slots=len(files))
    runners, digests = [runner(base, role, lora=lora, **settings) for role in roles], []
    for each in runners:
        library = pipeline_library(each.packing, lora)
        digests.append([own.digest for own in library.from_flags])
        for slot, digest in enumerate(digests[-1]):
            assert library.pager.page_in(slot, library.weights[digest]) is None
    ranks = Ranks(*runners * (3 // len(runners)))
    ranks.digests, ranks.lora = digests, 0
    return ranks
