"""Keeps a ticket at hand, so that a script need know nothing of the library's other work.

Ctrl-C may cut any wait short, but nothing else. Each stage is recorded before its wait, and
`settle` takes up whatever was left, so that a notebook can go on training afterwards.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from . import _library
from ._handle import Handle
from ._interrupts import guarded
from ._library import WorkKind
from .errors import ClusterError, UsageError


class Work:
    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.is_started = self.has_left = self._is_loading = False
        self.pushable: list[int] = []  # the tensors that each ticket must push or skip
        self.load: Callable[[], None] | None = None
        self.exchange: Callable[[], None] | None = None  # sends the local steps
        self.ticket: int | None = None
        self.iteration = self.end_iteration = self.barrier_number = 0
        # Async tasks with their own data hold numbers far ahead, which say little of the progress.
        self.counts_pushes = False
        self.scan: object = None  # stands for a reading of rows that is under way
        # For the ticket at hand: the tensors that have a gradient, those sent, and rows to send.
        self.ready: set[int] = set()
        self.sent: set[int] = set()
        self.rows: list[tuple[int, NDArray[Any], NDArray[Any]]] = []
        self._waits: list[tuple[Any, ...]] = []
        self._work = _library.Work()
        self._is_due = True

    @property
    def round_tickets(self) -> int:
        return int(self._work.round_tickets)

    def need_start(self) -> None:
        if not self.is_started:
            raise UsageError("the session has not been started")

    def need_ticket(self) -> None:
        self.settle()
        if self.ticket is None:
            cause = "the session is closed" if self.has_left else "the job has ended"
            raise UsageError(f"no more steps can be taken: {cause}")

    def can_store(self) -> bool:
        """A task that comes after the job's end has nothing to set up."""
        if self._is_loading:
            return True
        self.settle()
        if self.has_left:
            raise UsageError("nothing can be stored: the session is closed")
        return self.ticket is not None

    @guarded
    def wait(self, *call: object) -> None:
        """For a call that has to be seen through before any other."""
        self._waits.append(call)
        self._finish_waits()

    def _finish_waits(self) -> None:
        while self._waits:
            try:
                self.handle.wait(*self._waits[0])
            except UsageError:
                self._waits.clear()
                raise
            del self._waits[0]

    def settle(self) -> None:
        """Returns with a ticket and its weights, or after the end with the final weights."""
        self.need_start()
        if (self._is_due or self._waits) and not self.has_left:
            self._catch_up()

    def settle_to_read(self) -> None:
        """A task that has been stopped can still read rows. Otherwise the reading fails alike."""
        with contextlib.suppress(ClusterError):
            self.settle()

    @guarded
    def _catch_up(self) -> None:
        self._finish_waits()
        while self._is_due:
            self.handle.wait("next", self._work)
            kind = self._work.kind
            if kind == WorkKind.EXCHANGE and self.exchange:
                self.exchange()
                continue
            if kind == WorkKind.LOAD and self.load:
                self._is_loading = True
                try:
                    self.load()
                finally:
                    self._is_loading = False
            if kind in (WorkKind.LOAD, WorkKind.CUT):
                self.handle.call("finish", None)
                continue
            self._is_due = False
            if kind == WorkKind.TICKET:
                self.ticket = self._work.ticket
                pushes = max(self.iteration, self._work.totals.tickets)
                self.iteration = pushes if self.counts_pushes else self._work.iteration
            else:
                self.iteration = self.end_iteration or self.iteration
                self.pull()

    @guarded
    def pull(self) -> None:
        request = ctypes.c_uint64()
        self.handle.call("pull", request)
        self.wait("wait", request.value)

    @guarded
    def send(self, tensor: int, step: _library.Step) -> None:
        self.handle.call("push_pull", tensor, step)
        self.sent.add(tensor)

    @guarded
    def finish(self, step: _library.Step, result: _library.Result | None) -> None:
        call = self.handle.call
        rows, self.rows = self.rows, []
        for table, ids, values in rows:
            call("push_rows", table, ids.ctypes.data, ids.size, values.ctypes.data, step)
        for tensor in self.pushable:
            if tensor not in self.ready and tensor not in self.sent:
                call("skip", tensor)
            elif tensor not in self.sent:
                call("push_pull", tensor, step)
            self.sent.add(tensor)
        call("finish", result)
        self.iteration += self.counts_pushes
        self.release()

    @guarded
    def skip(self) -> None:
        self.need_ticket()
        self.handle.call("pass")
        self.release()

    def release(self) -> None:
        """The ticket is no longer at hand."""
        self._is_due, self.ticket, self.scan = True, None, None
        self.ready.clear()
        self.sent.clear()
        self.rows.clear()
        self.handle.forget_abandoned()

    @guarded
    def gather(self, data: bytes, number: int | None = None, keeps_ticket: bool = False) -> None:
        """Waits at a barrier. It leaves no ticket at hand, unless it keeps one."""
        if self.is_started and self._waits:
            self.settle()
        if not keeps_ticket:
            if self.sent:
                raise UsageError("a barrier cannot come between a push and its step")
            self.release()
        self.barrier_number = number or self.barrier_number + 1
        self.wait("gather", _library.Gathering(self.barrier_number, data, len(data), keeps_ticket))

    def gathered(self, workers: int) -> dict[int, bytes]:
        found, size = {}, ctypes.c_size_t()
        for rank in range(workers):
            if address := self.handle.attempt("gathered", rank, size):
                found[rank] = ctypes.string_at(address, size.value)
        return found

    @guarded
    def barrier(self, data: bytes = b"") -> None:
        if self.is_started:
            self.settle()
        self.gather(data)
        if self.is_started:
            self.settle()

    def leave(self) -> None:
        if not self.has_left:
            self.has_left, self.ticket = True, None
            self._waits.clear()
            self.handle.wait("leave")
