"""Queues, resources, attempts and the history, through the commands."""

import json
import os
import signal
import sys

from cluster import Submitted
from harness import PROGRAM
from tasks import await_line, fetched

HOLD = 'while [ ! -e "$HERE/go" ]; do sleep 0.05; done'


def test_a_command_gets_its_arguments_and_variables_as_given(cluster, monsoon):
    cluster.start(servers=0, slots=2)
    words = ["", "a b", "--wait", "--", "$HOME", "*", "é\n'\""]
    script = 'printf "%s\\0" "$A" "$B" "$MONSOON_WORKERS" "$@" > "$0/$MONSOON_RANK"'
    flags = ["--workers=1:5", "--env", "A=x=y", "--env=B", "--wait", "--timeout=179.5"]
    command = ["sh", "-c", script, monsoon.folder, *words]
    cluster.run("submit", *flags, "--", *command, env=os.environ | {"B": "mine"})
    for rank in "01":
        assert (monsoon.folder / rank).read_text().split("\0")[:-1] == ["x=y", "mine", "2", *words]

    missing = Submitted(cluster, cluster.run("submit", "--", "no-such-program").stdout)
    assert "no-such-program" in missing.wait(1)["reason"]
    failed = cluster.submit_script("echo fine; echo the last words >&2; exit 3").wait(1)
    assert failed["reason"].endswith("exited with status 3: the last words")
    assert [job["state"] for job in cluster.ask("jobs")] == ["succeeded", "failed", "failed"]

    for flags, complaint in [
        (["--"], "give a command"),
        (["true"], "put -- before a program"),
        (["--workers=3:2", "--", "true"], "MIN at most MAX"),
        (["--env=1A=b", "--", "true"], "cannot name a variable"),
        (["--memory=512", "--", "true"], "give a unit"),
        (["--role=ps=1", "--", "true"], "needs --framework"),
        (["--framework=pytorch", "--role=ps=1", "--", "true"], "no roles"),
        (["--framework=tensorflow", "--role=chief=2", "--", "true"], "from 0 to 1"),
        (["--framework=tensorflow", "--role=ps=1,cores", "--", "true"], "NAME=COUNT"),
    ]:
        assert complaint in cluster.run("submit", *flags, status=2).stderr


def test_jobs_start_by_priority_and_a_large_one_is_not_overtaken(cluster, monsoon):
    cluster.start(servers=0, workers=0)
    cluster.add_worker(2, "--gpus=0", "--cores=4", "--memory=1G")
    cluster.await_nodes()
    first = cluster.submit_script(HOLD)
    result = cluster.run("submit", "--priority=9", "--gpus=2", "--", "true")
    assert "can never fit" in result.stderr
    assert "2 GPUs, and the most that one has is 0 GPUs" in result.stderr
    large = cluster.submit_script("true", "--workers=2", "--priority=5")
    assert "room for 2 tasks (1 would fit now)" in large.status()["reason"]
    assert large.tasks() == []
    small = {p: cluster.submit_script("true", "--priority", p, "--cores=3") for p in (-1, 3, 0)}
    assert f"behind job {large.id}" in small[3].status()["reason"]

    monsoon.write("go", "")
    ends = [run.wait() for run in (first, large, small[3], small[0], small[-1])]
    starts = [end["started_ms"] for end in ends]
    assert starts == sorted(starts)
    assert ends[0]["ended_ms"] <= starts[1]
    assert ends[2]["ended_ms"] <= starts[3], "both had 3 of the 4 cores"
    assert [job["id"] for job in cluster.ask("jobs", "--state=queued")] == [result.stdout.strip()]


def test_a_higher_priority_shrinks_an_elastic_job(cluster, monsoon):
    cluster.start(slots=3)
    task = [PROGRAM, "bench", "task", "--step-ms=5"]
    elastic = Submitted(cluster, cluster.run("submit", "--workers=1:3", "--", *task).stdout)
    elastic.advance(workers=3)
    equal = cluster.submit_script("true")
    assert equal.status()["state"] == "queued"
    urgent = cluster.submit_script(HOLD, "--workers=2", "--priority=1")
    assert urgent.status()["state"] == "running"
    elastic.advance(workers=1)
    monsoon.write("go", "")
    equal.wait()
    elastic.advance(workers=3)
    assert len(elastic.tasks("stopped")) == 2


def test_a_plain_command_shrinks_by_starting_again(cluster, monsoon):
    cluster.start(servers=0, slots=3)
    script = f'{HOLD}; echo "$MONSOON_RANK of $MONSOON_WORKERS" >> "$HERE/done"'
    low = cluster.submit_script(script, "--workers=1:3")
    cluster.submit_script("true", "--priority=1").wait()
    monsoon.write("go", "")
    assert low.wait()["attempt"] == 1
    assert sorted((monsoon.folder / "done").read_text().splitlines()) == ["0 of 2", "1 of 2"]


def test_queues_divide_the_workers_by_their_shares(cluster):
    cluster.start(servers=0, workers=0)
    cluster.run("queues", "set", "large", "--share=3")
    cluster.run("queues", "set", "small", "--share=1")
    refusal = cluster.run("submit", "--queue=other", "--", "true", status=1).stderr
    assert "has default, large, small" in refusal
    for queue in ["small"] * 4 + ["large"] * 4:
        cluster.submit_script(HOLD, f"--queue={queue}")
    cluster.scheduler.restart()
    cluster.add_worker(4)
    cluster.await_nodes()
    queues = {q["name"]: (q["share"], q["running"], q["queued"]) for q in cluster.ask("queues")}
    assert queues == {"default": (1, 0, 0), "large": (3, 3, 1), "small": (1, 1, 3)}


def test_attempts_retry_with_more_memory(cluster):
    cluster.start(servers=0)
    flaky = cluster.submit_script('mkdir "$HERE/tried" && exit 1; true', "--attempts=3")
    assert flaky.wait()["attempt"] == 2
    assert [task["state"] for task in flaky.tasks()] == ["failed", "succeeded"]
    broken = cluster.submit_script("kill -9 $$", "--attempts=2")
    assert "in attempt 2" in broken.wait(1)["reason"]

    hog = "import time; held = b'x' * (100 << 20); time.sleep(600)"
    flags = ["--memory=40M", "--attempts=2", "--", sys.executable, "-c", hog]
    status = Submitted(cluster, cluster.run("submit", *flags).stdout).wait(1)
    assert "went over its limit of 80 MiB" in status["reason"]
    assert status["memory_bytes"] == 80 << 20


def test_a_retry_keeps_the_weights(cluster):
    """The tally's last cut checks that each ticket was applied once, over both attempts."""
    cluster.start()
    task = f"{PROGRAM} bench task --step-ms=5"
    script = f"""[ "$MONSOON_ATTEMPT" = 2 ] && exec {task}
        {task} & {HOLD}; exit 1"""
    run = cluster.submit_script(script, "--attempts=2")
    run.advance()
    cluster.monsoon.write("go", "")
    run.advance(attempt=2)
    assert run.finish()["redone_iterations"] == 0


def test_a_command_that_dies_after_its_training_has_not_succeeded(cluster):
    cluster.start()
    run = cluster.submit_script(f"{PROGRAM} bench task --iterations=3; kill -9 $$")
    assert "before its outputs were safe" in run.wait(1)["reason"]


def test_a_framework_is_a_gang_that_ends_with_its_workers(cluster, monsoon):
    cluster.start(servers=0, workers=3, slots=2)
    script = f"""[ "$TF_ROLE" = ps ] && exec sleep 600
        echo "report:progress:0.$((2 + 4 * TF_INDEX))" >&2; {HOLD}"""
    run = cluster.submit_script(script, "--framework=tensorflow", "--workers=2", "--role=ps=1")
    run.until(lambda now: abs((now["progress"] or 0) - 0.4) < 1e-6, "the mean progress")
    cluster.scheduler.restart()
    lost = run.tasks()[0]["node"]
    cluster.await_nodes()
    (pid,) = (node["pid"] for node in cluster.ask("nodes") if node["id"] == lost)
    os.kill(pid, signal.SIGKILL)
    cluster.until(lambda: len(run.tasks("lost")) == 1, "the loss")
    monsoon.write("go", "")
    assert run.wait()["attempt"] == 1
    assert [(task["role"], task["state"]) for task in run.tasks()] == [
        ("worker", "lost"),
        ("worker", "stopped"),
        ("ps", "stopped"),
        ("worker", "succeeded"),
        ("worker", "succeeded"),
        ("ps", "stopped"),
    ]


def test_save_and_resubmit_need_no_original_files(cluster, job):
    cluster.start(slots=2)
    run = cluster.submit("--workers=2", "--consistency=SYNC", "--name=first")
    run.advance()
    saved = cluster.ask("save", run.id)["saved_iteration"]
    (model,) = (job.folder / "out").glob(f"*_iter_{saved}.caffemodel")
    run.advance()
    cluster.run("cancel", run.id)
    assert "nothing to save" in cluster.run("save", run.id, status=1).stderr

    for path in job.folder.glob("*.prototxt"):
        path.unlink()
    flags = ["--max-iter", saved, "--output=again", "--wait"]
    again = Submitted(cluster, cluster.run("resubmit", run.id, *flags).stdout).status()
    assert (again["name"], again["max_workers"], again["iteration"]) == ("first", 2, saved)
    assert (job.folder / "again" / model.name).read_bytes() == model.read_bytes()


def test_the_history_keeps_no_credential(cluster, monsoon):
    cluster.start(servers=0)
    script = 'echo "$API_TOKEN $2 $3" >> "$0"'
    command = ["--", "sh", "-c", script, monsoon.folder / "seen", "--password", "hunter2", "***"]
    cluster.run("submit", "--env=API_TOKEN=sesame", "--wait", *command)
    assert "hunter2" not in json.dumps(cluster.ask("status", 1))
    assert "--password=***" in cluster.run("resubmit", 1, status=2).stderr
    assert "API_TOKEN=***" in cluster.run("resubmit", 1, *command, status=2).stderr
    cluster.run("resubmit", 1, "--env=API_TOKEN=other", "--json", "--wait", *command)
    assert (monsoon.folder / "seen").read_text() == "sesame hunter2 ***\nother hunter2 ***\n"
    stored = b"".join(
        path.read_bytes() for path in cluster.file.parent.rglob("*") if path.is_file()
    )
    assert b"hunter2" not in stored
    assert b"sesame" not in stored


def test_the_history_is_paged_bounded_and_outlasts_a_restart(cluster):
    cluster.start("--history=3", servers=0, slots=2)
    long = cluster.submit_script(HOLD)
    for number in range(2, 7):
        cluster.submit_script(f"exit {number % 2}", f"--name=job{number}").wait(number % 2)

    def ids(*flags):
        return [int(job["id"]) for job in cluster.ask("jobs", *flags)]

    cluster.until(lambda: ids() == [1, 4, 5, 6], "old jobs to be forgotten")
    cluster.run("cancel", long.id)
    cluster.until(lambda: ids() == [1, 5, 6], "the job that ended first to go")
    cluster.until(lambda: cluster.ask("status", 5)["kept_bytes"], "its log to be measured")
    before = cluster.ask("status", 5)
    cluster.scheduler.restart()
    cluster.until(lambda: cluster.ask("status", 5) == before, "the same status")
    assert "passed out of the history" in cluster.run("status", 2, status=1).stderr
    assert ids("--limit=2") == [5, 6]
    assert ids("--limit=2", "--before=5") == [1]
    assert ids("--state=failed,cancelled") == [1, 5]
    assert ids("--name=JOB6") == [6]
    assert ids("--user=nobody") == []
    assert cluster.submit_script("true").id == 7


def test_a_command_that_has_shrunk_keeps_no_output_of_its_larger_crew(cluster):
    cluster.start(servers=0, slots=3)
    script = f'touch "of-$MONSOON_WORKERS" "$HERE/$MONSOON_WORKERS-$MONSOON_RANK"; {HOLD}'
    run = cluster.submit_script(script, "--workers=1:3")
    cluster.until(lambda: len(list(cluster.job.folder.glob("3-?"))) == 3, "its tasks")
    cluster.run("save", run.id)
    cluster.submit_script("true", "--priority=1").wait()
    (cluster.job.folder / "go").touch()
    run.wait()
    assert sorted(fetched(cluster, run)) == ["of-2", "task-1/of-2"]


def test_a_stopped_jobs_log_waits_for_a_task_in_its_grace_time(cluster):
    cluster.start(servers=0)
    run = cluster.submit_script(f"trap 'sleep 5; echo saved; exit' TERM; echo ready; {HOLD}")
    await_line(cluster, run, "ready")
    cluster.run("cancel", run.id)
    assert "saved" in run.log()
