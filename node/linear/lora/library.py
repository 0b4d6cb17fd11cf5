"""The weights of a rank's LoRA adapters, fitted to its model and ready to be paged in."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from adapter.lora import Lora
from node.linear.lora.paging import Pager
from node.settings import LoraSettings, StartupError
from node.weights.lora.locate import Located, locate_allowed_lora, locate_lora
from node.weights.lora.weights import Update

log = logging.getLogger("baton.rank")

Updates = dict[str, Update]


class Fitted(NamedTuple):
    digest: str
    updates: Updates  # by the paths of the pager's targets


Reader = Callable[[str, Located], Fitted]  # takes an adapter's name and its files; raises StartupError


class LoraLibrary:
    def __init__(self, pager: Pager, reader: Reader, settings: LoraSettings, *, restarted: bool = False) -> None:
        """Reads the adapters that flags give. Raises StartupError.

        A `restarted` rank does without one that it can no longer read, or the base and all the others would stay down.
        """
        self.pager, self.settings, self._reader = pager, settings, reader
        self.weights: dict[str, Updates] = {}  # by digest
        self.from_flags: list[Lora] = []
        for name, source in settings.adapters:
            try:
                lora, self.weights[lora.digest] = self._read(name, locate_lora(source), 0)
            except StartupError as error:
                if not restarted:
                    raise StartupError(f"Can't serve the adapter {name}. {error}") from None
                log.error("This rank restarts without the adapter %s. %s", name, error)
            else:
                self.from_flags.append(lora)

    def read(self, wanted: Lora) -> tuple[Lora, Updates]:
        """For an admin's request, whose digest may still be unknown. It may take minutes. Raises StartupError."""
        lora, updates = self._read(wanted.name, locate_allowed_lora(wanted.source, self.settings), wanted.revision)
        if wanted.digest not in ("", lora.digest):
            raise StartupError(f"{wanted.source} holds other weights than it did when it was loaded. Load it again.")
        return lora, updates

    def _read(self, name: str, located: Located, revision: int) -> tuple[Lora, Updates]:
        digest, updates = self._reader(name, located)
        return Lora(name, digest, located.source, revision), updates
