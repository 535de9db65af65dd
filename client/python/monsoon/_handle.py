"""A session of the C library: its lifetime, its errors and its waits."""

from __future__ import annotations

import ctypes
import enum
import math
import os
import threading
import time
import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _interrupts, _library, _paths
from ._library import Code
from .errors import ClusterError, MismatchError, MonsoonError, UsageError, WaitTimeoutError

# Python runs its signal handlers only between calls into the library.
_SLICE_MS = 50
_COMPLAINT_S = 120
_ERRORS: dict[int, type[Exception]] = {
    Code.EINVAL: UsageError,
    Code.ENOMEM: MemoryError,
    Code.ETIMEOUT: WaitTimeoutError,
    Code.ECLUSTER: ClusterError,
    Code.EMISMATCH: MismatchError,
    Code.ELOST: ClusterError,
}


def has_job() -> bool:
    return bool(_library.load()["has_job"]())


def choice(kind: type[enum.IntEnum], name: str) -> int:
    """The value that a user has named in lower case."""
    if not isinstance(name, str) or name.upper() not in kind.__members__:
        known = ", ".join(each.lower() for each in kind.__members__)
        raise UsageError(f"the {kind.__name__.lower()} is {name!r}, not one of {known}")
    return kind[name.upper()]


class Handle:
    """Closing the session unmaps its arrays, so that happens only when the last view has gone."""

    def __init__(self, is_embedded: bool, timeout: float | None) -> None:
        self.timeout = timeout
        self._pid, self._get_pid = os.getpid(), os.getpid
        self._session = ctypes.c_void_p()
        self._lock = threading.Lock()  # autograd's hooks may run on other threads
        # What the library may still write to, by request; and the requests that nobody awaits.
        self.destinations: dict[int, object] = {}
        self.abandoned: list[int] = []
        self._functions = _library.load()
        if is_embedded:
            program = os.fsencode(_paths.program())
            self._check(self._functions["embed"](program, ctypes.byref(self._session)))
        else:
            self._check(self._functions["connect"](ctypes.byref(self._session)))

    def __del__(self) -> None:
        if self._session and self._get_pid() == self._pid:
            self._functions["close"](self._session)

    def __reduce__(self) -> str:
        raise TypeError("a monsoon session cannot be copied or pickled")

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def _error(self) -> str:
        return str(self._functions["error"](self._session).decode(errors="replace"))

    def _check(self, code: int) -> None:
        if code:
            raise _ERRORS.get(code, MonsoonError)(self._error())

    def attempt(self, name: str, *arguments: object) -> Any:
        """Returns what the function does."""
        if self.is_inherited:
            raise UsageError("a session cannot be used in a forked process, such as a DataLoader's")
        with self._lock:
            return self._functions[name](self._session, *arguments)

    def call(self, name: str, *arguments: object) -> None:
        self._check(self.attempt(name, *arguments))

    def wait(self, name: str, *arguments: object) -> None:
        """Calls a function whose last argument is a timeout, until it is done."""
        began, has_complained = time.monotonic(), False
        while True:
            code = self.attempt(name, *arguments, _SLICE_MS)
            waited = time.monotonic() - began
            if code != Code.ETIMEOUT or (self.timeout is not None and waited >= self.timeout):
                return self._check(code)
            _interrupts.deliver()
            if waited > _COMPLAINT_S and not has_complained:
                warnings.warn(f"monsoon is still waiting: {self._error()}", stacklevel=2)
                has_complained = True

    def forget_abandoned(self) -> None:
        for request in self.abandoned.copy():
            if self.attempt("wait", request, 0) != Code.ETIMEOUT:
                self.abandoned.remove(request)
                del self.destinations[request]

    def view(
        self, address: int | None, shape: tuple[int, ...], dtype: DTypeLike = np.float32
    ) -> NDArray[Any]:
        """The library's memory as an array, which keeps the session open."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size == 0:
            return np.empty(shape, dtype)
        if not address:
            raise MonsoonError(self._error())
        memory: Any = (ctypes.c_byte * size).from_address(address)
        memory.owner = self
        return np.frombuffer(memory, dtype).reshape(shape)
