"""Ways for the live workers to agree. Every worker must make the same calls in the same order.

A replacement that is catching up with the job gets the results that the job got between those
epochs, if they were small, and otherwise only its own value.

In a group, each process is a worker here. Its leader brings the values of all to the meeting.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

from .._handle import has_job
from ..errors import UsageError
from ..session import members, rank, task_rank, tasks
from . import _collect, _job, _share
from ._group.link import Act, together

Value = TypeVar("Value")
Result = TypeVar("Result")


def barrier() -> None:
    """Waits until every other live worker has come to its barrier too, or has left the job. The
    model then shows all their steps."""
    if _job.worker:
        if _job.worker.rehearsal:
            return
        _job.worker.end_step()
    if has_job():
        together(
            Act.BARRIER, None, lambda _: (_job.worker or _job.joined()).barrier(), lambda _: None
        )


def _gather_tasks(value: Value) -> dict[int, Value]:
    worker = _job.worker
    if not has_job() or tasks() == 1 or (worker and worker.rehearsal):
        return {task_rank(): value}
    if worker:
        return _collect.gather(worker.meet, worker.room, value)
    session = _job.joined()
    return _collect.gather(_collect.Meetings(session).meet, _collect.room(session), value)


def _by_rank(found: dict[int, dict[int, Value]]) -> dict[int, Value]:
    """From each task's values by member."""
    return {task * members() + at: x for task, own in found.items() for at, x in own.items()}


def _own(values: dict[int, Value]) -> dict[int, Value]:
    return _by_rank({task_rank(): values})


def gather_live(value: Value) -> dict[int, Value]:
    """As all_gather, but a replacement is told nothing of the past."""
    return together(Act.GATHER, value, lambda own: _by_rank(_gather_tasks(own)), _own)


def _combine_parts(value: Value, combine: Callable[[dict[int, Value]], Result]) -> Result:
    def lead(own: dict[int, Value]) -> Result:
        return _as_the_job_had(combine(_by_rank(_share.gather(own, _gather_tasks))))

    return together(Act.GATHER, value, lead, lambda own: combine(_own(own)))


def _as_the_job_had(result: Value) -> Value:
    if _job.share and _job.share.is_open:
        return _job.share.recall(result)
    return _job.worker.recall(result) if _job.worker else result


def all_gather(value: Value) -> dict[int, Value]:
    """Each live worker's value, by rank. It may be anything that pickles; tensors arrive on the
    CPU. It is meant for metrics and other small things, not for weights."""
    return _combine_parts(value, dict)


def all_reduce(value: Value, op: Literal["sum", "mean", "min", "max"] = "sum") -> Value:
    """Of a number or a tensor, over the live workers. It leaves `value` as it is."""
    is_tensor = isinstance(value, torch.Tensor)
    combine: dict[str, Any] = {"sum": operator.add, "mean": operator.add}
    combine |= (
        {"min": torch.minimum, "max": torch.maximum} if is_tensor else {"min": min, "max": max}
    )
    if op not in combine:
        raise UsageError(f"op is {op!r}, not one of {', '.join(combine)}")

    def reduce(found: dict[int, Any]) -> Any:
        total = functools.reduce(combine[op], found.values())
        return total / len(found) if op == "mean" else total

    total = _combine_parts(value, reduce)
    result: Value = (
        total.detach().to(value.device, copy=True) if isinstance(value, torch.Tensor) else total
    )
    return result


def broadcast(value: Value, source: int | None = None) -> Value:
    """The value of rank `source`, or by default of the lowest live rank."""
    if source is None:
        source = min(gather_live(None))

    def lead(own: dict[int, Any]) -> Any:
        found, worker = _by_rank(_gather_tasks(own)), _job.worker
        if source not in found and not (_job.is_catching_up or (worker and worker.was_late)):
            raise UsageError(
                f"rank {source} was not there to broadcast; the live ranks are {list(found)}"
            )
        return _as_the_job_had(found.get(source, value))

    given = value if rank() == source else None
    result: Any = together(Act.GATHER, given, lead, lambda own: _own(own).get(source, value))
    if isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor):
        result = result.to(value.device)
    taken: Value = result
    return taken


def is_main() -> bool:
    """Whether this is the worker that should save and print: the lowest live rank, unless it is a
    replacement that is going through epochs which the job has finished."""
    return not _job.is_catching_up and (_job.worker.is_main if _job.worker else rank() == 0)


def iteration() -> int:
    """The steps that the whole job has taken: its rounds in sync mode, and all the workers' steps
    in async mode. A replacement can go on from here."""
    return _job.worker.iteration if _job.worker else 0
