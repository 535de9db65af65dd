"""Processes die, freeze and come back, and the result is that of an undisturbed run."""

import json
import os
import signal
from pathlib import Path

import pytest
from cluster import SYNC


@pytest.mark.parametrize(("replicas", "transport"), [(1, "auto"), (2, "auto"), (2, "tcp")])
def test_kills_do_not_change_a_sync_result(cluster, replicas, transport):
    cluster.start(servers=2, workers=2)
    flags = [f"--replicas={replicas}", f"--transport={transport}", "--checkpoint-interval=1"]
    run = cluster.submit(*SYNC, "--servers=2", *flags)
    whole = {"workers": 2, "servers": 2, "replicas": replicas}
    run.advance(**whole)
    for server in cluster.servers:
        server.stop()
        run.advance(servers=1)
        server.start()
        run.advance(**whole)

    cluster.workers[0].stop()
    run.advance(workers=1)
    cluster.workers[0].start()
    run.advance(**whole)
    os.kill(cluster.workers[1].children()[0], signal.SIGKILL)
    cluster.until(lambda: "killed by signal 9" in run.log(), "the task to be missed")
    run.advance(**whole)
    cluster.scheduler.restart()
    run.advance(**whole)

    status = run.finish_as_if_undisturbed(SYNC)
    assert len(run.rollbacks()) == (2 if replicas == 1 else 0)
    assert status["redone_iterations"] == sum(redone for _, redone in run.rollbacks())


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_frozen_server_is_left_behind_and_fenced_off(cluster, replicas):
    cluster.start(servers=2, slots=2, timeout_s=3)
    run = cluster.submit(*SYNC, "--servers=2", f"--replicas={replicas}", "--checkpoint-interval=1")
    run.advance(replicas=replicas)
    cluster.servers[0].send(signal.SIGSTOP)
    run.advance(servers=1)
    assert cluster.node(cluster.servers[0])["state"] == "dead"
    cluster.servers[0].send(signal.SIGCONT)
    run.advance(servers=2, replicas=replicas)
    run.finish_as_if_undisturbed(SYNC)


@pytest.mark.parametrize("replicas", [1, 2])
def test_train_starts_again_what_is_killed(job, replicas):
    flags = [*SYNC, "--servers=2", f"--replicas={replicas}", "--checkpoint-interval=1"]
    with job.running(*flags, output="hurt") as run:
        run.wait_for_iteration(100)
        for role in ("server", "worker", "scheduler"):
            os.kill(run.descendants()[role][0], signal.SIGKILL)
            run.wait_for(lambda role=role: f"The {role} (process" in run.log(), "a restart")
            run.wait_for_iteration(run.iteration() + 200)
        server = run.descendants()["server"][0]
        os.kill(server, signal.SIGSTOP)
        run.wait_for(lambda: "State:\tT" in Path(f"/proc/{server}/status").read_text(), "a stop")
        os.kill(server, signal.SIGCONT)
        run.wait_for_iteration(run.iteration() + 200)
        run.interrupt()
    assert ("rolling back" if replicas == 1 else "replicas carry on") in run.log()
    calm = job.trained_bytes(*SYNC, "--max-iter", job.summary("hurt")["iterations"])
    assert job.model("hurt").read_bytes() == calm


@pytest.mark.parametrize("replicas", [1, 2])
def test_async_applies_each_ticket_once(cluster, replicas):
    cluster.start(servers=2, workers=3)
    run = cluster.submit_tally(workers=3, servers=2, replicas=replicas, checkpoint_ms=300)
    for daemon in (cluster.servers[0], cluster.workers[0], cluster.scheduler, cluster.servers[1]):
        run.advance(workers=3, servers=2, replicas=replicas)
        daemon.restart()
        run.advance()
    run.finish()
    assert bool(run.rollbacks()) == (replicas == 1)


def test_the_tally_notices_a_wrong_count(cluster):
    """Sync mode averages a round's tickets, so each counts for half."""
    cluster.start(slots=2)
    run = cluster.submit_tally("--iterations=20", workers=2, sync=True)
    assert "lost or applied twice" in cluster.run("wait", run.id, status=1).stderr


@pytest.mark.slow
def test_bench_faults(monsoon):
    flags = ["--quick", "--json", "--values=40000", "--node-timeout=5"]
    figures = json.loads(monsoon.run("bench", "faults", *flags, timeout=600).stdout)
    assert 0 < figures["kill_recovery_seconds"] < figures["freeze_recovery_seconds"]
    assert figures["restarting_ratio"] > 0
    assert figures["straggler_ratio"] > 0
    assert figures["verified_tickets"] > 100
