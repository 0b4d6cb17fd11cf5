"""Which layouts the decoder refuses. tests/census/test_sharded_families.py runs the others."""

import pytest

from node.settings import Sharding, StartupError
from node.text.models.decoder_config import check_sharding, parse_config
from node.weights.config_files import read_json
from tests.node.text.checkpoints import make_checkpoint


@pytest.mark.parametrize(
    ("family", "sharding", "advice"),
    [
        ("llama", Sharding(tp=7), "Use --tp 1 to 6, with any --pp up to 5"),
        ("llama", Sharding(pp=6), "Use --pp 1 to 5"),
        ("llama", Sharding(tp=2, ep=2), "this has none"),
        ("qwen3_moe", Sharding(tp=12, ep=12), r"These would: --ep 1, 2, 3, 4, 6\."),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_would(tmp_path, family, sharding, advice):
    make_checkpoint(tmp_path, family, num_hidden_layers=5)
    with pytest.raises(StartupError, match=advice):
        check_sharding(parse_config(read_json(tmp_path / "config.json")), sharding)
