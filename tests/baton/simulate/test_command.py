import json

import pytest
from typer.testing import CliRunner

from adapter.roles import Role
from baton.cli import app
from baton.simulate.costs import Costs
from baton.simulate.load import Prompts, Shape, synthetic
from baton.simulate.run import simulate
from baton.trace import Record
from router.settings import DispatchSettings

SETTINGS = DispatchSettings(split="always", poll_interval=0.25)


def test_one_request_takes_what_the_cost_model_says():
    costs = Costs(prefill_speed=1000, step_seconds=0.01, token_bytes=1)
    summary = simulate([Role.PREFILL, Role.DECODE], [Record(0, 2000, 11, ())], costs, SETTINGS)
    assert summary.first_token_mean == pytest.approx(2.01, abs=0.002)
    assert summary.latency_mean == pytest.approx(2.01 + 10 * 0.011, abs=0.005)
    assert summary.attainment == 0  # the first token is 10 ms late


@pytest.mark.parametrize(
    ("acceptance", "draft_seconds", "least", "most"), [(0.8, 0, 3.5, 5), (0.8, 0.004, 1.5, 1.7), (0.1, 0.004, 0.95, 1)]
)
def test_speculation_is_as_fast_as_its_acceptance_and_its_cost_allow(acceptance, draft_seconds, least, most):
    plain, speculated = (
        simulate([Role.MIXED], [Record(0, 10, 1500, ())], costs, DispatchSettings(poll_interval=0.25)).latency_mean
        for costs in (Costs(), Costs(acceptance=acceptance, draft_seconds=draft_seconds))
    )
    assert least < plain / speculated < most


def test_prompts_share_exactly_what_their_hash_ids_say():
    prompts = Prompts()
    first, second = prompts(Record(0, 1100, 1, (7, 8, 9))), prompts(Record(0, 1030, 1, (7, 5)))
    assert (len(first), len(second)) == (1100, 1030)
    assert first[:512] == second[:512]
    assert not set(first[512:]) & set(second[512:])


def test_predicted_placement_finds_the_prefixes_that_round_robin_misses():
    turns = [Record(300 * turn, 2100, 2, tuple(range(4 * (turn % 5), 4 * (turn % 5) + 4))) for turn in range(20)]
    roles = [Role.PREFILL] * 4 + [Role.DECODE]
    hits = {
        policy: simulate(roles, turns, Costs(), DispatchSettings(split="always", policy=policy)).cache_hits
        for policy in ("predicted", "round-robin")
    }
    assert hits == {"predicted": pytest.approx(0.75 * 2048 / 2100), "round-robin": 0}


def test_rebalancing_beats_the_layout_that_it_starts_from():
    records = synthetic([(3, [Shape(8000, 4)])], phase_seconds=30, seconds=30, seed=0)
    roles = [Role.PREFILL] * 2 + [Role.DECODE] * 4
    fixed, moving = (
        simulate(roles, records, Costs(), DispatchSettings(split="always", poll_interval=0.25, rebalance=rebalance))
        for rebalance in (False, True)
    )
    assert moving.attainment > 0.5 > fixed.attainment


def test_the_command_names_the_smallest_layout_and_writes_its_report(tmp_path):
    flags = ["--load", "2: 8000/4", "--duration", "20", "--prefill", "1, 4 - 5", "--decode", "1", "--split", "always"]
    result = CliRunner().invoke(app, ["simulate", *flags, "--output", str(tmp_path / "plan.html")])
    assert "Simulated: prefill=4,decode=1 is the smallest" in result.output
    assert [layout["prefill"] for layout in json.loads((tmp_path / "plan.json").read_text())["layouts"]] == [1, 4, 5]
    assert "<svg" in (tmp_path / "plan.html").read_text()


def test_a_tenants_batches_cost_a_light_tenant_no_request(tmp_path):
    (tmp_path / "tenants.yaml").write_text("tenants: {jobs: {}, chat: {weight: 2}}")
    flags = ["--tenant", "jobs=1:40x256/32", "--tenant", "chat = 2:256/32", "--tenants", str(tmp_path / "tenants.yaml")]
    flags += ["--duration", "15", "--prefill", "1", "--decode", "1", "--max-batch", "8", "--max-queue", "4"]
    result = CliRunner().invoke(app, ["simulate", *flags, "--output", str(tmp_path / "plan")])
    tenants = json.loads((tmp_path / "plan.json").read_text())["layouts"][0]["tenants"]
    assert tenants["chat"]["refused"] == 0 < tenants["jobs"]["refused"]
    assert tenants["chat"]["first_token_p90"] < 1 < tenants["jobs"]["first_token_p90"]
    assert "- chat" in result.output


@pytest.mark.parametrize(
    "flags",
    [
        "--load fast",
        "--load 0:1/1",
        "--load 1:4096x1/1",
        "--tenant chat",
        "--tenant a=1",
        "--prefill 3-1",
        "--decode 0",
    ],
)
def test_a_bad_flag_is_named(flags):
    result = CliRunner().invoke(app, ["simulate", *(flags := flags.split())])
    assert result.exit_code == 1
    assert f"Error: {flags[0]} takes" in result.output


def test_a_huge_speed_stands_for_what_costs_nothing(tmp_path):
    flags = f"--prefill 1 --decode 1 --duration 1 --prefill-speed 1e20 --link-speed 1e20 --output {tmp_path}/free"
    result = CliRunner().invoke(app, ["simulate", *flags.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
