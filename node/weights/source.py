"""What a checkpoint format gives a model: its tensors under transformers' names, each read only when it is wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from node.weights.quantized import Weight

AGAIN = "Download the checkpoint again."


@dataclass(frozen=True)
class Stored:
    """A quantized layer's codes, scales and zeros are one of these, named and shaped as its 16-bit weight would be."""

    path: Path  # for messages
    shape: tuple[int, ...]
    read: Callable[[], Weight]  # raises StartupError
    transposed: bool = False  # `shape` ends in [inputs, outputs], as in gpt-oss's experts, and `read` swaps them
    spare: bool = False  # a bias of zeros, which the model need not have a place for
    read_some: Callable[[range], Weight] | None = None  # some matrices of a stack that `read` would unpack whole


Source = dict[str, Stored]
