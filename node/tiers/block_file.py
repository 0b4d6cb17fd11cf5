"""The file that holds one block. docs/tiers.md describes the format."""

import struct
from collections.abc import Sequence
from io import BufferedReader, BufferedWriter

import msgspec
from msgspec import Struct
from xxhash import xxh3_128

from adapter.work import Count
from node.cache.kv_cache import PageOrder
from node.tiers.jobs import Fault

MAGIC, VERSION = b"BATON KV", 1
_PREAMBLE = struct.Struct("<8sII")  # the magic, the version, and the header's length
_CHECKSUM_BYTES = 16


class Subject(Struct, frozen=True):
    """Which block a file holds. A reader must want exactly this one."""

    fingerprint: str
    layout: str
    group: int
    digest: str
    tokens: int
    size: int  # of its pages, in bytes


class Header(Struct, frozen=True, omit_defaults=True):
    block: Subject
    order: PageOrder
    annex: str = ""  # names the head whose bytes follow the pages
    annex_size: Count = 0


class BadFile(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def write(file: BufferedWriter, header: Header, body: Sequence[memoryview]) -> None:
    """`body` is the pages, and then the annex."""
    text, checksum = msgspec.json.encode(header), xxh3_128()
    for part in (memoryview(_PREAMBLE.pack(MAGIC, VERSION, len(text)) + text), *body):
        checksum.update(part)
        file.write(part)
    file.write(checksum.digest())


def read(file: BufferedReader, size: int, wanted: Subject, pages: Sequence[memoryview]) -> tuple[Header, bytes]:
    """Fills the pages from a file of this size, and gives the annex. After `BadFile` they may hold anything."""
    preamble = file.read(_PREAMBLE.size)
    magic, version, length = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size))
    if size < _PREAMBLE.size or magic != MAGIC:
        raise BadFile(Fault.DAMAGED)
    if version > VERSION:
        raise BadFile(Fault.VERSION)
    try:
        header = msgspec.json.decode(text := file.read(min(length, size)), type=Header)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BadFile(Fault.DAMAGED) from None
    if header.block != wanted or size != _PREAMBLE.size + length + wanted.size + header.annex_size + _CHECKSUM_BYTES:
        raise BadFile(Fault.DAMAGED)
    checksum = xxh3_128(preamble + text)
    for page in pages:
        file.readinto(page)
        checksum.update(page)
    checksum.update(annex := file.read(header.annex_size))
    if file.read() != checksum.digest():
        raise BadFile(Fault.DAMAGED)
    return header, annex
