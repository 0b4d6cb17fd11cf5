"""A RayCluster's commands, run as KubeRay would, but with the head and one worker pod on a single loopback."""

import os
import socket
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


def test_the_head_pod_serves_a_rank_whose_workers_are_in_the_worker_pod(tmp_path):
    model = {"source": str(make_checkpoint(tmp_path)), "flags": {"tp": 2, "kv-blocks": 64}}
    spec = render({"models": {"chat": model}, "nodes": {"hosts": 2}}).one("RayCluster")["spec"]
    (head,), (group,) = spec["headGroupSpec"]["template"]["spec"]["containers"], spec["workerGroupSpecs"]
    (worker,) = group["template"]["spec"]["containers"]
    options = group["rayStartParams"] | {"address": "$RAY_ADDRESS", "num-cpus": 2}
    joining = "until ray health-check --address $RAY_ADDRESS; do sleep 0.2; done; ray start --block "
    joining += " ".join(f"--{name}={value}" for name, value in options.items())

    with ExitStack() as stack:
        (host,) = stack.enter_context(hosts(1))
        subprocess.run([*host.prefix, "ip", "link", "delete", "eth0"], check=True)
        home = stack.enter_context(tempfile.TemporaryDirectory())  # short enough for a Unix socket's path
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would probe for a cloud's metadata

        def start(container, *command):
            env = {each["name"]: each["value"] for each in container["env"] if "value" in each} | INJECTED | OFFLINE
            env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            env |= dict.fromkeys(("HOME", "HF_HOME", "RAY_TMPDIR"), home)
            pod = stack.enter_context(Baton(command=command, env=env, prefix=(*host.prefix, *ISOLATED)))
            stack.callback(pod.wait)
            stack.callback(pod.process.kill)
            return pod

        node = start(head, *head["command"], *head["args"])
        start(worker, "bash", "-c", joining)
        router = Baton("router", "--rank", "127.0.0.1:8200", "--cluster-secret", SECRET, prefix=host.prefix)
        stack.enter_context(router).started()
        node.started()
        with host.entered():
            status, text = router.until_ranks(1).http("/v1/completions", {"model": "chat", "prompt": "Go"})
            assert status == 200, text
            socket.create_connection(("127.0.0.1", worker["readinessProbe"]["tcpSocket"]["port"])).close()
