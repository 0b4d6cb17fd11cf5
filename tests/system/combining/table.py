"""The table in docs/combining.md, which this folder's tests back."""

import re
from pathlib import Path

LAYOUTS = ("--tp", "--pp", "--ep", "--dp-attention", "--cp", "--cfg-parallel")


def _read():
    page = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", (Path(__file__).parents[3] / "docs/combining.md").read_text())
    lines = next(part for part in page.replace("`", "").split("\n\n") if part.startswith("|")).splitlines()
    (_, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {feature: dict(zip(columns, cells, strict=True)) for feature, *cells in rows}


TABLE = _read()  # each feature's cells, by the names of the columns


def allowed(kind):
    return [feature for feature, row in TABLE.items() if row[kind] == "yes"]
