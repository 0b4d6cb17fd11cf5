import shutil
from functools import cache, partial

import pytest

from tests.node.diffusion import pipelines
from tests.node.diffusion.modular import checkpoints

SAVERS = {
    "sd1": pipelines.save_stable_diffusion,
    "sd2": partial(pipelines.save_stable_diffusion, version=2),
    "sd-inpainting": partial(pipelines.save_stable_diffusion, inpainting=True),
    "sd-strict": partial(pipelines.save_stable_diffusion, safety_checker="strict"),
    "sd-lenient": partial(pipelines.save_stable_diffusion, safety_checker="lenient"),
    "lcm": pipelines.save_lcm,
    "sdxl": pipelines.save_sdxl,
    "sdxl-inpainting": partial(pipelines.save_sdxl, inpainting=True),
    "playground": partial(pipelines.save_sdxl, latent_moments=True),
    "sd3": pipelines.save_sd3,
    "sd3-without-t5": partial(pipelines.save_sd3, t5=False),
    "flux-dev": pipelines.save_flux,
    "flux-schnell": partial(pipelines.save_flux, schnell=True),
    "qwen-image": pipelines.save_qwen_image,
    "pixart": pipelines.save_pixart,
    "wan": checkpoints.save_wan,
    "wan-image": partial(checkpoints.save_wan, image=True),
    "wan-experts": partial(checkpoints.save_wan, experts=True),
    "wan-experts-image": partial(checkpoints.save_wan, experts=True, image=True),
    "wan-dense": partial(checkpoints.save_wan, dense=True),
    "ltx": checkpoints.save_ltx,
    "flux2": checkpoints.save_flux2,
    "flux2-klein": partial(checkpoints.save_flux2, klein=True),
    "z-image": checkpoints.save_z_image,
    "qwen-image-edit": checkpoints.save_qwen_image_edit,
}

SAMPLERS = {
    "ancestral": ("EulerAncestralDiscreteScheduler", {}),
    "dpm": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "dpm-sde": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "kdpm2-ancestral": ("KDPM2AncestralDiscreteScheduler", {}),
    "edm": ("EDMDPMSolverMultistepScheduler", {"sigma_min": 0.002, "sigma_max": 80.0}),
    "flow-heun": ("FlowMatchHeunDiscreteScheduler", {}),
    "flow-dpm": ("DPMSolverMultistepScheduler", {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}),
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder for a name such as "sd1" or "sd1+heun". Tests share it, and must not change it."""

    @cache
    def folder(name: str):
        path = tmp_path_factory.mktemp("pipeline")
        base, _, sampler = name.partition("+")
        if not sampler:
            return SAVERS[name](path)
        class_name, config = SAMPLERS[sampler]
        return pipelines.set_sampler(shutil.copytree(folder(base), path, dirs_exist_ok=True), class_name, **config)

    return folder
