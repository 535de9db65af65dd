"""The tasks of test_python_groups.py's jobs. Each process checks its own results."""

import copy
import json
import os
import signal

import monsoon.torch as served
import torch
from checks import KILLS, is_first_time, main, record, wait_for
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

RANK, WORKERS = served.rank(), served.workers()
OPTIONS = json.loads(os.environ.get("OPTIONS", "{}"))
IS_FOLLOWER = os.environ["MONSOON_MEMBER"] != "0"


def die_once():
    if is_first_time("killed"):
        os.kill(os.getpid(), signal.SIGKILL)


def blocks(loader):
    batches = list(loader)
    return [batches[first : first + WORKERS] for first in range(0, len(batches), WORKERS)]


def as_under_ddp():
    """Eleven batches for four processes: the last step has two from one group, and one from the
    other. Only rank 0 begins with the right weights."""

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
        optimizer = optim.AdamW(model.parameters(), 0.02)
        return model, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 33)

    def loss_of(model, inputs, labels):
        return nn.functional.cross_entropy(model(inputs), labels)

    inputs = torch.randn(44, 6, generator=torch.Generator().manual_seed(1))
    plain = DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), 4)
    model, optimizer, schedule = build(0)
    weights, norms, losses = [], [], []
    for block in blocks(plain) * 3:
        optimizer.zero_grad()
        (sum(loss_of(model, *each) for each in block) / len(block)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
        for _ in block:
            schedule.step()
        weights.append(copy.deepcopy(model.state_dict()))
        losses.append(sum(loss_of(model, *each).item() for each in plain))

    record("starts", RANK)
    model, optimizer, schedule = build(RANK)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
    model, optimizer, loader, schedule = served.prepare(model, optimizer, plain, schedule)
    for epoch in range(3):
        for batch in loader:
            step = served.iteration()
            if step == 4 and RANK == 3:
                die_once()
            scaler.scale(loss_of(model, *batch)).backward()
            scaler.unscale_(optimizer)
            torch.testing.assert_close(
                nn.utils.clip_grad_norm_(model.parameters(), 0.3), norms[step]
            )
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            torch.testing.assert_close(model.state_dict(), weights[step])
            record("steps", step, hash(tuple(model[0].weight.flatten().tolist())))
        with torch.inference_mode():
            total = served.all_reduce(sum(loss_of(model, *each).item() for each in loader))
        assert abs(total - losses[3 * epoch + 2]) < 1e-4, (epoch, total)
    served.barrier()
    assert schedule.last_epoch == 33
    assert served.all_gather(served.is_main()) == {0: True, 1: False, 2: False, 3: False}
    assert served.broadcast(torch.tensor(RANK), 3) == 3


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4, sparse=True)
        self.twice, self.norm = nn.Linear(4, 4), nn.SyncBatchNorm(4)
        self.rare, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 1).requires_grad_(False)

    def embed(self, ids):
        values = self.words(ids)
        for _ in range(2):
            values = checkpoint(self.twice, values, use_reentrant=True).tanh()
        return values

    def loss(self, normed, ids):
        return self.frozen(self.rare(normed) if ids[0] == 4 else normed).square().mean()


class Ids(IterableDataset):
    def __iter__(self):
        yield from range(20)


def awkward():
    """One group of three, on a stream of five batches whose length nobody knows."""

    def build(seed):
        torch.manual_seed(seed)
        model, line = Awkward(), nn.Linear(1, 1)
        dense = [each for each in model.parameters() if each is not model.words.weight]
        sparse = optim.SparseAdam([model.words.weight], 0.01)
        second_order = optim.LBFGS(line.parameters(), 0.1, max_iter=3)
        return model, line, sparse, optim.SGD(dense, 0.05, 0.9, weight_decay=0.1), second_order

    def fit(line, optimizer, batches):
        def closure():
            optimizer.zero_grad()
            errors = [(line(x[:, None] / 10) - x[:, None].cos()).square().mean() for x in batches]
            loss = sum(errors) / len(errors)
            loss.backward()
            return loss

        optimizer.step(closure)

    def step(model, optimizers, batches, norm):
        parts = norm(torch.cat([model.embed(each) for each in batches])).split(4)
        (sum(map(model.loss, parts, batches)) / len(batches)).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()

    plain = DataLoader(Ids(), 4)
    wanted, wanted_line, *optimizers, second_order = build(0)
    norm = nn.BatchNorm1d(4)
    norm._parameters, norm._buffers = wanted.norm._parameters, wanted.norm._buffers
    for block in blocks(plain) * 2:
        step(wanted, optimizers, block, norm)
        fit(wanted_line, second_order, block)

    model, line, *optimizers, second_order, loader = served.prepare(*build(RANK), plain)
    for _ in range(2):
        for ids in loader:
            step(model, optimizers, [ids], model.norm)
            fit(line, second_order, [ids])
    for found, expected in ((model, wanted), (line, wanted_line)):
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)

    with torch.no_grad():
        for rank in range(WORKERS):  # whoever evaluates alone has all the batches
            if rank == RANK:
                assert torch.cat(list(loader)).tolist() == list(range(20))
            served.barrier()
    if RANK == 2:
        raise KeyError("the last member's own")
    served.barrier()


def counted():
    """Every sample adds the same to its weight, so the weights show how often each was learned.
    The last of the 23 batches is alone in its step."""
    counts = nn.Parameter(torch.zeros(3, 46))
    optimizer = optim.SGD([counts], 1, maximize=True)
    idle = optim.SGD([nn.Parameter(torch.zeros(1))], 1)
    schedule = lr_scheduler.LambdaLR(idle, lambda step: step + 1)
    loader, held_out = DataLoader(range(46), 2, shuffle=True), DataLoader(range(13), 2)
    loader, held_out, *_ = served.prepare(loader, held_out, optimizer, idle, schedule, **OPTIONS)
    for epoch in range(3):
        for ids in loader:
            if epoch == 1 and IS_FOLLOWER and KILLS:
                die_once()
            rate = idle.param_groups[0]["lr"]
            counts[epoch, ids].sum().backward()
            for each in (optimizer, idle):
                each.step()
                each.zero_grad()
            schedule.step()
            record(
                "batches",
                epoch,
                ids.tolist(),
                rate,
                IS_FOLLOWER,
                hash(tuple(counts.flatten().tolist())),
            )
        with torch.no_grad():
            seen = served.all_gather([each for ids in held_out for each in ids.tolist()])
        assert sorted(x for each in seen.values() for x in each) == list(range(13)), seen
    served.barrier()
    assert idle.param_groups[0]["lr"] == 3 * 23 + 1
    record("counts", *counts.tolist())
    if "local_steps" in OPTIONS:
        wait_for("seen")


main(globals())
