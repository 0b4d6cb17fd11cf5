"""Splits a command line into flags and their values, in any of the spellings that vLLM takes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from baton.options.spelling.vllm_flags import SHORT, is_switch

_FLAG = re.compile(r"--?[A-Za-z].*", re.DOTALL)
_OPTIMIZATION = re.compile(r"^-O(\d)$")


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    MANY = auto()  # by being repeated


OwnFlags = Mapping[str, Takes]  # a command's, by their names without the dashes


@dataclass
class Given:
    name: str  # in full, with hyphens, and without the leading dashes
    values: list[str] = field(default_factory=list)


def split(words: list[str], own: OwnFlags) -> tuple[list[Given], list[str]]:
    """The flags, and the words that belong to none. Raises ValueError."""
    flags, loose, left = list[Given](), list[str](), list(words)
    names_model = any(word.partition("=")[0] == "--model" for word in words)
    while left:
        word = left.pop(0)
        if word == "--":
            return flags, loose + left
        if not _FLAG.fullmatch(word):
            loose += [] if word.isspace() else [word]  # a shell makes a blank word of a backslash and a trailing space
            continue
        key, has_value, value = _OPTIMIZATION.sub(r"-O=\1", word).partition("=")
        name, *path = key.split(".")
        name = name.removeprefix("--").replace("_", "-") if name.startswith("--") else SHORT.get(name, name)
        given = Given(name, [value] if has_value else [])
        switch = own[name] is Takes.NOTHING if name in own else is_switch(name)
        if not has_value and not switch and left and (name in own or not _FLAG.fullmatch(left[0])):
            given.values.append(left.pop(0))
        # vLLM's lists have spaces between. Until MODEL has come, the next word may be that.
        while (loose or names_model) and left and left[0] != "--" and not _FLAG.fullmatch(left[0]):
            given.values += filter(str.strip, [left.pop(0)])
        flags.append(_with_field(flags, given, path) if path else given)
    return flags, loose


def _with_field(earlier: list[Given], dotted: Given, path: list[str]) -> Given:
    """`--name.a.b 1` sets one field of the JSON object that `--name` takes, and replaces that flag among `earlier`."""
    spelled = ".".join([dotted.name, *path])
    if len(dotted.values) != 1:
        raise ValueError(f"--{spelled} takes one value.")
    before = [each for each in earlier if each.name == dotted.name]
    earlier[:] = [each for each in earlier if each.name != dotted.name]
    inner = whole = _json_or_text(before[-1].values[0]) if before and before[-1].values else {}
    for key in path[:-1]:
        inner = inner.setdefault(key, {}) if isinstance(inner, dict) else None
    if not isinstance(inner, dict):
        raise ValueError(f"--{spelled} sets a field of something that is no JSON object.")
    last, [text] = path[-1], dotted.values
    inner[last.removesuffix("+")] = text.split(",") if last.endswith("+") else _json_or_text(text)
    return Given(dotted.name, [json.dumps(whole)])


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
