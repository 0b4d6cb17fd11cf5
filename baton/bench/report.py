"""Shows results, on the terminal and as a page."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from baton import plot
from baton.bench.results import Results, Run


def headline(run: Run) -> str:
    keys = [key for key in run.figures if key.endswith("_per_s")] or ["gap_p99_ms", "wait_p50_ms"]
    parts = [f"{_label(key)} {plot.number(run.figures[key])}" for key in keys if key in run.figures]
    if run.trials:
        parts.append("tried " + " ".join(f"{trial.rate:.3g}{'+' if trial.passed else '-'}" for trial in run.trials))
    if run.failures:
        parts.append(f"{sum(run.failures.values())} FAILED")
    return ", ".join(parts)


def show(results: Results, console: Console) -> None:
    for workload in results.runs:
        header, rows = _table(results, workload)
        columns = [Column(Text(cell), justify="right", overflow="fold") for cell in header[1:]]
        table = Table(Column(workload, no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table)
        for remark in _remarks(results, workload):
            console.out(remark, highlight=False)
    console.out(_summary(results), highlight=False)


def page(results: Results) -> str:
    servers = [(name, url, ", ".join(results.models[name])) for name, url in results.urls.items()]
    parts = [f"Started {results.started}. {_summary(results)}", plot.table(["server", "URL", "model"], servers)]
    for workload in results.runs:
        parts += [plot.heading(workload), plot.table(*_table(results, workload)), *_remarks(results, workload)]
        parts += _charts(results, workload)
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in results.settings.items())
    return plot.page("baton bench", [*parts, plot.heading("Settings"), flags])


def _label(figure: str) -> str:
    return figure.replace("_ms", " (ms)").replace("_percent", " (%)").replace("_per_s", "/s").replace("_", " ")


def _summary(results: Results) -> str:
    rounds = f"Figures are medians of {results.settings['rounds']} round(s)."
    return (
        f"{rounds if results.complete else 'The run was interrupted, and figures are medians of what had finished.'} "
        f"The load generator used {results.bench_cpu_share:.1%} of a core."
    )


def _table(results: Results, workload: str) -> tuple[list[str], list[list[str]]]:
    first, *others = servers = list(results.urls)

    def cells(values: dict[str, float], names: list[str]) -> list[str]:
        return [plot.number(values[name]) if name in values else "-" for name in names]

    rows = [
        [_label(figure), *cells(medians, servers), *cells(results.ratios.get(workload, {}).get(figure, {}), others)]
        for figure, medians in results.medians.get(workload, {}).items()
    ]
    counts = []
    for server in servers:
        runs = results.runs[workload].get(server, [])
        failed = sum(sum(run.failures.values()) for run in runs)
        counts.append(f"{failed} of {failed + sum(run.succeeded for run in runs)}")
    rows.append(["failed", *counts, *[""] * len(others)])
    return ["", *servers, *(f"{first} / {other}" for other in others)], rows


def _remarks(results: Results, workload: str) -> Iterator[str]:
    for server, runs in results.runs[workload].items():
        for cause, count in sum((Counter(run.failures) for run in runs), Counter[str]()).most_common(5):
            yield f"{server}: {count} failed: {cause}"
        for note in dict.fromkeys(note for run in runs for note in run.notes):
            yield f"{server}: {note}"


def _charts(results: Results, workload: str) -> Iterator[str]:
    # Every chart has every server, so that each keeps its colour.
    servers = {name: results.runs[workload].get(name, []) for name in results.urls}
    every_run = [run for runs in servers.values() for run in runs]
    figures = results.medians.get(workload, {})
    if figure := next((key for key in figures if key.endswith("_per_s")), None):
        groups = [f"round {index + 1}" for index in range(max(map(len, servers.values())))]
        bars = {name: [run.figures.get(figure) for run in runs] for name, runs in servers.items()}
        yield plot.bar_chart(f"{workload}: {_label(figure)}", groups, bars, y_label=_label(figure))
    for time in dict.fromkeys(time for run in every_run for time in run.percentiles):
        curves = {}
        for name, runs in servers.items():
            by_percent = zip(*(run.percentiles[time] for run in runs if time in run.percentiles), strict=True)
            curves[name] = list(enumerate(map(median, by_percent)))
        yield plot.line_chart(f"{workload}: {_label(time)}", curves, x_label="percentile", y_label="ms")
    for index in range(max(sum(bool(run.trials) for run in runs) for runs in servers.values())):
        shares = {
            name: sorted(
                (trial.rate, 100 * trial.missed / (trial.met + trial.missed))
                for run in runs[index : index + 1]
                for trial in run.trials
            )
            for name, runs in servers.items()
        }
        title = f"goodput: rates tried in round {index + 1}"
        yield plot.line_chart(title, shares, x_label="requests/s", y_label="% missed, until given up", level=10)
