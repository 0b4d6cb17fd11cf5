"""Shows what each rank is doing while a node starts."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from node.engine.engine import Engine
from node.engine.supervisor import Supervisor


def _line(rank: Supervisor) -> str:
    spec = rank.boot.spec
    place = spec.device if spec.device != "cpu" else f"{spec.threads} CPU thread{'s' * (spec.threads > 1)}"
    return f"{rank.name} on {place}: {'ready, ' * rank.up}{rank.status}"


@contextmanager
def showing_progress(engine: Engine) -> Iterator[None]:
    """Live lines on a terminal; in a log, a line for each change."""
    console = Console(stderr=True)
    columns = SpinnerColumn(finished_text="✓"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4) as progress:
        tasks = [progress.add_task("", total=1) for _ in engine.ranks]

        def show() -> None:
            for rank, task in zip(engine.ranks, tasks, strict=True):
                if (line := _line(rank)) != progress.tasks[task].description:
                    progress.update(task, description=line, completed=rank.up)
                    if not console.is_terminal:
                        console.out(line, highlight=False)

        engine.on_change = show
        try:
            yield
        finally:
            engine.on_change = lambda: None
