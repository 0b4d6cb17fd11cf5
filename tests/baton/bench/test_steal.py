import pytest

from baton.bench.steal import Steal


@pytest.mark.parametrize(
    ("after", "notes"),
    [
        ("900 0 0 100 0 0 0 700", ["The host took 20% of this machine's CPU time during a round."]),
        ("900 0 0 100 0 0 0 510", []),
        ("101 0 0 100 0 0 0 501", []),
    ],
)
def test_a_round_from_which_much_was_stolen_gets_a_note(tmp_path, after, notes):
    stat = tmp_path / "stat"
    stat.write_text("cpu  100 0 0 100 0 0 0 500 9 9\ncpu0 1 2 3\n")
    steal = Steal(stat)
    stat.write_text(f"cpu  {after} 99 99\ncpu0 1 2 3\n")
    assert steal.notes() == notes


def test_a_system_that_reports_no_steal_time_gets_no_note(tmp_path):
    assert Steal(tmp_path / "absent").notes() == []
