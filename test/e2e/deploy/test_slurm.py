"""`monsoon slurm` on a real Slurm."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import SYNC
from harness import PROGRAM, ROOT, SUPPORT
from network import Network
from releases import write_other_release
from slurm import Slurm
from training import FOREVER, Job

slow = pytest.mark.slow
SCRIPT = ROOT / "deploy" / "slurm" / "train.sbatch"
FOUR = [*SYNC, "--workers=4"]


@pytest.fixture(scope="module")
def whole_slurm():
    # A short path, for the sockets in it.
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        yield Slurm(network, Path(folder))


@pytest.fixture
def slurm(whole_slurm, job):
    """Works in the job's folder. Every test must leave nothing running."""
    whole_slurm.folder = job.folder
    yield whole_slurm
    for log in job.folder.glob("*.out"):
        print(log.read_text()[-4000:])
    left = whole_slurm.processes()
    whole_slurm.run("scancel", "--me", "--full", "--signal=KILL", status=None)
    whole_slurm.until(whole_slurm.is_idle, "idle nodes")
    assert not left


def ours(log):
    return [line for line in log.splitlines() if not line.startswith(("srun:", "slurmstepd"))]


def only_error(log):
    errors = [line for line in log.splitlines() if line.startswith("monsoon:")]
    assert len(errors) == 1, log
    return errors[0]


def states(job):
    return list(job.folder.glob("monsoon-*"))


class Batch:
    """The example script, training without end."""

    def __init__(self, slurm, job, *flags, script=SCRIPT):
        self.slurm, self.job = slurm, job
        words = job.arguments([f"--max-iter={FOREVER}", "--node-timeout=6", *flags], "out")
        submitted = slurm.run("sbatch", "--parsable", "-N2", "-n4", script, *words)
        self.id = submitted.stdout.strip()

    def log(self):
        path = self.job.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def iterations(self):
        return [int(number) for number in re.findall(r"Iteration (\d+): loss", self.log())]

    def advance(self):
        known = len(self.iterations())
        self.slurm.until(lambda: len(self.iterations()) > known + 1, "progress")

    def until_said(self, pattern, times=1):
        def found():
            return re.findall(pattern, self.log())[times - 1 :]

        return self.slurm.until(found, pattern)[0]

    def finish_as_if_undisturbed(self):
        """Has the scheduler end the training with a last cut."""
        (state,) = states(self.job)
        stop = (
            "import sys, pathlib, wire;wire.Peer(pathlib.Path(sys.argv[1])).request({wire.STOP: 1})"
        )
        here = f"PYTHONPATH={SUPPORT}"
        self.slurm.run("env", here, sys.executable, "-c", stop, state / "scheduler/cluster.json")
        self.slurm.until(lambda: self.slurm.job(self.id)["JobState"] != "RUNNING", "the end")
        assert self.slurm.job(self.id)["ExitCode"] == "0:0"
        assert not states(self.job)
        iterations = self.job.summary()["iterations"]
        calm = self.job.trained_bytes(*FOUR, f"--max-iter={iterations}", output="calm")
        assert self.job.model().read_bytes() == calm


def test_no_allocation(monsoon):
    environment = {name: value for name, value in os.environ.items() if "SLURM" not in name}
    for words in (["train", "--solver=s"], ["--", "true"]):
        result = monsoon.run("slurm", *words, status=2, env=environment)
        assert len(result.stderr.splitlines()) == 1 and "no Slurm allocation" in result.stderr
    assert not any(monsoon.folder.iterdir())


@slow
@pytest.mark.parametrize(("nodes", "words"), [(2, ["slurm"]), (1, [])])
def test_the_tasks_are_one_job(slurm, job, nodes, words):
    flags = ["--consistency=sync", "--set=clip_gradients=0.01"]
    result = slurm.run("srun", f"-N{nodes}", "-n4", PROGRAM, *words, *Job.arguments(flags, "out"))
    assert f"Workers: 4, servers: {nodes}, nodes: {nodes}" in result.stderr
    assert result.stdout.count("small_iter_40.caffemodel") == 1
    assert job.model().read_bytes() == job.trained_bytes(*FOUR, output="calm")
    assert not states(job)


@slow
def test_each_mistake_is_told_once(slurm, job):
    job.monsoon.write("file", "")
    train = ["train", "--solver=solver.prototxt"]
    for words, status, expected in [
        (
            [*train, "--workers=8"],
            1,
            "too small: --workers 8 needs 8 tasks, and Slurm has started 3",
        ),
        ([*train, "--servers=4"], 1, "too small: --servers 4"),
        (["train", "--solver=missing"], 1, "missing"),
        ([*train, "--worker=2"], 2, "did you mean --workers?"),
        ([*train, "--node-timeout=0"], 2, "--node-timeout"),
        ([*train, "--interface=ib7"], 1, "has no ib7"),
        ([*train, "--state=file/state"], 1, "file/state"),
        (["trian"], 2, "unexpected argument"),
        (["--", "./missing"], 1, "cannot start ./missing"),
    ]:
        result = slurm.run("srun", "-N2", "-n3", PROGRAM, "slurm", *words, status=status)
        errors = [line for line in ours(result.stderr) if not line.startswith("Workers:")]
        assert len(errors) == 1 and expected in errors[0], result.stderr
        assert not slurm.processes() and not states(job)


@slow
def test_ranks_that_cannot_meet(slurm, job):
    versions = write_other_release(job.folder / "other")
    train = "train --solver=solver.prototxt"
    mixed = f"[ $SLURMD_NODENAME = near ] && exec ./other slurm {train}; exec monsoon slurm {train}"
    log = slurm.run("srun", "-N2", "-n4", "sh", "-c", mixed, status=1).stderr
    (job.folder / "other").unlink()
    error = only_error(log)
    assert re.search(
        "rank runs monsoon {}, but rank . on near runs monsoon {}".format(*versions), error
    )

    sweep = f"monsoon {train} --output=out$SLURM_PROCID"
    log = slurm.run("srun", "-n3", "sh", "-c", f"{sweep} --node-timeout=2", status=1).stderr
    assert re.search("only 1 of 3 ranks have come .* set MONSOON_SLURM=off", log)
    slurm.run("srun", "-n2", "sh", "-c", f"MONSOON_SLURM=off {sweep}")
    assert job.model("out0").exists() and job.model("out1").exists()


@slow
@pytest.mark.parametrize("gpus", ["--gpus-per-task=1", "--gres=gpu:2"])
def test_commands_get_the_gpus_and_cores_that_slurm_assigned(slurm, gpus):
    show = "echo $MONSOON_RANK/$MONSOON_WORKERS $(hostname) $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"
    result = slurm.run("srun", "-N2", "-n4", "-c2", gpus, PROGRAM, "slurm", "--", "sh", "-c", show)
    lines = [line.split() for line in result.stdout.splitlines()]
    assert sorted(line[0] for line in lines) == [f"{rank}/4" for rank in range(4)]
    expected = [[node, gpu, "2"] for node in ("far", "near") for gpu in "01"]
    assert sorted(line[1:] for line in lines) == expected


@slow
def test_a_command_that_fails(slurm, job):
    script = "[ $MONSOON_RANK = 1 ] && exit 3; sleep 1000"
    log = slurm.run("srun", "-n2", PROGRAM, "slurm", "--", "sh", "-c", script, status=3).stderr
    assert "exited with status 3" in ours(log)[-1]
    assert not any("sleep 1000" in " ".join(w) for w in slurm.nodes["near"].processes().values())
    assert not states(job)


@slow
def test_killed_ranks_lose_nothing(slurm, job):
    batch = Batch(slurm, job, *FOUR, "--checkpoint-interval=1")
    batch.advance()
    (scheduler,) = [pid for pid, words in slurm.processes().items() if words[1] == "scheduler"]
    os.kill(scheduler, signal.SIGKILL)
    batch.until_said("The scheduler of rank 0 ended")
    batch.advance()
    # Both of the first node's, which have the scheduler and one server.
    ranks = slurm.ranks()
    for rank in (0, 1):
        os.kill(ranks[rank], signal.SIGKILL)
    batch.until_said("Rank [23] takes over the scheduler")
    batch.until_said("Rank [23] takes over the server")
    batch.until_said("Going on at iteration")
    batch.advance()
    batch.finish_as_if_undisturbed()


@slow
def test_a_time_limit_and_a_preemption_resume_from_their_checkpoints(slurm, job):
    batch = Batch(slurm, job, *FOUR, "--checkpoint-interval=0")
    signals = [
        ["scancel", "--signal=USR1", batch.id],
        ["sbatch", "-phigh", "-N2", "--exclusive", "--output=/dev/null", "--wrap=true"],
    ]
    for times, command in enumerate(signals, 1):
        batch.advance()
        reached = batch.iterations()[-1]
        slurm.run(*command)
        saved = int(batch.until_said(r"stopped with a checkpoint of iteration (\d+)", times))
        assert saved >= reached
        known = len(batch.iterations())
        assert int(batch.until_said(r"Resuming at iteration (\d+)", times)) == saved
        batch.advance()
        assert batch.until_said(r"rolling back to the checkpoint of iteration (\d+)", times) == str(
            saved
        )
        assert saved <= batch.iterations()[known] <= saved + 100
    assert slurm.job(batch.id)["Restarts"] == "2"
    batch.finish_as_if_undisturbed()


@slow
def test_a_command_resumes_in_a_smaller_allocation_after_sigterm(slurm, job):
    """The task succeeds only if each ticket was applied once. Its wrapper exits with an error."""
    task = "monsoon bench task --values=40000 --step-ms=20 --iterations=600"
    script = f"trap 'exit 143' TERM; {task} & wait $!"
    flags = ["--state=kept", "--workers=1", "--node-timeout=3", "--", "sh", "-c", script]
    command = ["srun", "--job-name=tally", "-N2", "-n2", PROGRAM, "slurm", *flags]
    first = slurm.start(*command, stderr=subprocess.PIPE)

    def has_begun():
        files = list(job.folder.glob("kept/*/scheduler/cluster.json"))
        listed = files and slurm.run(PROGRAM, "jobs", "--json", "--cluster", *files).stdout
        return listed and any(each["iteration"] > 10 for each in json.loads(listed))

    slurm.until(has_begun, "progress")
    slurm.run("scancel", "--name=tally", "--signal=TERM")
    log = first.communicate(timeout=180)[1]
    assert first.returncode == 75, log
    saved = int(re.search(r"checkpoint of iteration (\d+)", only_error(log))[1])
    assert 10 < saved < 600
    smaller = slurm.run("srun", "-n1", PROGRAM, "slurm", *flags)
    assert f"Resuming at iteration {saved} " in smaller.stderr
    exported = slurm.run(PROGRAM, "export", "model", "--state=kept")
    assert "iteration 600" in exported.stdout + exported.stderr


def test_an_embedded_cluster_is_its_own_ranks(monsoon):
    step = {"JOB_ID": 1, "STEP_ID": 0, "PROCID": 1, "STEP_NUM_TASKS": 2}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in step.items()}
    line = monsoon.fails("run", "--embedded=0", status=2, env=environment)
    assert "--embedded takes" in line
