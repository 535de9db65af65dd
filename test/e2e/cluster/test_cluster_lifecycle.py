"""What a container manager needs of the daemons: keys made ahead, probes, and a drain."""

import json
import re
import signal
import socket
import urllib.error
import urllib.request

from cluster import SYNC


def probe(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def web_address(cluster, daemon):
    return cluster.until(lambda: re.search(r"http://[\d.:]+/", daemon.log()), "its address")[0]


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def test_keys_made_ahead_and_probes(cluster, monsoon):
    cluster.file = monsoon.folder / "keys" / "cluster.json"
    nodes = [cluster.add_server("--http=127.0.0.1:0"), cluster.add_worker(1, "--http=127.0.0.1:0")]
    urls = [web_address(cluster, node) for node in nodes]
    address = f"localhost:{free_port()}"
    monsoon.run("keys", f"--scheduler={address}", "--output=keys", "--trusted-network")
    assert {path.stat().st_mode & 0o777 for path in cluster.file.parent.iterdir()} == {0o600}
    assert "scheduler_secret_key" not in cluster.file.read_text()
    for url in urls:
        assert probe(url + "healthz") == (200, "ok\n")
        assert probe(url + "readyz") == (503, "it has not joined the scheduler yet\n")
        assert probe(url + "metrics")[0] == 404

    cluster.add_scheduler("--keys=keys/scheduler.json")
    urls.append(web_address(cluster, cluster.scheduler))
    cluster.until(lambda: all(probe(url + "readyz")[0] == 200 for url in urls), "readiness")
    assert probe(urls[2] + "healthz") == (200, "ok\n")
    assert not (cluster.scheduler.state / "scheduler.json").exists()
    assert (cluster.scheduler.state / "cluster.json").read_text() == cluster.file.read_text()
    cluster.submit_tally(tcp=True).advance()

    cluster.run("drain", cluster.node(nodes[1])["id"])
    cluster.until(lambda: probe(urls[1] + "readyz") == (503, "it is draining\n"), "the drain")
    cluster.scheduler.stop()
    cluster.until(lambda: "does not answer" in probe(urls[0] + "readyz")[1], "the silence")
    assert probe(urls[0] + "healthz")[0] == 200


def test_wrong_keys_are_refused(monsoon):
    for address in ("host", "host:0", "0.0.0.0:7400"):
        line = monsoon.fails("keys", f"--scheduler={address}", "--output=keys", status=2)
        assert "--scheduler" in line
    make = ["keys", "--scheduler=not-yet.invalid:7400", "--output=keys"]
    monsoon.run(*make)
    before = (monsoon.folder / "keys/scheduler.json").read_text()
    assert "exists" in monsoon.fails(*make)
    assert (monsoon.folder / "keys/scheduler.json").read_text() == before
    start = ["scheduler", "--state=state", "--listen=127.0.0.1:0"]
    assert "lacks the scheduler's secret key" in monsoon.fails(*start, "--keys=keys/cluster.json")
    assert "missing.json" in monsoon.fails(*start, "--keys=missing.json")
    line = monsoon.fails(*start, "--keys=keys/scheduler.json", "--trusted-network")
    assert "keys --trusted-network" in line


def test_sigterm_drains_a_server_and_the_last_one_keeps_a_checkpoint(cluster):
    cluster.start(servers=0, slots=2)
    first, second = (cluster.add_server("--drain-timeout=1000") for _ in range(2))
    cluster.await_nodes()
    run = cluster.submit(*SYNC, "--servers=1:2", "--checkpoint-interval=1000")
    run.advance(servers=2)
    assert first.stop(signal.SIGTERM) == 0
    assert first.log().splitlines()[-1].endswith("drained")
    assert run.advance()["redone_iterations"] == 0

    reached = run.status()["iteration"]
    assert second.stop(signal.SIGTERM) == 0
    assert "no other server to take them" in second.log()
    second.start()
    cluster.until(run.rollbacks, "the rollback")
    assert run.rollbacks()[0][0] >= reached
    run.advance()
    run.finish_as_if_undisturbed(SYNC)


def test_a_drain_ends_when_the_scheduler_is_gone(cluster):
    cluster.start(servers=0)
    server = cluster.add_server("--drain-timeout=1")
    cluster.submit_tally().advance()
    cluster.scheduler.stop()
    assert server.stop(signal.SIGTERM) == 0
    assert "stopping undrained: --drain-timeout has passed" in server.log()


def test_running_nodes_and_tasks_follow_the_cluster_file(cluster):
    cluster.start(slots=2)
    run = cluster.submit(*SYNC)
    run.advance()
    cluster.scheduler.command.append("--listen=127.0.0.2:0")
    cluster.scheduler.restart()
    cluster.until(lambda: "127.0.0.2" in json.loads(cluster.file.read_text())["scheduler"], "it")
    assert run.advance()["redone_iterations"] == 0
    # The tasks may find the scheduler before their worker does.
    cluster.until(lambda: [task["state"] for task in run.tasks()] == ["running"] * 2, "the worker")
    run.finish_as_if_undisturbed(SYNC)
