"""Runs the `monsoon` program, and turns its failures into exceptions."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from . import _paths
from .errors import MonsoonError, UsageError, WaitTimeoutError

PathLike = str | os.PathLike[str]

# How long an interrupted command may take to write its snapshot and stop its children.
_GRACE_S = 60
# The program splits these flags' values at commas, and does not take them twice.
_JOINED = frozenset({"blobs", "weights", "then-features", "state"})
# Commands that would go on computing if Python were killed.
_LOCAL_WORK = frozenset({"train", "test", "features"})
_PR_SET_PDEATHSIG = 1


def flags(options: Mapping[str, object]) -> list[str]:
    """`max_iter=5` gives `--max-iter=5`. True gives a bare flag; None and False give nothing; a
    list repeats the flag; a mapping repeats it with NAME=VALUE; `workers=(2, 8)` gives 2:8."""
    words = []
    for key, value in options.items():
        name = key.replace("_", "-")
        if value is None or value is False:
            continue
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, Mapping):
            words += [f"--{name}={field}={_text(each)}" for field, each in value.items()]
        elif not isinstance(value, (list, tuple)):
            words.append(f"--{name}={_text(value)}")
        elif name in _JOINED or name in ("workers", "servers"):
            words.append(f"--{name}={(',' if name in _JOINED else ':').join(map(_text, value))}")
        else:
            words += [f"--{name}={_text(each)}" for each in value]
    return words


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.fsdecode(value) if isinstance(value, (os.PathLike, bytes)) else str(value)


def _end_with_parent() -> Callable[[], object]:
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


class Run:
    """A running command. Leaving its `with` block in any way leaves no process behind."""

    def __init__(self, words: Sequence[str], *, shows_log: bool = False) -> None:
        self._last_line = ""
        # In a session of its own, Ctrl-C reaches it once, from us, as it does in a notebook.
        self._process = subprocess.Popen(
            [str(_paths.program()), *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            preexec_fn=_end_with_parent() if words[0] in _LOCAL_WORK else None,
        )
        assert self._process.stdout and self._process.stderr
        self.output: IO[str] = self._process.stdout
        self._reader = threading.Thread(
            target=self._read_log, args=(self._process.stderr, shows_log), daemon=True
        )
        self._reader.start()

    def _read_log(self, log: IO[str], is_shown: bool) -> None:
        with log:
            for line in log:
                self._last_line = line.strip() or self._last_line
                if is_shown:
                    with contextlib.suppress(OSError, ValueError):
                        sys.stderr.write(line)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
        finally:
            self._process.kill()
            self._process.wait()
            self.output.close()

    def failure(self) -> MonsoonError | None:
        """Waits for the command's end."""
        status = self._process.wait()
        self._reader.join()
        cause = self._last_line.removeprefix("monsoon: ")
        if status < 0:
            return MonsoonError(f"the monsoon program was ended by signal {-status}")
        if status == 2:
            return UsageError(cause)
        if status and cause.startswith("timed out"):
            return WaitTimeoutError(cause)
        return MonsoonError(cause) if status else None


def output(words: Sequence[str], *, shows_log: bool = False) -> str:
    with Run(words, shows_log=shows_log) as run:
        text = run.output.read()
        if failure := run.failure():
            raise failure
        return text


def ask(words: Sequence[str], *, shows_log: bool = False) -> Any:
    return json.loads(output([*words, "--json"], shows_log=shows_log))
