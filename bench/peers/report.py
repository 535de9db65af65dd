"""Keeps against_peers.py's samples, and writes docs/performance.md's tables from them.

In the page, `<!-- figures: PART ... -->` and the next `<!-- end -->` enclose a table of those
parts.
"""

import json
import math
import os
import re
import statistics
from pathlib import Path
from typing import NotRequired, TypedDict

VERSION = 1
BLOCK = re.compile(r"(<!-- figures: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


class Row(TypedDict):
    """`ours` and `peer` have a sample from each turn. The ratio is ours over the peer's."""

    work: str
    unit: str
    ours: list[float]
    peer: list[float]
    against: NotRequired[str]


def machine() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", facts)
    vectors = " with AVX-512" if "avx512dq" in facts else " with AVX2" if "avx2" in facts else ""
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else 'a processor'}{vectors}"


def number(value: float) -> str:
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def median(row: Row, values: list[float]) -> str:
    return f"{number(statistics.median(values))} {row['unit']}"


def ratio(row: Row) -> str:
    ratios = [ours / peer for ours, peer in zip(row["ours"], row["peer"])]
    ends = f" ({number(min(ratios))} to {number(max(ratios))})" if len(ratios) > 1 else ""
    return number(statistics.median(ratios)) + ends


def table(rows: list[Row]) -> str:
    columns = {
        "Work": [row["work"] for row in rows],
        "monsoon": [median(row, row["ours"]) for row in rows],
        "Against": [
            f"{row.get('against')}: {number(statistics.median(row['peer']))}" if row["peer"] else ""
            for row in rows
        ],
        "Ratio": [ratio(row) if row["peer"] else "" for row in rows],
    }
    shown = [(title, cells) for title, cells in columns.items() if any(cells)]
    head, *body = (f"| {' | '.join(line)} |\n" for line in zip(*([t, *c] for t, c in shown)))
    return f"{head}{'|---' * len(shown)}|\n{''.join(body)}"


def load(docs: Path, part: str) -> tuple[str | None, list[Row]]:
    path = docs / "performance" / f"{part}.json"
    if not path.exists():
        return None, []
    stored = json.loads(path.read_text())
    if stored["version"] != VERSION:
        raise SystemExit(f"{path} is of version {stored['version']}; measure that part again")
    return stored["machine"], stored["rows"]


def store(docs: Path, part: str, rows: list[Row], append: bool) -> str:
    """Returns the part's table."""
    earlier_machine, earlier = load(docs, part) if append else (None, [])
    for row in rows:
        row["ours"], row["peer"] = ([float(f"{v:.5g}") for v in row[k]] for k in ("ours", "peer"))
        for old in earlier if earlier_machine == machine() else []:
            if (old["work"], old.get("against")) == (row["work"], row.get("against")):
                row["ours"], row["peer"] = old["ours"] + row["ours"], old["peer"] + row["peer"]
    (docs / "performance").mkdir(exist_ok=True)
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    (docs / "performance" / f"{part}.json").write_text(
        f'{{"version": {VERSION}, "machine": {json.dumps(machine())}, "rows": [\n{lines}\n]}}\n'
    )
    return table(rows)


def rewrite(docs: Path) -> None:
    def fill(block: re.Match[str]) -> str:
        parts = [load(docs, word) for word in block[2].split()]
        rows = [row for _, some in parts for row in some]
        machines = "; ".join(sorted({name for name, _ in parts if name}))
        text = f"{table(rows)}\nOn {machines}.\n" if rows else "Not measured.\n"
        return f"{block[1]}\n{text}\n{block[3]}"

    page = docs / "performance.md"
    page.write_text(BLOCK.sub(fill, page.read_text()))
