"""Shares a prepared loader's batches by ticket, where the servers take the steps.

Each pass has a range of tickets. The workers meet before it, to agree where that begins, and after
it, until every ticket in it is done: so a lost worker's batches are learned in their own epoch.

A ticket has all the batches of one push, so that a worker's death loses no accumulated gradient.
Where their number is not known, the pass's first ticket is a probe: it gets batches until the
script steps, and its push tells the other workers how many that took.
"""

from __future__ import annotations

import dataclasses
import pickle
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import UsageError
from . import _job
from ._batches import END
from ._values import checksum
from ._worker import Pass, idle_pass

if TYPE_CHECKING:
    from ._served import Served

# The stages of a pass, which order its barriers.
START, PROBING, PROBED, WITHIN, FINISH, LEVEL, AFTER = range(7)
_LONGEST_PROBE = 1024


class Start(NamedTuple):
    """What the workers agree on before a pass."""

    number: int = 0
    ticket: int = 0
    floor: int = 0  # all the tickets below were done by then; those up to `ticket` are left over
    position: int = 0
    first_place: int = 0
    idle: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    stride: int = 0  # a ticket's batches; 0 until the probe has found them


def latest(*starts: Start) -> Start:
    return max(starts, key=lambda each: (each.number, each.stride), default=Start())


@dataclasses.dataclass
class _Range:
    run: Pass
    start: Start


class Dealer:
    def __init__(self, worker: Served) -> None:
        self._worker, self._session = worker, worker.session
        self._width = self._session.workers if self._session.is_sync else 1
        self._local_steps = worker.options.local_steps
        # A round cannot wait for one of its tickets, so only async mode probes.
        window = worker.options.accumulation or int(self._session.is_sync)
        self._given_stride = self._local_steps * window
        self.stage = WITHIN  # of the collectives in the batch at hand
        self._probed = 0  # the batches that the probe at hand has had
        self._backward_passes = 0  # as of the latest batch or step
        self._steps = self._carried = 0  # those tickets that have left their gradient to the next
        self._ranges: list[_Range] = []
        self.start = Start()
        # Of the pass that the latest batch was from: after a rollback, that is an earlier one.
        self.batch_start = self.start
        self.busy: set[int] = set()  # the optimizers that have stepped here in this pass
        self.position = self.epoch = 0
        self.ticket: int | None = None  # of the batch that the script is on
        self._queue: list[tuple[_Range, int]] = []  # that ticket's other batches
        self._reached = 0  # above every ticket that this worker has pushed
        self._done = 0  # above every ticket of the passes that it has seen to their end

    def _places(self, each: _Range, ticket: int) -> range:
        """In sync mode, each of a round's steps takes the next batches, one for each rank."""
        turn, seat = divmod(ticket - each.start.ticket, self._width)
        span = self._width * (each.start.stride or 1)
        first = each.start.first_place + turn * span + seat
        return range(first, first + span, self._width)

    def _end(self, each: _Range) -> int | None:
        size = each.run.size
        if size is None:
            return None
        span = self._width * (each.start.stride or 1)
        turns = -(-max(size - each.start.first_place, 0) // span)
        return each.start.ticket + turns * self._width

    def _job_done(self) -> int:
        return int(self._session._job().iteration) * self._width

    def place(self, run: Pass) -> int:
        turns = max(self._job_done() - self.start.ticket, 0) // self._width
        return min(
            self.start.first_place + turns * self._width * self.start.stride, max(run.place, 0) + 1
        )

    def pushed(self, ticket: int) -> None:
        self._reached = max(self._reached, ticket + 1)

    @property
    def is_ticket_over(self) -> bool:
        return not self._queue

    @property
    def _has_new_gradient(self) -> bool:
        return self._worker.figures.backward_passes > self._backward_passes

    @property
    def carries_gradients(self) -> bool:
        """Whether the script, as a habit, accumulates over more batches than a ticket has."""
        return self._carried > 1 and 2 * self._carried > self._steps

    def notice_step(self, optimizer: int) -> None:
        self.busy.add(optimizer)
        self._steps += 1
        self._backward_passes = self._worker.figures.backward_passes
        if self._probed:
            each, window = self._ranges[-1], self._probed
            self._end_probe(window * self._local_steps)
            size, places = each.run.size, self._places(each, each.start.ticket)[window:]
            self._queue = [(each, x) for x in places if size is None or x < size]

    def _end_probe(self, stride: int) -> None:
        self._probed = 0
        self._adopt(self.start._replace(stride=stride))

    def _adopt(self, start: Start) -> None:
        self.start = self.batch_start = self._ranges[-1].start = start

    def _await_stride(self, run: Pass) -> bool:
        """The meeting gives the tickets back, so a lost probe goes to another worker. Only a slot
        tells the stride, so a latecomer finds the same. Returns False if the pass is long over."""
        worker, self.stage = self._worker, WITHIN
        worker.send_edits()
        worker.meet_at(run.number, PROBED, b"")
        worker.take_latest()
        known = latest(self.start, worker.latest_start())
        if known.number == run.number:
            self._adopt(known)
        if not known.stride:
            time.sleep(0.01)
        return known.number == run.number

    def _propose(self, run: Pass) -> Start:
        ticket, position = max(self._reached, self._done, self.start.ticket), self.start.position
        before = self._ranges[-1].run if self._ranges else None
        if before and before.has_learned:
            size = before.size
            taken = (ticket - self.start.ticket) * self.start.stride
            position += taken if size is None else min(taken, size - self.start.first_place)
        ticket = -(-ticket // self._width) * self._width
        return Start(run.number, ticket, min(self._job_done(), ticket), position, run.first_place)

    def _begin(self, run: Pass) -> bool:
        """Returns False for a pass that the job has left behind."""
        worker, known = self._worker, latest(self.start, self._worker.latest_start())
        if run.number < known.number:
            return False
        if run.number == known.number and not worker.has_unsent_steps:
            self.ticket = None  # the script has only looked at its batch, which is still to learn
        self.stage, self._probed = WITHIN, 0
        if run.number > known.number:
            worker.settle_step()
            own = tuple(self._propose(run)), self.busy
            found = worker.meet_at(run.number, START, pickle.dumps(own))
            starts, busy = zip(*([pickle.loads(each) for each in found.values()] or [own]))
            worker.take_latest()
            worker.is_level = False
            known = latest(known, worker.latest_start())
            if known.number < run.number:
                # Only a script that has been seen not to accumulate is spared the next probe.
                is_plain = known.stride == self._local_steps
                # The slots cover the dead, so a latecomer works out what the meeting did.
                self._reached = max(self._reached, worker.reached())
                known = Start(*map(max, zip(self._propose(run), *starts)))
                stepped = set().union(*busy)
                stride = self._given_stride or self._local_steps * (is_plain and bool(stepped))
                passed = known.position - self.start.position if stepped else 0
                idle = [x + passed * (index not in stepped) for index, x in enumerate(worker.idle)]
                ends = (
                    (*self.start.ends[-3:], checksum(worker.model.held))
                    if stepped
                    else self.start.ends
                )
                known = known._replace(idle=tuple(idle), ends=ends, stride=stride)
        self.busy = set()
        self.start = self.batch_start = known
        if self._ranges and self._ranges[-1].run.number == run.number:
            self._ranges.pop()
        self._ranges.append(_Range(run, known))
        self.position, self._queue = known.position, []
        return run.number == known.number

    def _range_of(self, ticket: int) -> _Range | None:
        """None for a ticket that has no batch."""
        current = self._ranges[-1]
        if ticket >= current.start.floor:
            return current if ticket >= current.start.ticket else None
        # The job has rolled back to a checkpoint from before this pass.
        for each in reversed(self._ranges):
            if each.start.floor <= ticket < each.start.ticket:
                return None
            if each.start.ticket <= ticket and each.run.batches is current.run.batches:
                return each
            if each.start.ticket <= ticket:
                break
        _job.start_again(self._session, "the job has rolled back to an epoch that it cannot read")

    def _is_finished(self, run: Pass, end: int) -> bool:
        worker = self._worker
        worker.send_edits()
        has_idled = run.count > 1 and not (run.has_learned or worker.has_gradients)
        own = self._job_done(), run.has_learned, has_idled, worker.marks
        found = worker.meet_at(run.number, FINISH, pickle.dumps(own))
        views = [pickle.loads(each) for each in found.values()] or [own]
        run.has_learned = not found or any(each[1] for each in views)
        if found and run.has_learned and any(each[2] for each in views):
            raise idle_pass()
        for other, each in zip(found, views):
            if other != self._session.rank:
                worker.compare(each[3])
        return bool(max(each[0] for each in views) >= end)

    def _take_ticket(self, run: Pass) -> bool:
        """Fills the queue. Returns False at the end of the pass."""
        worker, current, meetings = self._worker, self._ranges[-1], 0
        while (ticket := self._session.ticket) is not None:
            end = self._end(current)
            is_unknown = not current.start.stride and end != current.start.ticket
            if self.stage == PROBING or (is_unknown and ticket > current.start.ticket):
                if not self._await_stride(run):
                    return False
            elif end is not None and ticket >= end:
                if self._is_finished(run, end):
                    self._done = end
                    return False
                time.sleep(min(meetings, 5) * 0.01)
                meetings += 1
            elif each := self._range_of(ticket):
                self.ticket, self.batch_start, worker.is_spent = ticket, each.start, False
                self._queue = [(each, place) for place in self._places(each, ticket)]
                if not each.start.stride and each is current:
                    self.stage, self._probed = PROBING, 1
                return True
            else:
                worker.skip()
        return False

    def next_batch(self, run: Pass) -> Any:
        worker = self._worker
        if not run.count and not self._begin(run):
            _job.set_catching_up(True)
            return END
        worker.is_level = False
        if self._probed and self._has_new_gradient and self._probed < _LONGEST_PROBE:
            self._queue = [(self._ranges[-1], self.start.first_place + self._probed)]
            self._probed += 1
        while True:
            if self._queue and self.ticket == self._session.ticket:
                if worker.expects_edits:
                    worker.send_edits()
                each, place = self._queue.pop(0)
                began, batches, epoch = time.monotonic(), each.run.batches, each.run.epoch
                ahead = self._session.upcoming(batches.depth) if batches.depth else []
                upcoming = [
                    x for t in ahead if t >= each.start.ticket for x in self._places(each, t)
                ]
                upcoming = ([x for _, x in self._queue] + upcoming)[: batches.depth]
                is_past = each.run.size is not None and place >= each.run.size
                if (batch := END if is_past else batches.get(epoch, place, upcoming)) is not END:
                    size = each.run.size
                    self._queue = [x for x in self._queue if size is None or x[1] < size]
                    self.position = each.start.position + place - each.start.first_place
                    self._backward_passes = worker.figures.backward_passes
                    worker.hand_over(run, place, began)
                    self.epoch, worker.is_spent = epoch, False
                    return batch
                end = self._end(each)
                if (
                    each.run is run
                    and end is not None
                    and self.ticket is not None
                    and self.ticket >= end
                ):
                    self.ticket = None  # it belongs to the next pass
            self._queue = []
            if self._probed:
                self._end_probe(self._probed)
            if self.ticket is not None:
                self._carried += self._has_new_gradient and self.start.stride == self._local_steps
                worker.end_ticket()
                self.ticket = None
            if not self._take_ticket(run):
                break
        size = run.size
        if size is not None and (run.has_learned or worker.is_replacement):
            run.has_learned = True
            self.position = self.start.position + size - self.start.first_place
        worker.take_latest()
        # No worker may write to the weights until all have these, or its write would be repeated.
        worker.meet_at(run.number, LEVEL, b"", keeps_ticket=True)
        worker.is_level = True
        worker.end_schedules()
        _job.set_catching_up(False)
        return END

    def check_ticket(self) -> None:
        """A ticket takes one step of each optimizer."""
        if self.ticket is not None and self._worker.is_spent:
            raise UsageError(
                "an optimizer has stepped twice on one batch, but in async mode the servers take "
                "one step for each. Use --consistency sync, or local_steps"
            )

    def check_rollback(self) -> None:
        """Outside a pass, no batch can be done again."""
        ticket = self._session.ticket
        if ticket is not None and ticket < self._done:
            _job.start_again(self._session, "the job has rolled back to an epoch that it has ended")
