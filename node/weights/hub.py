"""The Hugging Face hub and its cache. Its client is slow to import, and a folder doesn't need it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path

from node.settings import StartupError
from node.weights.paths import files_under


def download_files(
    name: str, revision: str | None, choose: Callable[[list[str]], list[str]], *, called: str = ""
) -> tuple[Path, list[str]]:
    """A snapshot, and the files in it that `choose` picks from the repository's listing. `choose` may raise.

    Without the hub, it takes the first cached snapshot that `choose` accepts. `called` replaces `name` in that error.
    """
    try:
        listing = list_files(name, revision)
    except Exception as error:  # the hub's own, or those of whichever HTTP library it has
        for snapshot in _cached_snapshots(name, revision):
            with suppress(StartupError):
                return snapshot, choose(files_under(snapshot))
        raise unreachable(called or name, error) from None
    files = choose(listing)
    with downloading(name):
        return fetch(name, revision, files), files


def list_files(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import model_info

    return [file.rfilename for file in model_info(name, revision=revision).siblings or []]


def fetch(name: str, revision: str | None, files: Iterable[str]) -> Path:
    """Gives their snapshot. Call it within `downloading`."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision, allow_patterns=[*map(escape, files)]))


def fetch_file(name: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision))


def snapshot_with(name: str, revision: str | None, files: Iterable[str]) -> Path | None:
    """The revision's cached snapshot, if it has any of these files."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=revision) for file in files)
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def unreachable(name: str, error: Exception) -> StartupError:
    return StartupError(
        f"{name} is not a folder, and can't be downloaded from Hugging Face: {cause_of(error)}\n"
        "Check the name. A gated or private model needs HF_TOKEN."
    )


@contextmanager
def locked(name: str) -> Iterator[None]:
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
def downloading(name: str) -> Iterator[None]:
    """Holds the lock, and turns any failure into a StartupError."""
    try:
        with locked(name):
            yield
    except StartupError:
        raise
    except Exception as error:  # the cache may now hold a part of the model, so don't fall back on it
        raise StartupError(
            f"The download of {name} failed: {cause_of(error)}\n"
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


def cause_of(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
