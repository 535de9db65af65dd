"""Peers without the keys, and members that send nonsense."""

import json

import pytest
import wire
import zmq
from wire import PREFIX, Peer, encode

TRUST_MODES = pytest.mark.parametrize("trust", [[], ["--trusted-network"]], ids=["curve", "token"])
REQUEST = PREFIX + encode({wire.REQUEST: {1: 1, wire.LIST_NODES: True}})
TRANSFER = 22


@TRUST_MODES
def test_a_peer_without_the_keys_gets_nothing(cluster, trust):
    cluster.start(*trust)
    public, secret = (key.decode() for key in zmq.curve_keypair())
    server = cluster.node(cluster.servers[0])["address"]
    for address in (None, server):
        strangers = [
            {"mechanism": "null"},
            {"mechanism": "plain", "tensor_token": "x"},
            {"mechanism": "plain", "tensor_token": secret},
            {"mechanism": "curve", "secret_key": secret},
            {"mechanism": "curve", "secret_key": secret, "public_key": public},
        ]
        if trust and not address:
            strangers.append({"mechanism": "plain"})  # The token opens servers only.
        for changes in strangers:
            with Peer(cluster.file, address, **changes) as stranger:
                stranger.socket.send(REQUEST)
                events = stranger.events_until(
                    zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
                )
                assert events[-1] == zmq.EVENT_DISCONNECTED, changes
                assert not stranger.socket.poll(0)
        with Peer(cluster.file, address) as member:
            assert member.exchange(REQUEST)
    cluster.run("wait", cluster.submit_tally("--iterations=3", tcp=True).id)


def test_a_command_with_another_clusters_keys_says_so(cluster, monsoon):
    cluster.start(servers=0, workers=0)
    public, secret = (key.decode() for key in zmq.curve_keypair())
    keys = json.loads(cluster.file.read_text()) | {"public_key": public, "secret_key": secret}
    monsoon.write("other.json", json.dumps(keys))
    assert "other keys" in monsoon.fails("nodes", "--cluster=other.json", "--timeout=1")


@TRUST_MODES
def test_a_members_nonsense_gets_an_error_and_harms_nothing(cluster, trust):
    cluster.start(*trust)
    run = cluster.submit_tally(tcp=True)
    run.advance()
    server = cluster.node(cluster.servers[0])["address"]
    for address in (None, server):
        with Peer(cluster.file, address) as peer:
            assert "not a monsoon message" in peer.refusal(b"")
            assert "not a monsoon message" in peer.refusal(b"GET / HTTP/1.1")
            assert "version 2 met version 1" in peer.refusal(b"MN\x02\x00" + REQUEST[4:])
            assert "malformed" in peer.refusal(PREFIX)
            assert "malformed" in peer.refusal(REQUEST[:-1])
            assert "malformed" in peer.refusal(PREFIX + b"\xff" * 100_000)
            assert "too many frames" in peer.refusal(REQUEST, b"1", b"2")
            assert "not for" in peer.refusal(PREFIX + encode({21: {1: 1, 2: True}}))
            # ZeroMQ hangs up on an oversized frame without reading it.
            peer.socket.send_multipart([REQUEST, bytes((9 if address else 65) << 20)])
            peer.events_until(zmq.EVENT_DISCONNECTED)

    sender = {1: run.id, 2: 1, 3: 2**62, 4: 0}
    with Peer(cluster.file, server) as peer:
        for fields in ({3: 10**6}, {1: sender | {4: 10**6}}, {5: 99}):
            transfer = {1: sender, 2: 1, 3: 0, 4: False, 5: 0} | fields
            assert peer.refusal(PREFIX + encode({TRANSFER: transfer}), b"odd")
    with Peer(cluster.file) as peer:
        assert b"no job 99" in peer.request({wire.STOP: 99})[2]
        assert b"does not know" in peer.request({})[2]
    run.advance()
    assert run.finish()["redone_iterations"] == 0
