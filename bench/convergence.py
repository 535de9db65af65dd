#!/usr/bin/env python3
"""Train on Fashion-MNIST for each number of workers and each seed, and print the medians.

Every run reads the same number of batches: with --sync, N workers do 1 / N of the iterations.
Flags after `--` go to `monsoon train`:

    bench/convergence.py --workers 1,8 --seeds 3 -- --set type=Adam --set base_lr=0.001
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import fashion


@dataclass
class Run:
    accuracy_percent: float
    mean_staleness: float


def run_once(args: argparse.Namespace, folder: Path, workers: int, seed: int) -> Run | None:
    """None if the run diverged. Any other failure ends the benchmark."""
    flags = [f"--solver={args.solver}", f"--workers={workers}", f"--servers={args.servers}"]
    flags += ["--threads=1", f"--max-iter={args.batches // workers if args.sync else args.batches}"]
    flags += ["--consistency=sync"] if args.sync else []
    label = f"workers {workers}, seed {seed}"
    try:
        summary = fashion.train(
            args.monsoon, folder, [*flags, f"--set=random_seed={seed}", *args.train_flags]
        )
    except fashion.TrainingFailed as failure:
        if "diverged" not in str(failure):
            sys.exit(f"{label}: {failure}")
        print(f"{label}: {failure}", file=sys.stderr)
        return None
    run = Run(100 * summary["test"]["accuracy"], summary["staleness"]["mean"])
    print(
        f"{label}: {run.accuracy_percent:.2f}%, staleness {run.mean_staleness:.1f}, "
        f"{summary['seconds']:.0f} s",
        file=sys.stderr,
    )
    return run


def table_row(workers: int, runs: list[Run | None]) -> str:
    """A run that diverged counts as 0% in the median and the range."""
    accuracies = [run.accuracy_percent if run else 0.0 for run in runs]
    stalenesses = [run.mean_staleness for run in runs if run]
    staleness = f"{statistics.median(stalenesses):.1f}" if stalenesses else "-"
    return (
        f"| {workers} | {statistics.median(accuracies):.2f} "
        f"| {min(accuracies):.2f} to {max(accuracies):.2f} "
        f"| {staleness} | {runs.count(None)} of {len(runs)} |"
    )


def worker_counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    fashion.add_program_argument(parser)
    parser.add_argument("--solver", type=fashion.absolute, default=fashion.LENET_SOLVER)
    parser.add_argument(
        "--workers", type=worker_counts, default=[1, 4, 8, 16, 32], metavar="N,N..."
    )
    parser.add_argument("--sync", action="store_true")
    parser.add_argument("--batches", type=int, default=4000)
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3, help="runs seeds 1 to SEEDS")
    parser.add_argument("train_flags", nargs="*")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fashion.convert(args.monsoon, folder)
        print("| Workers | Median accuracy, % | Range | Mean staleness | Diverged |")
        print("|---|---|---|---|---|", flush=True)
        for workers in args.workers:
            runs = [run_once(args, folder, workers, seed) for seed in range(1, args.seeds + 1)]
            print(table_row(workers, runs), flush=True)


if __name__ == "__main__":
    main()
