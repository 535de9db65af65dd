"""A worker behind a router that translates its address, and lets no connection in."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import package
import pytest
from cluster import Cluster
from counting import Count, export
from harness import SUPPORT, Monsoon, wait_until
from training import Job

ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
PUBLIC, ROUTER, GATEWAY, HOME = "10.79.0.1", "10.79.0.2", "192.168.7.1", "192.168.7.2"
ENVIRONMENT = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "PYTHONPATH": SUPPORT}


def rules(era):
    """A new era drops the connections of the one before, as a router that restarts does."""
    return f"""nft 'flush ruleset; table ip wall {{
        chain out {{ type nat hook postrouting priority 100; masquerade; }}
        chain in {{ type filter hook input priority 0; tcp flags syn / syn,ack counter; drop; }}
        chain through {{
            type filter hook forward priority 0;
            iifname outside ct state new drop;
            ct state new ct mark set {era};
            ct mark != {era} drop;
        }}
    }}'"""


def test_a_worker_needs_only_outgoing_connections(tmp_path, request):
    """Runs the rest of this file in a namespace of its own, which leads nowhere else."""
    needs = (
        f"ip link add a type veth peer name b; echo 1 >/proc/sys/net/ipv4/ip_forward; {rules(1)}"
    )
    probe = [*ISOLATED, "sh", "-ec", needs]
    can_run = shutil.which("unshare") and subprocess.call(probe, env=ENVIRONMENT) == 0
    if not can_run and request.config.getoption("markexpr") == "not slow":
        pytest.skip("needs user namespaces, veth and nftables with NAT")
    subprocess.run([*ISOLATED, sys.executable, __file__, tmp_path], env=ENVIRONMENT, check=True)


def shell(script, prefix=()):
    return subprocess.check_output([*prefix, "sh", "-ec", script], text=True)


@contextlib.contextmanager
def host():
    """Yields its process, which lasts until its input closes, and the words that enter it."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        network = f"/proc/{holder.pid}/ns/net"
        wait_until(lambda: os.readlink(network) != os.readlink("/proc/self/ns/net"), "a namespace")
        yield holder.pid, ["nsenter", f"--net={network}"]


def connect(name, address):
    return f"ip address add {address}/24 dev {name}; ip link set {name} up; ip link set lo up;"


def files_and_logs_travel(cluster):
    folder = cluster.job.folder
    (folder / "shipped").write_text("a file\n")
    (folder / "data").write_text("an input\n")
    script = "cat shipped data >result; echo said from home"
    run = cluster.submit_script(script, "--files=shipped", "--input=data")
    run.wait()
    assert "said from home" in run.log()
    cluster.run("fetch", run.id, "got", "--only=*result")
    [result] = (folder / "got").rglob("*result")
    assert result.read_text() == "a file\nan input\n"


def training_outlasts_the_router(cluster, router):
    folder = cluster.job.folder
    count = Count(sync=True, rows=True, workers=2, steps=40, holds=(10, 20))
    run = count.submit(cluster, "--servers=2 --replicas=2")
    cluster.until((folder / "at 10").exists, "the tenth step")
    assert "packets 0 " in shell("nft list chain ip wall in", router), "someone has dialled it"
    shell(rules(2), router)
    (folder / "past 10").touch()
    cluster.until((folder / "at 20").exists, "the job to go on")
    (folder / "past 20").touch()
    run.wait()
    count.check(export(cluster, run))


def main(folder):
    with host() as (router_pid, router), host() as (home_pid, home):
        shell(f"ip link add public type veth peer name outside netns {router_pid}")
        shell(f"ip link add inside netns {router_pid} type veth peer name eth0 netns {home_pid}")
        shell(connect("public", PUBLIC))
        forward = "echo 1 >/proc/sys/net/ipv4/ip_forward;"
        shell(connect("outside", ROUTER) + connect("inside", GATEWAY) + forward + rules(1), router)
        shell(connect("eth0", HOME) + f"ip route add default via {GATEWAY}", home)
        with Cluster(Job(Monsoon(folder))) as cluster:
            cluster.start(f"--listen={PUBLIC}:0", servers=2, workers=0, timeout_s=150)
            worker = cluster.add_worker(3, prefix=home)
            cluster.await_nodes()
            files_and_logs_travel(cluster)
            package.submit(cluster, "--workers=3 --servers=1", "numpy_tasks.py", "gathers").wait()
            training_outlasts_the_router(cluster, router)
            cluster.until(lambda: cluster.node(worker)["state"] == "alive", "the worker's reports")
            assert "packets 0 " in shell("nft list chain ip wall in", router)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
