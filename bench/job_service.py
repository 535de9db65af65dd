#!/usr/bin/env python3
"""Measure the job service on a cluster of one scheduler, one server and one worker.

    bench/job_service.py first-step   from `submit` to LeNet's first finished iteration
    bench/job_service.py burst        200 jobs submitted at once; checks the order that they run in
    bench/job_service.py history      `jobs` with 10,000 ended jobs; --folder keeps them for later

Every time is that of whole commands, as a person waits for them.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fashion

PATIENCE_S = 600


class Cluster:
    def __init__(self, monsoon: Path, folder: Path) -> None:
        self.monsoon, self.folder = monsoon, folder
        self.file = folder / "scheduler" / "cluster.json"

    def run(self, command: str, *arguments: str) -> str:
        words = [str(self.monsoon), command, f"--cluster={self.file}"]
        result = subprocess.run(
            [*words, *arguments], cwd=self.folder, capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            sys.exit(result.stderr)
        return result.stdout.strip()

    def ask(self, command: str, *arguments: str) -> Any:
        return json.loads(self.run(command, "--json", *arguments))


def wait_until(condition: Callable[[], object], pause_s: float = 0.005) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("timed out")
        time.sleep(pause_s)


@contextmanager
def standing(monsoon: Path, folder: Path, slots: int) -> Iterator[Cluster]:
    cluster = Cluster(monsoon, folder)
    daemons = []

    def start(role: str, *flags: str) -> None:
        daemons.append(
            subprocess.Popen([monsoon, role, "--quiet", f"--state={folder / role}", *flags])
        )

    try:
        start("scheduler")
        wait_until(cluster.file.exists)
        start("server", f"--cluster={cluster.file}")
        start("worker", f"--cluster={cluster.file}", f"--slots={slots}")
        wait_until(lambda: len(cluster.ask("nodes")) == len(daemons))
        yield cluster
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def report(what: str, seconds: list[float]) -> None:
    median, worst = 1000 * statistics.median(seconds), 1000 * max(seconds)
    print(f"{what}: median {median:.0f} ms, worst {worst:.0f} ms of {len(seconds)}")


def time_first_step(cluster: Cluster) -> float:
    started = time.monotonic()
    job = cluster.run("submit", f"--solver={fashion.LENET_SOLVER}", "--threads=1")
    wait_until(lambda: (now := cluster.ask("status", job))["iteration"] or now["ended_ms"])
    seconds = time.monotonic() - started
    cluster.run("cancel", job)  # This fails if the job has.
    time.sleep(0.5)
    return seconds


def first_step(monsoon: Path, folder: Path) -> None:
    if not (folder / "fashion_train_lmdb").exists():
        fashion.convert(monsoon, folder)
    with standing(monsoon, folder, slots=1) as cluster:
        report("submit to the first iteration", [time_first_step(cluster) for _ in range(10)])


def burst(monsoon: Path, folder: Path, count: int = 200) -> None:
    """The one slot is held until all are queued. Each job then writes down its own priority."""
    priorities = random.Random(1).sample(range(count), count)
    order = folder / "order"
    order.unlink(missing_ok=True)
    with standing(monsoon, folder, slots=1) as cluster:

        def submit(priority: int) -> str:
            command = ["sh", "-c", f'echo {priority} >> "$0"', str(order)]
            return cluster.run("submit", f"--priority={priority}", "--", *command)

        holder = cluster.run("submit", "--", "sleep", str(PATIENCE_S))
        started = time.monotonic()
        with ThreadPoolExecutor(count) as pool:
            jobs = set(pool.map(submit, priorities))
        queued = time.monotonic()
        cluster.run("cancel", holder)
        wait_until(lambda: not cluster.ask("jobs", "--state=queued,running", "--limit=1"), 0.05)
        ended = time.monotonic()
        succeeded = {job["id"] for job in cluster.ask("jobs", "--state=succeeded")}
    if len(jobs) != count or not jobs <= succeeded:
        sys.exit("some jobs were lost, or did not succeed")
    if list(map(int, order.read_text().split())) != sorted(priorities, reverse=True):
        sys.exit("the jobs did not run in the order of their priorities")
    print(f"{count} jobs queued in {queued - started:.1f} s", end=", ")
    print(f"and all succeeded in priority order in {ended - queued:.1f} s")


def history(monsoon: Path, folder: Path, count: int = 10000) -> None:
    with standing(monsoon, folder, slots=8) as cluster:
        missing = count - len(cluster.ask("jobs", "--all"))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: cluster.run("submit", "--", "true"), range(missing)))
        wait_until(lambda: not cluster.ask("jobs", "--state=queued,running", "--limit=1"), 0.05)
        if len(cluster.ask("jobs", "--all", "--state=succeeded")) != count:
            sys.exit(f"the history does not hold {count} jobs that succeeded")

        def timed(flags: str) -> float:
            started = time.monotonic()
            cluster.run("jobs", *flags.split())
            return time.monotonic() - started

        for flags in ("", "--json", "--before=100", "--state=failed", "--json --all"):
            report(f"jobs {flags}".strip(), [timed(flags) for _ in range(10)])
        scheduler = cluster.ask("nodes")[0]["pid"]
        for line in Path(f"/proc/{scheduler}/status").read_text().splitlines():
            if line.startswith("RssAnon"):
                print(f"the scheduler's private memory: {int(line.split()[1]) / 1024:.1f} MB")


def main() -> None:
    measurements = {"first-step": first_step, "burst": burst, "history": history}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=measurements)
    parser.add_argument("--folder", type=fashion.absolute, help="for the daemons' state")
    fashion.add_program_argument(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        measurements[args.what](args.monsoon, folder)


if __name__ == "__main__":
    main()
