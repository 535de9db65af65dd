"""The figures and the plot, from the runs' marks."""

import itertools
import json
import statistics
from collections import defaultdict
from pathlib import Path

from .runs import WORKERS, Marks, start_of_rounds

Curve = list[tuple[float, float]]
WIDTH, HEIGHT, MARGIN = 640, 320, 50
LOWEST, HIGHEST = 1.5, 2.7


def final_loss(marks: Marks) -> float:
    return float(next(each["held_out_loss"] for each in marks if "held_out_loss" in each))


def seconds(marks: Marks) -> float:
    """From the first step to the trained model."""
    end = next(each["time"] for each in marks if "held_out_loss" in each)
    return float(end - min(each["time"] for each in marks if "steps" in each))


def gain(marks: Marks, figure: str, since: float = 0) -> float:
    """Its rise between each process's first and last marks since then, summed."""
    by_process = defaultdict(list)
    for each in marks:
        if "steps" in each and each["time"] >= since:
            by_process[each["pid"]].append(each[figure])
    return float(sum(max(each) - min(each) for each in by_process.values()))


def rate(marks: Marks, figure: str, per: str, since: float = 0) -> float:
    return gain(marks, figure, since) / gain(marks, per, since)


def tell_of_link(name: str, marks: Marks, ddp_bytes: float) -> None:
    print(f"{name}: {seconds(marks):.0f} s in all")
    for part, since in (("whole run", 0.0), ("after the start", start_of_rounds(marks))):
        if since is not None:
            size = rate(marks, "bytes", "steps", since)
            # DDP waits for the link within its backward pass.
            busy = f"{rate(marks, 'busy_s', 'time', since):.1%} busy, " * (name != "link-ddp")
            print(
                f"  {part}: {1000 * rate(marks, 'time', 'steps', since):.1f} ms a step, {busy}"
                f"{size:.0f} bytes a step, which is {ddp_bytes / size:.0f} times fewer than DDP"
            )


def tell_of_kills(calm: Marks, killed: Marks) -> None:
    """A batch that is done twice counts once."""
    victims = ", ".join(each["killed"] for each in killed if "killed" in each)
    share = rate(killed, "steps", "time") / rate(calm, "steps", "time")
    useful = min(gain(calm, "steps") / gain(killed, "steps"), 1)
    print(
        f"kills of {victims}: {share * useful:.1%} of the throughput of the workers that were up, "
        f"{seconds(killed):.0f} s against {seconds(calm):.0f} s, "
        f"and {final_loss(killed) / final_loss(calm):.3f} of the loss"
    )


def curve(marks: Marks, step_s: float | None = None) -> Curve:
    """The training loss, as a mean over 400 batches. With `step_s`, as if each step took that."""
    marks = sorted((x for x in marks if x.get("steps", 0) > 1), key=lambda x: int(x["batches"]))
    began = min(each["time"] for each in marks)
    points = []
    for _, found in itertools.groupby(marks, lambda x: (x["batches"] - 1) // 400):
        group = list(found)
        times = [x["batches"] / WORKERS * step_s if step_s else x["time"] - began for x in group]
        points.append((statistics.mean(times), statistics.mean(x["loss"] for x in group)))
    return points


def plot(curves: dict[str, Curve]) -> str:
    longest = max(each[-1][0] for each in curves.values())

    def x(at: float) -> int:
        return round(MARGIN + at / longest * (WIDTH - 1.5 * MARGIN))

    def y(loss: float) -> int:
        return round((HIGHEST - loss) / (HIGHEST - LOWEST) * (HEIGHT - MARGIN))

    def text(left: int, top: int, words: str, color: str = "black") -> str:
        return f'<text x="{left}" y="{top}" fill="{color}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(WIDTH // 3, HEIGHT - 8, "Training loss by seconds, at 20 Mbit/s"),
    ]
    for loss in (1.6, 1.8, 2.0, 2.2, 2.4, 2.6):
        parts.append(f'<path d="M{x(0)} {y(loss)}H{x(longest)}" stroke="#ddd"/>')
        parts.append(text(MARGIN - 28, y(loss) + 4, f"{loss:.1f}"))
    parts += [text(x(at) - 8, y(LOWEST) + 16, str(at)) for at in range(0, int(longest), 100)]
    for place, color in enumerate(("#0072b2", "#d55e00", "#555")):
        name, points = list(curves.items())[place]
        line = " ".join(f"{x(at)},{y(loss)}" for at, loss in points if loss < HIGHEST)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="2"/>')
        parts.append(text(WIDTH - 260, 42 + 18 * place, name, color))
    return "\n".join([*parts, "</svg>\n"])


def tell(folder: Path, plot_file: Path | None) -> None:
    results: dict[str, list[Marks]] = defaultdict(list)
    for file in sorted(folder.glob("* *.json")):
        results[file.name.split()[0]].append(json.loads(file.read_text()))
    medians = {name: statistics.median(map(final_loss, each)) for name, each in results.items()}
    for name, each in results.items():
        ratio = f", {medians[name] / medians['ddp']:.3f} of DDP's" if "ddp" in medians else ""
        print(f"{name}: loss {' '.join(f'{final_loss(x):.3f}' for x in each)}{ratio}")
    first = {name: each[0] for name, each in results.items()}
    for name in ("link", "link-torchft", "link-ddp") if "link-ddp" in first else ():
        if name in first:
            tell_of_link(name, first[name], rate(first["link-ddp"], "bytes", "steps"))
    if "full-link" in first:
        losses = sum("was lost" in each.get("line", "") for each in first["full-link"])
        print(f"full-link: {losses} workers taken for dead in {seconds(first['full-link']):.0f} s")
    if {"calm", "kills"} <= set(first):
        tell_of_kills(first["calm"], first["kills"])
    if plot_file:
        curves = {
            "monsoon, 100 local steps, 4 bits": curve(first["link"]),
            "torchft's DiLoCo, 100 local steps": curve(first["link-torchft"]),
            "DDP": curve(first["ddp"], rate(first["link-ddp"], "time", "steps")),
        }
        plot_file.write_text(plot(curves))
