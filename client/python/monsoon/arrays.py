"""The two things that servers hold: dense tensors, and tables of rows."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _library
from ._handle import Handle
from ._interrupts import guarded
from ._program import PathLike
from ._work import Work
from .errors import UsageError, WrongTypeError

Floats = NDArray[np.float32]
Ids = NDArray[np.uint64]


def as_floats(what: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """Plain numbers are converted. Arrays are not, since that would hide a copy."""
    array = np.asarray(values)
    if not hasattr(values, "dtype") and array.dtype.kind in "iuf":
        array = array.astype(np.float32)
    if array.dtype != np.float32:
        raise WrongTypeError(f"{what} must be float32, not {array.dtype}")
    if shape is not None and array.shape != shape:
        raise UsageError(f"{what} must have the shape {shape}, not {array.shape}")
    return array


def _as_ids(table: str, ids: ArrayLike) -> Ids:
    """A negative id stands for the unsigned one with the same bits."""
    array = np.asarray(ids)
    if array.dtype.kind in "fO" and not hasattr(ids, "dtype"):
        # NumPy makes floats of an empty list, and of one with small ids and ids from 2**63 up.
        numbers = np.array(ids, object)
        if all(isinstance(each, int) and -(2**63) <= each < 2**64 for each in numbers.flat):
            array = np.array(numbers % 2**64, np.uint64)
    if array.dtype.kind not in "iu":
        raise WrongTypeError(
            f'the ids for table "{table}" must be 64-bit integers, not {array.dtype}'
        )
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.asarray(array, np.uint64, order="C")


class Tensor:
    """A dense tensor, from Session.tensor."""

    def __init__(self, work: Work, index: int, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape = name, shape
        self._work, self._index = work, index

    def __repr__(self) -> str:
        return f"<monsoon.Tensor {self.name!r} of shape {self.shape}>"

    def _array(self, function: str, *arguments: int) -> Floats:
        handle = self._work.handle
        return handle.view(handle.attempt(function, self._index, *arguments), self.shape)

    @property
    def weights(self) -> Floats:
        """The memory that the servers write to, so each step changes it in place."""
        self._work.settle()
        return self._array("weights")

    @property
    def gradient(self) -> Floats:
        """The memory that the servers read. Fill it and call push(), and nothing is copied."""
        self._work.settle()
        return self._array("gradient")

    def push(self, gradient: ArrayLike | None = None) -> None:
        """Gives the next step a gradient for this tensor; for a shared one, its new values."""
        self._work.need_ticket()
        if gradient is not None:
            self.gradient[...] = as_floats(f'the gradient of "{self.name}"', gradient, self.shape)
        self._work.ready.add(self._index)


class Pull:
    """Rows that are on their way, from Table.prefetch."""

    def __init__(self, handle: Handle, request: int, values: Floats, *others: Floats) -> None:
        self._handle, self._values = handle, values
        self._request: int | None = request
        handle.destinations[request] = values, others

    def __del__(self) -> None:
        if self._request is not None:
            self._handle.abandoned.append(self._request)

    @guarded
    def wait(self) -> Floats:
        if self._request is not None:
            self._handle.wait("wait", self._request)
            request, self._request = self._request, None
            del self._handle.destinations[request]
        return self._values


class Table:
    """Rows of `width` values under 64-bit ids, from Session.table."""

    def __init__(self, work: Work, index: int, name: str, width: int) -> None:
        self.name, self.width = name, width
        self._work, self._handle, self._index = work, work.handle, index

    def __repr__(self) -> str:
        return f"<monsoon.Table {self.name!r} of width {self.width}>"

    def _row_size(self, with_state: bool) -> int:
        return int(self._handle.attempt("row_size", self._index, with_state))

    def _rows(self, what: str, ids: Ids, values: ArrayLike, width: int) -> Floats:
        array = as_floats(f'the {what} for table "{self.name}"', values, (*ids.shape, width))
        return np.ascontiguousarray(array)

    @guarded
    def prefetch(self, ids: ArrayLike) -> Pull:
        """Begins a pull, which sees every step that this task has taken so far."""
        keys = _as_ids(self.name, ids)
        self._work.need_start()
        values, request = np.empty((*keys.shape, self.width), np.float32), ctypes.c_uint64()
        self._handle.call(
            "pull_rows", self._index, keys.ctypes.data, keys.size, values.ctypes.data, request
        )
        return Pull(self._handle, request.value, values)

    def pull(self, ids: ArrayLike) -> Floats:
        """The rows of these ids, in the shape of `ids` with one more axis."""
        self._work.settle_to_read()
        return self.prefetch(ids).wait()

    def push(self, ids: ArrayLike, gradients: ArrayLike) -> None:
        """Adds to the next step. A repeated id's gradients are summed."""
        keys = _as_ids(self.name, ids)
        rows = self._rows("gradients", keys, gradients, self.width)
        self._work.need_ticket()
        self._work.rows.append((self._index, keys.copy(), rows.copy()))

    def store(self, ids: ArrayLike, values: ArrayLike, *, with_state: bool = False) -> None:
        """Sets rows, before training begins. Servers that have begun ignore it."""
        keys = _as_ids(self.name, ids)
        rows = self._rows("values", keys, values, self._row_size(with_state))
        if self._work.can_store():
            self._handle.wait(
                "store_rows", self._index, keys.ctypes.data, keys.size, rows.ctypes.data, with_state
            )

    def pages(self, *, with_state: bool = False) -> Iterator[tuple[Ids, Floats]]:
        """All the rows that have been made, as ids and values, a few at a time and in no order."""
        self._work.settle_to_read()
        page, width = _library.Rows(), self._row_size(with_state)
        if self._work.scan is not None:  # an unfinished one would go on where it stopped
            self._handle.wait("read_rows", self._index, not with_state, page)
        self._work.scan = scan = object()
        while True:
            if self._work.scan is not scan:
                raise UsageError(f'a step or another reading has cut short that of "{self.name}"')
            self._handle.wait("read_rows", self._index, with_state, page)
            if page.count == 0:
                self._work.scan = None
                return
            ids = self._handle.view(page.ids, (page.count,), np.uint64)
            yield ids.copy(), self._handle.view(page.values, (page.count, width)).copy()

    def read(self, *, with_state: bool = False) -> tuple[Ids, Floats]:
        """All the rows that have been made, in the order of their ids."""
        none = np.empty(0, np.uint64), np.empty((0, self._row_size(with_state)), np.float32)
        ids, values = map(np.concatenate, zip(none, *self.pages(with_state=with_state)))
        order = np.argsort(ids)
        return ids[order], values[order]

    def export(self, prefix: PathLike, *, with_state: bool = False) -> None:
        """Writes PREFIX.ids.npy, PREFIX.values.npy and perhaps PREFIX.state.npy, page by page."""
        self._work.settle_to_read()
        self._handle.wait("export_table", self._index, os.fsencode(prefix), with_state)

    def restore(self, prefix: PathLike) -> None:
        """Stores the rows that `export` wrote."""
        if self._work.can_store():
            self._handle.wait("import_table", self._index, os.fsencode(prefix))


@guarded
def pull_tables(lookups: Sequence[tuple[Table, NDArray[Any], Floats]]) -> Pull:
    """Begins to fill each array with the rows of its 64-bit ids, in one request. The arrays are
    contiguous, and the tables are of one session."""
    handle, request = lookups[0][0]._handle, ctypes.c_uint64()
    listed = (_library.Lookup * len(lookups))(
        *(
            _library.Lookup(table._index, x.ctypes.data, len(x), y.ctypes.data)
            for table, x, y in lookups
        )
    )
    handle.call("pull_tables", listed, len(listed), request)
    return Pull(handle, request.value, *(values for _, _, values in lookups))
