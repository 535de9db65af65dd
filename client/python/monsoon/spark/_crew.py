"""The driver's side of the training tasks: it has Spark run them, and tells each what to run.

Each task is a Spark job of its own. In one stage, the loss of an executor's shuffle files would
have Spark start them all again, and a barrier stage does so on any loss.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from pyspark import RDD, InheritableThread, SparkContext

from ..errors import MonsoonError
from ._executors import SPARK_ERRORS, cause_of, checked, on_executors
from ._node import Invitation, run_node
from ._staging import share_of

_LONGEST_REPORT_BYTES = 1 << 16
_SILENCE_S = 30
_LEAVE_S = 10
_LOST = re.compile("ExecutorLostFailure|FetchFailed|exited unexpectedly")


@dataclass
class _Member:
    task: int
    executor: str
    is_ready: bool = False
    serves: bool = False
    heard_s: float = 0


def driver_hosts(context: SparkContext) -> tuple[str, str]:
    """The address to listen on, and the one by which the executors reach it."""
    host = context.getConf().get("spark.driver.host", "localhost")
    return context.getConf().get("spark.driver.bindAddress", host).strip("[]"), host.strip("[]")


class Crew:
    """Use it in a `with`, which returns once the tasks have ended."""

    def __init__(self, parcels: RDD[Any], shares: int, cluster_file: bytes) -> None:
        self._parcels, self._context, self._shares = parcels, parcels.context, shares
        self.size = parcels.getNumPartitions()
        bound, reached = driver_hosts(self._context)
        family = socket.AF_INET6 if ":" in bound else socket.AF_INET
        self._listener = socket.create_server((bound, 0), family=family, backlog=1024)
        address = reached, self._listener.getsockname()[1]
        self._invitation = Invitation(address, secrets.token_bytes(32), cluster_file)
        self._tag = f"monsoon-{secrets.token_hex(8)}"
        self._lock = threading.Lock()
        self._members: dict[socket.socket, _Member | None] = {}
        self._failure: str | None = None
        self._is_over = self._has_started = False
        self._jobs: list[threading.Thread] = []

    def __enter__(self) -> Crew:
        threading.Thread(target=self._admit, daemon=True).start()
        return self

    def start(self) -> None:
        for task in range(self.size):
            # It takes on the caller's job group, so that cancelling that cancels this.
            job = InheritableThread(target=self._run_task, args=(task,), daemon=True)
            job.start()
            self._jobs.append(job)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_over = True
            leaving = {
                member.task for member in self._members.values() if member and member.is_ready
            }
            for line in (self._listener, *self._members):
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        deadline = time.monotonic() + _LEAVE_S
        for task in leaving:
            self._jobs[task].join(max(0, deadline - time.monotonic()))
        # Again and again, since a thread may be about to submit its job.
        while running := [job for job in self._jobs if job.is_alive()]:
            if self._context._jsc is None or time.monotonic() > deadline + _LEAVE_S:
                break
            self._context.cancelJobsWithTag(self._tag)
            running[0].join(0.2)

    def _run_task(self, task: int) -> None:
        try:
            self._context.addJobTag(self._tag)
            self._context.setJobDescription(f"monsoon: training task {task + 1} of {self.size}")
            while not self._is_over:
                self._run_job(task)
        except Exception as error:  # the thread that waits in `count` raises it
            cause = str(error) if isinstance(error, MonsoonError) else cause_of(error)
            self._failure = self._failure or cause

    def _run_job(self, task: int) -> None:
        node = on_executors(run_node, self._invitation)
        try:
            list(checked(self._context.runJob(self._parcels, node, [task])))
        except SPARK_ERRORS as error:
            # Spark gives a task up after four losses, which a long job may well see.
            if not _LOST.search(str(error)) or not self._has_started:
                raise

    def _admit(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._attend, args=(caller,), daemon=True).start()

    def _attend(self, caller: socket.socket) -> None:
        with self._lock:
            self._members[caller] = None
        caller.settimeout(None)
        line: Connection[Any, Any] = Connection(caller.dup().detach())
        with caller, line:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                deliver_challenge(line, self._invitation.secret)
                answer_challenge(line, self._invitation.secret)
                while not self._is_over:
                    report = json.loads(line.recv_bytes(_LONGEST_REPORT_BYTES))
                    line.send_bytes(json.dumps(self._orders_for(caller, report)).encode())
            with self._lock:
                del self._members[caller]

    def _orders_for(self, caller: socket.socket, report: dict[str, Any]) -> dict[str, bool]:
        with self._lock:
            member = self._members[caller] or _Member(report["task"], report["executor"])
            self._members[caller] = member
            member.is_ready, member.heard_s = report["is_ready"], time.monotonic()
            # One server an executor, or both replicas of a chunk could be lost with it.
            if member.is_ready and not any(
                other.serves and other.executor == member.executor for other in self._ready()
            ):
                member.serves = True
            # Training waits for a missing share, rather than go on without those rows.
            is_whole = len(self._held_shares(self._ready())) == self._shares
            self._has_started |= is_whole
            return {"serve": member.serves, "work": is_whole}

    def _present(self) -> list[_Member]:
        """A task is silent while it stores its data."""
        lately = time.monotonic() - _SILENCE_S
        members = [member for member in self._members.values() if member]
        return [member for member in members if not member.is_ready or member.heard_s > lately]

    def _ready(self) -> list[_Member]:
        return [member for member in self._present() if member.is_ready]

    def _held_shares(self, members: list[_Member]) -> set[int]:
        return {share_of(member.task, self.size, self._shares) for member in members}

    def count(self) -> Count:
        """Raises what any task has failed with."""
        if self._failure:
            raise MonsoonError(self._failure)
        with self._lock:
            present, ready = self._present(), self._ready()
            return Count(
                len({member.task for member in present}),
                len({member.task for member in ready}),
                sum(member.serves for member in ready),
                self._shares - len(self._held_shares(present)),
            )


@dataclass
class Count:
    running: int
    ready: int
    servers: int
    lost_shares: int
