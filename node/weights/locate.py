"""Finds the checkpoint that MODEL names, on this machine or on the hub."""

from pathlib import Path

from node.settings import NodeSettings, StartupError
from node.weights.checkpoint import Checkpoint
from node.weights.download import Check, adapter_hint, download_checkpoint, download_gguf, only_gguf
from node.weights.formats.gguf.names import models_among, pick_quant, shards_of
from node.weights.paths import exists, expanded, files_under
from node.weights.pipeline_folder import PIPELINE_INDEX, index_of


def locate_with_draft(settings: NodeSettings, check: Check = lambda _: None) -> Checkpoint:
    """The draft model comes first, since it is small and so fails fast."""
    model, draft = settings.rank.model, None
    if model.draft_model:
        try:
            draft = locate(model.draft_model, None, with_code=model.trust_remote_code)
        except StartupError as error:
            raise StartupError(f"--draft-model: {error}") from None
    own = locate(settings.source, settings.revision, with_code=model.trust_remote_code, check=check)
    return Checkpoint(own.folder, draft)


def locate(source: str, revision: str | None, *, with_code: bool, check: Check = lambda _: None) -> Checkpoint:
    """`source` is a folder, a GGUF file or a hub name. A folder or a hub name may end in `:QUANT`."""
    name, quant = _split_quant(source)
    if is_local(source):
        path = expanded(name)
        if revision:
            kind = "folder" if path.is_dir() else "file"
            raise StartupError(f"--revision picks a version on the hub, but {source} is a {kind}.")
    elif name.lower().endswith(".gguf") and quant is None:
        raise StartupError(f"There is no file {source}.")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise StartupError(f"There is no folder {name}.")
    elif quant is None:
        path = download_checkpoint(name, revision, with_code, check)
    else:
        path = download_gguf(name, quant, revision)
    if path.is_dir():
        path = _in_folder(name, path.resolve(), quant)
    return Checkpoint(path if path.is_dir() else _first_shard(path))


def is_local(source: str) -> bool:
    name, quant = _split_quant(source)
    path = expanded(name)
    return exists(path) and (quant is None or path.is_dir())


def _split_quant(source: str) -> tuple[str, str | None]:
    name, _, quant = source.rpartition(":")
    return (name, quant) if name and not exists(expanded(source)) else (source, None)


def _in_folder(name: str, folder: Path, quant: str | None) -> Path:
    """The folder itself, or the GGUF model in it."""
    if quant is not None:
        return folder / pick_quant(name, quant, models_among(files_under(folder)))
    files = [path.name for path in folder.glob("*")]
    if len(models := only_gguf(files)) > 1:
        raise StartupError(f"{name} holds several GGUF models. Give the path of one of: {', '.join(models)}.")
    if not models and not (folder / "config.json").is_file() and not index_of(folder):
        raise StartupError(
            f"{name} has neither config.json nor {PIPELINE_INDEX} nor a GGUF model, so it is not a checkpoint."
            + adapter_hint(files)
        )
    return folder / models[0] if models else folder


def _first_shard(path: Path) -> Path:
    shards = shards_of(path.parent.resolve() / path.name)  # in the hub's cache, a file is a link to a nameless blob
    for number, shard in enumerate(shards, 1):
        if not shard.is_file():
            part = f" It is shard {number} of {len(shards)}, which must all be in one folder." * (len(shards) > 1)
            raise StartupError(f"There is no file {shard}.{part}")
    if path.suffix.lower() != ".gguf" and not _begins_as_gguf(path):
        raise StartupError(
            f"{path} is a file. Give the folder with config.json or {PIPELINE_INDEX}, a GGUF file, or a hub name."
        )
    return shards[0]


def _begins_as_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise StartupError(f"Can't read {path}: {error.strerror}.") from None
