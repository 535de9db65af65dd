"""prepare(local_steps=) in jobs."""

import pytest
from prepared_jobs import run

pytestmark = pytest.mark.slow
SCRIPT = "torch_local_steps.py"


def test_no_batch_is_lost_and_a_newcomer_goes_on_from_the_job(tmp_path):
    log = run(tmp_path, "--workers 2 --servers 2", "counted", "first/2/5 server/3/5", script=SCRIPT)
    assert "killed by signal 9" in log and (tmp_path / "checked").exists()


@pytest.mark.parametrize("name", ["trainer", "accelerator", "strategy"])
def test_a_framework_takes_local_steps(tmp_path, name):
    log = run(tmp_path, "--workers 2 --consistency sync", name, script=SCRIPT)
    assert "Local steps begin with 2 steps" in log
