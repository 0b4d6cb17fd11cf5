"""A real Prometheus scrapes the chart's Pods under load, and answers the chart's queries."""

import json
import math
import re
import subprocess
import time
from contextlib import suppress
from functools import partial
from urllib.parse import urlencode

import pytest

from tests.helm.chart import MONITORING, NAMESPACE, render, require, run
from tests.helm.control_plane import daemon, fetch
from tests.helm.release import PROMPTS, repeating
from tests.processes import until

URL = MONITORING["prometheusUrl"]


@pytest.fixture(scope="module")
def objects(full_release):
    """The installed values, with the options whose operators are not here."""
    nodes = full_release.values["nodes"] | {"autoscaling": {"maxReplicas": 4}, "rdmaDevices": {"rdma/ib": 1}}
    return render(full_release.values | {"nodes": nodes, "monitoring": MONITORING})


def targets(monitor, kubelet):
    """What prometheus-operator makes of a PodMonitor."""
    (endpoint,) = monitor["podMetricsEndpoints"]
    for pod in kubelet.running(selector=monitor["selector"]["matchLabels"]):
        labels = {"namespace": NAMESPACE, "pod": pod.name, "job": pod.labels[monitor["jobLabel"]]}
        labels |= {re.sub(r"\W", "_", name): pod.labels.get(name, "") for name in monitor["podTargetLabels"]}
        address = pod.url(endpoint["port"]).removeprefix("http://")
        yield {"targets": [address], "labels": labels | {"__metrics_path__": endpoint["path"]}}


@pytest.fixture(scope="module")
def query(release, objects, tmp_path_factory):
    """Asks Prometheus, once the cluster has had load and a failed handoff. Gives the samples that are numbers."""
    require("prometheus", "promtool")
    host, folder = release.plane.host, tmp_path_factory.mktemp("prometheus")

    def query(expression):
        reply = fetch(host, f"{URL}/api/v1/query?{urlencode({'query': expression})}")
        return [each for each in json.loads(reply.text)["data"]["result"] if not math.isnan(float(each["value"][1]))]

    def seen(expression):
        time.sleep(0.2)
        with suppress(OSError):
            return query(expression)

    scrape = {"job_name": "pods", "static_configs": list(targets(objects.one("PodMonitor")["spec"], release.kubelet))}
    (folder / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]})
    )
    prefill, decode = (
        release.kubelet.running(selector={"baton/pool": f"chat-{role}"})[0].host for role in ("prefill", "decode")
    )

    def route(verb):
        subprocess.run([*decode.prefix, "ip", "route", verb, "blackhole", prefill.address], check=True)

    flags = f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={URL.removeprefix('http://')}"
    with daemon(host, folder, "prometheus", *flags.split()):
        route("add")
        with repeating(
            release.draw, *(partial(release.complete, PROMPTS[0], name) for name in ("chat", "chat", "pair"))
        ):
            try:
                failed = 'baton_retries_total{cause="handoff"} > 0 and count_over_time(baton_retries_total[1m]) > 1'
                until(lambda: seen(failed), "a handoff has failed", 60)
            finally:
                route("delete")
            # A series begins with its first request, and a rate counts only those after that.
            flowing = "count(sum by (model) (increase(baton_handoff_seconds_count[1m])) > 10) == 3"
            until(lambda: seen(flowing), "every model has had handoffs", 60)
        yield query


def test_promtool_accepts_every_pods_metrics(release, query):
    pods = release.kubelet.running("router") + release.kubelet.running("node")
    assert len(query("max_over_time(up[5m]) == 1")) == len(pods)
    for pod in pods:
        run("promtool", "check", "metrics", given=fetch(release.plane.host, pod.url() + "/metrics").text)


def test_every_dashboard_query_returns_data_with_the_labels_of_its_legend(objects, query):
    (text,) = objects.one("ConfigMap")["data"].values()
    dashboard = json.loads(text)
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()
    assert {each["metric"][label] for each in query(selector)} == {"chat", "draw", "pair"}
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    for target in targets:
        found = query(target["expr"].replace("$model", "(chat|draw|pair)").replace("$__rate_interval", "5m"))
        assert found, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys(), target


def test_every_alert_has_data_to_hold_against_its_threshold(objects, query):
    (group,) = objects.one("PrometheusRule")["spec"]["groups"]
    for rule in group["rules"]:
        for selector in re.findall(r"baton_\w+{.*?}", rule["expr"]):
            assert query(selector), selector
        assert query(re.sub(r"(>|==) [\d.]+", "> -1", rule["expr"])), rule["alert"]
    assert not query(next(rule["expr"] for rule in group["rules"] if rule["alert"] == "BatonNoRoute"))


def test_every_autoscaling_query_returns_one_number(objects, query):
    triggers = [trigger for each in objects.all("ScaledObject") for trigger in each["spec"]["triggers"]]
    assert {trigger["name"] for trigger in triggers} == {"decode", "denoise", "prefill"}
    for trigger in triggers:
        assert len(query(trigger["metadata"]["query"])) == 1, trigger
