"""The pass that serves requests: where a model's tokens meet, Baton's kernels run over the paged cache."""

from typing import Any

from torch import Tensor

from node.cache.layout import Cache, KvShape
from node.cache.state_cache import StateShape
from node.kernels.batch import Batch
from node.kernels.interface import Convolution, Kernels, Recurrence, as_rows
from node.text.layers import recurrent
from node.text.layers.attention import Attention
from node.text.models.transformers.dry_run import Plan
from node.text.models.transformers.hooks import Pass
from node.text.models.transformers.pictures import bidirectional_runs


class PagedPass(Pass):
    def __init__(self, kernels: Kernels, plan: Plan, batch: Batch, cache: Cache) -> None:
        self._kernels, self._needs, self._batch, self._cache = kernels, plan.needs, batch, cache
        self._calls = iter(plan.calls)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        need = self._needs[index := next(self._calls)]
        assert isinstance(need, KvShape)
        extras = options["scaling"], need.window or None, options.get("softcap"), options.get("s_aux")
        out = query.new_empty(*query.shape[:2], value.shape[2])
        q, k, v = (as_rows(x, x.shape[1] * x.shape[2]) for x in (query, key, value))
        runs = self._batch.whole.derived(bidirectional_runs, bool(need.window))
        Attention(self._kernels, index, *extras).into(q, k, v, out.flatten(1), self._batch, self._cache, both_ways=runs)
        return out

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return recurrent.convolve(self._kernels, x, convolution, self._batch, self._cache.states[next(self._calls)])

    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor:
        return recurrent.recur(self._kernels, inputs, self._batch, self._cache.states[next(self._calls)])


class Written(Exception):
    """Ends a `WritingPass`."""


class WritingPass(PagedPass):
    """For a model of one layer whose output is not wanted. It ends once the keys and values are in the cache."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        super().attend(query, key, value, latent, options)
        raise Written
