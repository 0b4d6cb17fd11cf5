"""The `baton` command. Each subcommand imports what it needs only when it runs."""

from typing import Annotated

import typer

from adapter.version import VERSION
from baton.options import lists
from baton.options.access import Access
from baton.options.bench import BenchOptions
from baton.options.clients import ClientOptions
from baton.options.flags import with_groups
from baton.options.lora import LoraOptions
from baton.options.model import ModelOptions
from baton.options.ranks import RankOptions
from baton.options.routing import RouterOptions
from baton.options.sharding import ShardingOptions
from baton.options.simulate import CostOptions, GpuOptions, LoadOptions, PlanOptions
from baton.options.spelling.command import ServerCommand
from baton.options.tiers import TierOptions
from baton.process.lifetime import reporting
from node.logs import start_logging
from node.settings import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MODEL_HELP = "A Hugging Face name, a folder, a GGUF file, or REPO:QUANT for one of a repository's GGUF files."
Model = Annotated[str, typer.Argument(envvar="BATON_MODEL", metavar="MODEL", help=_MODEL_HELP)]
_CONFIG_HELP = "A YAML file of flags and their values. The command line overrides it."
# `ServerCommand` has read the file by the time that a command runs.
Config = Annotated[str | None, typer.Option(envvar="BATON_CONFIG", metavar="FILE", help=_CONFIG_HELP)]

app = typer.Typer(
    help="A disaggregated model server for text, images and video.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"baton {VERSION}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show Baton's version and exit.")
    ] = False,
) -> None:
    pass


@app.command(cls=ServerCommand)
@reporting
@with_groups
def serve(
    *,
    model: Model = DEFAULT_MODEL,
    routing: RouterOptions,
    clients: ClientOptions,
    ranks: RankOptions,
    workers: ShardingOptions,
    loading: ModelOptions,
    loras: LoraOptions,
    tiers: TierOptions,
    access: Access,
    config: Config = None,
) -> None:
    """Serve a model on this machine: a router and a node together."""
    from baton.commands.serve import run_serve

    start_logging(access.logs, "engine")
    # The router is on this host, so the ranks need not be reachable just because HTTP is.
    host = "127.0.0.1" if access.exposed else access.host
    settings = tiers.added_to(loras.added_to(ranks.settings(model, loading, access, host, workers)))
    run_serve(settings, ranks.metrics_port, routing, access, clients)


@app.command(cls=ServerCommand)
@reporting
@with_groups
def node(
    *,
    model: Model,
    router: Annotated[
        list[str] | None, typer.Option(envvar="BATON_ROUTER", metavar="URL", help="A router to register with.")
    ] = None,
    ranks: RankOptions,
    workers: ShardingOptions,
    loading: ModelOptions,
    loras: LoraOptions,
    tiers: TierOptions,
    access: Access,
    config: Config = None,
) -> None:
    """Run ranks of one model, for routers to send work to."""
    from baton.commands.node import run_node

    start_logging(access.logs, "engine")
    if access.exposed:
        raise StartupError(
            f"With --host {access.host}, anyone who reaches the ranks could use them and read their traffic. "
            "Give every node and router the same --cluster-secret, or pass --insecure."
        )
    settings = tiers.added_to(loras.added_to(ranks.settings(model, loading, access, access.host, workers)))
    run_node(settings, ranks.metrics_port, lists.urls(router or (), "--router"), access.node_key)


@app.command(cls=ServerCommand)
@reporting
@with_groups
def router(
    *,
    rank: Annotated[
        list[str] | None,
        typer.Option(envvar="BATON_RANK", metavar="tcp://HOST:PORT", help="A rank's control socket. Repeat it."),
    ] = None,
    rank_dns: Annotated[
        list[str] | None,
        typer.Option(envvar="BATON_RANK_DNS", metavar="NAME:PORT", help="A name whose every address is a node."),
    ] = None,
    routing: RouterOptions,
    clients: ClientOptions,
    access: Access,
    config: Config = None,
) -> None:
    """Run a router, which serves OpenAI's API from the ranks that it is given or that register."""
    from baton.commands.router import run_router

    start_logging(access.logs, "router")
    ranks, names = lists.addresses(rank or (), "--rank"), lists.addresses(rank_dns or (), "--rank-dns")
    run_router(routing.settings(ranks, access, clients, names=names), access.host, routing.port, access.logs)


@app.command()
@reporting
def status(
    url: Annotated[
        str, typer.Argument(envvar="BATON_URL", metavar="[URL]", help="A router.")
    ] = "http://127.0.0.1:8000",
    api_key: Annotated[str, typer.Option(envvar="BATON_API_KEY", help="The router's key.")] = "",
) -> None:
    """Show a router's ranks."""
    from baton.commands.status import run_status

    if len(urls := lists.urls([url], "baton status")) != 1:
        raise StartupError(f"baton status takes one URL, not {url!r}.")
    run_status(urls[0], api_key.strip().partition("\n")[0].strip())


@app.command()
@reporting
@with_groups
def bench(
    *,
    servers: Annotated[
        list[str],
        typer.Argument(envvar="BATON_SERVERS", metavar="[NAME=]URL...", help="Ratios compare the first with the rest."),
    ],
    options: BenchOptions,
) -> None:
    """Measure servers that speak OpenAI's API, side by side."""
    from baton.bench.rounds import run_bench

    raise typer.Exit(run_bench(servers, options))


@app.command()
@reporting
@with_groups
def simulate(
    *,
    model: Annotated[
        str | None,
        typer.Argument(
            envvar="BATON_SIMULATED_MODEL",
            metavar="[MODEL]",
            help="A config.json, a folder or a hub name, to plan for in place of measured speeds. No weights are read.",
        ),
    ] = None,
    load: LoadOptions,
    costs: CostOptions,
    gpus: GpuOptions,
    plan: PlanOptions,
) -> None:
    """Find how many prefill and decode ranks a load needs, on a virtual clock."""
    from baton.simulate.sweep import run_sweep

    run_sweep(model, load, costs, gpus, plan)
