"""One worker of the benchmark: trains the examples' GPT in one of three ways, and prints its marks.

Every way reads the same batches, and follows one schedule by the count of all workers' batches.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import monsoon.torch
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "torch"))
gpt = import_module("gpt")

WORKERS, BATCH_SIZE, RATE = 4, 8, 6e-3
MARK_STEPS = 20


def say(**mark: object) -> None:
    print(f"MARK {json.dumps(mark)}\n", end="", flush=True)


def link_bytes() -> int:
    """In both directions, with the headers of IP and TCP."""
    rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[1]) + int(row[9]) for row in rows if row[0].startswith("link"))


@contextlib.contextmanager
def diloco(
    arguments: argparse.Namespace, model: nn.Module, inner: torch.optim.Optimizer
) -> Iterator[None]:
    torchft, rank = import_module("torchft"), arguments.rank
    if rank == 0:
        lighthouse = import_module("torchft.coordination").LighthouseServer("[::]:29510", WORKERS)
    distributed.barrier()
    store = distributed.TCPStore(arguments.address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=60)),
        load_state_dict=inner.load_state_dict,
        state_dict=inner.state_dict,
        min_replica_size=WORKERS,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=arguments.address,
        store_port=store.port,
        lighthouse_addr=f"http://{arguments.first_address}:29510",
        replica_id=f"worker{rank}",
        hostname=arguments.address,
        init_sync=False,  # all begin with the same weights
    )
    rate, momentum = arguments.outer
    outer = torch.optim.SGD(model.parameters(), rate, momentum, nesterov=True)
    with import_module("torchft.local_sgd").DiLoCo(
        manager, [model], inner, outer, arguments.local_steps, pin_memory=False
    ):
        yield
    distributed.barrier()
    manager.shutdown()
    if rank == 0:
        lighthouse.shutdown()


def train(
    arguments: argparse.Namespace,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: Iterable[Any],
    scheduler: torch.optim.lr_scheduler.LRScheduler,
    width: int,
) -> None:
    """A step is `busy` but for the time in which the library has it."""
    least_s = arguments.step_ms / 1000 / arguments.speeds[arguments.rank]
    busy_s = losses = 0.0
    for step, batch in enumerate(loader, 1):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        time.sleep(max(began + least_s - time.perf_counter(), 0))
        busy_s += time.perf_counter() - began
        optimizer.step()
        scheduler.step()
        losses += loss.item()
        if step == 1 or step % MARK_STEPS == 0:
            say(
                pid=os.getpid(),
                time=time.time(),
                steps=step,
                batches=scheduler.last_epoch * width,
                busy_s=round(busy_s, 4),
                loss=round(losses / min(step, MARK_STEPS - (step == MARK_STEPS)), 4),
                bytes=link_bytes(),
            )
            losses = 0
        if step == arguments.stop:
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=("monsoon", "joined", "ddp", "torchft"))
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--batches", type=int, default=4800)
    parser.add_argument("--stop", type=int, help="after so many steps")
    parser.add_argument("--local-steps", type=int, default=1)
    parser.add_argument("--start-steps", type=int)
    parser.add_argument("--codec", default="f32")
    parser.add_argument("--outer", type=float, nargs=2, help="torchft's rate and momentum")
    parser.add_argument("--step-ms", type=float, default=0, help="the least, at a speed of 1")
    parser.add_argument("--speeds", type=float, nargs=WORKERS, default=[1] * WORKERS)
    parser.add_argument("--rank", type=int, default=monsoon.torch.rank())
    parser.add_argument("--address")
    parser.add_argument("--first-address")
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    pieces, unseen = gpt.read_pieces(arguments.text)
    pieces = pieces[torch.randperm(len(pieces))[: BATCH_SIZE * arguments.batches]]
    width = 1 if arguments.way == "monsoon" else WORKERS
    model = bare = gpt.Gpt()
    optimizer = torch.optim.AdamW(
        model.parameters(), RATE, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: gpt.warm_cosine((n + 1) * width / arguments.batches)
    )
    loader: Iterable[Any] = pieces.split(BATCH_SIZE * WORKERS)
    with contextlib.ExitStack() as stack:
        if arguments.way == "monsoon":
            link = {x: getattr(arguments, x) for x in ("local_steps", "start_steps", "codec")}
            model, optimizer, loader, scheduler = monsoon.torch.prepare(
                model, optimizer, DataLoader(pieces, BATCH_SIZE), scheduler, **link
            )
        elif arguments.way != "joined":
            loader = pieces.split(BATCH_SIZE)[arguments.rank :: WORKERS]
            place = f"tcp://{arguments.first_address}:29500"
            distributed.init_process_group("gloo", place, world_size=WORKERS, rank=arguments.rank)
        if arguments.way == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        if arguments.way == "torchft":
            stack.enter_context(diloco(arguments, model, optimizer))
        train(arguments, model, optimizer, loader, scheduler, width)
        ended = time.time()
    if monsoon.torch.is_main() if arguments.way == "monsoon" else arguments.rank == 0:
        with torch.no_grad():
            losses = [bare(each).item() for each in unseen.split(32)]
        say(held_out_loss=sum(losses) / len(losses), time=ended)


if __name__ == "__main__":
    main()
