"""What this process is to its job. A task has one session in its life, and so one Worker."""

from __future__ import annotations

import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .._handle import has_job
from ..errors import UsageError
from ..session import Session, member, task_rank, tasks

if TYPE_CHECKING:
    from ._share import Share
    from ._worker import Worker

worker: Worker | None = None
is_catching_up = False
share: Share | None = None  # of the latest evaluation, unless the script has trained since
start_by_hand: Callable[[], None] | None = None  # while prepare has had no optimizer
_session: Session | None = None


class _Seat(Session):
    """What a task's other processes know of its session, which only the first can use."""

    def __init__(self) -> None:
        self._is_task, self.rank, self.workers = True, task_rank(), tasks()
        self.is_sync = os.environ.get("MONSOON_CONSISTENCY") == "sync"


def joined() -> Session:
    global _session
    _session = _session or (_Seat() if member() else Session())
    return _session


def forget_torchrun() -> None:
    """`monsoon run` sets torchrun's variables for scripts that know nothing of monsoon. With them,
    a worker's framework would start DistributedDataParallel as well."""
    if os.environ.get("TORCHELASTIC_RUN_ID") == "monsoon":
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK TORCHELASTIC_RUN_ID"
        for name in names.split():
            os.environ.pop(name, None)


def refuse_other_launchers() -> None:
    for name, launcher in (("WORLD_SIZE", "torchrun"), ("SLURM_STEP_NUM_TASKS", "srun")):
        if not has_job() and os.environ.get(name, "1") not in ("", "0", "1"):
            raise UsageError(
                f"{launcher} has started {os.environ[name]} processes, and each would train a "
                "model of its own. Start the script with `monsoon run --workers N -- python ...` "
                f"or `monsoon submit`; or if they are meant to be separate, unset {name}"
            )


def claim_session() -> Session:
    """The session for a new Worker: the job's, or outside a job a private one."""
    refuse_other_launchers()
    if not has_job():
        return Session()
    if worker:
        raise UsageError(
            "a job's model is declared once, and this is the second time. For several modules or "
            "optimizers, use those of torch.optim and pass them all to one call of "
            "monsoon.torch.prepare"
        )
    return joined()


def start_again(session: Session, reason: str) -> NoReturn:
    """Has this task replaced. The replacement joins the job wherever that stands."""
    session.note(f"Task {session.rank} starts again: {reason}")
    sys.stdout.flush()
    time.sleep(0.2)  # for the note to leave
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError


def set_catching_up(is_behind: bool) -> None:
    """While a replacement goes through epochs that the job has finished, its model is not theirs.
    So torch.save then leaves alone the files that those epochs have written."""
    global is_catching_up
    is_catching_up = is_behind
    if is_behind and not hasattr(torch.save, "spares_files"):
        theirs = torch.save

        @functools.wraps(theirs)
        def save(obj: object, f: Any, *arguments: Any, **options: Any) -> None:
            if not (is_catching_up and isinstance(f, (str, os.PathLike)) and os.path.exists(f)):
                if worker:
                    worker.check_save(obj)
                theirs(obj, f, *arguments, **options)

        vars(save)["spares_files"] = True
        torch.save = save
