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
        return Role.VAE if self is Stage.VAE_ENCODE else Role(self.value)


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    ENCODE = "encode"
    DENOISE = "denoise"
    VAE = "vae"
    MIXED = "mixed"

    def runs(self, stage: Stage) -> bool:
        return self is Role.MIXED or self is stage.role


TEXT_STAGES = (Stage.PREFILL, Stage.DECODE)
IMAGE_STAGES = (Stage.ENCODE, Stage.DENOISE, Stage.VAE)
