#!/usr/bin/env python3
"""Run monsoon and its peers in turns on the same cores, and rewrite docs/performance.md's figures.

Run it on a quiet machine. A part whose peer is not given is left as it was.

    bench/against_peers.py --caffe /path/to/caffe --torch-python /path/to/python --ps-lite DIR
    bench/against_peers.py --only lenet,accuracy --caffe ... --torch-python ...
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fashion
import slow_link
from peers import own_costs, ps_lite, report, training
from peers.report import Row
from peers.training import NETS, Setup

# What keeps each library to AVX2. monsoon follows oneDNN's.
AVX2_VARIABLES = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


# For each part: how to measure it, and the peers of which it needs one.
PARTS: dict[str, tuple[Callable[[Setup], list[Row]], tuple[str, ...]]] = {
    **{net: (partial(training.speed, net), ("torch_python", "caffe")) for net in NETS},
    "accuracy": (training.time_to_accuracy, ("torch_python",)),
    "memory": (training.memory, ("torch_python",)),
    "torch_client": (training.torch_client, ("torch_python",)),
    "wire": (
        partial(ps_lite.beside_ps_lite, (ps_lite.SMALL, ps_lite.LENET, ps_lite.LARGE)),
        ("ps_lite",),
    ),
    "sparse": (partial(ps_lite.beside_ps_lite, (ps_lite.SPARSE,)), ("ps_lite",)),
    "wire_scale": (ps_lite.scale, ()),
    "wire_safety": (ps_lite.safety, ()),
    "slow_link": (slow_link.gains, ()),
    **{f"overhead_{net}": (partial(own_costs.overhead, net), ()) for net in NETS},
    "growth": (own_costs.growth, ()),
    "rest": (own_costs.start_and_rest, ()),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    fashion.add_program_argument(parser)
    parser.add_argument("--caffe", type=fashion.absolute, help="Caffe 1.0's program")
    parser.add_argument("--torch-python", type=fashion.absolute, help="a Python that has PyTorch")
    parser.add_argument("--ps-lite", type=fashion.absolute, help="a built copy of ps-lite")
    parser.add_argument("--only", help=f"parts, with commas between: {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3, help="0 only rewrites the page")
    parser.add_argument("--append", action="store_true", help="add to a part's earlier samples")
    parser.add_argument("--avx2", action="store_true", help="keep all programs to AVX2")
    parser.add_argument("--docs", type=fashion.absolute, default=fashion.ROOT / "docs")
    args = parser.parse_args()
    for program in (args.monsoon, args.caffe, args.torch_python):
        if program and (program.is_dir() or not os.access(program, os.X_OK)):
            parser.error(f"{program} is not a program")
    if args.repeats < 0:
        parser.error("--repeats cannot be negative")
    if not (args.docs / "performance.md").is_file():
        parser.error(f"{args.docs} has no performance.md")
    args.parts = []
    for name in args.only.split(",") if args.only else NETS if args.avx2 else PARTS:
        if name not in (NETS if args.avx2 else PARTS):
            parser.error(f'there is no part "{name}"{" for --avx2" if args.avx2 else ""}')
        peers = PARTS[name][1]
        if not peers or any(getattr(args, peer) for peer in peers):
            args.parts.append(name)
        elif args.only:
            parser.error(f"{name} needs " + " or ".join(f"--{p.replace('_', '-')}" for p in peers))
    return args


def main() -> None:
    args = parse_arguments()
    if args.avx2:
        os.environ.update(AVX2_VARIABLES)
    with tempfile.TemporaryDirectory() as name:
        setup = Setup(
            args.monsoon, args.caffe, args.torch_python, args.ps_lite, args.repeats, Path(name)
        )
        if args.repeats:
            fashion.convert(args.monsoon, setup.folder)
        for part in args.parts if args.repeats else []:
            try:
                rows = PARTS[part][0](setup)
            except subprocess.CalledProcessError as failure:
                sys.exit(f"{(failure.stderr or '')[-2000:]}\n{part}: {failure}")
            stem = f"avx2_{part}" if args.avx2 else part
            print(report.store(args.docs, stem, rows, args.append), flush=True)
    report.rewrite(args.docs)


if __name__ == "__main__":
    main()
