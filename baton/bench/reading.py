"""Checks the command's arguments, before any load is sent."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from yarl import URL

from baton.bench.calls import Limits
from baton.bench.goodput import ladder
from baton.bench.plan import Plan
from baton.bench.prompts import read_prompts
from baton.bench.workloads import WORKLOADS
from baton.options import lists
from baton.options.bench import BenchOptions
from baton.trace import read_trace
from node.settings import StartupError


def read_servers(arguments: Sequence[str]) -> dict[str, str]:
    """Base URLs by name. A name may hold an equals sign, as mixed=1 does; a base URL has none."""
    servers: dict[str, str] = {}
    for argument in arguments:
        name, _, address = argument.rpartition("=")
        urls = lists.urls([address], "baton bench")
        if not urls:
            raise StartupError(f"{argument!r} has no URL. Write URL or NAME=URL, as in baton=http://127.0.0.1:8000.")
        for url in urls:
            if URL(url).user or URL(url).password:  # it would end up in the reports
                raise StartupError("A server's URL holds a user or password. Leave it out, and use --api-key.")
            label = name.strip() or url.partition("://")[2]
            if label in servers:
                raise StartupError(f"Two servers are called {label!r}. Give each a name of its own, as NAME=URL.")
            servers[label] = re.sub(r"/v1/(models|completions|chat/completions)$", "", url)
    return servers


def read_key(options: BenchOptions) -> str:
    key = (options.api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise StartupError("--api-key has a line break or a character that is not ASCII. Paste it again.")
    return key


def read_workloads(options: BenchOptions) -> list[str]:
    """Empty if nothing was asked for."""
    limited = options.first_token_limit or options.gap_limit
    names = list(dict.fromkeys(lists.items(options.workloads and options.workloads.lower())))
    if not names:
        flags = {"poisson": options.rate, "trace": options.trace, "talk": options.prompts, "crowd": options.prompts}
        names = [name for name, asked in flags.items() if asked]
        names = names or ["goodput"] * bool(limited)
    needs = {
        "poisson": (options.rate, "--rate"),
        "trace": (options.trace, "--trace"),
        "talk": (options.prompts, "--prompts"),
        "crowd": (options.prompts, "--prompts"),
        "goodput": (limited, "--first-token-limit or --gap-limit"),
    }
    for name in names:
        if name not in WORKLOADS:
            raise StartupError(f"--workloads takes {', '.join(WORKLOADS)}; not {name!r}.")
        if name in needs and not needs[name][0]:
            raise StartupError(f"The {name} workload needs {needs[name][1]}.")
    return names


def read_plan(options: BenchOptions) -> Plan:
    for name, value in vars(options).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise StartupError(f"--{name.replace('_', '-')} takes a finite number, not {value}.")
    if options.min_rate > options.max_rate:
        raise StartupError(f"--min-rate {options.min_rate:g} is above --max-rate {options.max_rate:g}.")
    steps = lists.items(options.image_steps)
    if not steps or not all(re.fullmatch(r"[1-9][0-9]{0,5}", step) for step in steps):
        raise StartupError(f"--image-steps takes counts like 4,8,12,20, not {options.image_steps!r}.")
    limits = Limits(
        _seconds(options.first_token_limit, "--first-token-limit"), _seconds(options.gap_limit, "--gap-limit")
    )
    return Plan(
        requests=options.requests or Plan().requests,
        pattern=options.seed,
        rate=options.rate or Plan().rate,
        rates=ladder(options.min_rate, options.max_rate, options.rate_step),
        limits=None if limits == Limits() else limits,
        pause=options.pause,
        trace=tuple(read_trace(Path(options.trace))[: options.requests]) if options.trace else (),
        time_scale=options.time_scale,
        length_scale=options.length_scale,
        prompts=read_prompts(Path(options.prompts)) if options.prompts else (),
        image_size=options.image_size.strip().lower(),
        image_steps=tuple(map(int, steps)),
    )


def _seconds(text: str | None, flag: str) -> float:
    if text is None:
        return math.inf
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(ms|s|)", text.strip().lower())
    if not match or not float(match[1]):
        raise StartupError(f"{flag} takes a time above zero, like 2.5s or 75ms, not {text!r}.")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)
