"""Downloads the files of a checkpoint that Baton reads, after refusing what their names or the small ones rule out."""

import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from node.settings import StartupError
from node.weights import hub
from node.weights.checkpoint import Checkpoint, weights_to_use
from node.weights.config_files import read_json
from node.weights.formats.gguf.names import models_among, pick_quant, quants_of, shards_of
from node.weights.pipeline_folder import (
    PIPELINE_INDEX,
    PIPELINE_INDEXES,
    components_of,
    index_among,
    index_of,
    refuse_pickles,
)
from node.weights.sentence_modules import read_modules

_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
# Where a text model keeps files: at its root, in sentence-transformers' modules, and with its named templates.
_TEXT_FOLDER = re.compile(r"|\d+_\w+|additional_chat_templates")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")

Check = Callable[[Path], None]  # may refuse a text model from its small files, before its weights are downloaded


def download_checkpoint(name: str, revision: str | None, with_code: bool, check: Check) -> Path:
    try:
        files = hub.list_files(name, revision)
    except Exception as error:  # the hub's own, or those of whichever HTTP library it has
        return _from_cache(name, revision, error)
    if models := only_gguf(files):
        offers = ", ".join(quants_of(models).values())
        raise StartupError(f"{name} has only GGUF weights. Name it as {name}:QUANT, with one of: {offers}.")
    if not (index := index_among(files)):
        _check_listing(name, files)
    with hub.downloading(name):
        parts = components_of(read_json(hub.fetch_file(name, revision, index))) if index else {}
        for part in parts:
            refuse_pickles(name, part, [file for file in files if file.startswith(f"{part}/")])
        wanted = files_to_fetch(files, parts) + [file for file in files if with_code and file.endswith(".py")]
        if not parts:
            folder = hub.fetch(name, revision, (file for file in wanted if not file.endswith(".safetensors")))
            if not all((folder / file).exists() for file in wanted if file.endswith(".safetensors")):
                check(folder)
        return hub.fetch(name, revision, wanted)


def download_gguf(name: str, quant: str, revision: str | None) -> Path:
    """Gives the quant's first shard."""

    def choose(files: list[str]) -> list[str]:
        shards = [str(shard) for shard in shards_of(PurePosixPath(pick_quant(name, quant, models_among(files))))]
        if missing := [shard for shard in shards if shard not in files]:
            raise StartupError(f"{name} lacks {missing[0]}, a shard of its {quant}. Use another quant.")
        return shards

    snapshot, shards = hub.download_files(name, revision, choose, called=f"{name}:{quant}")
    return snapshot / shards[0]


def files_to_fetch(files: list[str], parts: Collection[str] = ()) -> list[str]:
    """Repositories hold the same weights in several formats. One copy, as safetensors, is enough.

    `parts` are the folders that a pipeline's index names.
    """
    is_wanted = parts.__contains__ if parts else _TEXT_FOLDER.fullmatch
    kept = [name for name in files if is_wanted(_folder_of(name))]
    small = [name for name in files if name.endswith(_SMALL_FILES) and (name in kept or not _folder_of(name))]
    return small + weights_to_use([name for name in kept if name.endswith(".safetensors")])


def only_gguf(files: list[str]) -> list[str]:
    """The GGUF models among the files, unless there are other weights to serve."""
    other = index_among(files) or any(name.endswith(".safetensors") and "/" not in name for name in files)
    return [] if other else models_among(files)


def adapter_hint(files: list[str]) -> str:
    """Follows a message that these files are no checkpoint."""
    return " It is an adapter: serve its base model, with --lora NAME=PATH." * ("adapter_config.json" in files)


def _check_listing(name: str, files: list[str]) -> None:
    if "config.json" not in files:
        adapter = adapter_hint(files)
        raise StartupError(f"{name} has neither config.json nor {PIPELINE_INDEX}, so it is not a checkpoint.{adapter}")
    for folder in sorted(set(filter(_TEXT_FOLDER.fullmatch, map(_folder_of, files)))):
        own = [file for file in files if _folder_of(file) == folder]
        if any(file.endswith((".bin", ".pt")) for file in own) and not any(".safetensors" in file for file in own):
            raise StartupError(
                f"{name}/{folder} has no safetensors weights. Pickled ones (.bin, .pt) can run code, so Baton never "
                "loads them. Convert them with save_pretrained."
            )


def _from_cache(name: str, revision: str | None, error: Exception) -> Path:
    """For when `error` kept the hub from listing its files."""
    if (snapshot := hub.snapshot_with(name, revision, (*PIPELINE_INDEXES, "config.json"))) is None:
        raise hub.unreachable(name, error) from None
    with hub.locked(name):
        missing = _missing_from(snapshot)
    if missing:
        raise StartupError(
            f"{name} is only partly in the cache, which lacks {missing[0]}, and the hub can't be reached for the rest: "
            f"{hub.cause_of(error)}\n"
            "Start again with the network up and HF_HUB_OFFLINE unset. A gated model needs HF_TOKEN."
        ) from None
    return snapshot


def _missing_from(snapshot: Path) -> list[str]:
    """What an interrupted download may have left out, as far as the files that are there can tell."""
    if index := index_of(snapshot):
        folders = [snapshot / part for part in components_of(read_json(index))]
        missing, weighty = [], [folder for folder in folders if (folder / "config.json").exists()]
    else:
        modules = read_modules(snapshot)
        folders = [module.folder for module in modules if module.kind != "Normalize"]  # which has no files
        has_tokenizer = any(any(snapshot.glob(pattern)) for pattern in _TOKENIZER_FILES)
        missing = [] if has_tokenizer or Checkpoint(snapshot).is_eagle else ["its tokenizer"]
        weighty = [snapshot, *(module.folder for module in modules if module.kind == "Dense")]
    missing += [f"{folder.name}/" for folder in folders if not folder.is_dir()]
    for folder in weighty:
        if not (found := weights_to_use([path.name for path in folder.glob("*.safetensors") if path.exists()])):
            missing.append("its weights" if folder == snapshot else f"the weights of {folder.name}")
        for name, count in {match.groups() for match in map(_SHARD.fullmatch, found) if match}:
            shards = (f"{name}-{number:0{len(count)}}-of-{count}.safetensors" for number in range(1, int(count) + 1))
            missing += [shard for shard in shards if shard not in found]
    return missing


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
