"""Keeps against_peers.py's samples, and draws docs/performance.md's tables and plots from them.

In the page, `<!-- figures: PART ... -->` and the next `<!-- end -->` enclose a table of those
parts. With `plot=NAME` among the parts there is a plot too.
"""

import html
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
    target: NotRequired[float | None]
    lower_is_better: NotRequired[bool]


def machine() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", facts)
    vectors = " with AVX-512" if "avx512dq" in facts else " with AVX2" if "avx2" in facts else ""
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else 'a processor'}{vectors}"


def number(value: float) -> str:
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def spread(values: list[float]) -> str:
    if not values:
        return ""
    ends = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(statistics.median(values)) + ends


def ratios(row: Row) -> list[float]:
    return [ours / peer for ours, peer in zip(row["ours"], row["peer"])]


def verdict(row: Row) -> str:
    target = row.get("target")
    if not target:
        return ""
    ratio = statistics.median(ratios(row))
    is_lower = row.get("lower_is_better")
    is_met = ratio <= target if is_lower else ratio >= target
    return f"{'at most' if is_lower else 'at least'} {target:.3g}{'' if is_met else ': **missed**'}"


def table(rows: list[Row]) -> str:
    columns = {
        "Work": [row["work"] for row in rows],
        "Unit": [row["unit"] for row in rows],
        "monsoon": [spread(row["ours"]) for row in rows],
        "Against": [row.get("against", "") for row in rows],
        "Its figure": [spread(row["peer"]) for row in rows],
        "Ratio": [spread(ratios(row)) for row in rows],
        "Target": [verdict(row) for row in rows],
    }
    shown = [[title, "---", *cells] for title, cells in columns.items() if any(cells)]
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*shown))


def plot(rows: list[Row]) -> str:
    """A bar for how many times better monsoon is, with its range, and a tick at the target."""
    left, width, pitch, top = 380, 340, 26, 36

    def gain(row: Row, ratio: float) -> float:
        return 1 / ratio if row.get("lower_is_better") else ratio

    rows = [row for row in rows if row["peer"]]
    gains = [sorted(gain(row, ratio) for ratio in ratios(row)) for row in rows]
    most = max([3, *(each[-1] for each in gains)])
    parts = [
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{left + width + 60}' "
        f"height='{top + pitch * len(rows) + 10}' font-family='sans-serif' font-size='12'>",
        "<rect width='100%' height='100%' fill='white'/>",
        f"<text x='{left}' y='20'>Times better than the peer; red marks the target</text>",
    ]
    for i, (row, values) in enumerate(zip(rows, gains)):
        y, median = top + i * pitch, statistics.median(values)
        low, high = (left + width * value / most for value in (values[0], values[-1]))
        label = html.escape(", ".join(filter(None, (row["work"], row.get("against")))))
        parts += [
            f"<text x='{left - 8}' y='{y + 12}' text-anchor='end'>{label}</text>",
            f"<rect x='{left}' y='{y}' width='{width * median / most:.1f}' height='16' "
            "fill='#56b4e9'/>",
            f"<path d='M{low:.1f} {y + 8}H{high:.1f}' stroke='black'/>",
            f"<text x='{left + width + 10}' y='{y + 12}'>{median:.2f}</text>",
        ]
        if target := row.get("target"):
            x = left + width * gain(row, target) / most
            parts.append(f"<path d='M{x:.1f} {y - 3}v22' stroke='#d55e00' stroke-width='2'/>")
    return "\n".join([*parts, "</svg>\n"])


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
        words = block[2].split()
        parts = [load(docs, word) for word in words if "=" not in word]
        rows = [row for _, some in parts for row in some]
        machines = "; ".join(sorted({name for name, _ in parts if name}))
        text = f"{table(rows)}\nOn {machines}.\n" if rows else "Not measured.\n"
        for name in (word.partition("=")[2] for word in words if "=" in word and rows):
            (docs / "performance" / f"{name}.svg").write_text(plot(rows))
            text += f"\n![The ratios above, as bars](performance/{name}.svg)\n"
        return f"{block[1]}\n{text}\n{block[3]}"

    page = docs / "performance.md"
    page.write_text(BLOCK.sub(fill, page.read_text()))
