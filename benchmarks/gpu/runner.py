"""Runs the stages one after another, each within its time, and keeps what they found. It needs no torch."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import psutil
from msgspec import Struct

from benchmarks.gpu.check import Check, Finding
from node.process.child import adopt_orphans

ROOT = Path(__file__).parents[2]
TAIL = 1200  # characters of a failed stage's log that are printed
# With the fault handler, a stage or a rank that crashes in native code says where.
_ENVIRONMENT = dict.fromkeys(["PYTHONUNBUFFERED", "PYTHONFAULTHANDLER", "HF_HUB_OFFLINE", "TQDM_DISABLE"], "1")


class Stage(NamedTuple):
    name: str
    module: str
    seconds: float  # it also gets what earlier stages left


class Result(Struct):
    stage: str
    outcome: Literal["passed", "failed", "timed out"]
    seconds: float
    findings: list[Finding]

    def __str__(self) -> str:
        missed = sum(finding.verdict == "missed" for finding in self.findings)
        return f"{self.stage}: {self.outcome} in {self.seconds:.0f} s" + f", targets missed: {missed}" * bool(missed)


def run_stages(stages: Sequence[Stage], device: str, work: Path, out: Path) -> bool:
    """Whether all passed. `out` gets results.json, and a log for each stage that holds its servers' output too."""
    out.mkdir(parents=True, exist_ok=True)
    adopt_orphans(True)
    results, deadline = [], time.monotonic()
    for stage in stages:
        deadline += stage.seconds
        log = out / f"{stage.name}.log"
        results.append(_run(Check(stage.name, stage.module, device, str(work), deadline), log))
        (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
        _show(results[-1], log)
    print(f"\n{'; '.join(map(str, results))}. The figures and logs are in {out}.")
    return all(result.outcome == "passed" for result in results)


def _run(check: Check, log: Path) -> Result:
    began, code = time.monotonic(), None
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # Baton need not be installed
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.gpu.check", msgspec.json.encode(check)],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": paths},
            process_group=0,
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            code = process.wait(check.seconds_left)
    finally:
        _kill_descendants()
    if code:
        check.report("crashed", "failed", f"the stage's process ended with status {code}")
    elif not check.findings() and code is not None:
        check.report("nothing checked", "failed", "the stage reported nothing")
    findings = check.findings()
    failed = any(finding.verdict == "failed" for finding in findings)
    outcome = "timed out" if code is None else "failed" if failed else "passed"
    return Result(check.stage, outcome, round(time.monotonic() - began, 1), findings)


def _kill_descendants() -> None:
    """Waits for them too, since the next stage needs the GPU's memory. One that is stuck in the driver is left."""
    give_up = time.monotonic() + 10
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < give_up:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def _show(result: Result, log: Path) -> None:
    lines = [str(result)]
    for finding in result.findings:
        verdict = finding.verdict.upper() if finding.verdict in ("failed", "missed") else finding.verdict
        lines.append(f"  {verdict:7} {finding.name}: {finding.text}".replace("\n", "\n    | "))
    if result.outcome != "passed":
        tail = log.read_text(errors="replace")[-TAIL:].rstrip()
        lines.append(f"  {log.name} ends:\n{tail}".replace("\n", "\n    | "))
    print(*lines, sep="\n", flush=True)
