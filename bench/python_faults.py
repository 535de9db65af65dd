#!/usr/bin/env python3
"""Train the PyTorch examples undisturbed, and then through `kill -9` of a task and of a server.

Run it with a Python that has PyTorch and the monsoon package.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import monsoon

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "torch"


def descendants(pid: int) -> Iterator[int]:
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, path.read_text().split()):
            yield child
            yield from descendants(child)


def task_of_rank_0(run: int) -> int:
    """The first task's death is the worse: it loaded the model, and will test it."""
    for pid in descendants(run):
        is_python = Path(f"/proc/{pid}/exe").resolve() == Path(sys.executable).resolve()
        if is_python and b"\0MONSOON_RANK=0\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            return pid
    sys.exit("the task of rank 0 was not found")


def disturb(run: subprocess.Popen[str], folder: Path) -> str:
    while not (files := list(folder.glob("*/cluster.json"))) and run.poll() is None:
        time.sleep(0.1)
    cluster, kills = monsoon.Cluster(files[0]), []
    while not cluster.jobs():
        time.sleep(0.1)
    for victim, share in (("task", 0.3), ("server", 0.6)):
        for status in cluster.watch(cluster.jobs()[0], interval=0.2):
            if status.iteration > share * status.fields["max_iteration"]:
                break
        if status.has_ended:
            sys.exit(f"the job ended before its {victim} was killed: {status.reason}")
        servers = [node.pid for node in cluster.nodes() if node.role == "server"]
        os.kill(task_of_rank_0(run.pid) if victim == "task" else servers[0], signal.SIGKILL)
        kills.append(f"a {victim} killed at {status.iteration}")
    return f"{', '.join(kills)}, of {status.fields['max_iteration']}"


def train(example: str, consistency: str, is_disturbed: bool) -> None:
    flags = ["--workers=2", "--servers=2", "--replicas=2", f"--consistency={consistency}"]
    script = [sys.executable, str(EXAMPLES / f"{example}.py")]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            [sys.executable, "-m", "monsoon", "run", *flags, "--", *script],
            env={**os.environ, "TMPDIR": folder, "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=log,
            text=True,
        ) as run:
            try:
                story = disturb(run, Path(folder)) if is_disturbed else "undisturbed"
                run.wait()
            finally:
                run.terminate()
        log.seek(0)
        lines = log.read().splitlines()
    scores = [line for line in lines if "accuracy " in line or "AUC " in line]
    if run.returncode != 0 or not scores:
        sys.exit("\n".join(lines))
    print(f"{example}, {consistency}, {story}: {scores[-1]} in {time.monotonic() - began:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", choices=["fashion_cnn", "recommender"], action="append")
    parser.add_argument("--consistency", choices=["async", "sync"], default="async")
    arguments = parser.parse_args()
    for example in arguments.example or ["fashion_cnn", "recommender"]:
        for is_disturbed in (False, True):
            train(example, arguments.consistency, is_disturbed)


if __name__ == "__main__":
    main()
