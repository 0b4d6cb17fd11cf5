"""What the table rules out is refused at start-up, with the flag to leave out."""

import json

import pytest
from typer.testing import CliRunner

from baton.cli import app
from tests.processes import node
from tests.system.combining.table import LAYOUTS, TABLE

FOLDERS = {
    "Text": ("config.json", {"model_type": "llama"}),
    "Encoders": ("config.json", {"model_type": "bert"}),
    "Images": ("model_index.json", {"_class_name": "FluxPipeline"}),
    "Video": ("model_index.json", {"_class_name": "WanPipeline"}),
    "head": ("config.json", {"model_type": "llama", "draft_vocab_size": 32}),
}
FLAGS = {flag: (f"{flag} 2", flag) for flag in LAYOUTS} | {
    "An FP8 cache": ("--kv-cache-dtype fp8", "--kv-cache-dtype"),
    "LoRA adapters": ("--lora-dir Text", "LoRA adapters"),
    "N-grams": ("--speculate ngram", "--speculate"),
    "A draft model": ("--draft-model Text", "--draft-model"),
    "An MTP head": ("--speculate mtp", "--speculate"),
    "An EAGLE-3 head": ("--draft-model head", "--draft-model"),
    "Cache tiers": ("--kv-host-gib 0.01", "--kv-host-gib"),
}


@pytest.mark.parametrize(
    ("feature", "kind"), [(name, kind) for name, row in TABLE.items() for kind, cell in row.items() if cell == "no"]
)
def test_each_no_is_refused_at_start_up(tmp_path, monkeypatch, feature, kind):
    monkeypatch.chdir(tmp_path)
    for name, (file, config) in FOLDERS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(json.dumps(config))
    flags, named = FLAGS[feature]
    result = CliRunner().invoke(app, ["node", kind, "--devices", "cpu", *flags.split()], catch_exceptions=False)
    assert result.exit_code == 1 and named in " ".join(result.output.split()), result.output


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("proposer", "flags", "cause"),
    [
        ("eagle", ("--pp", 2), "Use --tp instead"),
        ("ngram", ("--tp", 2, "--shard-layout", "own", "--kv-host-gib", 0.01), "--shard-layout own can't go with"),
    ],
)
def test_a_pair_that_text_cannot_have_stops_the_node(everything, proposer, flags, cause):
    with node(everything.model, "mixed=1", "--kv-blocks", 64, *everything.proposer_flags(proposer), *flags) as refused:
        assert refused.wait() == 1 and cause in " ".join(refused.log.split())
