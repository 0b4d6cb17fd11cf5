"""A real rank's sockets, as a poller written for FastDeploy sees them."""

import socket

import msgpack
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from adapter.wire import MAX_FRAME
from tests.adapter.poller import Poller, handoff_address
from tests.processes import free_ports, until
from tests.system.calls import later, stream

IDLE = {
    "block_size": 16,
    "max_block_num": 64,
    "block_num": 64,
    "available_resource": 1.0,
    "dec_token_num": 64,
    "available_batch": 2,
    "max_batch_size": 2,
    "max_input_token_num": 512,
    "unhandled_request_num": 0,
}
JUNK = [
    b"",
    b"\xc1",
    b'{"task_id": "json", "cmd": "get_payload"}',
    b"\x91" * 100_000,
    b"\xdd\xff\xff\xff\xff",
    b"\x82\xa7task_id\xa1\xff\xa3cmd\xabget_payload",
    msgpack.packb([1, 2]),
    msgpack.packb({"cmd": "get_payload"}),
]


def figures(poller):
    payload = poller.ask("get_payload")
    return {name: payload[name] for name in IDLE}


@pytest.mark.parametrize("kind", [zmq.REQ, zmq.DEALER], ids=["REQ", "DEALER"])
def test_each_rank_answers_at_its_port_from_fastdeploys_variable(server, context, kind):
    for role, address in (("prefill", server.prefill), ("decode", server.decode)):
        poller = Poller(context, address, kind)
        assert poller.ask("get_payload")["splitwise_role"] == role
        assert figures(poller) == IDLE


def test_true_figures_come_in_the_middle_of_a_step(server, context, faults):
    prefill, decode = Poller(context, server.prefill), Poller(context, server.decode)
    with faults.planted("hold", at=0):
        results = [later(stream, server, "a" * 100, max_tokens=100)]
        faults.victim()
        taken = {"available_batch": 1, "max_batch_size": 1}
        assert figures(prefill) == IDLE | taken | {"block_num": 57, "available_resource": 57 / 64}  # 100 tokens
        until(lambda: figures(decode) != IDLE, "the decode rank reserves")
        assert figures(decode) == IDLE | taken | {"block_num": 53, "available_resource": 53 / 64}  # and 64 more
        results.append(later(stream, server, "b" * 100))
        until(lambda: figures(prefill)["unhandled_request_num"] == 1, "the second request is queued")
    assert [len(result()[0]) for result in results] == [100, 40]
    server.until_idle()
    assert figures(prefill) == figures(decode) == IDLE  # cached blocks count as free


def test_get_metrics_gives_the_ranks_prometheus_text(server, context):
    def computed():
        families = text_string_to_metric_families(Poller(context, server.prefill, zmq.REQ).ask("get_metrics"))
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == "baton_rank_prefill_tokens_total")

    before = computed()
    stream(server, "seven b")
    assert computed() - before == 7


def test_connect_rdma_succeeds_only_where_a_rank_takes_handoffs(server, context):
    poller, port = Poller(context, server.decode), server.ranks(role="prefill")[0]["payload"]["handoff_port"]
    for ports in ([port], [str(port)], port, f"{port}, {port}"):
        assert poller.ask("connect_rdma", ip="127.0.0.1", rdma_ports=ports) == {"task_id": "mine", "success": True}
    control = int(server.prefill.rpartition(":")[2])
    for ports in ([port, *free_ports(1)], [control], [0], "none"):
        assert poller.ask("connect_rdma", ip="127.0.0.1", rdma_ports=ports) == {"task_id": "mine", "success": False}


def test_an_unknown_command_gets_an_error_with_its_task_id(server, context):
    poller = Poller(context, server.prefill, zmq.REQ)
    poller.send({"task_id": "7", "cmd": "dance"})
    reply = poller.receive()
    assert reply["task_id"] == "7" and "dance" in reply["error"]


@pytest.mark.parametrize("which", ["control", "handoff"])
def test_junk_gets_an_error_and_a_huge_frame_a_dropped_connection(server, context, which):
    address = server.prefill if which == "control" else handoff_address(server.ranks(role="prefill")[0])
    poller = Poller(context, address)
    for junk in JUNK:
        poller.send(junk)
        assert poller.receive()["error"]
    poller.socket.send_multipart([b"", b"one", b"too many"])
    assert "3 frames" in poller.receive()["error"]

    poller.send(bytes(MAX_FRAME + 1))
    assert poller.hung_up_on()
    poller.socket.close()
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)) * 16)
    assert len(stream(server)[0]) == 40
