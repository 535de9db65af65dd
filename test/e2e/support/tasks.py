"""Ways to look at what became of a job's tasks."""

import os
from pathlib import Path


def succeed(cluster, text, *flags):
    run = cluster.submit_script(text, *flags)
    run.wait()
    return run


def reason(run):
    """Why it failed."""
    status = run.wait(status=1)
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
