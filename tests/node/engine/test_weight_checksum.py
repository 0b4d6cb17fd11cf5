"""A node reads its weights once for --kv-dir, and again only if they have changed."""

import asyncio
import os

import pytest

from node.engine.weight_checksum import WeightChecksum
from node.settings import StartupError
from node.weights.checkpoint import Checkpoint


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"before")
    return path


def test_ranks_and_their_restarts_share_one_reading(weights, monkeypatch):
    checkpoint, readings = Checkpoint(weights.parent), []
    expected, checksum = checkpoint.checksum(), WeightChecksum(checkpoint)
    monkeypatch.setattr(Checkpoint, "checksum", lambda self: readings.append(self) or expected)

    async def start_three_ranks_and_restart_one():
        return [*await asyncio.gather(*(checksum.read_off_loop() for _ in range(3))), await checksum.read_off_loop()]

    assert asyncio.run(start_three_ranks_and_restart_one()) == [expected] * 4
    assert len(readings) == 1


def test_a_rank_that_restarts_on_edited_weights_gets_their_checksum(weights):
    checksum = WeightChecksum(checkpoint := Checkpoint(weights.parent))
    os.utime(weights, (0, 0))  # or both writes might fall in one tick of the file system's clock
    before = checksum.read()
    weights.write_bytes(b"edited")
    assert before != checksum.read() == checkpoint.checksum()


def test_weights_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("gone")
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        asyncio.run(WeightChecksum(Checkpoint(tmp_path)).read_off_loop())
