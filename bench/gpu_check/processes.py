"""Finding and ending this process's descendants, whatever sessions and groups they have made."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """A descendant whose parent ends then becomes this process's child, and can still be found."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")


def read(pid: int, name: str) -> str:
    """A file of /proc, which is empty once the process has gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def descendants(ancestor: int, spared: Collection[int] = ()) -> list[int]:
    """The live ones, without `spared` and theirs. Not every kernel lists a process's children."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        fields = read(pid, "stat").rpartition(")")[2].split()
        if fields and fields[0] != "Z" and pid not in spared:
            children.setdefault(int(fields[1]), []).append(pid)
    family = [ancestor]
    for member in family:
        family += children.get(member, [])
    return family[1:]


def end_descendants(spared: Collection[int] = ()) -> None:
    """Repeats, since one may start another meanwhile. One that hangs in the driver is given up."""
    deadline = time.monotonic() + 10
    while (pids := descendants(os.getpid(), spared)) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def with_subcommand(ancestor: int, subcommand: str) -> list[int]:
    """The descendants that are `monsoon SUBCOMMAND`."""
    return [
        pid
        for pid in descendants(ancestor)
        if read(pid, "cmdline").split("\0")[1:2] == [subcommand]
    ]
