#!/usr/bin/env python3
"""Train a table that is ten times a server's memory, beside the same table in memory.

Two clusters of one server take turns at the same steps. A step pulls and pushes the rows of a batch
of ids, drawn by Zipf's law and scattered over the table. In every other turn it also prefetches the
next batch, and then sleeps as if a GPU computed. At the end the small server is killed while it
trains, and the two tables must have the same bits. The default needs 3 GB of memory, and 8 of disk
in $TMPDIR.
"""

import argparse
import contextlib
import ctypes
import hashlib
import json
import mmap
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import fashion
import numpy as np
from job_service import Cluster, wait_until
from numpy.typing import NDArray

ROW_EXTRA_BYTES = 20
WARM_UP_TURNS = 3
SYS_PROCESS_MADVISE, MADV_PAGEOUT = 440, 21


class Turn(NamedTuple):
    skew: float
    prefetches: bool
    is_timed: bool


def plan(options: argparse.Namespace) -> list[Turn]:
    turns = []
    for skew in options.skews:
        turns += [Turn(skew, False, False)] * WARM_UP_TURNS
        turns += [Turn(skew, False, True), Turn(skew, True, True)] * options.repeats
    return turns + [Turn(options.skews[-1], False, False)] * 2  # for a checkpoint, and the kill


def row_count(options: argparse.Namespace) -> int:
    return (
        int(options.times * (options.megabytes << 20) / (4 * options.width + ROW_EXTRA_BYTES)) + 1
    )


def draw(options: argparse.Namespace, skew: float, seed: int) -> NDArray[np.uint64]:
    """Id k has a chance in proportion to the integral of x^-skew from k + 1 to k + 2."""
    uniform = np.random.default_rng(seed).random((options.steps, options.batch))
    top = (row_count(options) + 1.0) ** (1 - skew)
    ids: NDArray[np.uint64] = ((1 + uniform * (top - 1)) ** (1 / (1 - skew)) - 1).astype(np.uint64)
    return ids


def task(options: argparse.Namespace) -> None:
    import monsoon

    turns, folder = plan(options), Path(options.task)
    session = monsoon.Session()
    table = session.table("rows", options.width, initializer="normal", initial_scale=1)
    values = np.random.default_rng(0).standard_normal((50_000, options.width), np.float32)
    session.start(iterations=len(turns) * options.steps)
    for first in range(0, row_count(options), len(values)):
        ids = np.arange(first, min(first + len(values), row_count(options)))
        table.store(ids, values[: len(ids)])
    current, ahead = -1, None
    for ticket in session.tickets():
        number, step = divmod(ticket, options.steps)
        turn = turns[number]
        if number != current:
            current, batches, ahead = number, draw(options, turn.skew, number), None
            (folder / f"ready {number}").touch()
            wait_until((folder / f"go {number}").exists)
            began = time.perf_counter()
        rows = ahead.wait() if ahead else table.pull(batches[step])
        has_next = turn.prefetches and step + 1 < options.steps
        ahead = table.prefetch(batches[step + 1]) if has_next else None
        if turn.prefetches:
            time.sleep(options.compute_ms / 1000)
        # Rows fetched ahead may or may not show this step, so the result must not use them.
        table.push(batches[step], values[: options.batch] if turn.prefetches else rows)
        session.step(monsoon.Group(rate=1e-5))
        if step == options.steps // 2:
            (folder / f"half {number}").touch()
        if step == options.steps - 1:
            (folder / "seconds").write_text(str(time.perf_counter() - began))
            (folder / "seconds").rename(folder / f"seconds {number}")
    digests = hashlib.sha256(), hashlib.sha256()
    for page_ids, page_values in table.pages():
        digests[0].update(page_ids.data)
        digests[1].update(page_values.data)
    (folder / "digest").write_text("".join(digest.hexdigest() for digest in digests))


class Side:
    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack, *flags: str):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.cluster, self.stack = Cluster(options.monsoon, self.folder), stack
        self.flags = [f"--cluster={self.cluster.file}", *flags]
        self.start("scheduler")
        wait_until(self.cluster.file.exists)
        self.server = self.start("server", *self.flags)
        self.start("worker", self.flags[0], "--slots=1")
        source = Path(__file__).resolve().parents[1] / "client" / "python"
        self.job = self.cluster.run(
            "submit",
            "--servers=1",
            "--checkpoint-interval=3600",
            f"--env=PYTHONPATH={source}",
            f"--env=MONSOON_BUILD={options.monsoon.parent}",
            *["--", sys.executable, str(Path(__file__).resolve()), *sys.argv[1:]],
            f"--task={self.folder}",
        )
        self.peak_bytes = 0

    def start(self, role: str, *flags: str) -> subprocess.Popen[bytes]:
        words = [str(self.cluster.monsoon), role, "--quiet", f"--state={self.folder / role}"]
        daemon = subprocess.Popen([*words, *flags])
        self.stack.callback(daemon.wait)
        self.stack.callback(daemon.terminate)
        return daemon

    def await_file(self, name: str) -> Path:
        """Also watches the server's own memory: all that it has but the pages of files."""
        path, check_at = self.folder / name, time.monotonic() + 5
        while not path.exists():
            status = Path(f"/proc/{self.server.pid}/status").read_text()
            own = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
            self.peak_bytes = max(self.peak_bytes, 1024 * own)
            if time.monotonic() > check_at:
                check_at += 5
                if (job := self.cluster.ask("status", self.job))["state"] == "failed":
                    sys.exit(job["reason"])
            time.sleep(0.02)
        return path

    def take_turn(self, number: int) -> float:
        (self.folder / f"go {number}").touch()
        seconds = float(self.await_file(f"seconds {number}").read_text())
        self.await_file(f"ready {number + 1}")
        return seconds

    def lookups(self) -> NDArray[np.int64]:
        time.sleep(0.8)  # until the server's next report
        (table,) = self.cluster.ask("status", self.job)["tables"]
        return np.array([table["hits"], table["misses"]])

    def row_file(self) -> Path:
        links = Path(f"/proc/{self.server.pid}/fd").iterdir()
        return next(link for link in links if re.search(r"/rows-\w+ \(", os.readlink(link)))

    def cached_bytes(self) -> tuple[int, int]:
        """Of the file of rows: what the page cache holds, and the size."""
        with (
            self.row_file().open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view,
        ):
            pages = np.zeros(len(view) // mmap.PAGESIZE, np.uint8)
            address = ctypes.c_void_p(np.frombuffer(view, np.uint8).ctypes.data)
            ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), pages.ctypes)
            return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE, len(view)

    def empty_page_cache(self) -> None:
        maps = Path(f"/proc/{self.server.pid}/maps").read_text()
        (span,) = re.findall(r"^(\w+)-(\w+) .*/rows-\w+ \(", maps, re.MULTILINE)
        start, end = (int(address, 16) for address in span)
        with self.row_file().open("rb") as file:
            os.fsync(file.fileno())
            process = os.pidfd_open(self.server.pid)
            for first in range(start, end, 1 << 30):
                piece = (ctypes.c_size_t * 2)(first, min(1 << 30, end - first))
                if (
                    ctypes.CDLL(None).syscall(
                        SYS_PROCESS_MADVISE, process, piece, 1, MADV_PAGEOUT, 0
                    )
                    < 0
                ):
                    sys.exit("--cold needs the capability CAP_SYS_NICE")
            os.close(process)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(options: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Any]:
    large = Side(options, stack)
    large.await_file("ready 0")
    small = Side(options, stack, f"--memory={options.megabytes}M")
    small.await_file("ready 0")
    *turns, _, _ = plan(options)
    seconds: dict[Turn, list[tuple[float, float]]] = {}
    hit_rates = {}
    for number, turn in enumerate(turns):
        if turn.is_timed and not turns[number - 1].is_timed:
            before = small.lookups()
        in_memory = large.take_turn(number)
        if options.cold and turn.is_timed:
            small.empty_page_cache()
        seconds.setdefault(turn, []).append((in_memory, small.take_turn(number)))
        if turn.is_timed and not (number + 1 < len(turns) and turns[number + 1].is_timed):
            hits, misses = small.lookups() - before
            hit_rates[turn.skew] = round(float(hits / (hits + misses)), 3)
    cached_bytes, file_bytes = small.cached_bytes()

    with ThreadPoolExecutor() as pool:
        saving = pool.submit(small.cluster.run, "save", small.job)
        time.sleep(0.5)  # it waits for the steps that have been dealt
        for side in (large, small):
            side.take_turn(len(turns))
        saving.result()
    wait_until(lambda: small.cluster.ask("status", small.job)["checkpoint"], pause_s=0.2)
    for side in (large, small):
        (side.folder / f"go {len(turns) + 1}").touch()
    small.await_file(f"half {len(turns) + 1}")
    small.server.kill()
    small.server.wait()
    small.server = small.start("server", *small.flags)
    digests = [side.await_file("digest").read_text() for side in (small, large)]
    if digests[0] != digests[1]:
        sys.exit("the two tables differ")
    rows = options.steps * options.batch
    return {
        "rows": row_count(options),
        "same_bits": True,
        "redone_iterations": small.cluster.ask("status", small.job)["redone_iterations"],
        "limit_bytes": options.megabytes << 20,
        "peak_bytes": small.peak_bytes,
        "file_bytes": file_bytes,
        "page_cache_bytes": cached_bytes,
        "cases": [
            {
                "skew": turn.skew,
                "prefetches": turn.prefetches,
                "hit_rate": hit_rates[turn.skew],
                "rows_per_s_in_memory": round(rows / statistics.median(a for a, _ in pairs)),
                "rows_per_s": round(rows / statistics.median(b for _, b in pairs)),
                "ratio": round(statistics.median(a / b for a, b in pairs), 3),
            }
            for turn, pairs in seconds.items()
            if turn.is_timed
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=100, help="the small server's --memory")
    parser.add_argument("--times", type=float, default=10, help="the table's size, against that")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch", type=int, default=10_000, help="ids in a step")
    parser.add_argument("--skews", type=float, nargs="+", default=[1.05, 1.2, 1.4], help="above 1")
    parser.add_argument("--steps", type=int, default=100, help="in a turn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compute-ms", type=float, default=5, help="in the steps that prefetch")
    parser.add_argument("--cold", action="store_true", help="empty the page cache before each turn")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    fashion.add_program_argument(parser)
    options = parser.parse_args()
    if options.task:
        task(options)
        return
    with contextlib.ExitStack() as stack:
        print(json.dumps(measure(options, stack), indent=2))


if __name__ == "__main__":
    main()
