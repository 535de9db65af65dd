"""Trainer, Accelerate and Lightning as workers, and scripts that were written for torchrun."""

import signal

import pytest
from harness import PROGRAM
from local_runs import Run
from package import SCRIPTS, run_job, torch_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["--consistency sync", "--plain-async"])
@pytest.mark.parametrize("name", ["trainer", "accelerator", "strategy"])
def test_a_framework_trains_as_one_job_through_a_kill(monsoon, name, mode):
    run_job(monsoon, f"--workers 2 {mode}", "torch_frameworks.py", name, torch_python())
    assert (monsoon.folder / "killed").exists()


def test_a_script_for_torchrun_runs_as_it_is_and_a_kill_fails_it(monsoon):
    result = run_job(monsoon, "--workers 2", "torch_torchrun.py", "live", torch_python())
    assert sorted(result.stdout.splitlines()) == [f"rank {x} of 2 agrees" for x in range(2)]
    command = "run", "--workers=2", "--", torch_python(), SCRIPTS / "torch_torchrun.py", "die"
    with Run(monsoon.folder, PROGRAM, *command) as job:
        assert job.process.wait(180) in (1, 128 + signal.SIGKILL)
        assert "agrees" not in job.out
