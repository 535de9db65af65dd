"""Has each batch of an evaluation counted once, whichever workers are lost or come late.

Those who evaluate together are a group, which only shrinks. They meet after their last batches, or
with each batch if the script gathers there, and take over the batches of any who are missing. So a
latecomer, whom nobody meets, evaluates all the data by itself. The collectives that follow take
the values of one whole group.

A worker with several processes takes a block of as many batches at each of its turns.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from .._handle import has_job
from ..errors import ClusterError
from ..session import member, members, task_rank, tasks
from . import _collect, _job
from ._group.link import Act, together

if TYPE_CHECKING:
    from ._worker import Worker

Value = TypeVar("Value")
Ranks = tuple[int, ...]


class Share:
    """It `is_loop` unless the script takes single batches, and so may stop anywhere."""

    def __init__(self, worker: Worker | None, is_loop: bool) -> None:
        self._worker, before = worker, _job.share
        self.group: Ranks = tuple(
            sorted({*(worker.live if worker else range(tasks())), task_rank()})
        )
        # Those whose results the next collective needs, if they are more than the group.
        self._earlier: Ranks = ()
        if before and not before.is_gathered:
            self.group, self._earlier = before.group, before.holders
        self.is_open = bool(is_loop and worker and worker.can_meet_aside and not worker.rehearsal)
        self.is_gathered: bool = False
        self._todo: Sequence[int] = ()
        self._seats: Ranks = ()
        self._turn = self._calls = 0
        self._has_gathered_within = False
        self._held: dict[int, list[int]] = {}  # the places of which only that rank has the results
        self._lost_from: dict[int, int] = {}  # the turn at which a rank was missed
        _job.share = self

    @property
    def holders(self) -> Ranks:
        return self._earlier or self.group

    def turns(self, todo: Sequence[int], ahead: int) -> Iterator[tuple[int, list[int]]]:
        """For each, where in `todo` it begins, and this process's place, if any, and next ones."""

        def deal(present: dict[int, None]) -> tuple[int, int, list[int]]:
            self._todo, self._seats, self._lost_from = todo, self.group, {}
            return self.group.index(task_rank()), len(self.group), list(present)

        seat, seats, present = together(Act.EVALUATE, None, deal, lambda x: (0, 1, list(x)))
        width, stride = members(), len(present)
        for taken in itertools.count(0, stride):  # by this worker
            if (first := taken // width * seats * width) >= len(todo):
                return
            own = itertools.count(taken + present.index(member()), stride)
            found = [
                (x // width * seats + seat) * width + x % width
                for x in itertools.islice(own, ahead + 1)
            ]
            yield first, [todo[at] for at in found if at < len(todo)]

    def begin_turn(self, first: int) -> None:
        self._turn, self._calls = first, 0

    def _meet(self, label: object, value: Value) -> dict[int, Value]:
        """With those of the group who are at the same point."""
        worker, label = self._worker, (self.group, label)
        assert worker
        if len(self.group) == 1:
            return {task_rank(): value}
        said = _collect.gather(lambda data, _: worker.meet(data, True), worker.room, (label, value))
        found = {other: each[1] for other, each in said.items() if each[0] == label}
        if not _job.is_catching_up:
            self._shrink(tuple(found))
        return found

    def _shrink(self, group: Ranks) -> None:
        self._lost_from |= {other: self._turn for other in self.group if other not in group}
        self.group = group

    def recall(self, result: Value) -> Value:
        """The job remembers a turn's result only if all its workers had a part in it. From the
        first that it cannot tell a replacement, that one goes on by itself."""
        assert self._worker
        told = self._worker.recall(result) if len(self.group) == tasks() else result
        if _job.is_catching_up and told is result:
            self._shrink((task_rank(),))
        return told

    def gather_within(self, value: Value) -> dict[int, Value]:
        """A turn's results reach all the workers, so only a lost one's later turns are owed."""
        before, self._has_gathered_within = self.group, True
        found = self._meet((self._todo[self._turn], self._calls), value)
        assert self._worker
        self._worker.was_late = _job.is_catching_up
        if self.group != before and self._calls:
            self.give_up()
        if self.group != before and self._todo[self._turn]:  # the script may keep a sum as well
            self._earlier = self._earlier or before
        self._calls += 1
        return found

    def left_over(self, size: int) -> list[int]:
        """After this worker's last turn: the places that the group has yet to take."""
        return together(Act.EVALUATED, None, lambda _: self._left_over(size), lambda _: [])

    def _part(self, todo: Sequence[int], rank: int) -> list[int]:
        seat, seats, width = self._seats.index(rank), len(self._seats), members()
        return [place for at, place in enumerate(todo) if at // width % seats == seat]

    def _left_over(self, size: int) -> list[int]:
        worker, seats = self._worker, self._seats
        if not (worker and self.is_open):
            return []
        todo = self._todo[:size]
        if self._has_gathered_within:
            lost = self._lost_from.items()
            return sorted(x for other, turn in lost for x in self._part(todo[turn:], other))
        if worker.awaits_replacements:
            return []
        for other in seats:
            self._held.setdefault(other, []).extend(self._part(todo, other))
        self.group = tuple(self._meet("end", None))
        return sorted(x for other in seats if other not in self.group for x in self._held[other])

    def give_up(self) -> NoReturn:
        reason = "a worker was lost with its part of an evaluation, too late to have it taken over"
        if self._worker and self._worker.options.loaders:
            _job.start_again(self._worker.session, reason)
        raise ClusterError(f"{reason}. Leave that loader out of prepare, so that each reads it all")


def gather(value: Value, gather_live: Callable[[Any], dict[int, Any]]) -> dict[int, Value]:
    """The live workers' values, without those that would count a batch twice."""
    share, worker = _job.share, _job.worker
    if not has_job() or tasks() == 1:
        return {task_rank(): value}
    if share and share.is_open:
        return share.gather_within(value)
    batches = worker.run.count if worker and worker.run else 0
    said = gather_live((share.holders if share else (), batches, value))
    groups = {other: each[0] for other, each in said.items()}
    whole = [
        group
        for group in sorted(set(groups.values()))
        if group and all(groups.get(other) in (group, ()) for other in group)
    ]
    if share:
        share.is_gathered = True
        if not (whole or _job.is_catching_up or (worker and worker.was_late)):
            share.give_up()
    # The value may be of the training instead, so the group that has done most of that counts.
    chosen = max(whole, key=lambda group: sum(said[other][1] for other in group), default=None)
    return {other: each[2] for other, each in said.items() if not chosen or each[0] in (chosen, ())}
