"""Batches by ticket: each is learned once, whichever workers come and go."""

from __future__ import annotations

import collections
import functools
import sys
import time
import weakref
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UsageError
from ..session import Session
from . import _draws
from ._batches import Batches
from ._replica import Replica
from ._served import Served
from ._worker import Pass

if TYPE_CHECKING:
    from ._worker import Worker

_latest: weakref.ref[TicketSampler] | None = None
_has_optimizer = False


def waiting() -> TicketSampler | None:
    """The latest sampler, unless an optimizer has taken it."""
    sampler = _latest() if _latest else None
    return sampler if sampler is not None and sampler._worker is None else None


def bind(sampler: TicketSampler | None, worker: Worker) -> None:
    global _has_optimizer
    _has_optimizer = True
    if sampler is not None:
        sampler._worker, sampler._epoch, sampler._pass = worker, 0, None
        sampler._iterations(worker.session)


class TicketSampler(torch.utils.data.Sampler):
    """A DataLoader's `batch_sampler`. Make it before the optimizer, which finds it.

    The workers share `epochs` passes over the data, as fast as each can go. Run through the loader
    `epochs` times; each time it gives this worker's part of that epoch, which for a latecomer may
    be nothing. Its length is that of a whole epoch. All workers must give the same arguments.
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int,
        epochs: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        global _latest
        self.size = data if isinstance(data, int) else len(data)
        self.batch_size, self.epochs = batch_size, epochs
        self.shuffle, self.seed, self.drop_last = shuffle, seed, drop_last
        if batch_size < 1 or epochs < 1:
            raise UsageError(f"batch_size is {batch_size} and epochs {epochs}; neither may be 0")
        if len(self) < 1:
            raise UsageError(f"{self.size} samples make no batch of {batch_size}")
        self._worker: Worker | None = None
        self._pass: _Pass | None = None
        self._epoch = 0
        self._tickets_per_epoch = len(self)
        self._came_after_optimizer = _has_optimizer
        _latest = weakref.ref(self)

    def __len__(self) -> int:
        return self.size // self.batch_size if self.drop_last else -(-self.size // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        if self._worker is None:
            return self._preview()
        if self._pass is not None and self._pass.is_complete:
            self._epoch, self._pass = self._epoch + 1, None
        if self._epoch >= self.epochs:
            # Not here, where it would leave a DataLoader half made.
            return iter(self._refuse, None)
        self._pass = _Pass(self, self._worker, _prefetching_caller())
        return self._pass

    def _refuse(self) -> list[int]:
        raise UsageError(f"this TicketSampler's {self.epochs} epochs are over")

    def _preview(self) -> Iterator[list[int]]:
        """A script may look at some batches while it sets up."""
        yield from map(self._batch, range(len(self)))
        if self._came_after_optimizer and self._worker is None:
            raise UsageError("a TicketSampler must be made before the optimizer that it drives")

    def _iterations(self, session: Session) -> int:
        """In sync mode an epoch is a whole number of rounds, so that all ranks end it together."""
        width = session.workers if session.is_sync else 1
        rounds = -(-len(self) // width)
        self._tickets_per_epoch = rounds * width
        return rounds * self.epochs

    def _batch(self, ticket: int) -> list[int]:
        """Empty for a ticket that only fills up a round."""
        epoch, place = divmod(ticket, self._tickets_per_epoch)
        if place >= len(self):
            return []
        start, end = place * self.batch_size, min((place + 1) * self.batch_size, self.size)
        if not self.shuffle:
            return list(range(start, end))
        return list(_order(self.size, self.seed, epoch)[start:end].tolist())

    def _samples_at_hand(self) -> int | None:
        """The size of the batch that the script is on, or None if its ticket is not at hand."""
        if self._pass is None or not self._pass.delivered():
            raise UsageError(
                "a TicketSampler drives this optimizer, but no batch has come from it since the "
                "last step"
            )
        return self._pass.samples_at_hand()

    def _advance(self) -> None:
        if self._pass is not None:
            self._pass.advance()


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> NDArray[Any]:
    # RandomState's stream is the same in every version of NumPy, so on every worker.
    words = [seed % 2**32, seed // 2**32 % 2**32, epoch]
    return np.random.RandomState(words).permutation(size)


def _prefetching_caller() -> Any:
    """The iterator of the DataLoader that is asking for batches, if it has worker processes.

    That asks for one batch each time that it delivers one, long before the batch is trained, and
    has no public way to be told that there are more, or that some are no longer wanted.
    """
    frame: Any = sys._getframe(2)
    caller = frame.f_locals.get("self")
    return caller if hasattr(caller, "_try_put_index") else None


class _Leases:
    """The tickets that the scheduler leases, where the servers take the steps."""

    def __init__(self, worker: Served) -> None:
        self._session, self.upcoming, self.skip = (
            worker.session,
            worker.session.upcoming,
            worker.skip,
        )

    @property
    def ticket(self) -> int | None:
        return self._session.ticket

    def stepped(self) -> None:
        pass


class _Size(Batches):
    def __init__(self, size: int) -> None:
        self._size = size

    def size(self, key: object) -> int:
        return self._size

    def digest(self, key: object) -> None:
        return None


class _Deals:
    """A Replica's batches of one epoch, numbered as tickets."""

    def __init__(self, sampler: TicketSampler, worker: Replica) -> None:
        self._worker, self._first = worker, sampler._epoch * sampler._tickets_per_epoch
        self._at_hand: int | None = None
        self._run = worker.run = Pass(sampler._epoch + 1, _Size(len(sampler)), sampler._epoch)
        worker.pass_number = self._run.number

    @property
    def ticket(self) -> int | None:
        run = self._run
        if self._at_hand is None and run.is_open:
            place = self._worker.next_place(run)
            run.is_open = place is not None
            if place is not None:
                self._worker.accept(run, place, time.monotonic())
                self._at_hand = self._first + place
        return self._at_hand

    def upcoming(self, count: int) -> list[int]:
        return [self._first + each for each in self._worker.upcoming(count)]

    def skip(self) -> None:
        self._at_hand = None

    stepped = skip


class _Pass(Iterator[list[int]]):
    """One run through the loader. `_queue` has the ticket of each batch that has been given to the
    loader and not yet stepped; those that the loader has delivered come first."""

    def __init__(self, sampler: TicketSampler, worker: Worker, loader: Any) -> None:
        self._sampler, self._worker = sampler, worker
        self._tickets: _Leases | _Deals
        if isinstance(worker, Replica):
            self._tickets = _Deals(sampler, worker)
        else:
            assert isinstance(worker, Served)
            self._tickets = _Leases(worker)
        self._loader = weakref.ref(loader) if loader is not None else None
        self._depth = 0
        self._queue: collections.deque[int] = collections.deque()
        self._retired = self._received = 0
        self._is_dry = self._is_draining = False

    @property
    def is_complete(self) -> bool:
        return self._is_dry and self.delivered() == len(self._queue)

    def delivered(self) -> int:
        return self._received - self._retired if self._loader else len(self._queue)

    def samples_at_hand(self) -> int | None:
        ticket = self._queue[self.delivered() - 1]
        return len(self._sampler._batch(ticket)) if ticket == self._tickets.ticket else None

    def _retire(self, count: int) -> list[int]:
        self._retired += count
        return [self._queue.popleft() for _ in range(count)]

    def _is_filler(self, ticket: int) -> bool:
        return ticket % self._sampler._tickets_per_epoch >= len(self._sampler)

    def _skip(self, unwanted: list[int]) -> None:
        while (ticket := self._tickets.ticket) is not None and (
            ticket in unwanted or self._is_filler(ticket)
        ):
            self._tickets.skip()

    def _seed(self) -> None:
        """So that dropout and the like follow the batch, whichever worker has it."""
        if self._worker.session.workers > 1 and (ticket := self._tickets.ticket) is not None:
            _draws.seed(self._worker.seed, "ticket", ticket)

    def _choose(self) -> int | None:
        """The next ticket to load a batch for."""
        if (at_hand := self._tickets.ticket) is None:
            return None
        # One of an earlier epoch is a dead worker's, and is simply done now.
        end = (self._sampler._epoch + 1) * self._sampler._tickets_per_epoch
        for ticket in (at_hand, *(self._tickets.upcoming(self._depth) if self._depth else ())):
            if ticket >= end:
                break
            if ticket not in self._queue and not self._is_filler(ticket):
                return ticket
        return None

    def __next__(self) -> list[int]:
        loader = self._loader() if self._loader else None
        if loader is not None:
            if not getattr(loader, "_in_order", True):
                raise UsageError("a TicketSampler needs a DataLoader with in_order=True")
            self._received = loader._rcvd_idx
            self._depth = loader._prefetch_factor * loader._num_workers
        if self._is_draining:
            raise StopIteration
        # The script has gone on without a step: it has skipped those batches, or it accumulates.
        self._skip(self._retire(max(self.delivered() - (loader is not None), 0)))
        ticket = self._choose()
        self._is_dry = ticket is None
        if ticket is None:
            raise StopIteration
        self._queue.append(ticket)
        if len(self._queue) == 1:
            self._seed()
        return self._sampler._batch(ticket)

    def advance(self) -> None:
        """After a step, makes the loader's next batch the one for the ticket at hand."""
        self._retire(self.delivered())
        self._tickets.stepped()
        self._skip([])
        self._seed()
        loader = self._loader() if self._loader else None
        if loader is None:
            return
        if self._queue and self._queue[0] != self._tickets.ticket:
            self._is_draining = True
            try:
                for _ in range(len(self._queue)):
                    next(loader)
            finally:
                self._is_draining = False
                self._retire(self.delivered())
        self._is_dry = self._choose() is None
        while not self._is_dry and len(self._queue) < self._depth:
            loader._try_put_index()
