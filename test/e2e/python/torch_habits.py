"""Draws small models and everyday habits, and trains each beside torch.optim or real DDP."""

import contextlib
import copy
import os
import random
import warnings

import monsoon.torch
import torch
from checks import HERE, main
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

RANK, WORKERS = monsoon.torch.rank(), monsoon.torch.workers()
SEEDS = range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("FIRST_SEED", 0)) + 24)
EPOCHS, BATCHES = 2, 8
OPTIMIZERS = [
    lambda given: optim.SGD(given, 0.05, momentum=0.9, weight_decay=0.01),
    lambda given: optim.AdamW(given, 0.01, eps=1e-4),
    lambda given: optim.Adam(given, 0.01, eps=1e-4, amsgrad=True),
    lambda given: optim.Adadelta(given),
    lambda given: optim.Adamax(given, eps=1e-4),
    lambda given: optim.RMSprop(given, 0.003, eps=1e-4, centered=True),
]
SCHEDULERS = [
    lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps),
    lambda optimizer, steps: lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], steps + 2, cycle_momentum=False
    ),
    lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)],
        [3],
    ),
]
HABITS = (
    "clip scale norm unused tied reentrant clamp swap closure second epochal no_sync keep_zeros"
)


class Net(nn.Module):
    def __init__(self, width, habits):
        super().__init__()
        self.habits = habits
        self.first, self.last = nn.Linear(5, width), nn.Linear(width, 3)
        self.norm = nn.BatchNorm1d(width) if "norm" in habits else nn.Identity()
        self.middle, self.again = nn.Linear(width, width), nn.Linear(width, width)
        self.rare = nn.Parameter(torch.zeros(3))
        if "tied" in habits:
            self.again.weight = self.middle.weight

    def forward(self, inputs):
        hidden = self.norm(self.first(inputs).tanh())
        if "reentrant" in self.habits:
            hidden = checkpoint(self.middle, hidden, use_reentrant=True)
        else:
            hidden = self.middle(hidden)
        scores = self.last(self.again(hidden.tanh()).tanh())
        return scores + self.rare if "unused" not in self.habits or inputs[0, 0] > 0.5 else scores


class Script:
    def __init__(self, seed, first_weights):
        draw = random.Random(seed)
        self.habits = {each for each in HABITS.split() if draw.random() < 0.35}
        if "reentrant" in self.habits:  # DDP cannot have these with it
            self.habits -= {"unused", "tied"}
        self.window = draw.choice([1, 1, 2])
        torch.manual_seed(seed + 1000 * first_weights)
        self.model = Net(draw.choice([1, 4, 70]), self.habits)
        parameters = list(self.model.parameters())
        parts = [parameters[:3], parameters[3:]] if "second" in self.habits else [parameters]
        self.optimizers = [draw.choice(OPTIMIZERS)(part) for part in parts]
        steps = EPOCHS * BATCHES // self.window
        self.scheduler = draw.choice(SCHEDULERS)(self.optimizers[0], steps)
        generator = torch.Generator().manual_seed(seed)
        inputs = torch.randn(6 * BATCHES, 5, generator=generator)
        data = TensorDataset(inputs, inputs[:, :3].argmax(1))
        self.loader = DataLoader(data, 6, shuffle=draw.random() < 0.7, generator=generator)

    def train(self, model, batches, no_sync, schedule_steps):
        habits = self.habits
        scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=3, enabled="scale" in habits)
        for _ in range(EPOCHS):
            for index, (inputs, labels) in enumerate(batches()):
                is_last = (index + 1) % self.window == 0

                def backward(inputs=inputs, labels=labels):
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                    scaler.scale(loss).backward()
                    return loss

                if "closure" in habits and is_last and not habits & {"scale", "second"}:
                    self.optimizers[0].step(backward)
                else:
                    is_quiet = "no_sync" in habits and not is_last
                    with no_sync() if is_quiet else contextlib.nullcontext():
                        backward()
                    if not is_last:
                        continue
                    self.step(scaler)
                self.model.zero_grad(set_to_none="keep_zeros" not in habits)
                for _ in range(0 if "epochal" in habits else schedule_steps):
                    self.scheduler.step()
                self.edit()
            if "epochal" in habits:
                self.scheduler.step()

    def step(self, scaler):
        if "clip" in self.habits:
            for optimizer in self.optimizers:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        for optimizer in self.optimizers:
            scaler.step(optimizer)
        scaler.update()

    def edit(self):
        if "clamp" in self.habits:
            self.model.last.weight.data.clamp_(-0.2, 0.2)
        if "swap" in self.habits and RANK == 0:
            kept = copy.deepcopy(self.model.state_dict())
            self.model.load_state_dict({name: 0 * each for name, each in kept.items()})
            self.model.load_state_dict(kept)


def compare():
    warnings.simplefilter("ignore")
    if WORKERS > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", f"file://{HERE}/group", rank=RANK, world_size=WORKERS
        )
    scripts = [Script(seed, RANK) for seed in SEEDS]
    things = [(x.model, *x.optimizers, x.scheduler) for x in scripts]
    prepared = monsoon.torch.prepare(*[x.loader for x in scripts], *sum(things, ()))
    for seed, ours, loader in zip(SEEDS, scripts, prepared):
        twin = Script(seed, 0)
        if WORKERS > 1:
            ddp = nn.parallel.DistributedDataParallel(
                twin.model, find_unused_parameters="unused" in twin.habits
            )
            twin.train(ddp, lambda t=twin: list(t.loader)[RANK::WORKERS], ddp.no_sync, WORKERS)
        else:
            twin.train(twin.model, twin.loader.__iter__, contextlib.nullcontext, 1)
        ours.train(ours.model, loader.__iter__, monsoon.torch.no_sync, 1)
        found, expected = (dict(x.model.named_parameters()) for x in (ours, twin))
        if RANK == 0:  # DDP's other ranks get its buffers only before a forward pass
            found, expected = ours.model.state_dict(), twin.model.state_dict()
        torch.testing.assert_close(
            [found, ours.scheduler.get_last_lr()],
            [expected, twin.scheduler.get_last_lr()],
            rtol=0,
            atol=1e-5 if WORKERS > 1 else 0,
            msg=lambda text, seed=seed, twin=twin: f"seed {seed} {twin.habits}: {text}",
        )


main(globals())
