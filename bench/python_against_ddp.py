#!/usr/bin/env python3
"""Time monsoon.torch.prepare beside DistributedDataParallel, on a model of examples/torch.

    monsoon run --workers 2 [--consistency sync] -- python bench/python_against_ddp.py cnn

The same processes, of one thread each, train with one and then the other in turn. Both read a
DataLoader and have the same fused optimizer. A worker at half speed sleeps before each step for as
long as its last step kept the processor busy. against_peers.py runs every model in both modes.
"""

import argparse
import copy
import json
import os
import runpy
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import monsoon.torch
import torch
import torch.distributed
from torch.utils.data import DataLoader, TensorDataset

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "torch"
BATCHES = 20_000  # more than any run takes, so that no epoch ends in it


@dataclass
class Work:
    title: str
    model: torch.nn.Module
    make_optimizer: Callable[..., torch.optim.Optimizer]
    loss: Callable[..., torch.Tensor]  # of a model and a batch's tensors
    data: TensorDataset
    batch_size: int
    samples: int  # for each worker, in a turn

    @property
    def steps(self) -> int:
        return max(self.samples // self.batch_size, 1)


def cnn(batch_size: int = 64) -> Work:
    def loss(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Smoothed, so that gradients do not shrink to subnormal numbers, which are slow.
        return torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)

    model = runpy.run_path(str(EXAMPLES / "fashion_cnn.py"))["make_model"]()
    data = TensorDataset(torch.rand(1024, 1, 28, 28), torch.randint(10, (1024,)))
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    return Work("CNN", model, sgd, loss, data, batch_size, 5120)


def transformer(batch_size: int = 8) -> Work:
    example = runpy.run_path(str(EXAMPLES / "gpt.py"))
    model = example["Gpt"](width=512, layers=4)
    data = TensorDataset(torch.randint(example["SYMBOLS"], (1024, example["CONTEXT"] + 1)))
    adam = partial(torch.optim.AdamW, lr=1e-4)
    title = f"Transformer, {batch_size * example['CONTEXT']} tokens a batch"
    return Work(title, model, adam, lambda model, text: model(text), data, batch_size, 32)


class Trainer:
    def __init__(
        self, work: Work, model: torch.nn.Module, optimizer: Any, loader: Iterable[Any]
    ) -> None:
        self._work, self._model, self._optimizer = work, model, optimizer
        self._batches = iter(loader)
        self.busy_s = 0.0  # in its latest step

    def step(self) -> None:
        before_s = time.thread_time()
        batch = next(self._batches)
        self._optimizer.zero_grad()
        self._work.loss(self._model, *batch).backward()
        self._optimizer.step()
        self.busy_s = time.thread_time() - before_s


def make_trainers(work: Work, is_sync: bool) -> tuple[Trainer, Trainer]:
    """Ours and DDP's, warmed up. In sync mode they are checked against one another."""
    rank, workers, size = monsoon.rank(), monsoon.workers(), work.batch_size
    batches = [
        range(first := number * size % len(work.data), first + size) for number in range(BATCHES)
    ]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = Path(".ddp-meeting").absolute()  # the last rank to finish removes it
    torch.distributed.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=workers)
    peer = torch.nn.parallel.DistributedDataParallel(
        copy.deepcopy(work.model), gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    share = DataLoader(work.data, batch_sampler=batches[rank::workers])
    theirs = Trainer(work, peer, work.make_optimizer(peer.parameters(), fused=True), share)
    optimizer = work.make_optimizer(work.model.parameters(), fused=True)
    loader = DataLoader(work.data, batch_sampler=batches)
    ours = Trainer(work, *monsoon.torch.prepare(work.model, optimizer, loader))

    # Not in turns, since a worker waits at its first batch until another asks for its second.
    for trainer in [theirs] * 3 + [ours] * 3:
        trainer.step()
    if is_sync:
        mine, other = [*work.model.parameters()], [*peer.parameters()]
        torch.testing.assert_close(mine, other, atol=1e-5, rtol=0)
    return ours, theirs


def turn(trainer: Trainer, steps: int, seconds: float | None, is_slow: bool) -> tuple[float, float]:
    """All the workers' steps a second, and the seconds that the longest took. With `seconds`, each
    takes as many steps as it can begin in that time."""
    torch.distributed.barrier()
    began, taken = time.perf_counter(), 0
    while taken < steps if seconds is None else time.perf_counter() - began < seconds:
        if is_slow:
            time.sleep(trainer.busy_s)
        trainer.step()
        taken += 1
    found: list[Any] = [None] * monsoon.workers()
    torch.distributed.all_gather_object(found, (taken, time.perf_counter() - began))
    return sum(count / spent for count, spent in found), max(spent for _, spent in found)


def main() -> None:
    works = {"cnn": cnn, "transformer": transformer}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=works)
    parser.add_argument("--batch-size", type=int, choices=[1 << power for power in range(11)])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--straggler", action="store_true", help="also with rank 1 at half speed")
    parser.add_argument("--json", action="store_true", help="one object a line")
    arguments = parser.parse_args()
    rank, mode = monsoon.rank(), os.environ["MONSOON_CONSISTENCY"]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    make = works[arguments.model]
    work = make(arguments.batch_size) if arguments.batch_size else make()
    ours, theirs = make_trainers(work, mode == "sync")

    for has_straggler in (False, True) if arguments.straggler else (False,):
        name = f"{work.title}, {mode}{', one worker at half speed' * has_straggler}"
        pairs, is_slow = [], has_straggler and rank == 1
        for _ in range(arguments.turns):
            other, seconds = turn(theirs, work.steps, None, is_slow)
            mine, _ = turn(ours, work.steps, None if mode == "sync" else seconds, is_slow)
            pairs.append((work.batch_size * mine, work.batch_size * other))
        ratios = sorted(mine / other for mine, other in pairs)
        mine, other = map(statistics.median, zip(*pairs))
        if rank == 0 and arguments.json:
            row = {"work": name, "against": "PyTorch DDP", "unit": "samples/s"}
            print(json.dumps(row | dict(zip(("ours", "peer"), zip(*pairs)))), flush=True)
        elif rank == 0:
            print(
                f"{name}: monsoon {mine:.1f}, DDP {other:.1f} samples/s; ratio "
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
