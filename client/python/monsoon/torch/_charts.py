"""A script's figures on the dashboard and in TensorBoard."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from . import _job
from .collectives import is_main


def log(**figures: float | torch.Tensor) -> None:
    """`loss` goes to the chart of the training loss, which is the mean of all the workers'. It
    takes the place of what backward() is called on. The others are charted as test results, and
    only the main worker's count."""
    if (worker := _job.worker) is None:
        return
    if (loss := figures.pop("loss", None)) is not None:
        worker.figures.set_loss(loss)
    if figures and is_main():
        values = {name: torch.as_tensor(x, device="cpu").detach() for name, x in figures.items()}
        worker.session.log({name: float(each) for name, each in values.items()})


def log_results(results: Mapping[str, Any]) -> None:
    """Whatever can be charted of what a framework logs."""
    usable = [
        (name, value)
        for name, value in results.items()
        if len(name.encode()) <= 100
        and (isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1))
    ]
    log(**{name: float(value) for name, value in usable[:32]})
