#!/usr/bin/env python3
"""Show what a large model costs one server. Both need a build with MONSOON_TESTS.

    bench/large_model.py table    20 million rows of 64 floats: memory, and the longest push,
                                  while it grows and through two checkpoints
    bench/large_model.py tensor   3 GiB pushed, pulled, saved, and restored after kill -9

The table needs 6 GB of memory and 12 of disk; the tensor 13 (19 with shared memory) and 4.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import fashion
from job_service import Cluster, wait_until


def measure(options: argparse.Namespace, folder: Path, stack: contextlib.ExitStack) -> None:
    monsoon, kind = options.monsoon, options.kind
    size = options.size or {"table": 20_000_000, "tensor": 3 * 2**28}[kind]
    cluster = Cluster(monsoon, folder)

    def start(role: str, *flags: str) -> subprocess.Popen[bytes]:
        daemon = subprocess.Popen([monsoon, role, "--quiet", f"--state={folder / role}", *flags])
        stack.callback(daemon.wait)
        stack.callback(daemon.terminate)
        return daemon

    start("scheduler")
    wait_until(cluster.file.exists)
    member = f"--cluster={cluster.file}"
    server = start("server", member)
    start("worker", member, "--slots=1")
    task = [str(monsoon.with_name("large_model")), kind, str(size)]
    task += [str(server.pid)] if kind == "table" else []
    flags = ["--servers=1", "--checkpoint-interval=3600", f"--transport={options.transport}"]
    job = cluster.run("submit", *flags, "--", *task)

    shown = ""

    def said() -> str:
        nonlocal shown
        status = cluster.ask("status", job)
        if status["state"] == "failed":
            sys.exit(f"{cluster.run('logs', job)}\n{cluster.run('logs', job, '--task=0')}")
        log = cluster.run("logs", job, "--task=0") + "\n" if status["tasks"] else ""
        if log.strip():
            print(log.removeprefix(shown), end="", flush=True)
            shown = log
        return log

    if kind == "tensor":
        wait_until(lambda: "is_saved" in said(), pause_s=0.5)
        server.kill()
        server.wait()
        start("server", member)
    last_words = "restored" if kind == "tensor" else "exact_rows"
    wait_until(lambda: last_words in said(), pause_s=1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["table", "tensor"])
    parser.add_argument("--size", type=int, help="rows of the table, or values of the tensor")
    parser.add_argument("--transport", choices=["auto", "tcp"], default="auto")
    fashion.add_program_argument(parser)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        measure(options, folder, stack)


if __name__ == "__main__":
    main()
