"""Runs of task.py: on this host, over slow links, and through kills."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import network

TASK = str(Path(__file__).with_name("task.py"))
MONSOON = [sys.executable, "-m", "monsoon"]
WORKERS = 4
MEGABITS = {"link": 20.0, "thin link": 0.5}  # of a worker, each way
SERVERS_MEGABITS, ROUND_TRIP_S = 1000.0, 0.05
KILL_PERIOD_S, DOWN_S = 20, 1

Marks = list[dict[str, Any]]
Command = Sequence[str]


def follow(command: Command, marks: Marks, folder: str) -> None:
    """Adds the command's marks as they come, and one for the end of the start."""
    lines = []
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            if "MARK " in line:
                marks.append(json.loads(line.partition("MARK ")[2]))
                continue
            lines.append(line)
            marks.append({"line": line.strip(), "time": time.time()})
    if process.returncode:
        sys.exit("".join(lines))


def start_of_rounds(marks: Marks) -> float | None:
    return next((x["time"] for x in marks if "From here on" in x.get("line", "")), None)


class Daemon:
    def __init__(self, stack: contextlib.ExitStack, command: Command) -> None:
        self._command = command
        self._start()
        stack.callback(self._end)

    def _start(self) -> None:
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def _end(self) -> None:
        self._process.terminate()
        self._process.wait()

    def kill_and_restart(self) -> None:
        self._process.kill()
        self._process.wait()
        time.sleep(DOWN_S)
        self._start()


@contextlib.contextmanager
def cluster(
    folder: str, address: str, servers: int, hosts: Sequence[Command]
) -> Iterator[tuple[str, list[list[Daemon]]]]:
    """Gives the flag that names it; and its workers, its servers and its scheduler."""
    file = Path(folder, "scheduler", "cluster.json")
    flag = f"--cluster={file}"

    def node(role: str, number: int) -> list[str]:
        return [*MONSOON, role, flag, f"--state={folder}/{role}{number}"]

    with contextlib.ExitStack() as stack:
        flags = [f"--state={file.parent}", f"--listen={address}:7700"]
        scheduler = Daemon(stack, [*MONSOON, "scheduler", *flags])
        deadline = time.monotonic() + 30
        while not file.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        all_servers = [Daemon(stack, node("server", number)) for number in range(servers)]
        workers = [
            Daemon(stack, [*host, *node("worker", number), "--slots=1", "--trust-tasks"])
            for number, host in enumerate(hosts)
        ]
        yield flag, [workers, all_servers, [scheduler]]


def submit(flag: str, flags: Command, task: Command) -> list[str]:
    names = "PYTHONPATH", "MONSOON_BUILD", "OMP_NUM_THREADS"
    settings = [f"{name}={os.environ[name]}" for name in names if name in os.environ]
    job = [flag, "--follow", f"--workers={WORKERS}", *flags]
    return [*MONSOON, "submit", *job, "--", "env", *settings, *task]


def kill_in_turn(kinds: list[list[Daemon]], marks: Marks, stop: threading.Event) -> None:
    """From the first step on."""
    while not any("steps" in each for each in marks) and not stop.wait(0.1):
        pass
    began = time.monotonic()
    for count in itertools.count():
        if stop.wait(began + (count + 1) * KILL_PERIOD_S - time.monotonic()):
            return
        turn, kind = divmod(count, len(kinds))
        marks.append({"killed": ("worker", "server", "scheduler")[kind], "time": time.time()})
        kinds[kind][turn % len(kinds[kind])].kill_and_restart()


def run_monsoon(task: Command, place: str, marks: Marks, folder: str) -> None:
    if place == "here":
        follow([*MONSOON, "run", f"--workers={WORKERS}", "--", *task], marks, folder)
    elif place in MEGABITS:
        with (
            network.hosts([SERVERS_MEGABITS] + [MEGABITS[place]] * WORKERS, ROUND_TRIP_S) as hosts,
            cluster(folder, network.address(0), 1, hosts[1:]) as (flag, _),
        ):
            follow(submit(flag, ["--transport=tcp"], task), marks, folder)
    else:
        with cluster(folder, "127.0.0.1", 2, [[]] * WORKERS) as (flag, kinds):
            stop = threading.Event()
            killer = threading.Thread(target=kill_in_turn, args=(kinds, marks, stop))
            if place == "calm":
                stop.set()
            killer.start()
            try:
                follow(submit(flag, ["--servers=2", "--replicas=2"], task), marks, folder)
            finally:
                stop.set()
                killer.join()


def run_peers(task: Command, place: str, marks: Marks, folder: str) -> None:
    with contextlib.ExitStack() as stack:
        places = [(["env", "GLOO_SOCKET_IFNAME=lo"], "127.0.0.1")] * WORKERS
        if place in MEGABITS:
            hosts = stack.enter_context(network.hosts([MEGABITS[place]] * WORKERS, ROUND_TRIP_S))
            places = [
                ([*host, "env", f"GLOO_SOCKET_IFNAME=link{rank}"], network.address(rank))
                for rank, host in enumerate(hosts)
            ]
        for rank, (prefix, address) in enumerate(places):
            flags = [f"--rank={rank}", f"--address={address}", f"--first-address={places[0][1]}"]
            thread = threading.Thread(target=follow, args=([*prefix, *task, *flags], marks, folder))
            thread.start()
            stack.callback(thread.join)


def run(python: str, way: str, place: str, flags: Command) -> Marks:
    task, marks = [python, TASK, way, *flags], Marks()
    with tempfile.TemporaryDirectory() as folder:
        if way == "joined":
            follow(task, marks, folder)
        else:
            (run_monsoon if way == "monsoon" else run_peers)(task, place, marks, folder)
    if not any("held_out_loss" in each for each in marks):
        sys.exit("\n".join(each["line"] for each in marks if "line" in each))
    return marks
