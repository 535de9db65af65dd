# mypy: allow-subclassing-any
"""Predicts clicks from tables with ten million ids, which only the servers hold.

    monsoon run --workers 2 --servers 2 --replicas 2 -- python bench/clicks.py

The data is made up: each id has a hidden leaning and taste, and a few ids are far more common than
the rest. An event has a user, an item, and a bag of the user's earlier items.
"""

import argparse
from typing import Any

import monsoon.torch
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

USERS, ITEMS, HISTORY, WIDTH, BATCH = 8_000_000, 1_000_000, 3, 8, 2048
Events = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def hidden(ids: torch.Tensor, salt: float) -> torch.Tensor:
    return torch.sin(ids.double() * salt).float() * 2**0.5


def events(numbers: list[int]) -> Events:
    """The batch with this number, the same on any worker."""
    generator = torch.Generator().manual_seed(numbers[0])

    def draw(count: int, *shape: int) -> torch.Tensor:
        return (count ** torch.rand(*shape, generator=generator, dtype=torch.double)).long()

    users, items, history = draw(USERS, BATCH), draw(ITEMS, BATCH), draw(ITEMS, BATCH, HISTORY)
    score = hidden(users, 12.99) + hidden(items, 78.23) + hidden(history, 5.17).mean(1)
    score += hidden(users, 37.71) * hidden(items, 93.98)
    return users, items, history, torch.bernoulli(score.sigmoid(), generator=generator)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        options: dict[str, Any] = {"initial_scale": 0.05, "rows_in_state_dict": False}
        self.users = monsoon.torch.Embedding(USERS, WIDTH, **options)
        self.items = monsoon.torch.Embedding(ITEMS, WIDTH, **options)
        self.history = monsoon.torch.EmbeddingBag(ITEMS, WIDTH, **options)
        self.head = nn.Sequential(nn.Linear(4 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(
        self, users: torch.Tensor, items: torch.Tensor, history: torch.Tensor
    ) -> torch.Tensor:
        # These two travel while the first table is read.
        self.items.prefetch(items)
        self.history.prefetch(history)
        user, item = self.users(users), self.items(items)
        return self.head(torch.cat([user, item, user * item, self.history(history)], 1))[:, 0]


def area_under_curve(scores: torch.Tensor, clicks: torch.Tensor) -> float:
    ordered = clicks[scores.argsort()].numpy().astype(bool)
    return float(np.cumsum(~ordered)[ordered].mean() / np.sum(~ordered))


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains a recommender on made-up clicks, for python_faults.py."
    )
    parser.add_argument("--batches", type=int, default=1500)
    parser.add_argument("--export", metavar="PREFIX", help="writes the items' rows as .npy files")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Recommender()
    sampler = monsoon.torch.TicketSampler(arguments.batches, batch_size=1, epochs=1)
    loader = DataLoader(range(arguments.batches), batch_sampler=sampler, collate_fn=events)
    optimizer = monsoon.torch.Adagrad(model.parameters(), lr=0.05)

    for *inputs, clicks in loader:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(*inputs), clicks).backward()
        optimizer.step()

    if monsoon.torch.rank() == 0:
        unseen = [events([arguments.batches + number]) for number in range(25)]
        *inputs, clicks = map(torch.cat, zip(*unseen))
        with torch.no_grad():
            print(f"AUC {area_under_curve(model(*inputs), clicks):.4f}")
        if arguments.export:
            model.items.export(arguments.export)


if __name__ == "__main__":
    main()
