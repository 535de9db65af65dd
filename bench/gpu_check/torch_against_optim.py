"""Train with monsoon and with torch.optim alone, and fail if the weights part.

Both take each step from the same gradients or the same weights, so the tolerance is tight in every
precision. The device is kept behind the host, so a wait that the client lacks shows as a wrong
weight.
"""

import argparse
import json
import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import monsoon.torch
import torch
from torch import nn

STEPS, OVERFLOWING_STEP = 12, 5
TOLERANCE = 1e-5
SGD = ("SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01})
ADAMW = ("AdamW", {"lr": 0.001})


def make_delay(device: str) -> Callable[[], object]:
    """Queues some milliseconds of work for a GPU."""
    size = 4096 if device == "cuda" else 8
    square = torch.ones(size, size, dtype=torch.float32, device=device)
    return lambda: square @ square


def make_model(device: str, dtype: torch.dtype) -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 1000), nn.Tanh(), nn.Linear(1000, 500), nn.Tanh(), nn.Linear(500, 10)),
    )
    return model.to(device, dtype, memory_format=torch.channels_last)


def distance(weight: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Beyond what rounding to a narrower type accounts for."""
    rounding = 0 if weight.dtype == exact.dtype else exact.abs() * torch.finfo(weight.dtype).eps / 2
    return ((weight.float() - exact).abs() - rounding).max()


def dense(
    device: str,
    method: tuple[str, dict[str, float]],
    dtype: torch.dtype = torch.float32,
    autocast: torch.dtype | None = None,
    set_defaults: Callable[[], None] = lambda: None,
    clips: bool = False,
    **keywords: Any,
) -> float:
    """One of monsoon's optimizers. torch.optim steps float32 copies with the same gradients."""
    model, delay = make_model(device, dtype), make_delay(device)
    images = torch.randn(STEPS, 16, 3, 8, 8).to(device, dtype)
    labels = torch.randint(10, (STEPS, 16)).to(device)
    copies = [each.detach().float().clone() for each in model.parameters()]
    first = copies[-1].clone()
    name, settings = method
    reference = getattr(torch.optim, name)(copies, **settings)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=autocast == torch.float16)
    set_defaults()
    optimizer = getattr(monsoon.torch, name)(model.parameters(), **settings, **keywords)

    errors = []
    for step in range(STEPS):
        overflows = scaler.is_enabled() and step == OVERFLOWING_STEP
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = nn.functional.cross_entropy(model(images[step]).float(), labels[step])
        buffers = [each.float().clone() for each in model.buffers()]
        delay()
        scaler.scale(loss * (float("inf") if overflows else 1)).backward()
        if clips:  # after the backward pass has copied it
            model[4].weight.grad.data.clamp_(-1e-3, 1e-3)
        for copy, weight in zip(copies, model.parameters()):
            copy.grad = weight.grad.float() / scaler.get_scale()
        delay()
        scaler.step(optimizer)
        scaler.update()
        with torch.no_grad():
            now = [each.clone() for each in (*model.parameters(), *model.buffers())]
            if not overflows:
                reference.step()
            errors += [
                distance(each.float(), old) for each, old in zip(now[len(copies) :], buffers)
            ]
            errors += [distance(each, copy) for each, copy in zip(now, copies)]
    optimizer.close()
    if not (copies[-1] - first).abs().max() > 100 * TOLERANCE:
        sys.exit("the weights have hardly moved")
    return float(torch.stack(errors).max())


def prepared(device: str, autocast: torch.dtype | None = None) -> float:
    """A worker of a job. A twin takes each step from the same weights, on every worker's batch."""
    torch.backends.cudnn.deterministic = True
    model, delay = make_model(device, torch.float32), make_delay(device)
    twin, workers, rank = deepcopy(model), monsoon.torch.workers(), monsoon.torch.rank()
    images = torch.randn(STEPS, workers, 16, 3, 8, 8).to(device)
    labels = torch.randint(10, (STEPS, workers, 16)).to(device)
    optimizer, reference = (torch.optim.SGD(each.parameters(), **SGD[1]) for each in (model, twin))
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=autocast == torch.float16)
    model, optimizer = monsoon.torch.prepare(model, optimizer)

    def loss_of(module: nn.Module, step: int, worker: int) -> torch.Tensor:
        with torch.autocast(device, autocast, enabled=autocast is not None):
            scores = module(images[step, worker]).float()
        return scaler.scale(nn.functional.cross_entropy(scores, labels[step, worker]))

    errors = []
    for step in range(STEPS):
        overflows = scaler.is_enabled() and step == OVERFLOWING_STEP
        reference.zero_grad()
        for worker in range(workers):
            loss_of(twin, step, worker).backward()
        for weight in twin.parameters():
            weight.grad /= workers * scaler.get_scale()
        if not overflows:
            reference.step()

        optimizer.zero_grad()
        loss = loss_of(model, step, rank)
        delay()
        (loss * (float("inf") if overflows and rank == 0 else 1)).backward()
        delay()
        scaler.step(optimizer)
        scaler.update()
        with torch.no_grad():
            for weight, exact in zip(model.parameters(), twin.parameters()):
                errors.append(distance(weight, exact))
                exact.copy_(weight)
    return float(torch.stack(errors).max())


def tables(device: str) -> float:
    """Here two models are trained side by side, since the rows' gradients do not show."""
    rows, head = torch.randn(300, 16), torch.randn(16).to(device)
    ids, delay = torch.randint(len(rows), (STEPS, 32, 4)).to(device), make_delay(device)
    results = []
    for layers, optimizers in ((nn, torch.optim), (monsoon.torch, monsoon.torch)):
        single = layers.Embedding.from_pretrained(rows.clone(), freeze=False)
        bag = layers.EmbeddingBag.from_pretrained(rows.clone(), freeze=False, mode="mean")
        weights = nn.ParameterList([head.clone()])
        model = nn.ModuleList([single, bag, weights]).to(device)
        optimizer = optimizers.SGD(model.parameters(), lr=0.1)
        for batch in ids:
            optimizer.zero_grad()
            loss = ((single(batch[:, 0]) + bag(batch)).tanh() @ weights[0]).square().mean()
            delay()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            every = torch.arange(len(rows), device=device)
            results.append(torch.cat([single(every), bag(every[:, None]), weights[0][None]]))
    optimizer.close()
    return float(distance(*results))


def on_own_stream(device: str) -> float:
    module = torch.get_device_module(device)
    with module.stream(module.Stream()):
        return dense(device, SGD, overlap=True)


CASES: dict[str, Callable[[str], float]] = {
    "sync": prepared,
    "sync-autocast": lambda device: prepared(device, torch.bfloat16),
    "sync-GradScaler": lambda device: prepared(device, torch.float16),
    "async": prepared,
    "group": prepared,
    "groups-GradScaler": lambda device: prepared(device, torch.float16),
    "float32": lambda device: dense(device, SGD),
    "overlap": lambda device: dense(device, ADAMW, overlap=True),
    "autocast": lambda device: dense(device, ADAMW, autocast=torch.bfloat16),
    "bf16-weights": lambda device: dense(device, SGD, dtype=torch.bfloat16),
    "GradScaler": lambda device: dense(device, SGD, autocast=torch.float16),
    "tables": tables,
    "own-stream": on_own_stream,
    "clipped": lambda device: dense(device, SGD, clips=True),
    "default-dtype": lambda device: dense(
        device, SGD, set_defaults=lambda: torch.set_default_dtype(torch.bfloat16)
    ),
    "default-device": lambda device: dense(
        device, SGD, set_defaults=lambda: torch.set_default_device(device)
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    torch.manual_seed(1)
    error = CASES[args.case](args.device)
    if not error <= TOLERANCE:
        sys.exit(f"a weight is {error:.3g} away from torch.optim's")
    if monsoon.torch.rank() == 0:
        print(json.dumps({"error": error}))


if __name__ == "__main__":
    main()
