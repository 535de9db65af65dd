"""monsoon.torch. Importing PyTorch takes seconds, so each process checks several things."""

import pytest
from package import run_checks, run_job, torch_python

pytestmark = pytest.mark.slow
SYNC = "--workers 2 --servers 2 --consistency sync"


def test_plain_python_trains_as_torch_optim_does(tmp_path):
    run_checks(tmp_path, "torch_alone.py", python=torch_python())


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adagrad", "rmsprop", "local_steps"])
def test_two_sync_workers_match_one_process(monsoon, name):
    run_job(monsoon, SYNC, "torch_tasks.py", name, torch_python())


@pytest.mark.smoke
def test_each_batch_counts_once_through_a_kill(monsoon):
    run_job(monsoon, SYNC, "torch_tasks.py", "sampled", torch_python())
    assert (monsoon.folder / "killed").exists()
    assert (monsoon.folder / "counted").exists()


def test_a_replacement_goes_on_from_the_current_weights(monsoon):
    run_job(monsoon, "--workers 1", "torch_tasks.py", "replaced", torch_python())


def test_sync_mode_clips_shares_buffers_and_normalises_as_ddp_does(monsoon):
    run_job(monsoon, SYNC, "torch_tasks.py", "as_ddp", torch_python())


@pytest.mark.smoke
def test_async_mode_loses_no_write_and_no_step(monsoon):
    run_job(monsoon, "--workers 2 --plain-async", "torch_tasks.py", "edits", torch_python())


@pytest.mark.parametrize(
    ("name", "workers", "cause"),
    [("same_batches", 2, "the same batches"), ("schedule_from_the_top", 1, "top of its schedule")],
)
def test_a_script_that_would_be_wrong_is_told_the_line_to_add(monsoon, name, workers, cause):
    result = run_job(monsoon, f"--workers {workers}", "torch_tasks.py", name, torch_python(), 1)
    assert cause in result.stderr
    assert "monsoon.torch.prepare(model, optimizer, loader" in result.stderr
