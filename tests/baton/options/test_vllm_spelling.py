"""A pasted `vllm serve` command gives the settings of its Baton twin, or says what to use instead."""

import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import typer.main

from baton.cli import app
from baton.options.spelling import vllm_flags

COMMANDS = typer.main.get_command(app)
PAGE = Path(__file__).parents[3] / "docs/from-vllm.md"


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def parsed(line, command="serve"):
    """What the command's function would be called with."""
    root = COMMANDS.make_context("baton", [command])
    return COMMANDS.commands[command].make_context(command, shlex.split(line), root).params


def refusal(capsys, line, command="serve"):
    with pytest.raises(typer.Exit) as raised:
        parsed(line, command)
    assert raised.value.exit_code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "m --tensor-parallel-size 4 -pp=2 --max-num-seqs 256 --max_num_batched_tokens=8K --max-model-len 32k",
            "m --tp 4 --pp 2 --max-batch 256 --max-batch-tokens 8192 --max-model-len 32000",
        ),
        (
            "m --max-model-len 25.6k --dtype HALF --kv-cache-dtype fp8_e4m3",
            "m --max-model-len 25600 --dtype float16 --kv-cache-dtype fp8",
        ),
        ("m --max-model-len -1 -q awq_marlin --model-impl vllm --load-format auto --max-logprobs 5", "m"),
        ("--enable-prefix-caching --enable-auto-tool-choice m --no-enable-sleep-mode --no-enforce-eager", "m"),
        (
            "--port 1 --api-key a b --model m --trust_remote_code",
            "m --port 1 --api-key a --api-key b --trust-remote-code",
        ),
        ("--api-key -a m ' ' --seed 3 ' ' -O3 -cc.mode=3", "m --api-key=-a"),
        ('m --enable-lora --lora-modules a=x_y \'{"name": "b"}\'', 'm --lora a=x_y --lora \'{"name": "b"}\''),
        ("m -ep -tp 4", "m --tp 4 --ep 4"),
        ("m -dp 4", "m --ranks mixed=4"),
        ("m -dp 8 --enable-expert-parallel", "m --dp-attention 8"),
        (
            "m -pcp 2 --distributed-executor-backend ray --device-ids 2,3",
            "m --cp 2 --launcher ray --devices cuda:2,cuda:3",
        ),
        ("""m -sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", "m --speculate mtp"),
        ("""m --speculative_config '{"model": "[ngram]", "prompt_lookup_max": 4}'""", "m --speculate ngram"),
        ("m --speculative-config.method eagle3 -sc.model=o/e.1", "m --speculate eagle --draft-model o/e.1"),
        (
            """m --default-chat-template-kwargs '{"a": 1}' --default_chat_template_kwargs.b_c.d False""",
            """m --default-chat-template-kwargs '{"a": 1, "b_c": {"d": false}}'""",
        ),
        ("""m --allowed-origins '["https://a.test","*"]'""", "m --cors-origin https://a.test,*"),
        ("m --structured-outputs-config.reasoning_parser qwen3", "m --reasoning-parser qwen3"),
        ("--model-path m --tp-size 2 --context-length 4096 --enable-metrics", "m --tp 2 --max-model-len 4096"),
        ("m --tp 16 --dp 4 --ep 16 --enable-dp-attention", "m --dp-attention 4 --tp 4 --ep 4"),
        ("m --tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep --page-size 1", "m --dp-attention 8"),
        ("m --tp 8 --enable-dp-attention", "m --tp 8"),
        ("--sleep-on-idle m --mem-fraction-static 0.8 --kv-cache-dtype bf16", "m --gpu-memory-utilization 0.8"),
        ("m --speculative-algorithm EAGLE --speculative-num-steps 3", "m --speculate mtp"),
        ("m --speculative-algo eagle3 --speculative-draft-model-path e", "m --speculate eagle --draft-model e"),
        ("""m --speculative-config '{"method": "ernie_mtp", "model": "m"}'""", "m --speculate mtp"),
    ],
)
def test_vllms_spelling_means_what_ours_does(theirs, ours):
    assert parsed(theirs) == parsed(ours) != parsed("")


def test_a_flag_with_no_effect_is_pointed_out_and_the_hubs_become_variables(capsys):
    parsed("m --swap-space 4 --enable-chunked-prefill --download-dir /models --hf-token hf_secret")
    [note] = capsys.readouterr().err.splitlines()
    assert note.startswith("Note: --swap-space has no effect") and "--kv-host-gib" in note
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/models", "hf_secret")


def test_every_other_flag_names_what_to_use_instead_all_at_once(capsys):
    instead = {
        "--no-enable-prefix-caching": "cache_salt",
        "--kv-transfer-config={}": "--ranks prefill=N,decode=M",
        "--cpu-offload-gb 10": "--quantization",
        "-dcp 2": "--cp N",
        "--load-format pt": "safetensors",
        "--ssl-ca-certs secret": "proxy",
        "--served-model-name a b": "one value",
        "-sc.method medusa": "Use ngram, mtp, eagle3 or draft_model",
        "--max-modle-len 5": "The nearest is --max-model-len",
        "--enforce-eager=maybe": "is a switch",
        "-z": "docs/from-vllm.md",
        "--rank-dns a": "a flag of `baton router`",
        "--speculative-algorithm DFLASH": "Use one of EAGLE",
        "-dp 2 --ranks mixed=3": "give only one",
    }
    lines = refusal(capsys, " ".join(["m", *instead])).splitlines()
    assert len(lines) == len(instead) and "secret" not in str(lines)
    assert all(any(advice in line for line in lines) for advice in instead.values())
    assert "a flag of `baton router`" in refusal(capsys, "m --ssl-certfile x", "node")
    for sizes in ("--tp 4 --dp 8", "--tp 4 --dp 0", "--tp x --dp 2"):
        assert "--dp must divide --tp" in refusal(capsys, f"m {sizes} --enable-dp-attention")
    assert "one value, and has 0" in refusal(capsys, "m --port")


CONFIG = """\
model: org/m
tensor_parallel_size: 2
max-model-len: 32K
api-key: [0123, b]
speculate: off
devices: [cuda:0, cuda:1]
trust-remote-code: true
enforce-eager: no
enable-prefix-caching: true
enable-sleep-mode: false
revision:
default-chat-template-kwargs: {enable_thinking: false}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path, encoding):
    (file := tmp_path / "my config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    shared = "--max-model-len 32768 --speculate off --devices cuda:0,cuda:1"
    shared += """ --default-chat-template-kwargs '{"enable_thinking": false}'"""
    ours = parsed(f"org/m --tp 2 --api-key 0123 --api-key b --trust-remote-code {shared}")
    assert parsed(f"--config '{file}'") | {"config": None} == ours
    ours = parsed(f"other --tp 4 --ep 4 --api-key c {shared}")
    os.environ["BATON_CONFIG"] = str(file)
    assert parsed("other -ep --tp 4 --api-key c --no-trust-remote-code") | {"config": None} == ours


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "can't be read"),
        ("# nothing", "it is empty"),
        ("- a", "must map flags to values"),
        ("a: 1\napi-key: [secret", "line 2"),
        ("max-batch: 1\nmax_batch: 2", "gives a flag twice"),
        ("config: other.yaml", "names another config file"),
        ("lora: &a {b: *a}", "Circular"),
        ("port: !!python/object:os.system {a: 1}", "could not determine a constructor"),
        ("enable-prefix-caching: false", "cache_salt"),
        ("\0", "unacceptable character"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, capsys, text, cause):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    why = refusal(capsys, f"--config {tmp_path}/c.yaml")
    assert cause in why and "secret" not in why


def test_the_tables_and_the_page_name_only_flags_that_exist_and_hide_none():
    own = {each.opts[0][2:] for command in COMMANDS.commands.values() for each in command.params}
    theirs, page = {*vllm_flags.RENAMED, *vllm_flags.CONVERTED, *vllm_flags.SWITCHES} - own, PAGE.read_text()
    assert not own & vllm_flags.RENAMED.keys()
    assert set(vllm_flags.RENAMED.values()) <= own | {"model", "data-parallel-size", *vllm_flags.CONVERTED}
    assert set(re.findall(r"--([a-z-]+)", " ".join([*vllm_flags.INSTEAD, *vllm_flags.NO_EFFECT]))) <= own
    unlisted = {name for name in theirs if f"--{name}" not in page and not name.startswith("no-")}
    assert not unlisted


def test_turning_a_flag_off_overrides_its_variable():
    os.environ.update(BATON_TRUST_REMOTE_CODE="1", BATON_MAX_MODEL_LEN="64")
    assert parsed("m")["trust_remote_code"]
    flags = parsed("m --no-trust-remote-code --max-model-len auto")
    assert (flags["trust_remote_code"], flags["max_model_len"]) == (False, None)


def test_an_empty_model_is_not_the_default():
    assert parsed("''")["model"] == ""


@pytest.mark.parametrize("line", ["api-key:", "api_key: []", "cluster-secret: null"])
def test_a_key_that_a_file_leaves_blank_is_refused(capsys, tmp_path, line):
    (file := tmp_path / "flags.yaml").write_text(line)
    assert "is empty. Give it a value" in refusal(capsys, f"m --config {file}")
