"""A worker that trains a CNN on Fashion-MNIST. Rank 0 prints its accuracy and digest as JSON."""

import argparse
import gzip
import hashlib
import json
import time
from pathlib import Path

import monsoon.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PAUSED_STEP = 10


def load(folder: Path, part: str, count: int | None) -> TensorDataset:
    def read(kind: str, header_bytes: int) -> torch.Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{kind}.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)

    images, labels = read("images", 16).reshape(-1, 1, 28, 28), read("labels", 8).long()
    return TensorDataset(images[:count], labels[:count])


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


def pause(file: Path) -> None:
    file.touch()
    while file.exists():
        time.sleep(0.01)


def report(model: nn.Module, data: TensorDataset, device: str) -> None:
    images, labels = (each.to(device) for each in data.tensors)
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(part / 255).argmax(1) for part in images.split(500)])
    values = b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())
    accuracy = float((guesses == labels).float().mean())
    print(json.dumps({"accuracy": accuracy, "digest": hashlib.sha256(values).hexdigest()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--images", type=int, help="use only the first of each set")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--pause", type=Path, help="make this file early on, and wait until it goes"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True

    model, data = make_model().to(args.device), load(args.data, "train", args.images)
    print(f"rank {monsoon.torch.rank()} began on {next(model.parameters()).device}")
    loader = DataLoader(data, batch_size=64, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    model, optimizer, loader = monsoon.torch.prepare(model, optimizer, loader)
    monsoon.torch.barrier()  # or on a GPU, the first to start might do all the work
    steps = 0
    for _ in range(args.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            scores = model(images.to(args.device) / 255)
            nn.functional.cross_entropy(scores, labels.to(args.device)).backward()
            optimizer.step()
            steps += 1
            if args.pause and steps == PAUSED_STEP and monsoon.torch.rank() == 0:
                pause(args.pause)
    monsoon.torch.barrier()
    if monsoon.torch.rank() == 0:
        report(model, load(args.data, "test", args.images), args.device)


if __name__ == "__main__":
    main()
