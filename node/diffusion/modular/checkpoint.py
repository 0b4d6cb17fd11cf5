"""Saves where a modular denoising loop stands, so that another rank can resume it.

A checkpoint holds whatever the loop has changed: of the values that it began with, and of its schedulers' attributes,
a multistep scheduler's history among them. The rest is made again from the request. A video's checkpoint is stored, so
any change to the format needs a new version; a rank starts the video again if it finds one that it can't read.
"""

import zlib
from hashlib import sha256
from typing import Any

import msgspec
from diffusers import SchedulerMixin
from msgspec import Struct, structs

from adapter.wire import MAX_FRAME
from adapter.work import ImageWork
from node.diffusion.modular import values
from node.diffusion.modular.values import Flat, Opaque

VERSION = 1
_LOOP = ""  # in place of a scheduler's name, for the loop's own values
_ROOM = 2**20  # for all else in a message

_Place = tuple[str, str]  # whose attribute, and which


class _Checkpoint(Struct):
    version: int
    owner: bytes  # a digest of the request
    done: int
    checksum: int
    changes: bytes


class LoopState:
    """Make it just before the loop's first step."""

    def __init__(self, work: ImageWork, pipeline: Any, block_state: Any) -> None:
        self._work, self._pipeline = work, pipeline
        schedulers = {name: each for name, each in pipeline.components.items() if isinstance(each, SchedulerMixin)}
        self._holders: dict[str, Any] = {_LOOP: block_state, **schedulers}
        try:
            self._fresh = {place: Flat(value).copied() for place, value in self._attributes().items()}
        except Opaque:
            self._fresh = {}

    def save(self, done: int) -> bytes | None:
        """None if the state can't be written down, or can't be sent. The request can then only start again."""
        changed = {}
        try:
            for place, value in self._attributes().items():
                flat, fresh = Flat(value), self._fresh.get(place)
                if self._may_change(place) and not (fresh and fresh.same_as(flat)):
                    changed[place] = value
        except Opaque:
            return None
        changes = values.pack(changed)
        if not self._fresh or len(changes) + len(self._work.image or b"") + _ROOM > MAX_FRAME:
            return None
        return msgspec.msgpack.encode(_Checkpoint(VERSION, self._owner(), done, zlib.crc32(changes), changes))

    def read(self, data: bytes, steps: int) -> tuple[int, dict[_Place, Any]]:
        """The steps that were done, and what to `restore` after skipping them. Raises ValueError."""
        try:
            checkpoint = msgspec.msgpack.decode(data, type=_Checkpoint)
        except msgspec.DecodeError as error:
            raise ValueError(f"it is damaged: {error}") from error
        if checkpoint.version != VERSION:
            raise ValueError(f"it has version {checkpoint.version}, and this rank reads {VERSION}")
        if checkpoint.owner != self._owner() or not 0 < checkpoint.done < steps:
            raise ValueError("it belongs to another request")
        if checkpoint.checksum != zlib.crc32(checkpoint.changes):
            raise ValueError("it is damaged")
        changes = values.unpack(checkpoint.changes, self._pipeline.device)
        if not isinstance(changes, dict) or not all(map(self._may_change, changes)):
            raise ValueError("it names what this loop does not have")
        return checkpoint.done, changes

    def restore(self, changes: dict[_Place, Any]) -> None:
        for (holder, name), value in changes.items():
            vars(self._holders[holder])[name] = value

    def _attributes(self) -> dict[_Place, Any]:
        components = set(map(id, self._pipeline.components.values())) - {id(None)}
        return {
            (holder, name): value
            for holder, each in self._holders.items()
            for name, value in vars(each).items()
            if name != "_internal_dict" and id(value) not in components
        }

    def _may_change(self, place: _Place) -> bool:
        """What a step adds to the loop's values, such as its prediction, is not carried into the next."""
        holder, name = place
        if holder == _LOOP or holder not in self._holders:
            return place in self._fresh
        return name != "_internal_dict" and not hasattr(type(self._holders[holder]), name)  # the config, and methods

    def _owner(self) -> bytes:
        return sha256(msgspec.msgpack.encode(structs.replace(self._work, checkpoint=None))).digest()
