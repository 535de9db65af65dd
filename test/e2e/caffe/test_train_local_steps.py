"""`monsoon train --local-steps`."""

import numpy as np
import pytest
from training import BATCH, read_model

ADAM = ["--set=type=Adam", "--set=base_lr=0.003", "--set=clip_gradients=1", "--set=iter_size=2"]


def weights(path):
    return np.concatenate([blob for blobs in read_model(path).values() for blob in blobs])


@pytest.mark.parametrize("solver", [[], ADAM], ids=["sgd", "adam"])
def test_one_worker_follows_the_solver_through_a_snapshot(job, solver):
    job.train(*solver, "--max-iter=20", output="plain")
    local = [*solver, "--local-steps=3", "--max-iter=20", "--set=snapshot=10"]
    job.train(*local, output="local")
    job.train(*local, "--snapshot=local/small_iter_10.solverstate", output="resumed")
    for name in ("local", "resumed"):
        np.testing.assert_allclose(weights(job.model(name)), weights(job.model("plain")), atol=1e-4)


@pytest.mark.parametrize("flags", ["--local-steps=10 --consistency=sync", "--local-steps=auto"])
def test_workers_learn_in_rounds_of_four_bits(job, flags):
    cluster = "--workers=3", "--servers=2", "--replicas=2", "--codec=int4"
    log = job.train(*flags.split(), *cluster, "--max-iter=900").stderr
    assert "with a mean after each of its first 120 steps" in log
    summary = job.summary()
    assert (summary["iterations"], summary["samples"]) == (900, 900 * BATCH)
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--local-steps=0", "a whole number from 1, or auto"),
        ("--local-steps=many", "a whole number from 1, or auto"),
        ("--codec=int4", "needs --local-steps"),
    ],
)
def test_wrong_flags_are_named(job, flag, cause):
    assert cause in job.fails(flag, status=2)[0]
