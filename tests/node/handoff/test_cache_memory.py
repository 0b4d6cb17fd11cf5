import os
import sys
from types import SimpleNamespace

import pytest

from node.handoff import cache_memory
from node.handoff.cache_memory import CacheMemory
from node.settings import ModelSettings, RankSettings, StartupError
from tests.processes import free_ports


def memory_of(device="cpu", host="127.0.0.1", **settings):
    spec = SimpleNamespace(device=device)
    boot = SimpleNamespace(spec=spec, settings=RankSettings(**settings), boot_id="boot", host=host, group=None)
    return CacheMemory(boot)


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about a memfd")
@pytest.mark.parametrize("commit", [False, True])
def test_a_cache_takes_its_memory_at_once_only_if_asked(commit):
    memory = memory_of(model=ModelSettings(commit_cache=commit))
    pages = memory.allocate(4 * 2**20)
    assert os.fstat(memory._segment.fd).st_blocks * 512 == commit * len(pages)


def test_each_worker_takes_a_stream_port_of_its_own_and_too_few_is_an_error():
    ports = tuple(free_ports(2))
    with memory_of(stream_ports=ports)._listen() as first, memory_of(stream_ports=ports)._listen() as second:
        assert (first.getsockname()[1], second.getsockname()[1]) == ports
        with pytest.raises(StartupError, match="--stream-ports"):
            memory_of(stream_ports=ports)._listen()


@pytest.mark.parametrize(
    ("options", "suits"),
    [
        ({}, True),
        ({"secret": "s", "handoff_encryption": False}, True),
        ({"secret": "s"}, False),
        ({"device": "cpu"}, False),
        ({"host": "127.0.0.1"}, False),
        ({"transport": "tcp"}, False),
    ],
    ids=str,
)
def test_auto_starts_nixl_only_for_a_gpu_that_other_hosts_may_read_in_plain_by_rdma(monkeypatch, options, suits):
    monkeypatch.setattr(cache_memory, "find_spec", lambda name: True)
    for ports in ["mlx5_0:1"], []:
        monkeypatch.setattr(cache_memory, "rdma_ports", ports.copy)
        assert memory_of(**{"device": "cuda:0", "host": "0.0.0.0"} | options)._nixl_suits() == (suits and bool(ports))
