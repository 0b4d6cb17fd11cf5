"""Makes one pipeline stage of a model. Every stage runs the trunk's own `forward`, with only some of its layers.

A layer on an earlier stage is replaced by what that stage sent, and so are the embedding tables. All else outside the
layers is small, and every stage has it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from node.text.models.transformers.stand_ins import TOKENS


class Form(NamedTuple):
    """What a module gives, such as a tensor or a tuple of them. It travels as columns of [tokens, width]."""

    example: Any  # from a dry run of `TOKENS` tokens

    @property
    def width(self) -> int:
        return sum(x.numel() // TOKENS for x in _tensors(self.example))

    def flatten(self, value: Any) -> list[Tensor]:
        """A model's own attention may give weights too, for which the example has None."""
        pairs = (
            pair for pair in zip(tree_leaves(value), tree_leaves(self.example), strict=True) if pair[1] is not None
        )
        return [x.movedim(example.shape.index(TOKENS), 0).flatten(1).clone() for x, example in pairs]

    def unflatten(self, rows: Tensor) -> Any:
        columns = iter(rows.split([x.numel() // TOKENS for x in _tensors(self.example)], dim=1))

        def shaped(example: Tensor) -> Tensor:
            shape = list(example.shape)
            del shape[axis := shape.index(TOKENS)]
            own: Tensor = next(columns).unflatten(1, shape)
            return own.movedim(0, axis).clone(memory_format=torch.contiguous_format)

        return tree_map_only(Tensor, shaped, self.example)


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


@dataclass(frozen=True)
class StagePlan:
    stack: str  # the path of the trunk's list of layers
    layers: range
    forms: Sequence[Form]  # of every layer's output
    tables: dict[str, Form]  # of the embedding tables' outputs, by path
    carries_tables: bool  # later layers read those too, so they go along from stage to stage

    @property
    def carried(self) -> dict[str, Form]:
        return self.tables if self.carries_tables else {}

    @property
    def received_width(self) -> int:
        return sum(form.width for form in (self.forms[self.layers.start - 1], *self.carried.values()))


class _Elsewhere(nn.Module):
    """Stands in for a module on another stage. It has that one's plain attributes, and none of its weights."""

    def __init__(self, module: nn.Module, give: Callable[[], Any]) -> None:
        super().__init__()
        vars(self).update((name, value) for name, value in vars(module).items() if not name.startswith("_"))
        self._give = give

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._give()


class Stage:
    """Not thread-safe."""

    def __init__(self, plan: StagePlan) -> None:
        self._plan = plan
        self._received = torch.empty(0)
        self._tables: dict[str, list[Tensor]] = {}  # their outputs in this step, as columns
        self._output: Any = None  # of the stage's last layer
        self._sent: list[Tensor] = []  # the same, as columns

    def install(self, trunk: nn.Module) -> ExitStack:
        """Replaces the modules of other stages. Closing the returned stack puts them back."""
        plan, undo = self._plan, ExitStack()
        stack: Any = trunk.get_submodule(plan.stack)
        for number, layer in enumerate(list(stack)):
            if number not in plan.layers:
                stack[number] = _Elsewhere(layer, partial(self._skip, number))
                undo.callback(stack.__setitem__, number, layer)
        undo.enter_context(stack[plan.layers[-1]].register_forward_hook(self._keep_output))
        for path in plan.tables:
            table = trunk.get_submodule(path)
            if plan.layers.start:
                trunk.set_submodule(path, stand_in := _Elsewhere(table, partial(self._table, path)))
                stand_in.weight = nn.Parameter(torch.empty(0, dtype=table.weight.dtype), False)  # type: ignore[arg-type]
                undo.callback(trunk.set_submodule, path, table)
            elif plan.carries_tables:
                undo.enter_context(table.register_forward_hook(partial(self._keep_table, path)))
        return undo

    @contextmanager
    def running(self, received: Tensor | None) -> Iterator[list[Tensor]]:
        """The context for one run of the trunk. Afterwards the list has the columns for the next stage, if any."""
        plan, sent = self._plan, list[Tensor]()
        if received is not None:
            widths = [form.width for form in (plan.forms[plan.layers.start - 1], *plan.carried.values())]
            self._received, *tables = received.split(widths, dim=1)
            self._tables = {path: [rows] for path, rows in zip(plan.carried, tables, strict=True)}
        yield sent
        if self._sent:
            sent += [*self._sent, *(rows for path in plan.carried for rows in self._tables[path])]
        self._output, self._sent, self._tables = None, [], {}

    def _skip(self, number: int) -> Any:
        """The trunk may change a layer's output in place, so the one that counts is taken afresh."""
        if self._output is None or number == self._plan.layers.start - 1:
            self._output = self._plan.forms[self._plan.layers.start - 1].unflatten(self._received)
        return self._output

    def _table(self, path: str) -> Any:
        form, rows = self._plan.tables[path], self._received
        return form.unflatten(self._tables[path][0] if path in self._tables else rows.new_zeros(len(rows), form.width))

    def _keep_output(self, _: nn.Module, __: Any, output: Any) -> None:
        plan, self._output = self._plan, output
        if plan.layers.stop < len(plan.forms):
            self._sent = plan.forms[plan.layers[-1]].flatten(output)

    def _keep_table(self, path: str, _: nn.Module, __: Any, output: Any) -> None:
        self._tables[path] = self._plan.tables[path].flatten(output)
