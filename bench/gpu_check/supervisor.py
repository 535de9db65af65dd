"""Runs each check in a process of its own, within its time, and reports it as soon as it ends."""

import contextlib
import json
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import processes
from context import Context, Failed, Outcome, Skipped

LONGEST_LOG_BYTES = 60_000  # of each stream of each command
REHEARSAL_SLOWNESS = 20


@dataclass(frozen=True)
class Check:
    name: str
    action: Callable[[Context], str]  # returns a line for people, or raises Failed
    limit_s: float = 180
    is_alone: bool = False  # it is timed, or later checks depend on it


def shortened(text: bytes) -> bytes:
    half = LONGEST_LOG_BYTES // 2
    return text if len(text) <= 2 * half else text[:half] + b"\n[...]\n" + text[-half:]


class Report:
    """Adds to report.jsonl and log.txt, so that several runs can share a folder."""

    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        # A rehearsal does not depend on the tools that only a GPU host has.
        self.passing = {"ok", Skipped.status} if is_rehearsal else {"ok"}
        self.count = self.shortfalls = 0

    def add(self, name: str, outcome: Outcome, seconds: float, logs: Sequence[Path] = ()) -> None:
        self.count += 1
        self.shortfalls += outcome.status not in self.passing
        record = {"check": name, "seconds": round(seconds, 1), **asdict(outcome)}
        with (self.folder / "report.jsonl").open("a") as report:
            report.write(json.dumps(record) + "\n")
        line = f"{outcome.status:8}{name}{': ' if outcome.detail else ''}{outcome.detail}"
        with (self.folder / "log.txt").open("ab") as log:
            log.write(f"\n== {line}\n".encode())
            log.writelines(shortened(path.read_bytes()) for path in logs)
        print(line, flush=True)


@dataclass
class Running:
    check: Check
    context: Context
    start: float
    deadline: float


def perform(check: Check, context: Context) -> None:
    """In the check's own process. Its orphans stay under it for as long as it lives."""
    outcome = context.outcome
    try:
        processes.adopt_orphans()
        outcome.detail = "; ".join(filter(None, [check.action(context), *context.misses]))
        outcome.status = "MISSED" if context.misses else "ok"
    except Failed as failure:
        outcome.status, outcome.detail = failure.status, str(failure)
    except Exception as failure:
        (context.folder / "traceback.log").write_text(traceback.format_exc())
        outcome.detail = repr(failure)
    context.save()


def ended_children() -> Iterator[int]:
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            yield pid


class Supervisor:
    def __init__(self, work: Path, report: Report, is_rehearsal: bool, most_at_once: int) -> None:
        self.work, self.report = work, report
        self.is_rehearsal, self.most_at_once = is_rehearsal, most_at_once
        self.running: dict[int, Running] = {}

    def has_room_for(self, check: Check) -> bool:
        checks = [check, *(each.check for each in self.running.values())]
        return len(checks) <= (1 if any(each.is_alone for each in checks) else self.most_at_once)

    def start(self, check: Check, deadline: float) -> None:
        context, now = Context(self.work, self.is_rehearsal), time.monotonic()
        pid = os.fork()
        if pid == 0:
            try:
                perform(check, context)
            finally:
                os._exit(0)
        limit_s = check.limit_s * (REHEARSAL_SLOWNESS if self.is_rehearsal else 1)
        self.running[pid] = Running(check, context, now, min(deadline, now + limit_s))

    def finish(self, pid: int, failure: str = "") -> None:
        """Whatever is not under a running check is this one's, and ends with it."""
        ended = self.running.pop(pid)
        processes.end_descendants(spared=self.running)
        outcome = ended.context.saved()
        if failure:
            outcome.status, outcome.detail = Failed.status, failure
        logs = sorted(ended.context.folder.glob("*.log"))
        self.report.add(ended.check.name, outcome, time.monotonic() - ended.start, logs)

    def tend(self) -> None:
        for pid in ended_children():
            if pid in self.running:
                self.finish(pid)
        for pid, each in list(self.running.items()):
            if time.monotonic() > each.deadline:
                os.kill(pid, signal.SIGKILL)
                self.finish(pid, f"it ran out of time after {each.deadline - each.start:.0f} s")

    def run(self, checks: Sequence[Check], deadline: float) -> None:
        """Starts them in order. The deadline is on time.monotonic's clock."""
        processes.adopt_orphans()
        waiting, why_not = list(checks), "out of time"
        try:
            while self.running or (waiting and time.monotonic() < deadline):
                if waiting and time.monotonic() < deadline and self.has_room_for(waiting[0]):
                    self.start(waiting.pop(0), deadline)
                time.sleep(0.05)
                self.tend()
        except KeyboardInterrupt:
            why_not = "interrupted"
        finally:
            processes.end_descendants()
        for pid in list(self.running):
            self.finish(pid, why_not)
        for check in waiting:
            self.report.add(check.name, Outcome("NOT RUN", why_not), 0)
