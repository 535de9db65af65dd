#!/usr/bin/env python3
"""Push, pull, save and restore one large tensor, and check every value at each stage.

First through a file of the script's own and a new cluster, and then through the server's checkpoint
and `kill -9`. It takes six times the tensor's size in memory, and once its size on disk.
"""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import monsoon
import numpy as np
from numpy.typing import NDArray

BLOCK = 1 << 20
Floats = NDArray[np.float32]


def blocks(array: Floats) -> Iterator[tuple[Floats, Floats]]:
    """Each block, with whole numbers that no other block has in that order."""
    base = np.random.default_rng(0).integers(0, 1 << 20, BLOCK).astype(np.float32)
    for number, start in enumerate(range(0, len(array), BLOCK)):
        block = array[start : start + BLOCK]
        yield block, base[: len(block)] + np.float32(number)


def check(stage: str, array: Floats, factor: int, began: float) -> None:
    seconds = time.monotonic() - began
    if not all(np.array_equal(block, values * factor) for block, values in blocks(array)):
        raise SystemExit(f"{stage}: the values are wrong")
    print(f"{stage}: {array.nbytes / 2**30:.2f} GiB exact, in {seconds:.1f} s")


def step(session: monsoon.Session, tensor: monsoon.Tensor, stage: str, factor: int) -> None:
    for block, values in blocks(tensor.gradient):
        np.negative(values, out=block)
    began = time.monotonic()
    tensor.push()
    session.step(monsoon.Group(rate=1))
    check(stage, tensor.weights, factor, began)


def train_and_save(count: int, path: Path) -> None:
    with monsoon.Session() as session:
        tensor = session.tensor("large", np.broadcast_to(np.float32(0), count))
        session.start()
        step(session, tensor, "pushed and pulled", 1)
        began = time.monotonic()
        np.save(path, tensor.weights)
        check("saved", np.load(path, mmap_mode="r"), 1, began)


def restore_and_train(path: Path) -> None:
    began = time.monotonic()
    with monsoon.Session() as session:
        tensor = session.tensor("large", np.load(path, mmap_mode="r"))
        session.start()
        tensor.weights.fill(0)  # so that what is checked has come from the new servers
        session.pull()
        check("restored", tensor.weights, 1, began)
        step(session, tensor, "pushed again", 2)


def checkpoint_and_kill(count: int, folder: Path) -> None:
    os.environ["TMPDIR"] = str(folder)  # where the private cluster keeps its files
    with monsoon.Session() as session:
        tensor = session.tensor("large", np.broadcast_to(np.float32(0), count))
        session.start()
        step(session, tensor, "pushed and pulled", 1)
        began = time.monotonic()
        session.save()
        while session.checkpoint is None:
            time.sleep(0.2)
            session.skip()  # the checkpoint comes after the tickets that are already leased
        check("checkpointed", tensor.weights, 1, began)
        step(session, tensor, "pushed past the checkpoint", 2)
        began = time.monotonic()
        nodes = monsoon.Cluster(next(folder.glob("*/cluster.json"))).nodes()
        os.kill(next(node.pid for node in nodes if node.role == "server"), signal.SIGKILL)
        tensor.push()
        session.step(monsoon.Group(rate=1))
        check("trained again after the kill", tensor.weights, 3, began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=3)
    parser.add_argument("--only", choices=["file", "checkpoint"])
    arguments = parser.parse_args()
    count = int(arguments.gib * 2**28) + 1
    if arguments.only != "checkpoint":
        with tempfile.TemporaryDirectory() as folder:
            train_and_save(count, Path(folder, "large.npy"))
            restore_and_train(Path(folder, "large.npy"))
    if arguments.only != "file":
        with tempfile.TemporaryDirectory() as folder:
            checkpoint_and_kill(count, Path(folder))


if __name__ == "__main__":
    main()
