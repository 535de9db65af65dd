# mypy: disable-error-code="import-not-found, import-untyped"
"""Fits a line with DistributedDataParallel. Each task has its own part of the data.

monsoon submit --framework pytorch --workers 2 --files train_pytorch.py -- python train_pytorch.py
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed

STEPS = 100

torch.distributed.init_process_group("gloo")
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()

# A task sees only some of the inputs vary, so none could learn all the weights alone.
torch.manual_seed(rank)
inputs = torch.randn(256, 4) * (torch.arange(4) % size == rank)
targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0], [-4.0]])

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for step in range(STEPS):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    print(f"report:progress:{(step + 1) / STEPS}", file=sys.stderr)

weights = model.module.weight.flatten().tolist()
print(f"task {rank} of {size}: {weights}")
if rank == 0:
    Path("weights.json").write_text(json.dumps(weights))
torch.distributed.barrier()
torch.distributed.destroy_process_group()

# Gloo's threads outlive the group, and now and then abort the process while Python shuts down.
sys.stdout.flush()
os._exit(0)
