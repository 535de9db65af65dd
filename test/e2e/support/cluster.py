"""A standing cluster of real daemons, and the commands that an operator gives it."""

import json
import re
import signal
import subprocess
from pathlib import Path

import wire
from harness import PROGRAM, wait_until
from training import FOREVER

PATIENCE_S = 180
SYNC = ["--consistency=sync", "--workers=2", "--set=clip_gradients=0.01"]


class Daemon:
    def __init__(self, folder, name, command):
        self.folder, self.command = folder, command
        self.state = folder / name
        self.log_path = folder / f"{name}.log"
        self.start()

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stderr=log)
        self.pid = self.process.pid

    def send(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGKILL):
        self.send(number)
        return self.process.wait(PATIENCE_S)

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        return self.log_path.read_text()

    def children(self):
        path = Path(f"/proc/{self.pid}/task/{self.pid}/children")
        return list(map(int, path.read_text().split()))

    def descendants(self, word):
        """The lowest of those whose command line has the word."""

        def search(pid):
            try:
                lists = Path(f"/proc/{pid}/task").glob("*/children")
                children = [child for path in lists for child in path.read_text().split()]
                found = [each for child in children for each in search(int(child))]
                return found or [pid] * (word in Path(f"/proc/{pid}/cmdline").read_text())
            except OSError:
                return []

        return search(self.pid)

    def kilobytes(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def parts(self, checkpoint="*"):
        return sorted(self.state.glob(f"*/job-*-checkpoint-{checkpoint}-part-?"))

    def checkpoints(self):
        """Their ids, oldest first."""
        return sorted({int(path.name.split("-")[3]) for path in self.parts()})


class Cluster:
    def __init__(self, job):
        self.job, self.monsoon = job, job.monsoon
        self.file = job.folder / "scheduler" / "cluster.json"
        self.scheduler, self.servers, self.workers = None, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """No daemon may have crashed. The logs are shown if the test fails."""
        endings = [daemon.stop() for daemon in self.daemons()]
        for daemon in self.daemons():
            print(f"--- {daemon.log_path.name}\n{daemon.log()[-3000:]}")
        assert set(endings) <= {0, -signal.SIGKILL}
        assert not any("Sanitizer" in daemon.log() for daemon in self.daemons())

    def daemons(self):
        return [*self.workers, *self.servers, *filter(None, [self.scheduler])]

    def _start(self, role, name, flags, prefix=(), has_state=True):
        command = [*prefix, PROGRAM, role, *[f"--state={name}"] * has_state, *map(str, flags)]
        return Daemon(self.job.folder, name, command)

    def add_scheduler(self, *flags, timeout_s=60):
        self.scheduler = self._start(
            "scheduler", "scheduler", [f"--node-timeout={timeout_s}", *flags]
        )

    def add_server(self, *flags, prefix=(), has_state=True):
        flags, name = [f"--cluster={self.file}", *flags], f"server{len(self.servers)}"
        self.servers.append(self._start("server", name, flags, prefix, has_state))
        return self.servers[-1]

    def add_worker(self, slots=1, *flags, prefix=()):
        flags = [f"--cluster={self.file}", f"--slots={slots}", *flags]
        self.workers.append(self._start("worker", f"worker{len(self.workers)}", flags, prefix))
        return self.workers[-1]

    def start(self, *flags, servers=1, workers=1, slots=1, **options):
        self.add_scheduler(*flags, **options)
        self.until(self.file.exists, "the cluster file")
        for _ in range(servers):
            self.add_server()
        for _ in range(workers):
            self.add_worker(slots)
        self.await_nodes()

    @staticmethod
    def until(condition, what):
        return wait_until(condition, what, PATIENCE_S)

    def run(self, command, *arguments, **options):
        flags = [f"--cluster={self.file}", f"--timeout={PATIENCE_S}"]
        return self.monsoon.run(command, *flags, *arguments, timeout=2 * PATIENCE_S, **options)

    def ask(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def node(self, daemon):
        return next((node for node in self.ask("nodes") if node["pid"] == daemon.pid), {})

    def await_nodes(self):
        def alive():
            return {node["pid"] for node in self.ask("nodes") if node["state"] == "alive"}

        running = {daemon.pid for daemon in self.daemons() if daemon.process.poll() is None}
        self.until(lambda: running <= alive(), "the nodes to join")

    def submit(self, *flags):
        """The small net, without end."""
        arguments = self.job.arguments([f"--max-iter={FOREVER}", *flags], self.job.folder / "out")
        return Submitted(self, self.run("submit", *arguments).stdout.strip())

    def submit_script(self, script, *flags):
        """A shell script, which finds the test's folder in $HERE."""
        flags = [f"--env=HERE={self.job.folder}", *flags]
        return Submitted(self, self.run("submit", *flags, "--", "sh", "-c", script).stdout)

    def submit_tally(
        self, *flags, workers=1, servers=1, replicas=1, checkpoint_ms=0, tcp=False, sync=False
    ):
        """The task of `monsoon bench faults`: it sleeps through its steps, and succeeds only if
        each ticket was applied once. `workers` and `servers` may be (least, most)."""
        workers, servers = (n if isinstance(n, tuple) else (n, n) for n in (workers, servers))
        command = ["bench", "task", "--values=40000", "--step-ms=10", *flags]
        spec = {1: "tally", 2: command, 3: True, 4: "", 5: workers[1], 6: servers[1], 7: sync}
        spec |= {9: True, 10: not tcp, 11: workers[0], 12: servers[0], 13: replicas}
        spec |= {14: checkpoint_ms, 15: "test"}
        with wire.Peer(self.file) as peer:
            return Submitted(self, wire.decode(peer.request({wire.SUBMIT: spec})[3])[1])


class Submitted:
    def __init__(self, cluster, number):
        self.cluster, self.id = cluster, int(number)
        self.latest = {"iteration": 0, "redone_iterations": 0}

    def status(self):
        """Every look also checks that the iteration falls by no more than was rolled back."""
        before, now = self.latest, self.cluster.ask("status", self.id)
        self.latest = now
        redone = now["redone_iterations"] - before["redone_iterations"]
        assert now["iteration"] + redone >= before["iteration"], (before, now)
        return now

    def until(self, condition, what):
        def holds():
            status = self.status()
            assert status["state"] in ("queued", "running"), status
            return condition(status)

        self.cluster.until(holds, what)
        return self.latest

    def advance(self, **expected):
        """Waits for those fields of the status, and then for more than was under way."""
        status = self.until(lambda now: expected.items() <= now.items(), expected)
        return self.until(lambda now: now["iteration"] > status["iteration"] + 20, "progress")

    def next_checkpoint(self):
        known = self.status()["checkpoint"] or 0
        return self.until(lambda now: (now["checkpoint"] or 0) > known, "a checkpoint")[
            "checkpoint"
        ]

    def wait(self, status=0):
        return json.loads(self.cluster.run("wait", self.id, "--json", status=status).stdout)

    def tasks(self, *states):
        return [task for task in self.status()["tasks"] if not states or task["state"] in states]

    def log(self):
        return self.cluster.run("logs", self.id).stdout

    def rollbacks(self):
        """For each: the iteration that it went back to, and how many it redid."""
        found = re.findall(r"rolling back to \D+(\d+), which redoes (\d+) iter", self.log())
        return [(int(to), int(redone)) for to, redone in found]

    def finish(self):
        """Ends it with a last cut, which must succeed."""
        with wire.Peer(self.cluster.file) as peer:
            peer.request({wire.STOP: self.id})
        return self.cluster.ask("wait", self.id)

    def finish_as_if_undisturbed(self, flags):
        job, status = self.cluster.job, self.finish()
        calm = job.trained_bytes(*flags, "--max-iter", status["iteration"], output="calm")
        assert job.model().read_bytes() == calm
        return status
