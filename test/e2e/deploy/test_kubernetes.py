"""deploy/kubernetes, through a real API server. No kubelet or container runtime takes part."""

import json
import subprocess
import sys

import pytest
from cluster import SYNC, Cluster
from harness import PROGRAM, ROOT, SUPPORT, wait_until
from kubernetes import ApiServer, Pod
from network import Network

pytestmark = pytest.mark.slow
MANIFESTS = ROOT / "deploy" / "kubernetes"
STRICT = ["apply", "--server-side", "--validate=strict", "--warnings-as-errors"]
SCHEDULER = "monsoon-scheduler"


class Deployed(Cluster):
    """The pods of the base, and an operator on a host beside them."""

    def __init__(self, job, network, objects, operator):
        super().__init__(job)
        self.network, self.objects, self.operator = network, objects, operator
        self.file = job.folder / "keys" / "cluster.json"
        self.pods = {}

    def run(self, command, *arguments):
        words = [PROGRAM, command, f"--cluster={self.file}", "--timeout=180", *arguments]
        command = self.operator.command(*words, folder=self.job.folder)
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)

    def names(self, role):
        return [f"monsoon-{role}-{i}" for i in range(self.workload(role)["spec"]["replicas"])]

    def workload(self, role):
        return self.objects["Deployment" if role == "worker" else "StatefulSet", f"monsoon-{role}"]

    def create(self, *names):
        for name in names:
            role = name.split("-")[1]
            pod = Pod(self.network, self.objects, self.workload(role), name, self.job.folder)
            self.pods[name] = pod
            if role == "scheduler":
                self.network.name(SCHEDULER, pod.host.address)

    def delete(self, *names):
        pods = [self.pods.pop(name) for name in names]
        for pod in pods:
            pod.terminate()
        for pod in pods:
            pod.await_end()
        if f"{SCHEDULER}-0" in names:
            self.network.name(SCHEDULER, None)
        return "".join(pod.log() for pod in pods)

    def await_probes(self, kind, status):
        for name, pod in self.pods.items():
            wait_until(lambda p=pod: p.probe(kind, self.operator) == status, name, 180, pause=0.3)


def install(api, monsoon, namespace, overlay):
    """As docs/guides/kubernetes.md has it, under the strictest of the Pod Security Standards."""
    api.kubectl("create", "namespace", namespace)
    labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    api.kubectl("label", "namespace", namespace, *labels)
    for name in ("scheduler", "cluster"):
        source = f"--from-file={monsoon.folder}/keys/{name}.json"
        api.kubectl("create", f"-n{namespace}", "secret", "generic", f"monsoon-{name}", source)
    api.kubectl(*STRICT, f"-n{namespace}", "-k", MANIFESTS / overlay)
    return api.get(namespace, "statefulsets,deployments,services,secrets,poddisruptionbudgets")


def check_manifests(api, monsoon):
    gpu = install(api, monsoon, "gpu", "gpu")["Deployment", "monsoon-worker"]
    (worker,) = gpu["spec"]["template"]["spec"]["containers"]
    assert (worker["image"], worker["resources"]["limits"]["nvidia.com/gpu"]) == (
        "monsoon:cuda",
        "1",
    )

    objects = install(api, monsoon, "cpu", "base")
    for kind, role in [
        ("Service", "scheduler"),
        ("Service", "server"),
        ("PodDisruptionBudget", "server"),
    ]:
        selector = objects[kind, f"monsoon-{role}"]["spec"]["selector"]
        chosen = [
            name
            for (_, name), item in objects.items()
            if "template" in item.get("spec", {})
            and selector.get("matchLabels", selector).items()
            <= item["spec"]["template"]["metadata"]["labels"].items()
        ]
        assert chosen == [f"monsoon-{role}"]
    pod = objects["StatefulSet", SCHEDULER]["spec"]["template"]["spec"]
    ports = {port["name"]: port["containerPort"] for port in pod["containers"][0]["ports"]}
    assert {
        p["targetPort"]: p["port"] for p in objects["Service", SCHEDULER]["spec"]["ports"]
    } == ports

    # The server does refuse what is wrong.
    text = api.kubectl("kustomize", MANIFESTS / "base").stdout
    for old, new, complaint in [
        ("readinessProbe", "readynessProbe", "readynessProbe"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "violate"),
    ]:
        words = [*STRICT, "-ncpu", "--dry-run=server", "-f-"]
        assert complaint in api.kubectl(*words, input=text.replace(old, new), status=1).stderr
    return objects


def train_through_changes(cluster):
    scheduler, servers, workers = map(cluster.names, ("scheduler", "server", "worker"))
    # The scheduler's name does not resolve yet. A pod that is only waiting can be ended too.
    cluster.create(*servers, *workers)
    cluster.await_probes("liveness", 200)
    cluster.await_probes("readiness", 503)
    cluster.delete(servers[0])
    cluster.create(servers[0], *scheduler)
    cluster.await_probes("readiness", 200)
    run = cluster.submit(
        *SYNC, "--servers=2", "--input=train_lmdb", "--input=test_lmdb", "--output=fetched"
    )
    run.advance(servers=2, workers=2)

    # Each comes back under a new address, as in a rolling restart.
    for name in [*servers, workers[0], *scheduler]:
        log = cluster.delete(name)
        assert name not in servers or log.endswith("server: drained\n")
        cluster.create(name)
        cluster.await_probes("readiness", 200)
        assert run.advance(servers=2, workers=2)["redone_iterations"] == 0

    # Then all at once. The volumes have the job and its checkpoint.
    checkpoint = run.status()["checkpoint"]
    assert cluster.delete(*cluster.pods).count("stopping undrained") == len(servers)
    cluster.create(*scheduler, *servers, *workers)
    cluster.await_probes("readiness", 200)
    assert cluster.until(run.rollbacks, "the rollback")[0][0] >= checkpoint > 0
    run.latest["iteration"] = 0
    run.advance()

    stop = "import sys, pathlib, wire; wire.Peer(pathlib.Path(sys.argv[1])).request({wire.STOP: 1})"
    words = [sys.executable, "-c", stop, cluster.file]
    subprocess.run(cluster.operator.command(*words, folder=SUPPORT), check=True)
    iterations = json.loads(cluster.run("wait", run.id, "--json").stdout)["iteration"]
    cluster.run("fetch", run.id, "fetched")
    job = cluster.job
    calm = job.trained_bytes(*SYNC, f"--max-iter={iterations}", output="calm")
    assert (job.folder / "fetched" / job.model("calm").name).read_bytes() == calm


def test_the_manifests_are_valid_and_their_commands_train(job, monsoon):
    monsoon.run("keys", f"--scheduler={SCHEDULER}:7400", "--output=keys")
    with Network(job.folder) as network:
        api = ApiServer(network.add_host("api"), job.folder)
        objects = check_manifests(api, monsoon)
        api.host.close()
        cluster = Deployed(job, network, objects, network.add_host("operator"))
        try:
            train_through_changes(cluster)
        finally:
            for name, pod in cluster.pods.items():
                print(f"--- {name}\n{pod.log()[-2000:]}")
