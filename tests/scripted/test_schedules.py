"""Random schedules pass, and they would notice if a safeguard were missing."""

import pytest

from node.cache.tables import StateTable
from node.handoff.state import HandoffState
from node.rank.core import RankCore
from tests.scripted import schedules
from tests.scripted.runtime import Cluster


@pytest.mark.parametrize(
    "first", [pytest.param(first, marks=[pytest.mark.sweep] * (first >= 250)) for first in range(0, 400, 50)]
)
def test_random_schedules_pass(first):
    for seed in range(first, first + 50):
        schedules.run(seed)


def test_a_schedule_replays_from_its_seed():
    def history():
        schedule = schedules.Schedule(3)
        schedule.cluster.run(schedule.script())
        return [(client.times, client.request.route) for client in schedule.cluster.clients]

    assert history() == history()


def test_schedules_fail_if_leases_never_run_out(monkeypatch):
    monkeypatch.setattr(RankCore, "tick", lambda core, now: core.handoff.tick(now))
    with pytest.raises(AssertionError, match="in vain"):
        for seed in range(400):
            schedules.run(seed)


def test_schedules_fail_if_late_chunks_are_believed(monkeypatch):
    conclude = HandoffState._conclude
    monkeypatch.setattr(HandoffState, "_conclude", lambda handoff, incoming, held: conclude(handoff, incoming, True))
    with pytest.raises(AssertionError, match="wrong output"):
        for seed in (321, *range(400)):  # few seeds find it, so one that is known to goes first
            schedules.run(seed)


def test_schedules_fail_if_a_rejected_token_moves_a_state(monkeypatch):
    settle = StateTable.settle

    def keep_the_last(table, position):
        last = max(table._states)
        table._states[position], table._states[last] = table._states[last], table._states[position]
        settle(table, position)

    monkeypatch.setattr(StateTable, "settle", keep_the_last)
    with pytest.raises(AssertionError, match="wrong output"):
        for seed in range(400):
            schedules.run(seed)


def test_a_wait_that_times_out_says_what_was_awaited():
    def script(cluster):
        yield from cluster.start("mixed")
        yield cluster.until(lambda: False, "pigs fly", 1)

    with pytest.raises(AssertionError, match="until pigs fly"):
        cluster = Cluster()
        cluster.run(script(cluster))
