"""A worker's cache as the transports see it: one row of bytes for each page, in main memory or on a GPU.

On a GPU, copies run on a stream of their own, so they never queue behind a step. The host keeps the two streams in
order: the scheduler hands over a block for reading only when no unfinished step writes it, and for writing only when
no unfinished step uses it; and a copy has ended by the time its `copying` context has.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapter.handoff import Cells
from node.handoff.pieces import overlap, runs, within
from node.handoff.spans import Spans
from node.kernels.device import upload

Rows = NDArray[np.uint8]  # [pages, bytes]

STAGED_BYTES = 64 * 2**20  # the most that one gather holds in GPU memory, beside the cache


class Buffers(NamedTuple):
    """Pages in main memory, each of which holds these cells."""

    rows: Sequence[Rows] | Rows
    cells: Cells

    @property
    def cell_bytes(self) -> int:
        return len(self.rows[0]) // self.cells.count

    def views(self, wanted: Cells) -> list[memoryview]:
        """The bytes of the wanted cells, page after page."""
        found = runs(self.cells, wanted, self.cell_bytes)
        return [row.data[run.source : run.source + run.size] for row in self.rows for run in found]


class Pages(ABC):
    """Any thread may use it. Cells are packed as in the cache of a worker that holds only those cells."""

    def __init__(self, tensor: Tensor, cells: Cells) -> None:
        self.tensor, self.cells = tensor, cells
        self.page_bytes = tensor.shape[1]
        self.cell_bytes = self.page_bytes // cells.count

    @abstractmethod
    def copying(self) -> AbstractContextManager[None]:
        """The context for `gather`, `scatter` and `download`, and for any work on what they give."""

    @abstractmethod
    def gather(self, pages: Sequence[int], cells: Cells) -> Tensor:
        """A copy, [pages, bytes], on the cache's device."""

    @abstractmethod
    def scatter(self, pages: Sequence[int], cells: Cells, rows: Tensor) -> None: ...

    @abstractmethod
    def gather_spans(self, spans: Spans) -> Tensor:
        """A copy of these bytes, end to end, on the cache's device."""

    @abstractmethod
    def scatter_spans(self, spans: Spans, data: Tensor) -> None: ...

    @abstractmethod
    def download(self, rows: Tensor) -> Rows:
        """Valid once `copying` has ended."""

    @abstractmethod
    def sending(self, pages: Sequence[int], cells: Cells) -> Buffers:
        """Buffers that hold at least these cells."""

    @abstractmethod
    def receiving(self, pages: Sequence[int], cells: Cells) -> AbstractContextManager[Buffers]:
        """Buffers in which to fill these cells. They are in the cache once the context has ended."""

    def fresh(self, pages: Sequence[int]) -> list[int]:
        """The pages that may not be faulted in yet. A cache in main memory gets each at its first use."""
        return []

    def commit(self, page: int) -> None:
        """Faults a `fresh` page in."""
        raise NotImplementedError


class HostPages(Pages):
    """Transports read and write the pages themselves, with no copy in between."""

    def __init__(self, tensor: Tensor, cells: Cells) -> None:
        super().__init__(tensor, cells)
        # numpy copies on the calling thread alone, where torch would start a second thread pool.
        self._rows: Rows = tensor.numpy()
        self._grid = self._rows.reshape(len(tensor), *cells.shape, -1)
        self._committed: set[int] = set()

    def copying(self) -> AbstractContextManager[None]:
        return nullcontext()

    def gather(self, pages: Sequence[int], cells: Cells) -> Tensor:
        return torch.from_numpy(self._grid[list(pages), *within(self.cells, cells)].reshape(len(pages), -1))

    def scatter(self, pages: Sequence[int], cells: Cells, rows: Tensor) -> None:
        self._grid[list(pages), *within(self.cells, cells)] = rows.numpy().reshape(len(pages), *cells.shape, -1)

    def gather_spans(self, spans: Spans) -> Tensor:
        return torch.from_numpy(np.concatenate(spans.views(self._rows)))

    def scatter_spans(self, spans: Spans, data: Tensor) -> None:
        flat, at = data.numpy(), 0
        for view in spans.views(self._rows):
            view[:] = flat[at : at + len(view)]
            at += len(view)

    def download(self, rows: Tensor) -> Rows:
        return rows.numpy()

    def sending(self, pages: Sequence[int], cells: Cells) -> Buffers:
        return Buffers([self._rows[page] for page in pages], self.cells)

    def receiving(self, pages: Sequence[int], cells: Cells) -> AbstractContextManager[Buffers]:
        return nullcontext(self.sending(pages, cells))

    def fresh(self, pages: Sequence[int]) -> list[int]:
        return [page for page in pages if page not in self._committed]

    def commit(self, page: int) -> None:
        """By reading it, which is safe for any page. Reads all of it, so numpy drops the GIL."""
        self._rows[page].max()
        self._committed.add(page)


class DevicePages(Pages):
    """Moves any number of pages with one gather or scatter. Main memory is reached through pinned buffers, which
    torch's allocator reuses. Tests run it on a CPU tensor."""

    def __init__(self, tensor: Tensor, cells: Cells) -> None:
        super().__init__(tensor, cells)
        # A high priority lets a copy's kernels in between those of a step.
        self._stream = torch.cuda.Stream(tensor.device, priority=-1) if tensor.is_cuda else None
        self._word = torch.uint8 if self.cell_bytes % 8 else torch.int64  # indexing moves an element at a time

    @contextmanager
    def copying(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self.tensor.device)  # a new thread starts on GPU 0, and would make a context there
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.record_event().synchronize()

    def gather(self, pages: Sequence[int], cells: Cells) -> Tensor:
        grid = self._grid(self.tensor, self.cells, cells)
        return grid[self._index(pages)].flatten(1).view(torch.uint8)

    def scatter(self, pages: Sequence[int], cells: Cells, rows: Tensor) -> None:
        self._grid(self.tensor, self.cells, cells)[self._index(pages)] = self._grid(rows, cells, cells)

    def gather_spans(self, spans: Spans, peer: Tensor | None = None) -> Tensor:
        """`peer` is another worker's cache to read instead, which this device can address."""
        units, index = self._units(self.tensor if peer is None else peer, spans)
        return units[index].flatten().view(torch.uint8)

    def scatter_spans(self, spans: Spans, data: Tensor) -> None:
        units, index = self._units(self.tensor, spans)
        units[index] = data.to(self.tensor.device, non_blocking=True).view(units.dtype).view(len(index), -1)

    def _units(self, memory: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
        """The memory as [units, words], and the spans as an index in that."""
        unit, index = spans.units()
        words = memory.flatten()[: memory.numel() // unit * unit].view(torch.int32 if unit % 8 else torch.int64)
        return words.view(-1, unit // words.itemsize), upload(index, self.tensor.device)

    def copy_from(self, peer: Tensor, held: Cells, pages: Sequence[int], into: Sequence[int]) -> None:
        """Copies from another worker's cache, which holds the cells `held` and which this device can address."""
        cells = overlap(held, self.cells)
        source, target = self._grid(peer, held, cells), self._grid(self.tensor, self.cells, cells)
        at_once = max(1, STAGED_BYTES // (cells.count * self.cell_bytes))
        with self.copying():
            for theirs, ours in zip(self._index(pages).split(at_once), self._index(into).split(at_once), strict=True):
                target[ours] = source[theirs]

    def download(self, rows: Tensor) -> Rows:
        return self._pinned(*rows.shape).copy_(rows, non_blocking=True).numpy()

    def sending(self, pages: Sequence[int], cells: Cells) -> Buffers:
        with self.copying():
            return Buffers(self.download(self.gather(pages, cells)), cells)

    @contextmanager
    def receiving(self, pages: Sequence[int], cells: Cells) -> Iterator[Buffers]:
        staged = self._pinned(len(pages), cells.count * self.cell_bytes)
        yield Buffers(staged.numpy(), cells)
        with self.copying():
            self.scatter(pages, cells, staged.to(self.tensor.device, non_blocking=True))

    def _grid(self, rows: Tensor, held: Cells, wanted: Cells) -> Tensor:
        """A view, [page, layer, KV head, word], of the wanted cells."""
        return rows.view(self._word).view(len(rows), *held.shape, -1)[:, *within(held, wanted)]

    def _index(self, pages: Sequence[int]) -> Tensor:
        return upload(np.array(pages, np.int64), self.tensor.device)

    def _pinned(self, *shape: int) -> Tensor:
        if self.tensor.is_cuda:
            torch.cuda.set_device(self.tensor.device)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.tensor.is_cuda)
