"""Carries any Python value between the workers, a part at each meeting."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .. import _library
from ..session import Session, task_rank
from . import _job
from ._values import as_bytes

Meet = Callable[[bytes, bool], dict[int, bytes]]


def room(session: Session) -> int:
    return _library.GATHER_BYTES // session.workers


class Meetings:
    """Barriers at the scheduler, which leave the ticket at hand and the arrays as they are."""

    def __init__(self, session: Session) -> None:
        self._session, self._has_met = session, False

    def at(self, number: int | None, data: bytes, keeps_ticket: bool) -> dict[int, bytes]:
        """Nothing, for a replacement that comes after the job has passed that barrier."""
        session = self._session
        session._work.gather(data, number, keeps_ticket)
        found = session._work.gathered(session.workers)
        if self._has_met and not found:
            _job.start_again(session, "the scheduler was lost with what the workers had gathered")
        self._has_met = bool(found)
        return found

    def meet(self, data: bytes, goes_on: bool = False) -> dict[int, bytes]:
        return self.at(None, data, True)


def _rebuild(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).view(shape)


class _Pickler(pickle.Pickler):
    """A tensor arrives on the CPU, without the rest of the storage that it is a view of."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor) and thing.layout == torch.strided:
            data = as_bytes([thing])[0] if thing.numel() else b""
            return _rebuild, (data, thing.dtype, tuple(thing.shape))
        return NotImplemented


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def gather(meet: Meet, size: int, value: Any) -> dict[int, Any]:
    """By rank. A worker that is lost before its last part counts as absent."""
    data, size = dumps(value), size - 1
    parts: dict[int, list[bytes]] = {}
    whole: dict[int, Any] = {}
    start = 0
    while start == 0 or parts:
        has_more = start + size < len(data)
        found = meet(bytes([has_more]) + data[start : start + size], start > 0)
        before = parts if start else {each: [] for each in found}
        parts = {each: [*held, found[each][1:]] for each, held in before.items() if found.get(each)}
        for each in [each for each in parts if not found[each][0]]:
            whole[each] = pickle.loads(b"".join(parts.pop(each)))
        start += size
    if task_rank() not in whole:
        whole[task_rank()] = pickle.loads(data)
    return dict(sorted(whole.items()))
