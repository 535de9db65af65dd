"""Time a training step of ResNet-50 or GPT-2 small under bfloat16 autocast, and print JSON.

The batch is already on the device. Plain PyTorch has a fused optimizer, which `prepare` is given in
the ways "sync" and "async". The way "overlap" has one of monsoon's optimizers. With `--count`,
it counts a step's copies and waits instead, as PyTorch's profiler sees them.

The way "local" takes local steps, which need a job of two workers. The second leaves at once, so
the first has the device to itself, and still makes every exchange. Whole rounds are timed.
"""

import argparse
import json
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import monsoon.torch
import torch
from torch import nn

WARM_UP_STEPS, TIMED_S = 8, 4
LOCAL_STEPS, TIMED_ROUNDS = 16, 4
VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12


def normalized_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *(normalized_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(normalized_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            normalized_convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = normalized_convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.shortcut(x)).relu_()


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            *(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)),
            *(nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(*parts.unbind(), is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = nn.functional.embedding(ids, self.words) + self.places[: ids.shape[1]]
        return nn.functional.linear(self.blocks(x), self.words).flatten(0, 1)


@dataclass
class Workload:
    model: nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    optimizer: str
    settings: dict[str, float]


def resnet50(is_brief: bool) -> Workload:
    layers = [normalized_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, count, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(count):
            layers.append(Bottleneck(inputs, width, stride if block == 0 else 1))
            inputs = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    batch, side = (2, 64) if is_brief else (128, 224)
    return Workload(
        model.to(memory_format=torch.channels_last),
        torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last),
        torch.randint(1000, (batch,)),
        "SGD",
        {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4},
    )


def gpt2(is_brief: bool) -> Workload:
    ids = torch.randint(VOCABULARY, (1, 5) if is_brief else (8, CONTEXT + 1))
    return Workload(Gpt2(), ids[:, :-1], ids[:, 1:].flatten(), "AdamW", {"lr": 1e-4})


def make_optimizer(work: Workload, way: str, **keywords: Any) -> Any:
    parameters = work.model.parameters()
    if way == "overlap":
        return getattr(monsoon.torch, work.optimizer)(parameters, **work.settings, overlap=True)
    optimizer = getattr(torch.optim, work.optimizer)(parameters, **work.settings, fused=True)
    return (
        optimizer if way == "plain" else monsoon.torch.prepare(work.model, optimizer, **keywords)[1]
    )


def count_calls(step: Callable[[], None]) -> dict[str, int]:
    """The least of a few steps, since a sync worker now and then stores its whole state."""
    patterns = {
        "copies": "Memcpy (DtoH|HtoD)",
        "unpinned_copies": "Memcpy.*Pageable",
        "stream_waits": "cudaStreamSynchronize",
        "event_waits": "cudaEventSynchronize",
    }
    counts = []
    for _ in range(3):
        with torch.profiler.profile() as profile:
            step()
        names = [each.name for each in profile.events()]
        counts.append(
            {key: sum(bool(re.match(x, n)) for n in names) for key, x in patterns.items()}
        )
    return {key: min(each[key] for each in counts) for key in patterns}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet50", "gpt2"])
    parser.add_argument(
        "--way", choices=["plain", "sync", "async", "overlap", "local"], required=True
    )
    parser.add_argument("--codec", default="f32", help="of local steps")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--brief", action="store_true", help="a few steps on a tiny batch")
    parser.add_argument("--count", action="store_true", help="the copies and waits, not the time")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    work = (resnet50 if args.model == "resnet50" else gpt2)(args.brief)
    model = work.model.to(args.device)
    inputs, labels = work.inputs.to(args.device), work.labels.to(args.device)
    period = 2 if args.brief else LOCAL_STEPS
    rounds = {"local_steps": period, "start_steps": 0, "codec": args.codec}
    optimizer, losses = (
        make_optimizer(work, args.way, **(rounds if args.way == "local" else {})),
        [],
    )
    if args.way == "local" and monsoon.torch.rank():
        return

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    def seconds_each(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.get_device_module(args.device).synchronize()
        return (time.perf_counter() - start) / steps

    seconds_each(1 if args.brief else WARM_UP_STEPS)
    if args.count:
        print(json.dumps(count_calls(step)))
        return
    if args.way == "local" and not args.brief:
        seconds_each(2 * period)
        seconds = seconds_each(TIMED_ROUNDS * period)
    elif args.way == "local":
        seconds = seconds_each(period)
    else:
        seconds = seconds_each(1 if args.brief else max(5, int(TIMED_S / seconds_each(3))))
    first, last = float(losses[0]), float(losses[-1])
    if not math.isfinite(last) or last == first:
        sys.exit(f"the loss went from {first} to {last}, so the model is not training")
    parameters = sum(each.numel() for each in model.parameters())
    report = {"parameters": parameters, "batch": list(inputs.shape), "step_ms": 1000 * seconds}
    print(json.dumps({**report, "steps": len(losses), "losses": [first, last]}))


if __name__ == "__main__":
    main()
