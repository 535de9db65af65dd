"""Setting a cluster up, and nodes that come and go while a job runs."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from cluster import SYNC
from training import is_alive


def await_log(cluster, daemon, text):
    cluster.until(lambda: text in daemon.log(), text)


def test_daemons_start_in_any_order_and_say_what_they_wait_for(cluster):
    worker = cluster.add_worker()
    await_log(cluster, worker, "waiting for the cluster file")
    cluster.add_scheduler()
    cluster.until(cluster.file.exists, "the cluster file")
    run = cluster.submit("--max-iter=40")
    run.until(lambda status: "it needs 1, and the cluster has 0" in status["reason"], "why")

    before = cluster.file.read_text()
    assert cluster.file.stat().st_mode & 0o777 == 0o600
    assert cluster.scheduler.stop(signal.SIGTERM) == 0
    server = cluster.add_server()
    for daemon in (server, worker):
        await_log(
            cluster, daemon, f"waiting for the scheduler at {json.loads(before)['scheduler']}"
        )
    cluster.scheduler.start()
    assert cluster.ask("wait", run.id)["iteration"] == 40
    assert cluster.file.read_text() == before
    assert [status["state"] for status in cluster.ask("jobs")] == ["succeeded"]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("scheduler", "server", "advertised"),
    [
        (["--listen=localhost:0", "--advertise=localhost"], [], "127.0.0.1:"),
        ([], ["--listen=localhost:0", "--advertise=localhost"], "localhost:"),
        pytest.param(
            ["--listen=[::1]:0"],
            [],
            "[::1]:",
            marks=pytest.mark.skipif(not has_ipv6(), reason="IPv6"),
        ),
    ],
)
def test_host_names_and_ipv6(cluster, scheduler, server, advertised):
    cluster.start(*scheduler, servers=0)
    daemon = cluster.add_server(*server)
    cluster.run("wait", cluster.submit_tally("--iterations=3", tcp=True).id)
    assert cluster.node(daemon)["address"].startswith(advertised)


def test_a_busy_port_or_folder_is_one_clear_line(cluster, monsoon):
    cluster.start(servers=0, workers=0)
    address = json.loads(cluster.file.read_text())["scheduler"]
    for command in (["scheduler", "--state=other"], ["server", f"--cluster={cluster.file}"]):
        (line,) = monsoon.run(*command, f"--listen={address}", status=1).stderr.splitlines()
        assert f"cannot listen on {address}: Address already in use" in line
    assert "another process is using" in monsoon.fails("scheduler", "--state=scheduler")


@pytest.mark.slow
def test_a_server_that_tasks_cannot_reach_is_named(cluster):
    cluster.start(servers=0)
    cluster.add_server("--listen=127.0.0.1:0", "--advertise=127.0.0.2")
    run = cluster.submit_tally()
    cluster.until(lambda: "Waiting for the server at 127.0.0.2:" in run.log(), "a complaint")


def chunks(cluster):
    held = {node["pid"]: node.get("chunks") for node in cluster.ask("nodes")}
    return [held.get(server.pid) for server in cluster.servers]


@pytest.mark.parametrize("replicas", [1, 2])
def test_servers_are_added_and_drained(cluster, replicas):
    cluster.start(servers=2, slots=2)
    run = cluster.submit(*SYNC, "--servers=2:3", f"--replicas={replicas}")
    run.advance(servers=2, replicas=replicas)
    total = sum(chunks(cluster))

    def is_balanced(held):
        return None not in held and sum(held) == total and max(held) - min(held) <= replicas

    cluster.add_server()
    cluster.until(lambda: is_balanced(chunks(cluster)), "a balance of three")
    run.advance(servers=3)
    cluster.run("drain", cluster.node(cluster.servers[0])["id"])
    assert chunks(cluster)[0] == 0
    cluster.servers[0].stop()
    cluster.until(lambda: is_balanced(chunks(cluster)[1:]), "a balance of two")
    run.advance(servers=2, replicas=replicas)
    run.finish_as_if_undisturbed(SYNC)
    assert not run.rollbacks()


def test_the_only_server_cannot_be_drained(cluster):
    cluster.start()
    run = cluster.submit_tally()
    run.advance()
    node = cluster.node(cluster.servers[0])["id"]
    assert "no other server" in cluster.run("drain", node, "--timeout=2", status=1).stderr
    assert "there is no server or worker" in cluster.run("drain", "abc", status=1).stderr
    run.advance()
    cluster.add_server()
    cluster.run("drain", node)
    assert run.finish()["redone_iterations"] == 0


def test_workers_join_drain_and_leave(cluster):
    cluster.start(timeout_s=3600)
    run = cluster.submit_tally(workers=(1, 3))
    run.advance(workers=1)
    first, second, _ = cluster.workers[0], cluster.add_worker(), cluster.add_worker()
    run.advance(workers=3)

    cluster.run("drain", cluster.node(first)["id"])
    run.advance(workers=2)
    cluster.until(lambda: not first.children(), "the drained worker's task to end")
    (task,) = second.children()
    assert second.stop(signal.SIGTERM) == 0
    assert not is_alive(task)
    run.advance(workers=1)
    assert f"worker {second.pid} on {socket.gethostname()} left" in cluster.scheduler.log()
    run.finish()


def test_a_frozen_tasks_tickets_go_to_the_others(cluster):
    cluster.start(workers=2, timeout_s=3600)
    run = cluster.submit_tally(workers=2)
    run.advance(workers=2)
    (task,) = cluster.workers[0].children()
    os.kill(task, signal.SIGSTOP)
    run.advance()
    os.kill(task, signal.SIGCONT)
    run.advance(workers=2)
    run.finish()


def test_a_job_that_does_not_fit_is_refused_with_the_numbers(cluster):
    cluster.start(servers=0)
    cluster.add_server("--memory=4M")
    line = cluster.run("wait", cluster.submit_tally("--values=1000000").id, status=1).stderr
    assert "the shard needs" in line
    assert "4.2 MB are free" in line
    cluster.run("wait", cluster.submit_tally("--iterations=3").id)


@pytest.mark.slow
def test_a_slow_server_under_64_pushers_stays_within_its_memory(cluster):
    megabytes = 320
    cluster.start("--trusted-network", servers=0, slots=64, timeout_s=10)
    server = cluster.add_server(f"--memory={megabytes}M")
    run = cluster.submit_tally("--values=2000000", "--step-ms=0", workers=64, tcp=True)
    first = run.advance(workers=64)["iteration"]

    def stutter():
        for number, seconds in [(signal.SIGSTOP, 0.3), (signal.SIGCONT, 0.1)] * 5:
            server.send(number)
            time.sleep(seconds)
        return run.status()["iteration"] > first + 3 * 64

    cluster.until(stutter, "three pushes from each")
    assert server.kilobytes("VmHWM") < megabytes * 1024
    assert "taken for dead" not in cluster.scheduler.log()
    assert run.finish()["redone_iterations"] == 0


@pytest.mark.slow
def test_500_jobs_leave_memory_and_descriptors_flat(cluster):
    cluster.start(servers=2, slots=4)

    def usage_after(count):
        flags = ["--iterations=4", "--step-ms=0"]
        runs = [cluster.submit_tally(*flags, servers=2, replicas=2) for _ in range(count)]
        cluster.run("wait", runs[-1].id)
        cluster.until(lambda: {job["state"] for job in cluster.ask("jobs")} == {"succeeded"}, "all")
        return [(daemon.kilobytes("RssAnon"), descriptors(daemon)) for daemon in cluster.daemons()]

    def descriptors(daemon):
        return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))

    warm = usage_after(50)
    usage_after(500)
    for daemon, (kilobytes, count) in zip(cluster.daemons(), warm, strict=True):
        cluster.until(lambda d=daemon, n=count: descriptors(d) <= n, "descriptors to be closed")
        # The scheduler may have had them all queued at once, in about 3 KB each.
        slack = 1024 + (500 * 3 if daemon is cluster.scheduler else 0)
        assert daemon.kilobytes("RssAnon") < kilobytes + slack
