"""How the commands start, fail to start, and end."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
from pathlib import Path

import pytest

from tests.node.text.checkpoints import edit_config
from tests.processes import Baton, free_ports, serve, until, until_gone
from tests.system.calls import later, stream
from tests.system.faults import injecting

ONE = ("--ranks", "mixed=1", "--served-model-name", "tiny")
TWO = ("--ranks", "prefill=1,decode=1", "--served-model-name", "tiny")


def failure(command):
    with command:
        assert command.wait() == 1
        assert "Traceback" not in command.log
        return command.log.partition("Error: ")[2]


def ranks_of(command):
    return [process for process in command.family() if "node.rank" in process.cmdline()]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--ranks", "denoise=1"), "is a text model, whose roles are prefill, decode, mixed; not denoise"),
        (("--ranks", "prefill=1,decode=1", "--control-ports", "0"), "lists 1 of the 2 ports"),
        (("--cluster-secret", "short"), "needs 16 characters"),
    ],
)
def test_a_bad_flag_ends_the_command_with_its_cause(tiny, flags, cause):
    assert cause in failure(serve(tiny, *flags))


@pytest.mark.parametrize("flag", ["--port", "--control-ports"])
def test_a_port_that_is_taken_is_named_with_its_flag(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"port {port}: Address already in use.*{flag}", failure(serve(tiny, *ONE, flag, port)))


@pytest.mark.parametrize(("fault", "cause"), [("cut", "model.safetensors"), ("quantized", "bitsandbytes")])
def test_a_rank_that_cannot_load_fails_the_node_with_its_cause_and_exit_code(tiny, tmp_path, fault, cause):
    folder = shutil.copytree(tiny, tmp_path / "model")
    if fault == "cut":
        os.truncate(folder / "model.safetensors", 10_000)
    else:
        edit_config(folder, quantization_config={"quant_method": "bitsandbytes"})
    message = failure(serve(folder, *ONE))
    assert "died while starting (exit code 1)" in message and cause in message


NEVER_LOADS = """
import os, sys, threading
if "node.rank" in sys.orig_argv:
    from node.rank import worker
    worker._load = lambda *_: os.write(1, b"worker %d loads\\n" % os.getpid()) and threading.Event().wait()
"""


def test_a_rank_killed_while_it_starts_fails_the_node_and_takes_the_others_along(tiny, tmp_path):
    with serve(tiny, *TWO, env=injecting(NEVER_LOADS, tmp_path)) as command:
        victim = command.expect(r"(?s)worker (\d+) loads.*worker \d+ loads")[1]
        family = command.family()
        os.kill(int(victim), signal.SIGKILL)
        assert "died while starting (exit code -9: signal SIGKILL" in failure(command)
        until_gone(family)


def test_a_fork_server_killed_while_it_imports_fails_the_node(tiny):
    with serve(tiny, *TWO) as command:
        until(lambda: ranks_of(command), "the fork server is spawned")[0].kill()
        assert "forks the ranks died (exit code -9: signal SIGKILL" in failure(command)


def test_forked_ranks_outlive_their_fork_server_and_restart_without_it_but_not_their_engine(tiny):
    with serve(tiny, *TWO, "--split", "always") as server:
        expected = stream(server.started(), [5, 6, 7], temperature=0)[0]
        survivor, victim = (rank["payload"]["pid"] for rank in server.ranks())
        (fork_server,) = (process for process in ranks_of(server) if process.pid not in (survivor, victim))
        fork_server.kill()
        until_gone([fork_server])
        assert stream(server, [5, 6, 7], temperature=0)[0] == expected
        os.kill(victim, signal.SIGKILL)
        server.expect("is back")
        assert stream(server, [5, 6, 7], temperature=0)[0] == expected
        assert survivor in [rank["payload"]["pid"] for rank in server.ranks(state="ready")]

        family = server.family()
        os.kill(survivor, signal.SIGSTOP)  # so that only the kernel can end it
        server.process.kill()
        until_gone(family)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_while_ranks_load_leaves_nothing_behind(tiny, number):
    with serve(tiny, *ONE) as command:
        until(lambda: ranks_of(command), "the rank is spawned")
        family = command.family()
        command.process.send_signal(number)
        assert command.wait() == (-number if number == signal.SIGKILL else 0)
        until_gone(family)
        assert "Traceback" not in command.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_in_the_middle_of_a_step_leaves_no_process_port_or_shared_memory(tiny, faults, number):
    """Only SIGTERM lets the request finish."""
    ports = free_ports(4)
    flags = zip(("--port", "--control-ports", "--handoff-ports", "--metrics-port"), ports, strict=True)
    with serve(tiny, *ONE, *(word for flag in flags for word in flag), env=faults.env) as server:
        server.started()
        assert server.http("/v1/completions", {"prompt": "x", "regex": "a"})[0] == 200  # which starts one more child
        family = server.family()
        mapped = {region.path for process in family for region in process.memory_maps()}
        with faults.planted("hold", at=10):
            result = later(stream, server)
            faults.victim()
            server.process.send_signal(number)
            if number == signal.SIGTERM:
                until(lambda: server.http("/ready")[0] == 503, "it drains")
            else:
                with pytest.raises(Exception, match=r"(?i)shutting down|connection|incomplete"):
                    result()
                server.wait()
        assert number != signal.SIGTERM or len(result()[0]) == 40
        assert server.wait() == (-number if number == signal.SIGKILL else 0)
        until_gone(family)
        assert "Traceback" not in server.log
    assert [name for name in mapped if name.startswith("/dev/shm/") and Path(name).exists()] == []
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_serve_prints_a_request_that_works_and_ends_if_its_router_dies(tiny):
    with Baton("serve", env={"BATON_MODEL": str(tiny), "BATON_PORT": "0", "BATON_MAX_MODEL_LEN": "128"}) as server:
        words = shlex.split(server.started().expect(r"curl .*\\\n.*\n")[0].replace("\\\n", ""))
        status, reply = server.http(words[1].removeprefix(server.url), json.loads(words[-1]))
        assert status == 200 and json.loads(reply)["usage"]["completion_tokens"] > 0
        assert sorted(rank["role"] for rank in server.ranks()) == ["decode", "prefill"]
        family = server.family()
        next(process for process in family if "baton.commands.router" in process.cmdline()).kill()
        assert "The router died" in failure(server)
        until_gone(family)
