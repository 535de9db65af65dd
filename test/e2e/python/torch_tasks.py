"""The tasks of test_python_torch.py's jobs. Each also runs torch.optim on the joined batch."""

import copy
import os
import signal

import monsoon
import monsoon.torch as served
import torch
from checks import is_first_time, main, raises, signal_that, wait_for
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torch_models import Awkward, Recommender, assert_same, loss_of, train

RANK = served.rank()
PART = slice(8 * RANK, 8 * RANK + 8)


def match(name, schedule, ours=(), **options):
    model, twin = Awkward(seed=RANK), Awkward()
    optimizer = getattr(served, name)(model.groups(), **options, **dict(ours))
    reference = getattr(torch.optim, name)(twin.groups(), **options)
    assert_same(model, twin, 0)
    train(model, optimizer, range(100), schedule(optimizer), PART)
    train(twin, reference, range(100), schedule(reference))
    assert_same(model, twin, 1e-4)
    assert (twin.first.weight - Awkward().first.weight).abs().max() > 0.02
    return model, optimizer, twin, reference


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=101)


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 120)


def sgd():
    model, optimizer, twin, reference = match("SGD", one_cycle, lr=0.1, weight_decay=0.01)
    with raises(monsoon.UsageError, "this is the second time"):
        served.Adam(nn.Linear(2, 2).parameters())
    with raises(monsoon.UsageError, "model="):
        optimizer.add_param_group({"params": [torch.zeros(3, requires_grad=True)]})

    # Rank 1's gradient overflows, so both skip the step, as under DDP. Then rank 0 goes on alone.
    for group in (*optimizer.param_groups, *reference.param_groups):
        group["lr"] = 0.1
    scaler = torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    scaler.scale(loss_of(model, 0, PART) * [1, torch.inf][RANK]).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    if RANK == 0:
        train(model, optimizer, range(1, 6), part=PART)
    served.barrier()
    train(twin, reference, range(1, 6), part=slice(8))
    assert_same(model, twin, 1e-4)


def adam():
    _, optimizer, _, reference = match("Adam", cosine, lr=0.01, weight_decay=0.01)
    if RANK == 1:
        assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"], 1e-4)


def adamw():
    match("AdamW", one_cycle, {"overlap": True}, lr=0.01)


def rmsprop():
    match("RMSprop", lambda optimizer: lr_scheduler.StepLR(optimizer, 30, 0.5), lr=0.003)


def adagrad():
    """With tables, BatchNorm and a checkpoint that is loaded after the optimizer is made."""
    served.barrier()
    model = nn.ModuleList([Awkward(seed=RANK), Recommender(served), nn.BatchNorm1d(2)])
    optimizer = served.Adagrad(model.parameters(), lr=0.05)
    model[0].load_state_dict(Awkward(seed=7).state_dict())
    twin = nn.ModuleList([Awkward(seed=7), model[1].ordinary(), nn.BatchNorm1d(2)])
    reference = torch.optim.Adagrad(twin.parameters(), lr=0.05)
    runs = (
        (model, optimizer, PART, slice(4 * RANK, 4 * RANK + 4)),
        (twin, reference, *[slice(16)] * 2),
    )
    for each, its_optimizer, part, users in runs:
        scheduler = cosine(its_optimizer)
        for step in range(100):
            its_optimizer.zero_grad()
            (loss_of(each[0], step, part) + each[1].loss(step, users)).backward()
            each[2](torch.arange(32.0).reshape(16, 2)[part])
            if each is model:
                model[1].items.prefetch(model[1].inputs(step + 1)[1][users])
            its_optimizer.step()
            scheduler.step()
    assert_same(model[0], twin[0], 1e-4)
    assert_same(model[1].values(), twin[1].values(), 1e-4)
    assert_same(model[2].running_mean, twin[2].running_mean, 1e-3)
    assert model[2].num_batches_tracked == 100


def local_steps():
    model, twins = Awkward(seed=RANK), [Awkward(), Awkward()]
    optimizer = served.SGD(model.parameters(), lr=0.1, momentum=0.9, local_steps=4)
    references = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in twins]
    train(model, optimizer, range(10), part=PART)
    served.barrier()
    for steps in (range(4), range(4, 8), range(8, 10)):
        for rank in range(2):
            train(twins[rank], references[rank], steps, part=slice(8 * rank, 8 * rank + 8))
        for one, other in zip(*(each.parameters() for each in twins)):
            one.data.copy_((one + other) / 2)
            other.data.copy_(one)
    assert_same(model, twins[0])


def sampled():
    """Rank 1 is killed in the second epoch. Each sample still counts once an epoch."""
    size, epochs = 203, 3
    sampler = served.TicketSampler(size, 5, epochs)
    loader = DataLoader(range(size), batch_sampler=sampler, num_workers=2 - 2 * RANK)
    counts = torch.zeros(size, requires_grad=True)
    optimizer = served.SGD([counts], lr=1, maximize=True)
    served.barrier()
    for epoch in range(epochs):
        for indexes in loader:
            if RANK == 1 and epoch == 1 and is_first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            counts[indexes].sum().backward()
            optimizer.step()
    served.barrier()
    # The last round of an epoch has one batch, and so is not halved.
    last = [sampler._batch(42 * epoch + 40) for epoch in range(epochs)]
    expected = (epochs + torch.bincount(torch.tensor(last).flatten(), minlength=size)) / 2
    if optimizer.iteration == 21 * epochs:
        assert_same(counts.detach(), expected, 0)
        signal_that("counted")


def as_ddp():
    """What a script with one of monsoon's own optimizers gets from sync mode."""
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.SyncBatchNorm(1, affine=False)])
    nn.init.zeros_(model[0].weight)
    model.register_buffer("salt", torch.tensor([2**40 + 1 + RANK]))
    model.register_buffer("bank", torch.zeros(1, dtype=torch.long))
    model.register_buffer("unsaved", torch.tensor([0.5 - RANK]), persistent=False)
    model.register_parameter("other", nn.Parameter(torch.zeros(1)))
    optimizer = served.SGD(model[0].parameters(), lr=1)
    assert (model.salt.item(), model.unsaved.item()) == (2**40 + 1, 0.5)

    model.bank.fill_((10, 90)[RANK])
    (model[0].weight * (10, -2)[RANK]).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert abs(model[0].weight.item() + 1) < 1e-5 and model.bank.item() == 10

    if RANK == 1:
        model[0].load_state_dict({"weight": torch.full((1, 1), 1000.0)})
    optimizer.zero_grad()
    (model[0].weight + model.other).sum().backward()
    optimizer.step()
    assert model[0].weight.item() == 999
    with raises(monsoon.UsageError, "prepare"):
        torch.optim.SGD([model.other]).step()

    inputs = (torch.tensor([[0.0], [2.0]]) + 10 * RANK).requires_grad_()
    whole, plain = torch.tensor([[0.0], [2], [10], [12]], requires_grad=True), nn.BatchNorm1d(1)
    outputs, expected = model[1](inputs), plain(whole)
    outputs.exp().sum().backward()
    expected.exp().sum().backward()
    rows = slice(2 * RANK, 2 * RANK + 2)
    assert_same([outputs, inputs.grad], [expected[rows], whole.grad[rows]])
    assert_same(model[1].running_var, plain.running_var)


def edits():
    """In async mode, with no recipe, every step and every write counts exactly once."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = served.SGD(model.parameters(), lr=1)
    served.barrier()
    for step in range(100):
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
        if RANK == 1 and step == 30:
            wait_for("swapped")
        if RANK == 1 and step == 60:
            signal_that("stepped")
        if RANK == 0 and step == 10:
            kept = copy.deepcopy(model.state_dict())
            model.load_state_dict({"weight": torch.ones(1, 1)})
            signal_that("swapped")
            wait_for("stepped")
            model.load_state_dict(kept)
        if step % 10 == 5:
            model.weight.data += 1000
    served.barrier()
    assert model.weight.item() == 20_000 - 200, model.weight


def same_batches():
    torch.manual_seed(1)
    model = nn.Linear(1, 1)
    optimizer = served.SGD(model.parameters(), lr=0.1)
    served.barrier()
    for step, ids in enumerate(DataLoader(range(1000), batch_size=2, shuffle=True)):
        if step == 5:
            served.barrier()
        model(ids[:, None] / 1000).sum().backward()
        optimizer.step()


def schedule_from_the_top():
    model = nn.Linear(1, 1)
    optimizer = served.SGD(model.parameters(), lr=0.1)
    scheduler = cosine(optimizer)
    for step in range(100):
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        scheduler.step()
        if step == 50 and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)


def replaced():
    """Rank 0 is killed. Its replacement loads the same checkpoint, which must undo nothing."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = served.SGD(model.parameters(), lr=1, maximize=True)
    model.load_state_dict({"weight": torch.tensor([[100.0]])})
    is_first = is_first_time("killed")
    for _ in range(optimizer.iteration, 20):
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
        if is_first and optimizer.iteration >= 10:
            os.kill(os.getpid(), signal.SIGKILL)
    assert 115 < model.weight.item() <= 120, model.weight


main(globals())
