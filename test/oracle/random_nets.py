"""Compares monsoon with real Caffe on random nets: two TEST passes, and two solver updates.

    python3 test/oracle/random_nets.py /opt/caffe build/monsoon --count 500

It needs numpy, and a Caffe 1.0 whose bin/python has pycaffe and h5py. A net follows from its seed,
so `--first SEED --count 1` repeats one. The files of a net that disagrees are kept.
"""

import argparse
import collections
import copy
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from draft import Draft, Enum, render
from recipes import RECIPES, close_ends

STEPS = 2
MOST_VALUES, MOST_AXES, LARGEST_VALUE = 15000, 6, 50
# Relative, in the L2 norm, as in the conformance cases.
BLOB_TOLERANCE, UPDATE_TOLERANCE = 1e-4, 1e-3
# What rounding leaves of a value that should be zero, such as the update of a bias that a
# normalization cancels.
ROUNDING = 1e-6

Arrays = dict[str, np.ndarray]


class Caffe:
    def __init__(self, install: Path) -> None:
        self.process = subprocess.Popen(
            [install / "bin" / "python", Path(__file__).with_name("caffe_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"GLOG_minloglevel": "3", "OPENBLAS_NUM_THREADS": "1"},
        )

    def ask(self, ask: str, folder: Path, **request: object) -> Any:
        """None if Caffe gave up."""
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request | {"ask": ask, "folder": str(folder)}), file=self.process.stdin)
        self.process.stdin.flush()
        reply = self.process.stdout.readline()
        if not reply:
            sys.exit("Caffe's Python has ended; can it import caffe and h5py?")
        return json.loads(reply)


def grow(caffe: Caffe, folder: Path, seed: int) -> Draft:
    """Adds random steps, and keeps those that Caffe accepts and that stay small."""
    chooser = random.Random(seed)
    draft, steps_left = Draft(chooser), chooser.randint(3, 10)
    while steps_left:
        trial = copy.deepcopy(draft, {id(chooser): chooser})
        chooser.choice(RECIPES)(trial)
        (folder / "net.prototxt").write_text(trial.text())
        fresh = {name: it for name, it in trial.sources.items() if name not in draft.sources}
        found = caffe.ask("survey", folder, seed=seed, sources=fresh)
        if found and all(
            len(shape) <= MOST_AXES and math.prod(shape) <= MOST_VALUES and top <= LARGEST_VALUE
            for shape, top in found.values()
        ):
            for name, blob in trial.blobs.items():
                blob.shape = tuple(found[name][0])
            draft, steps_left = trial, steps_left - 1
    close_ends(draft)
    return draft


def solver_text(draft: Draft) -> str:
    can_accumulate = not any(map(draft.overwrites_gradient, draft.layers))
    return render(
        {
            "net": "net.prototxt",
            "type": draft.one_of("SGD", "Nesterov"),
            "base_lr": 0.01,
            "lr_policy": "fixed",
            "momentum": draft.number(0, 0.9),
            "weight_decay": draft.one_of(None, 0.01),
            "iter_size": draft.one_of(1, 2) if can_accumulate else 1,
            "max_iter": STEPS,
            "snapshot_prefix": "net",
            "solver_mode": Enum("CPU"),
        }
    )


def results(blobs: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> Arrays:
    arrays = {f"blob {name}": np.array(values, float) for name, values in blobs.items()}
    return arrays | {f"update {key}": np.subtract(after[key], before[key]) for key in before}


def differences(actual: Arrays, expected: Arrays) -> list[str]:
    found = []
    for what, right in expected.items():
        if actual[what].shape != right.shape:
            found.append(f"{what} is {actual[what].shape}, not {right.shape}")
            continue
        tolerance = BLOB_TOLERANCE if what.startswith("blob") else UPDATE_TOLERANCE
        error, size = np.linalg.norm(actual[what] - right), np.linalg.norm(right)
        if not error <= tolerance * size + ROUNDING * right.size**0.5:
            found.append(f"{what} is off by {error:.3g} of {size:.3g}")
    return found


def run_monsoon(options: argparse.Namespace, folder: Path, command: str) -> None:
    shared = ["--weights", "initial.caffemodel", "--output", "out", "--device", options.device]
    arguments = [options.monsoon.resolve(), *command.split(), *shared]
    subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=120, check=True)


def judge(caffe: Caffe, options: argparse.Namespace, folder: Path, seed: int, draft: Draft) -> str:
    (folder / "net.prototxt").write_text(draft.text())
    (folder / "solver.prototxt").write_text(solver_text(draft))
    # A blob that is asked for cannot be fused away, so only some are.
    names = [name for name, blob in draft.blobs.items() if not blob.is_read or draft.chance(0.4)]
    names = names or list(draft.blobs)
    request = {"seed": seed, "sources": draft.sources, "blobs": names, "steps": STEPS}
    reply = caffe.ask("run", folder, **request)
    if reply is None:
        return "skipped: Caffe aborts"
    expected = results(**reply)
    if not all(np.isfinite(values).all() for values in expected.values()):
        return "skipped: Caffe's result is not finite"
    threads = f"--threads {seed % 2 + 1}"
    try:
        features = f"features --model net.prototxt --iterations 2 --blobs {','.join(names)}"
        run_monsoon(options, folder, f"{features} {threads}")
        after = {}
        if reply["before"]:
            run_monsoon(options, folder, f"train --solver solver.prototxt {threads}")
            after = caffe.ask("read_model", folder, path=f"out/net_iter_{STEPS}.caffemodel")
    except subprocess.CalledProcessError as failure:
        return f"FAILED: status {failure.returncode}: {failure.stderr.strip()[-300:]}"
    blobs = {name: np.load(folder / "out" / f"{name}.npy") for name in names}
    found = differences(results(blobs, reply["before"], after), expected)
    if not found:
        return "agreed"
    if differences(results(**caffe.ask("run", folder, jitter=3e-7, **request)), expected):
        return "skipped: rounding the weights changes Caffe's own result as much"
    return "FAILED: " + "; ".join(found[:4])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("caffe", type=Path, help="the folder in which Caffe is installed")
    parser.add_argument("monsoon", type=Path)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    caffe = Caffe(options.caffe)
    verdicts: collections.Counter[str] = collections.Counter()
    covered: collections.Counter[str] = collections.Counter()
    for seed in range(options.first, options.first + options.count):
        folder = Path(tempfile.mkdtemp(prefix=f"random-net-{seed}-"))
        draft = grow(caffe, folder, seed)
        verdict = judge(caffe, options, folder, seed, draft)
        if verdict.startswith("FAILED"):
            print(f"{folder}: {verdict}", flush=True)
            verdict = "FAILED"
        else:
            shutil.rmtree(folder)
        verdicts[verdict] += 1
        covered.update(draft.types() if verdict == "agreed" else ())
    print("Nets that agreed, by layer:", ", ".join(f"{k} {n}" for k, n in sorted(covered.items())))
    print("\n".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 1 if verdicts["FAILED"] or not verdicts["agreed"] else 0


if __name__ == "__main__":
    sys.exit(main())
