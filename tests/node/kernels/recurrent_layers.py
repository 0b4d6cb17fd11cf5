"""Recurrent layers with random inputs, their plain formulas, and a driver that feeds them to any back end in steps."""

from typing import NamedTuple

import torch
from torch.nn import functional

from node.cache.state_cache import StateShape
from node.cache.tables import State
from node.kernels.batch import Batch
from node.kernels.interface import Convolution, Recurrence
from tests.node.kernels.caches import SPARE, STALE, stale_state_cache


class ConvolutionLayer(NamedTuple):
    shape: StateShape
    channels: int
    fused: bool  # with a bias and SiLU

    def draw(self, tokens):
        """The tensors that have a row for each token, and those that don't."""
        weights = {"weight": torch.randn(self.shape.rows + 1, self.channels)}
        return {"x": torch.randn(tokens, self.channels)}, weights | {"bias": torch.randn(self.channels)}

    @property
    def width(self):
        return self.channels

    def run(self, kernels, out, batch, cache, x, weight, bias):
        kernels.convolve(x, Convolution(weight, bias if self.fused else None, self.fused), out, batch, cache)

    def by_definition(self, x, weight, bias):
        padded = functional.pad(x.T, (self.shape.rows, 0))
        y = functional.conv1d(padded, weight.T[:, None], groups=self.channels).T
        return functional.silu(y + bias) if self.fused else y


class RecurrenceLayer(NamedTuple):
    shape: StateShape
    key_heads: int
    decay: str  # one for each "head", "row" or "column"
    delta: bool

    def draw(self, tokens):
        heads, rows, columns = self.shape.heads, self.shape.rows, self.shape.columns
        inputs = {name: torch.randn(tokens, self.key_heads * rows) * rows**-0.5 for name in ("query", "key")}
        inputs["value"] = torch.randn(tokens, self.width)
        inputs["log_decay"] = -torch.rand(tokens, heads * {"head": 1, "row": rows, "column": columns}[self.decay]) / 4
        if self.delta:
            inputs["beta"] = torch.rand(tokens, heads)
        return inputs, {"rates": torch.rand(heads, rows, columns) * 2} if self.decay == "column" else {}

    @property
    def width(self):
        return self.shape.heads * self.shape.columns

    def run(self, kernels, out, batch, cache, **inputs):
        kernels.recur(Recurrence(**inputs, normalize=self.delta, scale=0.7), out, batch, cache)

    def by_definition(self, query, key, value, log_decay, beta=None, rates=None):
        """As attention, with no state: token t takes from each s <= t, by their product and the decay in between."""
        heads, rows, tokens = self.shape.heads, self.shape.rows, len(query)
        shared = torch.arange(heads) * self.key_heads // heads
        query, key = (x.double().view(tokens, -1, rows)[:, shared] for x in (query, key))
        if self.delta:
            query, key = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        steps = log_decay.double().view(tokens, heads, -1)
        total = (steps[..., None] if rates is None else steps[:, :, None] * rates).cumsum(0)
        between = (total[:, None] - total).exp()  # [t, s, head, row, column]
        values = value.double().view(tokens, heads, -1).permute(1, 2, 0)[..., None]  # [head, column, s, 1]
        if self.delta:  # the values that are stored solve u[t] = beta[t] (v[t] - what k[t] takes from the earlier u)
            betas = beta.double().T[:, None, :, None]
            overlaps = torch.einsum("thr,shr,tshrc->hcts", key, key, between).tril(-1)
            values = torch.linalg.solve(torch.eye(tokens) + betas * overlaps, betas * values)
        weights = torch.einsum("thr,shr,tshrc->hcts", query * 0.7, key, between).tril()
        return (weights @ values).flatten(0, 1)[..., 0].T.float()


LAYERS = {
    "convolution": ConvolutionLayer(StateShape(3, 3, 70), 170, fused=True),
    "plain convolution": ConvolutionLayer(StateShape(1, 2, 16), 16, fused=False),
    "gated delta": RecurrenceLayer(StateShape(4, 20, 83), 2, "head", delta=True),
    "gated delta with a decay for each row": RecurrenceLayer(StateShape(3, 10, 7), 3, "row", delta=True),
    "mamba-2": RecurrenceLayer(StateShape(3, 16, 64), 1, "head", delta=False),
    "mamba": RecurrenceLayer(StateShape(3, 5, 21), 1, "column", delta=False),
}


class Sequences:
    """Some sequences for one layer, and a cache with a state block for every position of each."""

    def __init__(self, layer, lengths, device="cpu"):
        self.layer, self.device = layer, device
        self._inputs = [layer.draw(length)[0] for length in lengths]
        self._weights = layer.draw(1)[1]
        self._lengths = lengths
        self.clear()

    def clear(self):
        self.cache = stale_state_cache(self.layer.shape, sum(self._lengths), self.device)
        self._free = torch.randperm(len(self.cache.pages)).view(-1, self.cache.block_pages).tolist()
        self.blocks = {}  # by (sequence, position)

    def by_definition(self, sequence):
        return self.layer.by_definition(**self._inputs[sequence], **self._weights)

    def step(self, kernels, rows, *, in_place=False):
        """Runs rows of (sequence, start, *stops), with a state written at each stop, and returns each row's outputs."""
        states = []
        for sequence, start, *stops in rows:
            states.append([State(start, self.blocks[sequence, start])] if start else [])
            if in_place and start:
                self._free.append(self.blocks.pop((sequence, start)))
            for stop in stops:
                self.blocks[sequence, stop] = self._free.pop()
                states[-1].append(State(stop, self.blocks[sequence, stop]))
        batch = Batch([([0] * (row[-1] - row[1]), row[1]) for row in rows], states)
        parts = {name: [self._inputs[row[0]][name][row[1] : row[-1]] for row in rows] for name in self._inputs[0]}
        # Each tensor is a part of a wider one, whose NaNs show any access beyond a row.
        inputs = {name: _widened(torch.cat(each).to(self.device))[:, 1:-1] for name, each in parts.items()}
        out = _widened(torch.zeros(len(batch), self.layer.width, device=self.device))
        weights = {name: weight.to(self.device) for name, weight in self._weights.items()}
        self.layer.run(kernels, out[:, 1:-1], batch, self.cache, **inputs, **weights)
        assert out[:, [0, -1]].isnan().all()
        assert (self.cache.pages[:, :SPARE] == STALE).all()
        assert (self.cache.pages[[page for block in self._free for page in block]] == STALE).all()
        return out[:, 1:-1].cpu().split([span.length for span in batch.spans])


def _widened(x):
    return functional.pad(x, (1, 1), value=torch.nan)
