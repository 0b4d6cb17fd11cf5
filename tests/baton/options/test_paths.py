import pytest
from typer.testing import CliRunner

from baton.cli import app


@pytest.mark.parametrize(
    "command",
    [
        "node PATH",
        "node model --lora a=PATH",
        "node model --config PATH",
        "node model --kv-dir PATH",
        "node model --chat-template PATH",
        "router --tenants PATH",
        "router --tls-cert PATH --tls-key PATH",
        "simulate PATH",
        "simulate --trace PATH",
        "simulate --output PATH",
        "bench 127.0.0.1:1 --workloads talk --prompts PATH",
    ],
)
def test_a_tilde_that_lacks_its_slash_names_a_file_that_is_not_there(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    result = CliRunner().invoke(app, command.replace("PATH", "~models/a.txt").split(), catch_exceptions=False)
    assert result.exit_code and "~models/a.txt" in "".join(result.output.split())
