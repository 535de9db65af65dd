#!/usr/bin/env python3
"""Time monsoon.torch.SGD beside DistributedDataParallel, on the CNN of examples/torch.

    monsoon run --workers 2 [--consistency sync] -- python bench/python_against_ddp.py

The same two processes, of one thread each, train with one and then the other in turn. A worker at
half speed sleeps before each step for as long as its last step kept the processor busy.
"""

import argparse
import copy
import json
import os
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import monsoon.torch
import torch
import torch.distributed

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "torch" / "fashion_cnn.py"
BATCH = 64


def trainer(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    generator = torch.Generator().manual_seed(monsoon.rank())
    images = torch.rand(BATCH, 1, 28, 28, generator=generator)
    labels = torch.randint(10, (BATCH,), generator=generator)

    def step() -> None:
        model.zero_grad()
        # Smoothed, so that gradients do not shrink to subnormal numbers, which are slow.
        loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="for each worker, in a sync turn")
    parser.add_argument("--seconds", type=float, default=0.7, help="of an async turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="one object a line")
    arguments = parser.parse_args()
    rank, workers = monsoon.rank(), monsoon.workers()
    is_sync = os.environ["MONSOON_CONSISTENCY"] == "sync"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = runpy.run_path(str(EXAMPLE))["make_model"]()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = Path(".ddp-meeting").absolute()  # the last rank to finish removes it
    torch.distributed.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=workers)
    peer = torch.nn.parallel.DistributedDataParallel(
        copy.deepcopy(model), gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    theirs = trainer(peer, torch.optim.SGD(peer.parameters(), 0.01, 0.9, fused=True))
    optimizer = monsoon.torch.SGD(model.parameters(), 0.01, 0.9)
    ours = trainer(model, optimizer)

    for step in (theirs, ours) * 5:
        step()
    monsoon.torch.barrier()
    if is_sync:
        torch.testing.assert_close([*model.parameters()], [*peer.parameters()], atol=1e-3, rtol=0)

    busy_s: dict[object, float] = {}

    def rate(step: Callable[[], None], is_slow: bool) -> float:
        """Samples a second over all workers. Async ones step freely for a set time."""
        monsoon.torch.barrier()
        torch.distributed.barrier()
        is_shared, taken = step is ours and not is_sync, torch.zeros(())
        began = time.perf_counter()
        end = began + arguments.seconds
        while time.perf_counter() < end if is_shared else taken < arguments.steps:
            if is_slow:
                time.sleep(busy_s[step])
            before_s = time.thread_time()
            step()
            busy_s[step] = time.thread_time() - before_s
            taken += 1
        monsoon.torch.barrier()
        torch.distributed.all_reduce(taken)
        return BATCH * float(taken) / (time.perf_counter() - began)

    # A sync job waits for its slowest worker, as DDP does.
    slow = ("one at half speed", rank == 1, None if is_sync else 1.3)
    for name, is_slow, target in (("equal workers", False, 0.95), slow):
        pairs = [(rate(ours, is_slow), rate(theirs, is_slow)) for _ in range(arguments.turns)]
        ratios = sorted(mine / other for mine, other in pairs)
        mine, other = map(statistics.median, zip(*pairs))
        if rank == 0 and arguments.json:
            row = {"work": f"{'sync' if is_sync else 'async'}, {name}", "against": "PyTorch DDP"}
            samples = dict(zip(("ours", "peer"), zip(*pairs)))
            print(json.dumps({**row, "unit": "samples/s", **samples, "target": target}), flush=True)
        elif rank == 0:
            print(
                f"{name}: monsoon {mine:.0f}, DDP {other:.0f} samples/s; ratio "
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
