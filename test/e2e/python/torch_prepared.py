"""The tasks of test_python_prepare.py's jobs."""

import json
import math
import os
import random
import signal
import time

import monsoon
import monsoon.torch as served
import torch
from checks import HERE, is_first_time, main, raises, reach, record, wait_for
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torch_models import Awkward, assert_same, batch

RANK, WORKERS = served.rank(), served.workers()


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 82

    def __getitem__(self, index):
        inputs = torch.randn(6, generator=torch.Generator().manual_seed(index))
        return inputs + 0.1 * torch.randn(6) + 0.1 * random.random(), inputs[:3].argmax()


def exact():
    """Everything that could differ in a replacement. 21 batches do not fill the last round."""
    torch.manual_seed(0)
    random.seed(0)
    layers = nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.ReLU(), nn.Linear(32, 3)
    model = nn.Sequential(*layers)
    matrices = optim.Muon([layers[0].weight], 0.02)
    rest = optim.AdamW(list(model.parameters())[1:], 0.01)
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=RANK % 2)
    cosine = lr_scheduler.CosineAnnealingLR(rest, 4 * len(loader))
    halving = lr_scheduler.StepLR(matrices, 1, 0.5)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=5)
    model, matrices, rest, loader, cosine = served.prepare(model, matrices, rest, loader, cosine)
    for epoch in range(4):
        for index, (inputs, labels) in enumerate(loader):
            reach(epoch, index)
            model.zero_grad()
            scaler.scale(nn.functional.cross_entropy(model(inputs), labels)).backward()
            scaler.step(matrices)
            scaler.step(rest)
            scaler.update()
            cosine.step()
        reach(epoch, "end")
        halving.step()
        if RANK == 0:
            torch.save(model.state_dict(), HERE / f"epoch {epoch}")
    served.barrier()
    assert rest.param_groups[0]["lr"] < 1e-9 and matrices.param_groups[0]["lr"] == 0.02 / 16
    if served.is_main():
        saved = [torch.load(HERE / f"epoch {epoch}") for epoch in range(4)] + [model.state_dict()]
        record("model", [{name: x.tolist() for name, x in each.items()} for each in saved])


class Numbers(IterableDataset):
    def __iter__(self):
        yield from torch.randperm(47).tolist()


def counted():
    """Every sample adds the same to its weight, so the weights show how often each was learned."""
    is_sync = os.environ["MONSOON_CONSISTENCY"] == "sync"
    options = json.loads(os.environ.get("OPTIONS", "{}"))
    counts, other = nn.Parameter(torch.zeros(48)), nn.Parameter(torch.zeros(48))

    class Mine(optim.SGD):
        pass

    optimizers = optim.SGD([counts], 1, maximize=True), Mine([other], 1, maximize=True)
    idle = optim.SGD([nn.Parameter(torch.zeros(1))], 1)
    schedule = lr_scheduler.LambdaLR(idle, lambda step: step + 1)
    sized = DataLoader(range(48), 2, shuffle=True, num_workers=2 * (RANK == 0))
    given = DataLoader(range(7), 2), DataLoader(Numbers(), 2), sized
    held_out, *loaders, _, _, _, _ = served.prepare(*given, *optimizers, idle, schedule, **options)
    window = options.get("accumulation", 1)
    for epoch, loader in enumerate(loaders * 2):
        assert len(next(iter(loader))) == 2
        for index, ids in enumerate(loader):
            reach(epoch, index)
            record("batches", epoch, ids.tolist(), idle.param_groups[0]["lr"], torch.rand(1).item())
            (counts[ids].sum() + other[ids].sum()).backward()
            if (index + 1) % window == 0:
                for each in (*optimizers, idle):
                    each.step()
                    each.zero_grad()
                schedule.step()
        with torch.no_grad():
            seen = served.all_gather([each for ids in held_out for each in ids.tolist()])
        assert sorted(x for each in seen.values() for x in each) == list(range(7)), seen
    served.barrier()
    expected = torch.tensor([4.0] * 47 + [2]) / (WORKERS if is_sync else 1)
    torch.testing.assert_close([counts.data, other.data], [expected] * 2)
    assert idle.param_groups[0]["lr"] == 96 // window + 1, idle.param_groups


def together():
    """Collectives, frozen weights, an early stop and a replacement that loads a save."""
    assert served.all_gather(RANK) in ({0: 0, 1: 1}, {RANK: RANK})
    is_replacement = (HERE / "saved").exists()
    torch.manual_seed(0 if is_replacement else RANK)
    model = nn.Sequential(nn.Linear(1100, 1100).requires_grad_(False), nn.Linear(1100, 1))
    optimizer, first = optim.Adam(model.parameters()), 0
    if is_replacement:
        first, state = torch.load(HERE / "saved")
        optimizer.load_state_dict(state)
    loader = DataLoader(torch.ones(20, 1100), 2)
    model, optimizer, loader = served.prepare(model, optimizer, loader)
    assert not any(each.name == "0.weight" for each in served._job.worker.session._tensors)
    if not is_replacement:
        assert len(set(served.all_gather(model[0].weight.sum().item()).values())) == 1
        large = torch.arange(1_500_000 if os.environ["MONSOON_CONSISTENCY"] != "sync" else 50_000)
        assert torch.equal(served.broadcast(large * RANK, 1), large)
        assert served.all_reduce(torch.tensor([RANK + 1.0]), "mean").item() == 1.5
        assert served.all_reduce(RANK, "max") == 1 and served.broadcast(RANK) == 0
    for epoch in range(first, 100):
        for index, inputs in enumerate(loader):
            if epoch == 2 and RANK == 1 and is_first_time("killed"):
                wait_for("saved")
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            if epoch == 0 and index == 1:
                break
        if RANK == 0 and epoch == 1:
            torch.save((2, optimizer.state_dict()), HERE / "saving")
            os.rename(HERE / "saving", HERE / "saved")
        if served.broadcast(epoch == 4):
            break
    served.barrier()
    steps = optimizer.state_dict()["state"][2]["step"].item()
    assert steps in ((22,) if os.environ["MONSOON_CONSISTENCY"] == "sync" else (42, 43, 44)), steps
    model[0].requires_grad_(True)
    model(torch.ones(1100)).sum().backward()
    with raises(monsoon.UsageError, "freeze it after"):
        optimizer.step()


def by_hand():
    """No optimizer."""
    torch.manual_seed(RANK)
    model = nn.Embedding(12, 1)
    model, loader = served.prepare(model, DataLoader(range(12), shuffle=True))
    for _ in range(3):
        for ids in loader:
            model.zero_grad()
            model(ids).sum().backward()
            model.weight.data += model.weight.grad
    served.barrier()
    torch.manual_seed(0)
    moved = 3 / (WORKERS if os.environ["MONSOON_CONSISTENCY"] == "sync" else 1)
    torch.testing.assert_close(model.weight, nn.Embedding(12, 1).weight + moved)


def walks_out():
    """Rank 1 exits with a batch in hand. The rest of its batches go to rank 0."""
    weight = nn.Parameter(torch.zeros(1))
    optimizer, loader = served.prepare(optim.SGD([weight]), DataLoader(range(11)))
    for epoch in range(2):
        for index, ids in enumerate(loader):
            if RANK == 1 and index == 2:
                return
            weight.sum().backward()
            optimizer.step()
            record("batches", epoch, ids.item())


def loads_only_weights():
    model, first = nn.Linear(1, 1), 0
    if (HERE / "saved").exists():
        first, state = torch.load(HERE / "saved")
        model.load_state_dict(state)
    _, optimizer, loader = served.prepare(model, optim.SGD(model.parameters()), DataLoader([1.0]))
    for epoch in range(first, 5):
        for inputs in loader:
            reach(epoch, 0)
            model(inputs.float()).sum().backward()
            optimizer.step()
        torch.save((epoch + 1, model.state_dict()), HERE / "saved")


def unshared_order():
    data = range(40)
    sampler = torch.utils.data.DistributedSampler(data, WORKERS, RANK)
    weight = nn.Parameter(torch.zeros(1))
    optimizer, loader = served.prepare(optim.SGD([weight]), DataLoader(data, sampler=sampler))
    for _ in loader:
        weight.sum().backward()
        optimizer.step()


def exported():
    """The test passes the folder of `monsoon export` to a second run, which is no job."""
    import safetensors.torch

    model = Awkward(seed=RANK)
    model.norm = model.norm_again = nn.BatchNorm1d(3)
    model.narrow = nn.Linear(3, 1).bfloat16()
    model.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
    model.register_buffer("salt", torch.tensor([2**40 + 1]))
    model.register_buffer("half_sum", torch.zeros(1, dtype=torch.bfloat16))
    if "EXPORTED" in os.environ:
        model.load_state_dict(safetensors.torch.load_file(os.environ["EXPORTED"]))
        return assert_same(model, torch.load(HERE / "final"), 0)
    optimizer, options = optim.AdamW(model.parameters()), json.loads(os.environ["OPTIONS"])
    model, optimizer, loader = served.prepare(model, optimizer, DataLoader(range(9)), **options)
    for step in loader:
        optimizer.zero_grad()
        scores = model.norm(model(batch(int(step))[0]))
        model.narrow(scores.bfloat16()).square().sum().backward()
        model.half_sum += 1
        optimizer.step()
    model.first.bias.data.mul_(0.5)
    model.flags[1] = True
    if served.is_main():
        torch.save(model.state_dict(), HERE / "final")


def charted():
    """The loss is 3 at each step, which the script scales and never logs."""
    weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    loader = DataLoader(range(8), collate_fn=lambda _: time.sleep(0.002))
    optimizer, loader = served.prepare(optim.SGD([weight], 0.25), loader, tensorboard="charts")
    for _ in loader:
        scaler.scale(0 * weight.sum() + 3).backward()
        scaler.step(optimizer)
        scaler.update()


def diverged():
    weight = nn.Parameter(torch.ones(1))
    optimizer = served.prepare(optim.SGD([weight]))
    for factor in (1, 1, math.nan):
        (weight * factor).sum().backward()
        optimizer.step()


main(globals())
