"""The files of --kv-dir: their format, and all that can go wrong with them."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest
from msgspec import structs

from node.settings import TierSettings
from node.tiers import block_file, disk
from node.tiers.block_file import Header
from node.tiers.host import Entry
from node.tiers.jobs import Clear, Fault, Lookup, Read, Sweep, Write
from node.tiers.tier import Geometry, Name
from tests.node.tiers.ranks import IDENTITY

PAGE = 64
NAMES = [Name(0, bytes([number]) * 32, 16 * number) for number in range(1, 9)]
FIRST = NAMES[0]
HOUR = 3600


def contents_of(name):
    return bytes(range(name.digest[0], name.digest[0] + PAGE))


class Node:
    """Its host memory has a page for each entry."""

    def __init__(self, folder, **identity):
        fields = {"block_size": 16, "block_bytes": PAGE, "layout": "layout"} | identity
        self._geometry, self._memory = Geometry(structs.replace(IDENTITY, **fields)), {}
        self._disk = disk.Disk(TierSettings(folder=str(folder), expiry_seconds=HOUR), self._geometry, self)
        self.folder = folder / disk.ROOT / self._disk.model

    def pages(self, entry):
        return [memoryview(self._memory.setdefault(entry, bytearray(PAGE)))]

    def describe(self, entry, block):
        return Header(block, "tiled", "head", 5), [memoryview(b"annex")]

    def adopt(self, entry, header, annex):
        assert (header.order, header.annex, annex) == ("tiled", "head", b"annex")

    def run(self, job):
        self._disk.run(job)
        return job

    def path(self, name):
        return self.folder / f"{name.digest.hex()}-0-{name.end}.kv"

    def write(self, *names, used=()):
        entries = [Entry(name, [0]) for name in names]
        self._memory |= {entry: bytearray(contents_of(entry.name)) for entry in entries}
        return self.run(Write(entries, list(used)))

    def read(self, name):
        """The block, or why it is a miss."""
        job = self.run(Read([entry := Entry(name, [0])]))
        return job.fault or job.misses.get(entry) or bytes(self._memory[entry])

    def look_up(self):
        return self.run(Lookup(self._geometry.groups, 16, [name.digest for name in NAMES], range(len(NAMES)))).found

    def sweep(self, limit=2**30):
        return self.run(Sweep(self._geometry, limit, [], room=100))


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2, follow_symlinks=False)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "kv")


def test_a_file_of_version_1_is_read_and_is_what_this_release_writes(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "old", copy_function=shutil.copy)
    old, new = Node(tmp_path / "old"), Node(tmp_path / "new")
    assert (old.look_up(), old.read(FIRST)) == ([FIRST], contents_of(FIRST))
    new.write(FIRST)
    assert new.path(FIRST).read_bytes() == old.path(FIRST).read_bytes()


def test_a_file_that_is_cut_short_or_changed_anywhere_is_a_miss(node):
    node.write(FIRST)
    whole = node.path(FIRST).read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :] for at in range(len(whole))]
    for bad in [*(whole[:size] for size in range(len(whole))), whole + b"\n", *flipped]:
        node.path(FIRST).write_bytes(bad)
        is_newer = len(bad) >= 16 and bad[:8] == whole[:8] and bad[8:12] != whole[8:12]
        assert node.read(FIRST) is (Fault.VERSION if is_newer else Fault.DAMAGED)
        assert node.path(FIRST).exists() == is_newer  # which a newer node may still want


def test_a_file_under_another_blocks_name_or_another_models_is_a_miss(tmp_path, node):
    node.write(FIRST)
    shutil.copy(node.path(FIRST), node.path(NAMES[1]))
    assert node.read(NAMES[1]) is Fault.DAMAGED
    for other in (Node(tmp_path / "kv", fingerprint="other"), Node(tmp_path / "kv", layout="other")):
        assert other.look_up() == []
        shutil.copytree(node.folder, other.folder)
        assert other.read(FIRST) is Fault.DAMAGED


def test_a_folder_that_vanishes_is_a_miss_and_is_made_again(tmp_path, node):
    node.write(*NAMES[:5])
    assert node.look_up() == NAMES[:5]
    shutil.rmtree(tmp_path / "kv")
    assert (node.look_up(), node.read(FIRST)) == ([], Fault.MISSING)
    assert node.write(FIRST, used=NAMES[:2]).absent == [NAMES[1]]
    assert node.read(FIRST) == contents_of(FIRST)


@pytest.mark.parametrize(("number", "fault"), [(errno.ENOSPC, Fault.FULL), (errno.EROFS, Fault.IO)])
def test_a_write_that_fails_half_way_leaves_nothing(node, monkeypatch, number, fault):
    def fail(file, header, body):
        file.write(block_file.MAGIC)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(block_file, "write", fail)
    job = node.write(FIRST)
    assert (job.fault, job.problem) == (fault, os.strerror(number))
    assert not list(node.folder.iterdir())


def test_what_a_killed_writer_leaves_is_never_read_and_goes_with_a_later_sweep(node, monkeypatch):
    def die(*arguments, **options):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", die)
        node.write(FIRST)
    (litter,) = node.folder.iterdir()
    assert (node.look_up(), node.read(FIRST), node.sweep().found) == ([], Fault.MISSING, [])
    assert litter.exists()  # another node may be writing it
    age(litter, 61)
    node.sweep()
    assert not litter.exists()


def test_a_file_expires_unless_it_is_used(tmp_path, node):
    node.write(*NAMES[:2])
    (other := Node(tmp_path / "kv", fingerprint="replaced")).write(FIRST)
    for path in (node.path(FIRST), node.path(NAMES[1]), other.path(FIRST)):
        age(path, HOUR + 1)
    node.write(used=[FIRST])
    assert (node.look_up(), node.read(NAMES[1])) == ([FIRST], Fault.MISSING)
    node.sweep()
    assert list(tmp_path.rglob("*.kv")) == [node.path(FIRST)]


def test_the_cap_covers_every_nodes_files_and_takes_old_ones_and_tails_first(tmp_path, node):
    (other := Node(tmp_path / "kv", fingerprint="another")).write(*NAMES)
    for name in NAMES:
        age(other.path(name), 10)
    node.write(*NAMES)
    limit = sum(node.path(name).stat().st_size for name in NAMES[:5])
    sweep = node.sweep(limit)
    assert sorted(tmp_path.rglob("*.kv")) == [node.path(name) for name in NAMES[:5]]
    assert (sweep.size, sweep.found) == (limit, [NAMES[3]])  # routers hear of every 64 tokens
    assert sweep.folder_id == other.sweep().folder_id != Node(tmp_path / "elsewhere").sweep().folder_id


def test_a_reset_of_one_model_spares_the_others(tmp_path, node):
    (other := Node(tmp_path / "kv", fingerprint="another")).write(FIRST)
    node.write(FIRST)
    node.run(Clear(every_model=False))
    assert list(tmp_path.rglob("*.kv")) == [other.path(FIRST)]
    node.run(Clear(every_model=True))
    assert not list(tmp_path.rglob("*.kv"))


def test_nothing_that_baton_did_not_write_is_followed_changed_or_deleted(tmp_path, node):
    (outside := Node(tmp_path / "outside")).write(*NAMES)
    node.write(NAMES[-1])
    node.path(FIRST).symlink_to(outside.path(FIRST))
    os.mkfifo(node.path(NAMES[1]))
    node.path(NAMES[2]).mkdir()
    (node.folder.with_name("0" * 32)).symlink_to(outside.folder)
    for path in (tmp_path / "kv/notes.kv", node.folder.with_name("notes"), node.path(NAMES[3]).with_suffix(".kv.bak")):
        path.write_text("mine")
    foreign = [path for path in tmp_path.rglob("*") if path != node.path(NAMES[-1])]
    files = [path for path in foreign if path.is_symlink() or not path.is_dir()]
    for path in files:
        age(path, 2 * HOUR)
    before = [path.lstat().st_mtime for path in files]

    assert node.look_up() == []
    assert all(isinstance(node.read(name), Fault) for name in NAMES[:3])
    for job in (node.write(*NAMES[:3], used=NAMES[:3]), node.sweep(limit=0), node.run(Clear(every_model=True))):
        assert not job.fault
    assert not node.path(NAMES[-1]).exists()
    assert all(os.path.lexists(path) for path in foreign)
    assert [path.lstat().st_mtime for path in files] == before


def test_a_folder_of_batons_name_that_is_a_link_or_another_users_is_not_used(tmp_path, node, monkeypatch):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / disk.ROOT).symlink_to(tmp_path / "kv" / disk.ROOT)
    node.write(FIRST)
    assert Node(tmp_path / "linked").write(NAMES[1]).fault is Fault.IO
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert node.write(NAMES[1]).problem == f"baton-kv belongs to user {os.getuid()}"
    assert list(node.folder.iterdir()) == [node.path(FIRST)]
