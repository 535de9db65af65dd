"""Two hosts made of network namespaces, and a firewall that comes between them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import SYNC, Cluster
from harness import SUPPORT, Monsoon, wait_until
from training import Job

ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
NEAR, FAR = "10.77.0.1", "10.77.0.2"
ENVIRONMENT = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "PYTHONPATH": SUPPORT}


def test_a_partition_heals(tmp_path, request):
    """Runs the rest of this file in a namespace of its own, which leads nowhere else."""
    probe = [
        *ISOLATED,
        "sh",
        "-ec",
        "ip link add near type veth peer name far; nft add table inet t",
    ]
    can_run = shutil.which("unshare") and subprocess.call(probe, env=ENVIRONMENT) == 0
    if not can_run and request.config.getoption("markexpr") == "not slow":
        pytest.skip("needs user namespaces, veth and nftables")
    subprocess.run([*ISOLATED, sys.executable, __file__, tmp_path], env=ENVIRONMENT, check=True)


def shell(script, prefix=()):
    return subprocess.check_output([*prefix, "sh", "-ec", script], text=True)


def block(far, match=""):
    rules = f"chain in {{ type filter hook input priority 0; iifname far {match} counter drop; }};"
    shell(f"nft 'table inet wall {{ {rules} }}'", far)


def heal(far):
    shell("nft delete table inet wall", far)


def partition_and_heal(cluster, far):
    # The far server starts while its host has no route yet.
    shell(f"ip address add {NEAR}/24 dev near; ip link set near up; ip link set lo up")
    cluster.start(f"--listen={NEAR}:0", timeout_s=4)
    server, worker = cluster.add_server(prefix=far), cluster.add_worker(prefix=far)
    cluster.until(lambda: "waiting for the network" in server.log(), "the server to say so")
    shell(f"ip address add {FAR}/24 dev far; ip link set far up; ip link set lo up", far)
    run = cluster.submit(*SYNC, "--servers=2", "--replicas=2", "--transport=tcp")
    whole = {"workers": 2, "servers": 2, "replicas": 2}
    run.advance(**whole)
    assert cluster.node(server)["address"].startswith(f"{FAR}:")

    block(far)
    run.advance(workers=1, servers=1)
    assert cluster.node(server)["state"] == cluster.node(worker)["state"] == "dead"
    heal(far)
    run.advance(**whole)

    # Everyone still hears the scheduler, but no tensor gets across.
    port = json.loads(cluster.file.read_text())["scheduler"].rpartition(":")[2]
    block(far, f"tcp sport != {port}")
    cluster.until(lambda: "packets 0 " not in shell("nft list ruleset", far), "a dropped packet")
    heal(far)
    run.advance(**whole)
    run.finish_as_if_undisturbed(SYNC)


def main(folder):
    # The far host lasts until its input closes.
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as host:
        network = f"/proc/{host.pid}/ns/net"
        wait_until(lambda: os.readlink(network) != os.readlink("/proc/self/ns/net"), "a namespace")
        shell(f"ip link add near type veth peer name far netns {host.pid}")
        with Cluster(Job(Monsoon(folder))) as cluster:
            partition_and_heal(cluster, ["nsenter", f"--net={network}"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
