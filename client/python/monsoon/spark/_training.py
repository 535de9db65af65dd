"""One training job, from the driver: it starts the tasks, submits the job and watches both."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark import SparkContext

from ..errors import MonsoonError
from ._crew import Count, Crew, driver_hosts
from ._nets import Solver
from ._places import Place
from ._scheduler import Scheduler
from ._scratch import Scratch
from ._slots import Layout
from ._staging import Staging, as_written

_LOOK_S, _LONGEST_LOOK_S = 0.2, 2
_LOG_END_S = 5
_SNAPSHOT = re.compile(r".*_iter_(\d+)\.(caffemodel|solverstate)")
# The scheduler waits for a server's disk to come back, which an executor's never does.
_WEIGHTS_LOST = "a shard was lost"


@dataclass
class Request:
    solver: Solver
    layout: Layout
    shares: int
    flags: Sequence[str]  # for `monsoon submit`
    output: Place | None
    timeout_s: float
    say: Callable[[str], None]


def origin_flags(
    context: SparkContext, weights: str | None, snapshot: str | None, folder: Path
) -> list[str]:
    """Copies the files to start from into `folder`, and returns the flags that name them."""
    if weights and snapshot:
        raise MonsoonError("give weights or a snapshot, not both")
    if weights:
        is_one = "," not in weights or Place(context, weights).exists()
        copies = []
        for index, name in enumerate([weights] if is_one else weights.split(",")):
            place = Place(context, name)
            copies.append(f"weights-{index}/{place.name.replace(',', '_')}")
            (folder / copies[-1]).parent.mkdir()
            place.download(folder / copies[-1])
        return [f"--weights={','.join(copies)}"]
    if not snapshot:
        return []
    state = Place(context, snapshot)
    (folder / "snapshot").mkdir()
    state.download(folder / "snapshot" / state.name)
    model = state.sibling(state.name.replace(".solverstate", ".caffemodel"))
    if not model.exists():
        raise MonsoonError(f"the snapshot's model, {model}, does not exist")
    model.download(folder / "snapshot" / model.name)
    return [f"--snapshot=snapshot/{state.name}"]


class _Outputs:
    """Brings the job's files from the scheduler to the output, and keeps the last snapshot."""

    def __init__(self, scheduler: Scheduler, folder: Path, output: Place | None) -> None:
        self._scheduler, self._output, self._folder = scheduler, output, folder
        self._delivered: set[tuple[str, str]] = set()

    def deliver(self, job: str, has_ended: bool) -> None:
        if not self._output:
            return
        # By name a model comes before its state, so a state is never there alone.
        for name in sorted(self._list(job)):
            if (job, name) not in self._delivered and (has_ended or _SNAPSHOT.fullmatch(name)):
                file = self.fetch(job, name)
                (self._output / name).upload(file)
                file.unlink()
                self._delivered.add((job, name))

    def _list(self, job: str) -> list[str]:
        return [entry["name"] for entry in self._scheduler.ask("fetch", job, "--list")]

    def fetch(self, job: str, name: str) -> Path:
        pattern = re.sub(r"([\\*?\[])", r"\\\1", name)
        self._scheduler.run("fetch", job, str(self._folder), f"--only={pattern}")
        return self._folder / name

    def latest(self, job: str, kind: str) -> str | None:
        found = [parts for name in self._list(job) if (parts := _SNAPSHOT.fullmatch(name))]
        numbered = [(int(parts[1]), parts[0]) for parts in found if parts[2] == kind]
        return max(numbered)[1] if numbered else None


class _Run:
    def __init__(
        self, request: Request, scratch: Scratch, scheduler: Scheduler, crew: Crew
    ) -> None:
        self._request, self._scheduler, self._crew = request, scheduler, crew
        self._solver_path = request.solver.write(scratch.folder)
        self.outputs = _Outputs(scheduler, scratch.folder / "outputs", request.output)
        self._whole_s = time.monotonic()

    def gather(self) -> None:
        """Waits for every task. Until the first runs, Spark is dealing the data, or has a queue."""
        progress_s, most = time.monotonic(), 0
        while (count := self._crew.count()).ready < self._crew.size or not self._have_joined(count):
            if count.running > most or not most or count.running > count.ready:
                progress_s, most = time.monotonic(), max(most, count.running)
            if time.monotonic() < progress_s + self._request.timeout_s:
                time.sleep(_LOOK_S / 4)
            elif count.ready == self._crew.size:
                raise MonsoonError("the executors' daemons cannot reach the driver's scheduler")
            else:
                raise MonsoonError(
                    f"training needs {self._crew.size} task slots at once, but Spark started only "
                    f"{count.running} in {self._request.timeout_s:g} s; lower `workers`"
                )

    def _have_joined(self, count: Count) -> bool:
        roles = [node["role"] for node in self._scheduler.ask("nodes") if node["state"] == "alive"]
        return roles.count("worker") >= count.ready and roles.count("server") >= count.servers

    def submit(self, origin: Sequence[str]) -> str:
        request = self._request
        replicas = 2 if self._crew.count().servers > 1 else 1
        return self._scheduler.run(
            "submit",
            f"--solver={self._solver_path.name}",
            f"--name={request.solver.settings['snapshot_prefix']}",
            f"--workers=1:{self._crew.size}",
            f"--servers={replicas}:{self._crew.size}",
            f"--replicas={replicas}",
            f"--threads={request.layout.threads}",
            # In order, the tickets that a task happens to get could miss some of its share.
            *["--shuffle"] * (request.shares > 1),
            *origin,
            *request.flags,
        ).strip()

    def _check_shares(self) -> None:
        lost = self._crew.count().lost_shares
        if not lost:
            self._whole_s = time.monotonic()
        elif time.monotonic() > self._whole_s + self._request.timeout_s:
            raise MonsoonError(
                f"every executor that held {lost} of the data's {self._request.shares} share(s) "
                f"was lost, and Spark gave no other in {self._request.timeout_s:g} s"
            )

    def watch(self, job: str) -> bool:
        """Returns False if the weights were lost beyond the job's own recovery."""
        log = self._scheduler.follow(job, self._request.say)
        started_s = time.monotonic()
        while (status := self._scheduler.ask("status", job))["state"] in ("queued", "running"):
            self.outputs.deliver(job, has_ended=False)
            if status["reason"].startswith(_WEIGHTS_LOST):
                self._scheduler.run("cancel", job)
                break
            self._check_shares()
            # Each look starts a process, so a long job gets fewer.
            time.sleep(min(_LOOK_S + (time.monotonic() - started_s) / 50, _LONGEST_LOOK_S))
        log.join(_LOG_END_S)
        self.outputs.deliver(job, has_ended=True)
        if status["state"] in ("failed", "cancelled"):
            raise MonsoonError(status["reason"] or "the job was cancelled")
        return bool(status["state"] == "succeeded")

    def train(self, origin: Sequence[str]) -> str:
        while not self.watch(job := self.submit(origin)):
            if state := self.outputs.latest(job, "solverstate"):
                self.outputs.fetch(job, state.removesuffix("solverstate") + "caffemodel")
                origin = [f"--snapshot={self.outputs.fetch(job, state)}"]
            self._request.say(
                f"Every copy of some weights was lost; going back to {state or 'the start'}"
            )
        return job


def train(
    request: Request, staging: Staging, scratch: Scratch, origin: Sequence[str]
) -> tuple[bytes, dict[str, Any]]:
    """Returns the final .caffemodel and summary.json."""
    parcels = staging.deal(request.layout.tasks, request.shares)
    if request.layout.profile:
        parcels = parcels.withResources(request.layout.profile)
    scheduler = Scheduler(scratch, *driver_hosts(parcels.context))
    with Crew(parcels, request.shares, scheduler.cluster_file) as crew:
        crew.start()
        run = _Run(request, scratch, scheduler, crew)
        run.gather()
        try:
            job = run.train(origin)
        except MonsoonError as error:
            raise MonsoonError(as_written(str(error), staging.sources)) from None
    model = run.outputs.latest(job, "caffemodel")
    assert model
    summary: dict[str, Any] = json.loads(run.outputs.fetch(job, "summary.json").read_bytes())
    return run.outputs.fetch(job, model).read_bytes(), summary
