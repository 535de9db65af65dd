#!/usr/bin/env python3
# mypy: allow-subclassing-any
"""Time a model with 26 tables, on made-up ids with Criteo's counts and a Zipf-like skew.

    monsoon run --workers 2 --consistency sync -- python bench/dlrm.py torchrec
    monsoon run --workers 2 --consistency sync -- python bench/dlrm.py collection

`torchrec` trains TorchRec's own DLRM, with the layers of the Criteo Kaggle set-up. The same
processes, of one thread each, train it in turns on monsoon and under DistributedModelParallel over
Gloo, with SGD fused into the tables' backward pass. In sync mode their losses are first compared.

`collection` and `layers` time the tables nearly alone, under one linear layer: in an
EmbeddingCollection, and as 26 separate layers. They need no TorchRec.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import monsoon.torch
import torch
import torch.distributed
from torch import nn
from torch.utils.data import DataLoader

# Criteo Kaggle's, up to a million.
ROWS = [1460, 583, 10**6, 10**6, 305, 24, 12517, 633, 3, 93145, 5683, 10**6, 3194]
ROWS += [27, 14992, 10**6, 10, 5652, 2173, 4, 10**6, 18, 15, 286181, 105, 142572]
NAMES = [f"c{number}" for number in range(len(ROWS))]
WIDTH, DENSE, RATE = 16, 13, 0.1
BATCHES = 50_000  # more than any run takes, so that no epoch ends in it
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # dense[b, 13], ids[26, b, bag], clicks[b]


def make_batches(size: int, bag: int) -> list[Batch]:
    counts = torch.tensor(ROWS, dtype=torch.double)[:, None, None]
    batches = []
    for _ in range(max(2**18 // (size * bag), 16)):
        ids = ((counts + 1) ** torch.rand(len(ROWS), size, bag, dtype=torch.double)).long() - 1
        batches.append((torch.rand(size, DENSE), ids, (ids[0, :, 0] % 2).float()))
    return batches


class Trainer:
    """Batches have numbers, since monsoon gives any worker any of them."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, loader: Iterable[Any]
    ) -> None:
        self._model, self._optimizer, self._batches = model, optimizer, iter(loader)
        self._batch: Any = None
        self._end = 0

    def train(self, count: int) -> torch.Tensor:
        """On the job's next batches. Returns the losses of those that this worker had."""
        first, losses = self._end, torch.zeros(count)
        self._end += count
        self._batch = self._batch or next(self._batches)
        while self._batch[0] < self._end:
            number, dense, features, clicks = self._batch
            self._optimizer.zero_grad()
            scores = self._model(dense, features)[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(scores, clicks)
            loss.backward()
            self._optimizer.step()
            losses[number - first] = loss.detach()
            self._batch = next(self._batches)
        return losses


def prepared(model: nn.Module, read: Callable[[int], Any]) -> Trainer:
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    loader = DataLoader(range(BATCHES), batch_size=None, collate_fn=read)
    return Trainer(*monsoon.torch.prepare(model, optimizer, loader))


class Tables(nn.Module):
    def __init__(self, is_collection: bool) -> None:
        super().__init__()
        layers = {
            name: monsoon.torch.EmbeddingBag(rows, WIDTH, mode="sum", initial_scale=0.01)
            for name, rows in zip(NAMES, ROWS)
        }
        self.tables = (monsoon.torch.EmbeddingCollection if is_collection else nn.ModuleDict)(
            layers
        )
        self.head = nn.Linear(len(ROWS) * WIDTH, 1)

    def forward(self, _: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(self.tables, nn.ModuleDict):
            rows = [layer(own) for layer, own in zip(self.tables.values(), ids)]
        else:
            rows = list(self.tables(dict(zip(NAMES, ids))).values())
        return self.head(torch.cat(rows, 1))


def beside_torchrec(batches: list[Batch], is_sync: bool, sharding: str | None) -> list[Trainer]:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
    from torchrec.distributed.planner.types import Topology
    from torchrec.models.dlrm import DLRM
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    def read(number: int) -> Any:
        dense, ids, clicks = batches[number % len(batches)]
        lengths = torch.full((ids.shape[0] * ids.shape[1],), ids.shape[2], dtype=torch.int32)
        features = torchrec.KeyedJaggedTensor(NAMES, ids.flatten(), lengths=lengths)
        return number, dense, features, clicks

    def make(convert: Callable[[Any], nn.Module]) -> Any:
        configs = [
            torchrec.EmbeddingBagConfig(rows, WIDTH, name=name, feature_names=[name])
            for name, rows in zip(NAMES, ROWS)
        ]
        tables = convert(torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")))
        torch.manual_seed(0)
        return DLRM(tables, DENSE, [512, 256, 64, WIDTH], [512, 256, 1]), tables

    model, tables = make(monsoon.torch.EmbeddingCollection.from_torchrec)
    ours = prepared(model, read)

    rank, workers = monsoon.rank(), monsoon.workers()
    peer, their_tables = make(lambda each: each)
    _apply_optimizer_in_backward(torch.optim.SGD, their_tables.parameters(), {"lr": RATE})
    constraints = {x: ParameterConstraints(sharding_types=[sharding]) for x in NAMES if sharding}
    planner = EmbeddingShardingPlanner(
        Topology(workers, "cpu"), batch_size=len(batches[0][0]), constraints=constraints
    )
    plan = planner.collective_plan(peer, pg=torch.distributed.GroupMember.WORLD)
    peer = torchrec.distributed.DistributedModelParallel(
        peer, device=torch.device("cpu"), plan=plan
    )
    for key, held in peer.state_dict().items():
        if "embedding_bags" in key:
            rows = tables[key.split(".")[-2]].to_torch().weight.detach()
            if not hasattr(held, "local_shards"):
                held.copy_(rows)
            for shard in held.local_shards() if hasattr(held, "local_shards") else ():
                spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
                shard.tensor.copy_(rows[tuple(slice(at, at + size) for at, size in spans)])
    dense = dict(in_backward_optimizer_filter(peer.named_parameters()))
    loader = DataLoader(range(rank, BATCHES, workers), batch_size=None, collate_fn=read)
    theirs = Trainer(peer, torch.optim.SGD(dense.values(), lr=RATE), loader)

    # Not in turns, since a worker waits at its first batch until another asks for its second.
    losses = torch.stack([each.train(10 * workers) for each in (theirs, ours)])
    torch.distributed.all_reduce(losses)
    if is_sync:
        torch.testing.assert_close(*losses, atol=1e-5, rtol=0)
    return [ours, theirs]


def turn(trainer: Trainer, steps: int) -> float:
    """All the workers' steps a second."""
    torch.distributed.barrier()
    began = time.perf_counter()
    trainer.train(steps * monsoon.workers())
    seconds = torch.tensor(time.perf_counter() - began)
    torch.distributed.all_reduce(seconds, torch.distributed.ReduceOp.MAX)
    return steps * monsoon.workers() / float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=["torchrec", "collection", "layers"])
    parser.add_argument("--batch-size", type=int, default=512, help="of each worker")
    parser.add_argument("--bag", type=int, default=1, help="ids for each sample and table")
    parser.add_argument(
        "--sharding", help="TorchRec's, such as table_wise; by default its planner's"
    )
    parser.add_argument("--steps", type=int, default=20, help="of each worker, in a turn")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="prints each turn's figure")
    arguments = parser.parse_args()
    rank, mode = monsoon.rank(), os.environ["MONSOON_CONSISTENCY"]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder = monsoon.torch.broadcast(tempfile.mkdtemp() if rank == 0 else "")
    meeting = Path(folder, "meeting")
    torch.distributed.init_process_group(
        "gloo", meeting.as_uri(), rank=rank, world_size=monsoon.workers()
    )
    batches = make_batches(arguments.batch_size, arguments.bag)
    if arguments.work == "torchrec":
        trainers = beside_torchrec(batches, mode == "sync", arguments.sharding)
    else:
        model = Tables(arguments.work == "collection")
        trainers = [prepared(model, lambda number: (number, *batches[number % len(batches)]))]
        trainers[0].train(10 * monsoon.workers())

    turns = [
        [arguments.batch_size * turn(each, arguments.steps) for each in trainers]
        for _ in range(arguments.turns)
    ]
    ours, *theirs = zip(*turns)
    name = f"{arguments.work}, {mode}, batches of {arguments.batch_size}, bags of {arguments.bag}"
    if rank == 0 and arguments.json:
        row = {"work": name, "unit": "samples/s", "ours": ours, "peer": theirs[0] if theirs else []}
        print(json.dumps(row), flush=True)
    elif rank == 0:
        line = f"{name}: monsoon {statistics.median(ours):.0f} samples/s"
        if theirs:
            ratios = sorted(mine / other for mine, other in turns)
            line += (
                f", TorchRec {statistics.median(theirs[0]):.0f}; ratio "
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
        print(line, flush=True)
    torch.distributed.destroy_process_group()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
