#!/usr/bin/env python3
"""Check and time monsoon on this host's GPU. It runs in the bundle that scripts/gpu-check makes.

It carries on past failures, writes each result as it comes, and stops when its time is up.
Exit status: 0 if every check ran and passed and every target was met, else 1.
"""

import argparse
import re
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import caffe_checks
import caffe_speed
import host_checks
import torch_checks
from context import CORES
from supervisor import Check, Report, Supervisor

FIRST = [
    Check("device", host_checks.doctor, is_alone=True),
    Check("data", caffe_checks.prepare, is_alone=True),
]
PYTORCH = Check("PyTorch's version", torch_checks.version, is_alone=True)


def program(name: str) -> Check:
    return Check(name, partial(caffe_checks.test_program, name))


def caffe_timings(*nets: str) -> list[Check]:
    return [
        Check(f"{net} in {precision}", partial(caffe_speed.compare, net, precision), is_alone=True)
        for precision in ("tf32", "bf16", "f32")
        for net in nets
    ]


# Each part fits the time allowed, and has its most telling checks first.
PARTS = {
    "correctness": [
        PYTORCH,
        program("test_gpu_step"),
        program("test_gpu_ops"),
        Check("LeNet with two workers", caffe_checks.train_lenet),
        Check("PyTorch with two workers", torch_checks.train_cnn),
        Check("LeNet with a server lost", caffe_checks.lose_server),
        Check("PyTorch with a server lost", torch_checks.lose_server),
        Check("conformance", caffe_checks.conformance, limit_s=300),
        *(
            Check(f"PyTorch, {case}", partial(torch_checks.against_optim, case))
            for case in torch_checks.CASES
        ),
        Check("divergence", caffe_checks.divergence),
        Check("failed captures", caffe_checks.failed_captures),
        Check("GPUs under run", host_checks.gpus_under_run),
        Check("GPUs on a cluster", host_checks.gpus_on_cluster),
        program("test_layers"),
        program("test_layer_gradients"),
    ],
    "torch-speed": [
        PYTORCH,
        *(
            Check(f"PyTorch's {model}", partial(torch_checks.compare_speed, model), 220, True)
            for model in ("resnet50", "gpt2")
        ),
        *(
            Check(f"PyTorch's copies, {way}", partial(torch_checks.count_calls, way))
            for way in torch_checks.COUNTED_WAYS
        ),
    ],
    "local-steps": [
        PYTORCH,
        Check("PyTorch's gpt2 with local steps", torch_checks.compare_local_steps, 400, True),
    ],
    "caffe-speed": [PYTORCH, *caffe_timings("lenet", "resnet20", "alexnet")],
    "caffe-resnet50": [PYTORCH, *caffe_timings("resnet50")],
    "sanitizers": [
        Check(f"{tool} of {name}", partial(caffe_checks.sanitize, tool, name), limit_s=400)
        for tool in ("memcheck", "racecheck")
        for name in ("test_gpu_step", "test_gpu_ops")
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", nargs="?", choices=[*PARTS, "all"], default="correctness")
    add("--output", type=Path, default=Path("gpu-check-results"), help="for the report and log")
    add("--seconds", type=float, default=480, help="the time allowed for each part")
    add("--only", default="", metavar="PATTERN", help="run the checks whose names match")
    add("--rehearse", action="store_true", help="on the stand-in: tiny batches, and no figures")
    args = parser.parse_args()
    try:
        pattern = re.compile(args.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    names = list(PARTS) if args.part == "all" else [args.part]
    listed = dict.fromkeys(check for name in names for check in PARTS[name])
    chosen = [check for check in listed if pattern.search(check.name)]
    if not chosen:
        parser.error(f"no check of {args.part} matches {args.only}")

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    report = Report(args.output, args.rehearse)
    deadline = time.monotonic() + args.seconds * len(names)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as work:
        supervisor = Supervisor(Path(work), report, args.rehearse, max(1, CORES // 4))
        supervisor.run([*FIRST, *chosen], deadline)
    print(f"{report.shortfalls} of {report.count} checks fell short; see {args.output}/log.txt")
    return 1 if report.shortfalls else 0


if __name__ == "__main__":
    sys.exit(main())
