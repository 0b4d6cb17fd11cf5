"""A rank that spans a real Ray cluster of two nodes. Ray reaches out by default, so all runs with loopback alone."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.namespaces import hosts
from tests.node.handoff.extras import needs
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import PATIENCE, node, serve, until, until_gone
from tests.system.calls import later, stream
from tests.system.faults import injecting
from tests.system.test_sharding import PROMPTS, SECRET, assert_unsharded_tokens, unsharded, workers

OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}
# An actor's command line is Ray's, so the faults are planted when its worker starts.
FAULTS_IN_ACTORS = f"""
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from node.rank import worker
    def run(*arguments, run=worker.run):
        sys.orig_argv.append("node.rank")
        exec(open({str(Path(__file__).with_name("injected") / "sitecustomize.py")!r}).read(), {{}})
        run(*arguments)
    worker.run = run
"""


@pytest.fixture(scope="module")
def ray(faults):
    needs("ray")
    with ExitStack() as stack:
        (host,) = stack.enter_context(hosts(1))
        subprocess.run([*host.prefix, "ip", "link", "delete", "eth0"], check=True)
        stack.enter_context(host.entered())
        home = stack.enter_context(tempfile.TemporaryDirectory())  # short enough for a Unix socket's path
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would probe for a cloud's metadata
        env = OFFLINE | {"HOME": home, "RAY_TMPDIR": home}
        planted = faults.env | injecting(FAULTS_IN_ACTORS, Path(home))
        command = [*host.prefix, sys.executable, "-P", Path(__file__).with_name("ray_cluster.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        cluster = stack.enter_context(subprocess.Popen(command, env=os.environ | env | planted, **pipes))
        stack.callback(cluster.communicate, timeout=PATIENCE)
        address = next(line.split()[1] for line in cluster.stdout if line.startswith("address "))
        yield SimpleNamespace(
            flags=("--launcher", "ray", "--ray-address", address),
            options={"env": env, "prefix": host.prefix},
            replace_node=lambda: cluster.stdin.write("\n"),
        )


def test_a_worker_takes_the_gpu_that_ray_assigns_and_says_if_torch_lacks_it(ray, tiny):
    with node(tiny, "mixed=1", *ray.flags, **ray.options) as command:
        assert command.wait() == 1
    assert "CUDA does not work, although cuda:0 was asked for" in command.log


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["--dp-attention", "--cp"])
def test_experts_and_the_cache_are_spread_over_both_nodes(ray, tmp_path, layout):
    folder = make_checkpoint(tmp_path, "qwen3_moe", max_position_embeddings=1024)
    flags = ("--served-model-name", "tiny", "--devices", "cpu", layout, 2, "--kv-blocks", 128)
    with serve(folder, *flags, *ray.flags, **ray.options) as server:
        assert_unsharded_tokens(server.started(), folder)
        processes = workers(server, "mixed")
        assert len({worker.ppid() for worker in processes}) == 2
    until_gone(processes)


class TestARankOnBothNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, ray, tiny):
        flags = ("--served-model-name", "tiny", "--devices", "cpu", "--tp", 2, "--kv-blocks", 128, *SECRET)
        with serve(tiny, *flags, *ray.flags, **ray.options) as server:
            yield server.started()
            processes = workers(server, "mixed")
        until_gone(processes)

    def test_it_serves_through_the_router(self, server, tiny):
        assert len({worker.ppid() for worker in workers(server, "mixed")}) == 2  # each Ray node's raylet
        assert_unsharded_tokens(server, tiny)

    def test_killing_an_actor_mid_stream_loses_no_request(self, server, tiny, faults):
        processes = workers(server, "mixed")
        with faults.planted("hold", at=5):
            answer = later(stream, server, PROMPTS[1], max_tokens=12, temperature=0)
            assert faults.victim() == processes[0].pid
            processes[1].kill()
            until_gone(processes)
        assert answer()[0] == unsharded(tiny, PROMPTS[1])
        server.expect(r"died \(worker 1, its actor or its Ray node has gone")

    def test_a_dead_ray_node_gets_its_rank_rebuilt(self, server, ray, tiny):
        processes = workers(server, "mixed")
        ray.replace_node()
        until_gone(processes)
        until(lambda: all(psutil.pid_exists(rank["pid"]) for rank in server.until_ranks(1).ranks()), "it is rebuilt")
        assert_unsharded_tokens(server, tiny)
