"""What a check works with: the bundle's files, commands with their logs, and its outcome."""

import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import processes

BUNDLE = Path(__file__).resolve().parent
PROGRAMS = BUNDLE / "monsoon" / "_native" / "bin"  # where the Python package looks for them
MONSOON = PROGRAMS / "monsoon"
CORES = len(os.sched_getaffinity(0))
NO_GRAPH = "without a CUDA graph"
SLOWER_WAYS = f"cannot pin|{NO_GRAPH}|using a slow kernel|over TCP"


class Failed(Exception):
    status = "FAIL"


class Skipped(Failed):
    status = "SKIPPED"


@dataclass
class Outcome:
    status: str = Failed.status
    detail: str = "its process ended without a result"
    figures: dict[str, Any] = field(default_factory=dict)


def wheel_folders() -> list[Path]:
    """Where pip's nvidia packages keep their libraries."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations or [] if spec else []
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


class Command:
    """Its output goes to files, which no process can keep a reader waiting on."""

    def __init__(self, words: list[str], stem: Path, folder: Path, env: dict[str, str]) -> None:
        self.errors, self.printed = (Path(f"{stem}-{name}.log") for name in ("errors", "printed"))
        Path(f"{stem}-command.log").write_text(f"$ {shlex.join(words)}\n")
        with self.printed.open("w") as printed, self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=printed, stderr=errors
            )

    def output(self) -> str:
        return self.printed.read_text(errors="replace")

    def log(self) -> str:
        return self.output() + self.errors.read_text(errors="replace")

    def failure(self) -> Failed:
        lines = self.log().strip().splitlines() or [""]
        first = next((line for line in lines if re.match("ERROR:|FAIL |\\w+Error: ", line)), None)
        return Failed(f"status {self.process.returncode}: {(first or lines[-1]).strip()[:300]}")

    def wait(self, status: int = 0) -> "Command":
        if self.process.wait() != status:
            raise self.failure()
        return self

    def wait_until(self, condition: Callable[[], object]) -> None:
        """The command must still be running then."""
        while not condition():
            if self.process.poll() is not None:
                raise self.failure()
            time.sleep(0.05)

    def result(self) -> Any:
        """The JSON object that it printed on a line of its own."""
        return json.loads(re.findall(r"^\{.*\}$", self.output(), re.MULTILINE)[-1])

    def kill_server(self) -> None:
        """One that has a task's memory mapped, so that the task must pin new pages."""
        for pid in processes.with_subcommand(self.process.pid, "server"):
            if "monsoon-region" in processes.read(pid, "maps"):
                os.kill(pid, signal.SIGKILL)
                return
        raise Failed("no server shares memory with a task")


class Context:
    """Commands run in `work`, which has the nets and the data. `folder` is this check's own."""

    def __init__(self, work: Path, is_rehearsal: bool) -> None:
        self.work, self.is_rehearsal = work, is_rehearsal
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=work))
        self.outcome = Outcome()
        self.misses: list[str] = []  # right results that fell short in speed
        self.command_count = 0
        self.save()

    def save(self) -> None:
        (self.folder / "outcome.new").write_text(json.dumps(asdict(self.outcome)))
        (self.folder / "outcome.new").replace(self.folder / "outcome.json")

    def saved(self) -> Outcome:
        return Outcome(**json.loads((self.folder / "outcome.json").read_text()))

    def record(self, **figures: object) -> None:
        """They are reported even if the check then fails. The stand-in's mean nothing."""
        if not self.is_rehearsal:
            self.outcome.figures.update(figures)
            self.save()

    def start(self, *words: object, is_pytorch: bool = False, **variables: str) -> Command:
        """PyTorch finds CUDA's libraries itself, so it gets the library path as it was."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("MONSOON_")}
        if not is_pytorch:
            folders = [*wheel_folders(), env.get("LD_LIBRARY_PATH")]
            env["LD_LIBRARY_PATH"] = ":".join(str(folder) for folder in folders if folder)
        env |= {"XDG_CACHE_HOME": str(self.work / "cache"), "TMPDIR": str(self.folder)}
        env |= {"MONSOON_TEST_GPU": "1", "PYTHONUNBUFFERED": "1", **variables}
        self.command_count += 1
        stem = self.folder / f"{self.command_count:03}"
        return Command([str(word) for word in words], stem, self.work, env)

    def run(self, *words: object, is_pytorch: bool = False) -> Command:
        return self.start(*words, is_pytorch=is_pytorch).wait()

    def note_slower_ways(self, command: Command, pattern: str = SLOWER_WAYS) -> None:
        """They give the right result, so only the log shows that one was taken."""
        found = re.search(f"^.*({pattern}).*$", command.log(), re.MULTILINE)
        if found and found[0] not in self.misses:
            self.misses.append(found[0])
