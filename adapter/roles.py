"""Stages, and the roles that may run them."""

from enum import StrEnum


class Stage(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    VAE_ENCODE = "vae_encode"  # turns the picture of an edit into latents
    ENCODE = "encode"
    DENOISE = "denoise"
    VAE = "vae"

    @property
    def role(self) -> "Role":
        return _ROLES[self]


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    ENCODE = "encode"
    DENOISE = "denoise"
    VAE = "vae"
    MIXED = "mixed"

    def runs(self, stage: Stage) -> bool:
        return self is Role.MIXED or self is stage.role


_ROLES = {stage: Role.VAE if stage is Stage.VAE_ENCODE else Role(stage.value) for stage in Stage}
TEXT_STAGES = (Stage.PREFILL, Stage.DECODE)
IMAGE_STAGES = (Stage.ENCODE, Stage.DENOISE, Stage.VAE)
ADAPTED_STAGES = frozenset(Stage) - {Stage.VAE_ENCODE, Stage.VAE}  # those that take a slot for their LoRA adapter
