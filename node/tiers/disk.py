"""Does the jobs of a folder of blocks. Any call may hang, so none is made on a thread that others wait for.

Nodes share a folder with no locks: a file appears by a rename, never changes, and may be deleted by anyone. Baton's
own files have the names below, are plain files, and belong to this user. It touches nothing else, and follows no link.
"""

import errno
import hashlib
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from node.settings import TierSettings
from node.tiers import block_file
from node.tiers.block_file import BadFile, Header, Subject
from node.tiers.host import Entry
from node.tiers.jobs import Clear, Fault, File, FolderJob, Lookup, Read, Sweep, Write
from node.tiers.tier import Geometry, Name

ROOT = "baton-kv"
_MODEL = re.compile(r"[0-9a-f]{32}")
_BLOCK = re.compile(r"([0-9a-f]{64})-(0|[1-9][0-9]{0,3})-([1-9][0-9]{0,9})\.kv(\.[0-9a-f]{16}\.tmp)?")
_ID = re.compile(r"[0-9a-f]{16}\.id")
ABANDONED_SECONDS = 60.0  # a temporary file this old has lost its writer
READERS = 4  # a disk, and more so a network, is fastest with several reads under way

_Place = tuple[int, str]  # an open folder, and a name in it


class Contents(Protocol):
    """The bytes of host memory."""

    def pages(self, entry: Entry) -> list[memoryview]: ...

    def describe(self, entry: Entry, block: Subject) -> tuple[Header, Sequence[memoryview]]:
        """A file's header, and what follows its pages."""

    def adopt(self, entry: Entry, header: Header, annex: bytes) -> None:
        """The entry's pages have been read from a file with this header."""


class Disk:
    """Thread-safe. Each job opens the folder anew, so one that has vanished is made again."""

    def __init__(self, settings: TierSettings, geometry: Geometry, contents: Contents) -> None:
        assert settings.folder is not None
        self._folder, self._expiry = Path(settings.folder), settings.expiry_seconds
        self._geometry, self._contents = geometry, contents
        identity = geometry.identity
        self.model = hashlib.sha256(f"{identity.fingerprint}\n{identity.layout}".encode()).hexdigest()[:32]
        self._readers = ThreadPoolExecutor(READERS, "tier-read")

    def run(self, job: FolderJob) -> None:
        try:
            with ExitStack() as opened:
                match job:
                    case Lookup():
                        self._look_up(job)
                    case Read():
                        self._read(job)
                    case Write():
                        self._write(job, opened.enter_context(self._open_model(create=True)))
                    case Sweep():
                        self._sweep(job, opened)
                    case Clear():
                        self._clear(job, opened)
        except OSError as error:
            job.fault = Fault.FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else Fault.IO
            job.problem = error.strerror or str(error)

    # Folders.

    def _open_root(self, opened: ExitStack, *, create: bool) -> int:
        if create:
            with suppress(FileExistsError):  # if it is no folder, the next call says so more clearly
                self._folder.mkdir(0o700, parents=True)
        return opened.enter_context(_private_folder(str(self._folder / ROOT), None, create=create))

    @contextmanager
    def _open_model(self, *, create: bool = False) -> Iterator[int]:
        with ExitStack() as opened:
            yield opened.enter_context(
                _private_folder(self.model, self._open_root(opened, create=create), create=create)
            )

    def _models(self, root: int, opened: ExitStack) -> Iterator[tuple[str, int]]:
        for name in filter(_MODEL.fullmatch, os.listdir(root)):
            if (found := _stat(root, name)) and stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                with suppress(FileNotFoundError):
                    yield name, opened.enter_context(_private_folder(name, root))

    # Blocks.

    def _is_fresh(self, found: os.stat_result | None) -> bool:
        return found is not None and _is_ours(found) and time.time() - found.st_mtime < self._expiry

    def _subject(self, name: Name) -> Subject:
        identity, size = self._geometry.identity, self._geometry.size([name])
        return Subject(identity.fingerprint, identity.layout, name.group, name.digest.hex(), name.end, size)

    def _look_up(self, job: Lookup) -> None:
        try:
            with self._open_model() as folder:
                job.search(lambda name: self._is_fresh(_stat(folder, _file_name(name))))
        except FileNotFoundError:
            job.search(lambda name: False)

    def _read(self, job: Read) -> None:
        try:
            with self._open_model() as folder:
                faults = list(self._readers.map(partial(self._read_block, folder), job.entries))
        except FileNotFoundError:
            faults = [Fault.MISSING] * len(job.entries)
        job.misses = {entry: fault for entry, fault in zip(job.entries, faults, strict=True) if fault}

    def _read_block(self, folder: int, entry: Entry) -> Fault | None:
        name = _file_name(entry.name)
        try:
            # Without O_NONBLOCK, a pipe of that name would never open.
            with os.fdopen(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                if not self._is_fresh(found := os.fstat(file.fileno())):
                    return Fault.MISSING
                wanted, pages = self._subject(entry.name), self._contents.pages(entry)
                header, annex = block_file.read(file, found.st_size, wanted, pages)
        except BadFile as bad:
            if bad.fault is Fault.DAMAGED:
                with suppress(OSError):
                    os.unlink(name, dir_fd=folder)  # so that the block is written again
            return bad.fault
        except OSError as error:
            return Fault.MISSING if error.errno in (errno.ENOENT, errno.ESTALE, errno.ELOOP) else Fault.IO
        self._contents.adopt(entry, header, annex)
        return None

    def _write(self, job: Write, folder: int) -> None:
        now = (time.time_ns(),) * 2  # one time for all, so that a sweep takes a text's tail before its head
        for entry in job.entries:
            if not _mark_used(folder, _file_name(entry.name), now):
                job.written += self._write_block(folder, entry, now)
        job.absent = [name for name in job.used if not _mark_used(folder, _file_name(name), now)]

    def _write_block(self, folder: int, entry: Entry, now: tuple[int, int]) -> int:
        """It needs no fsync: a file that a power cut has torn fails its checksum."""
        name = _file_name(entry.name)
        temporary = f"{name}.{secrets.token_hex(8)}.tmp"
        header, annex = self._contents.describe(entry, self._subject(entry.name))
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                block_file.write(file, header, [*self._contents.pages(entry), *annex])
                size = file.tell()
            os.utime(temporary, ns=now, dir_fd=folder)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        except FileNotFoundError:
            return 0  # another rank has cleared the folder
        except OSError:
            _delete((folder, temporary))
            raise
        return size

    # Upkeep.

    def _sweep(self, job: Sweep, opened: ExitStack) -> None:
        root = self._open_root(opened, create=True)
        job.folder_id = _folder_id(root)
        job.review(self._unexpired(root, opened), _delete)

    def _unexpired(self, root: int, opened: ExitStack) -> Iterator[File[_Place]]:
        """It deletes the others."""
        now = time.time()
        for model, folder in self._models(root, opened):
            for match, found in _files(folder):
                digest, group, end, is_temporary = match.groups()
                if now - found.st_mtime >= (ABANDONED_SECONDS if is_temporary else self._expiry):
                    _delete((folder, match[0]))
                    continue
                is_own = model == self.model and not is_temporary
                name = Name(int(group), bytes.fromhex(digest), int(end)) if is_own else None
                yield File(found.st_mtime, found.st_size, int(end), name, (folder, match[0]))
            if now - os.fstat(folder).st_mtime >= self._expiry:
                with suppress(OSError):  # it is not empty
                    os.rmdir(model, dir_fd=root)

    def _clear(self, job: Clear, opened: ExitStack) -> None:
        with suppress(FileNotFoundError):
            for model, folder in self._models(self._open_root(opened, create=False), opened):
                for match, _ in _files(folder) if job.every_model or model == self.model else ():
                    _delete((folder, match[0]))


def _file_name(name: Name) -> str:
    return f"{name.digest.hex()}-{name.group}-{name.end}.kv"


def _is_ours(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()


def _stat(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _files(folder: int) -> Iterator[tuple[re.Match[str], os.stat_result]]:
    """Baton's own, temporary ones included."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if (match := _BLOCK.fullmatch(entry.name)) and (found := _stat(folder, entry.name)) and _is_ours(found):
                yield match, found


def _mark_used(folder: int, name: str, now: tuple[int, int]) -> bool:
    """Whether the name is taken."""
    if (found := _stat(folder, name)) and _is_ours(found):
        with suppress(FileNotFoundError):
            os.utime(name, ns=now, dir_fd=folder, follow_symlinks=False)
    return found is not None


def _delete(place: _Place) -> None:
    with suppress(FileNotFoundError):  # another node was first
        os.unlink(place[1], dir_fd=place[0])


def _folder_id(root: int) -> str:
    """It is the name of an empty file. Nodes that each make one at the same moment agree from their next sweep on."""
    if not (names := list(filter(_ID.fullmatch, os.listdir(root)))):
        names = [f"{secrets.token_hex(8)}.id"]
        os.close(os.open(names[0], os.O_CREAT | os.O_EXCL, 0o600, dir_fd=root))
    return min(names).removesuffix(".id")


@contextmanager
def _private_folder(name: str, parent: int | None, *, create: bool = False) -> Iterator[int]:
    if create:
        with suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        found = os.fstat(folder)
        if found.st_uid != os.geteuid():  # who could read its files, or plant some
            raise PermissionError(errno.EACCES, f"{Path(name).name} belongs to user {found.st_uid}")
        if create and found.st_mode & 0o077:  # as after Kubernetes has applied a pod's fsGroup
            with suppress(OSError):
                os.fchmod(folder, 0o700)
        yield folder
    finally:
        os.close(folder)
