"""Reads a checkpoint's tensors one at a time, and checks them against what its config implies."""

from collections.abc import Callable, Sequence
from pathlib import Path

from node.settings import StartupError
from node.weights.formats.choice import open_source
from node.weights.quantized import Weight, copied, join_rows, narrowed
from node.weights.rounding import cut_inputs
from node.weights.source import AGAIN, Source


class TensorFiles:
    def __init__(
        self,
        folder: Path,
        *,
        sliced: bool,
        before_cut: Callable[[Weight], Weight] = lambda x: x,
        source: Source | None = None,
    ) -> None:
        """`sliced` says that most tensors will be taken in part, as by a worker of a sharded rank.

        `before_cut` gets a weight's whole rows, before its `columns` are taken.
        `source` is for a folder whose files are not named as transformers names them.
        """
        self._sliced, self._before_cut = sliced, before_cut
        self._folder = folder
        self._unread = open_source(folder, sliced=sliced) if source is None else source

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(
        self,
        name: str,
        *shape: int,
        experts: range | None = None,
        rows: range | Sequence[range] | None = None,
        columns: range | None = None,
    ) -> Weight:
        """A tensor of [rows], [rows, columns] or [experts, rows, columns], or only the given part of each axis.

        Several ranges of rows are joined end to end.
        """
        if name not in self._unread:
            raise StartupError(f"{self._folder} lacks the tensor {name}, which its config calls for. {AGAIN}")
        stored = self._unread.pop(name)
        if stored.shape != shape:
            raise StartupError(
                f"{name} in {stored.path} has shape {stored.shape}, but the config implies {shape}. {AGAIN}"
            )
        weight = narrowed(stored.read(), experts)
        if columns is not None:
            weight = cut_inputs(self._before_cut(weight), columns)
        row_axis = max(len(shape) - 2, 0)
        pieces = [narrowed(weight, each, row_axis) for each in ([rows] if isinstance(rows, range | None) else rows)]
        return copied(pieces[0]) if self._sliced and len(pieces) == 1 else join_rows(pieces)

    def skip(self, *prefixes: str) -> None:
        """Marks tensors that another worker reads, so that `check_all_taken` ignores them."""
        if prefixes:
            self._unread = {name: where for name, where in self._unread.items() if not name.startswith(prefixes)}

    def check_all_taken(self) -> None:
        # Older checkpoints saved the rotary frequencies, which the config determines.
        unread = (name for name, stored in self._unread.items() if not stored.spare)
        if left := sorted(name for name in unread if not name.endswith("rotary_emb.inv_freq")):
            raise StartupError(
                f"{self._folder} holds {len(left)} tensors that its config does not explain, such as {left[0]}. "
                "Check that the config belongs to these weights."
            )
