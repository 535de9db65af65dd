"""Whether the CUDA back end is right: its test programs, and Caffe nets in training."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import processes
from context import BUNDLE, CORES, MONSOON, NO_GRAPH, PROGRAMS, Command, Context, Failed, Skipped

PRECISIONS = ("f32", "tf32", "bf16")


def prepare(context: Context) -> str:
    for part in ("train", "test"):
        files = [BUNDLE / "data" / f"{part}-{kind}.gz" for kind in ("images", "labels")]
        context.run(MONSOON, "convert", "idx", *files, f"fashion_{part}_lmdb")
    for path in (BUNDLE / "nets").iterdir():
        text = path.read_text()
        if context.is_rehearsal:
            text = re.sub(r"(batch_size: |shape \{ dim: )\d+", r"\g<1>2", text)
            text = text.replace("dim: 224", "dim: 48")  # ResNet-50's images
        (context.work / path.name).write_text(text)
    return ""


def test_program(name: str, context: Context) -> str:
    context.note_slower_ways(context.run(PROGRAMS / name), NO_GRAPH)
    return ""


def failed_captures(context: Context) -> str:
    """Each of these planted bugs spoils the step's capture."""
    bugs, module = ("allocation_in_capture", "stream_not_joined"), PROGRAMS / "libcuda_with_bugs.so"
    for bug in bugs:
        command = context.start(
            PROGRAMS / "test_gpu_step", MONSOON_CUDA_MODULE=str(module), MN_PLANTED_BUG=bug
        )
        if NO_GRAPH not in command.wait().log():
            raise Failed(f"the capture did not fail with {bug}")
    return f"the steps were right without a graph, after {len(bugs)} kinds of failure"


def conformance(context: Context) -> str:
    flags = ["--device=gpu", f"--jobs={max(1, CORES // 3)}", "--timeout=120"]
    return context.run(sys.executable, BUNDLE / "conform", *flags, MONSOON).output().strip()


def sanitize(tool: str, program: str, context: Context) -> str:
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
    sanitizer = shutil.which("compute-sanitizer", path=folders)
    if not sanitizer:
        raise Skipped("compute-sanitizer is not installed")
    # The back end expects some calls to fail, such as pinning, and checks every one itself.
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    only_ours = ["--kernel-name", "kns=mn_"] if tool == "racecheck" else []
    context.run(sanitizer, *flags, *only_ours, PROGRAMS / program)
    return ""


class Training:
    """A run of `monsoon train` on the GPU."""

    def __init__(self, context: Context, solver: object, iterations: int, *flags: str) -> None:
        self.context = context
        self.output = context.folder / f"trained-{context.command_count}"
        common = ["--device=gpu", f"--max-iter={iterations}", f"--output={self.output}"]
        self.command = context.start(MONSOON, "train", f"--solver={solver}", *common, *flags)

    def iteration(self) -> int:
        return max(map(int, re.findall(r"Iteration (\d+): loss", self.command.log())), default=0)

    def wait_for(self, iteration: int) -> None:
        self.command.wait_until(lambda: self.iteration() >= iteration)

    def summary(self) -> Any:
        """Waits for the end."""
        self.context.note_slower_ways(self.command.wait())
        return json.loads((self.output / "summary.json").read_text())


def plain_solver(context: Context, net: str) -> Path:
    path = context.folder / "solver.prototxt"
    path.write_text(
        f'net: "{context.work / net}.prototxt" base_lr: 0.0001 lr_policy: "fixed" momentum: 0.9 '
        "weight_decay: 0.0005 max_iter: 1 snapshot_after_train: false"
    )
    return path


def lenet(context: Context, iterations: int, *flags: str) -> Training:
    rate = 0.002 if context.is_rehearsal else 0.01
    settings = ["--workers=2", f"--set=base_lr={rate}", "--set=display=50", *flags]
    return Training(context, "lenet_solver.prototxt", iterations, *settings)


def check_accuracy(summary: Any, least: float) -> str:
    accuracy = summary["test"]["accuracy"]
    detail = f"accuracy {accuracy:.3f} after {summary['iterations']} iterations"
    if not accuracy >= least:
        raise Failed(detail)
    return detail


def train_lenet(context: Context) -> str:
    iterations, least = (500, 0.5) if context.is_rehearsal else (3000, 0.85)
    training = lenet(context, iterations, f"--set=test_interval={iterations}")
    return check_accuracy(training.summary(), least)


def tasks_of(command: Command) -> set[int]:
    return set(processes.with_subcommand(command.process.pid, "trainer"))


def lose_server(context: Context) -> str:
    """The job has no end of its own, so that the kill cannot come too late on a fast GPU."""
    stretch, least = (50, 0.3) if context.is_rehearsal else (500, 0.8)
    flags = ["--consistency=sync", "--servers=2", "--replicas=2", "--set=lr_policy=fixed"]
    flags.append(f"--set=test_interval={2 * stretch}")
    hurt = lenet(context, 10**9, *flags)
    hurt.wait_for(stretch)
    tasks = tasks_of(hurt.command)
    hurt.command.kill_server()
    hurt.wait_for(hurt.iteration() + 2 * stretch)
    if len(tasks) != 2 or tasks_of(hurt.command) != tasks:
        raise Failed("a task was replaced, where it should have pinned its new memory")
    hurt.command.process.send_signal(signal.SIGINT)
    stopped = hurt.summary()
    calm = lenet(context, stopped["iterations"], *flags).summary()
    if len({(context.work / each["model"]).read_bytes() for each in (stopped, calm)}) != 1:
        raise Failed("the model differs from that of an undisturbed run")
    return f"the same bytes as undisturbed; {check_accuracy(calm, least)}"


def divergence(context: Context) -> str:
    for precision in PRECISIONS:
        solver = plain_solver(context, "diverging")
        command = Training(context, solver, 3, f"--precision={precision}").command
        if command.process.wait() == 0:
            raise Failed(f"in {precision}, a net that computes NaN trained to its end")
        if "NaN" not in command.log().splitlines()[-1]:
            raise command.failure()
    return "NaN failed the job in each precision"
