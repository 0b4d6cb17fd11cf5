"""Context parallelism: each of --cp's workers takes every `cp`th token of a step through the model.

Only where tokens meet, in attention and in recurrent layers, does a worker need them all. It gathers their inputs,
computes what its share of the cache allows, and sends each token's part to that token's worker.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from node.kernels.batch import Batch, DeviceTokens, Ints
from node.kernels.pictures import pictures_among
from node.kernels.stripe import NO_KEYS, Partial, Stripe
from node.text.layers.rows import join_bytes, pad_rows, split_bytes


class TokenShare(Batch):
    """One worker's tokens of a `whole` batch, padded to as many as any worker has. It has no pages of its own."""

    def __init__(self, whole: Batch, stripe: Stripe, group: "dist.ProcessGroup | None") -> None:
        self._whole, self.stripe, self._group = whole, stripe, group
        own = range(stripe.number, len(whole), stripe.ways)
        counts = [len(range((own.start - span.first) % own.step, span.length, own.step)) for span in whole.spans]
        padding = -(-len(whole) // stripe.ways) - len(own)
        super().__init__(([0] * count, 0) for count in (*counts, padding) if count)
        self.positions = whole.positions[own.start :: own.step] + [0] * padding
        self.loras = [slot for slot, count in zip(whole.loras, counts, strict=False) if count]
        self.shifts = [shift for shift, count in zip(whole.shifts, counts, strict=False) if count]
        self.longest = whole.longest
        self._own, self._padding = slice(own.start, None, own.step), padding

    @property
    def whole(self) -> Batch:
        return self._whole

    def take_tokens(self) -> None:
        """Apart from the rest, since it may run on the device, and a CUDA graph must then record it."""
        if isinstance(tokens := self.whole.tokens, DeviceTokens):
            self.tokens = DeviceTokens(functional.pad(tokens.ids[self._own], (0, self._padding)).contiguous())
        else:
            self.tokens = tokens[self._own] + [0] * self._padding
        if self.whole.pictures:
            self.pictures = pictures_among(*self.whole.pictures, range(len(self.whole))[self._own], self._padding)

    def on_device(self, device: torch.device, pack: Callable[..., Ints], *arguments: Hashable, room: int = 0) -> Tensor:
        """Through the whole batch, which is the one that a CUDA graph loads anew."""
        return self.whole.on_device(device, _pack_share, self.stripe, pack, *arguments, room=room)

    def attend(
        self, inputs: Sequence[Tensor], out: Tensor, heads: int, sinks: Tensor | None,
        over_stripe: Callable[[list[Tensor], Tensor, Partial], None],
    ) -> None:  # fmt: skip
        """`over_stripe(inputs, out, partial)` is for all tokens. Its results merge by their log-sum-exps."""
        part = out.new_zeros(len(self.whole), out.shape[1])
        lse = out.new_full((len(part), heads), NO_KEYS, dtype=torch.float32)
        over_stripe(self._gather(inputs), part, Partial(self.stripe, lse))
        parts, sums = self._scatter(part, lse)
        scores = sums.mT if sinks is None else torch.cat([sums.mT, sinks.float().expand(len(out), -1)[..., None]], 2)
        weights = scores.softmax(2)[..., : self.stripe.ways].mT
        out.copy_((parts.unflatten(2, (heads, -1)) * weights[..., None]).flatten(2).sum(1))

    def recur(self, inputs: Sequence[Tensor], out: Tensor, own_rows: Callable[[list[Tensor], Tensor], None]) -> None:
        """`own_rows(inputs, out)` is for all tokens, but writes only the rows whose states this worker holds."""
        own_rows(self._gather(inputs), part := out.new_zeros(len(self.whole), out.shape[1]))
        out.copy_(self._scatter(part)[0].sum(1))

    def _gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From [this worker's tokens, width] to [all tokens, width]."""
        own = join_bytes(tensors)
        every = own.new_empty(self.stripe.ways, *own.shape)
        dist.all_gather(list(every.unbind()), own, self._group)
        return [x.flatten(0, 1)[: len(self.whole)] for x in split_bytes(every.transpose(0, 1), tensors)]

    def _scatter(self, *tensors: Tensor) -> list[Tensor]:
        """From [all tokens, width] to [this worker's tokens, the worker that sent it, width]."""
        by_token = pad_rows(join_bytes(tensors), len(self) * self.stripe.ways).unflatten(0, (len(self), -1))
        sent = by_token.transpose(0, 1).contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self._group)
        return split_bytes(received.transpose(0, 1), tensors)


def _pack_share(whole: Batch, stripe: Stripe, pack: Callable[..., Ints], *arguments: Hashable) -> Ints:
    return pack(whole.derived(TokenShare, stripe, None), *arguments)
