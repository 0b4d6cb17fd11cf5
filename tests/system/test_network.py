"""A prefill node, two decode nodes and a router, each on a host of its own."""

from contextlib import ExitStack

import pytest

from tests.adapter.poller import Poller
from tests.namespaces import hosts
from tests.processes import Baton, route_of, until
from tests.system.calls import later, stream

ROLES = ("prefill", "decode", "decode")


@pytest.fixture(scope="module")
def network():
    with hosts(1 + len(ROLES)) as made:
        yield made


@pytest.fixture(scope="module")
def cluster(network, tiny, faults):
    front, *others = network
    env = faults.env | {"BATON_CLUSTER_SECRET": "correct horse battery staple", "BATON_HOST": "0.0.0.0"}
    # These hosts share their processes, so shared memory would work between them.
    flags = ("--router", f"http://{front.address}:8000", "--transport", "tcp", "--served-model-name", "tiny")
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Baton("node", tiny, "--ranks", f"{role}=1", *flags, env=env, prefix=host.prefix))
            for host, role in zip(others, ROLES, strict=True)
        ]
        server = stack.enter_context(Baton("router", "--split", "always", env=env, prefix=front.prefix))
        for node in nodes:
            node.started()
        yield server.started()


@pytest.fixture
def server(cluster, network):
    with network[0].entered():
        yield cluster.until_ranks(3)
        for host in network:
            host.heal()
        cluster.until_ranks(3).until_idle()


def host_of(rank, network):
    return next(host for host in network if f"//{host.address}:" in rank["address"])


def test_a_request_crosses_three_hosts(server, network):
    raw = server.client().completions.with_raw_response.create(model="tiny", prompt="a" * 100, seed=1)
    crossed = {host_of(server.ranks(id=rank)[0], network) for rank in route_of(raw.headers).values()}
    assert len(crossed) == 2 and network[0] not in crossed
    assert server.metric("baton_handoff_bytes_total", transport="tcp") > 0


@pytest.mark.parametrize("at", [10, 0], ids=["decode", "prefill"])
def test_a_stream_survives_a_partition_and_the_rank_comes_back(server, network, faults, at):
    """The rank goes on working while it is cut off. Only decode has another rank to move to."""
    expected = stream(server)
    with faults.planted("hold", at=at):
        result = later(stream, server)
        (rank,) = server.ranks(pid=faults.victim())
        host_of(rank, network).cut_off()
    until(lambda: server.ranks(id=rank["id"], state="down"), "the router gives the rank up")
    if at:
        assert result() == expected
    host_of(rank, network).heal()
    assert result() == expected
    assert server.until_ranks(3).ranks(id=rank["id"])[0]["pid"] == rank["pid"]
    assert stream(server) == expected


def test_without_a_secret_another_host_gets_in_only_with_insecure(network, tiny, context):
    here, there = network[:2]
    flags = ("node", tiny, "--ranks", "mixed=1", "--host", there.address, "--control-ports", 8202)
    with Baton(*flags, prefix=there.prefix) as refused:
        assert refused.wait() == 1 and "--insecure" in refused.log
    flags += ("--router", f"{here.address}:8001", "--router", f"{here.address}:8002")
    with (
        here.entered(),
        Baton("router", "--host", here.address, "--port", 8001) as wary,
        Baton("router", "--host", here.address, "--port", 8002, "--insecure") as trusting,
        Baton(*flags, "--insecure", prefix=there.prefix) as node,
    ):
        trusting.started().until_ranks(1)
        node.expect(":8001, and will keep trying: 403")
        assert wary.started().ranks() == []
        assert Poller(context, f"tcp://{there.address}:8202").ask("get_payload")["splitwise_role"] == "mixed"
