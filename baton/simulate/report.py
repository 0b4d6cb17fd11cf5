"""Shows the simulated layouts: a table, why each missed, and the smallest that meets the targets."""

from dataclasses import asdict

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from adapter.roles import Role
from baton import plot
from baton.options.output import ReportFiles
from baton.options.simulate import PlanOptions
from baton.simulate.layout import Layout
from baton.simulate.misses import Miss, explain
from baton.simulate.summary import Summary
from node.settings import StartupError

MINOR = 0.2  # a cause of a smaller share of a layout's misses is left to the JSON file
_FIGURES = "Met targets", "Goodput/s", "First token", "p90", "Worst gap p90", "Cached", "Refused"

Results = dict[Layout, Summary]


def report(results: Results, plan: PlanOptions, files: ReportFiles, model: str | None) -> None:
    """`model` describes the model, if the ranks' speeds came from its config."""
    header = ["Prefill", "Decode", *(["GPUs", "Limit/s"] if model else []), *_FIGURES, "Busy", "Missed"]
    rows = [row for layout, summary in results.items() for row in _rows(layout, summary, plan)]
    table = Table(*header, box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=1000).print(table)  # a narrow terminal may wrap the lines, but no figure is cut short
    named = {
        miss for each in results.values() for part in (each, *each.tenants.values()) for miss in _causes(part, plan)
    }
    notes = [f"{miss}: {explain(miss, by_model=bool(model))}" for miss in Miss if miss in named]
    verdict = _verdict(results, plan)
    print("", *notes, verdict, sep="\n")

    parts = [verdict, *filter(None, [model]), _chart(results, plan, bool(model)), plot.table(header, rows), *notes]
    layouts = [_as_json(layout) | asdict(summary) for layout, summary in results.items()]
    try:
        files.json.write_bytes(msgspec.json.encode({"simulated": True, "layouts": layouts}))
        files.html.write_text(plot.page("Simulation", parts), "utf-8")
    except OSError as error:
        raise StartupError(f"Can't write {error.filename}: {error.strerror}.") from None
    print(f"Wrote {files.json} and {files.html}.")


def _causes(summary: Summary, plan: PlanOptions) -> dict[Miss, float]:
    """The main ones, if it missed."""
    least = MINOR * max(summary.misses.values(), default=0)
    return {
        miss: share for miss, share in summary.misses.items() if summary.attainment < plan.attainment and share >= least
    }


def _rows(layout: Layout, summary: Summary, plan: PlanOptions) -> list[list[str]]:
    def figures(each: Summary) -> list[str]:
        return [
            f"{each.attainment:.1%}",
            plot.number(each.goodput),
            *(f"{plot.number(value)} s" for value in (each.first_token_mean, each.first_token_p90, each.worst_gap_p90)),
            f"{each.cache_hits:.1%}",
            str(each.refused),
            " ".join(f"{share:.0%}" for share in each.busy.values()),
            ", ".join(f"{share:.0%} {miss}" for miss, share in _causes(each, plan).items()),
        ]

    mixed = layout.ranks.get(Role.MIXED)
    labels = [str(mixed), "(mixed)"] if mixed else [*map(str, layout.ranks.values())]
    labels += [str(layout.gpus), plot.number(layout.limit)] if layout.limit is not None else []
    tenants = ([f"- {name}", *[""] * (len(labels) - 1), *figures(each)] for name, each in summary.tenants.items())
    return [labels + figures(summary), *tenants]


def _verdict(results: Results, plan: PlanOptions) -> str:
    goal = (
        f"{plan.attainment:.0%} of requests a first token within {plan.first_token_target:g} s "
        f"and no gap above {plan.gap_target:g} s"
    )
    if enough := [layout for layout, summary in results.items() if summary.attainment >= plan.attainment]:
        best = min(enough, key=lambda layout: (layout.gpus, -results[layout].attainment, -(layout.limit or 0)))
        return f"Simulated: {best} is the smallest layout that gives {goal}."
    nearest = max(results, key=lambda layout: (results[layout].attainment, layout.gpus))
    return (
        f"Simulated: no layout that was tried gives {goal}. "
        f"The nearest is {nearest}, whose main cause is '{next(iter(results[nearest].misses))}'."
    )


def _chart(results: Results, plan: PlanOptions, by_model: bool) -> plot.Markup:
    title = "Requests that met both targets"
    if by_model:
        rows = [f"row {number}" for number, _ in enumerate(results, 1)]
        return plot.bar_chart(
            title, rows, {"simulated": [100 * each.attainment for each in results.values()]}, y_label="%"
        )
    lines: dict[str, list[tuple[float, float]]] = {}
    for layout, each in results.items():
        prefills, decodes = (ranks.number for ranks in layout.ranks.values())
        lines.setdefault(f"{decodes} decode", []).append((prefills, 100 * each.attainment))
    return plot.line_chart(title, lines, x_label="prefill ranks", y_label="%", level=100 * plan.attainment)


def _as_json(layout: Layout) -> dict[str, object]:
    fields: dict[str, object] = {str(role): ranks.number for role, ranks in layout.ranks.items()}
    if layout.limit is None:
        return fields
    ranks = {
        str(role): {
            "flags": str(each.sharding),
            "cache_tokens": each.costs.cache_tokens,
            "max_batch": each.costs.max_batch,
        }
        for role, each in layout.ranks.items()
    }
    return fields | {"gpus": layout.gpus, "limit": layout.limit, "ranks": ranks}
