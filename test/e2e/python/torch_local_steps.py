"""Local steps. A sample adds to its own weight, by a share that depends on who else was alive."""

import collections
import json
import os
import signal

import monsoon.torch as served
import torch
from checks import HERE, is_first_time, main, reach, record, signal_that, wait_for
from torch import nn, optim
from torch.utils.data import DataLoader

RANK = served.rank()
LINK = {"local_steps": 4, "start_steps": 2, "outer_momentum": 0}
SIZE, EPOCHS = 96, 4


class Counter(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(shape))

    def forward(self, ids, labels=None):
        return {"loss": -self.counts[ids].sum()}

    def check(self):
        """After the last step, all have the same weights, and those have every sample."""
        served.barrier()
        assert self.counts.min() > 0.1, self.counts
        assert all(
            x == self.counts.tolist() for x in served.all_gather(self.counts.tolist()).values()
        )


def counted():
    """Rank 1 dies after the first epoch, in which rank 0 has taken a dozen steps of Adam."""
    is_newcomer = RANK == 1 and (HERE / "left").exists()
    model = Counter(EPOCHS, SIZE)
    nn.init.constant_(model.counts, -100 * is_newcomer)
    model.table = served.Embedding(None, 1, initializer="constant", initial_scale=0)
    model.other = nn.Parameter(torch.zeros(3, 2))
    plain, adam = optim.SGD([model.counts, model.table.weight], 1), optim.Adam([model.other])
    loader = DataLoader(range(SIZE), shuffle=True)
    # With no accumulation to find, no worker's first batch holds up the other.
    loader = served.prepare(model, plain, adam, loader, accumulation=1, **LINK)[3]
    for epoch in range(EPOCHS):
        for index, ids in enumerate(loader):
            reach(epoch, index)
            if (epoch, RANK) == (0, 1) and not is_newcomer:
                wait_for("a dozen")
            if (epoch, RANK) == (1, 0):
                wait_for("stepped")
            record("batches", epoch, ids.item())
            (model((epoch, ids))["loss"] - model.table(ids).sum() + model.other.sum()).backward()
            for each in (plain, adam):
                each.step()
                each.zero_grad()
            if (epoch, RANK, index) == (0, 0, 12):
                signal_that("a dozen")
            if is_newcomer and epoch == 1 and not (HERE / "stepped").exists():
                assert model.counts[0].min() > 0.1 and adam.state[model.other]["step"] > 8
                signal_that("stepped")
        if (epoch, RANK) == (0, 1) and is_first_time("left"):
            os.kill(os.getpid(), signal.SIGKILL)
    model.check()
    lines = (HERE / "batches").read_text().splitlines()
    for place, times in collections.Counter(tuple(json.loads(x)) for x in lines).items():
        assert model.counts[place] <= times + 1e-4
    assert model.table(torch.arange(SIZE)).flatten().tolist() == [EPOCHS] * SIZE
    signal_that("checked")


def trainer():
    import transformers
    from monsoon.transformers import Trainer

    model, data = Counter(SIZE), [{"ids": each, "labels": 0} for each in range(SIZE)]
    args = transformers.TrainingArguments(
        HERE / "saved",
        per_device_train_batch_size=1,
        num_train_epochs=2,
        learning_rate=1,
        optim="sgd",
        lr_scheduler_type="constant",
        save_steps=64,
        dataloader_pin_memory=False,
    )
    made = Trainer(model, args, None, data, **LINK)
    made.train()
    assert made.state.global_step == 2 * SIZE
    model.check()


def accelerator():
    from monsoon.accelerate import Accelerator

    made, model = Accelerator(gradient_accumulation_steps=2, **LINK), Counter(SIZE)
    model, optimizer, loader = made.prepare(
        model, optim.SGD(model.parameters(), 1), DataLoader(range(SIZE), shuffle=True)
    )
    for _ in range(2):
        for ids in loader:
            with made.accumulate(model):
                made.backward(model(ids)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    model.check()


def strategy():
    import lightning
    from monsoon.lightning import MonsoonStrategy

    class Module(lightning.LightningModule):
        def training_step(self, ids):
            return self.counter(ids)["loss"]

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), 1)

    model = Module()
    model.counter = Counter(SIZE)
    fitter = lightning.Trainer(
        strategy=MonsoonStrategy(**LINK),
        max_epochs=2,
        default_root_dir=HERE,
        enable_progress_bar=False,
    )
    fitter.fit(model, DataLoader(range(SIZE), shuffle=True))
    assert fitter.global_step == 2 * SIZE
    model.counter.check()


main(globals())
