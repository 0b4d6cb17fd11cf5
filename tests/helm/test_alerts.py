"""promtool's rule tests: each alert fires on its own fault and on no other, and none fires on a healthy cluster."""

import json

import pytest

from tests.helm.chart import NAMESPACE, RELEASE, render, require, run

OURS = f'namespace="{NAMESPACE}",job="{RELEASE}"'


def latency(name, fast, slow, slow_share):
    """A histogram that gains 100 samples a minute."""
    counts = {fast: 100 - slow_share, slow: 100, "+Inf": 100}
    return {f'baton_{name}_seconds_bucket{{model="chat",le="{le}"}}': f"0+{count}x40" for le, count in counts.items()}


READY, OTHER_READY = (f'baton_model_ready{{model="chat",pod="{pod}"}}' for pod in "ab")
RESTARTS = 'baton_node_rank_restarts_total{model="chat",role="decode",rank="r",pod="p"}'
CACHE = 'baton_rank_cache_usage_ratio{model="chat",role="decode"}'
FAILED = 'baton_requests_total{model="chat",outcome="failed"}'
HANDOFF_RETRIES = 'baton_retries_total{model="chat",cause="handoff"}'
TCP, SHM = (f'baton_handoff_bytes_total{{model="chat",transport="{name}"}}' for name in ("tcp", "shm"))

# One sample a minute. The alerts are read at minute 40.
HEALTHY = {
    READY: "1x40",
    OTHER_READY: "0x40",
    'baton_model_ready{model="fabric"}': "1x40",
    'baton_model_ready{model="removed"}': "0x40",
    RESTARTS: "0x5 1x35",
    CACHE: "0.5x35 1x5",
    'baton_requests_total{model="chat",outcome="stop"}': "0+100x40",
    'baton_requests_total{model="chat",outcome="cancelled"}': "0+50x40",
    FAILED: "0+1x40",
    HANDOFF_RETRIES: "0x30 1x10",
    'baton_retries_total{model="chat",cause="draining"}': "0+9x40",
    TCP: "0+1000x40",
    'baton_handoff_bytes_total{model="fabric",transport="nixl"}': "0+1000x40",
    **latency("time_to_first_token", 4, 8, 2),
    **latency("inter_token_latency", 0.1, 0.25, 2),
}
CHAT, DECODE = 'model="chat"', 'model="chat",role="decode"'
STORIES = {
    "healthy": ({}, None, None),
    "tcp beside shared memory": ({SHM: "0+1000x40"}, None, None),
    "a role is lost": ({READY: "1x30 0x10"}, "BatonNoRoute", CHAT),
    "a model never comes up": ({READY: None, OTHER_READY: None}, "BatonNoRoute", CHAT),
    "requests fail": ({FAILED: "0+20x40"}, "BatonRequestsFailing", CHAT),
    "a rank restarts": ({RESTARTS: "0x35 1x5"}, "BatonRankRestarted", f'{DECODE},rank="r",pod="p"'),
    "the cache fills": ({CACHE: "0.5x10 0.97x30"}, "BatonCacheFull", DECODE),
    "handoffs fail": ({HANDOFF_RETRIES: "0+1x40"}, "BatonHandoffsFailing", CHAT),
    "shared memory stops": ({SHM: "0+1000x10 10000x30"}, "BatonSlowTransport", CHAT),
    "rdma is not used": ({TCP.replace("chat", "fabric"): "0+1000x40"}, "BatonSlowTransport", 'model="fabric"'),
    "first tokens are late": (latency("time_to_first_token", 4, 8, 20), "BatonFirstTokenSlow", CHAT),
    "tokens are far apart": (latency("inter_token_latency", 0.1, 0.25, 20), "BatonTokenGapSlow", CHAT),
}


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    require("promtool")
    fabric = {"source": "org/b", "pools": {"prefill": {}, "decode": {"rdmaDevices": {"rdma/ib": 1}}}}
    values = {"models": {"chat": {"source": "org/a"}, "fabric": fabric}, "monitoring": {"alerts": True}}
    path = tmp_path_factory.mktemp("rules") / "rules.yml"
    objects = render(values | {"router": {"flags": {"first-token-target": 4}}})
    path.write_text(json.dumps(objects.one("PrometheusRule")["spec"]))
    return path


def test_promtool_accepts_the_rules_and_each_has_a_story(rules):
    run("promtool", "check", "rules", "--lint-fatal", rules)
    (group,) = json.loads(rules.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for _, alert, _ in STORIES.values() if alert}


@pytest.mark.parametrize("story", STORIES)
def test_only_the_right_alert_fires(rules, story, tmp_path):
    changes, alert, labels = STORIES[story]
    series = [
        {"series": name.replace("{", f"{{{OURS},"), "values": values}
        for name, values in (HEALTHY | changes).items()
        if values
    ]
    check = {
        "expr": 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="{alert}",{OURS},{labels}}}', "value": 1}] if alert else [],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yml")
