"""Jobs that run a shell script as their tasks, and ways to look at what became of them."""

import os
from pathlib import Path

from cluster import Submitted


def script(cluster, text, *flags):
    """Queues it."""
    return Submitted(cluster, cluster.run("submit", *flags, "--", "sh", "-c", text).stdout)


def succeed(cluster, text, *flags):
    run = script(cluster, text, *flags)
    cluster.run("wait", run.id)
    return run


def reason(cluster, run):
    """Why it failed."""
    cluster.run("wait", run.id, status=1)
    status = cluster.ask("status", run.id)
    assert status["state"] == "failed"
    return status["reason"]


def said(cluster, run, rank=0):
    return cluster.run("logs", run.id, f"--task={rank}").stdout.splitlines()


def await_line(cluster, run, start):
    """The rest of the first line of task 0 that starts so."""

    def found():
        return [line for line in said(cluster, run) if line.startswith(start)]

    return cluster.until(found, f"the line {start}")[0][len(start) :]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def fetched(cluster, run, *flags):
    folder = cluster.job.folder / f"fetched-{os.urandom(4).hex()}"
    cluster.run("fetch", run.id, folder, *flags)
    return contents(folder)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except OSError:
        return False


def task_folders(worker):
    return list(worker.state.glob("monsoon-task-*"))
