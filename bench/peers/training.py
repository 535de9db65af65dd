"""Training beside PyTorch's DistributedDataParallel and Caffe, for against_peers.py."""

import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fashion

from peers.report import Row

RANKS = 2
ACCURACY = 0.88
TEST_INTERVAL = 400
# Without this, glibc hands PyTorch's large buffers back to the system at every step.
KEEP_FREED_MEMORY = {
    "GLIBC_TUNABLES": f"glibc.malloc.trim_threshold={1 << 33}:glibc.malloc.mmap_max=0"
}


@dataclass
class Net:
    title: str
    batch_size: int
    caffe_steps: int  # in each of its readings
    seconds: float


NETS = {
    "lenet": Net("LeNet", 64, 20, 1.5),
    "resnet20": Net("ResNet-20", 64, 1, 1.5),
    "alexnet": Net("AlexNet", 32, 1, 2.5),
}


@dataclass
class Setup:
    monsoon: Path
    caffe: Path | None
    torch_python: Path | None
    ps_lite: Path | None
    repeats: int
    folder: Path  # has the databases

    def run(self, *command: object, **variables: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            check=True,
        )

    def bench(self, kind: str, model: Path, *flags: str) -> Any:
        command = ["bench", kind, f"--model={model}", "--device=cpu", "--json", *flags]
        return json.loads(self.run(self.monsoon, *command).stdout)

    def ddp(self, net: str, *flags: str, **variables: str) -> Any:
        command = self.torch_python, "-m", "peers.torch_ddp", path_of(net)
        variables["PYTHONPATH"] = str(fashion.ROOT / "bench")
        threads = max(core_count() // RANKS, 1)
        flags = (f"--ranks={RANKS}", f"--threads={threads}", *flags)
        return json.loads(self.run(*command, *flags, **variables).stdout)

    def write_solver(self, model: Path, more: str) -> Path:
        """With the settings of `bench train --model`."""
        solver = self.folder / "solver.prototxt"
        solver.write_text(
            f"net: {json.dumps(str(model), ensure_ascii=False)} base_lr: 0.0001 lr_policy: 'fixed' "
            f"momentum: 0.9 weight_decay: 0.0005 solver_mode: CPU {more}\n"
        )
        return solver

    def task_peak_mb(self, solver: Path, *flags: str) -> float:
        """Of the largest task of a whole `train`."""
        with tempfile.TemporaryDirectory() as records:
            command = ["train", f"--solver={solver}", "--output=trained", "--device=cpu", *flags]
            self.run(self.monsoon, *command, MONSOON_RECORD="", MONSOON_RECORD_FOLDER=records)
            peaks = [json.loads(each.read_text())["peak_bytes"] for each in Path(records).iterdir()]
        return float(max(peaks)) / 1e6


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def path_of(net: str) -> Path:
    return fashion.ROOT / "examples" / net / f"{net}.prototxt"


def our_speed(net: str, setup: Setup) -> float:
    flags = [f"--workers={RANKS}", "--repeats=1", f"--seconds={NETS[net].seconds}"]
    return float(setup.bench("train", path_of(net), *flags)["samples_per_second"])


def ddp_speed(net: str, setup: Setup, variables: dict[str, str]) -> float:
    report = setup.ddp(net, f"--seconds={NETS[net].seconds}", **variables)
    return float(report["samples_per_second"])


def caffe_speed(net: str, setup: Setup, threads: int) -> float:
    """Caffe states its speed at each display. The first has none, and start-up is before it."""
    steps = NETS[net].caffe_steps
    settings = f"display: {steps} max_iter: {2 * steps + 1} snapshot_after_train: false"
    solver = setup.write_solver(path_of(net), settings)
    limits = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    variables = {**dict.fromkeys(limits, str(threads)), "GLOG_logtostderr": "1"}
    # An OpenBLAS that is older than the processor does not choose its widest kernels.
    if "avx512dq" in Path("/proc/cpuinfo").read_text() and "OPENBLAS_CORETYPE" not in os.environ:
        variables["OPENBLAS_CORETYPE"] = "SkylakeX"
    log = setup.run(setup.caffe, "train", "-solver", solver, **variables).stderr
    readings = re.findall(r"Iteration [1-9]\d* \((\S+) iter/s.*loss = (\S+)", log)
    if not readings or not all(math.isfinite(float(loss)) for _, loss in readings):
        sys.exit(f"Caffe did not train {net}:\n{log[-2000:]}")
    return max(float(rate) for rate, _ in readings) * NETS[net].batch_size


class BestOf:
    """Tries each of a peer's settings the first time, and then keeps to the fastest."""

    def __init__(self, settings: Sequence[Callable[[], float]]) -> None:
        self.settings = settings

    def __call__(self) -> float:
        speeds = [measure() for measure in self.settings]
        self.settings = [self.settings[speeds.index(max(speeds))]]
        return max(speeds)


def speed(net: str, setup: Setup) -> list[Row]:
    peers = []
    if setup.torch_python:
        choices = [partial(ddp_speed, net, setup, each) for each in ({}, KEEP_FREED_MEMORY)]
        peers.append(("PyTorch DDP", BestOf(choices)))
    if setup.caffe:
        counts = {min(1 << power, core_count()) for power in range(core_count().bit_length() + 1)}
        peers.append(("Caffe", BestOf([partial(caffe_speed, net, setup, n) for n in counts])))
    ours: list[float] = []
    rows = [
        Row(work=NETS[net].title, against=name, unit="samples/s", ours=ours, peer=[])
        for name, _ in peers
    ]
    for _ in range(setup.repeats):
        ours.append(our_speed(net, setup))
        for row, (_, measure) in zip(rows, peers):
            row["peer"].append(measure())
    return rows


def our_seconds_to_accuracy(setup: Setup, seed: int) -> float:
    flags = [f"--solver={fashion.LENET_SOLVER}", f"--workers={RANKS}", "--device=cpu"]
    flags += [f"--set=test_interval={TEST_INTERVAL}", f"--set=random_seed={seed}"]
    command = [str(setup.monsoon), "train", "--output=trained", *flags]
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    start = time.monotonic()
    with subprocess.Popen(command, cwd=setup.folder, **pipes) as train:
        for line in train.stderr or []:
            score = re.search(r"test accuracy ([\d.]+)", line)
            if score and float(score[1]) >= ACCURACY:
                seconds = time.monotonic() - start
                train.send_signal(signal.SIGINT)
                train.communicate()
                return seconds
    sys.exit(f"monsoon did not reach an accuracy of {ACCURACY}")


def time_to_accuracy(setup: Setup) -> list[Row]:
    """DDP's batch is RANKS times the solver's, and so is its rate."""
    flags = [f"--accuracy={ACCURACY}", f"--test-interval={TEST_INTERVAL}", f"--rate={0.01 * RANKS}"]
    ours, peer = [], []
    for _ in range(setup.repeats):
        seed = int.from_bytes(os.urandom(2))
        ours.append(our_seconds_to_accuracy(setup, seed))
        peer.append(setup.ddp("lenet", f"--seed={seed}", *flags, **KEEP_FREED_MEMORY)["seconds"])
    row = Row(
        work=f"LeNet to {ACCURACY:.0%}", against="PyTorch DDP", unit="s", ours=ours, peer=peer
    )
    return [row]


def memory(setup: Setup) -> list[Row]:
    """Ours includes a test and a snapshot; PyTorch's has neither."""
    rows = []
    for net, facts in NETS.items():
        solver = setup.write_solver(path_of(net), "max_iter: 6 test_iter: 1 test_interval: 2")
        row = Row(
            work=f"{facts.title}, a task's peak", against="a DDP rank", unit="MB", ours=[], peer=[]
        )
        for _ in range(setup.repeats):
            row["ours"].append(setup.task_peak_mb(solver, f"--workers={RANKS}"))
            row["peer"].append(setup.ddp(net, "--seconds=0")["peak_bytes"] / 1e6)
        rows.append(row)
    return rows


def torch_client(setup: Setup) -> list[Row]:
    script = fashion.ROOT / "bench" / "python_against_ddp.py"
    paths = {
        "MONSOON_BUILD": setup.monsoon.parent,
        "PYTHONPATH": fashion.ROOT / "client" / "python",
    }
    rows = []
    works = (["cnn", "--straggler"], ["transformer", "--batch-size=2"])
    for work, mode in itertools.product(works, ("async", "sync")):
        command = [setup.monsoon, "run", f"--workers={RANKS}", f"--consistency={mode}", "--"]
        command += [setup.torch_python, script, *work, f"--turns={setup.repeats}", "--json"]
        output = setup.run(*command, **{name: str(path) for name, path in paths.items()}).stdout
        rows += [json.loads(line) for line in re.findall(r"\{.*\}", output)]
    return rows
