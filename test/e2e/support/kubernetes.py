"""A real kube-apiserver, and a stand-in for the kubelet that runs what the manifests say."""

import base64
import json
import os
import re
import secrets
import signal
import subprocess
import sys
from pathlib import Path

from harness import PROGRAM, wait_until
from network import IS_ROOT, PATH

PROBE = """import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=20)
connection.request("GET", sys.argv[2])
print(connection.getresponse().status)"""


class ApiServer:
    def __init__(self, host, folder):
        self.host, self.folder = host, folder
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
        self.daemons = []
        self._start("etcd", f"--data-dir={folder}/etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={host.address}",
            f"--cert-dir={folder}/certificates",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.79.0.0/24",
        )
        self.flags = [
            "--server=https://127.0.0.1:6443",
            f"--token={token}",
            f"--certificate-authority={folder}/certificates/apiserver.crt",
        ]
        wait_until(self._is_ready, "the API server", 180, pause=1)

    def _start(self, *words):
        with (self.folder / f"{words[0]}.log").open("w") as log:
            self.daemons.append(
                subprocess.Popen(self.host.command(*words), env={"PATH": PATH}, stderr=log)
            )

    def _is_ready(self):
        assert all(daemon.poll() is None for daemon in self.daemons), f"see {self.folder}"
        return self.kubectl("get", "--raw=/readyz", status=None).returncode == 0

    def kubectl(self, *words, status=0, **options):
        result = subprocess.run(
            self.host.command("kubectl", *self.flags, *words),
            env={"PATH": PATH, "HOME": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            **options,
        )
        assert status in (None, result.returncode), result.stderr
        return result

    def get(self, namespace, kinds):
        """By kind and name, as the server has stored them."""
        items = json.loads(self.kubectl("get", f"-n{namespace}", kinds, "-ojson").stdout)["items"]
        return {(item["kind"], item["metadata"]["name"]): item for item in items}


def _project(secret, mode, folder):
    """As the kubelet lays a Secret out."""
    (folder / "..1").mkdir()
    (folder / "..data").symlink_to("..1")
    for name, data in secret["data"].items():
        (folder / "..1" / name).write_bytes(base64.b64decode(data))
        (folder / "..1" / name).chmod(mode)
        (folder / name).symlink_to(f"..data/{name}")


class Pod:
    """The template's one container: the first process of its own namespaces, under a read-only
    root that has this machine's /usr, the program and the volumes. A claim outlasts its pod."""

    def __init__(self, network, objects, workload, name, folder):
        self.spec = workload["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.host = network.add_host(name)
        home = folder / f"{name}-at-{self.host.address}"
        root = home / "root"
        root.mkdir(parents=True)
        self.log_path = home / "log"
        script = [
            f"mount -t tmpfs -o mode=755 root {root}; cd {root}",
            "mkdir usr dev proc etc image; touch etc/hosts image/monsoon",
            "cp -P /bin /lib /lib64 .; cp /etc/nsswitch.conf /etc/ld.so.cache etc",
            "mount --rbind /usr usr; mount --rbind /dev dev; mount --bind /etc/hosts etc/hosts",
            f"mount --bind {PROGRAM} image/monsoon",
        ]
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        claims = [c["metadata"]["name"] for c in workload["spec"].get("volumeClaimTemplates", [])]
        identity = self.spec["securityContext"]
        for mount in self.container["volumeMounts"]:
            is_claim = mount["name"] in claims
            source = folder / f"{mount['name']}-{name}" if is_claim else home / mount["name"]
            source.mkdir(exist_ok=True)
            source.chmod(0o2775)
            if IS_ROOT:
                os.chown(source, 0, identity["fsGroup"])
            if secret := not is_claim and volumes[mount["name"]].get("secret"):
                _project(objects["Secret", secret["secretName"]], secret["defaultMode"], source)
            at, access = mount["mountPath"][1:], "ro" if mount.get("readOnly") else "rw"
            script.append(f"mkdir -p {at}; mount --bind -o {access} {source} {at}")
        assert self.container["securityContext"]["readOnlyRootFilesystem"]
        self.host.shell("\n".join([*script, f"mount -o remount,bind,ro {root}"]))

        variables = {}
        for variable in self.container.get("env", []):
            variables[variable["name"]] = self._value(variable, variables)
        words = [_expand(w, variables) for w in self.container["command"] + self.container["args"]]
        # Other than root can only map its own user into a namespace.
        user = [f"--setuid={identity['runAsUser']}", f"--setgid={identity['runAsGroup']}"]
        enter = ["unshare", "--pid", "--fork", "--mount-proc", f"--root={root}", *user * IS_ROOT]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                self.host.command(*enter, *words),
                env={"PATH": "/image:/usr/bin:/bin", **variables},
                stderr=log,
            )

    def _value(self, variable, earlier):
        if "valueFrom" not in variable:
            return _expand(variable["value"], earlier)
        kind, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
        return str(int(self.container["resources"][kind][resource]))

    def log(self):
        return self.log_path.read_text()

    def probe(self, kind, origin):
        """The HTTP status, or None."""
        assert self.process.poll() is None, self.log()
        get = self.container[f"{kind}Probe"]["httpGet"]
        (port,) = [p["containerPort"] for p in self.container["ports"] if p["name"] == get["port"]]
        words = [sys.executable, "-Sc", PROBE, f"{self.host.address}:{port}", get["path"]]
        result = subprocess.run(origin.command(*words), capture_output=True, check=False)
        return int(result.stdout) if result.stdout else None

    def terminate(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        os.kill(int(wait_until(children.read_text, "the container")), signal.SIGTERM)

    def await_end(self):
        """It must end well, before the kubelet would kill it."""
        assert self.process.wait(self.spec["terminationGracePeriodSeconds"]) == 0, self.log()
        self.host.close()


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)
