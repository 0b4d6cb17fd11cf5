import json

import pytest
from typer.testing import CliRunner

from baton.cli import app
from tests.processes import free_ports
from tests.system.listening import answering


def status(*args):
    return CliRunner().invoke(app, ["status", *args], env={"BATON_API_KEY": None, "BATON_URL": None})


def test_markup_and_control_characters_stay_text():
    name = "[bold]m[/bold] :smile: \x1b[2J\nline"
    ranks = [
        {"id": "[/a]", "model": name, "role": "decode", "state": "ready", "address": "tcp://[::1]:1", "note": "\x07"},
        {"id": None, "model": None, "role": None, "state": "down", "address": "tcp://127.0.0.1:2", "payload": None},
    ]
    with answering(json.dumps({"ranks": ranks}).encode()) as (url, heard):
        result = status(url.removeprefix("http://") + "/v1/")
    assert heard[0][0] == "/ranks"
    assert r"[bold]m[/bold] :smile: \x1b[2J\nline: 1 of 1 ranks ready" in result.output
    assert r"[/a]: \x07" in result.output
    assert "tcp://[::1]:1" in result.output
    assert "Never heard from: 0 of 1" in result.output


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [(b"<html>", 200, "is not a Baton router"), (b"", 404, "answered 404"), (b"", 401, "BATON_API_KEY")],
)
def test_an_answer_that_is_no_list_of_ranks_gets_its_cause(body, code, message):
    with answering(body, code) as (url, _):
        result = status(url)
    assert result.exit_code == 1
    assert message in result.output


def test_a_closed_port_and_a_bad_url_each_get_one_line():
    assert "Connection refused" in status(f"127.0.0.1:{free_ports(1)[0]}").output
    assert "takes a URL like" in status("tcp://127.0.0.1:1").output
