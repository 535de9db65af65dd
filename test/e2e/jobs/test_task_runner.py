"""A command as a task: its folder, its environment, its processes and its limits."""

import os
import pwd
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import Submitted
from tasks import await_line, fetched, is_alive, reason, said, succeed, task_folders

# A plain child, one in a session of its own, and an orphan that ignores SIGTERM.
BROOD = """
sleep 600 & a=$!
setsid sleep 600 & b=$!
c=$(sh -c 'trap "" TERM; setsid sleep 600 >/dev/null 2>&1 & echo $!')
mkdir -p locked/in && chmod 0 locked
echo pids $a $b $c
"""


def start_brood(cluster, ending="sleep 600"):
    run = cluster.submit_script(BROOD + ending, "--grace=1")
    return run, [int(pid) for pid in await_line(cluster, run, "pids ").split()]


def await_clearing(cluster, pids):
    cluster.until(lambda: not any(map(is_alive, pids)), "the task's processes to end")
    cluster.until(lambda: not task_folders(cluster.workers[0]), "the task's folder to go")


def test_each_task_has_a_private_folder_its_arguments_and_its_variables(cluster):
    cluster.start(servers=0, slots=2)
    words = ["two words", "", "$HOME", "--flag", "*", "it's"]
    text = 'printf "<%s>" "$@"; echo; echo $MONSOON_RANK/$MONSOON_WORKERS $GREETING; ls -A; pwd'
    flags = ["--workers=2", "--env=GREETING=a=b", "--env=MONSOON_RANK=7", "--wait"]
    number = cluster.run("submit", *flags, "--", "sh", "-c", text, "sh", *words).stdout
    folders = set()
    for rank in range(2):
        arguments, variables, folder = said(cluster, Submitted(cluster, number), rank)
        assert arguments == "".join(f"<{word}>" for word in words)
        assert variables == f"{rank}/2 a=b"
        folders.add(Path(folder).parent)
    assert len(folders) == 2
    assert {folder.parent for folder in folders} == {cluster.workers[0].state}
    assert not task_folders(cluster.workers[0])


@pytest.mark.slow
def test_a_job_with_a_long_description_starts_on_many_slots(cluster):
    """Twelve copies of it are more than one message can hold."""
    cluster.start(servers=0, slots=12)
    succeed(cluster, "true", "--workers=12", *(f"--env=V{i}={'x' * 100_000}" for i in range(8)))
    assert "lost" not in cluster.scheduler.log()


def test_no_process_outlives_its_task(cluster):
    cluster.start(servers=0)
    run, pids = start_brood(cluster, ending="")
    run.wait()
    assert not any(map(is_alive, pids))

    run, pids = start_brood(cluster, "trap 'echo goodbye; exit' TERM; echo ready; wait")
    await_line(cluster, run, "ready")
    assert all(map(is_alive, pids))
    cluster.run("cancel", run.id)
    assert "[0] goodbye" in run.log()
    await_clearing(cluster, pids)

    _, pids = start_brood(cluster)
    cluster.workers[0].stop(signal.SIGKILL)
    await_clearing(cluster, pids)


def test_the_next_worker_clears_up_after_a_killed_runner(cluster):
    cluster.start(servers=0)
    run, pids = start_brood(cluster)
    (worker,) = cluster.workers
    (runner,) = worker.children()
    worker.send(signal.SIGSTOP)
    os.kill(runner, signal.SIGKILL)
    worker.stop()
    cluster.run("cancel", run.id)
    assert all(map(is_alive, pids))
    assert task_folders(worker)
    worker.start()
    await_clearing(cluster, pids)


def test_a_starting_worker_spares_the_folders_of_another(cluster):
    cluster.start(servers=0)
    _, pids = start_brood(cluster)
    (worker,) = cluster.workers
    (worker.state / "monsoon-task-making").mkdir()
    spared = set(task_folders(worker))
    left = cluster.monsoon.write(f"{worker.state}/monsoon-task-oldone/lock", "1\n").parent
    other = cluster.add_worker(1, f"--state={worker.state}")
    cluster.until(lambda: not left.exists() and not other.children(), "the clearing")
    assert set(task_folders(worker)) == spared
    assert all(map(is_alive, pids))


def test_a_failure_names_its_cause_and_spares_the_next_job(cluster):
    cluster.start(servers=0)
    cluster.monsoon.write("plain.txt", "not a program")
    for words, cause in [
        (["--", "no-such-program"], "no-such-program: command not found"),
        (["--", "./train.py"], "ship it with --files"),
        (["--files=plain.txt", "--", "./plain.txt"], "Permission denied"),
        (["--", "sh", "-c", "echo the cause >&2; echo >&2; echo noise; exit 3"], "the cause"),
    ]:
        run = Submitted(cluster, cluster.run("submit", *words).stdout)
        assert cause in reason(run)
        assert f"Failed: {reason(run)}" in run.log()
    succeed(cluster, "true")


def test_memory_is_counted_over_the_tree_and_shared_pages_once(cluster):
    cluster.start(servers=0)
    hold = f"{sys.executable} -c 'import time; held = b\"x\" * (40 << 20); time.sleep(600)'"
    run = cluster.submit_script(f"{hold} & setsid {hold} & {hold}", "--memory=100M")
    assert "memory" in reason(run)
    assert "over its limit of 100 MiB" in run.log()
    share = "import os, time; held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.4)"
    succeed(cluster, f'{sys.executable} -c "{share}"', "--memory=100M")


def test_cores_and_gpus_are_handed_out(cluster, monkeypatch):
    cluster.start(servers=0, workers=0)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,5,GPU-c,1")
    cluster.add_worker(2, "--gpus=4", "--cores=6")
    cluster.await_nodes()
    text = "echo $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES"
    run = succeed(cluster, text, "--workers=2", "--gpus=2", "--cores=3")
    assert sorted(said(cluster, run, 0) + said(cluster, run, 1)) == ["3 GPU-a,5", "3 GPU-c,1"]

    text = 'echo "$OMP_NUM_THREADS <${CUDA_VISIBLE_DEVICES-all}>"'
    run = succeed(cluster, text, "--workers=2", "--env=CUDA_VISIBLE_DEVICES=5")
    assert said(cluster, run, 0)[-1] == said(cluster, run, 1)[-1] == "3 <>"
    assert "--gpus reserves some" in run.log()


@pytest.mark.parametrize(
    ("visible", "shares"),
    [
        ("7,6,GPU-c", ["7,6,GPU-c"]),
        ("7,6,GPU-c", ["7", "6", "GPU-c"]),
        ("0,1,2,3", ["0,1", "2,3"]),
        ("4,5", ["4", "5", "4", "5", "4"]),
        ("", ["", ""]),
    ],
)
def test_run_gives_each_task_gpus_of_its_own(monsoon, visible, shares):
    text = "echo $MONSOON_RANK:$CUDA_VISIBLE_DEVICES:$MONSOON_LOCAL_RANK"
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    result = monsoon.run("run", f"--workers={len(shares)}", "--", "sh", "-c", text, env=variables)
    expected = [f"{rank}:{share}:{0 if share else rank}" for rank, share in enumerate(shares)]
    assert sorted(result.stdout.split()) == expected


def test_progress_moves_and_save_delivers_what_there_is(cluster):
    cluster.start(servers=0)
    run = cluster.submit_script(
        "echo 1 > state; echo report:progress:0.42 >&2; echo ready; sleep 600"
    )
    run.until(lambda now: now["progress"] == pytest.approx(0.42), "the progress")
    assert await_line(cluster, run, "ready") == ""
    assert "report:progress" not in run.log()
    assert fetched(cluster, run) == {}
    cluster.run("save", run.id)
    assert fetched(cluster, run) == {"state": b"1\n"}


def test_a_tasks_key_reads_no_log(cluster):
    cluster.start(servers=0)
    program = cluster.workers[0].command[0]
    assert "a task's key" in reason(cluster.submit_script(f"{program} fetch $MONSOON_JOB"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_tasks_can_run_as_a_user_who_cannot_read_the_cluster_file(cluster):
    cluster.start(servers=0, workers=0)
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        flags = [f"--cluster={cluster.file}", "--task-user=nobody", f"--state={state}"]
        assert "cannot enter" in cluster.monsoon.fails("worker", *flags)
        state.chmod(0o755)
        cluster.add_worker(1, *flags)
        cluster.await_nodes()
        run = succeed(cluster, f"id -u > who; id -G >> who; ! test -r {cluster.file}")
        nobody = pwd.getpwnam("nobody")
        assert fetched(cluster, run) == {"who": f"{nobody.pw_uid}\n{nobody.pw_gid}\n".encode()}
        text = 'echo "$OPENSSL_CONF $API_TOKEN $AWS_REGION"'
        flags = ["--env=OPENSSL_CONF=own", "--env=API_TOKEN=swordfish", "--env=AWS_REGION=here"]
        assert said(cluster, succeed(cluster, text, *flags)) == ["own *** here"]
        cluster.until(lambda: not list(state.iterdir()), "the task's folder to go")
