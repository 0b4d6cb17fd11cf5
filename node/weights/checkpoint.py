"""Finds or downloads a checkpoint, and tells what it is without loading it."""

import hashlib
import json
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from node.settings import StartupError
from node.weights.config_files import read_json
from node.weights.pipeline_folder import PipelineFolder, components_of, refuse_pickles

PIPELINE_INDEX = "model_index.json"
SAMPLE_BYTES = 4096  # from three places in each tensor
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_TEXT_FOLDERS = ("1_Pooling", "additional_chat_templates")
# Rewritten by every save, whatever the weights.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "_diffusers_version")

Check = Callable[[Path], None]  # may refuse a text model from its small files, before its weights are downloaded


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def is_diffusion(self) -> bool:
        return (self.folder / PIPELINE_INDEX).is_file()

    @property
    def pipeline(self) -> PipelineFolder:
        return PipelineFolder(self.folder)

    def _files(self, pattern: str) -> list[Path]:
        parts = list(components_of(read_json(self.folder / PIPELINE_INDEX))) if self.is_diffusion else ["."]
        return sorted(path for part in parts for path in (self.folder / part).glob(pattern))

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._files("*.safetensors"))

    def fingerprint(self) -> str:
        """Covers the configs and a sample of every tensor, which tells fine-tunes apart without reading gigabytes."""
        digest = hashlib.sha256()
        for path in self._files("config.json") + self._files("scheduler_config.json"):
            config = {key: value for key, value in read_json(path).items() if key not in _INCIDENTAL_KEYS}
            digest.update(json.dumps(config, sort_keys=True).encode())
        names = [path.relative_to(self.folder).as_posix() for path in self._files("*.safetensors")]
        for sample in sorted(sample for name in _weights_to_use(names) for sample in _samples(self.folder / name)):
            digest.update(sample)
        return digest.hexdigest()[:16]


def _samples(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        samples = []
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            size = min(SAMPLE_BYTES, end - start)
            digest = hashlib.sha256(name.encode())
            for offset in (start, (start + end - size) // 2, end - size):
                file.seek(8 + length + offset)
                digest.update(file.read(size))
            samples.append(digest.digest())
        return samples


def locate(source: str, revision: str | None, *, with_code: bool, check: Check = lambda _: None) -> Checkpoint:
    folder = Path(source).expanduser()
    if folder.is_file():
        raise StartupError(f"{source} is a file. Give the folder with config.json or {PIPELINE_INDEX}, or a hub name.")
    if not folder.is_dir():
        if source.startswith((".", "/", "~")) or source.count("/") > 1:
            raise StartupError(f"There is no folder {source}.")
        folder = _download(source, revision, with_code, check)
    elif revision:
        raise StartupError(f"--revision picks a version on the hub, but {source} is a folder.")
    if not (folder / "config.json").is_file() and not (folder / PIPELINE_INDEX).is_file():
        raise StartupError(f"{source} has neither config.json nor {PIPELINE_INDEX}, so it is not a checkpoint.")
    return Checkpoint(folder.resolve())


def _download(name: str, revision: str | None, with_code: bool, check: Check) -> Path:
    import huggingface_hub as hub  # slow to import, and a folder doesn't need it

    try:
        files = [file.rfilename for file in hub.model_info(name, revision=revision).siblings or []]
    except Exception as error:  # the hub's own, or those of whichever HTTP library it has
        if isinstance(config := _cached_config(name, revision), str):
            return Path(config).parent
        raise StartupError(
            f"{name} is not a folder, and can't be downloaded from Hugging Face: {_cause(error)}\n"
            "Check the name. A gated or private model needs HF_TOKEN."
        ) from None
    try:
        parts: Collection[str] = ()
        if PIPELINE_INDEX in files:
            parts = components_of(read_json(Path(hub.hf_hub_download(name, PIPELINE_INDEX, revision=revision))))
        for part in parts:
            refuse_pickles(name, part, [file for file in files if file.startswith(f"{part}/")])
        patterns = files_to_fetch(files, parts) + ["*.py"] * with_code
        if not parts:
            small = [pattern for pattern in patterns if not pattern.endswith(".safetensors")]
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=small))
            if "config.json" in small and not all((folder / file).exists() for file in {*patterns} - {*small}):
                check(folder)
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except StartupError:
        raise
    except Exception as error:  # the cache may now hold a part of the model, so don't fall back on it
        raise StartupError(
            f"The download of {name} failed: {_cause(error)}\n"
            "Check the network and the free disk space, and start again. A gated model needs HF_TOKEN."
        ) from None


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _cached_config(name: str, revision: str | None) -> object:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=revision) for file in (PIPELINE_INDEX, "config.json"))
    return next((path for path in found if isinstance(path, str)), None)


def files_to_fetch(files: list[str], parts: Collection[str] = ()) -> list[str]:
    """Repositories hold the same weights in several formats. One copy, as safetensors, is enough.

    `parts` are the folders that a pipeline's index names.
    """
    folder_of = {name: name.rpartition("/")[0] for name in files}
    small = [
        name for name in files if name.endswith(_SMALL_FILES) and folder_of[name] in ("", *(parts or _TEXT_FOLDERS))
    ]
    weights = [name for name in files if name.endswith(".safetensors") and folder_of[name] in (parts or ("",))]
    return small + _weights_to_use(weights)


def _weights_to_use(names: list[str]) -> list[str]:
    """Of each folder, the plain weights, or else their float16 variant."""
    folders: dict[PurePosixPath, list[str]] = {}
    for name in names:
        folders.setdefault(PurePosixPath(name).parent, []).append(name)
    chosen = []
    for group in folders.values():
        usual = [name for name in group if PurePosixPath(name).name.startswith(("model", "diffusion_pytorch_model"))]
        plain = [name for name in usual if PurePosixPath(name).name.count(".") == 1]
        chosen += plain or [name for name in usual if ".fp16" in name] or group
    return chosen
