"""How --tp splits each of a model's linear layers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from node.text.models.transformers import probes

# The styles. All but the last are transformers' own.
COLWISE = "colwise"  # a worker has some rows, and the code that follows sees only those outputs
ROWWISE = "rowwise"  # it has some columns, and the workers' products are summed
GATHERED = "colwise_gather_output"  # it has some rows, and the workers exchange their outputs
SPREAD = "spread"  # it has some rows, and the other outputs are zeros


@dataclass
class Splits:
    """By path from the trunk. Every worker holds the whole of a layer that has no style."""

    styles: dict[str, str] = field(default_factory=dict)
    own: dict[str, Sequence[int]] = field(default_factory=dict)  # rows or columns, if they are not an even share
    heads: dict[str, range] = field(default_factory=dict)  # of attention


def planned_styles(trunk: Any) -> dict[str, str]:
    """How transformers' tensor-parallel plan splits each module or parameter."""
    plan = getattr(trunk.config, "base_model_tp_plan", None) or {}
    styles: dict[str, str] = {}
    for path, module in trunk.named_modules():
        pattern = re.sub(r"\.\d+\.", ".*.", f"{path}.")
        names = (name for name in (*module._modules, *module._parameters) if pattern + name in plan)
        own = {name: plan[pattern + name].removeprefix("unit_") for name in names}  # heads always stay whole here
        if probes.can_split(module, own):
            styles |= {f"{path}.{name}": style.removesuffix("_split_input") for name, style in own.items()}
    return styles
