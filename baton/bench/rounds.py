"""Runs the workloads on the servers in turn, so that a machine whose speed drifts treats them all alike."""

import asyncio
import secrets
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from random import Random
from time import perf_counter, process_time
from typing import TypeVar

import aiohttp
import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from baton.bench import reading, report
from baton.bench.calls import Outcome, TextCall
from baton.bench.client import Client, Listing, connect, list_models
from baton.bench.plan import Plan
from baton.bench.prompts import prompt, scaled
from baton.bench.results import Results
from baton.bench.steal import Steal
from baton.bench.workloads import WORKLOADS, image_calls
from baton.options.bench import BenchOptions
from baton.options.output import report_files
from baton.process.lifetime import Lifetime, run
from node.settings import StartupError

T = TypeVar("T")

Clients = dict[str, dict[str, Client]]  # by workload and server


def in_turn(servers: Sequence[T], round_index: int) -> Iterator[T]:
    """Each round starts with the next server."""
    return (servers[(round_index + place) % len(servers)] for place in range(len(servers)))


def run_bench(arguments: Sequence[str], options: BenchOptions) -> int:
    """Returns the exit status. An interrupted run still reports what it had finished."""
    urls, key = reading.read_servers(arguments), reading.read_key(options)
    workloads, plan = reading.read_workloads(options), reading.read_plan(options)
    json_file, html_file = report_files(options.output or ".", f"bench-{datetime.now():%Y%m%d-%H%M%S}")
    settings = {name: value for name, value in vars(options).items() if name != "api_key" and value is not None}
    results = Results(started=datetime.now().astimezone().isoformat(" ", "seconds"), settings=settings, urls=urls)

    async def main(_: Lifetime) -> None:
        async with connect(key, options.timeout) as http:
            clients = await _prepare(http, results, workloads, plan, options)
            await _measure(clients, plan, options.rounds, results)

    run(main)
    if results.runs:
        report.show(results, Console(width=None if sys.stdout.isatty() else 240))
        json_file.write_bytes(msgspec.json.encode(results) + b"\n")
        html_file.write_text(report.page(results), "utf-8")
        print(f"Wrote {json_file} and {html_file}")
    return int(results.failed) if results.complete else 130


async def _prepare(
    http: aiohttp.ClientSession, results: Results, workloads: list[str], plan: Plan, options: BenchOptions
) -> Clients:
    """Finds each server's model and warms it up, so that a mistake shows before minutes have been spent."""
    listed = {server: await list_models(http, url) for server, url in results.urls.items()}
    if not workloads:
        first = [each for each in next(iter(listed.values())) if options.model in (None, each.id)]
        only_images = first and all(each.kind == "image" for each in first)
        workloads = ["images"] if only_images else ["solo", "chat", "prefix", "stall"]
    clients: Clients = {workload: {} for workload in workloads}
    for server, url in results.urls.items():
        warm = results.models[server] = []
        for workload in workloads:
            kind = "image" if workload == "images" else "text"
            model = _choose(listed[server], options.model, kind, server)
            if workload == "trace":
                _check_fit(plan, model, server)
            client = clients[workload][server] = Client(http, url, model.id, options.temperature, options.top_p)
            if model.id not in warm:
                warm.append(model.id)
                call = image_calls(plan, Random())[0] if kind == "image" else TextCall(prompt(8, Random()), 4)
                if error := (await client.make(Outcome(call))).error:
                    raise StartupError(f"{server} failed a first small {kind} request for {model.id!r}: {error}")
    return clients


def _choose(listings: list[Listing], asked: str | None, kind: str, server: str) -> Listing:
    if asked:  # a server may answer to names that it does not list
        return next((each for each in listings if each.id == asked), Listing(asked))
    if found := next((each for each in listings if each.kind in (kind, None)), None):
        return found
    raise StartupError(f"{server} has no {kind} model, only {[each.id for each in listings]}. Change --workloads.")


def _check_fit(plan: Plan, model: Listing, server: str) -> None:
    scale = plan.length_scale
    longest = max(scaled(each.input_length, scale) + scaled(each.output_length, scale) for each in plan.trace)
    if model.max_model_len and longest > model.max_model_len:
        raise StartupError(
            f"The trace's longest request has {longest} tokens, and {server} takes {model.max_model_len}. "
            f"Use --length-scale {0.95 * scale * model.max_model_len / longest:.2g} or less."
        )


async def _measure(clients: Clients, plan: Plan, rounds: int, results: Results) -> None:
    console = Console(stderr=True)
    columns = TimeElapsedColumn(), TextColumn("{task.description}: {task.completed} requests", markup=False)
    began, cpu_began = perf_counter(), process_time()
    # The server may share these cores, so the line is seldom redrawn.
    with Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=None)
        for index in range(rounds):
            round_plan = replace(plan, pattern=plan.pattern + index)
            for workload, servers in clients.items():
                words = secrets.randbits(64)  # not from --seed: prompts that a server has seen would hit its cache
                for server in in_turn(list(servers), index):
                    title = f"Round {index + 1}/{rounds}, {workload}, {server}"
                    bar.reset(task, description=title)
                    client = replace(servers[server], on_end=lambda: bar.advance(task))
                    if len(servers) > 1:
                        await asyncio.sleep(plan.pause)  # vLLM keeps a core spinning for a second after its last step
                    steal = Steal()
                    measured = await WORKLOADS[workload](client, round_plan, Random(words))
                    measured.notes += steal.notes()
                    results.add(workload, server, measured)
                    results.bench_cpu_share = (process_time() - cpu_began) / (perf_counter() - began)
                    console.out(f"{title}: {report.headline(measured)}", highlight=False)
    results.complete = True
