#!/usr/bin/env python3
"""Check and time monsoon on this host's GPU. It runs in the bundle that scripts/gpu-check makes.

It needs only the standard library, carries on past failures, and stops when its time is up.
Exit status: 0 if every check ran and passed and every target was met, else 1.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
MONSOON = BUNDLE / "bin" / "monsoon"
TEST_PROGRAMS = ["test_gpu_ops", "test_gpu_step", "test_layers", "test_layer_gradients"]
SANITIZER_RUNS = [
    ("memcheck", "test_gpu_ops"),
    ("memcheck", "test_gpu_step"),
    ("racecheck", "test_gpu_ops"),
    ("racecheck", "test_gpu_step"),
]
# monsoon train's samples a second over PyTorch's.
TARGET_RATIOS = {"lenet": 1.2, "resnet20": 1.2, "alexnet": 0.9, "resnet50": 0.9}
TARGET_LAUNCH_US = 50
LENET_ITERATIONS, LENET_ACCURACY = 2000, 0.85
CORES = len(os.sched_getaffinity(0))


class Failed(Exception):
    status = "FAIL"


class NotRun(Failed):
    status = "NOT RUN"


def wheel_folders() -> list[Path]:
    """Where pip's nvidia packages keep their libraries."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations or [] if spec else []
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


class Checker:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args = args
        self.work = work
        self.deadline = time.monotonic() + args.seconds
        self.results: list[dict[str, str]] = []
        self.timings: dict[str, dict[str, Any]] = {}
        folders = [BUNDLE / "lib", *wheel_folders(), os.environ.get("LD_LIBRARY_PATH")]
        self.environment = {
            **os.environ,
            "LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder),
            "XDG_CACHE_HOME": str(work / "cache"),
            "MONSOON_TEST_GPU": "1",
        }

    def run(self, *command: object, limit_s: float = 150, is_ours: bool = True) -> str:
        """Returns the standard output. The log gets the rest too."""
        words = [str(word) for word in command]
        left_s = self.deadline - time.monotonic()
        if left_s <= 0:
            raise NotRun("out of time")
        with subprocess.Popen(
            words,
            cwd=self.work,
            env=self.environment if is_ours else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                printed, errors = process.communicate(
                    timeout=min(left_s, limit_s * self.args.patience)
                )
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                printed, errors = process.communicate()
                errors += "\nit ran out of time"
        with (self.args.output / "log.txt").open("a") as log:
            log.write(f"$ {' '.join(words)}\n{printed}{errors}\n")
        if process.returncode != 0:
            lines = (printed + errors).strip().splitlines() or [f"status {process.returncode}"]
            raise Failed(lines[-1].strip())
        return printed

    def note(self, name: str, status: str, detail: str) -> None:
        self.results.append({"check": name, "status": status, "detail": detail})
        print(f"{status:8}{name}{': ' if detail else ''}{detail}\n", end="", flush=True)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self.note(name, failure.status, str(failure))
        except Exception as failure:  # the next check must still run
            self.note(name, Failed.status, repr(failure))

    def is_chosen(self, name: str) -> bool:
        return name in ("device", "data") or re.search(self.args.only, name) is not None

    def check(self, name: str, action: Callable[[], str]) -> None:
        if not self.is_chosen(name):
            return
        with self.attempt(name):
            self.note(name, "ok", action())

    def prepare(self) -> str:
        for part in ("train", "test"):
            files = [BUNDLE / "data" / f"{part}-{kind}.gz" for kind in ("images", "labels")]
            self.run(MONSOON, "convert", "idx", *files, f"fashion_{part}_lmdb")
        for path in (BUNDLE / "nets").iterdir():
            text = path.read_text()
            if self.args.rehearse:
                text = re.sub(r"(batch_size: |shape \{ dim: )\d+", r"\g<1>2", text)
            (self.work / path.name).write_text(text)
        return ""

    def doctor(self) -> str:
        device = re.findall(r"--device auto +(.*)", self.run(MONSOON, "doctor"))[0]
        if not device.startswith("GPU"):
            raise Failed(device)
        return str(device)

    def test_program(self, name: str) -> str:
        self.run(BUNDLE / "bin" / name)
        return ""

    def conformance(self) -> str:
        flags = ["--device=gpu", f"--jobs={max(1, CORES // 2)}"]
        return self.run(sys.executable, BUNDLE / "conform", *flags, MONSOON).strip()

    def sanitize(self, tool: str, program: str) -> str:
        sanitizer = shutil.which(
            "compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin"
        )
        if not sanitizer:
            raise NotRun("compute-sanitizer is not installed")
        # The back end expects some calls to fail, such as pinning, and checks every one itself.
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        only_ours = ["--kernel-name", "kns=mn_"] if tool == "racecheck" else []
        self.run(sanitizer, *flags, *only_ours, BUNDLE / "bin" / program)
        return ""

    def train(self, solver: str, iterations: int, *flags: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self.work) as output:
            common = ["--device=gpu", f"--max-iter={iterations}", f"--output={output}"]
            self.run(MONSOON, "train", f"--solver={solver}", *common, *flags)
            summary: dict[str, Any] = json.loads(Path(output, "summary.json").read_text())
        return summary

    def train_lenet(self) -> str:
        iterations, least = (400, 0.5) if self.args.rehearse else (LENET_ITERATIONS, LENET_ACCURACY)
        flags = [f"--set=test_interval={iterations}"]
        if self.args.rehearse:
            flags.append("--set=base_lr=0.002")
        accuracy = self.train("lenet_solver.prototxt", iterations, *flags)["test"]["accuracy"]
        detail = f"accuracy {accuracy:.3f} after {iterations} iterations"
        if not accuracy >= least:
            raise Failed(detail)
        return detail

    def time_monsoon(self, net: str, precision: str, figures: dict[str, Any]) -> None:
        seconds = 0 if self.args.rehearse else 1
        flags = [f"--model={net}.prototxt", f"--precision={precision}"]
        printed = self.run(BUNDLE / "bin" / "gpu_step", *flags, f"--milliseconds={1000 * seconds}")
        figures.update(json.loads(printed))
        (self.work / "timing_solver.prototxt").write_text(
            f'net: "{net}.prototxt" base_lr: 0.0001 lr_policy: "fixed" momentum: 0.9 '
            "weight_decay: 0.0005 max_iter: 1 snapshot_after_train: false"
        )
        iterations = max(2, int(seconds * figures["with_transfers"] / figures["batch_size"]))
        figures["servers"] = 1 if net in ("lenet", "resnet20") else max(1, min(8, CORES // 2))
        flags = [f"--precision={precision}", f"--servers={figures['servers']}"]
        summary = self.train("timing_solver.prototxt", iterations, *flags)
        figures["train"] = summary["samples_per_second"]

    def time_pytorch(self, net: str, precision: str, parameters: int) -> float:
        if not importlib.util.find_spec("torch"):
            raise NotRun("PyTorch is not installed")
        flags = [f"--precision={precision}"]
        if self.args.rehearse:
            flags += ["--device=cpu", "--seconds=0"]
        command = [sys.executable, BUNDLE / "torch_peer.py", f"{net}.prototxt", *flags]
        report = json.loads(self.run(*command, is_ours=False))
        if report["parameters"] != parameters:
            raise Failed(f"PyTorch's net has {report['parameters']} parameters, not {parameters}")
        return float(report["samples_per_second"])

    def compare_speed(self, net: str, precision: str) -> None:
        name = f"{net} in {precision}"
        if not self.is_chosen(name):
            return
        figures = self.timings[name] = {}
        with self.attempt(name):
            self.time_monsoon(net, precision, figures)
            self.note(name, "ok", f"gradients within {figures['gradient_error']} of the CPU's")
            figures["pytorch"] = self.time_pytorch(net, precision, figures["parameters"])
        if self.args.rehearse or "launch_us" not in figures:
            return
        verdict = "ok" if figures["launch_us"] < TARGET_LAUNCH_US else "MISSED"
        self.note(f"{name}, launch", verdict, f"{figures['launch_us']:.0f} us of host time a step")
        if "pytorch" in figures:
            ratio = figures["train"] / figures["pytorch"]
            self.note(
                f"{name}, speed",
                "ok" if ratio >= TARGET_RATIOS[net] else "MISSED",
                f"{ratio:.2f} times PyTorch (target {TARGET_RATIOS[net]}); samples a second: "
                + ", ".join(
                    f"{key} {figures[key]:.0f}"
                    for key in ("pytorch", "train", "with_transfers", "compute_only")
                ),
            )

    def check_everything(self) -> None:
        self.check("device", self.doctor)
        self.check("data", self.prepare)
        # These may share the GPU; the timings may not.
        with ThreadPoolExecutor(max(1, CORES // 2)) as pool:
            pool.submit(self.check, "conformance", self.conformance)
            for name in TEST_PROGRAMS:
                pool.submit(self.check, name, partial(self.test_program, name))
            for tool, name in SANITIZER_RUNS:
                pool.submit(self.check, f"{tool} of {name}", partial(self.sanitize, tool, name))
        self.check("LeNet", self.train_lenet)
        for precision in self.args.precisions.split(","):
            for net in TARGET_RATIOS:
                self.compare_speed(net, precision)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu-check-results"), help="for the report and log")
    add("--seconds", type=float, default=460, help="the time allowed for everything")
    add("--precisions", default="f32,tf32", help="those to time (default f32,tf32)")
    add("--only", default="", metavar="PATTERN", help="run the checks whose names match")
    add("--rehearse", action="store_true", help="on the stand-in: tiny batches, and no figures")
    args = parser.parse_args()
    args.patience = 10 if args.rehearse else 1
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "log.txt").write_text("")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as work:
        checker = Checker(args, Path(work))
        checker.check_everything()
    report = {"results": checker.results, "timings": {} if args.rehearse else checker.timings}
    (args.output / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    # A rehearsal does not depend on the tools that only a GPU host has.
    passing = {"ok", NotRun.status} if args.rehearse else {"ok"}
    failures = sum(result["status"] not in passing for result in checker.results)
    print(f"{failures} of {len(checker.results)} checks fell short; see {args.output}/log.txt")
    return 1 if failures or time.monotonic() > checker.deadline else 0


if __name__ == "__main__":
    sys.exit(main())
