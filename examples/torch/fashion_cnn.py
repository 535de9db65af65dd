"""A CNN on Fashion-MNIST. Only the call of prepare and the guard at the end are monsoon's.

python fashion_cnn.py
monsoon run --workers 2 --servers 2 --replicas 2 -- python fashion_cnn.py
"""

import argparse
import gzip
from pathlib import Path

import monsoon.torch
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def load(folder: Path, prefix: str) -> TensorDataset:
    def read(name: str, header_bytes: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header_bytes))

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return TensorDataset(images, read("labels-idx1", 8).long())


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)),
    ).to(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save", type=Path, help="a file for the trained state_dict")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model, data = make_model(), load(arguments.data, "train")
    loader = DataLoader(data, batch_size=64, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs + 0.4)
    model, optimizer, loader = monsoon.torch.prepare(model, optimizer, loader)

    for _ in range(arguments.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images / 255), labels).backward()
            optimizer.step()
        scheduler.step()

    if monsoon.torch.is_main():
        model.eval()
        images, labels = load(arguments.data, "t10k").tensors
        with torch.no_grad():
            guesses = torch.cat([model(part / 255).argmax(1) for part in images.split(500)])
        print(f"accuracy {(guesses == labels).float().mean():.4f}")
        if arguments.save:
            torch.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    main()
