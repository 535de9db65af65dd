"""What a person's credential, and a task's, allow."""

import json

import pytest
import wire
import zmq
from harness import PROGRAM
from wire import PREFIX, Peer, encode

ATTACH, TRANSFER, FORWARD, CONFIRM, FETCH, FETCHED = 20, 22, 24, 25, 26, 27
HOLD = ["--", "sleep", "600"]
WORKER_REPORT = PREFIX + encode({12: {1: {1: "host", 2: 1, 3: 1, 4: False, 5: False}, 2: 1}})
TASK_REPORT = PREFIX + encode({14: {1: 1, 2: 1, 3: 1, 5: 0, 6: False, 7: False}})
LIST_NODES = PREFIX + encode({wire.REQUEST: {1: 1, wire.LIST_NODES: True}})


def issue(cluster, name):
    cluster.run("credentials", "issue", name)
    return cluster.job.folder / f"{name}.json"


def test_people_manage_their_own_jobs_and_nothing_else(cluster, monsoon):
    cluster.start(servers=0, slots=2)
    analyst, intern = (f"--cluster={issue(cluster, name)}" for name in ("analyst", "intern"))
    assert (monsoon.folder / "analyst.json").stat().st_mode & 0o77 == 0
    monsoon.run("submit", analyst, *HOLD)
    monsoon.run("submit", intern, *HOLD)
    assert [job["id"] for job in cluster.ask("jobs", "--user=intern")] == ["2"]
    for command in ("cancel", "save", "resubmit", "logs", "fetch"):
        assert "analyst" in monsoon.fails(command, 1, intern)
    seen = json.loads(monsoon.run("status", 1, intern, "--json").stdout)
    assert (seen["user"], seen["state"], seen["command"]) == ("analyst", "running", None)

    for command in (
        ["drain", cluster.node(cluster.workers[0])["id"]],
        ["credentials"],
        ["credentials", "issue", "guest"],
        ["credentials", "revoke", "analyst"],
        ["queues", "set", "mine", "--share=9"],
    ):
        assert "only the operator" in monsoon.fails(*command, intern)
    assert not (monsoon.folder / "guest.json").exists()
    assert "cannot run a worker" in monsoon.fails("worker", intern)
    monsoon.run("save", 1, analyst)
    monsoon.run("cancel", 1, analyst)
    cluster.run("cancel", 2)


@pytest.mark.parametrize("trust", [[], ["--trusted-network"]], ids=["curve", "token"])
def test_a_credential_cannot_pose_as_anyone(cluster, trust):
    cluster.start(*trust)
    path = issue(cluster, "analyst")
    assert "tensor_token" not in json.loads(path.read_text())
    worker, server = cluster.node(cluster.workers[0]), cluster.node(cluster.servers[0])
    with Peer(path, routing_id=bytes.fromhex(worker["id"])[::-1]) as peer:
        assert "cannot act as a node" in peer.refusal(WORKER_REPORT)
        assert "cannot act as a node" in peer.refusal(TASK_REPORT)
        spec = {1: "x", 2: "true", 3: False, 4: "", 5: 1, 6: 1, 7: False, 9: False, 10: False}
        spec |= {11: 1, 12: 0, 13: 1, 14: 0, 15: "intern"}
        peer.request({wire.SUBMIT: spec, wire.ON_BEHALF_OF: "intern"})
        assert cluster.ask("wait", 1)["user"] == "analyst"
        assert not peer.socket.poll(0), "it was sent the worker's orders"

    keys = {name: json.loads(path.read_text())[name] for name in ("public_key", "secret_key")}
    with Peer(cluster.file, server["address"], "curve", **keys) as peer:
        assert is_turned_away(peer)


def test_a_failed_tasks_last_words_are_for_its_owner(cluster, monsoon):
    cluster.start(servers=0)
    analyst, intern = (f"--cluster={issue(cluster, name)}" for name in ("analyst", "intern"))
    monsoon.run("submit", analyst, "--", "sh", "-c", "echo bad row $((6 * 7))x >&2; exit 3")
    assert "42x" in cluster.run("wait", 1, status=1).stderr
    for command in (["status", 1], ["jobs"]):
        assert "42x" in monsoon.run(*command, analyst, "--json").stdout
        shown = monsoon.run(*command, intern, "--json").stdout
        assert "exited with status 3" in shown
        assert "42x" not in shown


def test_a_revocation_reaches_open_connections_and_outlasts_a_restart(cluster, monsoon):
    cluster.start(servers=0, workers=0)
    analyst, intern = issue(cluster, "analyst"), issue(cluster, "intern")
    again = cluster.run("credentials", "issue", "analyst", "--output=second.json", status=1)
    assert "revoke it first" in again.stderr
    with Peer(analyst) as peer:
        assert wire.RESPONSE in peer.exchange(LIST_NODES)
        cluster.run("credentials", "revoke", "analyst")
        assert "revoked" in peer.refusal(LIST_NODES)
    cluster.scheduler.restart()
    people = {person["name"]: person["state"] for person in cluster.ask("credentials")}
    assert people == {"analyst": "revoked", "intern": "valid"}
    monsoon.run("jobs", f"--cluster={intern}")
    cluster.run("credentials", "issue", "analyst", "--output=second.json")
    monsoon.run("jobs", "--cluster=second.json")
    assert "revoked" in monsoon.fails("jobs", f"--cluster={analyst}", "--timeout=1")


def is_turned_away(peer):
    peer.socket.send(LIST_NODES)
    last = peer.events_until(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)[-1]
    return last == zmq.EVENT_DISCONNECTED


def keys_of_a_running_job(cluster):
    run = cluster.submit_script(
        f'cp "$MONSOON_CLUSTER" "$HERE/job-$MONSOON_JOB.json" && '
        f"exec {PROGRAM} bench task --values=40000 --step-ms=10"
    )
    run.advance()
    return run, cluster.job.folder / f"job-{run.id}.json"


@pytest.mark.parametrize("trust", [[], ["--trusted-network"]], ids=["curve", "token"])
def test_a_tasks_key_reaches_its_own_job_and_nothing_else(cluster, monsoon, trust):
    cluster.start(*trust, slots=2)
    (first, others), (second, path) = (keys_of_a_running_job(cluster) for _ in range(2))
    for secret in ["secret_key", "tensor_token"][: 1 + len(trust)]:
        values = [json.loads(file.read_text())[secret] for file in (cluster.file, others, path)]
        assert len(set(values)) == 3
    assert "does not allow" in monsoon.fails("submit", f"--cluster={path}", "--", "true")
    with Peer(path) as peer:
        assert "does not allow" in peer.refusal(WORKER_REPORT)
        assert "does not allow" in peer.refusal(TASK_REPORT)

    def sender(job):
        return {1: job.id, 2: 1, 3: 0, 4: 0}

    def transfer(job):
        return {TRANSFER: {1: sender(job), 2: 1, 3: 10**6, 4: False, 5: 0}}

    server = cluster.node(cluster.servers[0])["address"]
    with Peer(path, server) as peer:
        assert "not led by this server" in peer.refusal(PREFIX + encode(transfer(second)))
        messages = [transfer(first), {ATTACH: {1: sender(first), 2: 1, 3: 0, 4: bytes(16)}}]
        for job in (first, second):
            part = {1: {1: job.id, 2: 1, 3: 0}, 2: 0, 3: 0, 4: 0}
            messages += [{FORWARD: {1: job.id}}, {CONFIRM: {1: job.id}}]
            messages += [{FETCH: part}, {FETCHED: {1: part}}]
        for message in messages:
            assert "does not allow" in peer.refusal(PREFIX + encode(message)), message
    for job in (first.id, None) if trust else ():
        with Peer(path, server, job=job) as peer:
            assert is_turned_away(peer)

    def has_expired():
        with Peer(path) as peer:
            return is_turned_away(peer)

    cluster.run("cancel", second.id)
    cluster.until(has_expired, "the key to expire, once its task has stopped")
    first.advance()
