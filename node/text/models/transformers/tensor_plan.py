"""Chooses how --tp splits each module of a model. The first of these that works is taken.

1. By transformers' plan, if it gives each worker as many heads. The module's own code then runs on those alone.
2. By what `tracing.py` finds that a worker's heads or channels depend on. That also takes one collective.
3. With a collective after each large projection and each call that mixes tokens, as when a norm spans all heads.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from node.cache.layout import KvShape
from node.text.layers.linear import Linear
from node.text.layers.part import Part
from node.text.layers.shares import Heads
from node.text.models.transformers.split_pass import Cut
from node.text.models.transformers.splits import COLWISE, GATHERED, ROWWISE, SPREAD, Splits
from node.text.models.transformers.survey import Survey
from node.text.models.transformers.swap_experts import is_experts
from node.text.models.transformers.tracing import Demand, Trace


class TensorPlan:
    def __init__(self, survey: Survey, part: Part, paths: Container[str], *, narrows: bool, traces: bool) -> None:
        """Of the modules at `paths`. `narrows` allows the first way for attention, and `traces` the other two."""
        self._survey, self._part = survey, part
        self.splits = Splits(dict(survey.styles) if part.sharding.tp > 1 else {})
        self.cuts: dict[int, Cut] = {}  # by the number of the call, in the unsharded model
        mixers = set(survey.mixers.values())
        for path, module in survey.trunk.named_modules() if part.sharding.tp > 1 else ():
            if path not in paths or path not in survey.invocations:
                continue
            if path in mixers and narrows and self._is_planned(path, module):
                self._narrow(path, module)
            elif traces and (path in mixers or self._is_unplanned_mlp(path, module, mixers)):
                self._trace(path, module)

    def _calls(self, path: str) -> list[int]:
        return sorted(call for call, mixer in self._survey.mixers.items() if mixer == path)

    def _styles(self, path: str, module: Any) -> set[str | None]:
        return {self._survey.styles.get(f"{path}.{name}") for name, _ in module.named_children()}

    def _is_planned(self, path: str, module: Any) -> bool:
        whole, tp, styles = self._survey.whole, self._part.sharding.tp, self._styles(path, module)
        for call in self._calls(path):
            need = whole.needs[whole.calls[call]]
            if not isinstance(need, KvShape) or whole.heads[call] % tp or (need.kv_heads % tp and tp % need.kv_heads):
                return False
        return COLWISE in styles and GATHERED not in styles

    def _narrow(self, path: str, module: Any) -> None:
        part, whole, call = self._part, self._survey.whole, self._calls(path)[0]
        self.splits.heads[path] = part.share(whole.heads[call])
        for name, layer in _linears(module).items():
            style, inputs, outputs = self.splits.styles.get(f"{path}.{name}"), layer.matrix.inputs, layer.matrix.outputs
            own, size = part.share(inputs if style == ROWWISE else outputs), getattr(module, "head_dim", 0)
            if style == COLWISE and size and not outputs % size and outputs // size < part.sharding.tp:
                heads = part.kv_heads(outputs // size)
                own = range(heads.start * size, heads.stop * size)
            self.splits.own[f"{path}.{name}"] = own

    def _is_unplanned_mlp(self, path: str, module: Any, mixers: set[str]) -> bool:
        children = [child.forward for child in module.children()]
        linears = [layer for layer in children if isinstance(layer, Linear)]
        if len(linears) < 2 or COLWISE in self._styles(path, module):
            return False
        if any(f"{path}.".startswith(f"{mixer}.") or mixer.startswith(f"{path}.") or not path for mixer in mixers):
            return False
        has_experts = any(map(is_experts, module.modules()))
        # A pair of low rank is too small to be worth a collective.
        return not has_experts and all(2 * each.matrix.outputs > each.matrix.inputs for each in linears[:1])

    def _trace(self, path: str, module: Any) -> None:
        survey, part, splits = self._survey, self._part, self.splits
        linears = {f"{path}.{name}": layer.matrix for name, layer in _linears(module).items()}
        names = {id(matrix.data): name for name, matrix in linears.items()}
        traces = [Trace(module, invocation, survey.kernels, names) for invocation in survey.invocations[path]]
        # The workers meet in collectives, so each works out what all of them need, and they choose alike.
        parts = [replace(part, worker=part.worker - part.tp_rank + rank) for rank in range(part.sharding.tp)]
        found = [[trace.demand(each) for trace in traces] for each in parts]
        demands = [[demand for demand in each if demand] for each in found]
        closed = demands == found

        splits.styles = {name: style for name, style in splits.styles.items() if not name.startswith(f"{path}.")}
        for name, matrix in linears.items():
            if not any(node.path == name for trace in traces for node in trace.nodes):
                continue
            if traces[0].last and name == traces[0].last.path:
                splits.styles[name] = ROWWISE
                splits.own[name] = demands[part.tp_rank][0].columns if closed else part.channels(matrix.inputs)
            elif closed and all(len(_rows(each, name)) < matrix.outputs for each in demands):
                splits.styles[name], splits.own[name] = SPREAD, sorted(_rows(demands[part.tp_rank], name))
            elif closed and not all(_rows(each, name) for each in demands):
                continue  # a worker that needs none of it may lack its input too, so can't compute a share for others
            elif matrix.outputs >= matrix.inputs:  # a narrower one costs less to repeat than to exchange
                splits.styles[name] = GATHERED

        nodes = [node for trace in traces for node in trace.mixers]
        shares = [share for demand in demands[part.tp_rank] for share in demand.shares]
        shares = shares if closed else [node.share_of(part) for node in nodes]
        for call, node, share in zip(self._calls(path), nodes, shares, strict=True):
            self.cuts[call] = Cut(share, node.result.shape[1] // share.total, summed=not closed)
            if isinstance(share, Heads):
                splits.heads[path] = share.own
        if closed and hasattr(module, "expand_kv"):  # only the check at start-up calls it
            size, heads = module.qk_nope_head_dim + module.v_head_dim, splits.heads[path]
            splits.styles[f"{path}.kv_b_proj"] = SPREAD
            splits.own[f"{path}.kv_b_proj"] = range(heads.start * size, heads.stop * size)


def _linears(module: Any) -> dict[str, Linear]:
    """Those within it, but for the ones that a layer such as `Mlp` holds."""
    return {
        name: each.forward
        for name, each in module.named_modules()
        if isinstance(each.forward, Linear) and "forward" not in vars(module.get_submodule(name.rpartition(".")[0]))
    }


def _rows(demands: list[Demand], name: str) -> set[int]:
    return {row for demand in demands for row in demand.rows.get(name, ())}
