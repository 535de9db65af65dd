"""What the benchmarks share: Fashion-MNIST as LMDB, and a run of `monsoon train` on it."""

import argparse
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LENET_SOLVER = ROOT / "examples" / "lenet" / "lenet_solver.prototxt"
DATASET = Path("/usr/share/datasets/fashion-mnist")


class TrainingFailed(Exception):
    """Holds the last line that train wrote."""


def absolute(text: str) -> Path:
    return Path(text).absolute()


def add_program_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--monsoon", type=absolute, default=ROOT / "build" / "monsoon")


def convert(monsoon: Path, folder: Path) -> None:
    """Writes the two databases under the names that the example nets use."""
    for prefix, name in (("train", "fashion_train_lmdb"), ("t10k", "fashion_test_lmdb")):
        images = DATASET / f"{prefix}-images-idx3-ubyte.gz"
        labels = DATASET / f"{prefix}-labels-idx1-ubyte.gz"
        command = [monsoon, "convert", "idx", images, labels, folder / name]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def train(monsoon: Path, folder: Path, flags: Sequence[str]) -> dict[str, Any]:
    """Runs in `folder`, and returns summary.json."""
    command = [str(monsoon), "train", "--output=trained", *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise TrainingFailed(result.stderr.strip().rpartition("\n")[2])
    summary: dict[str, Any] = json.loads((folder / "trained" / "summary.json").read_text())
    return summary
