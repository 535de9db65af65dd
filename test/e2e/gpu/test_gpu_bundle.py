"""The bundle that checks a GPU host: its supervisor, and a part of its rehearsal."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import BUILD, ROOT, wait_until
from training import is_alive

# `stray` leaves a process in a session of its own whose parent has gone, as a daemon does.
CHECKS = """
import os, signal, sys, time
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)
from supervisor import Check, Report, Supervisor

def stray(context, name):
    context.run("sh", "-c", f"setsid sleep 1000 & echo $! >{name}.new; mv {name}.new {name}.pid")

def hangs(context):
    context.record(before_the_hang=1)
    stray(context, "hangs")
    context.run("sh", "-c", "echo last words; sleep 1000")

def outlasts_its_neighbour(context):
    stray(context, "patient")
    while "leaves" not in Path("results/report.jsonl").read_text():
        time.sleep(0.01)
    os.kill(int(Path("patient.pid").read_text()), 0)

def leaves(context):
    while not Path("patient.pid").exists():
        time.sleep(0.01)
    stray(context, "leaves")

def misses(context):
    context.note_slower_ways(context.run("echo", "GPU 0: cannot pin memory"))

ALL = {
    "passes": Check("passes", lambda context: "fine", is_alone=True),
    "fails": Check("fails", lambda context: context.run("sh", "-c", "echo why >&2; exit 3")),
    "raises": Check("raises", lambda context: 1 / 0),
    "crashes": Check("crashes", lambda context: os.kill(os.getpid(), signal.SIGKILL)),
    "misses": Check("misses", misses),
    "patient": Check("patient", outlasts_its_neighbour),
    "leaves": Check("leaves", leaves),
    "hangs": Check("hangs", hangs, limit_s=1000, is_alone=True),
}
if "late" in sys.argv:  # the clock jumps once the check hangs, however slow the machine is
    clock = time.monotonic
    is_hanging = lambda: any("last words\\n" == log.read_text() for log in Path().glob("*/*.log"))
    time.monotonic = lambda: clock() + float(sys.argv[-1]) * is_hanging()
chosen = [ALL[name] for name in sys.argv[1].split(",")]
supervisor = Supervisor(Path.cwd(), Report(Path("results"), False), False, most_at_once=2)
supervisor.run(chosen, time.monotonic() + 2000)
"""


def supervise(folder, *arguments):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "bench" / "gpu_check")}
    command = [sys.executable, "-c", CHECKS, *arguments]
    return subprocess.Popen(command, cwd=folder, env=env)


def read_report(folder):
    lines = (folder / "report.jsonl").read_text().splitlines()
    return {record["check"]: record for record in map(json.loads, lines)}


def outcomes(folder):
    return {name: (each["status"], each["detail"]) for name, each in read_report(folder).items()}


def has_stray(folder, name):
    return is_alive(int((folder / f"{name}.pid").read_text()))


def test_each_way_to_fall_short_is_reported_and_the_rest_go_on(tmp_path):
    assert supervise(tmp_path, "fails,raises,crashes,misses,passes").wait(120) == 0
    assert outcomes(tmp_path / "results") == {
        "fails": ("FAIL", "status 3: why"),
        "raises": ("FAIL", "ZeroDivisionError('division by zero')"),
        "crashes": ("FAIL", "its process ended without a result"),
        "misses": ("MISSED", "GPU 0: cannot pin memory"),
        "passes": ("ok", "fine"),
    }


def test_a_check_ends_its_own_processes_and_no_others(tmp_path):
    assert supervise(tmp_path, "passes,patient,leaves").wait(120) == 0
    assert {status for status, _ in outcomes(tmp_path / "results").values()} == {"ok"}
    assert not has_stray(tmp_path, "leaves") and not has_stray(tmp_path, "patient")


@pytest.mark.parametrize(
    ("jump_s", "next_outcome"), [(1500, ("ok", "fine")), (2500, ("NOT RUN", "out of time"))]
)
def test_a_check_that_hangs_is_ended_whole_and_keeps_its_log(tmp_path, jump_s, next_outcome):
    assert supervise(tmp_path, "hangs,passes", "late", str(jump_s)).wait(120) == 0
    assert outcomes(tmp_path / "results") == {
        "hangs": ("FAIL", "it ran out of time after 1000 s"),
        "passes": next_outcome,
    }
    assert read_report(tmp_path / "results")["hangs"]["figures"] == {"before_the_hang": 1}
    assert "\nlast words\n" in (tmp_path / "results" / "log.txt").read_text()
    assert not has_stray(tmp_path, "hangs")


def test_results_are_written_as_they_come(tmp_path):
    with supervise(tmp_path, "passes,hangs,fails") as process:
        try:
            wait_until((tmp_path / "hangs.pid").exists, "the second check", timeout=120)
            assert outcomes(tmp_path / "results") == {"passes": ("ok", "fine")}
        finally:
            process.send_signal(signal.SIGINT)
    assert outcomes(tmp_path / "results")["fails"] == ("NOT RUN", "interrupted")
    assert not has_stray(tmp_path, "hangs")


@pytest.mark.skipif(not (BUILD / "standin").exists(), reason="built without the CUDA toolkit")
@pytest.mark.slow
def test_the_bundle_rehearses_in_a_bare_system():
    chosen = [
        "test_gpu_step",
        "LeNet with a server lost",
        "PyTorch with a server lost",
        "PyTorch, sync-GradScaler",
        "failed captures",
        "GPUs under run",
        "GPUs on a cluster",
        "lenet in bf16",
    ]
    only = f"--only=^({'|'.join(chosen)})$"
    command = [ROOT / "scripts" / "gpu-check", "--rehearse", "all", only]
    env = {**os.environ, "MONSOON_BUILD": str(BUILD)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    report = read_report(BUILD / "gpu-check-results")
    assert {name: each["status"] for name, each in report.items()} == dict.fromkeys(
        ["device", "data", *chosen], "ok"
    )
    assert not any(each["figures"] for each in report.values())
