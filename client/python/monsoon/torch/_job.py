"""A task has one session in its life, so within a job there is one optimizer."""

from __future__ import annotations

from collections.abc import Callable

from .._handle import has_job
from ..errors import UsageError
from ..session import Session

_session: Session | None = None
_optimizers_barrier: Callable[[], None] | None = None


def _joined() -> Session:
    global _session
    _session = _session or Session()
    return _session


def claim_session(barrier: Callable[[], None]) -> Session:
    """The session for a new optimizer: the job's, or outside a job a private one."""
    global _optimizers_barrier
    if not has_job():
        return Session()
    if _optimizers_barrier:
        raise UsageError(
            "a job has one monsoon.torch optimizer, and this is the second. Give the first all "
            "the parameters, in groups; an Embedding can have a method of its own"
        )
    _optimizers_barrier = barrier
    return _joined()


def barrier() -> None:
    """Waits until every other live worker has come to its barrier too, or has left the job. The
    model then shows all their steps."""
    if has_job():
        (_optimizers_barrier or _joined().barrier)()
