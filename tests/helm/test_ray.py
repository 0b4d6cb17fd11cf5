"""A RayCluster's pods. Ray is kept to one loopback, where it lets no second node join, so only the head runs."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.helm.chart import render
from tests.helm.kubelet import ISOLATED
from tests.namespaces import hosts
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import Baton

SECRET = "the cluster's secret"
# What KubeRay and the kubelet would add.
INJECTED = {
    "RAY_ADDRESS": "127.0.0.1:6379",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a token",
    "BATON_ADVERTISE_HOST": "127.0.0.1",
    "BATON_CLUSTER_SECRET": SECRET,
}
# Ray otherwise looks for its address by way of a public one, and posts a usage report.
OFFLINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}


def cluster(source):
    model = {"source": str(source), "flags": {"tp": 2, "kv-blocks": 64}}
    return render({"models": {"chat": model}, "nodes": {"hosts": 2}}).one("RayCluster")["spec"]


def test_ray_start_takes_the_workers_options_and_their_probes_watch_its_port():
    from ray.scripts.scripts import start

    (group,) = cluster("org/chat")["workerGroupSpecs"]
    (worker,) = group["template"]["spec"]["containers"]
    options = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
    port = start.make_context("start", options).params["node_manager_port"]
    assert worker["readinessProbe"]["tcpSocket"] == worker["livenessProbe"]["tcpSocket"] == {"port": port}


def test_the_head_pods_command_starts_ray_and_serves_a_sharded_rank(tmp_path):
    (head,) = cluster(make_checkpoint(tmp_path))["headGroupSpec"]["template"]["spec"]["containers"]
    command = [word.replace("--num-cpus=0", "--num-cpus=2") for word in head["command"]]  # in place of worker pods

    with ExitStack() as stack:
        (host,) = stack.enter_context(hosts(1))
        subprocess.run([*host.prefix, "ip", "link", "delete", "eth0"], check=True)
        home = stack.enter_context(tempfile.TemporaryDirectory())  # short enough for a Unix socket's path
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would probe for a cloud's metadata
        env = {each["name"]: each["value"] for each in head["env"] if "value" in each} | INJECTED | OFFLINE
        env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        env |= dict.fromkeys(("HOME", "HF_HOME", "RAY_TMPDIR"), home)
        node = stack.enter_context(Baton(*head["args"], command=command, env=env, prefix=(*host.prefix, *ISOLATED)))
        stack.callback(node.wait)
        stack.callback(node.process.kill)
        router = Baton("router", "--rank", "127.0.0.1:8200", "--cluster-secret", SECRET, prefix=host.prefix)
        stack.enter_context(router).started()
        node.started()
        with host.entered():
            status, text = router.until_ranks(1).http("/v1/completions", {"model": "chat", "prompt": "Go"})
        assert status == 200, text
