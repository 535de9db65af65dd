"""Shares a prepared loader's batches by ticket, where the servers take the steps.

Each pass has a range of tickets. The workers meet before it, to agree where that begins, and after
it, until every ticket in it is done and in a checkpoint. So whether a worker or a server is lost,
batches are learned in their own epoch, with whatever the script has set for that one.

A ticket has all the batches of one push, so that a worker's death loses no accumulated gradient.
Where their number is not known, the pass's first ticket is a probe: it gets batches until the
script steps, and its push tells the other workers how many that took. It also shows whether the
schedulers step with each batch.
"""

from __future__ import annotations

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


class _View(NamedTuple):
    """What a worker says at the end of a pass."""

    done: int
    batches: int  # that it has had in the pass
    is_kept: bool
    has_learned: bool
    has_idled: bool
    has_tail: bool  # a gradient with no step
    marks: dict[str, tuple[int, int]]


def latest(*starts: Start) -> Start:
    return max(starts, key=lambda each: (each.number, each.stride), default=Start())


class Dealer:
    def __init__(self, worker: Served) -> None:
        self._worker, self._session = worker, worker.session
        self._width = self._session.workers if self._session.is_sync else 1
        self._ticket_steps = worker.ticket_steps
        # A round cannot wait for one of its tickets, so only async mode probes.
        window = worker.options.accumulation or int(self._session.is_sync)
        self._given_stride = self._ticket_steps * window
        self.stage = WITHIN  # of the collectives in the batch at hand
        self._probed = 0  # the batches that the probe at hand has had
        self._backward_passes = 0  # as of the latest batch or step
        self._steps = self._carried = 0  # those tickets that have left their gradient to the next
        self._run: Pass | None = None  # the latest that it has joined
        self.start = Start()
        self._is_guessing = False  # at a scheduler's habit, which the probe is to show
        self._has_stepped_tail = False  # on the pass's last batches, however few they were
        self._is_out_of_step = False  # the script's count of batches was, as its ticket began
        self.busy: set[int] = set()  # the optimizers that have stepped here in this pass
        self.position = 0
        self.ticket: int | None = None  # of the batch that the script is on
        self._queue: list[int] = []  # that ticket's other batches
        self._reached = 0  # above every ticket that this worker has pushed
        self._done = 0  # above every ticket of the passes that it has seen to their end

    def _places(self, ticket: int) -> range:
        """In sync mode, each of a round's steps takes the next batches, one for each rank."""
        turn, seat = divmod(ticket - self.start.ticket, self._width)
        span = self._width * (self.start.stride or 1)
        first = self.start.first_place + turn * span + seat
        return range(first, first + span, self._width)

    def _end(self, run: Pass) -> int | None:
        size = run.size
        if size is None:
            return None
        span = self._width * (self.start.stride or 1)
        turns = -(-max(size - self.start.first_place, 0) // span)
        return self.start.ticket + turns * self._width

    def _job_done(self) -> int:
        return int(self._session._job().iteration) * self._width

    @property
    def iteration(self) -> int:
        """The ticket at hand says little, since each worker holds several."""
        return -(-max(self._job_done(), self._reached, self._done) // self._width)

    @property
    def _window(self) -> int:
        """The batches of one step."""
        return max(self.start.stride // self._ticket_steps, 1)

    def is_last(self, run: Pass, size: int) -> bool:
        """After the short last ticket a worker may get a lost one, of which the script's count
        would leave the end with no step."""
        return run.place + self._width >= size or (self._is_out_of_step and not self._queue)

    @property
    def may_step_twice(self) -> bool:
        return self._worker.options.accumulation is None or self._is_out_of_step

    def _position_at(self, run: Pass, place: int) -> int:
        return self.start.position + run.index(place) - run.index(self.start.first_place)

    def _past_tail(self, position: int) -> int:
        """A short step takes a scheduler as far as a whole one."""
        return position + -position % self._window * self._has_stepped_tail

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
        if not (run := self._run):
            return
        self._has_stepped_tail |= run.is_complete
        if window := self._probed:
            self._end_probe(window * self._ticket_steps)
            places = self._places(self.start.ticket)[window:]
            self._queue = [x for x in places if run.size is None or x < run.size]

    def _end_probe(self, stride: int) -> None:
        self._probed = 0
        self.start = self.start._replace(stride=stride)

    def _await_probe(self, run: Pass) -> bool:
        """The meeting gives the tickets back, so a lost probe goes to another worker. Only a slot
        tells the stride, so a latecomer finds the same. Returns False if the pass is long over."""
        worker = self._worker
        if self.stage == PROBING and self._is_guessing:
            worker.end_schedules()  # which judges them
        self.stage = WITHIN
        worker.send_edits()
        for each in worker.meet_at(run.number, PROBED, pickle.dumps(worker.periods)).values():
            worker.learn_periods(pickle.loads(each))
        worker.take_latest()
        worker.learn_from_slots()
        self._is_guessing &= self._job_done() <= self.start.ticket
        known = latest(self.start, worker.latest_start())
        if known.number == run.number:
            self.start = known
        if not known.stride:
            time.sleep(0.01)
        return known.number == run.number

    def _propose(self, run: Pass) -> Start:
        ticket, position = max(self._reached, self._done, self.start.ticket), self.start.position
        before = self._run
        if before and before.has_learned:
            size = before.size
            taken = (ticket - self.start.ticket) * self.start.stride
            first = self.start.first_place
            position += before.span(first, taken if size is None else min(taken, size - first))
            position = self._past_tail(position)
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
            worker.keep_changes()
            own = tuple(self._propose(run)), self.busy, worker.periods
            found = worker.meet_at(run.number, START, pickle.dumps(own))
            starts, busy, periods = zip(*([pickle.loads(x) for x in found.values()] or [own]))
            for each in periods:
                worker.learn_periods(each)
            worker.take_latest()
            worker.is_level = False
            known = latest(known, worker.latest_start())
            if known.number < run.number:
                # Only a script that has been seen not to accumulate is spared the next probe.
                is_plain = known.stride == self._ticket_steps
                # The slots cover the dead, so a latecomer works out what the meeting did.
                self._reached = max(self._reached, worker.reached())
                known = Start(*map(max, zip(self._propose(run), *starts)))
                stepped = set().union(*busy)
                stride = self._given_stride or self._ticket_steps * (is_plain and bool(stepped))
                passed = known.position - self.start.position if stepped else 0
                idle = [x + passed * (index not in stepped) for index, x in enumerate(worker.idle)]
                ends = (
                    (*self.start.ends[-3:], checksum(worker.model.held))
                    if stepped
                    else self.start.ends
                )
                known = known._replace(idle=tuple(idle), ends=ends, stride=stride)
        self.busy, self._has_stepped_tail = set(), False
        self.start, self._run = known, run
        self.position, self._queue = known.position, []
        worker.learn_from_slots()
        self._is_guessing = self._width == 1 and any(x.is_guessed for x in worker.schedules)
        return run.number == known.number

    def _is_finished(self, run: Pass, end: int) -> bool:
        """Once all is done, the busiest worker, whose running averages are the best, has a
        checkpoint taken with them, and says so at the next meeting. After a rollback in between,
        the tickets are not done, and the pass goes on."""
        worker = self._worker
        worker.send_edits()
        worker.mark_order(run)  # even if the others had all the batches
        has_idled = run.count > 1 and not (run.has_learned or worker.has_gradients)
        is_kept = False
        while True:
            own = _View(
                self._job_done(),
                run.count,
                is_kept,
                run.has_learned,
                has_idled,
                worker.has_unstepped_gradient,
                worker.marks,
            )
            found = worker.meet_at(run.number, FINISH, pickle.dumps(tuple(own)))
            views = [_View(*pickle.loads(each)) for each in found.values()] or [own]
            run.has_learned = not found or any(each.has_learned for each in views)
            self._has_stepped_tail = not any(each.has_tail for each in views)
            if found and run.has_learned and any(each.has_idled for each in views):
                raise idle_pass()
            for other, each in zip(found, views):
                if other != self._session.rank:
                    worker.compare(each.marks)
            if any(each.is_kept for each in views):
                return True
            if max(each.done for each in views) < end:
                return False
            batches = {rank: each.batches for rank, each in zip(found, views)}
            if self._session.rank == max(
                batches, key=batches.__getitem__, default=self._session.rank
            ):
                era = self._session._job().era
                if found and run.count:
                    worker.send_untrained()
                is_kept = worker.take_checkpoint(era) and self._job_done() >= end

    def _take_ticket(self, run: Pass) -> bool:
        """Fills the queue. Returns False at the end of the pass."""
        worker, meetings = self._worker, 0
        while (ticket := self._session.ticket) is not None:
            # Its script cannot go back to that epoch, but a replacement's begins there.
            if self._job_done() < self.start.floor:
                _job.start_again(self._session, "the job has rolled back to an earlier epoch")
            end, first = self._end(run), self.start.ticket
            needs_probe = (self._is_guessing or not self.start.stride) and end != first
            if self.stage == PROBING or (needs_probe and ticket > first):
                if not self._await_probe(run):
                    return False
            elif end is not None and ticket >= end:
                if self._is_finished(run, end):
                    self._done, worker.has_unkept_changes = end, False
                    return False
                time.sleep(min(meetings, 5) * 0.01)
                meetings += 1
            elif ticket >= first:
                self.ticket, worker.is_spent, worker.has_unkept_changes = ticket, False, True
                self._queue = list(self._places(ticket))
                self._is_out_of_step = run.count % self._window > 0
                if needs_probe:
                    self.stage, self._probed = PROBING, int(not self.start.stride)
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
            self._queue = [self.start.first_place + self._probed]
            self._probed += 1
        while True:
            if self._queue and self.ticket == self._session.ticket:
                if worker.expects_edits:
                    worker.send_edits()
                place, began = self._queue.pop(0), time.monotonic()
                depth = run.batches.depth + worker.lookahead.depth
                ahead = self._session.upcoming(depth) if depth else []
                upcoming = [x for t in ahead if t >= self.start.ticket for x in self._places(t)]
                upcoming = (self._queue + upcoming)[:depth]
                batch = END
                if run.size is None or place < run.size:
                    batch = worker.lookahead.get(run, place, upcoming, self.is_ticket_over)
                if batch is not END:
                    size, offset = run.size, place - self.start.first_place
                    self._queue = [x for x in self._queue if size is None or x < size]
                    # A round's batches all have the rate of its first.
                    self.position = self._position_at(run, place - offset % self._width)
                    self._backward_passes = worker.figures.backward_passes
                    worker.hand_over(run, place, began)
                    worker.is_spent = False
                    return batch
                end = self._end(run)
                if end is not None and self.ticket is not None and self.ticket >= end:
                    self.ticket = None  # it belongs to the next pass
            self._queue = []
            if self._probed:
                self._end_probe(self._probed)
            if self.ticket is not None:
                self._carried += self._has_new_gradient and self.start.stride == self._ticket_steps
                worker.end_ticket()
                self.ticket = None
            if not self._take_ticket(run):
                break
        size = run.size
        if size is not None and (run.has_learned or worker.is_replacement):
            run.has_learned = True
            self.position = self._past_tail(self._position_at(run, size))
        worker.take_latest()
        worker.take_untrained()
        # No worker may write to the weights until all have these, or its write would be repeated.
        worker.meet_at(run.number, LEVEL, b"", keeps_ticket=True)
        worker.is_level, worker.missed_level = True, worker.was_late and not worker.is_main
        worker.end_schedules()
        _job.set_catching_up(worker.latest_pass > run.number)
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
