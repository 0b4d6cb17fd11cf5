from random import Random

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from baton.bench.prompts import WORDS, prompt, trace_calls
from baton.trace import Record


def test_every_word_is_one_token():
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    text = prompt(2000, Random(0))
    assert set(text.split()) == set(WORDS)
    assert len(tokenizer.encode(text).ids) == 2000


def test_scaled_trace_shares_just_the_blocks_that_the_original_shares():
    records = [Record(0, 1500, 100, (0, 1, 2)), Record(0, 2048, 0, (0, 1, 3, 4)), Record(0, 1000, 40, (5,))]
    calls = list(trace_calls(records, 0.125, Random(0)))
    first, second, third = (call.prompt.split() for call in calls)
    assert [(len(call.prompt.split()), call.tokens) for call in calls] == [(188, 12), (256, 1), (125, 5)]
    assert first[:128] == second[:128]
    assert first[128:130] != second[128:130]
    assert first[:2] != third[:2]
    assert next(trace_calls(records, 0.125, Random(1))).prompt != calls[0].prompt
