"""A task with its own data that dies in its push leaves it on all of the model, or on none."""

import os
import signal
import time

import pytest
from counting import Count, export


@pytest.mark.parametrize("sync", [False, True])
def test_a_push_that_one_server_has_not_had_reaches_no_other(cluster, sync):
    """Each server's share is more than a task sends before it has an answer."""
    count = Count(sync=sync, rows=True, workers=2, steps=4, size=2_000_000, holds=(2,))
    cluster.start(servers=2, slots=2)
    run, folder = count.submit(cluster, "--servers=2 --transport=tcp"), cluster.job.folder
    cluster.until(lambda: all((folder / f"{rank} at 2").exists() for rank in (0, 1)), "step 2")
    cluster.servers[0].send(signal.SIGSTOP)
    (folder / "past 2").touch()
    cluster.until(lambda: all((folder / f"{rank} past 2").exists() for rank in (0, 1)), "a push")
    time.sleep(0.3)  # Any moment must do, and this makes a late one likely.
    os.kill(cluster.workers[0].descendants("counting_tasks")[0], signal.SIGKILL)
    cluster.servers[0].send(signal.SIGCONT)
    run.wait()
    count.check(export(cluster, run))
