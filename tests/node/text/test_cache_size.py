from unittest import mock

import pytest

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.settings import ModelSettings
from node.text.cache_size import run_largest_step
from node.text.models.decoder import Decoder
from node.text.pacing import MIN_PROMPT_TOKENS
from tests.node.text.checkpoints import make_checkpoint


@pytest.mark.parametrize(("slots", "tokens"), [(4, 1200), (40, 16)])
def test_after_the_profiled_step_no_step_makes_the_model_reserve_more(tmp_path, slots, tokens):
    settings = ModelSettings(max_batch=slots, max_batch_tokens=tokens)
    model = Decoder(make_checkpoint(tmp_path), settings)
    run_largest_step(model, 512, settings)
    largest = Batch([([0], 511, [0] * 32)] * max(tokens, slots + MIN_PROMPT_TOKENS))
    with mock.patch.object(model.kernels, "invalidate_recordings") as reallocated:
        model.forward(largest, Cache(model.cache_layout, 1), [])
    assert not reallocated.called
