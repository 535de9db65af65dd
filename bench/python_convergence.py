#!/usr/bin/env python3
"""Train examples/torch/gpt.py on async workers and with DDP's arithmetic, and compare the losses.

Both read the same batches. DDP steps on the mean gradient of the workers' batches, so one process
with a batch that many times as large stands for it. Run this with a Python that has PyTorch and
the monsoon package; the default text comes with Debian's python3.11-doc.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "torch" / "gpt.py"
BATCH_SIZE = 8


def final_loss(command: list[str], label: str) -> float:
    done = subprocess.run(
        command,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    losses = re.findall(r"held-out loss (\S+)", done.stdout)
    if done.returncode or not losses:
        sys.exit(f"{done.stdout}\n{label} has failed")
    print(f"{label}: {losses[-1]}", file=sys.stderr, flush=True)
    return float(losses[-1])


def compare(arguments: argparse.Namespace, rate: str, seed: int) -> tuple[float, float]:
    """Our loss and DDP's."""
    workers, batches, label = arguments.workers, arguments.batches, f"rate {rate}, seed {seed}"
    script = [sys.executable, str(EXAMPLE), f"--text={arguments.text}"]
    script += [f"--rate={rate}", f"--seed={seed}"]
    ours = [sys.executable, "-m", "monsoon", "run", f"--workers={workers}", "--servers=1", "--"]
    ours += [*script, f"--batch-size={BATCH_SIZE}", f"--batches={batches}"]
    theirs = [*script, f"--batch-size={BATCH_SIZE * workers}", f"--batches={batches // workers}"]
    return final_loss(ours, f"{label}, async"), final_loss(theirs, f"{label}, DDP")


def spread(losses: tuple[float, ...]) -> str:
    return f"{statistics.median(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="/usr/share/doc/python3.11/html/_sources")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rates", default="3e-3,6e-3", help="with commas between")
    parser.add_argument("--seeds", type=int, default=3, help="runs seeds 1 to SEEDS")
    parser.add_argument("--batches", type=int, default=1200, help="in each of four epochs")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.workers) < 1 or arguments.batches % arguments.workers:
        parser.error("it takes a seed and a worker, and --batches must be a multiple of --workers")

    print("| Rate | Async | DDP's arithmetic | Ratio of the medians |\n|---|---|---|---|")
    for rate in arguments.rates.split(","):
        runs = [compare(arguments, rate, seed + 1) for seed in range(arguments.seeds)]
        ours, theirs = zip(*runs)
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {rate} | {spread(ours)} | {spread(theirs)} | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    main()
