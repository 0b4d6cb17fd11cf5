"""Reads --output, which names the reports of `baton bench` and `baton simulate`."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from node.settings import StartupError
from node.weights.paths import expanded


class ReportFiles(NamedTuple):
    json: Path
    html: Path


def report_files(output: str, in_folder: str | None = None) -> ReportFiles:
    """Checked now, so that a long run does not end with nowhere to write.

    With `in_folder`, the output may be a folder, and that is the files' name there.
    """
    path = expanded(output)
    if in_folder and (path.is_dir() or output.endswith("/")):
        path /= in_folder
    stem = re.sub(r"\.(json|html)$", "", str(path))
    files = ReportFiles(Path(f"{stem}.json"), Path(f"{stem}.html"))
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK) or any(file.is_dir() for file in files):
        raise StartupError(f"--output can't write {files.json} and {files.html}. Name a file in a folder that exists.")
    return files
