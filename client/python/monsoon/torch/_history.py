"""The results of the collectives between a job's passes, for a replacement to be told again.

A script keeps its best loss so far, its patience and the like in variables that die with it. Given
the same results for the epochs that it passes over, a replacement works out the same values.
"""

from __future__ import annotations

import collections
import os
import pickle
import sys
import zlib
from typing import Any

from ..session import Session
from ._collect import dumps
from ._values import Blob

_CAPACITY, _LARGEST_BYTES, _MOST_CALLS = 32 << 10, 1024, 16
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _call_site() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return os.path.basename(frame.f_code.co_filename), frame.f_lineno


class History:
    """A result is known by its pass, its line of the script and its turn there."""

    def __init__(self, session: Session) -> None:
        self.blob = Blob(session, ".history", _CAPACITY, "copied")
        self._unsent: dict[tuple[int, int], bytes] = {}
        self._number = 0
        self.has_told = False
        self._calls: collections.Counter[tuple[str, int]] = collections.Counter()

    def _read(self) -> dict[tuple[int, int], bytes]:
        data = self.blob.read()
        try:
            return dict(pickle.loads(zlib.decompress(data)))
        except zlib.error:  # it is empty, or two workers' pushes have each got a part in
            return {}

    def settle(self, number: int, result: Any, was_absent: bool, is_the_jobs: bool) -> Any:
        """The job's result for a call that this worker `was_absent` from, if it is known."""
        if number != self._number:
            self._number = number
            self._calls.clear()
        site = _call_site()
        self._calls[site] += 1
        if self._calls[site] > _MOST_CALLS:
            return result
        key = number, zlib.crc32(repr((site, self._calls[site])).encode())
        if was_absent and (known := self._read().get(key)):
            self.has_told = True
            return pickle.loads(known)
        if is_the_jobs and len(data := dumps(result)) <= _LARGEST_BYTES:
            self._unsent[key] = data
        return result

    def stage(self) -> list[int]:
        """Returns the tensors to push. The oldest results make room."""
        if not self._unsent:
            return []
        known, self._unsent = sorted((self._read() | self._unsent).items()), {}
        while len(data := zlib.compress(pickle.dumps(known))) > _CAPACITY:
            del known[: len(known) // 8 + 1]
        self.blob.write_for_push(data)
        return [self.blob.index]
