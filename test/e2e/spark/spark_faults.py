"""Part of test_spark.py: lost executors, and jobs that are stopped."""

import os
import re
import signal
import subprocess

import numpy as np
import package
import pytest
from harness import wait_until
from spark_cluster import EXECUTORS, GPUS, parent_of, read_process
from spark_formats import entries
from spark_training import assert_same_weights
from training import FOREVER, RECORDS, read_model


def is_under_way(status):
    return status["iteration"] > 0 and status["workers"] == 2 and status["replicas"] == 2


def test_a_cancelled_job_leaves_nothing_and_was_private(spark, estimator, inspector, background):
    def fit():
        spark.sparkContext.setJobGroup("mine", "a job to cancel")
        return estimator(maxIter=FOREVER).fit()

    fitting = background(fit)
    inspector.await_status(fitting, is_under_way)
    places = {
        role: sorted(map(str, map(inspector.executor_of, inspector.programs(role))))
        for role in ("scheduler", "server", "trainer")
    }
    executors = sorted(map(str, inspector.executors().values()))
    assert places == {"scheduler": ["None"], "server": executors, "trainer": executors}
    for trainer in inspector.programs("trainer"):
        seen = {f"CUDA_VISIBLE_DEVICES={gpu}" for gpu in GPUS} & set(
            read_process(trainer, "environ")
        )
        assert len(seen) == 1
    files = [file for folder in inspector.folders() for file in folder.glob("cluster.json")]
    assert {file.stat().st_mode & 0o77 for file in files} == {0}

    ours = {f"pid={pid}," for pid in (os.getpid(), *package.processes_of(inspector.folder))}
    sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    addresses = [line.split()[3] for line in sockets if any(pid in line for pid in ours)]
    assert addresses
    assert [address for address in addresses if "127.0.0.1" not in address] == []

    spark.sparkContext.cancelJobGroup("mine")
    with pytest.raises(RuntimeError, match="cancelled"):
        fitting.result(120)


def test_ctrl_c_leaves_nothing(spark, estimator, inspector, background):
    def interrupt():
        try:
            wait_until(lambda: len(inspector.programs("trainer")) == 2, "the trainers", 120)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    interrupting = background(interrupt)
    with pytest.raises(KeyboardInterrupt):
        estimator(maxIter=FOREVER).fit()
    interrupting.result()
    assert inspector.programs("scheduler") == []


def test_every_row_is_held_by_two_tasks(spark, estimator, inspector, background):
    fitting = background(estimator(workers=4, shares=2, maxIter=FOREVER).fit)
    inspector.await_status(fitting, lambda status: status["workers"] == 4)
    held = [entries(path) for path in inspector.staged() if path.name == "staged-0"]
    assert len(inspector.programs("server")) == EXECUTORS
    spark.sparkContext.cancelAllJobs()
    assert [len(share) for share in held] == [RECORDS // 2] * 4
    rows = [value for _, value in entries("train_lmdb")]
    assert sorted(value for share in held for _, value in share) == sorted(rows * 2)
    assert "cancelled" in str(fitting.exception(120))


def test_a_lost_share_is_waited_for(spark, unsourced, inspector, background):
    """Each task has the rows of one label and nobody else has, so a lost one pauses the job."""
    rows = spark.range(0, 64, 1, 2).selectExpr(
        "id % 2 as label", "transform(sequence(0, 35), i -> if(i % 2 = id % 2, 250, 0)) as data"
    )
    fitting = background(unsourced.setParams(workers=2, shares=2, maxIter=4000).fit, rows)
    inspector.await_status(fitting, is_under_way)
    held = [entries(path) for path in inspector.staged()]
    assert [len(share) for share in held] == [32, 32]
    assert len({key for share in held for key, _ in share}) == 64
    os.kill(min(inspector.executors().values()), signal.SIGKILL)
    paused = inspector.await_status(fitting, lambda status: status["workers"] == 0)
    assert paused["iteration"] < 4000
    model = fitting.result(300)
    assert model.summary["iterations"] == 4000
    assert model.test(rows)["accuracy"] == 1


def test_with_every_server_lost_it_goes_back_to_a_snapshot(
    spark, job, estimator, inspector, background, capsys
):
    lone = estimator(workers=1, maxIter=FOREVER, overrides={"snapshot": 2000}, output="kept")
    fitting = background(lone.setFlags(["--threads=1", "--checkpoint-interval=1"]).fit)
    first = job.folder / "kept/small_iter_2000.solverstate"
    inspector.await_status(fitting, lambda now: now["checkpoint"] and first.exists())
    (worker,) = inspector.programs("worker")
    os.kill(parent_of(worker), signal.SIGKILL)
    inspector.await_status(fitting, lambda now: now["iteration"], job=2)
    resumed = re.search(r"was lost; going back to small_iter_(\d+)", capsys.readouterr().err)
    later = int(resumed[1]) + 2000
    name = f"small_iter_{later}.caffemodel"
    wait_until((job.folder / "kept" / name).exists, "the next snapshot", 120)
    spark.sparkContext.cancelAllJobs()
    assert "cancelled" in str(fitting.exception(120))
    job.train(f"--max-iter={later}")
    np.testing.assert_equal(*(read_model(job.folder / side / name) for side in ("kept", "out")))


def test_an_executor_lost_for_good_changes_no_bit(
    spark, job, estimator, inspector, background, capsys
):
    job.train("--consistency=sync", "--workers=2", "--max-iter=3000")
    fitting = background(estimator(consistency="sync", maxIter=3000).fit)
    inspector.await_status(fitting, is_under_way)
    name, pid = min(inspector.executors().items())
    cluster = spark.sparkContext._jsc.sc()
    try:
        os.kill(pid, signal.SIGSTOP)
        assert cluster.killExecutor(name)  # so that none takes its place
        os.kill(pid, signal.SIGKILL)
        model = fitting.result(300)
        assert len(inspector.executors()) == EXECUTORS - 1
    finally:
        cluster.requestExecutors(1)
    assert_same_weights(model, job.folder / "out/small_iter_3000.caffemodel")
    assert "its replicas carry on" in capsys.readouterr().err
