"""What a worker tells the dashboard with each push."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from ._values import as_bytes


class Figures:
    """The loss is the one that the script has given, if it ever has. Otherwise it is the sum of
    those that it has called backward() on."""

    def __init__(self, find_scalers: Callable[[], list[Any]]) -> None:
        self.samples, self.data_seconds = 0, 0.0
        self.backward_passes = 0  # so far
        self._loss: float | torch.Tensor | None = None
        self._is_given = False
        self._scalers = functools.cache(find_scalers)

    def set_loss(self, loss: float | torch.Tensor) -> None:
        """A tensor is read only with the push, so that nothing waits for a GPU until then."""
        self._loss = loss.detach().clone() if isinstance(loss, torch.Tensor) else float(loss)
        self._is_given = True

    def watch_backward(self) -> None:
        theirs = torch.autograd.backward

        @functools.wraps(theirs)
        def backward(tensors: Any, *arguments: Any, **options: Any) -> None:
            if torch._C._current_graph_task_id() < 0:  # and not a checkpoint's, within another
                self._see(tensors)
            theirs(tensors, *arguments, **options)

        torch.autograd.backward = torch.compiler.disable(backward)

    def _see(self, loss: Any) -> None:
        self.backward_passes += 1
        if self._is_given or not torch.is_tensor(loss) or loss.numel() != 1:
            return
        loss = loss.detach().reshape(()).to(torch.float32, copy=True)
        for scaler in self._scalers()[:1]:
            if scaler._scale is not None:
                loss /= scaler._scale.reshape(()).to(loss.device)
        self._loss = loss if self._loss is None else loss + torch.as_tensor(self._loss).to(loss)

    def take(self, reads_loss: bool = True) -> tuple[float | None, int, float]:
        loss, samples, seconds = self._loss, self.samples, self.data_seconds
        self._loss, self.samples, self.data_seconds = None, 0, 0.0
        if not reads_loss:
            return None, samples, seconds
        if isinstance(loss, torch.Tensor):
            (loss,) = struct.unpack("f", as_bytes([loss.float()])[0])
        return loss, samples, seconds
