"""The Python package of this checkout, for tests to import and for the scripts that they run."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from harness import BUILD, ROOT, wait_until

SOURCE = ROOT / "client" / "python"
os.environ["MONSOON_BUILD"] = str(BUILD)
sys.path.insert(0, str(SOURCE))

import monsoon as ps  # noqa: E402

__all__ = ["ps"]


def environment(folder):
    temporary = folder / "tmp"
    temporary.mkdir(exist_ok=True)
    paths = os.pathsep.join(map(str, [SOURCE, Path(__file__).parent / "python"]))
    added = {"PYTHONPATH": paths, "TMPDIR": temporary, "HERE": folder, "OMP_NUM_THREADS": 1}
    return {**os.environ, **{name: str(value) for name, value in added.items()}}


def processes_of(folder):
    """The ids of the processes that were started with environment(folder), or by one that was."""
    mark, found = f"HERE={folder}\0".encode(), []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def assert_nothing_is_left(folder):
    wait_until(lambda: not processes_of(folder), "the processes to end")
    wait_until(lambda: not any((folder / "tmp").glob("monsoon*")), "the temporary files to go")


@contextlib.contextmanager
def running(folder, script, python=sys.executable):
    """A script with a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        [python, "-u", "-c", textwrap.dedent(script)],
        cwd=folder,
        env=environment(folder),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()
