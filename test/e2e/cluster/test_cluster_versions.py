"""Nodes, tasks and commands of another version than the scheduler's."""

import json
import subprocess

import pytest
import wire
import zmq
from harness import PROGRAM
from releases import write_other_release
from training import is_alive


@pytest.fixture
def versions(monsoon):
    """Ours, and that of the program `other` in the test's folder."""
    yield write_other_release(monsoon.folder / "other")
    (monsoon.folder / "other").unlink()


def refused(command, folder):
    """Expects a failure, and returns the one line that it has to say."""
    result = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=120, check=False
    )
    lines = [line for line in result.stderr.splitlines() if "listening on" not in line]
    assert (result.returncode, len(lines), result.stdout) == (1, 1, ""), result.stderr
    return lines[0]


def test_another_release_is_told_so_and_stops(cluster, versions):
    cluster.start()
    expected = "runs monsoon {} (protocol 1), but this is monsoon {}".format(*versions)
    for words in (["server"], ["worker"], ["jobs"], ["logs", "1"], ["submit", "--", "true"]):
        command = ["./other", words[0], f"--cluster={cluster.file}", *words[1:]]
        assert expected in refused(command, cluster.job.folder)
    assert len(cluster.ask("nodes")) == 3
    assert cluster.ask("jobs") == []

    status = cluster.submit_script('exec "$HERE/other" bench task --values=100').wait(status=1)
    assert expected in status["reason"]
    cluster.until(lambda: not cluster.workers[0].children(), "the task to be gone")


def test_nodes_stop_with_their_tasks_when_the_scheduler_is_upgraded(cluster, versions):
    cluster.start()
    cluster.submit_script("sleep 1000")
    (runner,) = cluster.until(cluster.workers[0].children, "the task")
    cluster.scheduler.command[0] = cluster.job.folder / "other"
    cluster.scheduler.restart()
    for nodes in (cluster.servers, cluster.workers):
        node = nodes[0]
        assert node.process.wait(120) == 1
        assert node.log().count("\nmonsoon: ") == 1
        assert f"runs monsoon {versions[1]}" in node.log().splitlines()[-1]
        nodes.clear()
    assert not is_alive(runner)


@pytest.mark.parametrize("role", ["server", "worker", "nodes"])
def test_the_refusal_of_a_later_protocol_is_understood(monsoon, role):
    with zmq.Context.instance().socket(zmq.ROUTER) as later:
        later.linger = 0
        later.curve_server = True
        public, later.curve_secretkey = zmq.curve_keypair()
        port = later.bind_to_random_port("tcp://127.0.0.1")
        monsoon.run("keys", f"--scheduler=127.0.0.1:{port}", "--output=keys")
        keys = json.loads((monsoon.folder / "keys/cluster.json").read_text())
        monsoon.write("cluster.json", json.dumps(keys | {"scheduler_public_key": public.decode()}))
        command = [PROGRAM, role, "--cluster=cluster.json"]
        with subprocess.Popen(command, cwd=monsoon.folder, stderr=subprocess.PIPE) as process:
            try:
                assert later.poll(120_000)
                refusal = wire.encode({wire.REFUSAL: {1: "no"}, 2: "7.0.0"})
                later.send_multipart([later.recv_multipart()[0], b"MN\x02\x00" + refusal])
                last = process.communicate(timeout=120)[1].decode().splitlines()[-1]
            finally:
                process.kill()
    assert process.returncode == 1
    assert "runs monsoon 7.0.0 (protocol 2), but this is monsoon" in last
    assert "(protocol 1)" in last
