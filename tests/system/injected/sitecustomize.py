"""Python imports this at start-up when its folder is on PYTHONPATH. In a rank, it wraps the runner with `Faults`'."""

import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path


class FaultyRunner:
    def __init__(self, runner, folder):
        self._runner, self._folder = runner, folder
        self._steps = Counter()  # of each image task
        self.release = runner.release

    def run(self, step):
        try:
            fault = json.loads((self._folder / "fault").read_text())
        except FileNotFoundError:
            return self._runner.run(step)
        for row in step.rows:
            seed, progress = self._describe(step, row)
            if fault["seed"] in (None, seed) and progress == fault["at"]:
                self._strike(fault["kind"])
        return self._runner.run(step)

    def _describe(self, step, row):
        if not hasattr(step, "stage"):
            return row.work.sampling.seed, row.start + row.count - len(row.work.prompt)
        self._steps[row.task] += step.stage == "denoise"
        return row.work.seed, self._steps[row.task] - 1

    def _strike(self, kind):
        if kind == "exit":
            os._exit(70)
        if kind == "raise":
            raise MemoryError("injected")
        try:
            (self._folder / "struck").symlink_to(str(os.getpid()))
        except FileExistsError:
            return
        if kind == "stick":
            threading.Event().wait()
        while (self._folder / "fault").exists():
            threading.Event().wait(0.002)  # each look uses a little CPU, as a step that advances does


if "node.rank" in sys.orig_argv:
    from node.rank import step_loop

    run_steps = step_loop.run_steps
    step_loop.run_steps = lambda locked, runner: run_steps(
        locked, FaultyRunner(runner, Path(os.environ["FAULTS_FOLDER"]))
    )
