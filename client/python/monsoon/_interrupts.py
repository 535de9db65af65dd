"""Keeps Ctrl-C from falling between a call into the library and the record of what it did.

Within a guarded function it is held back until a wait's slice has run out, or the function ends.
"""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# signal.signal spends several microseconds on making enums, and this is called at each step.
_raw = vars(signal)["_signal"]
_handler: Callable[[int, FrameType | None], object] | None = None
_held: list[FrameType | None] = []


def _hold(_: int, frame: FrameType | None) -> None:
    _held[:] = [frame]


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def deliver() -> None:
    if _held and _handler and _is_main_thread():
        _handler(signal.SIGINT, _held.pop())


def guarded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        global _handler
        handler = _raw.getsignal(signal.SIGINT)
        if handler is _hold or not callable(handler) or not _is_main_thread():
            return function(*arguments, **options)
        _handler = handler
        _raw.signal(signal.SIGINT, _hold)
        try:
            return function(*arguments, **options)
        finally:
            _raw.signal(signal.SIGINT, handler)
            deliver()

    return run
