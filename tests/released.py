"""The files of a released commit, from the git history."""

import subprocess
from pathlib import Path

import pytest


def released_files(commit: str, folder: Path, *paths: str) -> Path:
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in the git history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder
