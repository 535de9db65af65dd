"""A script for torchrun, which knows nothing of monsoon. It checks itself against one process."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, inputs in enumerate(loader):
        if "die" in sys.argv and step == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
assert (rank, size) == (dist.get_rank(), dist.get_world_size())
torch.manual_seed(0)
data, model, twin = torch.randn(40, 3), nn.Linear(3, 1), nn.Linear(3, 1)
twin.load_state_dict(model.state_dict())
sampler = DistributedSampler(data, shuffle=False)
train(nn.parallel.DistributedDataParallel(model), DataLoader(data, 4, sampler=sampler))
train(twin, DataLoader(data, 4 * size))
torch.testing.assert_close(model.state_dict(), twin.state_dict())
dist.barrier()
print(f"rank {rank} of {size} agrees", flush=True)
os._exit(0)  # Gloo's threads now and then abort the process while Python shuts down
