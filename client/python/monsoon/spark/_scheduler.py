"""The scheduler on the driver, and the commands that speak to it."""

from __future__ import annotations

import json
import subprocess
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from ..errors import MonsoonError
from ._scratch import Scratch, last_line

_START_S = 60
# Executors are busier hosts than the default allows for. A closed connection is still seen at once.
_NODE_TIMEOUT_S = 10


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


class Scheduler:
    def __init__(self, scratch: Scratch, bound: str, reached: str) -> None:
        self._scratch = scratch
        self._file = scratch.folder / "scheduler" / "cluster.json"
        self._log = scratch.folder / "scheduler.log"
        self._flags = [f"--listen={_bracketed(bound)}:0", f"--advertise={reached}"]
        self._start()
        self._flags = self._flags[1:]  # a restart takes the same port
        deadline = time.monotonic() + _START_S
        while not self._file.exists():
            self.tend()
            if time.monotonic() > deadline:
                raise MonsoonError("the scheduler did not start on the driver")
            time.sleep(0.01)
        self.cluster_file = self._file.read_bytes()

    def _start(self) -> None:
        flags = "--state=scheduler", f"--node-timeout={_NODE_TIMEOUT_S}", *self._flags
        with open(self._log, "wb") as log:
            self._process = self._scratch.start("scheduler", *flags, log=log)

    def tend(self) -> None:
        """Starts it again if it was killed."""
        status = self._process.poll()
        if status is not None and status > 0:
            cause = last_line(self._log.read_text(errors="replace"))
            raise MonsoonError(f"the scheduler on the driver: {cause}")
        if status is not None:
            self._start()

    def run(self, command: str, *words: str) -> str:
        self.tend()
        return self._scratch.run(command, f"--cluster={self._file}", *words)

    def ask(self, command: str, *words: str) -> Any:
        return json.loads(self.run(command, "--json", *words))

    def follow(self, job: str, say: Callable[[str], None]) -> threading.Thread:
        """The thread ends with the job's log."""
        words = "logs", job, "--follow", f"--cluster={self._file}"
        lines = self._scratch.start(*words, log=subprocess.PIPE).stdout

        def pass_on(lines: IO[bytes]) -> None:
            with lines:
                for line in lines:
                    say(line.decode(errors="replace").rstrip("\n"))

        thread = threading.Thread(target=pass_on, args=(lines,), daemon=True)
        thread.start()
        return thread
