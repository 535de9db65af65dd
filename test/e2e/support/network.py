"""Hosts made of namespaces, on a switch that leads nowhere else. They share the disk."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from harness import wait_until

PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
IS_ROOT = os.geteuid() == 0


class Host:
    """All of its processes end with it."""

    def __init__(self, prefix):
        hold = ["--net", "--uts", "--mount", "sh", "-c", "echo; exec sleep infinity"]
        self.holder = subprocess.Popen([*prefix, *hold], stdout=subprocess.PIPE)
        assert self.holder.stdout.readline(), "cannot make namespaces"
        self.holder.stdout.close()
        self.namespace = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        assert self.namespace != os.readlink("/proc/self/ns/net")
        as_user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", f"--target={self.holder.pid}", *as_user]
        self.shell("ip link set lo up")

    def command(self, *words, folder="/"):
        return [
            *self.enter,
            "--net",
            "--uts",
            "--mount",
            "env",
            "-C",
            str(folder),
            *map(str, words),
        ]

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), env={"PATH": PATH}, check=True)

    def processes(self):
        """The command line of each, by its id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") == self.namespace:
                    found[int(entry.name)] = (entry / "cmdline").read_text().split("\0")[:-1]
        return found

    def close(self):
        def is_empty():
            left = self.processes()
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not left

        if self.holder.poll() is None:
            # Keeps the namespace's number from passing to a stranger's meanwhile.
            with open(f"/proc/{self.holder.pid}/ns/net"):
                wait_until(is_empty, "a host's processes to end")
            self.holder.wait()


class Network:
    """Its names are in a hosts file that all its hosts see. There is no DNS."""

    def __init__(self, folder):
        self.names_path, self.switch_path = folder / "hosts", folder / "nsswitch.conf"
        self.names, self.hosts = {}, []
        self.name("localhost", "127.0.0.1")
        self.switch_path.write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.switch = Host(["unshare", *([] if IS_ROOT else ["--map-root-user"])])
        self.switch.shell("ip link add switch type bridge; ip link set switch up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in [*self.hosts, self.switch]:
            host.close()

    def name(self, name, address):
        """None makes the name unknown."""
        self.names[name] = address
        self.names_path.write_text("".join(f"{to} {of}\n" for of, to in self.names.items() if to))

    def add_host(self, name):
        """Each has an address that none had before."""
        host = Host([*self.switch.enter, "--net", "unshare"])
        self.hosts.append(host)
        host.address, host.port = f"10.78.0.{len(self.hosts)}", f"port{len(self.hosts)}"
        self.switch.shell(
            f"ip link add {host.port} type veth peer name eth0 netns {host.holder.pid};"
            f"ip link set {host.port} master switch up"
        )
        host.shell(
            f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; hostname {name};"
            f"mount --bind {self.names_path} /etc/hosts;"
            f"mount --bind {self.switch_path} /etc/nsswitch.conf"
        )
        return host
