"""Watches one dry run of the unsharded model, to learn how its modules are called and which of them mix tokens."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from node.text.models.transformers.definition import Unsupported
from node.text.models.transformers.stand_ins import TOKENS, DryKernels, DryPass
from node.text.models.transformers.tracing import Invocation

TOKEN_IDS, POSITIONS = torch.arange(3, 3 + TOKENS), torch.arange(TOKENS)


class Survey:
    """Modules are named by their paths from the trunk."""

    def __init__(self, trunk: Any, kernels: DryKernels, styles: dict[str, str]) -> None:
        """The trunk has Baton's layers on `kernels`. `styles` is transformers' own tensor-parallel plan for it."""
        self.trunk, self.kernels, self.styles = trunk, kernels, styles
        self.invocations = defaultdict[str, list[Invocation]](list)
        self.outputs: dict[str, Any] = {}
        self.finished: list[str] = []  # in the order in which their calls ended
        self.mixers: dict[int, str] = {}  # the innermost module that made each of `whole.calls`
        self.calls_within: dict[str, range] = {}
        self._begun: list[int] = []
        self.whole = DryPass()
        with ExitStack() as hooks:
            for path, module in trunk.named_modules():
                if "forward" not in vars(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._begin))
                    hooks.enter_context(module.register_forward_hook(partial(self._end, path), with_kwargs=True))
            self.result: Tensor = self.whole.run(trunk, TOKEN_IDS, POSITIONS, None)[0][0]
        backwards = DryPass(checks_masks=False).run(trunk, TOKEN_IDS.flip(0), POSITIONS.flip(0), self.whole.mask)
        if not self.whole.needs or not self.gives_the_same(backwards[0][0].flip(0)):
            raise Unsupported(
                "it has a layer that mixes tokens in a way of its own, or it ignores the positions it is given"
            )

    def gives_the_same(self, result: Tensor) -> bool:
        return bool((self.result - result).norm() <= 1e-4 * self.result.norm())

    def _begin(self, *_: object) -> None:
        self._begun.append(len(self.whole.calls))

    def _end(self, path: str, _: nn.Module, arguments: Any, options: Any, output: Any) -> None:
        self.invocations[path].append(Invocation(arguments, options))
        self.outputs[path] = output
        self.finished.append(path)
        self.calls_within[path] = range(self._begun.pop(), len(self.whole.calls))
        for call in self.calls_within[path]:
            self.mixers.setdefault(call, path)
