"""Trains a small GPT with local steps, beside DDP and torchft's DiLoCo.

    cd bench && python -m local_steps --results /tmp/results --torchft /path/to/its/python

It needs PyTorch and the monsoon package, Debian's python3.11-doc, and unshare, nsenter and ip.
Everything runs in network namespaces that lead nowhere else. Each run's marks are kept in the
results folder, and a run that is there is not repeated. All of them take about half an hour.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from . import report, runs

ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
H20, H100 = "--local-steps=20", "--local-steps=100 --codec=int4"
SPEEDS = "--step-ms=40 --speeds 0.5 0.83 1.17 1.5"
LINK = "--step-ms=25 --batches=6400"
PACED = "--local-steps=20 --step-ms=60"

# The way, the place and the task's flags.
CASES = {
    "ddp": ("joined", "here", ""),
    "h20": ("monsoon", "here", H20),
    "h100": ("monsoon", "here", H100),
    "h20-speeds": ("monsoon", "here", f"{H20} {SPEEDS}"),
    "h100-speeds": ("monsoon", "here", f"{H100} {SPEEDS}"),
    **{
        f"torchft-h{steps}-{rate}-{momentum}": (
            "torchft",
            "here",
            f"--local-steps={steps} --outer {rate} {momentum}",
        )
        for steps in (20, 100)
        for rate, momentum in ((0.7, 0.9), (1.0, 0.6))
    },
    "link": ("monsoon", "link", f"{H100} {LINK}"),
    "link-ddp": ("ddp", "link", "--step-ms=25 --stop=40"),
    "link-torchft": ("torchft", "link", f"--local-steps=100 --outer 0.7 0.9 {LINK}"),
    "full-link": ("monsoon", "thin link", f"{H20} --start-steps=0 --batches=200"),
    "calm": ("monsoon", "calm", PACED),
    "kills": ("monsoon", "kills", PACED),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default, all of {', '.join(CASES)}")
    parser.add_argument("--results", type=Path, required=True, help="a folder")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    parser.add_argument("--text", default="/usr/share/doc/python3.11/html/_sources")
    parser.add_argument("--torchft", default=sys.executable, help="a Python that has it")
    parser.add_argument("--plot", type=Path, help="an .svg file for the losses on the link")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    if not arguments.isolated:
        os.environ.update(PATH=f"{os.environ['PATH']}:/usr/sbin:/sbin", OMP_NUM_THREADS="1")
        os.execvp(ISOLATED[0], [*ISOLATED, *sys.orig_argv, "--isolated"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    arguments.results.mkdir(parents=True, exist_ok=True)
    for seed in arguments.seeds:
        for name in arguments.cases or CASES:
            way, place, flags = CASES[name]
            file = arguments.results / f"{name} {seed}.json"
            if not file.exists() and (seed == 1 or place == "here"):
                python = arguments.torchft if way == "torchft" else sys.executable
                task = [*flags.split(), f"--seed={seed}", f"--text={arguments.text}"]
                file.write_text(json.dumps(runs.run(python, way, place, task)))
    report.tell(arguments.results, arguments.plot)


if __name__ == "__main__":
    main()
