"""Where LoRA adapters attach to a model: its linear layers, under their names in transformers."""

from collections.abc import Sequence
from typing import NamedTuple

from node.kernels.lora import LoraStack
from node.weights.lora.weights import Update


class Module(NamedTuple):
    """A linear layer, and the part of it that this worker holds."""

    path: str  # from the model's trunk, such as layers.0.self_attn.q_proj
    outputs: int
    inputs: int
    rows: Sequence[int] | None = None  # None: all
    columns: range | None = None


class Target(NamedTuple):
    module: Module
    stack: LoraStack
    layer: int  # among those that the stack's matrix fuses

    def write(self, slot: int, update: Update | None) -> None:
        """Takes the whole layer's update. Workers that split the inputs each add a partial sum, as for the weight."""
        rows, columns = self.module.rows, self.module.columns
        if update and rows is not None:
            update = update._replace(b=update.b[list(rows)])
        if update and columns is not None:
            update = update._replace(a=update.a[:, columns.start : columns.stop])
        self.stack.write(slot, self.layer, update)
