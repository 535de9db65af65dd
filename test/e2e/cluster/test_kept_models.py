"""A job that succeeds has the right model, and no job loses one. Each step adds 1 to a weight."""

import os
import re
import shutil
import signal
import subprocess
import threading

import package
import pytest
import wire
from cluster import Submitted
from counting import FIRST_ROW, Count, export, read_export
from harness import PROGRAM
from local_runs import Run, kept_folders
from package import ps

TORCH = pytest.param("torch", marks=pytest.mark.slow)


def reach(cluster, step):
    cluster.until((cluster.job.folder / f"at {step}").exists, f"step {step}")


def release(cluster, step):
    (cluster.job.folder / f"past {step}").touch()


def local_run(folder, count, *flags):
    env = package.environment(folder)
    del env["TMPDIR"]
    return Run(
        folder, PROGRAM, "run", *count.flags().split(), *flags, "--", *count.command(), env=env
    )


def kill_server_at(run, step):
    run.await_file(f"at {step}")
    os.kill(run.processes("server")[0], signal.SIGKILL)
    (run.folder / f"past {step}").touch()


@pytest.mark.parametrize("library", ["numpy", TORCH])
@pytest.mark.parametrize("by_ticket", [True, False])
def test_a_server_is_killed_before_any_periodic_checkpoint(monsoon, library, by_ticket):
    count = Count(library, by_ticket, sync=True, rows=True, workers=2, steps=100, holds=(60,))
    with local_run(monsoon.folder, count, "--state=state") as run:
        kill_server_at(run, 60)
        run.wait()
    monsoon.run("export", "model", "--state=state")
    model = read_export(monsoon.folder / "model")
    count.check(model)
    assert model["total"][0] == 100


@pytest.mark.parametrize("library", ["numpy", TORCH])
@pytest.mark.parametrize("kill_at", [152, 200])
def test_own_data_keeps_the_steps_since_its_checkpoint(cluster, library, kill_at):
    """At 200, the kill comes just before the script saves."""
    count = Count(library, rows=True, holds=(26, kill_at))
    cluster.start()
    run = count.submit(cluster)
    reach(cluster, 26)
    count.check_steps(export(cluster, run), 26)
    assert run.status()["checkpoint"] == 26
    release(cluster, 26)
    reach(cluster, kill_at)
    cluster.servers[0].restart()
    release(cluster, kill_at)
    assert run.wait()["iteration"] == 200
    assert run.rollbacks() == []
    count.check(export(cluster, run))
    if library == "torch":
        show = "import torch; m = torch.load('model.pt'); print(m['total'][0], m['rows.weight'][0])"
        command = [package.torch_python(), "-c", show]
        saved = subprocess.check_output(command, cwd=cluster.job.folder, text=True)
        assert re.findall(r"\d+", saved) == ["200", *[str(FIRST_ROW + 200)] * 2]


@pytest.mark.parametrize("sync", [True, False])
def test_a_lost_task_with_its_own_data_leaves_no_iteration_without_a_step(cluster, sync):
    count = Count(sync=sync, rows=True, holds=(20,))
    cluster.start()
    run = count.submit(cluster)
    reach(cluster, 20)
    (cluster.job.folder / "die 0").touch()
    release(cluster, 20)
    assert run.wait()["iteration"] == 200
    model = export(cluster, run)
    count.check(model)
    assert model["iteration"] == 200


def test_the_iteration_counts_every_push_through_a_scheduler_restart(cluster):
    count = Count(workers=2, steps=150, holds=(70,))
    cluster.start(slots=2)
    run = count.submit(cluster)
    reach(cluster, 70)
    cluster.scheduler.restart()
    release(cluster, 70)
    assert run.wait()["iteration"] == 300
    count.check(export(cluster, run))


def test_steps_that_are_gone_for_good_fail_the_job_and_leave_it_resumable(cluster):
    """Rank 1 and the server die together, so nobody has rank 1's pushes of rows."""
    count = Count(rows=True, workers=2, holds=(20, 50, 51))
    cluster.start(workers=2, timeout_s=5)
    run = count.submit(cluster)
    run.until(lambda now: now["iteration"] == 40, "both to hold")
    export(cluster, run)
    release(cluster, 20)
    run.until(lambda now: now["iteration"] == 100, "both to hold")
    cluster.servers[0].stop()
    cluster.workers[1].restart()
    cluster.servers[0].start()
    assert "resubmit --resume" in run.wait(status=1)["reason"]
    count.check_steps(export(cluster, run, "--older"), 40)
    release(cluster, 50)
    release(cluster, 51)
    again = type(run)(cluster, cluster.run("resubmit", run.id, "--resume").stdout)
    again.wait()
    count.check(export(cluster, again))


@pytest.mark.parametrize("by_ticket", [True, False])
def test_a_running_a_failed_and_a_resumed_job_are_exported(cluster, by_ticket):
    count = Count(by_ticket=by_ticket, rows=True, holds=(30,), raises_at=120)
    cluster.start(servers=2)
    run = count.submit(cluster, "--servers=2")
    reach(cluster, 30)
    count.check_steps(export(cluster, run), 30)
    release(cluster, 30)
    assert "a typo" in run.wait(status=1)["reason"]

    for daemon in cluster.daemons():
        daemon.restart()
    cluster.await_nodes()
    model = export(cluster, run)
    count.check_steps(model, 120)
    assert model["iteration"] == 120

    client = ps.Cluster(cluster.file)
    again = client.resubmit(run.id, resume=True, servers=1)
    assert client.wait(again).iteration == 200
    assert client.export(again, cluster.job.folder / "resumed") == 200
    count.check(read_export(cluster.job.folder / "resumed"))
    count.check_steps(export(cluster, run), 120)


@pytest.mark.parametrize("cause", ["cancel", "failure", "drain", "priority"])
def test_a_healthy_task_is_never_stopped_in_the_middle_of_a_push(cluster, cause):
    """A frozen server holds up the push, of which the other server has its part."""
    count = Count(rows=True, workers=2, steps=6, size=3_000_000, holds=(3,))
    count.raises_at = 3 if cause == "failure" else None
    cluster.start(servers=2, workers=2)
    run = count.submit(cluster, "--workers=1:2 --servers=2 --transport=tcp")
    for name in ("0 at 3", "1 at 3"):
        cluster.until((cluster.job.folder / name).exists, name)
    cluster.until(lambda: len(run.tasks("running")) == 2, "the worker's report")
    worker = run.tasks("running")[1]["node"]
    cluster.servers[1].send(signal.SIGSTOP)
    release(cluster, 3)
    cluster.until((cluster.job.folder / "1 past 3").exists, "the push")
    threading.Timer(1.5, cluster.servers[1].send, [signal.SIGCONT]).start()
    if cause in ("cancel", "failure"):
        if cause == "cancel":
            cluster.run("cancel", run.id)
        assert {"cancel": "cancelled", "failure": "a typo"}[cause] in run.wait(status=1)["reason"]
        model = export(cluster, run)
        assert model["iteration"] == model["each"].sum() >= 6
        count.check_steps(model, model["iteration"])
        return
    if cause == "drain":
        cluster.run("drain", worker)
        cluster.add_worker()
    else:
        cluster.submit_script("true", "--priority=1").wait()
    run.wait()
    count.check(export(cluster, run))


def test_a_drain_takes_the_checkpoints_of_ended_and_queued_jobs_along(cluster):
    count = Count(rows=True, steps=20, raises_at=10)
    cluster.start(servers=0)
    first = cluster.add_server()
    run = count.submit(cluster)
    run.wait(status=1)
    cluster.workers[0].stop(signal.SIGTERM)
    queued = type(run)(cluster, cluster.run("resubmit", run.id, "--resume").stdout)

    def complaint():
        return cluster.run("drain", cluster.node(first)["id"], "--timeout=1", status=1).stderr

    assert "no other server with a --state" in complaint()
    second = cluster.add_server("--drain-timeout=1000", prefix=["prlimit", "--fsize=100000:"])
    cluster.until(lambda: "File too large" in complaint(), "the cause")
    subprocess.run(["prlimit", f"--pid={second.pid}", "--fsize=unlimited:"], check=True)
    cluster.run("drain", cluster.node(first)["id"])
    first.stop(signal.SIGTERM)

    cluster.add_server()
    cluster.await_nodes()
    assert second.stop(signal.SIGTERM) == 0
    assert second.log().endswith(": drained\n")
    count.check_steps(export(cluster, run), 10)
    cluster.workers[0].start()
    queued.wait()
    count.check(export(cluster, queued))


def test_an_ended_jobs_checkpoint_outlives_one_server_after_another(cluster):
    count = Count(rows=True, steps=5)
    cluster.start(servers=2)
    run = count.submit(cluster, "--servers=2")
    run.wait()
    # The one that joined first is asked first, and is not taken for dead in a minute.
    gone, old = sorted(
        cluster.servers, key=lambda server: cluster.scheduler.log().index(f" {server.pid} ")
    )
    gone.stop()
    count.check(export(cluster, run))

    cluster.scheduler.command.append("--node-timeout=2")
    cluster.scheduler.restart()
    new = cluster.add_server()

    def names(server):
        return [path.name for path in server.parts()]

    cluster.until(lambda: names(new) == names(old), "second copies")
    old.stop()
    cluster.await_nodes()
    count.check(export(cluster, run))


def test_a_checkpoint_stays_while_it_is_exported(cluster):
    cluster.start()
    run = start_slowly(cluster, Count(steps=10_000))
    with wire.Peer(cluster.file) as peer:
        manifest = wire.decode(peer.request({wire.READ_MANIFEST: run.id})[wire.MANIFEST])
        checkpoint = wire.decode(wire.decode(manifest[2])[1])
        for _ in range(5):
            cluster.run("save", run.id)
        fetch = {1: {1: run.id, 2: checkpoint[1], 3: 0}, 2: 0, 3: 0, 4: checkpoint[2]}
        server = int(cluster.node(cluster.servers[0])["id"], 16)
        assert wire.PLANE in peer.request({wire.READ_PLANE: {1: run.id, 2: server, 3: fetch}})
        peer.request({wire.END_READING: run.id})
    cluster.until(lambda: not cluster.servers[0].parts(checkpoint[1]), "it to go")


def test_a_cancelled_job_keeps_its_last_weights(cluster):
    count = Count(rows=True, holds=(30,))
    cluster.start()
    run = count.submit(cluster)
    reach(cluster, 30)
    cluster.run("cancel", run.id)
    count.check_steps(export(cluster, run), 30)

    # Another model takes its place in the folder, and the user's own files stay.
    folder = cluster.job.folder / "exported"
    shutil.copy(folder / "rows.values.npy", folder / "mine.values.npy")
    other = Count(steps=3).submit(cluster)
    other.wait()
    export(cluster, other)
    assert sorted(os.listdir(folder)) == ["mine.values.npy", "model.safetensors"]


def test_a_local_run_that_fails_names_its_checkpoint_and_goes_on_from_it(monsoon):
    count = Count(rows=True, raises_at=120)
    with local_run(monsoon.folder, count) as run:
        run.wait(1)
        assert "checkpoint of iteration 120 is kept" in run.err
        state = shutil.copytree(*kept_folders(run.err), monsoon.folder / "moved")
    monsoon.run("export", "model", "--state", state)
    count.check_steps(read_export(monsoon.folder / "model"), 120)
    damaged = shutil.copytree(state, monsoon.folder / "damaged")
    for path in damaged.rglob("job-*-part-?"):
        os.truncate(path, 100)
    with local_run(monsoon.folder, count, "--state", damaged) as run:
        run.wait(1)
        assert "is damaged" in run.err and "To start afresh" in run.err
        assert "server was lost" not in run.err and "goes on from it" not in run.err
    with local_run(monsoon.folder, count, "--state", state) as run:
        run.wait()
        assert "Going on from the checkpoint of iteration 120" in run.err
    monsoon.run("export", "model", "--state", state)
    count.check(read_export(monsoon.folder / "model"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_evicted_run_goes_on_from_its_state(monsoon, number):
    count = Count(by_ticket=True, rows=True, holds=(70,))
    with local_run(monsoon.folder, count, "--state=state") as run:
        run.await_file("at 70")
        run.process.send_signal(number)
        run.wait(128 + number if number == signal.SIGTERM else -number)
    if number == signal.SIGTERM:
        monsoon.run("export", "model", "--state=state")
        count.check_steps(read_export(monsoon.folder / "model"), 70)
    (monsoon.folder / "past 70").touch()
    with local_run(monsoon.folder, count, "--state=state") as run:
        run.wait()
    monsoon.run("export", "model", "--state=state")
    count.check(read_export(monsoon.folder / "model"))


def start_slowly(cluster, count):
    (cluster.job.folder / "slowly").touch()
    run = count.submit(cluster)
    run.until(lambda now: now["iteration"] >= 5, "a few steps")
    return run


def test_save_and_export_say_that_no_server_keeps_anything(cluster):
    cluster.start(servers=0)
    cluster.add_server(has_state=False)
    run = start_slowly(cluster, Count(steps=1000))
    assert "no server has a --state" in cluster.run("save", run.id, status=1).stderr
    (cluster.job.folder / "slowly").unlink()
    run.wait()
    assert "--state" in cluster.run("export", run.id, "model", status=1).stderr
    assert not (cluster.job.folder / "model").exists()


def test_save_says_that_the_disk_is_full(cluster):
    cluster.start(servers=0)
    server = cluster.add_server()
    run = start_slowly(cluster, Count(steps=10_000))
    limit = ["prlimit", f"--pid={server.pid}"]
    subprocess.run([*limit, "--fsize=100000:"], check=True)
    assert "File too large" in cluster.run("save", run.id, status=1).stderr
    subprocess.run([*limit, "--fsize=unlimited:"], check=True)
    cluster.run("save", run.id)
    assert run.status()["checkpoint"] >= 5


@pytest.mark.slow
def test_where_the_workers_take_the_steps_a_checkpoint_has_the_steps_that_it_names(cluster):
    count = Count("torch", by_ticket=True, sync=True, workers=2, steps=600, raises_at=590)
    cluster.start(slots=2)
    run = start_slowly(cluster, count)
    for _ in range(3):
        before = run.status()["iteration"]
        model = export(cluster, run)
        assert model["iteration"] >= before
        count.check_steps(model, model["iteration"])
    saved = int(cluster.run("save", run.id).stdout.split()[-1])
    assert run.status()["checkpoint"] == saved >= model["iteration"]
    cancelled_after = run.advance()["iteration"]
    cluster.run("cancel", run.id)
    model = export(cluster, run)
    assert model["iteration"] >= cancelled_after > saved
    count.check_steps(model, model["iteration"])

    (cluster.job.folder / "slowly").unlink()
    run = Submitted(cluster, ps.Cluster(cluster.file).resubmit(run.id, resume=True))
    assert run.wait(status=1)["checkpoint"] == 590
    count.check_steps(export(cluster, run), 590)


def test_the_oldest_ended_jobs_make_room(cluster):
    count = Count(steps=3)
    cluster.start("--history-size=3M")
    runs = []
    for _ in range(4):
        runs.append(count.submit(cluster))
        runs[-1].wait()
    cluster.until(lambda: {int(job["id"]) for job in cluster.ask("jobs")} == {3, 4}, "room")
    cluster.until(lambda: len(cluster.servers[0].parts()) == 2, "the parts to go")
    scheduler = cluster.ask("nodes")[0]
    assert 2 * 4 * count.size <= scheduler["kept_bytes"] <= scheduler["kept_bytes_limit"] == 3 << 20
    assert runs[3].status()["kept_bytes"] >= 4 * count.size
    count.check(export(cluster, runs[2]))
    for command in ("export", "fetch"):
        assert "--history-size" in cluster.run(command, runs[0].id, "model", status=1).stderr
