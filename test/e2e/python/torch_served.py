"""`train` is a job's task, and leaves its predictions in $HERE. `serve` must repeat them."""

import os
import sys
from pathlib import Path

import monsoon
import monsoon.torch
import torch

HERE = Path(os.environ["HERE"])
PROBES = torch.tensor([[1, 2, 0], [3, 39, 2**40], [0, 0, 7]])


class Model(torch.nn.Module):
    def __init__(self, outputs=1):
        super().__init__()
        self.items = monsoon.torch.Embedding(None, 4, padding_idx=0)
        self.bags = torch.nn.ModuleList([monsoon.torch.EmbeddingBag(None, 4)])
        self.norm = torch.nn.BatchNorm1d(8)
        self.head = torch.nn.Linear(8, outputs)
        self.register_buffer("scale", torch.rand(1).bfloat16())

    def forward(self, ids):
        pooled = torch.cat([self.items(ids).sum(1), self.bags[0](ids)], 1)
        return self.head(self.norm(pooled)) * self.scale


def train():
    model = Model()
    model, optimizer = monsoon.torch.prepare(model, torch.optim.Adagrad(model.parameters(), 0.1))
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randint(40, (16, 3))).sub(1).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        torch.save(model.eval()(PROBES), HERE / "predictions.pt")


def serve():
    reader = monsoon.Cluster(HERE / "scheduler" / "cluster.json").reader(1, timeout=180)
    model = monsoon.torch.serve(Model(), reader)
    assert torch.equal(model(PROBES), torch.load(HERE / "predictions.pt"))
    assert model.norm.num_batches_tracked == 10
    for wrong, cause in [
        (Model(2), "head.weight"),
        (torch.nn.Sequential(Model()), "0.items"),
        (torch.nn.Linear(2, 2).requires_grad_(False), 'no tensor "weight"'),
    ]:
        try:
            monsoon.torch.serve(wrong, reader)
        except monsoon.UsageError as error:
            assert cause in str(error), error
        else:
            raise AssertionError("another model was served")


globals()[sys.argv[1]]()
