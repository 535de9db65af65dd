"""Keeps a scheduler that was sized for one process at the job's place in the data.

The script steps it once for each of its own steps. The steps for other workers' batches are taken
here, before the next batch.
"""

from __future__ import annotations

import copy
import functools
import math
import warnings
from typing import Any

import torch

_MARK_STEPS = 512
_PROOF_STEPS = 2

Numbers = list[dict[str, Any]]


def numbers_of(optimizer: torch.optim.Optimizer) -> Numbers:
    """Each group's rate and the like."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return float(value)
        if isinstance(value, tuple) and None not in (items := tuple(map(plain, value))):
            return items
        return value if type(value) in (int, float) or isinstance(value, float) else None

    return [
        {key: number for key, value in group.items() if (number := plain(value)) is not None}
        for group in optimizer.param_groups
    ]


def set_numbers(optimizer: torch.optim.Optimizer, numbers: Numbers) -> None:
    for group, own, wanted in zip(optimizer.param_groups, numbers_of(optimizer), numbers):
        for key, value in wanted.items():
            if own.get(key) != value and isinstance(group.get(key), torch.Tensor):
                group[key].fill_(value)
            elif own.get(key) != value:
                group[key] = value


def schedulers_made() -> int:
    """A count that rises when the script makes one, so that they need not be searched for often."""
    kind = torch.optim.lr_scheduler.LRScheduler
    if not hasattr(kind.__init__, "count"):
        theirs = kind.__init__

        @functools.wraps(theirs)
        def counted(*arguments: Any, **options: Any) -> None:
            vars(counted)["count"] += 1
            theirs(*arguments, **options)

        vars(counted)["count"] = 0
        kind.__init__ = counted
    return int(kind.__init__.count)


def is_scheduler(thing: object) -> bool:
    """Before PyTorch 2.2, ReduceLROnPlateau had no base class."""
    module = torch.optim.lr_scheduler
    return isinstance(thing, (module.LRScheduler, module.ReduceLROnPlateau))


def optimizer_of(scheduler: Any) -> Any:
    """Accelerate's wrapper stands for the optimizer that it holds."""
    optimizer = vars(scheduler).get("optimizer")
    return (
        optimizer.optimizer
        if type(optimizer).__name__ == "AcceleratedOptimizer" and optimizer
        else optimizer
    )


def _horizon(scheduler: Any) -> int | None:
    """The steps that a scheduler was sized for, if its rate would rise again past them."""
    fields = vars(scheduler)
    if isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR):
        last = _horizon(fields["_schedulers"][-1])
        return last and last + sum(fields["_milestones"][-1:])
    keywords = getattr(fields.get("lr_lambdas", [None])[0], "keywords", {})  # transformers'
    steps = fields.get("T_max") or fields.get("total_steps") or keywords.get("num_training_steps")
    return int(steps) if steps and steps < math.inf else None


class Schedule:
    """One that was passed to `prepare` is taken to step with each batch until the script shows
    otherwise. Any other has to show that it does."""

    def __init__(self, scheduler: Any, is_passed: bool, period: int) -> None:
        self.scheduler, self.is_passed = scheduler, is_passed
        self.optimizer = optimizer_of(scheduler)
        self.is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self._is_per_step = not self.is_plateau
        self._proofs = 0
        self._period = period  # the batches for each of its steps
        self._origin: tuple[int, int] | None = None  # its count at some position
        self.first_position: int | None = None  # where it was made; -1 if that cannot be known
        self._marks: dict[int, tuple[Any, Numbers]] = {}
        # Since the optimizer's step before: the first position, our count then, and the batches.
        self._position, self._expected, self._batches = 0, self._count, 0
        self._added = 0  # the steps that were taken here and not by the script
        self._has_stepped = self._was_busy = False  # since then, and in this pass
        self.horizon = _horizon(scheduler)
        self.epoch_size: int | None = None
        self._own_count = self._count  # what it would be with only this script's steps
        self._goes_past = False
        self.held_batches = 0  # for which the job has been past the horizon

    @property
    def _count(self) -> int:
        scheduler = self.scheduler
        while not hasattr(scheduler, "last_epoch"):  # a ChainedScheduler
            scheduler = scheduler._schedulers[0]
        return int(scheduler.last_epoch)

    @property
    def follows(self) -> bool:
        return self._is_per_step and (self.is_passed or self._proofs >= _PROOF_STEPS)

    @property
    def is_guessed(self) -> bool:
        """Whether it follows only because it was passed."""
        return self.follows and not self._proofs

    @property
    def period(self) -> int | None:
        """The batches for each of its steps, 0 if it is left alone, or None until that is seen."""
        return 0 if not self._is_per_step else self._period if self._proofs else None

    def learn(self, period: int | None) -> None:
        """What another worker has seen."""
        if self.period is None and period:
            self._period, self._proofs = period, 1
        elif self.period is None and period == 0:
            self._leave_alone()

    @property
    def is_lost(self) -> bool:
        return self.follows and self._origin is not None and self._origin[1] < 0

    def _mark(self) -> None:
        state = copy.deepcopy(self.scheduler.state_dict())
        self._marks[self._count] = state, numbers_of(self.optimizer)

    def _move(self, count: int) -> None:
        count = max(count, min(self._marks))
        if count < self._count:
            state, numbers = self._marks[max(each for each in self._marks if each <= count)]
            self.scheduler.load_state_dict(copy.deepcopy(state))
            set_numbers(self.optimizer, numbers)
        if count > self._count:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the optimizer has not stepped between
                for _ in range(count - self._count):
                    self.scheduler.step()
                    if self._count % _MARK_STEPS == 0:
                        self._mark()

    def _hold(self, count: int, has_batch: bool) -> int:
        """A script that counts its own steps goes on after the job's have used the schedule up.
        One process would have stopped there, unless its own steps go past it too."""
        end = self.horizon
        self._goes_past |= not end or self._own_count > end
        if not end or self._goes_past or end == self.epoch_size or count == self._own_count:
            return count
        if count < end or not has_batch:
            return min(count, end)
        self.held_batches += 1
        if end - 1 not in self._marks:
            self._move(end - 1)
            self._mark()
        return end - 1  # the script's own step takes it to the end

    def _follow(self, has_batch: bool = True) -> None:
        if self.follows and self._origin and not self.is_lost:
            count, position = self._origin
            before = self._count
            self._move(self._hold(count + (self._position - position) // self._period, has_batch))
            self._added += self._count - before
        self._expected = self._count

    def _judge(self) -> None:
        """After a step of the optimizer, by what the script has done since."""
        moved = self._count - self._expected
        if moved > 0:
            self._own_count += moved
            period = max(self._batches // moved, 1)
            self._period = max(self._period, period) if self._proofs else period
            self._proofs += 1
            return
        self._leave_alone()

    def _leave_alone(self) -> None:
        if self._proofs < _PROOF_STEPS and self._added:
            self._move(self._count - self._added)
        self._is_per_step = False

    def reach(
        self, position: int, first_position: int, has_batch: bool = True, is_first: bool = False
    ) -> None:
        """Before a batch, which may be the first of a pass; or at the end of a pass."""
        is_between = not (self._proofs or self._batches or self._has_stepped)
        if self._is_per_step and is_between and self._count != self._expected:
            self._leave_alone()  # the script has stepped it, and there has been no batch
        if not self._is_per_step:
            return
        if self._origin is None:
            self._origin = self._count, first_position
            self._mark()
        if self._has_stepped:
            self._judge()
        is_idle = is_first and not self._was_busy
        self._was_busy = not is_first and (self._was_busy or self._has_stepped)
        if self._has_stepped or not self._batches or is_idle:
            self._position, self._batches, self._has_stepped = position, 0, False
            self._follow(has_batch)
        self._batches += has_batch

    def go_to(self, count: int) -> None:
        """For a framework that counts the job's steps itself, and so takes the scheduler over."""
        self._is_per_step = False
        if not self.is_plateau:
            if not self._marks:
                self._mark()
            self._move(count)

    def before_step(self) -> None:
        is_unproven = self._is_per_step and not self._proofs and not self._has_stepped
        if is_unproven and self._batches > self._period and self._count == self._expected:
            self._period = self._batches  # the script accumulates gradients
            self._follow()
        self._has_stepped = True

    def save(self) -> dict[str, Any]:
        names = "_is_per_step", "_proofs", "_period", "_origin", "_position", "_expected"
        own = {name: vars(self)[name] for name in (*names, "_added", "_has_stepped", "_was_busy")}
        own["_goes_past"] = self._goes_past
        return {"scheduler": self.scheduler.state_dict(), **own, "_batches": self._batches}

    def restore(self, saved: dict[str, Any], is_mid_batch: bool) -> None:
        """The optimizer's numbers must have been restored."""
        saved = copy.deepcopy(saved)
        self.scheduler.load_state_dict(saved.pop("scheduler"))
        vars(self).update(saved)
        if not (self._has_stepped or is_mid_batch):
            self._batches = 0
        self._marks = {}
        self._mark()
