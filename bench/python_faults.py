#!/usr/bin/env python3
"""Train the PyTorch examples undisturbed, and then through `kill -9` of a task and of a server.

Each job has two servers that replicate one another. The sync GPT must save the same bytes both
times. Run this with a Python that has PyTorch and the monsoon package. The async GPT reads Debian's
python3.11-doc, and lora needs transformers and peft, and downloads its model.
"""

import argparse
import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import monsoon

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Case:
    command: str  # a script, from the project's root, and its arguments
    workers: int
    iterations: int  # about as many as the job takes
    score: str  # a pattern for the result
    consistency: str = "async"
    saved: str | None = None  # the file of its model, if kills must leave that the same


GPT_LOSS = r"held-out loss \S+"
CASES = {
    "gpt_async": Case(
        "examples/torch/gpt.py --seed=1 --text=/usr/share/doc/python3.11/html/_sources",
        4,
        4800,
        GPT_LOSS,
    ),
    "gpt_sync": Case(
        "examples/torch/gpt.py --dropout=0.1 --batches=200 --save=gpt.pt",
        2,
        400,
        GPT_LOSS,
        "sync",
        "gpt.pt",
    ),
    "lora": Case("examples/torch/lora.py --steps=50", 2, 50, r"'eval_loss': [^,]+", "sync"),
    "fashion_cnn": Case("examples/torch/fashion_cnn.py", 2, 1876, r"accuracy \S+"),
    "clicks": Case("bench/clicks.py", 2, 1500, r"AUC \S+"),
}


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


def disturb(run: subprocess.Popen[str], folder: Path, iterations: int) -> str:
    while not (files := list(folder.glob("*/cluster.json"))) and run.poll() is None:
        time.sleep(0.1)
    cluster, kills = monsoon.Cluster(files[0]), []
    while not cluster.jobs():
        time.sleep(0.1)
    for victim, share in (("task", 0.3), ("server", 0.6)):
        for status in cluster.watch(cluster.jobs()[0], interval=0.2):
            if status.iteration > share * iterations:
                break
        if status.has_ended:
            sys.exit(f"the job ended before its {victim} was killed: {status.reason}")
        servers = [node.pid for node in cluster.nodes() if node.role == "server"]
        os.kill(task_of_rank_0(run.pid) if victim == "task" else servers[0], signal.SIGKILL)
        kills.append(f"a {victim} killed at {status.iteration}")
    return ", ".join(kills)


def train(name: str, is_disturbed: bool) -> bytes | None:
    """Returns a digest of the saved model, if there is one."""
    case = CASES[name]
    flags = [f"--workers={case.workers}", "--servers=2", "--replicas=2"]
    flags.append(f"--consistency={case.consistency}")
    script, *arguments = case.command.split()
    task = [sys.executable, str(ROOT / script), *arguments]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            [sys.executable, "-m", "monsoon", "run", *flags, "--", *task],
            cwd=folder,
            env={**os.environ, "TMPDIR": folder, "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=log,
            text=True,
        ) as run:
            try:
                story = (
                    disturb(run, Path(folder), case.iterations) if is_disturbed else "undisturbed"
                )
                run.wait()
            finally:
                run.terminate()
        log.seek(0)
        output = log.read()
        scores = re.findall(case.score, output)
        if run.returncode != 0 or not scores:
            sys.exit(output)
        print(f"{name}, {story}: {scores[-1]}", flush=True)
        return (
            hashlib.sha256(Path(folder, case.saved).read_bytes()).digest() if case.saved else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", choices=CASES, action="append", help="by default, all")
    parser.add_argument("--kills-only", action="store_true", help="leave out the undisturbed runs")
    arguments = parser.parse_args()
    differing = []
    for name in arguments.example or CASES:
        turns = [True] if arguments.kills_only else [False, True]
        digests = [train(name, is_disturbed) for is_disturbed in turns]
        if len(set(digests)) > 1:
            differing.append(name)
        elif len(digests) > 1 and digests[0]:
            print(f"{name}: the two models are the same to the byte", flush=True)
    if differing:
        sys.exit(f"the kills have changed the model of {', '.join(differing)}")


if __name__ == "__main__":
    main()
