#!/usr/bin/env python3
"""Measure one server's peak memory under many workers, through the job's last checkpoint.

    bench/server_memory.py --megabytes 32 --workers 24 --method adam --consistency sync

It needs a build with MONSOON_TESTS, and twice the model's memory for each worker. Values go over
TCP, since a server's resident size would also count the pages of tasks that share them.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import fashion
from job_service import Cluster, wait_until


def peak_megabytes(options: argparse.Namespace, folder: Path, stack: contextlib.ExitStack) -> float:
    monsoon = options.monsoon
    cluster = Cluster(monsoon, folder)

    def start(role: str, *flags: str) -> subprocess.Popen[bytes]:
        daemon = subprocess.Popen([monsoon, role, "--quiet", f"--state={folder / role}", *flags])
        stack.callback(daemon.wait)
        stack.callback(daemon.terminate)
        return daemon

    start("scheduler", "--node-timeout=60")
    wait_until(cluster.file.exists)
    server = start("server", f"--cluster={cluster.file}")
    start("worker", f"--cluster={cluster.file}", f"--slots={options.workers}")
    task = [str(monsoon.with_name("large_model")), options.method, str(options.megabytes * 250_000)]
    task += [str(options.steps), "own" if options.own_data else "tickets"]
    flags = [f"--workers={options.workers}", f"--consistency={options.consistency}"]
    job = cluster.run("submit", "--servers=1", "--transport=tcp", *flags, "--", *task)
    cluster.run("wait", job)
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
    assert peak
    return int(peak[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=32)
    parser.add_argument("--workers", type=int, default=24)
    parser.add_argument("--steps", type=int, default=3, help="of each worker")
    parser.add_argument("--method", choices=["momentum", "adam"], default="momentum")
    parser.add_argument("--consistency", choices=["async", "sync"], default="async")
    parser.add_argument("--own-data", action="store_true")
    fashion.add_program_argument(parser)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peak = peak_megabytes(options, folder, stack)
    print(f"{peak:.0f} MB, which is {peak / options.megabytes:.2f} times the model")


if __name__ == "__main__":
    main()
