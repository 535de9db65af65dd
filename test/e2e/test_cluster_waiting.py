"""A user's error fails a job. A missing machine makes it wait, and its status says for what."""

import signal

import numpy as np
import package
import pytest
from harness import PROGRAM

HOLD = 'while [ ! -e "$HERE/go" ]; do sleep 0.05; done'


def await_reason(run, text):
    return run.until(lambda now: text in (now["reason"] or ""), f"the reason: {text}")


@pytest.mark.slow
def test_a_library_job_outlasts_a_scheduler_that_is_away_for_over_a_minute(cluster):
    cluster.start()
    task = f"{PROGRAM} bench task --values=40000 --step-ms=10"
    run = cluster.submit_script(f'exec {task} 2>"$HERE/said"')
    run.advance()
    cluster.scheduler.stop()
    said = (cluster.job.folder / "said").read_text
    cluster.until(lambda: "has not answered for 8" in said(), "80 seconds")
    assert said().startswith("monsoon: waiting for the scheduler at 127.0.0.1:")
    cluster.scheduler.start()
    run.advance()
    assert [task["state"] for task in run.tasks()] == ["running"]


def test_a_command_that_takes_its_worker_down_fails_and_its_neighbour_does_not(cluster):
    cluster.start(servers=0, slots=2)
    guilty, innocent = cluster.submit_script("sleep 600"), cluster.submit_script(HOLD)
    for losses in range(11):
        cluster.until(lambda n=losses: len(guilty.tasks("lost", "running")) > n, "its next task")
        if losses == 3:
            await_reason(innocent, f"it is kept apart from job {guilty.id}")
        cluster.workers[0].stop()
        cluster.until(lambda n=losses: len(guilty.tasks("lost")) > n, "the loss")
        cluster.workers[0].start()
    assert "were lost 11 times in a row" in guilty.wait(status=1)["reason"]
    (cluster.job.folder / "go").touch()
    innocent.wait()
    assert len(innocent.tasks("lost")) == 3


def test_a_job_that_makes_progress_outlasts_any_number_of_workers(cluster):
    cluster.start()
    run = cluster.submit_tally()
    for _ in range(13):
        run.advance(workers=1)
        cluster.workers[0].stop(signal.SIGTERM)
        cluster.workers[0].start()
    run.advance(workers=1)
    run.finish()


@pytest.mark.parametrize("slots", [2, 3], ids=["room to grow", "pressed to shrink"])
def test_divided_inputs_are_trained_once_each(cluster, slots):
    folder = cluster.job.folder
    (folder / "data").mkdir()
    for number in range(12):
        (folder / "data" / str(number)).write_text("x")
    cluster.start(slots=slots)
    flags = "--workers=2:4 --plain-async --input=data --input-mode=divide"
    run = package.submit(cluster, flags, "divided_tasks.py", "counts_files")
    cluster.until(lambda: len(list(folder.glob("trained ?"))) == slots, "the training")
    urgent = cluster.submit_script("true", "--priority=9")
    assert urgent.status()["state"] == "queued"
    cluster.add_worker(2)
    urgent.wait()
    (folder / "go").touch()
    run.wait()
    assert [task["state"] for task in run.tasks()] == ["succeeded"] * slots
    for rank in range(slots):
        np.testing.assert_array_equal(np.load(folder / f"counts {rank} of {slots}.npy"), 1)
