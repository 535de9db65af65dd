"""Local jobs of the PyTorch scripts, with kills at the moments that a test names."""

import json
import os
import signal
import tempfile

from harness import PROGRAM
from local_runs import Run
from package import SCRIPTS, environment, torch_python

SYNC, ASYNC = "--consistency sync", "--plain-async"


def run(folder, flags, name, kills="", status=0, script="torch_prepared.py", **options):
    """Returns the job's log. A moment that begins with "server/" kills a server."""
    folder.mkdir(exist_ok=True)
    env = environment(folder) | {"KILLS": kills, "OPTIONS": json.dumps(options)}
    del env["TMPDIR"]
    # PyTorch leaves files there, and makes sockets, for which the test's folder is too deep.
    temporary = tempfile.TemporaryDirectory()
    command = ("env", f"TMPDIR={temporary.name}", torch_python(), SCRIPTS / script, name)
    with temporary, Run(folder, PROGRAM, "run", *flags.split(), "--", *command, env=env) as job:
        if "server/" in kills:
            job.await_file("waiting")
            os.kill(job.processes("server")[0], signal.SIGKILL)
            (folder / "go on").touch()
        job.wait(status)
        return job.err


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
