"""Scripts as people write them, with no thought for other workers or for replacements."""

import copy
import itertools
import os

import monsoon.torch as served
import torch
from checks import HERE, main, reach, record
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

RANK, WORKERS = served.rank(), served.workers()
IS_SYNC = os.environ["MONSOON_CONSISTENCY"] == "sync"


def counter(size):
    """Every sample adds 1 to its weight, or in sync mode its share of a round's mean."""
    model = nn.Embedding.from_pretrained(torch.zeros(size, 1), freeze=False)
    return model, optim.SGD(model.parameters(), 1, maximize=True)


def accumulates():
    """The last window of each epoch is short, and is stepped on after the loop."""
    model, optimizer = counter(50)
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(50), shuffle=True))
    for epoch in range(3):
        for index, ids in enumerate(loader):
            reach(epoch, index)
            model(ids).sum().backward()
            if (index + 1) % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    served.barrier()
    assert model.weight.flatten().tolist() == [3] * 50, model.weight.flatten()


def stops_early():
    """It reads the loop's variables after the loop, halves the weights after each epoch, keeps an
    average, and counts its patience by a metric that only the history can give a replacement."""
    model, optimizer = counter(24)
    average = copy.deepcopy(model).requires_grad_(False)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=2)
    model, average, optimizer, loader = served.prepare(
        model, average, optimizer, DataLoader(range(24), shuffle=True)
    )
    best, patience = None, 4
    for epoch in range(20):
        count = 0
        for index, ids in enumerate(loader):
            reach(epoch, index)
            optimizer.zero_grad()
            loss = model(ids).sum()
            loss.backward()
            optimizer.step()
            average.weight.lerp_(model.weight.detach(), 0.01)
            count += 1
        print(loss.item() / count)
        metric = served.all_reduce(model.weight.mean().item(), "mean")
        metric = served.broadcast(min(metric, 1.9 / (WORKERS if IS_SYNC else 1)))
        model.weight.data.mul_(0.5)
        plateau.step(metric)
        best, patience = (metric, 4) if best is None or metric > best else (best, patience - 1)
        if not patience:
            break
    expected = 0
    for rate in [1] * 8 + [0.5]:
        expected = (expected + rate / (WORKERS if IS_SYNC else 1)) / 2
    assert epoch == 8 and model.weight.flatten().tolist() == [expected] * 24, (epoch, model.weight)
    assert average.weight.mean() > expected / 2
    record("finished", RANK)


def counts_its_steps():
    """Its schedule is used up long before its own steps are. The first clamp is a large write."""
    weight = nn.Parameter(torch.full((8,), 0.9))
    optimizer = optim.SGD([weight], 0.01, maximize=True)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, 60, cycle_momentum=False)
    optimizer, loader, scheduler = served.prepare(optimizer, DataLoader(range(24)), scheduler)
    rates = []
    while len(rates) < 60:
        for _ in loader:
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
            scheduler.step()
            assert weight.abs().max() < 1, weight
            weight.data.clamp_(-0.1, 0.1)
            if len(rates) == 60:
                break
    falling = rates[rates.index(max(rates)) :]
    assert falling == sorted(falling, reverse=True) and rates[-1] < 1e-6, rates
    assert (weight > 0).all()


def stops_by_itself():
    """A replacement sees the same metric for each epoch that it passes over."""
    model, optimizer = counter(8)
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(8)))
    best = -1
    for epoch in range(5):
        for index, ids in enumerate(loader):
            reach(epoch, index)
            model(ids).sum().backward()
            optimizer.step()
        if model.weight.sum().item() <= best:
            break
        best = model.weight.sum().item()


def cycles():
    model, optimizer = counter(8)
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(8)))
    for step, ids in zip(range(20), itertools.cycle(loader)):
        reach(3, step - 12)
        model(ids).sum().backward()
        optimizer.step()


def keeps_its_own_average():
    model, optimizer = counter(8)
    average = copy.deepcopy(model)
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(8)))
    for epoch in range(5):
        for index, ids in enumerate(loader):
            reach(epoch, index)
            model(ids).sum().backward()
            optimizer.step()
            average.weight.data.lerp_(model.weight.data, 0.01)
    torch.save(model, HERE / "model")
    record("saved", RANK)
    torch.save({"average": average.state_dict()}, HERE / "average")


main(globals())
