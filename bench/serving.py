#!/usr/bin/env python3
"""Measure a reader, on a cluster of one server. It needs a build with MONSOON_TESTS.

    bench/serving.py reads      1,000 random rows at a time, in turns with Redis's MGET of the same
                                bytes on loopback: from a running job, and then from the ended one
    bench/serving.py training   how soon a push shows, and what reads cost two busy workers

The CPU time of a read is the reader's and the server's, as measured on an idle job. Training runs
in turns alone, beside the reads, and beside a process that only burns that much CPU time.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import fashion
from job_service import Cluster, wait_until

ROUNDS, SECONDS = 5, 1


class Bench:
    def __init__(
        self, options: argparse.Namespace, folder: Path, stack: contextlib.ExitStack
    ) -> None:
        self.options, self.folder, self.stack = options, folder, stack
        self.cluster = Cluster(options.monsoon, folder)
        self.program = str(options.monsoon.with_name("serving"))
        self.size = str(options.rows), str(options.width)
        self.start("scheduler", *["--trusted-network"] * (options.transport == "trusted"))
        wait_until(self.cluster.file.exists)
        self.server = self.start("server", f"--cluster={self.cluster.file}")
        self.start("worker", f"--cluster={self.cluster.file}", "--slots=2")
        self.cluster.run("credentials", "issue", "reader", "--read-only")

    def spawn(self, *command: object) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        self.stack.callback(process.wait)
        self.stack.callback(process.terminate)
        return process

    def start(self, role: str, *flags: str) -> subprocess.Popen[bytes]:
        state = f"--state={self.folder / role}"
        return self.spawn(self.options.monsoon, role, "--quiet", state, *flags)

    def submit(self, mode: str, workers: int) -> str:
        self.epoch_us = time.monotonic_ns() // 1000
        flags = [f"--workers={workers}", "--servers=1", "--checkpoint-interval=0", "--grace=0"]
        flags += ["--transport=tcp"] * (self.options.transport != "auto")
        task = [self.program, mode, *self.size, str(self.epoch_us)]
        return self.cluster.run("submit", *flags, "--", *task)

    def end(self, job: str) -> None:
        self.cluster.run("cancel", job)
        wait_until(lambda: self.cluster.ask("status", job)["state"] == "cancelled", pause_s=0.1)

    def measure(self, mode: str, job: str, *arguments: object) -> Any:
        command = [self.program, mode, self.folder / "reader.json", job, *arguments]
        return json.loads(subprocess.check_output(list(map(str, command))))

    def start_redis(self) -> int:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = int(probe.getsockname()[1])
        flags = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", self.folder]
        self.spawn(self.options.redis, *flags)

        def is_up() -> bool:
            with socket.socket() as caller:
                return caller.connect_ex(("127.0.0.1", port)) == 0

        wait_until(is_up)
        return port

    def server_cpu_s(self) -> float:
        threads = Path(f"/proc/{self.server.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def compare_reads(bench: Bench) -> None:
    port, job = bench.start_redis(), bench.submit("idle", 1)
    for state in ("running", "ended"):
        if state == "ended":
            bench.end(job)
        times = bench.measure("race", job, *bench.size, port)
        ours, theirs = times["monsoon"], times["redis"]
        print(
            f"{state:8} median {ours['median_us']} us, p99 {ours['p99_us']} us; Redis "
            f"{theirs['median_us']} us, p99 {theirs['p99_us']} us: "
            f"{theirs['median_us'] / ours['median_us']:.2f} times as fast"
        )


def measure_training(bench: Bench) -> None:
    rate, job = bench.options.rate, bench.submit("idle", 1)
    bench.measure("load", job, *bench.size, 1, 1, 0)
    before_s = bench.server_cpu_s()
    cpu_s = bench.measure("load", job, *bench.size, rate, 2, 0)["cpu_seconds"]
    read_us = round(1e6 * (cpu_s + bench.server_cpu_s() - before_s) / (2 * rate))
    print(f"a read takes {read_us} us of CPU, so {rate} a second use {rate * read_us / 1e6} cores")
    bench.end(job)

    job = bench.submit("train", 2)
    wait_until(lambda: bench.cluster.ask("status", job)["iteration"] > 100, pause_s=0.2)
    lag = bench.measure("lag", job, bench.epoch_us)["lag"]
    print("a push shows after {median_us} us, p99 {p99_us} us, at most {most_us} us".format(**lag))
    loads = {"alone": (0, 0), "with reads": (rate, 0), "with that CPU burnt": (rate, read_us)}
    speeds: dict[str, list[float]] = {name: [] for name in loads}
    for _ in range(ROUNDS):
        for name, (each_second, burn_us) in loads.items():
            result = bench.measure("load", job, *bench.size, each_second, SECONDS, burn_us)
            speeds[name].append(result["steps_per_second"])
    for name, each in speeds.items():
        print(f"{name:20} {statistics.median(each):.0f} steps a second, of {sorted(each)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["reads", "training"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rate", type=int, default=1000, help="reads a second, beside training")
    parser.add_argument("--transport", choices=["auto", "tcp", "trusted"], default="auto")
    parser.add_argument("--redis", default="redis-server", help="the program")
    fashion.add_program_argument(parser)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bench = Bench(options, folder, stack)
        (compare_reads if options.kind == "reads" else measure_training)(bench)


if __name__ == "__main__":
    main()
