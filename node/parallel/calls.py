"""What a lead and its followers say to each other. Tensors go by torch.distributed, right behind their call."""

from msgspec import Struct

from adapter.handoff import Shard
from adapter.payload import Process
from node.cache.tables import State
from node.kernels.pictures import Slots


class Forward(Struct, frozen=True, tag=True, array_like=True):
    rows: list[tuple[list[int], int, list[list[int]]]]  # tokens, start and page tables
    states: list[list[State]]
    wanted: list[int]
    tokens_follow: bool = False  # they are only on the lead's device, and `rows` has zeros
    loras: list[int | None] = []  # this and the next are as in `Batch`
    shifts: list[int] = []
    slots: Slots | None = None  # their features follow


class Logits(Struct, frozen=True, tag=True, array_like=True):
    rows: int


class Spec(Struct, frozen=True, array_like=True):
    dtype: str
    shape: list[int]


class Predict(Struct, frozen=True, tag=True, array_like=True):
    latents: Spec
    timesteps: Spec
    conditions: list[dict[str, Spec]]
    lora: int | None = None  # the slot of all the rows' adapter


class Joined(Struct, frozen=True, tag=True):
    """A follower has loaded its shard."""

    worker: int
    key: bytes
    process: Process
    fingerprint: str
    address: str  # of its handoff socket
    shard: Shard | None


class Done(Struct, frozen=True, tag=True):
    """The call has ended. A text step on a GPU has only been queued."""

    refusal: str | None = None  # the model turned the input down, and the worker can go on
    expert_tokens: list[int] = []  # see `Dispatch.expert_tokens`; from one worker of each holder and stage


Call = Forward | Logits | Predict
