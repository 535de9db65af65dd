"""`test` and `features` on a standing cluster, alone and at the end of a training job."""

import json
import os
import signal

import numpy as np
import pytest
from cluster import Submitted
from training import Run

TRAINED = ["--model=net.prototxt", "--weights=out/small_iter_40.caffemodel", "--threads=1"]
FEATURES = ["features", *TRAINED, "--blobs=score,label", "--format=csv"]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("workers", ["1", "3", "2:9"])
def test_submitted_runs_give_what_local_ones_do(cluster, job, workers):
    job.train()
    cluster.start(servers=0, workers=2, slots=2)
    for command in (FEATURES, ["test", *TRAINED, "--iterations=7"]):
        job.monsoon.run(*command, "--output=here")
        cluster.run("submit", *command, "--output=there", "--workers", workers, "--wait")
    assert files(job.folder / "there") == files(job.folder / "here")
    assert "accuracy = " in cluster.run("logs", 2).stdout


def test_arrays_are_shipped_and_kept_for_a_resubmission(cluster, job):
    net = job.monsoon.write(
        "deploy.prototxt",
        """input: "x" input_shape { dim: 4 dim: 3 }
           layer { name: "y" type: "AbsVal" bottom: "x" top: "y" }""",
    )
    x = np.random.default_rng(0).normal(size=(11, 3)).astype(np.float32)
    np.save(job.folder / "x.npy", x)
    cluster.start(servers=0, slots=2)
    flags = ["--model", net, "--input=x=x.npy", "--blobs=x", "--workers=2", "--wait"]
    cluster.run("submit", "features", *flags)
    net.unlink()
    (job.folder / "x.npy").unlink()
    cluster.run("resubmit", 1, "--blobs=y", "--output=again", "--wait")
    np.testing.assert_array_equal(np.load(job.folder / "again" / "y.npy"), abs(x))


def test_a_killed_share_and_scheduler_change_nothing(cluster, job):
    job.train()
    cluster.start(servers=0, slots=2)
    command = [*FEATURES, "--iterations=10000"]
    job.monsoon.run(*command, "--output=here")
    run = Submitted(cluster, cluster.run("submit", *command, "--workers=2").stdout)
    worker = Run(cluster.workers[0].process, None)
    share = cluster.until(lambda: worker.descendants().get("features"), "a share")[0]
    os.kill(share, signal.SIGKILL)
    cluster.scheduler.restart()
    cluster.run("wait", run.id)
    cluster.run("fetch", run.id, "--output=there")
    assert files(job.folder / "there") == files(job.folder / "here")


def test_training_ends_with_a_test_and_features(cluster, job):
    cluster.start(slots=2)
    ends = ["--then-test", "--then-features=score", "--then-format=jsonl"]
    cluster.run("submit", *job.arguments(["--workers=2", *ends, "--wait"], "out"))
    scores = json.loads((job.folder / "out" / "test.json").read_text())["test"]
    assert scores == pytest.approx(job.summary()["test"])
    job.monsoon.run("features", *TRAINED, "--blobs=score", "--format=jsonl", "--output=here")
    assert files(job.folder / "here").items() <= files(job.folder / "out").items()

    (job.folder / "net.prototxt").unlink()
    cluster.run("resubmit", 1, "--then-iterations=2", "--output=again", "--wait")
    assert len((job.folder / "again" / "score.jsonl").read_text().splitlines()) == 16


def test_mistakes_show_before_the_job_is_queued(cluster, job):
    cluster.start()

    def refusal(*arguments, status=1):
        return cluster.run("submit", *arguments, status=status).stderr.splitlines()[-1]

    assert 'did you mean "score"' in refusal(*job.arguments(["--then-features=scroe"], "out"))
    assert "need --then-test" in refusal(*job.arguments(["--then-format=csv"], "out"), status=2)
    assert "--weights is required" in refusal("test", "--model=net.prototxt", status=2)
    assert "small_iter_40.caffemodel" in refusal(*FEATURES)
    assert cluster.ask("jobs") == []
