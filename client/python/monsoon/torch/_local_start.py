"""How long the workers of a job with local steps take a mean after every step.

Workers that leave random weights on their own learn different things, which no mean can join. Steps
that are small beside the weights, as in fine-tuning, have no such effect, and need little start.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..session import Session, workers
from . import _methods
from ._schedules import Schedule
from ._values import Parameter
from ._worker import Options

# docs/guides/slow-links.md has the measurements behind these.
_STEPS = 500
_SHARE_OF_SCHEDULE = 0.4
_WATCHED_STEP = 32  # by which an optimizer's state has settled
_GENTLE_MOVE = 0.1  # of a weight's size, in a round at the top rate
_GUESSED_LOCAL_STEPS = 100
_NORMALIZING = "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "RMSprop", "Adafactor"


class Start:
    def __init__(
        self, session: Session, optimizers: Sequence[torch.optim.Optimizer], options: Options
    ) -> None:
        self._session, self._options = session, options
        self.steps = _STEPS if options.start_steps is None else options.start_steps
        self._is_open = options.start_steps is None  # to being shortened
        kinds = [_methods.namesake(each).__name__ for each in optimizers]
        self.are_steps_normalized = all(each in _NORMALIZING for each in kinds)
        self._groups = {
            x: group for each in optimizers for group in each.param_groups for x in group["params"]
        }
        self._moved = self._watched = 0.0

    def tell(self) -> None:
        if self.steps:
            bound = "up to " * self._is_open
            self._session.note(
                f"Local steps begin with {bound}{self.steps} steps that are each followed by a "
                "mean. start_steps= changes that"
            )

    def watch(self, step: int, parameters: Sequence[Parameter]) -> None:
        """Their gradient arrays have the model's values after one step."""
        if step != _WATCHED_STEP or not self._is_open:
            return
        given = self._options.local_steps
        for each in parameters:
            group = self._groups.get(each.local, {})
            rate = float(group.get("lr", 1))
            if len(each.shape) < 2 or not rate:
                continue
            top = max(rate, *(float(group.get(key, 0)) for key in ("initial_lr", "max_lr")))
            move = float((each.gradient - each.weights).norm()) * top / rate
            move *= _GUESSED_LOCAL_STEPS if given == "auto" else given
            self._moved += each.shape.numel() * move / max(move, float(each.weights.norm()), 1e-30)
            self._watched += each.shape.numel()

    def review(self, step: int, schedules: Sequence[Schedule]) -> bool:
        """After an exchange. Returns whether `steps` has changed."""
        if not self._is_open or step == 0:
            return False
        before = self.steps
        for each in schedules:
            if each.horizon and each.period and each.horizon != each.epoch_size:
                self.steps = min(self.steps, int(_SHARE_OF_SCHEDULE * each.horizon / workers()))
        if step >= _WATCHED_STEP:
            self._is_open = False
            if self._moved < _GENTLE_MOVE * self._watched:
                self.steps = 0
        return self.steps != before
