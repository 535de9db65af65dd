"""A training task on an executor: it stores its data, and then runs the daemons that the driver
asks for, until the driver hangs up."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from pyspark import SparkFiles

from ..errors import MonsoonError
from ._executors import gpu_variables, task_context
from ._scratch import Scratch, last_line, stop
from ._staging import write_parcels

_CONNECT_S = 30
_REPORT_S = 0.2
_DRIVER_SILENCE_S = 600
_MOST_DEATHS, _SHORT_LIFE_S = 10, 60


@dataclass
class Invitation:
    """It travels inside Spark's task, and so is in no command line, variable or Spark setting."""

    driver: tuple[str, int]
    secret: bytes = field(repr=False)
    cluster_file: bytes = field(repr=False)


class _Daemon:
    def __init__(self, scratch: Scratch, role: str, *flags: str) -> None:
        self._scratch, self._role, self._flags = scratch, role, flags
        self._log = scratch.folder / f"{role}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._started_s, self._deaths = 0.0, 0

    def _check_death(self, status: int) -> None:
        where = f"the {self._role} on {socket.gethostname()}"
        if status > 0:
            raise MonsoonError(f"{where}: {last_line(self._log.read_text(errors='replace'))}")
        self._deaths = self._deaths + 1 if time.monotonic() < self._started_s + _SHORT_LIFE_S else 0
        if self._deaths > _MOST_DEATHS:
            raise MonsoonError(f"{where} keeps being killed; raise spark.executor.memoryOverhead")

    def keep(self, running: bool) -> None:
        if self._process and (status := self._process.poll()) is not None:
            self._check_death(status)
            self._process = None
        if self._process and not running:
            stop(self._process)
            self._process = None
        if running and not self._process:
            words = self._role, "--cluster=cluster.json", f"--state={self._role}", *self._flags
            with open(self._log, "wb") as log:
                self._process = self._scratch.start(*words, log=log)
            self._started_s = time.monotonic()


def _call_driver(invitation: Invitation) -> Connection[Any, Any]:
    try:
        connected = socket.create_connection(invitation.driver, _CONNECT_S)
        connected.settimeout(None)
        line: Connection[Any, Any] = Connection(connected.detach())
        answer_challenge(line, invitation.secret)
        deliver_challenge(line, invitation.secret)
    except (OSError, EOFError, AuthenticationError) as error:
        host, port = invitation.driver
        raise MonsoonError(
            f"the executor on {socket.gethostname()} cannot reach the driver at {host}:{port}: "
            f"{error}"
        ) from None
    return line


def _report(line: Connection[Any, Any], **report: Any) -> dict[str, bool] | None:
    """Returns the driver's orders, or None once it has hung up."""
    try:
        line.send_bytes(json.dumps(report).encode())
        return json.loads(line.recv_bytes()) if line.poll(_DRIVER_SILENCE_S) else None
    except (OSError, EOFError):
        return None


def run_node(parcels: Iterable[Any], invitation: Invitation) -> Iterator[None]:
    task = task_context().partitionId()
    executor = f"{socket.gethostname()}:{os.path.abspath(SparkFiles.getRootDirectory())}"
    with _call_driver(invitation) as line, Scratch() as scratch:
        if _report(line, task=task, executor=executor, is_ready=False) is None:
            return
        write_parcels(parcels, scratch.folder / "data")
        descriptor = os.open(scratch.folder / "cluster.json", os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.write(invitation.cluster_file)
        scratch.variables |= {"MONSOON_STAGED": str(scratch.folder / "data"), **gpu_variables()}
        server = _Daemon(scratch, "server")
        worker = _Daemon(scratch, "worker", "--slots=1", "--private")
        while orders := _report(line, task=task, executor=executor, is_ready=True):
            server.keep(orders["serve"])
            worker.keep(orders["work"])
            line.poll(_REPORT_S)
        # It waits for its trainer to end, as it could not if it were killed.
        worker.keep(False)
    yield None
