"""Prompts of a known length, made without the model's tokenizer, and real ones from a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import msgspec

from baton.bench.calls import TextCall
from baton.trace import BLOCK_TOKENS, Record
from node.settings import StartupError
from node.weights.paths import expanded

# With a space before it, each is one token in the usual vocabularies.
WORDS = """
    air arm bank bed bird board boat box bridge camp car chair city coast cup day dog farm fire fish floor food game
    garden glass gold hand hill horse island key king lake land letter line map market milk moon north oil park plant
    rain ring rock room salt school sea ship snow song star street summer sun town train wall wind winter wood
""".split()  # noqa: SIM905


class _Line(msgspec.Struct):
    prompt: str = ""
    turns: list[str] = []  # as MT-Bench and Spec-Bench have it


def read_prompts(path: Path) -> tuple[str, ...]:
    """One from each line that is not blank. The lines are JSON objects if the file's first character opens one."""
    try:
        text = expanded(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--prompts can't read {path} as UTF-8: {error}") from None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (path.suffix == ".json" and text.lstrip().startswith("[")):
        raise StartupError(f"--prompts: {path} must have one prompt on each line, as plain text or a JSON object.")
    if not text.lstrip().startswith("{"):
        return tuple(line.strip() for _, line in lines)
    prompts = []
    for number, line in lines:
        try:
            fields = msgspec.json.decode(line, type=_Line)
        except msgspec.DecodeError as error:
            raise StartupError(f"--prompts: line {number} of {path} is no prompt: {error}.") from None
        if not (found := fields.prompt or "".join(fields.turns[:1])):
            raise StartupError(f'--prompts: line {number} of {path} has neither a "prompt" nor "turns".')
        prompts.append(found)
    return tuple(prompts)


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
