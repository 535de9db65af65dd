"""What carries tensors between hosts: our own TLS on threads, and a stock ZeroMQ socket."""

import itertools

import numpy as np
import pytest
from wire import PREFIX, Peer, decode, encode

TRANSFER, TRANSFER_REPLY = 22, 23
CHUNK_VALUES = 128 << 10
ACCEPTED, REPEATED, INLINE = 1, 2, 1


@pytest.mark.parametrize("trust", [[], ["--trusted-network"]], ids=["curve", "token"])
def test_a_stock_zeromq_socket_pushes_and_pulls(cluster, trust):
    cluster.start(*trust)
    job = cluster.submit_tally(f"--values={64 * CHUNK_VALUES}", "--step-ms=3600000")
    gradient = np.arange(CHUNK_VALUES, dtype="<f4")
    step = {1: 0.5, 2: 0.0, 3: 0.0, 4: 0.0, 5: 0.0, 6: 0.0, 7: 1.0, 8: 0.0}
    requests = itertools.count(1)

    def push_and_pull(peer, ticket):
        """A server is silent until it has the job, so this asks again, as a task does."""
        first_request = next(requests)
        for request in itertools.islice(requests, 120):
            transfer = {1: {1: job.id, 2: 1, 3: 2**62, 4: 0}, 2: request, 3: 5, 4: False}
            transfer |= {6: {1: ticket, 2: step, 3: 2**62}, 7: {1: 0, 2: False, 3: 0}}
            peer.socket.send_multipart([PREFIX + encode({TRANSFER: transfer}), gradient])
            while peer.socket.poll(1000):
                header, values = peer.socket.recv_multipart()
                reply = decode(decode(decode(header[len(PREFIX) :])[TRANSFER_REPLY])[1])
                if reply[2] >= first_request:
                    assert reply[3] in (ACCEPTED, REPEATED) and reply[4] == INLINE
                    return np.frombuffer(values, "<f4")
        pytest.fail("no answer")

    with Peer(cluster.file, cluster.node(cluster.servers[0])["address"]) as peer:
        for ticket, pushes in ((100, 1), (101, 2), (100, 2)):
            assert np.array_equal(push_and_pull(peer, ticket), -0.5 * pushes * gradient)


def test_io_threads_bring_each_ticket_once_through_a_servers_death(cluster, monkeypatch):
    monkeypatch.setenv("MONSOON_IO_THREADS", "4")
    cluster.start(servers=2, slots=2)
    run = cluster.submit_tally("--values=600000", workers=2, servers=2, replicas=2, tcp=True)
    run.advance(replicas=2)
    cluster.servers[0].stop()
    run.advance(servers=1)
    assert run.finish()["redone_iterations"] == 0


def test_a_bad_count_of_io_threads_is_refused(monsoon, monkeypatch):
    monkeypatch.setenv("MONSOON_IO_THREADS", "many")
    assert "MONSOON_IO_THREADS takes" in monsoon.fails("scheduler", "--state=state")
