"""A user's error fails a job. A missing machine makes it wait, and its status says for what."""

import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import package
import pytest
from cluster import Daemon, Submitted
from harness import PROGRAM
from test_cluster_tables import Table, spread_ids

HOLD = 'while [ ! -e "$HERE/go" ]; do sleep 0.05; done'


def await_reason(run, text):
    return run.until(lambda now: text in now["reason"], f"the reason: {text}")


LARGE = "--values=2000000"  # 37 MB on one server, and 21 MB on each of two


@pytest.mark.parametrize("absence", ["frozen", "killed"])
def test_a_model_that_needs_both_servers_waits_for_the_one_that_is_away(cluster, absence):
    cluster.start(servers=0, timeout_s=5 if absence == "frozen" else 60)
    for _ in range(2):
        away = cluster.add_server("--memory=24M")
    run = cluster.submit_tally(LARGE, servers=2, checkpoint_ms=300)
    run.next_checkpoint()
    away.send(signal.SIGSTOP) if absence == "frozen" else away.stop()
    reason = await_reason(run, "waiting for a server")["reason"]
    assert re.search(r"with 1 server the shard needs 3\d\.\d MB.* 25\.2 MB are free", reason)
    away.send(signal.SIGCONT) if absence == "frozen" else away.start()
    run.advance(servers=2, reason="")
    run.finish()
    assert len(run.rollbacks()) == (absence == "killed")


def test_a_job_that_arrives_while_a_server_that_it_needs_is_away_waits(cluster):
    cluster.start(servers=0)
    cluster.add_server("--memory=24M")
    run = cluster.submit_tally(LARGE, "--iterations=5", servers=(1, 2))
    assert await_reason(run, "can never fit on the present ones")["state"] == "queued"
    cluster.add_server("--memory=24M")
    run.wait()


def test_jobs_queue_for_the_servers_memory_and_hold_no_worker_meanwhile(cluster):
    cluster.start(servers=0, slots=2)
    cluster.add_server("--memory=48M")
    first = cluster.submit_tally(LARGE)
    first.advance()
    waiting = [cluster.submit_tally(LARGE, "--iterations=5") for _ in range(2)]
    for restarts in (False, True):
        if restarts:
            cluster.scheduler.restart()
        for run in waiting:
            status = await_reason(run, "waiting for memory that other jobs hold")
            assert (status["state"], status["workers"]) == ("queued", 0)
    cluster.submit_tally("--iterations=5").wait()
    first.finish()
    earlier, later = (run.wait() for run in waiting)
    assert (earlier["attempt"], later["attempt"]) == (1, 1)
    assert "are free" not in cluster.servers[0].log(), "the server had to refuse one"


def test_small_jobs_cannot_keep_the_memory_from_one_that_is_overdue(cluster):
    cluster.start("--patience=1", servers=0, slots=3)
    cluster.add_server("--memory=48M")
    first = cluster.submit_tally(LARGE)
    first.advance()
    large = cluster.submit_tally(LARGE, "--iterations=5")
    await_reason(large, "waiting for memory")

    def is_held_back():
        small = cluster.submit_tally("--iterations=1")
        status = cluster.until(
            lambda: (now := small.status())["state"] != "running" and now, "its end or its wait"
        )
        return f"behind job {large.id}" in status["reason"] and small

    small = cluster.until(is_held_back, "the large job to be overdue")
    first.finish()
    large.wait()
    small.wait()


def test_a_job_goes_to_the_server_that_has_the_room(cluster):
    cluster.start(servers=0, slots=2)
    cluster.add_server("--memory=64M")
    cluster.submit_tally().advance()
    cluster.add_server("--memory=8M")
    cluster.await_nodes()
    run = cluster.submit_tally(LARGE, "--iterations=30")
    run.wait()
    assert "Shards stay" not in run.log()


def test_a_table_that_fills_a_server_leaves_its_neighbour_room(cluster):
    """The large table stops just short of its limit, and only then does the small one grow."""
    cluster.start(servers=0, slots=2)
    cluster.add_server("--memory=32M", has_state=False)
    small = package.submit(cluster, "", "sharing_tasks.py", "grows_a_little")
    cluster.until((cluster.job.folder / "begun").exists, "the small table")
    reason = package.submit(cluster, "", "sharing_tasks.py", "grows").wait(status=1)["reason"]
    assert "rows have outgrown" in reason
    large = package.submit(cluster, "", "sharing_tasks.py", "grows")
    small.wait()
    large.wait()


def test_rows_that_no_longer_fit_go_to_the_disk(cluster):
    """They are restored on one server, and then move to the other when it returns."""
    cluster.start(servers=0, timeout_s=5)
    for _ in range(2):
        away = cluster.add_server("--memory=20M")
    table = Table(cluster, "sums", spread_ids(1009), batch=20)
    table.start_with(np.arange(1, 300000, dtype=np.uint64))
    run = table.submit("--servers=1:2", "--checkpoint-interval=1")
    run.advance(servers=2)
    run.next_checkpoint()
    cluster.scheduler.stop()
    away.stop()
    cluster.scheduler.start()
    run = Submitted(cluster, run.id)  # Only the lost server knew the iteration last seen.
    run.advance(servers=1)
    away.start()
    run.advance(servers=2, reason="")
    table.check_sums(run.finish()["iteration"])


def test_a_full_scheduler_disk_refuses_new_jobs_and_harms_no_running_one(cluster):
    small_disk = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8M x scheduler && exec "$@"',
        "sh",
    ]
    cluster.file.parent.mkdir()
    if subprocess.run([*small_disk, "true"], cwd=cluster.job.folder, check=False).returncode:
        pytest.skip("needs user namespaces")
    command = [*small_disk, PROGRAM, "scheduler", "--state=scheduler", "--node-timeout=60"]
    cluster.scheduler = Daemon(cluster.job.folder, "scheduler", command)
    disk = Path(f"/proc/{cluster.scheduler.pid}/cwd/scheduler")
    cluster.until((disk / "cluster.json").exists, "the cluster file")
    shutil.copy(disk / "cluster.json", cluster.file)
    cluster.add_server()
    cluster.add_worker(2)
    training = cluster.submit_tally(checkpoint_ms=50)
    writer = cluster.submit_script(f"{HOLD}; echo weights > model")
    training.next_checkpoint()

    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(8 << 20))
    assert "no new job is taken" in cluster.run("submit", "--", "true", status=1).stderr
    assert cluster.node(cluster.scheduler)["state"] == "faulty"
    (cluster.job.folder / "go").touch()
    for _ in range(10):
        training.next_checkpoint()
    assert training.finish()["state"] == "succeeded"
    await_reason(writer, "waiting for room on the scheduler's disk")

    (disk / "filler").unlink()
    writer.wait()
    cluster.run("fetch", writer.id, "fetched")
    assert (cluster.job.folder / "fetched" / "model").read_text() == "weights\n"
    cluster.submit_script("true").wait()


def test_a_scheduler_starts_on_a_full_disk_and_its_jobs_go_on(cluster):
    """The shell keeps the disk mounted, and starts the scheduler a second time."""
    text = 'mount -t tmpfs -o size=8M x scheduler && { "$@"; exec "$@"; }'
    small_disk = ["unshare", "-Urm", "sh", "-c", text, "sh"]
    cluster.file.parent.mkdir()
    if subprocess.run([*small_disk, "true"], cwd=cluster.job.folder, check=False).returncode:
        pytest.skip("needs user namespaces")
    command = [*small_disk, PROGRAM, "scheduler", "--state=scheduler", "--node-timeout=60"]
    cluster.scheduler = Daemon(cluster.job.folder, "scheduler", command)
    disk = Path(f"/proc/{cluster.scheduler.pid}/cwd/scheduler")
    cluster.until((disk / "cluster.json").exists, "the cluster file")
    (first,) = cluster.scheduler.children()
    try:
        shutil.copy(disk / "cluster.json", cluster.file)
        cluster.add_server()
        cluster.add_worker()
        run = cluster.submit_tally(checkpoint_ms=50)
        run.next_checkpoint()
        os.kill(first, signal.SIGSTOP)  # so that it frees nothing afterwards
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(8 << 20))
    finally:
        os.kill(first, signal.SIGKILL)
    cluster.until(lambda: cluster.scheduler.log().count("listening on") == 2, "the second start")
    assert "no new job is taken" in cluster.run("submit", "--", "true", status=1).stderr
    run.advance()
    assert run.finish()["state"] == "succeeded"
    (disk / "filler").unlink()
    cluster.submit_script("true").wait()


@pytest.mark.parametrize("way_out", ["room", "restart"])
def test_a_scheduler_that_cannot_store_at_all_says_so_and_loses_nothing(cluster, way_out):
    cluster.start()
    run = cluster.submit_tally(checkpoint_ms=100)
    run.next_checkpoint()
    _, hard = resource.prlimit(cluster.scheduler.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(cluster.scheduler.pid, resource.RLIMIT_FSIZE, (8192, hard))
    cluster.until(lambda: "all jobs wait" in cluster.scheduler.log(), "a write to fail")
    await_reason(run, "jobs.mdb: File too large")
    assert "no new job is taken" in cluster.run("submit", "--", "true", status=1).stderr
    if way_out == "room":
        resource.prlimit(cluster.scheduler.pid, resource.RLIMIT_FSIZE, (hard, hard))
    else:
        cluster.scheduler.restart()
    run.advance(reason="")
    run.next_checkpoint()
    assert run.finish()["redone_iterations"] == 0
    assert len(cluster.ask("jobs")) == 1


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
    run = package.submit(cluster, flags, "sharing_tasks.py", "counts_files")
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
