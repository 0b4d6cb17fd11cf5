"""Flags for LoRA adapters."""

import json
import os
import re
from dataclasses import dataclass

import msgspec

from adapter.lora import MAX_LORAS, NAME_RULE, is_name
from baton.options import lists
from baton.options.flags import flag
from node.settings import LoraSettings, NodeSettings, StartupError
from node.weights.paths import exists, expanded

_LORA = LoraSettings()
_NEXT_ADAPTER = re.compile(r"[,\s]+(?=[^,\s=]+\s*=)")  # a path may have spaces and commas


class _Module(msgspec.Struct):
    """The other form that vLLM's --lora-modules takes."""

    name: str
    path: str


@dataclass
class LoraOptions:
    """LoRA"""

    # typer would split a variable at every space, so `_given` reads these two.
    lora: list[str] | None = flag(
        None,
        "Serve an adapter (a folder, a file or a hub name) as the model NAME. Repeat it. $BATON_LORA",
        metavar="NAME=PATH",
        envvar=None,
    )
    lora_dir: list[str] | None = flag(
        None,
        "Let the admin load adapters from under this folder. Repeat it. $BATON_LORA_DIR",
        metavar="DIR",
        envvar=None,
    )
    lora_hub: list[str] | None = flag(
        None, "Let the admin load these adapters from the hub, such as my-team/*. Repeat it.", metavar="OWNER/NAME"
    )
    max_loras: int = flag(_LORA.slots, "Adapters on a rank's device at once. Others are paged in.", min=1, max=256)
    max_lora_rank: int | None = flag(
        None, f"The highest rank that fits. The default is {_LORA.max_rank}, or that of a --lora.", min=1, max=1024
    )
    lora_any_base: bool = flag(False, "Take an adapter that names another base model, if its shapes fit.")

    def added_to(self, settings: NodeSettings) -> NodeSettings:
        adapters = _adapters(_given(self.lora, "BATON_LORA"), settings.served_name or settings.source)
        folders = tuple(map(_folder, _given(self.lora_dir, "BATON_LORA_DIR")))
        hub = tuple(each if "/" in each else f"{each}/*" for each in lists.items(*self.lora_hub or ()))
        if not (adapters or folders or hub):
            return settings
        # With no way to load more, further slots would stay empty.
        slots = self.max_loras if folders or hub else min(self.max_loras, len(adapters))
        lora = LoraSettings(
            adapters=adapters,
            folders=folders,
            hub=hub,
            slots=slots,
            max_rank=self.max_lora_rank or 0,
            any_base=self.lora_any_base,
        )
        return settings.with_model(lora=lora)


def _given(values: list[str] | None, variable: str) -> list[str]:
    return [value.strip() for value in values or os.environ.get(variable, "").splitlines() if value.strip()]


def _adapters(texts: list[str], model_name: str) -> tuple[tuple[str, str], ...]:
    adapters: dict[str, str] = {}
    for name, source in (pair for text in texts for pair in _pairs(text)):
        if not is_name(name):
            raise StartupError(f"--lora: an adapter's name has {NAME_RULE}, unlike {name!r}.")
        if name == model_name:
            raise StartupError(f"--lora: {name} is the base model's name. Give the adapter another.")
        if adapters.setdefault(name, source) != source:
            raise StartupError(f"--lora gives the name {name} to both {adapters[name]} and {source}.")
    if len(adapters) > MAX_LORAS:
        raise StartupError(f"--lora gives {len(adapters)} adapters, and the limit is {MAX_LORAS}.")
    return tuple(adapters.items())


def _pairs(text: str) -> list[tuple[str, str]]:
    if text.startswith("{"):
        try:
            module = msgspec.json.decode(text, type=_Module)
        except msgspec.DecodeError as error:
            example = json.dumps({"name": "sql", "path": "./sql"})
            raise StartupError(f"--lora takes NAME=PATH, or JSON like {example}: {error}") from None
        return [(module.name, module.path)]
    # Sweeps name their folders like lr=3e-4,r=8, which would read as a list.
    is_one = exists(expanded(text.partition("=")[2].strip()))
    items = [text] if is_one else _NEXT_ADAPTER.split(text)
    pairs = [(name.strip(), path.strip()) for name, _, path in (item.partition("=") for item in items)]
    if not all(name and path for name, path in pairs):
        raise StartupError(f"--lora takes NAME=PATH, as in sql=./sql-adapter, not {text!r}.")
    return pairs


def _folder(text: str) -> str:
    return str(expanded(text).absolute())
