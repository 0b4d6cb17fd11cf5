import pytest

from baton.trace import Record, read_trace
from node.settings import StartupError

EARLY = '{"timestamp": 1000, "input_length": 600, "output_length": 20, "hash_ids": [0, 1]}'
LATE = '{"timestamp": "1500.5", "input_length": 9.0, "output_length": 1, "hash_ids": [], "user": "a"}'


def read(tmp_path, data):
    (tmp_path / "trace.jsonl").write_bytes(data)
    return read_trace(tmp_path / "trace.jsonl")


def test_files_joined_on_windows_give_records_in_order_from_time_zero(tmp_path):
    records = read(tmp_path, f"\ufeff{LATE}\r\n \r\n\ufeff{EARLY}".encode())
    assert records == [Record(0, 600, 20, (0, 1)), Record(500.5, 9, 1, ())]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "has no requests"),
        (EARLY.encode("utf-16"), "not UTF-8"),
        (f"{EARLY}\n\n{EARLY[:-9]}".encode(), "Line 3"),
        (EARLY.replace("600", "-1").encode(), "input_length"),
        (EARLY.replace("1000", '"nan"').encode(), "timestamp"),
    ],
)
def test_bad_trace_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, data)
