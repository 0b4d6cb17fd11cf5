"""The requests of a simulation."""

import itertools
import random
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from baton.options.simulate import LoadOptions
from baton.trace import BLOCK_TOKENS, Record, read_trace
from node.settings import StartupError

MAX_REQUESTS = 1_000_000
_SHAPE = r"[1-9][0-9]{0,6}/[1-9][0-9]{0,6}"

Shape = tuple[int, int]  # prompt and output tokens
Phase = tuple[float, Sequence[Shape]]  # with requests per second


def read_load(options: LoadOptions) -> list[Record]:
    if options.trace:
        scale = options.time_scale
        records = [structs.replace(each, timestamp=each.timestamp * scale) for each in read_trace(Path(options.trace))]
        records = [each for each in records if options.duration is None or each.timestamp < 1000 * options.duration]
    else:
        phases = [_phase(text) for text in re.sub(r"\s", "", options.load).strip(",").split(",")]
        seconds = options.duration or options.phase_seconds * len(phases)
        if max(1 / options.phase_seconds, *(rate for rate, _ in phases)) * seconds > MAX_REQUESTS:
            raise StartupError(f"--load and --duration ask for more than {MAX_REQUESTS:,} requests.")
        records = synthetic(phases, options.phase_seconds, seconds, options.seed)
    if not records:
        raise StartupError("No request arrives in that time. Raise --duration, or the rate.")
    if limit := options.max_output:
        records = [structs.replace(each, output_length=min(each.output_length, limit)) for each in records]
    return records


def _phase(text: str) -> Phase:
    match = re.fullmatch(rf"([0-9]*\.?[0-9]+):({_SHAPE}(?:\+{_SHAPE})*)", text)
    if not match or not float(match[1]):
        raise StartupError(f"--load takes RATE:PROMPT/OUTPUT, such as 4:2048/128 or 0.5:64/64+1024/64, not {text!r}.")
    shapes = (shape.split("/") for shape in match[2].split("+"))
    return float(match[1]), [(int(prompt), int(output)) for prompt, output in shapes]


def synthetic(phases: Sequence[Phase], phase_seconds: float, seconds: float, seed: int) -> list[Record]:
    """Poisson arrivals that share no prefix. The phases, each a rate and its shapes, take turns."""
    rng, records = random.Random(seed), []
    for index, (rate, shapes) in enumerate(itertools.cycle(phases)):
        now, end = index * phase_seconds, min((index + 1) * phase_seconds, seconds)
        if now >= seconds:
            break
        while (now := now + rng.expovariate(rate)) < end:
            records.append(Record(1000 * now, *rng.choice(shapes), hash_ids=()))
    return records


class Prompts:
    """Makes tokens for records, equal exactly where the records' hash ids are."""

    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}
        self._fresh = itertools.count(1)

    def __call__(self, record: Record) -> list[int]:
        prompt: list[int] = []
        for name in record.hash_ids:
            if name not in self._tokens:
                self._tokens[name] = next(self._fresh)
            prompt += [self._tokens[name]] * min(BLOCK_TOKENS, record.input_length - len(prompt))
        return prompt + [next(self._fresh)] * (record.input_length - len(prompt))
