"""Linear layers, and the embedding, which shares its matrix with a tied output head."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from node.kernels.batch import DeviceTokens, token_ids
from node.kernels.interface import Kernels, Matrix, Norm
from node.text.layers.part import Part
from node.text.layers.shares import Channels


@dataclass(frozen=True, slots=True)
class Linear:
    """Whole, or column-parallel: it gives only this worker's outputs."""

    kernels: Kernels
    matrix: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.product(x, self.matrix)

    def into(self, x: Tensor, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        self.kernels.linear(x, self.matrix, out, norm=norm, add=add)


@dataclass(frozen=True, slots=True)
class SideBySide:
    """Layers that read one input, and whose outputs follow each other."""

    layers: tuple[Linear, ...]

    def into(self, x: Tensor, out: Tensor, *, norm: Norm | None = None) -> None:
        widths = [layer.matrix.outputs for layer in self.layers]
        for layer, columns in zip(self.layers, out.split_with_sizes(widths, dim=1), strict=True):
            layer.into(x, columns, norm=norm)


@dataclass(frozen=True, slots=True)
class RowLinear(Linear):
    """Row-parallel: it has this worker's inputs. The workers' products are summed, so only the first has the bias."""

    part: Part
    first_input: int = 0

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.matrix.inputs:  # the layer before it gave every worker's channels
            x = x.narrow(-1, self.first_input, self.matrix.inputs)
        self.part.sum(out := self.kernels.product(x, self.matrix))
        return out

    def into(self, x: Tensor, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        # The sum must count the residual once, so all workers but the first overwrite it.
        self.kernels.linear(x, self.matrix, out, norm=norm, add=add and self.part.tp_rank == 0)
        self.part.sum(out)


@dataclass(frozen=True, slots=True)
class GatheredLinear(Linear):
    """Column-parallel, and a call gives every worker all the outputs."""

    part: Part
    outputs: int

    def __call__(self, x: Tensor) -> Tensor:
        own = self.kernels.product(x.flatten(0, -2), self.matrix)
        return self.part.gather(own, self.outputs).view(*x.shape[:-1], self.outputs)


@dataclass(frozen=True, slots=True)
class SpreadLinear(Linear):
    """Column-parallel, for code that expects every worker's outputs but uses only this one's. The rest are zeros."""

    rows: Channels

    def __call__(self, x: Tensor) -> Tensor:
        return self.rows.spread(self.kernels.product(x, self.matrix))


@dataclass(frozen=True, slots=True)
class Absent:
    """A linear layer of which this worker has no share, as when there are more workers than heads."""

    kernels: Kernels
    part: Part
    outputs: int
    summed: bool  # it is row-parallel, so the others wait for this worker's zeros

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_zeros(*x.shape[:-1], self.outputs)
        if self.summed:
            self.part.sum(out)
        return out


@dataclass(frozen=True, slots=True)
class Embedding:
    """A worker holds its share of the vocabulary, and gives zeros for the rest."""

    kernels: Kernels
    matrix: Matrix
    part: Part
    vocab_size: int

    def into(self, tokens: Sequence[int], out: Tensor) -> None:
        if self.part.sharding.tp == 1:
            self.kernels.embed(self.matrix, tokens, out)
            return
        held = self.part.share(self.vocab_size)
        ids = token_ids(tokens, out.device) - held.start
        own = ids.clamp(0, len(held) - 1)
        self.kernels.embed(self.matrix, DeviceTokens(own), out)
        out.masked_fill_((own != ids)[:, None], 0)
        self.part.sum(out)
