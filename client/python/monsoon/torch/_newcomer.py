"""A usable optimizer state for a worker that joins a job with local steps.

The whole state would be twice the model, on a slow link. So one worker now and then gives the
servers only the count of steps, and each matrix's mean squares by row and by column, as Adafactor
keeps them. A newcomer begins with their product and no momentum. An optimizer whose state is not
known here begins afresh, with its rate raised over its first steps.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..session import Session
from . import _methods
from ._model import Model
from ._schedules import Numbers, numbers_of, set_numbers
from ._values import zeros

_SQUARES = "exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"
_FIRST_STEP, _ROUNDS_BETWEEN = 8, 8
_WARM_UP_STEPS = 16


def _sides(local: torch.Tensor) -> tuple[int, int]:
    rows = len(local) if local.dim() else 1
    return rows, local.numel() // rows


class Newcomer:
    """The tensor has, for each parameter, its steps and then its rows' and its columns' means."""

    def __init__(
        self, session: Session, model: Model, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self._places: dict[torch.Tensor, tuple[torch.optim.Optimizer, list[str], slice]] = {}
        held, size = set(model.held), 0
        for optimizer in optimizers:
            found = _methods.describe(optimizer)
            for group in optimizer.param_groups if found else ():
                names = list(found.kept(group)) if found else []
                for local in held.intersection(group["params"]) if set(names) & {*_SQUARES} else ():
                    self._places[local] = optimizer, names, slice(0)
        for local in model.held:  # whose order is the same on all workers
            if local in self._places:
                start, size = size, size + 1 + sum(_sides(local))
                self._places[local] = *self._places[local][:2], slice(start, size)
        self._remote = session.tensor(".optimizer summary", zeros(max(size, 1)), rule="copied")
        self._due = _FIRST_STEP
        self._warm_steps: dict[int, int] = {}  # by the optimizer's id
        self._numbers: Numbers | None = None

    def bind(self) -> None:
        self._weights = torch.from_numpy(self._remote.weights)
        self._gradient = torch.from_numpy(self._remote.gradient)

    def stage(self, steps: int, local_steps: int) -> list[int]:
        """Returns the tensors to give."""
        if steps < self._due or not self._places:
            return []
        self._due = steps + min(steps, _ROUNDS_BETWEEN * max(local_steps, _FIRST_STEP))
        self._gradient.zero_()
        for local, (optimizer, _, place) in self._places.items():
            state = optimizer.state.get(local, {})
            squares = next((state[name] for name in _SQUARES if name in state), None)
            if squares is not None and squares.layout is torch.strided:
                matrix = squares.reshape(_sides(local))
                means = [matrix.mean(axis, dtype=torch.float32).cpu() for axis in (1, 0)]
                count = torch.tensor([float(state["step"])], dtype=torch.float32, device="cpu")
                self._gradient[place] = torch.cat([count, *means])
        return [self._remote._index]

    def _restore(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether the job had a summary for it."""
        counts_there = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        has_any = False
        for local, (owner, names, place) in self._places.items():
            count, rows, columns = self._weights[place].split([1, *_sides(local)])
            if owner is not optimizer or not count:
                continue
            has_any, state = True, optimizer.state[local]
            rows, columns = rows.to(local.device), columns.to(local.device)
            squares = torch.outer(rows, columns / columns.mean().clamp_min(1e-37))
            for name in names:
                state[name] = torch.zeros_like(local)
                if name in _SQUARES:
                    state[name].copy_(squares.view(local.shape))
            state["step"] = count[0].to(local.device if counts_there else "cpu", copy=True)
        return has_any

    def before_step(self, optimizer: torch.optim.Optimizer, is_late: bool) -> None:
        """It `is_late` if the job had trained before this worker came."""
        if id(optimizer) not in self._warm_steps:
            is_fresh = not any(float(x.get("step", 1)) for x in optimizer.state.values() if x)
            is_fresh &= is_late and not isinstance(optimizer, torch.optim.SGD)
            is_cold = is_fresh and not self._restore(optimizer)
            self._warm_steps[id(optimizer)] = 0 if is_cold else _WARM_UP_STEPS
        if self._warm_steps[id(optimizer)] < _WARM_UP_STEPS:
            self._warm_steps[id(optimizer)] += 1
            share = self._warm_steps[id(optimizer)] / _WARM_UP_STEPS
            self._numbers = [{"lr": x["lr"]} if "lr" in x else {} for x in numbers_of(optimizer)]
            set_numbers(optimizer, [{k: v * share for k, v in x.items()} for x in self._numbers])

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._numbers is not None:
            set_numbers(optimizer, self._numbers)
            self._numbers = None
