import pytest
import zmq

from tests.node.text.checkpoints import make_checkpoint
from tests.processes import free_ports, serve
from tests.system.faults import Faults


@pytest.fixture(scope="package")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, faults):
    """A prefill and a decode rank, whose control ports are given as to FastDeploy."""
    folder, ports = make_checkpoint(tmp_path_factory.mktemp("tiny")), free_ports(2)
    env = faults.env | {"FD_ZMQ_CONTROL_CMD_SERVER_PORTS": ",".join(map(str, ports))}
    flags = ("--ranks", "prefill=1,decode=1", "--split", "always", "--kv-blocks", 64, "--max-batch", 2)
    with serve(folder, *flags, "--served-model-name", "tiny", env=env) as server:
        server.prefill, server.decode = (f"tcp://127.0.0.1:{port}" for port in ports)
        yield server.started()


@pytest.fixture
def server(cluster):
    """Whatever a test does, the same ranks are there afterwards, with every block free."""
    boots, start = [rank["payload"]["boot_id"] for rank in cluster.until_ranks(2).ranks()], len(cluster.log)
    yield cluster
    assert [rank["payload"]["boot_id"] for rank in cluster.until_ranks(2).ranks()] == boots, cluster.log[start:]
    cluster.until_idle()


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)
