"""Scripts as people write them, with no thought for other workers or for replacements."""

import copy
import itertools
import json
import os
import signal

import monsoon.torch as served
import torch
from checks import HERE, is_first_time, main, reach, record, signal_that, wait_for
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
        reach(epoch, "end")
        optimizer.step()
        optimizer.zero_grad()
    served.barrier()
    assert model.weight.flatten().tolist() == [3] * 50, model.weight.flatten()


def changes_between_epochs():
    """Each epoch has its own rate and weight of the loss, ends with a short step, and is followed
    by a write to the weights and a shared evaluation."""
    options = json.loads(os.environ["OPTIONS"])
    model, optimizer = counter(22)
    idle = optim.SGD([nn.Parameter(torch.zeros(1))], 1)
    halving, counting = lr_scheduler.StepLR(optimizer, 1, 0.5), lr_scheduler.StepLR(idle, 1)
    loaders = DataLoader(range(22), shuffle=True), DataLoader(range(13), 2)
    loader, held_out, *_ = served.prepare(
        *loaders, model, optimizer, idle, halving, counting, **options
    )
    expected = 0
    for epoch in range(5):
        for index, ids in enumerate(loader):
            reach(epoch, index)
            ((epoch + 1) * model(ids).sum()).backward()
            if (index + 1) % 4 == 0 or index + 1 == len(loader):
                for each in (optimizer, idle):
                    each.step()
                    each.zero_grad()
                counting.step()
        halving.step()
        expected += (epoch + 1) / 2**epoch / (WORKERS if IS_SYNC else 1)
        if served.is_main():
            assert model.weight.flatten().tolist() == [expected] * 22, (epoch, model.weight)
        seen = torch.zeros(13)
        with torch.no_grad():
            for index, ids in enumerate(held_out):
                reach(epoch, "evaluation", index)
                seen[ids] += 1
        reach(epoch, "sum")
        assert served.all_reduce(seen).tolist() == [1] * 13
        if epoch == 1:
            model.weight.data.mul_(2)
            expected *= 2
    assert counting.last_epoch == 30 and served.iteration() == (15 if IS_SYNC else 30)


def fails_after_an_epoch():
    """With a table, the servers take the steps in sync mode too."""
    model, optimizer = counter(8)
    model.table = served.Embedding(None, 1)
    optimizer.add_param_group({"params": [model.table.weight]})
    loader = served.prepare(model, optimizer, DataLoader(range(8)))[2]
    for epoch in range(3):
        for ids in loader:
            optimizer.zero_grad()
            model(ids).sum().backward()
            optimizer.step()
        assert epoch != 1 or json.loads(os.environ["OPTIONS"])
    assert model.weight.flatten().tolist() == [1.5] * 8, model.weight


def keeps_the_length():
    model, optimizer = counter(9)
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(9)))
    last = len(loader) - 1
    for index, ids in enumerate(loader):
        model(ids).sum().backward()
        if (index + 1) % 4 == 0 or index == last:
            optimizer.step()
            optimizer.zero_grad()


def keeps_the_length_in_an_object():
    class Loop:
        def __init__(self, loader):
            self.sizes = {"train": len(loader)}

        def is_due(self, index):
            return (index + 1) % 4 == 0 or index == self.sizes["train"] - 1

    model, optimizer = counter(9)
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(9)))
    loop = Loop(loader)
    for index, ids in enumerate(loader):
        model(ids).sum().backward()
        if loop.is_due(index):
            optimizer.step()
            optimizer.zero_grad()


def averages():
    """Rank 0 updates its average too seldom to be of use. It is then lost, and its replacement
    may find that rank 1 has become the main worker."""
    model, optimizer = counter(24)
    average = copy.deepcopy(model).requires_grad_(False)
    loader = served.prepare(model, average, optimizer, DataLoader(range(24)), accumulation=1)[3]
    for epoch in range(3):
        for index, ids in enumerate(loader):
            if (RANK, epoch) == (0, 0):
                wait_for("most are done")
            if (RANK, epoch) == (0, 1) and is_first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            if (RANK, epoch) == (1, 1):
                wait_for("killed")
            if (epoch, index) == (2, 0):
                if served.is_main():
                    record("mains", RANK)
                signal_that(f"rank {RANK} has asked")
                wait_for(f"rank {1 - RANK} has asked")
            optimizer.zero_grad()
            model(ids).sum().backward()
            optimizer.step()
            average.weight.add_(1)
            if index == 15:
                signal_that("most are done")
        assert average.weight.min() >= 16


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
            if (epoch, index) == (7, 0):  # so both replacements come before the last epoch
                signal_that(f"rank {RANK} is back")
                wait_for(f"rank {1 - RANK} is back")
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
