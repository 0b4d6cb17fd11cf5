"""A picture's embeddings as bytes, and their way from there into a batch.

They have a row for each token that the picture spans: its position on each axis, as int32 and counted from the
picture's start, and then its features in the model's type. Those of a token that is no slot are zeros.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node.kernels.batch import Batch, pack_rotary_positions
from node.kernels.device import upload
from node.kernels.pictures import Slots, Wiring
from node.text.pulls import CHUNK_BYTES
from node.text.step import Embeddings, Row


class EmbeddingFormat:
    def __init__(self, wiring: Wiring, dtype: torch.dtype) -> None:
        self.wiring, self._dtype = wiring, dtype
        self._row_bytes = 4 * wiring.axes + wiring.features * dtype.itemsize

    def pack(self, positions: Tensor, features: Tensor) -> Embeddings:
        """Of [axes, tokens] and [tokens, features]."""
        numbers = np.ascontiguousarray(positions.T.numpy(), np.int32).view(np.uint8)
        rows = np.hstack([numbers, features.to("cpu", self._dtype).view(torch.uint8).numpy()])
        most = max(CHUNK_BYTES // self._row_bytes, 1)
        return [rows[at : at + most].tobytes() for at in range(0, len(rows), most)]

    def check(self, row: Row) -> None:
        for picture, pieces in row.pictures:
            sizes = [divmod(len(piece), self._row_bytes) for piece in pieces]
            if sum(rows for rows, _ in sizes) != picture.end - picture.start or any(rest for _, rest in sizes):
                raise ValueError("A picture's embeddings don't fit its tokens. Were the processor's settings changed?")

    def add_to(self, batch: Batch, rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> None:
        """The rows are the batch's own. Their features get this device and type."""
        wiring, cut = self.wiring, 4 * self.wiring.axes
        batch.shifts = [_shift(row, row.start) for row in rows] if wiring.axes else ()
        if not any(row.pictures for row in rows):
            return
        positions = np.tile(pack_rotary_positions(batch), (wiring.axes, 1))
        indices, features = list[int](), list[NDArray[np.uint8]]()
        for row, span in zip(rows, batch.spans, strict=True):
            offset = span.first - span.start  # from a place in the sequence to one in the batch
            for picture, pieces in row.pictures:
                start, end = max(picture.start, span.start), min(picture.end, span.end)
                own = self._rows(pieces, start - picture.start, end - picture.start)
                slots = np.flatnonzero(np.array(row.work.prompt[start:end]) == wiring.slot)
                indices += (slots + start + offset).tolist()
                features.append(own[slots, cut:])
                if wiring.axes:
                    within = own[:, :cut].copy().view(np.int32).T + picture.start + _shift(row, picture.start)
                    positions[:, start + offset : end + offset] = within
                    positions[:, end + offset : span.end + offset] += picture.shift
        for index in indices:
            batch.tokens[index] = wiring.filler
        joined = upload(np.concatenate(features), device).flatten().view(self._dtype).view(-1, wiring.features)
        batch.pictures = Slots(wiring, indices, positions.tolist()), joined.to(dtype)

    def _rows(self, pieces: Embeddings, start: int, end: int) -> NDArray[np.uint8]:
        found, first = [], 0
        for piece in pieces:
            rows = np.frombuffer(piece, np.uint8).reshape(-1, self._row_bytes)
            found.append(rows[max(start - first, 0) : max(end - first, 0)])
            first += len(rows)
        return np.concatenate(found)


def _shift(row: Row, position: int) -> int:
    return sum(picture.shift for picture in row.work.pictures if picture.end <= position)
