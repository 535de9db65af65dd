"""Ways for the live workers to agree. Every worker must make the same calls in the same order.

A replacement that is catching up with the job gets only its own value back.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Literal, TypeVar

import torch

from .._handle import has_job
from ..errors import UsageError
from ..session import rank, workers
from . import _collect, _job

Value = TypeVar("Value")


def barrier() -> None:
    """Waits until every other live worker has come to its barrier too, or has left the job. The
    model then shows all their steps."""
    if _job.worker:
        _job.worker.end_step()
    if has_job():
        (_job.worker or _job.joined()).barrier()


def all_gather(value: Value) -> dict[int, Value]:
    """Each live worker's value, by rank. It may be anything that pickles; tensors arrive on the
    CPU. It is meant for metrics and other small things, not for weights."""
    if not has_job() or workers() == 1:
        return {rank(): value}
    if worker := _job.worker:
        return _collect.gather(worker.meet, worker.room, value)
    session = _job.joined()
    return _collect.gather(_collect.Meetings(session).meet, _collect.room(session), value)


def all_reduce(value: Value, op: Literal["sum", "mean", "min", "max"] = "sum") -> Value:
    """Of a number or a tensor, over the live workers. It leaves `value` as it is."""
    is_tensor = isinstance(value, torch.Tensor)
    combine: dict[str, Any] = {"sum": operator.add, "mean": operator.add}
    combine |= (
        {"min": torch.minimum, "max": torch.maximum} if is_tensor else {"min": min, "max": max}
    )
    if op not in combine:
        raise UsageError(f"op is {op!r}, not one of {', '.join(combine)}")
    values = list(all_gather(value).values())
    total: Any = functools.reduce(combine[op], values)
    if op == "mean":
        total = total / len(values)
    result: Value = (
        total.detach().to(value.device, copy=True) if isinstance(value, torch.Tensor) else total
    )
    return result


def broadcast(value: Value, source: int | None = None) -> Value:
    """The value of rank `source`, or by default of the lowest live rank."""
    if source is None:
        source = min(all_gather(None))
    found = all_gather(value if rank() == source else None)
    if source not in found and not _job.is_catching_up:
        raise UsageError(
            f"rank {source} was not there to broadcast; the live ranks are {list(found)}"
        )
    result: Any = found.get(source, value)
    if isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor):
        result = result.to(value.device)
    taken: Value = result
    return taken


def is_main() -> bool:
    """Whether this is the worker that should save and print: the lowest live rank, unless it is a
    replacement that is going through epochs which the job has finished."""
    return not _job.is_catching_up and rank() == min(_job.worker.live if _job.worker else [0])


def iteration() -> int:
    """The steps that the whole job has taken: its rounds in sync mode, and all the workers' steps
    in async mode. A replacement can go on from here."""
    return _job.worker.iteration if _job.worker else 0
