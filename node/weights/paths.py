"""Paths as users type them. pathlib raises for some, where a message should say that nothing is there."""

import os
from pathlib import Path


def expanded(source: str | Path) -> Path:
    """With its `~` replaced. That of an unknown user stays, as in `~models/llama` for `~/models/llama`."""
    return Path(os.path.expanduser(source))  # noqa: PTH111


def exists(path: Path) -> bool:
    """False too for a name that is too long, or in a folder that is closed."""
    return os.access(path, os.F_OK)


def files_under(folder: Path) -> list[str]:
    """As the hub lists a repository's. A link whose file has gone is left out."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
