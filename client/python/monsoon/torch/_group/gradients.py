"""Averages the members' gradients, a bucket at a time while the backward pass goes on.

Buckets leave in one order on all members, so one that waits for an unused parameter holds up the
rest until the pass ends. A gradient that comes again after its bucket has left, as under reentrant
checkpointing, is averaged in a second sweep.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _cuda
from .._gradients import kinds_of
from .tensors import Backends, buckets, flatten, plainly, unflatten, wait


class Report(NamedTuple):
    kinds: bytes  # for each parameter, 0 for no gradient, or 1 + its sparse axes
    late: set[int]  # the parameters for the second sweep


def combine(reports: Iterable[Report | None]) -> Report:
    given = [each for each in reports if each]
    kinds = bytes(1 if 1 in own else max(own) for own in zip(*(each.kinds for each in given)))
    return Report(kinds, {place for each in given for place in each.late})


class _Sum(NamedTuple):
    work: Any
    flat: torch.Tensor
    places: list[int]


class GroupGradients:
    def __init__(self, backends: Backends, parameters: Sequence[torch.Tensor]) -> None:
        self._backends, self.parameters = backends, parameters
        self._places = {each: place for place, each in enumerate(parameters)}
        self.is_unsent = self.is_open = False
        self._averaged: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}
        # Of the average under way.
        self._givers, self._gives = 0, False
        self._waiting: list[list[int]] = []  # the buckets that have yet to leave, the next last
        self._sums: list[_Sum] = []
        self._ready: set[int] = set()
        self._sent: set[int] = set()
        self._late: set[int] = set()

    def expected(self) -> list[int]:
        """In the order in which a backward pass is likely to reach them."""
        return [place for place, each in enumerate(self.parameters) if each.requires_grad][::-1]

    def _buckets(self, places: Sequence[int]) -> list[list[int]]:
        found = buckets([self.parameters[place] for place in places])
        return [[places[at] for at in bucket] for bucket in found]

    def open(self, expected: Sequence[int], givers: int, gives: bool) -> None:
        self.is_open, self._givers, self._gives = True, givers, gives
        self._waiting = self._buckets(expected)[::-1]
        self._sums, self._ready, self._sent, self._late = [], set(), set(), set()

    def _begin_sum(self, places: list[int]) -> _Sum:
        own = [self.parameters[place] for place in places]
        with plainly():
            parts = [
                torch.zeros_like(x) if x.grad is None or not self._gives else x.grad for x in own
            ]
            flat = flatten(parts).div_(self._givers)  # first, so that float16 does not overflow
        return _Sum(self._backends.begin_sum(flat), flat, places)

    def _send_bucket(self) -> None:
        self._sums.append(self._begin_sum(self._waiting.pop()))
        self._sent.update(self._sums[-1].places)

    def notice(self, parameter: torch.Tensor) -> None:
        place = self._places[parameter]
        (self._late if place in self._sent else self._ready).add(place)
        while self._waiting and self._ready.issuperset(self._waiting[-1]):
            self._send_bucket()

    def send_rest(self) -> Report | None:
        while self._waiting:
            self._send_bucket()
        if not self._gives:
            return None
        kinds = kinds_of(self.parameters)
        unexpected = {place for place, kind in enumerate(kinds) if kind} - self._sent
        return Report(kinds, self._late | unexpected)

    def finish(self, report: Report) -> None:
        """A parameter that no member has used keeps no gradient."""
        second = [self._begin_sum(each) for each in self._buckets(sorted(report.late))]
        for work, flat, places in self._sums + second:  # the later of two values holds
            wait(work)
            means = unflatten(flat, [self.parameters[place] for place in places])
            self._write(
                [(x, mean) for x, mean in zip(places, means) if report.kinds[x]], report.kinds
            )
        self._sums, self.is_open, self.is_unsent = [], False, False
        self.note_averaged()

    def _write(self, values: Sequence[tuple[int, torch.Tensor]], kinds: bytes) -> None:
        copies = []
        with plainly():
            for place, each in values:
                local = self.parameters[place]
                if kinds[place] > 1:
                    local.grad = each.to_sparse(kinds[place] - 1)
                    continue
                if local.grad is None or local.grad.is_sparse:
                    local.grad = torch.empty_like(local)
                copies.append((local.grad, each))
            _cuda.copy_all(copies)

    def send(self) -> None:
        """The leader's own, to followers that `receive`."""
        with plainly():
            self._backends.broadcast(
                [x.grad.to_dense() for x in self.parameters if x.grad is not None]
            )

    def receive(self, kinds: bytes, keeps_own: bool) -> None:
        with plainly():
            values = {at: torch.empty_like(x) for at, x in enumerate(self.parameters) if kinds[at]}
        self._backends.broadcast(list(values.values()))
        if not keeps_own:
            for place, each in enumerate(self.parameters):
                if not kinds[place]:
                    each.grad = None
            self._write(list(values.items()), kinds)
            self.note_averaged()

    def note_averaged(self) -> None:
        self._averaged = {x: weakref.ref(x.grad) for x in self.parameters if x.grad is not None}

    def take_for_step(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Returns whether they are averages. A script may also set gradients itself."""
        known = [self._averaged.pop(each, None) for each in parameters]
        return not self.is_unsent and all(
            each.grad is None or each not in self._places or (seen and seen() is each.grad)
            for each, seen in zip(parameters, known)
        )
