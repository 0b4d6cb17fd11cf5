"""What a node and its ranks are told at start-up."""

from typing import Literal

from msgspec import Struct

from adapter.roles import Role

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Kernels = Literal["auto", "avx512", "avx2", "torch"]


class StartupError(Exception):
    """A cause that the user can mend. It is shown as one message, without a traceback."""


class ModelSettings(Struct, frozen=True, kw_only=True):
    """How to load and run a checkpoint."""

    dtype: Dtype = "auto"
    kernels: Kernels = "auto"
    kv_blocks: int | None = None  # None sizes the cache from the rank's memory
    block_size: int = 16
    max_batch: int = 64  # requests that a rank runs at once
    max_batch_tokens: int = 512  # tokens in one text step
    max_model_len: int | None = None
    chat_template: str | None = None  # the template's text
    trust_remote_code: bool = False


class Seat(Struct, frozen=True, kw_only=True):
    """A rank's role and its share of the machine."""

    role: Role
    device: str = "cpu"
    cores: tuple[int, ...] = ()
    threads: int = 1
    memory: int = 2**31  # bytes of its device that the rank may fill: weights, cache and activations
