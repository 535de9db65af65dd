"""Tasks that are stopped, stores that refuse, and workers that cannot start a task."""

import resource
import signal
import subprocess
from pathlib import Path

import pytest
from cluster import Submitted
from harness import PROGRAM, wait_until
from stores import Web, isolate
from tasks import await_line, contents, fetched, is_alive, reason, succeed

# Its shell dies of the signal at once, and what that started takes longer than a second to save.
SLOW_TO_SAVE = """sh -c 'trap "sleep 1.3; echo saved > model; exit" TERM; echo ready
    while :; do sleep 0.05; done' & wait"""
DEAF = "trap '' TERM; echo at $$; exec sleep 600"


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "0")


@pytest.fixture
def web():
    with Web() as server:
        yield server


def test_a_cancelled_task_has_time_to_save_and_its_outputs_arrive(cluster, monsoon, web):
    cluster.start(servers=0, slots=3)
    outputs = [monsoon.folder / "direct", f"{web.url}/out"]
    runs = [cluster.submit_script(SLOW_TO_SAVE, f"--output={output}") for output in outputs]
    for run in runs:
        await_line(cluster, run, "ready")
        cluster.run("cancel", run.id)
    assert (monsoon.folder / "direct/model").read_bytes() == web.files["out/model"] == b"saved\n"
    for run in reversed(runs):
        assert fetched(cluster, run) == {"model": b"saved\n"}

    run = cluster.submit_script(DEAF, "--grace=0")
    pid = await_line(cluster, run, "at ")
    cluster.run("cancel", run.id)
    wait_until(lambda: not is_alive(pid), "the task to be killed", timeout=25)


def test_a_replaced_task_does_not_overwrite_its_replacements_outputs(cluster, monsoon):
    cluster.start(servers=0, workers=2)
    text = """if ! mkdir "$HERE/first"; then echo new > model; exit; fi
        trap 'until test -e "$HERE/go"; do sleep 0.02; done; echo old | tee model > log; exit' TERM
        echo ready; while :; do sleep 0.02; done"""
    run = cluster.submit_script(text, f"--output={monsoon.folder}/direct", "--grace=600")
    await_line(cluster, run, "ready")
    first = next(worker for worker in cluster.workers if worker.children())
    first.send(signal.SIGTERM)
    run.wait()
    monsoon.write("go", "")
    assert first.process.wait(180) == 0
    assert contents(monsoon.folder / "direct") == {"model": b"new\n"}
    assert fetched(cluster, run) == {"model": b"new\n", "log": b"old\n"}


@pytest.mark.parametrize("ending", ["SIGTERM", "a failure"])
def test_run_gives_its_tasks_their_grace_time(monsoon, ending):
    fail = "until test -e go; do sleep 0.02; done; exit 3"
    text = f"if test $MONSOON_RANK = 1; then {fail}; fi; {SLOW_TO_SAVE.replace('1.3', '3.5')}"
    command = [PROGRAM, "run", "--workers=2", "--", "sh", "-c", text]
    with subprocess.Popen(command, cwd=monsoon.folder, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate() if ending == "SIGTERM" else monsoon.write("go", "")
        assert process.wait(120) == (143 if ending == "SIGTERM" else 3)
        assert (monsoon.folder / "model").read_text() == "saved\n"


def test_save_fails_while_the_store_refuses_and_then_makes_up_for_it(cluster, web):
    cluster.start(servers=0)
    run = cluster.submit_script("echo 1 > state; echo ready; sleep 600", f"--output={web.url}/out")
    await_line(cluster, run, "ready")
    web.faults = [403] * 100
    assert "access is denied" in cluster.run("save", run.id, status=1).stderr
    assert "access is denied" in cluster.run("save", run.id, status=1).stderr
    assert fetched(cluster, run) == {"state": b"1\n"}
    web.faults = []
    cluster.run("save", run.id)
    assert web.files["out/state"] == b"1\n"


def test_save_fails_if_the_worker_dies_first(cluster):
    cluster.start(servers=0)
    run = cluster.submit_script("echo 1 > state; echo ready; sleep 600")
    await_line(cluster, run, "ready")
    cluster.workers[0].send(signal.SIGSTOP)
    command = [PROGRAM, "save", str(run.id), f"--cluster={cluster.file}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as save:
        assert "Still waiting" in save.stderr.readline()
        cluster.workers[0].stop()
        assert "task 0" in save.stderr.read()
        assert save.wait() == 1


def test_training_succeeds_only_if_the_store_has_every_snapshot(cluster, job, web):
    cluster.start()

    def submit(name):
        flags = job.arguments(["--set=snapshot=20"], f"{web.url}/{name}")
        return Submitted(cluster, cluster.run("submit", *flags).stdout)

    def refuse(times):
        def fault(request):
            is_snapshot = request.command == "PUT" and "_iter_" in request.name
            if times > is_snapshot:
                web.faults.append(refuse(times - is_snapshot))
            return 403 if is_snapshot else None

        return fault

    web.faults = [refuse(1000)]
    run = submit("refused")
    assert "access is denied" in reason(run)
    assert "small_iter_40.caffemodel" in fetched(cluster, run)

    web.faults = [refuse(1)]
    run = submit("late")
    run.wait()
    assert "access is denied" in run.log()
    assert {f"late/{name}": data for name, data in fetched(cluster, run).items()} == {
        name: data for name, data in web.files.items() if name.startswith("late/")
    }
    assert {"late/small_iter_20.caffemodel", "late/small_iter_20.solverstate"} < set(web.files)


def test_a_worker_that_cannot_write_costs_no_job_and_comes_back(cluster):
    cluster.start(servers=0, workers=2)
    full, healthy = cluster.workers
    limits = resource.prlimit(full.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    for run in [cluster.submit_script("sleep 0.1") for _ in range(6)]:
        assert run.wait()["attempt"] == 1
    assert cluster.node(full)["state"] == "faulty"
    healthy.stop()
    run = cluster.submit_script("true")
    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, limits)
    run.wait()
    assert cluster.node(full)["state"] == "alive"


def test_a_full_disk_shows_before_any_task_comes(cluster):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("no user namespaces here")
    cluster.start(servers=0, workers=0)
    fill = "mkdir worker0 && mount -t tmpfs -o size=1m none worker0 && fallocate -l 1m worker0/fill"
    worker = cluster.add_worker(
        prefix=["unshare", "-Urm", "sh", "-c", f'{fill} && exec "$@"', "sh"]
    )
    cluster.until(lambda: cluster.node(worker).get("state") == "faulty", "the fault")
    assert "is full" in worker.log()
    Path(f"/proc/{worker.pid}/cwd/worker0/fill").unlink()
    succeed(cluster, "true")
    # A job that fills the disk by itself has only itself to blame.
    assert "No space" in reason(cluster.submit_script("head -c 2000000 /dev/zero > big"))
