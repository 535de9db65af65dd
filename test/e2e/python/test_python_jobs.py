"""monsoon.Cluster, and train, test and features as functions."""

import os
import signal

import numpy as np
import pytest
from harness import wait_until
from package import assert_nothing_is_left, ps, running
from training import FOREVER, RECORDS, read_model

DEPLOY = """
layer { name: "in" type: "Input" top: "hidden" input_param { shape { dim: 2 dim: 16 } } }
layer {
  name: "score" type: "InnerProduct" bottom: "hidden" top: "all/score"
  inner_product_param { num_output: 3 }
}
"""


def test_train_test_and_features_return_values(job, monkeypatch, capsys):
    monkeypatch.chdir(job.folder)
    trained = ps.train("solver.prototxt", max_iter=60, set={"base_lr": 0.02}, output="a b")
    assert trained.iterations == 60
    assert trained.test["accuracy"] > 0.9
    assert "rate 0.02" in capsys.readouterr().err
    scores = ps.test("net.prototxt", trained.model, iterations=12)
    assert scores == pytest.approx(trained.test)

    blobs = ps.features("net.prototxt", trained.model, ["hidden", "score"])
    assert blobs["hidden"].shape == (RECORDS, 16)
    weights, bias = read_model(trained.model)["score"]
    expected = blobs["hidden"] @ weights.reshape(3, 16).T + bias
    np.testing.assert_allclose(blobs["score"], expected, atol=1e-4)

    deploy = job.monsoon.write("deploy.prototxt", DEPLOY)
    rows = np.asfortranarray(blobs["hidden"][:5], np.float64)
    fed = ps.features(deploy, trained.model, "all/score", input={"hidden": rows}, output="kept")
    np.testing.assert_allclose(fed["all/score"], expected[:5], atol=1e-4)
    assert (job.folder / "kept" / "all_score.npy").exists()


def test_failures_carry_their_cause(job, monkeypatch):
    monkeypatch.chdir(job.folder)
    with pytest.raises(ps.MonsoonError, match=r"absent\.prototxt"):
        ps.train("absent.prototxt", quiet=True)
    with pytest.raises(ps.UsageError, match="wokers"):
        ps.train("solver.prototxt", wokers=2, quiet=True)
    with pytest.raises(TypeError, match=r'"data" has <U1'):
        ps.features("net.prototxt", "weights", "score", input={"data": ["a"]})
    with pytest.raises(ps.MonsoonError, match=r"absent\.json"):
        ps.Cluster("absent.json").jobs()
    with pytest.raises(ValueError, match="not a job's id"):
        ps.Cluster("absent.json").status("--help")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_training_leaves_a_snapshot_and_no_process(job, number):
    script = f"""
        import monsoon
        monsoon.train("solver.prototxt", max_iter={FOREVER}, output="out", threads=1)
    """
    with running(job.folder, script) as process:
        assert any("Iteration" in line for line in process.stderr)
        os.killpg(process.pid, number)
        log = process.stderr.read()
        assert process.wait() == -number
    assert log.endswith("KeyboardInterrupt\n") == (number == signal.SIGINT)
    assert_nothing_is_left(job.folder)
    assert job.summary()["stopped"]


def test_cluster_submits_watches_and_cancels(cluster, monkeypatch):
    cluster.start(slots=2)
    monkeypatch.chdir(cluster.job.folder)
    remote = ps.Cluster(cluster.file)
    assert sorted(node.role for node in remote.nodes()) == ["scheduler", "server", "worker"]

    script = 'echo "$1 $WORD $MONSOON_RANK"; echo kept > "result-$MONSOON_RANK"'
    command = ["sh", "-c", script, "sh", "--a $b"]
    job = remote.submit(command, workers=2, env={"WORD": "x=y"}, name="two words")
    said = {(line.task, line.text) for line in remote.logs(job, follow=True)}
    assert {(0, "--a $b x=y 0"), (1, "--a $b x=y 1")} <= said
    assert remote.wait(job).name == "two words"
    assert [line.text for line in remote.logs(job, task=1)] == ["--a $b x=y 1"]
    [path] = remote.fetch(job, "got", only="*result-1")
    assert path.read_text() == "kept\n"

    failing = remote.submit(["sh", "-c", "echo no such luck >&2; exit 3"])
    assert "no such luck" in [line.text for line in remote.logs(failing, follow=True)]
    with pytest.raises(ps.JobError, match="no such luck") as caught:
        remote.wait(failing)
    assert caught.value.status.state == "failed"

    endless = remote.submit(solver="solver.prototxt", max_iter=FOREVER, workers=(1, 2), threads=1)
    assert any(status.iteration > 0 for status in remote.watch(endless, interval=0.05))
    with pytest.raises(TimeoutError, match="running"):
        remote.wait(endless, timeout=0)
    assert [status.id for status in remote.jobs(state="running")] == [endless]
    assert remote.save(endless).fields["saved_iteration"] > 0
    remote.cancel(endless)
    with pytest.raises(ps.ClusterError, match="was cancelled"):
        remote.wait(endless)
    assert remote.wait(remote.resubmit(endless, max_iter=5)).iteration == 5


def test_ctrl_c_ends_a_wait_but_not_the_job(cluster):
    cluster.start(servers=0)
    script = f"""
        import monsoon
        cluster = monsoon.Cluster("{cluster.file}")
        for line in cluster.logs(cluster.submit(["sh", "-c", "echo up; sleep 999"]), follow=True):
            print(line.text)
    """
    with running(cluster.job.folder, script) as process:
        assert "up\n" in process.stdout
        wait_until(lambda: cluster.ask("status", 1)["state"] == "running", "the job")
        os.killpg(process.pid, signal.SIGINT)
        assert process.stderr.read().endswith("KeyboardInterrupt\n")
    assert_nothing_is_left(cluster.job.folder)
    assert cluster.ask("status", 1)["state"] == "running"
