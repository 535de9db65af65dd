"""A batch that changes nothing, for a script that cannot bear a pass with none.

Code after a loop often reads what the loop has set, as in `print(loss)`. But the epochs that a job
has finished have no batch for a replacement.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch

from . import _draws, _job
from ._model import parameters_of

if TYPE_CHECKING:
    from ._worker import Worker


def _stay(*_: object, **__: object) -> None:
    pass


class Rehearsal:
    """While it lasts, optimizers and schedulers do not step, and nothing travels."""

    def __init__(self, worker: Worker) -> None:
        buffers = [x for _, module in worker.model.modules for x in module.buffers(recurse=False)]
        self._tensors = [(each, each.detach().clone()) for each in (*worker.model.held, *buffers)]
        self._gradients = {
            each: each.grad for optimizer in worker.optimizers for each in parameters_of(optimizer)
        }
        for each in self._gradients:
            each.grad = None
        self._scalers = [(each, copy.deepcopy(each.state_dict())) for each in worker.scalers()]
        self._schedulers = [each.scheduler for each in worker.schedules]
        for scheduler in self._schedulers:
            vars(scheduler)["step"] = _stay
        self._draws, self._was_catching_up = _draws.capture(), _job.is_catching_up
        _job.set_catching_up(True)

    def disarm(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        """Before a step. Returns the closure that the optimizer is to get."""
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            closure = lambda: loss  # noqa: E731
        for each in parameters_of(optimizer):
            each.grad = None
        for key in {"grad_scale", "found_inf"} & vars(optimizer).keys():
            vars(optimizer)[key] = None
        return closure

    def end(self) -> None:
        for each, values in self._tensors:
            each.data.copy_(values)
        for each, gradient in self._gradients.items():
            each.grad = gradient
        for scaler, state in self._scalers:
            scaler.load_state_dict(state)
        for scheduler in self._schedulers:
            del vars(scheduler)["step"]
        _draws.put(self._draws)
        _job.set_catching_up(self._was_catching_up)
