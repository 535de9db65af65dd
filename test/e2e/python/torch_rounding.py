"""Tasks that record what comes back in bf16, and what is exact."""

import json
import sys
from pathlib import Path

import monsoon.torch
import torch

torch.set_num_threads(1)


def is_rounded(values):
    return bool(torch.equal(values, values.bfloat16().float()))


def prepared(**options):
    torch.manual_seed(0)
    model = torch.nn.Linear(300, 10, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = torch.utils.data.DataLoader(torch.randn(96, 300), batch_size=4)
    return monsoon.torch.prepare(model, optimizer, loader, codec="bf16", **options)


def weights():
    model, optimizer, loader = prepared(accumulation=1)
    seen = []
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if step % 2 == 0:
            seen.append(["step", is_rounded(model.weight)])
            if step % 4:
                torch.save(model, path := f"model-{monsoon.rank()}.pt")
                seen.append(["saved", is_rounded(torch.load(path, weights_only=False).weight)])
            else:
                seen.append(["saved", is_rounded(model.state_dict()["weight"])])
    seen.append(["epoch", is_rounded(model.weight)])
    record(seen, model)


def sums():
    model, optimizer, loader = prepared()
    seen = []
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        seen.append(["mean", is_rounded(model.weight.grad)])
        optimizer.step()
    seen.append(["epoch", is_rounded(model.weight)])
    record(seen, model)


def record(seen, model):
    found = {"seen": seen, "weights": model.weight.flatten().tolist()}
    Path(f"{monsoon.rank()}.json").write_text(json.dumps(found))


globals()[sys.argv[1]]()
