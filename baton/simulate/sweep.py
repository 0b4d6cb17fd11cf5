"""Simulates each layout that was asked for, or that the search finds for a model."""

import logging
import math

from rich.console import Console
from rich.progress import Progress

from adapter.roles import Role
from baton.options import lists
from baton.options.output import report_files
from baton.options.simulate import MEASURED, CostOptions, GpuOptions, LoadOptions, PlanOptions
from baton.simulate.costs import Costs, tier_costs
from baton.simulate.layout import Layout, Ranks
from baton.simulate.load import read_load
from baton.simulate.report import Results, report
from baton.simulate.run import sequences_of, simulate
from baton.trace import BLOCK_TOKENS
from node.settings import StartupError
from router.settings import DispatchSettings

MAX_RANKS = 1000  # of each role
_FINITE = "prefill_speed", "link_speed"  # steps and a handoff's chunks are sized by these


def run_sweep(model: str | None, load: LoadOptions, rank: CostOptions, gpus: GpuOptions, plan: PlanOptions) -> None:
    logging.getLogger("baton").setLevel(logging.ERROR)
    _refuse_unused(model, rank, gpus, plan)
    for name, value in (vars(load) | vars(rank) | vars(gpus) | vars(plan)).items():
        if isinstance(value, float) and math.isnan(value):  # which is within any flag's range
            raise StartupError(f"--{name.replace('_', '-')} takes a number, not nan.")
        if value == math.inf and name in _FINITE:
            raise StartupError(f"--{name.replace('_', '-')} can't be infinite. Give a large number, such as 1e18.")
    records = read_load(load)
    shared = ("split", "policy", "rebalance", "first_token_target", "gap_target", "poll_interval", "max_queue")
    settings = DispatchSettings(**{name: getattr(plan, name) for name in shared})
    files = report_files(plan.output)
    block_size = BLOCK_TOKENS if load.trace else 64  # a trace can't tell what is shared within its blocks
    about = None
    if model:
        from baton.simulate.planning import plan_for  # it imports torch

        about, layouts = plan_for(model, gpus, rank, block_size, records, settings)
        print(about)
    else:
        layouts = _measured_layouts(rank, plan, block_size)
    results: Results = {}
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Simulating", total=len(layouts) * sequences_of(records))
        for layout in layouts:
            costs = {role: ranks.costs for role, ranks in layout.ranks.items()}
            results[layout] = simulate(
                layout.roles, records, costs, settings, plan.routers, lambda: progress.advance(task)
            )
    report(results, plan, files, about)


def _refuse_unused(model: str | None, rank: CostOptions, gpus: GpuOptions, plan: PlanOptions) -> None:
    if model:
        given = [name for name in MEASURED if getattr(rank, name) != getattr(CostOptions, name)]
        given += [name for name in ("prefill", "decode") if getattr(plan, name) != getattr(PlanOptions, name)]
        why = "goes with measured speeds. With MODEL, the ranks follow from its config and --gpus"
    else:
        own = "gpus", "arithmetic", "bandwidth", "prefill_layout", "decode_layout"
        given = [name for name in own if getattr(gpus, name) != getattr(GpuOptions, name)]
        why = "needs a model: baton simulate MODEL, where MODEL is a config.json, a folder or a hub name"
    if given:
        raise StartupError(f"--{given[0].replace('_', '-')} {why}.")


def _measured_layouts(rank: CostOptions, plan: PlanOptions, block_size: int) -> list[Layout]:
    costs = Costs(
        prefill_speed=rank.prefill_speed,
        step_seconds=1 / rank.decode_speed,
        context_speed=rank.context_speed or math.inf,
        acceptance=rank.acceptance,
        draft_seconds=rank.draft_seconds,
        cache_tokens=rank.cache_tokens,
        block_size=block_size,
        max_batch=rank.max_batch or Costs.max_batch,
        max_batch_tokens=rank.max_batch_tokens or Costs.max_batch_tokens,
        token_bytes=rank.token_bytes,
        link_speed=rank.link_speed or Costs.link_speed,
        tiers=tier_costs(rank),
    )
    return [
        Layout({Role.PREFILL: Ranks(prefills, costs), Role.DECODE: Ranks(decodes, costs)})
        for prefills in lists.counts(plan.prefill, "--prefill", MAX_RANKS)
        for decodes in lists.counts(plan.decode, "--decode", MAX_RANKS)
    ]
