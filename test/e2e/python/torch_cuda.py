"""The path for CUDA tensors, on fake_cuda.py."""

import copy
import os

import monsoon.torch as served
import torch
from checks import main, reach, record
from fake_cuda import Gpu
from torch import nn, optim
from torch_models import Awkward, assert_same, loss_of

RANK, WORKERS = served.rank(), served.workers()


def resnet50():
    """Its 161 parameters and 159 buffers, with no arithmetic."""
    model, inputs = nn.ModuleList(), 64

    def add(inputs, outputs, side):
        shape = outputs, inputs, side, side
        model.extend([nn.ParameterList([torch.zeros(shape)]), nn.BatchNorm2d(outputs)])

    add(3, 64, 7)
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            for shape in ((inputs, width, 1), (width, width, 3), (width, 4 * width, 1)):
                add(*shape)
            if block == 0:
                add(inputs, 4 * width, 1)
            inputs = 4 * width
    return model.append(nn.Linear(inputs, 1000))


def counted():
    """Records the calls of the third step, in which every weight goes down by the mean rank + 1."""
    model = resnet50()
    with Gpu() as gpu:
        if "OVERLAP" in os.environ:
            optimizer = served.SGD(model.parameters(), 1, overlap=True)
        else:
            model, optimizer = served.prepare(model, optim.SGD(model.parameters(), 1))
        for _ in range(3):
            vars(served._job.worker)["_due_s"] = float("inf")  # no snapshot
            gpu.counts.clear()
            optimizer.zero_grad()
            for each in model.buffers():
                each.add_(1 + RANK)
            (sum(each.sum() for each in model.parameters()) * (1 + RANK)).backward()
            optimizer.step()
        record("counts", +gpu.counts)
        served.barrier()
    for layer in model[:-1:2]:
        assert (layer[0] == -3 * (1 + WORKERS) / 2).all()
    assert model[1].num_batches_tracked == 3


def trained():
    """With habits that spoil a copy which was made early, and perhaps the loss of a server."""

    def train(model, optimizers, parts):
        for step in range(12):
            model.zero_grad()
            if model is ours:
                reach(step)
            sum(loss_of(model, step, part) / len(parts) for part in parts).backward()
            if step % 4 == 1:
                model.first.weight.grad.data.clamp_(-0.001, 0.001)
            optimizers[0].step()
            if step % 4 == 2:  # it adds to gradients that the first optimizer has had
                loss_of(model, step + 1).backward()
            optimizers[1].step()
            if step % 4 == 3:
                model.transposed.data.mul_(0.9)

    def optimizers_of(model):
        parameters = list(model.parameters())
        return optim.SGD(parameters[:3], 0.1), optim.SGD(parameters[3:], 0.05)

    ours = Awkward()
    twin, parts = copy.deepcopy(ours), [slice(8 * each, 8 * each + 8) for each in range(WORKERS)]
    # With one worker, the servers take the steps of monsoon's own optimizers alone.
    with Gpu("REFUSES" in os.environ) as gpu:
        if WORKERS > 1:
            _, *optimizers = served.prepare(ours, *optimizers_of(ours))
        else:
            optimizers = served.SGD(ours.parameters(), 0.1), optim.SGD([torch.zeros(1)], 1)
        train(ours, optimizers, [parts[RANK]])
        served.barrier()
    plain = optim.SGD(twin.parameters(), 0.1), optim.SGD([torch.zeros(1)], 1)
    train(twin, optimizers_of(twin) if WORKERS > 1 else plain, parts)
    assert_same(ours, twin)
    record("counts", +gpu.counts)


main(globals())
