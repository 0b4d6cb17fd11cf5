"""Checks Baton on a GPU, in stages, with random weights and no network. Run it from the repository's root.

It fails if a stage finds something wrong or runs out of time, but not for a missed speed target.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.runner import Stage, run_stages

# The most valuable first, each with its share of the time. By default, a share is a second.
SHARES = {
    "tests": 70,
    "serve": 135,
    "handoff": 65,
    "models": 80,
    "quantized": 60,
    "speculation": 40,
    "lora": 35,
    "vision": 30,
    "image": 55,
    "video": 25,
}
HAS_GPU = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else f'torch {torch.__version__} sees no GPU.')"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(SHARES)}; the default is all")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses on toy models")
    parser.add_argument("--seconds", type=float, default=sum(SHARES.values()), help="for all the stages together")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or "build/gpu-check", help="for the results")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in SHARES]:
        parser.error(f"There is no stage {unknown[0]!r}. The stages are {', '.join(SHARES)}.")
    if not args.seconds > 0:
        parser.error(f"--seconds must be above 0, not {args.seconds}.")
    if args.device == "cuda" and subprocess.run([sys.executable, "-c", HAS_GPU]).returncode:
        sys.exit("Set PYTHON to one whose torch sees a GPU, or rehearse with DEVICE=cpu.")
    if args.device == "cpu":  # toys need no more, and torch's idle threads would spin on the servers' cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")

    shares = {name: share for name, share in SHARES.items() if name in (args.stages or SHARES)}
    stages = [
        Stage(name, f"benchmarks.gpu.stages.{name}", args.seconds * share / sum(shares.values()))
        for name, share in shares.items()
    ]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running stage is ended too
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as work:
        sys.exit(0 if run_stages(stages, args.device, Path(work), args.out) else 1)


if __name__ == "__main__":
    main()
