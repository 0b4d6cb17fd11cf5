"""Prompts of a known length, made without the model's tokenizer."""

from collections.abc import Iterator, Sequence
from random import Random

from baton.bench.calls import TextCall
from baton.trace import BLOCK_TOKENS, Record

# With a space before it, each is one token in the usual vocabularies.
WORDS = """
    air arm bank bed bird board boat box bridge camp car chair city coast cup day dog farm fire fish floor food game
    garden glass gold hand hill horse island key king lake land letter line map market milk moon north oil park plant
    rain ring rock room salt school sea ship snow song star street summer sun town train wall wind winter wood
""".split()  # noqa: SIM905


def prompt(tokens: int, rng: Random) -> str:
    return " ".join(["", *rng.choices(WORDS, k=tokens)])


def scaled(tokens: int, scale: float) -> int:
    return max(1, round(tokens * scale))


def trace_calls(records: Sequence[Record], scale: float, rng: Random) -> Iterator[TextCall]:
    """Blocks scale with the prompts, which keeps the prefix hit rate. Lazy, since a whole trace's text is huge."""
    salt = rng.getrandbits(64)
    for record in records:
        length, made, parts = scaled(record.input_length, scale), 0, []
        for count, block in enumerate(record.hash_ids, 1):
            end = min(length, round(count * BLOCK_TOKENS * scale))
            parts.append(prompt(end - made, Random(f"{salt} {block}")))
            made = end
        yield TextCall("".join(parts) + prompt(length - made, rng), scaled(record.output_length, scale))
