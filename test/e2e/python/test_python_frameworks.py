"""Trainer, Accelerate and Lightning as workers."""

import pytest
from package import run_job, torch_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["--consistency sync", "--plain-async"])
@pytest.mark.parametrize("name", ["trainer", "accelerator", "strategy"])
def test_a_framework_trains_as_one_job_through_a_kill(monsoon, name, mode):
    run_job(monsoon, f"--workers 2 {mode}", "torch_frameworks.py", name, torch_python())
    assert (monsoon.folder / "killed").exists()
