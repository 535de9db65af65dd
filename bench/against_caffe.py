#!/usr/bin/env python3
"""Train LeNet with two one-thread workers and with real Caffe, in turns, and compare the speeds.

Both read one solver, with tests off, and neither's start-up counts. Also times a whole
two-iteration `train`, and measures the daemons at rest. Run it on a quiet machine:

    bench/against_caffe.py /path/to/caffe
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import fashion

BATCH_SIZE = 64
CLUSTER_FLAGS = ["--workers=2", "--threads=1", "--servers=2", "--device=cpu"]
LEAST_ITERATIONS = 100
LEAST_ACCURACY = 0.5
SETTLE_S = 2


def write_solver(folder: Path, iterations: int) -> None:
    """Caffe reports its speed at a display, so one falls on the last iteration."""
    replaced = ("net", "test_", "max_iter", "display", "snapshot_prefix")
    lines = fashion.LENET_SOLVER.read_text().splitlines()
    lines = [line for line in lines if not line.startswith(replaced)]
    lines += [
        f'net: "{fashion.LENET_SOLVER.with_name("lenet.prototxt")}"',
        f"max_iter: {iterations}",
        f"display: {iterations - 1}",
        'snapshot_prefix: "lenet"',
    ]
    (folder / "solver.prototxt").write_text("\n".join(lines) + "\n")


def check_learned(args: argparse.Namespace, folder: Path, model: str) -> None:
    net = fashion.LENET_SOLVER.with_name("lenet.prototxt")
    command = [args.monsoon, "test", f"--model={net}", f"--weights={model}", "--iterations=10"]
    result = subprocess.run([*command, "--json"], cwd=folder, capture_output=True, check=True)
    accuracy = json.loads(result.stdout)["test"]["accuracy"]
    if accuracy < LEAST_ACCURACY:
        sys.exit(f"{model} did not learn: its accuracy is {accuracy:.3f}")


def monsoon_speed(args: argparse.Namespace, folder: Path) -> float:
    summary = fashion.train(args.monsoon, folder, ["--solver=solver.prototxt", *CLUSTER_FLAGS])
    check_learned(args, folder, summary["model"])
    return float(summary["samples_per_second"])


def caffe_speed(args: argparse.Namespace, folder: Path, threads: int) -> float:
    limits = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    result = subprocess.run(
        [args.caffe, "train", "-solver", "solver.prototxt"],
        cwd=folder,
        env={**os.environ, **dict.fromkeys(limits, str(threads)), "GLOG_log_dir": str(folder)},
        capture_output=True,
        text=True,
        check=False,
    )
    speed = re.search(rf"Iteration {args.iterations - 1} \((\S+) iter/s", result.stderr)
    if result.returncode != 0 or not speed:
        sys.exit(f"Caffe failed:\n{result.stderr[-2000:]}")
    check_learned(args, folder, f"lenet_iter_{args.iterations}.caffemodel")
    return float(speed[1]) * BATCH_SIZE


def spread(values: list[float], digits: int = 0) -> str:
    low, median, high = min(values), statistics.median(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def compare_speeds(args: argparse.Namespace, folder: Path) -> None:
    ours = "monsoon, 2 workers of 1 thread"
    contenders: dict[str, Callable[[], float]] = {ours: partial(monsoon_speed, args, folder)}
    for threads in range(1, args.most_threads + 1):
        contenders[f"Caffe, {threads} thread(s)"] = partial(caffe_speed, args, folder, threads)
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.repeats):
        for name, measure in contenders.items():
            speeds[name].append(measure())
            print(f"{name}: {speeds[name][-1]:.0f}", file=sys.stderr)

    print(f"Samples a second over {args.iterations} iterations, median (range) of {args.repeats}:")
    for name, values in speeds.items():
        print(f"  {name}: {spread(values)}")
    best = max(statistics.median(values) for name, values in speeds.items() if name != ours)
    print(f"  monsoon over Caffe's best: {statistics.median(speeds[ours]) / best:.2f}")


def time_short_runs(args: argparse.Namespace, folder: Path) -> None:
    print("Seconds for a whole two-iteration train:")
    for name, solver in (("no test", "solver.prototxt"), ("final test", fashion.LENET_SOLVER)):
        seconds = []
        for _ in range(args.repeats):
            start = time.monotonic()
            flags = [f"--solver={solver}", "--max-iter=2", *CLUSTER_FLAGS]
            fashion.train(args.monsoon, folder, flags)
            seconds.append(time.monotonic() - start)
        print(f"  {name}: {spread(seconds, 2)}")


def private_megabytes(pid: int) -> float:
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Private_(?:Clean|Dirty): +(\d+) kB", rollup))) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


@contextlib.contextmanager
def daemon(command: list[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def measure_daemons(args: argparse.Namespace, folder: Path) -> None:
    joining = "--cluster=state/cluster.json"
    flags = {"scheduler": "--state=state", "server": joining, "worker": joining}
    with contextlib.ExitStack() as stack:
        daemons = {
            role: stack.enter_context(daemon([str(args.monsoon), role, flag], folder))
            for role, flag in flags.items()
        }
        time.sleep(SETTLE_S)
        before = {role: cpu_seconds(process.pid) for role, process in daemons.items()}
        time.sleep(args.rest_seconds)
        print(f"Daemons at rest, over {args.rest_seconds:g} s:")
        for role, process in daemons.items():
            if process.poll() is not None:
                sys.exit(f"the {role} exited with status {process.returncode}")
            percent = 100 * (cpu_seconds(process.pid) - before[role]) / args.rest_seconds
            megabytes = private_megabytes(process.pid)
            print(f"  {role}: {megabytes:.1f} MB private, {percent:.2f}% of a core")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("caffe", type=fashion.absolute, help="the path of Caffe 1.0's program")
    fashion.add_program_argument(parser)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--most-threads",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="Caffe runs with each count up to this (default: the cores)",
    )
    parser.add_argument("--rest-seconds", type=float, default=10)
    args = parser.parse_args()
    if not os.access(args.caffe, os.X_OK) or args.caffe.is_dir():
        parser.error(f"{args.caffe} is not a program")
    if args.iterations < LEAST_ITERATIONS:
        parser.error(f"--iterations must be {LEAST_ITERATIONS} or more")
    if min(args.repeats, args.most_threads, args.rest_seconds) <= 0:
        parser.error("--repeats, --most-threads and --rest-seconds must be above 0")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fashion.convert(args.monsoon, folder)
        write_solver(folder, args.iterations)
        compare_speeds(args, folder)
        time_short_runs(args, folder)
        measure_daemons(args, folder)


if __name__ == "__main__":
    main()
