"""The Python package of this checkout, for tests to import and for the scripts that they run."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from cluster import Submitted
from harness import BUILD, ROOT, wait_until
from local_runs import kept_folders

SOURCE = ROOT / "client" / "python"
SCRIPTS = ROOT / "test" / "e2e" / "python"
os.environ["MONSOON_BUILD"] = str(BUILD)
sys.path.insert(0, str(SOURCE))

import monsoon as ps  # noqa: E402

__all__ = ["ps"]


def _added(folder):
    paths = os.pathsep.join(map(str, [SOURCE, SCRIPTS]))
    return {"PYTHONPATH": paths, "HERE": str(folder), "OMP_NUM_THREADS": "1"}


def environment(folder):
    (folder / "tmp").mkdir(exist_ok=True)
    return {**os.environ, **_added(folder), "TMPDIR": str(folder / "tmp")}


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
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def torch_python():
    return os.environ.get("MONSOON_TEST_PYTHON", sys.executable)


def run_checks(folder, script, *names, python=sys.executable):
    """Runs a script of test/e2e/python as a user would, with no job around it."""
    command = [python, SCRIPTS / script, *names]
    subprocess.run(command, cwd=folder, env=environment(folder), timeout=600, check=True)
    assert_nothing_is_left(folder)


def run_job(monsoon, flags, script, name, python=sys.executable, status=0):
    """Runs one function of such a script in each task of a local job."""
    command = ["run", *flags.split(), "--", python, SCRIPTS / script, name]
    result = monsoon.run(*command, env=environment(monsoon.folder), status=status, timeout=600)
    for kept in kept_folders(result.stderr):
        shutil.rmtree(kept)
    assert_nothing_is_left(monsoon.folder)
    return result


def submit_command(cluster, flags, command):
    given = {**_added(cluster.job.folder), "MONSOON_BUILD": BUILD}
    variables = [f"--env={name}={value}" for name, value in given.items()]
    return Submitted(
        cluster, cluster.run("submit", *flags.split(), *variables, "--", *command).stdout
    )


def submit(cluster, flags, script, name, python=sys.executable):
    """As run_job, on a standing cluster."""
    return submit_command(cluster, flags, [python, SCRIPTS / script, name])
