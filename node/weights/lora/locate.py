"""Finds the files that an adapter's source names, on this machine or on the hub."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from node.settings import LoraSettings, StartupError
from node.weights.hub import download_files
from node.weights.lora.config import CONFIG
from node.weights.paths import exists, expanded
from node.weights.pipeline_folder import PICKLES

WEIGHTS = "adapter_model.safetensors"
_DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"
_WHOLE_MODEL = re.compile(r"(model|diffusion_pytorch_model|consolidated)\b")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*))?(?:@(\w[\w./-]*))?")
_NOISE_LEVEL = re.compile(r"(?<![a-z])(high|low)(?:noise)?(?![a-z])")


class Located(NamedTuple):
    folder: Path
    source: str  # names the same files on another host, and later: an absolute path, or OWNER/NAME[/PATH]@COMMIT
    files: tuple[Path, ...]  # of weights: one, or one for each of a video model's two denoisers

    @property
    def is_peft(self) -> bool:
        return self.files[0].name == WEIGHTS and exists(self.folder / CONFIG)


def locate_lora(source: str) -> Located:
    """For a source that the node's operator gave: a folder, a file, or OWNER/NAME[/PATH][@REVISION]."""
    path = expanded(source)
    if not exists(path) and (match := _HUB_NAME.fullmatch(source)):
        return _download(*match.groups())
    return _at(_folder_of(path.absolute()))


def locate_allowed_lora(source: str, settings: LoraSettings) -> Located:
    """For a source that came in a request. A refusal tells nothing of what lies outside the allowed places."""
    allowed = [Path(folder).resolve() for folder in settings.folders]
    for path in (_folder_of(folder / source) for folder in allowed):  # an absolute source stays as it is
        if _lies_in(allowed, path) and (exists(path) or Path(source).is_absolute()):
            located = _at(path)
            if not all(_lies_in(allowed, file) for file in (located.folder / CONFIG, *located.files)):
                raise StartupError(f"The files in {located.folder} are links that lead out of every --lora-dir.")
            return located
    match = _HUB_NAME.fullmatch(source)
    if match and any(fnmatchcase(match[1].lower(), pattern.lower()) for pattern in settings.hub):
        return _download(*match.groups())
    places = [
        *(f"--lora-dir {folder}" for folder in settings.folders),
        *(f"--lora-hub {each}" for each in settings.hub),
    ]
    raise StartupError(f"{source} is in none of the places that this node allows: {', '.join(places) or 'none'}.")


def is_for_low_noise(file_name: str) -> bool:
    """By the last "high" or "low" among its words, as in low_noise_model.safetensors or styleLow.safetensors."""
    return _NOISE_LEVEL.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", file_name).lower())[-1:] == ["low"]


def check_is_peft(located: Located) -> None:
    """A text model takes no other kind."""
    if not located.is_peft:
        raise StartupError(f"{located.source} has no {CONFIG} and {WEIGHTS}, so it is not an adapter that peft saved.")


def _lies_in(folders: list[Path], path: Path) -> bool:
    try:
        return any(map(path.resolve().is_relative_to, folders))
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a NUL
        return False


def _folder_of(path: Path) -> Path:
    return path.parent if path.name in (CONFIG, WEIGHTS) else path


def _at(path: Path) -> Located:
    try:
        folder, names = (path.parent, [path.name]) if path.is_file() else (path, os.listdir(path))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        raise StartupError(f"There is no {'file' if path.suffix == '.safetensors' else 'folder'} {path}.") from None
    except OSError as error:
        raise StartupError(f"Can't read {path}: {error.strerror}.") from None
    return Located(folder, str(path), tuple(folder / name for name in _weights_among(str(path), names)))


def _download(name: str, inside: str | None, revision: str | None) -> Located:
    path = PurePosixPath(inside or "")
    path = path.parent if path.name in (CONFIG, WEIGHTS) else path
    where = str(name / path)

    def choose(listing: list[str]) -> list[str]:
        own = {file.name: str(file) for file in map(PurePosixPath, listing) if path in (file, file.parent)}
        return [own[each] for each in (*_weights_among(where, list(own)), CONFIG) if each in own]

    snapshot, names = download_files(name, revision, choose)
    files = tuple(snapshot / each for each in names if not each.endswith(CONFIG))
    return Located(files[0].parent, f"{where}@{snapshot.name}", files)


def _weights_among(where: str, names: list[str]) -> list[str]:
    if usual := next((name for name in (WEIGHTS, _DIFFUSERS_WEIGHTS) if name in names), None):
        return [usual]
    files = [name for name in names if name.lower().endswith(".safetensors") and not name.startswith(".")]
    found = sorted((name for name in files if not _WHOLE_MODEL.match(name)), key=lambda x: (is_for_low_noise(x), x))
    if not found:
        pickled = " Pickled weights can run code, so Baton never loads them. Save them again as safetensors."
        raise StartupError(
            f"{where} has no {WEIGHTS}, nor any other adapter's safetensors."
            + pickled * any(name.endswith(PICKLES) for name in names)
        )
    is_pair = len(found) == 2 and "high" in found[0].lower() and list(map(is_for_low_noise, found)) == [False, True]
    if len(found) > 1 and not is_pair:
        raise StartupError(f"{where} holds several adapters. Add one's name to the path: {', '.join(found[:20])}.")
    return found
