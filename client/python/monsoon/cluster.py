"""Jobs on a standing cluster."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import Any, Literal

from . import _program
from ._program import PathLike, flags
from .errors import ClusterError, UsageError, WaitTimeoutError
from .reader import Reader

_READ_TIMEOUT_S = 60
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclasses.dataclass(frozen=True)
class JobStatus:
    """How a job stood. `fields` has all that `monsoon status --json` gives."""

    id: int
    name: str
    user: str
    state: State
    reason: str
    iteration: int
    loss: float | None
    samples_per_second: float
    fields: Mapping[str, Any] = dataclasses.field(repr=False, compare=False)

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


@dataclasses.dataclass(frozen=True)
class Node:
    """`fields` has all that `monsoon nodes --json` gives."""

    id: str
    role: Literal["scheduler", "server", "worker"]
    host: str
    pid: int
    state: Literal["alive", "suspect", "dead", "draining", "faulty"]
    fields: Mapping[str, Any] = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class LogLine:
    time: float  # seconds since 1970
    task: int | None  # a rank, or None for the job's own notes
    text: str


class JobError(ClusterError):
    """A job failed or was cancelled. `status` is its last."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        ending = "failed" if self.status.state == "failed" else "was cancelled"
        return f"job {self.status.id} {ending}: {self.status.reason}".removesuffix(": ")


JobId = int | str | JobStatus


def _status(job: Mapping[str, Any]) -> JobStatus:
    return JobStatus(
        id=int(job["id"]),
        name=job["name"],
        user=job["user"],
        state=job["state"],
        reason=job["reason"] or "",
        iteration=job["iteration"],
        loss=job["loss"],
        samples_per_second=job["samples_per_second"],
        fields=job,
    )


def _id(job: JobId) -> str:
    text = str(job.id if isinstance(job, JobStatus) else job)
    if not text.isdecimal():
        raise UsageError(f"{job!r} is not a job's id")
    return text


class Cluster:
    """The cluster of a cluster file; by default, of the one that the `monsoon` command would use.

    Keyword options are the commands' flags, with `_` for `-`. `timeout` is how many seconds a
    request may take to be answered. No timeout, and no Ctrl-C, ever ends a job.
    """

    def __init__(self, file: PathLike | None = None, *, timeout: float | None = None) -> None:
        self.file = None if file is None else Path(file).absolute()
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"Cluster({self.file and str(self.file)!r})"

    def _words(self, command: str, *words: str, **options: object) -> list[str]:
        return [command, *words, *flags({"cluster": self.file, "timeout": self.timeout, **options})]

    def submit(self, command: Sequence[PathLike] | str = "train", **options: object) -> int:
        """Queues a job and returns its id. `command` is "train", "test", "features" or a list:

        cluster.submit(solver="solver.prototxt", workers=(2, 8), set={"base_lr": 0.01})
        cluster.submit(["python", "train.py"], files="train.py", workers=4, servers=2)
        """
        if not isinstance(command, str):
            words = [*self._words("submit", **options), "--", *map(os.fsdecode, command)]
        elif command in ("train", "test", "features"):
            words = self._words("submit", command, **options)
        else:
            raise UsageError(f"give the command as a list of words, not as {command!r}")
        return int(_program.output(words).split()[0])

    def resubmit(self, job: JobId, **options: object) -> int:
        """Runs a job again, with these flags replaced. Returns the new id.

        With `resume=True` it goes on from that job's last checkpoint.
        """
        return int(_program.output(self._words("resubmit", _id(job), **options)).split()[0])

    def status(self, job: JobId) -> JobStatus:
        return _status(_program.ask(self._words("status", _id(job))))

    def jobs(self, **options: object) -> list[JobStatus]:
        """The latest jobs, with the newest last. The options filter them, as `state="running"`."""
        return [_status(job) for job in _program.ask(self._words("jobs", **options))]

    def nodes(self) -> list[Node]:
        return [
            Node(node["id"], node["role"], node["host"], node["pid"], node["state"], node)
            for node in _program.ask(self._words("nodes"))
        ]

    def watch(
        self, job: JobId, *, interval: float = 0.5, timeout: float | None = None
    ) -> Iterator[JobStatus]:
        """Yields the status whenever it has changed, up to and including the last."""
        began, shown = monotonic(), None
        while True:
            status = self.status(job)
            if status != shown:
                yield (shown := status)
            if status.has_ended:
                return
            left = interval if timeout is None else began + timeout - monotonic()
            if timeout is not None and left <= 0:
                raise WaitTimeoutError(
                    f"timed out waiting for job {status.id}, which is {status.state}"
                    + (status.reason and f": {status.reason}")
                )
            sleep(min(interval, left))

    def wait(self, job: JobId, *, timeout: float | None = None) -> JobStatus:
        """Returns once the job has succeeded. Raises JobError if it ends otherwise."""
        *_, status = self.watch(job, interval=0.2, timeout=timeout)
        if status.state != "succeeded":
            raise JobError(status)
        return status

    def logs(
        self, job: JobId, *, task: int | None = None, follow: bool = False
    ) -> Iterator[LogLine]:
        """The job's log so far, or with `follow`, until the job ends in any way."""
        if follow:
            return self._follow(job, task)
        lines = _program.ask(self._words("logs", _id(job), task=task))
        return (LogLine(line["time"], line["task"], line["text"]) for line in lines)

    def _follow(self, job: JobId, task: int | None) -> Iterator[LogLine]:
        words = self._words("logs", _id(job), task=task, follow=True, json=True, timeout=None)
        with _program.Run(words) as run:
            for line in map(json.loads, run.output):
                yield LogLine(line["time"], line["task"], line["text"])
            failure = run.failure()
        if failure and self.status(job).state not in ("failed", "cancelled"):
            raise failure

    def cancel(self, job: JobId) -> JobStatus:
        _program.output(self._words("cancel", _id(job)))
        return self.status(job)

    def save(self, job: JobId) -> JobStatus:
        """Has a running job take a snapshot, or deliver its outputs, and waits for that."""
        _program.output(self._words("save", _id(job)))
        return self.status(job)

    def export(self, job: JobId, folder: PathLike, *, older: bool = False) -> int:
        """Writes the job's model into the folder, and returns its iteration."""
        words = self._words("export", _id(job), str(Path(folder).absolute()), older=older)
        return int(_program.ask(words)["iteration"])

    def reader(self, job: JobId, *, timeout: float | None = None) -> Reader:
        """Reads the model of a running or ended job. It waits until the job has one.

        `timeout` is for this and each of the reader's calls: by default the cluster's, or a minute.
        """
        limits = (each for each in (timeout, self.timeout) if each is not None)
        return Reader(self.file, int(_id(job)), next(limits, _READ_TIMEOUT_S))

    def fetch(
        self, job: JobId, output: PathLike | None = None, *, only: str | Sequence[str] | None = None
    ) -> list[Path]:
        """Brings the job's outputs, or those that match `only`, and returns their paths."""
        files = _program.ask(self._words("fetch", _id(job), output=output, only=only))
        return [Path(file["path"]) for file in files]
