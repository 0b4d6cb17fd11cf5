"""Reports each causal family in transformers as equal, refused with a reason, or wrong. Fails if any is wrong."""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

from node.settings import Sharding, StartupError
from tests.census.on_gpu import gets_graphs, load_in_16_bits
from tests.census.sharded import DEFAULTS, judge_sharded, run
from tests.census.small_models import MODEL_TYPES, Unbuildable
from tests.census.verdict import Verdict, judge, save_small

PAGE = Path(__file__).parents[2] / "docs/model-families.md"
HEADING = "## The census\n"


def table(verdicts: dict[str, Verdict]) -> str:
    families = defaultdict(list)
    for model_type, verdict in verdicts.items():
        families[verdict].append(f"`{model_type}`")
    order = ["wrong", "equal", "refused", "not built"]
    rows = sorted(families.items(), key=lambda row: (order.index(row[0].outcome), -len(row[1]), row[0].detail))
    lines = [f"With transformers {transformers.__version__}: {totals(verdicts)}.", ""]
    lines += ["| Result | Its cache groups, or the cause | `model_type` |", "|---|---|---|"]
    lines += [f"| {outcome} | {detail} | {', '.join(names)} |" for (outcome, detail), names in rows]
    return "\n".join(lines) + "\n"


def totals(verdicts: dict[str, Verdict]) -> str:
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("equal", "refused", "wrong", "not built"))


def judge_on_both(model_type: str, folder: Path) -> Verdict:
    verdict = judge(model_type, folder)
    if verdict.outcome != "equal":
        return verdict
    try:
        load_in_16_bits(folder)
    except StartupError:
        return verdict._replace(detail=f"{verdict.detail}; refused in bfloat16 on a GPU")
    return verdict if gets_graphs(folder) else verdict._replace(detail=f"{verdict.detail}; no CUDA graphs")


def layout(text: str) -> Sharding:
    return Sharding(**{name: int(size) for name, size in (each.split("=") for each in text.split(","))})


def compare_layouts(model_types: list[str], layouts: list[Sharding]) -> bool:
    """For the families that one process can serve. Gives whether any is wrong."""
    torch.set_num_threads(1)  # a process with threads can't fork
    verdicts = {sharding: {} for sharding in layouts}
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                save_small(Path(folder), model_type)
                whole = run(Path(folder), DEFAULTS)
            except (Unbuildable, StartupError):
                continue
            for sharding, found in verdicts.items():
                try:
                    found[model_type] = Verdict(*judge_sharded(Path(folder), sharding, whole))
                except Exception as error:
                    found[model_type] = Verdict("wrong", f"{error!r}"[:200])
                print(
                    f"{model_type:28} {sharding!s:22} {found[model_type].outcome:10} {found[model_type].detail}",
                    flush=True,
                )
    for sharding, found in verdicts.items():
        print(f"{sharding}: {totals(found)}")
    return any(verdict.outcome == "wrong" for found in verdicts.values() for verdict in found.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.census", description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="the default is all of them")
    parser.add_argument("--write", action="store_true", help=f"rewrite the table in docs/{PAGE.name}")
    parser.add_argument(
        "--sharded",
        action="append",
        type=layout,
        metavar="tp=2,pp=2",
        help="compare this layout with one process instead",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types).difference(transformers.CONFIG_MAPPING.keys()):
        parser.error(f"transformers does not know {', '.join(sorted(unknown))}")
    if arguments.write and arguments.model_types:
        parser.error("--write needs every family")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.sharded:
        sys.exit(compare_layouts(arguments.model_types or MODEL_TYPES, arguments.sharded))
    verdicts = {}
    for model_type in arguments.model_types or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdicts[model_type] = judge_on_both(model_type, Path(folder))
            except Exception as error:  # one family's crash must not hide the others' results
                verdicts[model_type] = Verdict("wrong", f"{error!r}"[:200])
        print(f"{model_type:28} {verdicts[model_type].outcome:10} {verdicts[model_type].detail}", flush=True)
    print(totals(verdicts))
    if arguments.write:
        PAGE.write_text(f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{table(verdicts)}")
    sys.exit(any(verdict.outcome == "wrong" for verdict in verdicts.values()))


main()
