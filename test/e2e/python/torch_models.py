"""A model with every awkward kind of parameter, and what the PyTorch checks share."""

import torch
from torch import nn


class Awkward(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.first, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
        self.tied.weight = self.first.weight
        self.transposed = nn.Parameter(torch.randn(3, 16).t() / 4)
        self.scalar, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(0))
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.unused, self.sometimes = nn.Linear(2, 2), nn.Parameter(torch.zeros(3))

    def groups(self):
        others = [each for name, each in self.named_parameters() if "bias" not in name]
        biases = [each for name, each in self.named_parameters() if "bias" in name]
        return [{"params": others}, {"params": biases, "weight_decay": 0, "lr": 0.003}]

    def forward(self, images, step=0):
        hidden = self.first(self.convolution(images).tanh().flatten(1)).tanh()
        scores = self.frozen(self.tied(hidden)).tanh() @ self.transposed * self.scalar
        return scores + self.sometimes if step % 3 == 1 else scores


def batch(step, size=16):
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(size, 2, 4, 4, generator=generator)
    return images, images.flatten(1)[:, :3].argmax(1)


def loss_of(model, step, part=slice(None)):
    images, labels = batch(step)
    return nn.functional.cross_entropy(model(images[part], step), labels[part])


def train(model, optimizer, steps, scheduler=None, part=slice(None)):
    for step in steps:
        optimizer.zero_grad(set_to_none=step % 4 != 3)
        loss_of(model, step, part).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same(ours, theirs, tolerance=1e-5):
    ours, theirs = (x.state_dict() if isinstance(x, nn.Module) else x for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


class Recommender(nn.Module):
    """With `layers` as torch.nn, its tables are small enough to be ordinary ones."""

    def __init__(self, layers):
        super().__init__()
        self.users = layers.Embedding(50, 4, padding_idx=0, sparse=True)
        self.items = layers.EmbeddingBag(60, 4, mode="sum", sparse=True)
        torch.manual_seed(0)
        self.head = nn.Linear(8, 1)

    def loss(self, step, part=slice(None)):
        users, items, weights = (each[part] for each in self.inputs(step))
        rows = torch.cat([self.users(users), self.items(items, per_sample_weights=weights)], 1)
        return (self.head(rows + self.users(users).mean(1, keepdim=True)) - 1).square().mean()

    @staticmethod
    def inputs(step):
        generator = torch.Generator().manual_seed(step)
        users = torch.randint([50, 3, 1][step % 3], (8,), generator=generator)
        items = torch.randint(60, (8, 3), generator=generator)
        return users, items, torch.rand(8, 3, generator=generator)

    def values(self):
        with torch.no_grad():
            items = self.items(torch.arange(60)[:, None])
            return [self.users(torch.arange(50)), items, *self.head.parameters()]

    def ordinary(self):
        twin = Recommender(nn)
        for target, values in zip(twin.parameters(), self.values()):
            target.data.copy_(values)
        return twin
