"""A private folder, and runs of the program, that cannot outlive this process.

Spark ends a cancelled task's Python with SIGKILL, so no `finally` can be relied on.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from .. import _paths
from ..errors import MonsoonError

_PR_SET_PDEATHSIG = 1
_STOP_S = 5

# Waits until every holder of the pipe has gone. A dying child's child may yet add a file.
_JANITOR = """
trap '' HUP INT TERM
read -r _
for _ in 1 2 3 4 5; do rm -rf -- "$1" && break; sleep 1; done
"""


def last_line(text: str) -> str:
    """Where the program names the cause of a failure."""
    lines = text.strip().splitlines()
    return lines[-1].removeprefix("monsoon: ") if lines else ""


def run_program(*words: str | Path, folder: Path | None = None) -> str:
    """For a short run. Returns its standard output."""
    return _finish(_start(words, folder, {}, (), subprocess.PIPE, subprocess.PIPE))


def _start(
    words: tuple[str | Path, ...],
    folder: Path | None,
    variables: dict[str, str],
    kept_descriptors: tuple[int, ...],
    output: int | IO[bytes],
    errors: int | IO[bytes],
) -> subprocess.Popen[bytes]:
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def die_with_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    program = _paths.program()
    try:
        return subprocess.Popen(
            [program, *words],
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            pass_fds=kept_descriptors,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
    except OSError as error:
        raise MonsoonError(f"cannot run {program}: {error.strerror}") from None


def _finish(process: subprocess.Popen[bytes]) -> str:
    with process:
        try:
            output, errors = process.communicate()
        finally:
            process.kill()
    if process.returncode < 0:
        raise MonsoonError(f"monsoon was killed: {signal.strsignal(-process.returncode)}")
    if process.returncode:
        raise MonsoonError(last_line(errors.decode(errors="replace")))
    return output.decode(errors="replace")


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


class Scratch:
    """Use it in a `with`, on one thread: the children die when their starting thread ends."""

    def __init__(self) -> None:
        # An executor's own disks, where it has them.
        disks = [disk for disk in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if disk]
        disk = disks[os.getpid() % len(disks)] if disks else None
        usable = disk if disk and os.access(disk, os.W_OK) else None
        self.folder = Path(tempfile.mkdtemp(prefix="monsoon-spark-", dir=usable)).resolve()
        self.variables = {"TMPDIR": str(self.folder)}
        self._daemons: list[subprocess.Popen[bytes]] = []
        watched, self._lifeline = os.pipe()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "monsoon-janitor", self.folder],
            cwd="/",
            stdin=watched,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(watched)

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        # A line, since a fork of the user's may hold the pipe open.
        os.write(self._lifeline, b"\n")
        os.close(self._lifeline)
        self._janitor.wait()

    def start(self, *words: str | Path, log: int | IO[bytes]) -> subprocess.Popen[bytes]:
        daemon = _start(words, self.folder, self.variables, (self._lifeline,), log, log)
        self._daemons.append(daemon)
        return daemon

    def run(self, *words: str | Path) -> str:
        pipe = subprocess.PIPE
        return _finish(_start(words, self.folder, self.variables, (self._lifeline,), pipe, pipe))
