"""monsoon.torch's embedding layers, and the recommender of examples/torch."""

import pytest
from package import run_checks, torch_python
from prepared_jobs import ASYNC, SYNC, records, run

pytestmark = pytest.mark.slow
SCRIPT = "torch_tables.py"


def test_the_layers_are_like_those_of_torch_nn(tmp_path):
    run_checks(tmp_path, SCRIPT, python=torch_python())


@pytest.mark.parametrize(("kills", "options"), [("", {"accumulation": 2}), ("server/1/5", {})])
def test_a_sync_job_that_looks_ahead_trains_as_one_process(tmp_path, kills, options):
    flags = f"--workers 2 --servers 2 {SYNC}"
    run(tmp_path, flags, "looks_ahead", kills, script=SCRIPT, **options)
    # A ticket's second batch is always foreseen; its first only once the lease has come.
    assert kills or sum(hits for hits, _ in records(tmp_path / "hits")) >= 20


def test_rows_that_are_fetched_early_miss_none_of_the_workers_steps(tmp_path):
    run(tmp_path, f"--workers 1 {ASYNC}", "counts_ahead", script=SCRIPT)
    assert records(tmp_path / "hits")[0][0] > 0
