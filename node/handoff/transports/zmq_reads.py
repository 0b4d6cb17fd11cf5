"""Reads a peer's blocks by asking its handoff socket for their bytes: for a peer that has no stream port to reach."""

from collections.abc import Sequence

import numpy as np

from adapter.auth import Keys
from adapter.handoff import Cells, Read, ReadSpans, Served
from node.handoff.pages import Buffers, Rows
from node.handoff.spans import Spans
from node.handoff.transports.caller import Caller


class ZmqReads:
    def __init__(self, address: str, keys: Keys | None) -> None:
        self._caller = Caller(address, keys)

    def fill(self, buffers: Buffers, pages: Sequence[int], cells: Cells, ticket: bytes) -> None:
        _, data = self._caller.ask(Read(ticket, list(pages), cells, raw=True), Served)
        received, at = np.frombuffer(data, np.uint8), 0
        if len(received) != len(pages) * cells.count * buffers.cell_bytes:
            raise ValueError(f"{len(received)} bytes came for {len(pages)} blocks")
        for view in buffers.views(cells):
            np.asarray(view)[:] = received[at : at + len(view)]  # numpy drops the GIL
            at += len(view)

    def fill_spans(self, buffer: Rows, spans: Spans, ticket: bytes) -> None:
        _, data = self._caller.ask(ReadSpans(ticket, spans.encode()), Served)
        if len(data) != len(buffer):
            raise ValueError(f"{len(data)} bytes came for {len(buffer)}")
        buffer[:] = np.frombuffer(data, np.uint8)

    def close(self) -> None:
        self._caller.close()
