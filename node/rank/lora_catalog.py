"""The LoRA adapters that a rank can serve, and their names. See adapter/lora.py."""

from collections import deque
from collections.abc import Iterable

from adapter.lora import MAX_LORAS, Catalog, Lora, forget_oldest_unloaded

MAX_RETIRED = 8  # adapters that are kept after losing their names, for the requests that are under way


class LoraCatalog:
    def __init__(self, loras: Iterable[Lora] = (), *, takes_loads: bool = False, of_pipeline: bool = False) -> None:
        self.of_pipeline = of_pipeline  # its rank serves images or video
        self.by_name = {lora.name: lora for lora in loras}
        self._retired = deque[str](maxlen=MAX_RETIRED)
        self._takes_loads = takes_loads
        self.version = 0  # stays 0 on a rank that has no room for adapters
        self.digests: set[str] = set()
        if self.by_name or takes_loads:
            self._changed()

    def apply(self, lora: Lora) -> bool:
        """False if the catalog has this change already, or a later one."""
        if not lora.supersedes(before := self.by_name.get(lora.name)):
            return False
        self.by_name[lora.name] = lora
        if lora.digest in self._retired:
            self._retired.remove(lora.digest)
        if before and before.digest and all(each.digest != before.digest for each in self.by_name.values()):
            self._retired.append(before.digest)
        forget_oldest_unloaded(self.by_name)
        self._changed()
        return True

    def has_room_for(self, name: str) -> bool:
        return sum(bool(lora.digest) for lora in self.by_name.values() if lora.name != name) < MAX_LORAS

    def _changed(self) -> None:
        self.version += 1
        self.digests = self.message().digests

    def message(self) -> Catalog:
        return Catalog(self.version, list(self.by_name.values()), list(self._retired), self._takes_loads)
