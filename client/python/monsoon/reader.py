"""Reading a job's model from outside the job."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _library
from ._handle import _ERRORS, _SLICE_MS
from ._library import Code
from .arrays import Floats, Ids, _as_ids
from .errors import MonsoonError, UsageError, WrongTypeError

_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "uint16", "BOOL": "bool", "C64": "complex64"},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Changes:
    """One page of a table's changes. Apply it to a copy in the order of these fields."""

    is_reset: bool  # forget all rows first
    ids: Ids
    values: Floats  # [len(ids), width]
    removed: Ids
    cursor: str  # to go on from, once the page has been applied
    is_complete: bool  # the copy has caught up


def _copy(address: int | None, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    if address and array.size:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


def _encode(what: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise WrongTypeError(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise UsageError(f"{text!r} cannot be {what}")
    return text.encode(errors="surrogateescape")


def _describe(entries: Any, count: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each one's type and shape, by its name."""
    return {
        each.name.decode(errors="surrogateescape"): (
            each.type.decode(),
            tuple(each.shape[: each.dimension_count]),
        )
        for each in entries[:count]
    }


class _Connection:
    """A reader of the C library, which only the process that opened it may use."""

    def __init__(self, file: Path | None, job: int) -> None:
        self._pid, self.lock = os.getpid(), threading.RLock()
        self._functions = _library.load()
        self._pointer = pointer = ctypes.c_void_p()
        close, pid, get_pid = self._functions["reader_close"], self._pid, os.getpid
        self.close = weakref.finalize(self, lambda: get_pid() == pid and close(pointer))
        self.close.atexit = False  # a daemon thread may still be reading
        path = file and os.fsencode(file)
        self._check(self._functions["reader_open"](path, job, ctypes.byref(pointer)))

    def _check(self, code: int) -> None:
        if code:
            cause = self._functions["reader_error"](self._pointer).decode(errors="replace")
            raise _ERRORS.get(code, MonsoonError)(cause)

    def call(self, name: str, timeout: float, *arguments: object) -> None:
        """Waits in slices, so that Python's signal handlers can run."""
        with self.lock:
            if not self.close.alive:
                raise UsageError("the reader is closed")
            if os.getpid() != self._pid:
                raise UsageError("a stream of changes cannot go on in a forked process")
            deadline = time.monotonic() + timeout
            code = self._functions[name](self._pointer, *arguments, _SLICE_MS)
            while code == Code.ETIMEOUT and time.monotonic() < deadline:
                code = self._functions["reader_wait"](self._pointer, _SLICE_MS)
            self._check(code)


class _Connections:
    """Those of one reader in one process. A stream of changes keeps its place in a connection, so
    each has one to itself while it lasts."""

    def __init__(self, file: Path | None, job: int) -> None:
        self.pid, self._file, self._job = os.getpid(), file, job
        self.shared = _Connection(file, job)
        self._all, self._idle = [self.shared], list[_Connection]()

    @contextlib.contextmanager
    def for_stream(self) -> Iterator[_Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            is_open = self.shared.close.alive
            connection = _Connection(self._file, self._job) if is_open else self.shared
            self._all.append(connection)
        try:
            yield connection
        finally:
            self._idle.append(connection)

    def close(self) -> None:
        for each in self._all:
            with each.lock:
                each.close()


class Reader:
    """The model of a running or ended job, from Cluster.reader. Reading changes nothing.

    A call waits out a failover or a restart, for `timeout` seconds at most. Threads may share a
    reader, and take turns. A forked or unpickled one connects again by itself.
    """

    def __init__(self, file: Path | None, job: int, timeout: float) -> None:
        if math.isnan(timeout) or timeout < 0:
            raise UsageError(f"the timeout must be a number of seconds, not {timeout}")
        if job >= 2**64:
            raise UsageError(f"{job} is not a job's id")
        self.job, self.timeout, self._file = job, timeout, file
        self._connections: _Connections | None = None
        model = self._model()
        self._tensors = _describe(model.tensors, model.tensor_count)
        tables = _describe(model.tables, model.table_count)
        self._widths = {name: shape[0] for name, (_, shape) in tables.items()}

    def __repr__(self) -> str:
        return f"<monsoon.Reader of job {self.job}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connections": None}

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connect().close()

    def _connect(self) -> _Connections:
        if self._connections is None or self._connections.pid != os.getpid():
            self._connections = _Connections(self._file, self.job)
        return self._connections

    def _model(self) -> _library.Model:
        model = _library.Model()
        self._connect().shared.call("reader_model", self.timeout, ctypes.byref(model))
        return model

    @property
    def tables(self) -> Mapping[str, int]:
        """Each table's width, by its name."""
        return dict(self._widths)

    @property
    def tensors(self) -> Mapping[str, tuple[int, ...]]:
        """Each dense tensor's shape, by its name."""
        return {name: shape for name, (_, shape) in self._tensors.items()}

    @property
    def iteration(self) -> int:
        """The job's, as the scheduler knows it now."""
        return int(self._model().iteration)

    def rows(self, name: str, ids: ArrayLike) -> Floats:
        """float32[*ids.shape, width]. An id with no row gives its initial values."""
        encoded, wanted = _encode("a table's name", name), _as_ids(name, ids)
        width = self._widths.get(name, 0)
        values = np.empty((*wanted.shape, width), np.float32)
        arguments = encoded, wanted.ctypes.data, wanted.size, values.ctypes.data, width
        self._connect().shared.call("reader_rows", self.timeout, *arguments)
        return values

    def tensor(self, name: str) -> NDArray[Any]:
        """Weights are float32. A PyTorch buffer keeps its type, unless that is bfloat16."""
        encoded = _encode("a tensor's name", name)
        kind, shape = self._tensors.get(name, ("F32", ()))
        values = np.empty(shape, _TYPES[kind])
        arguments = encoded, values.ctypes.data, values.nbytes
        self._connect().shared.call("reader_tensor", self.timeout, *arguments)
        if kind == "BF16":
            return np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return values

    def changes(
        self, name: str, since: str | None = None, *, follow: bool = False, interval: float = 0.25
    ) -> Iterator[Changes]:
        """The table's changes after the page whose cursor is `since`; by default, all its rows.

        It ends when a copy would have caught up. With `follow` it looks again every `interval`
        seconds, and ends when the job has ended and all its changes have been given.
        """
        if not interval >= 0:
            raise UsageError(f"the interval must be a number of seconds, not {interval}")
        pages = self._pages(name, since, follow, interval)
        # The first is fetched here, so that a wrong name or cursor is refused at once.
        return itertools.chain([next(pages)], pages)

    def _page(self, connection: _Connection, name: str, cursor: str | None) -> tuple[Changes, bool]:
        """The next page, and whether it is the job's last."""
        encoded = _encode("a table's name", name)
        since = None if cursor is None else _encode("a cursor", cursor)
        page = _library.Changes()
        with connection.lock:
            connection.call("reader_changes", self.timeout, encoded, since, ctypes.byref(page))
            changes = Changes(
                page.is_reset,
                _copy(page.ids, (page.count,), np.uint64),
                _copy(page.values, (page.count, self._widths[name]), np.float32),
                _copy(page.removed_ids, (page.removed_count,), np.uint64),
                page.cursor.decode(),
                page.is_complete,
            )
        return changes, page.is_last

    def _pages(
        self, name: str, cursor: str | None, follow: bool, interval: float
    ) -> Iterator[Changes]:
        was_complete = False
        with self._connect().for_stream() as connection:
            while True:
                page, is_last = self._page(connection, name, cursor)
                is_empty = not (page.is_reset or len(page.ids) or len(page.removed))
                if is_last or not (is_empty and was_complete):
                    yield page
                if is_last or (page.is_complete and not follow):
                    return
                cursor, was_complete = page.cursor, page.is_complete
                if was_complete:
                    time.sleep(interval)
