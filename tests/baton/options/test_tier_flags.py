from pathlib import Path

import pytest

from baton.options.tiers import TierOptions
from node.settings import NodeSettings, StartupError, TierSettings


def settings(**flags):
    return TierOptions(**flags).added_to(NodeSettings(source="model")).rank.tiers


def test_tiers_are_off_unless_a_flag_asks_for_one():
    assert settings(kv_dir=" ") is None
    assert settings(kv_host_gib=0.5) == TierSettings(host_bytes=2**29)
    assert settings(kv_dir="~/kv \n", kv_dir_gib=2, kv_dir_hours=0.5) == TierSettings(
        folder=str(Path.home() / "kv"), folder_bytes=2**31, expiry_seconds=1800
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kv_dir_gib": 10}, "Give that folder too"),
        ({"kv_dir": "kv", "kv_dir_gib": 0}, "--kv-dir-gib takes a number above 0"),
        ({"kv_dir": "kv", "kv_dir_hours": float("inf")}, "--kv-dir-hours takes a number"),
        ({"kv_host_gib": float("nan")}, "--kv-host-gib takes a number"),
        ({"kv_dir": "s3://bucket/kv"}, "not the URL"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(StartupError, match=message):
        settings(**flags)
