"""Finds the checkpoint that MODEL names, on this machine or on the hub, and downloads what is needed of it."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path, PurePosixPath

from node.settings import NodeSettings, StartupError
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
_IS_ADAPTER = " It is an adapter: serve its base model, with --lora NAME=PATH."

Check = Callable[[Path], None]  # may refuse a text model from its small files, before its weights are downloaded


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
        path = Path(name).expanduser()
        if revision:
            kind = "folder" if path.is_dir() else "file"
            raise StartupError(f"--revision picks a version on the hub, but {source} is a {kind}.")
    elif name.lower().endswith(".gguf") and quant is None:
        raise StartupError(f"There is no file {source}.")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise StartupError(f"There is no folder {name}.")
    else:
        path = _download(name, revision, with_code, check) if quant is None else _download_gguf(name, quant, revision)
    if path.is_dir():
        path = _in_folder(name, path.resolve(), quant)
    return Checkpoint(path if path.is_dir() else _first_shard(path))


def is_local(source: str) -> bool:
    name, quant = _split_quant(source)
    path = Path(name).expanduser()
    return path.exists() if quant is None else path.is_dir()


def _split_quant(source: str) -> tuple[str, str | None]:
    name, _, quant = source.rpartition(":")
    return (name, quant) if name and not Path(source).expanduser().exists() else (source, None)


def _in_folder(name: str, folder: Path, quant: str | None) -> Path:
    """The folder itself, or the GGUF model in it."""
    if quant is not None:
        return folder / pick_quant(name, quant, models_among(_names_under(folder)))
    files = [path.name for path in folder.glob("*")]
    if len(models := _only_gguf(files)) > 1:
        raise StartupError(f"{name} holds several GGUF models. Give the path of one of: {', '.join(models)}.")
    if not models and not (folder / "config.json").is_file() and not index_of(folder):
        adapter = _IS_ADAPTER * ("adapter_config.json" in files)
        raise StartupError(
            f"{name} has neither config.json nor {PIPELINE_INDEX} nor a GGUF model, so it is not a checkpoint.{adapter}"
        )
    return folder / models[0] if models else folder


def _names_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _only_gguf(files: list[str]) -> list[str]:
    """The GGUF models among the files, unless there are other weights to serve."""
    other = index_among(files) or any(name.endswith(".safetensors") and "/" not in name for name in files)
    return [] if other else models_among(files)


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


def _download(name: str, revision: str | None, with_code: bool, check: Check) -> Path:
    import huggingface_hub as hub  # slow to import, and a folder doesn't need it

    try:
        files = _listing(name, revision)
    except Exception as error:  # the hub's own, or those of whichever HTTP library it has
        if not isinstance(config := _cached_config(name, revision), str):
            raise _unreachable(name, error) from None
        with _alone(name):
            missing = _missing_from(Path(config).parent)
        if not missing:
            return Path(config).parent
        raise StartupError(
            f"{name} is only partly in the cache, which lacks {missing[0]}, and the hub can't be reached for the rest: "
            f"{_cause(error)}\nStart again with the network up and HF_HUB_OFFLINE unset. A gated model needs HF_TOKEN."
        ) from None
    if models := _only_gguf(files):
        offers = ", ".join(quants_of(models).values())
        raise StartupError(f"{name} has only GGUF weights. Name it as {name}:QUANT, with one of: {offers}.")
    if not (index := index_among(files)):
        _check_listing(name, files)
    with _downloading(name):
        parts: Collection[str] = ()
        if index:
            parts = components_of(read_json(Path(hub.hf_hub_download(name, index, revision=revision))))
        for part in parts:
            refuse_pickles(name, part, [file for file in files if file.startswith(f"{part}/")])
        patterns = files_to_fetch(files, parts) + ["*.py"] * with_code
        if not parts:
            small = [pattern for pattern in patterns if not pattern.endswith(".safetensors")]
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=small))
            if not all((folder / file).exists() for file in {*patterns} - {*small}):
                check(folder)
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))


def download_files(name: str, revision: str | None, choose: Callable[[list[str]], list[str]]) -> tuple[Path, list[str]]:
    """A snapshot, and the files in it that `choose` picks from the repository's listing. `choose` may raise."""
    import huggingface_hub as hub

    try:
        listing = _listing(name, revision)
    except Exception as error:
        for snapshot in _cached_snapshots(name, revision):
            with suppress(StartupError):
                return snapshot, choose(_names_under(snapshot))
        raise _unreachable(name, error) from None
    files = choose(listing)
    with _downloading(name):
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=[*map(escape, files)])), files


def _check_listing(name: str, files: list[str]) -> None:
    if "config.json" not in files:
        adapter = _IS_ADAPTER * ("adapter_config.json" in files)
        raise StartupError(f"{name} has neither config.json nor {PIPELINE_INDEX}, so it is not a checkpoint.{adapter}")
    for folder in sorted(set(filter(_TEXT_FOLDER.fullmatch, map(_folder_of, files)))):
        own = [file for file in files if _folder_of(file) == folder]
        if any(file.endswith((".bin", ".pt")) for file in own) and not any(".safetensors" in file for file in own):
            raise StartupError(
                f"{name}/{folder} has no safetensors weights. Pickled ones (.bin, .pt) can run code, so Baton never "
                "loads them. Convert them with save_pretrained."
            )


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


def _download_gguf(name: str, quant: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    try:
        files = _listing(name, revision)
    except Exception as error:
        for snapshot in _cached_snapshots(name, revision):
            with suppress(StartupError):
                return _first_shard(_in_folder(name, snapshot, quant))
        raise _unreachable(f"{name}:{quant}", error) from None
    shards = [str(shard) for shard in shards_of(PurePosixPath(pick_quant(name, quant, models_among(files))))]
    if missing := [shard for shard in shards if shard not in files]:
        raise StartupError(f"{name} lacks {missing[0]}, a shard of its {quant}. Use another quant.")
    with _downloading(name):
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=[*map(escape, shards)]), shards[0])


def _listing(name: str, revision: str | None) -> list[str]:
    import huggingface_hub as hub

    return [file.rfilename for file in hub.model_info(name, revision=revision).siblings or []]


def _unreachable(name: str, error: Exception) -> StartupError:
    return StartupError(
        f"{name} is not a folder, and can't be downloaded from Hugging Face: {_cause(error)}\n"
        "Check the name. A gated or private model needs HF_TOKEN."
    )


@contextmanager
def _alone(name: str) -> Iterator[None]:
    """Waits for any other Baton that is downloading the model into this cache.

    The hub's client replaces a file's link even if another process has just made it, and may be reading through it.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    path = Path(constants.HF_HUB_CACHE, ".locks", f"baton--{name.replace('/', '--')}.lock")
    with ExitStack() as held:
        with suppress(OSError):  # a read-only cache, into which nobody downloads
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(WeakFileLock(path))
        yield


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        with _alone(name):
            yield
    except StartupError:
        raise
    except Exception as error:  # the cache may now hold a part of the model, so don't fall back on it
        raise StartupError(
            f"The download of {name} failed: {_cause(error)}\n"
            "Check the network and the free disk space, and start again. A gated model needs HF_TOKEN."
        ) from None


def _cached_snapshots(name: str, revision: str | None) -> list[Path]:
    """Newest first. Each quant lies under the commit that was the latest when it was downloaded."""
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = [each for each in scan_cache_dir().repos if (each.repo_type, each.repo_id) == ("model", name)]
    except CacheNotFound:
        return []
    found = [each for repository in repositories for each in repository.revisions]
    found = [each for each in found if revision in (None, each.commit_hash, *each.refs)]
    found.sort(key=lambda each: ("main" in each.refs, each.last_modified), reverse=True)
    return [each.snapshot_path for each in found]


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _cached_config(name: str, revision: str | None) -> object:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=revision) for file in (*PIPELINE_INDEXES, "config.json"))
    return next((path for path in found if isinstance(path, str)), None)


def files_to_fetch(files: list[str], parts: Collection[str] = ()) -> list[str]:
    """Repositories hold the same weights in several formats. One copy, as safetensors, is enough.

    `parts` are the folders that a pipeline's index names.
    """
    is_wanted = parts.__contains__ if parts else _TEXT_FOLDER.fullmatch
    kept = [name for name in files if is_wanted(_folder_of(name))]
    small = [name for name in files if name.endswith(_SMALL_FILES) and (name in kept or not _folder_of(name))]
    return small + weights_to_use([name for name in kept if name.endswith(".safetensors")])


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
