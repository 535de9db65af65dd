"""Mistakes, divergence, and the ways in which `monsoon train` can be ended."""

import contextlib
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from harness import wait_until
from training import BATCH, CLASSES, is_alive, read_model, write_database


def refusal(job, *flags, **options):
    """The only line of a run that fails before it trains."""
    (line,) = job.fails(*flags, **options)
    assert not list(job.folder.glob("out/*"))
    return line


def line_of(job, name, text):
    return (job.folder / name).read_text().partition(text)[0].count("\n") + 1


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("solver.prototxt", "momentum:", "momentun:", "momentun"),
        ("solver.prototxt", "base_lr: 0.01", "base_lr: fast", "base_lr"),
        ("solver.prototxt", '"fixed"', '"fixd"', 'did you mean "fixed"'),
        ("solver.prototxt", '"net.prototxt"', '"absent.prototxt"', "absent.prototxt"),
        ("net.prototxt", '"ReLU"', '"Relu"', 'layer "relu"'),
        ("net.prototxt", 'bottom: "conv"', 'bottom: "cnov"', 'layer "hidden"'),
        ("net.prototxt", "kernel_size: 3", "kernel_size: 7", 'layer "conv"'),
    ],
)
def test_a_wrong_prototxt_is_named_with_its_line(job, name, old, new, cause):
    job.edit(name, old, new)
    line = refusal(job)
    assert cause in line
    # A mistake in a layer may be shown where the layer begins.
    assert 0 <= line_of(job, name, new) - int(re.search(rf"{name}:(\d+)", line)[1]) <= 2


@pytest.mark.parametrize("database", ["train_lmdb", "test_lmdb"])
def test_a_missing_database_is_named(job, database):
    (job.folder / database).rename(job.folder / "elsewhere")
    assert database in refusal(job)


@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
@pytest.mark.parametrize("database", ["train_lmdb", "test_lmdb"])
def test_a_truncated_database_is_named(job, database, kept):
    file = job.folder / database / "data.mdb"
    os.truncate(file, int(file.stat().st_size * kept))
    assert database in refusal(job)


def test_labels_that_the_net_cannot_score_are_found_before_training(job):
    job.edit("net.prototxt", f"num_output: {CLASSES}", f"num_output: {CLASSES - 1}")
    line = refusal(job)
    assert 'layer "loss"' in line
    assert f"label {CLASSES - 1}" in line


@pytest.mark.parametrize("cluster", [[], ["--workers=3"], ["--workers=3", "--consistency=sync"]])
def test_a_bad_label_deep_in_the_database_stops_the_job(job, cluster):
    labels = np.arange(9000) % CLASSES  # more than are checked before training
    labels[8321] = 77
    write_database(job.monsoon, "deep_lmdb", labels)
    job.edit("net.prototxt", "train_lmdb", "deep_lmdb")
    lines = job.fails(*cluster, "--max-iter", len(labels) // BATCH)
    assert 'layer "loss"' in lines[-1]
    assert "label 77" in lines[-1]
    assert sum("label 77" in line for line in lines) == 1
    state = lines[-1].partition("resume with --snapshot ")[2]
    assert (job.folder / state).is_file()
    if cluster == ["--workers=3"]:
        return
    labels[8321] = 1
    write_database(job.monsoon, "mended_lmdb", labels)
    job.edit("net.prototxt", "deep_lmdb", "mended_lmdb")
    flags = [*cluster, "--max-iter", int(re.search(r"_iter_(\d+)", state)[1]) + 3]
    resumed = job.trained_bytes(*flags, "--snapshot", state, output="resumed")
    assert resumed == job.trained_bytes(*flags, output="whole")


def test_a_bad_record_in_the_test_set_leaves_a_snapshot(job):
    write_database(job.monsoon, "deep_lmdb", np.append(np.zeros(8199, int), 77))
    job.edit("net.prototxt", "test_lmdb", "deep_lmdb")
    line = job.fails("--set=test_interval=7", f"--set=test_iter={8200 // BATCH + 1}")[-1]
    assert "label 77" in line
    assert line.endswith("--snapshot out/small_iter_7.solverstate")
    assert (job.folder / "out/small_iter_7.caffemodel").is_file()


# Root may write anywhere that permissions forbid, but not here.
@pytest.mark.parametrize("output", ["solver.prototxt", "solver.prototxt/below", "/proc"])
def test_an_unwritable_output_folder_is_named(job, output):
    assert output in refusal(job, output=output)


def test_weights_and_states_in_each_others_place_are_refused(job):
    job.train(output="first")
    stem = "first/small_iter_40"
    assert "--snapshot" in refusal(job, f"--weights={stem}.solverstate")
    assert "--weights" in refusal(job, f"--snapshot={stem}.caffemodel")
    assert "past max_iter" in refusal(job, f"--snapshot={stem}.solverstate", "--max-iter=10")
    job.edit("net.prototxt", "num_output: 16", "num_output: 17")
    assert '"hidden"' in refusal(job, f"--weights={stem}.caffemodel")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--workers=0"], "--workers"),
        (["--servers=many"], "--servers"),
        (["--wokers=2"], "--workers"),
        (["--consistency=eventual"], "sync"),
        (["--codec=zip"], "bf16"),
        (["--max-iter=-1"], "--max-iter"),
        (["--staleness"], "--staleness"),
        (["--consistency=sync", "--staleness=1"], "--staleness"),
        (["--consistency=sync", "--plain-async"], "--plain-async"),
        (["--weights=a", "--snapshot=b"], "not both"),
        (["stray"], "stray"),
    ],
)
def test_wrong_usage_has_status_2(job, flags, cause):
    assert cause in job.fails(*flags, status=2)[-1]


def test_the_solver_is_required(monsoon):
    assert "--solver" in monsoon.fails("train", status=2)


@pytest.mark.parametrize(
    "cluster", [[], ["--workers=3", "--plain-async"], ["--workers=3", "--consistency=sync"]]
)
def test_divergence_stops_the_job_and_spoils_no_snapshot(job, cluster):
    lines = job.fails(*cluster, "--set=base_lr=1e4", "--set=snapshot=1", "--max-iter=1000")
    assert re.search(r"training diverged (at|by) iteration \d+", lines[-1])
    models = list(job.folder.glob("out/*.caffemodel"))
    assert models
    for model in models:
        assert all(np.isfinite(blobs[0]).all() for blobs in read_model(model).values())


@pytest.mark.parametrize("codec", ["f32", "bf16", "int8"])
def test_an_infinite_gradient_under_a_finite_loss_is_refused(job, codec):
    """Zero weights give a loss of log 3, and a gradient that the huge input overflows."""
    job.edit("net.prototxt", "scale: 0.004", "scale: 1e36")
    job.edit("net.prototxt", 'bottom: "hidden" top: "score"', 'bottom: "data" top: "score"')
    job.edit("net.prototxt", 'type: "xavier"', 'type: "constant"')
    job.edit("net.prototxt", 'top: "loss"', 'top: "loss" loss_weight: 1000')
    line = job.fails("--codec", codec, "--set=snapshot=1")[-1]
    assert 'diverged at iteration 0: the gradient of layer "score"' in line
    assert not list(job.folder.glob("out/*"))


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGINT, ["--shuffle"]),
        (signal.SIGINT, ["--set=type=Adam", "--workers=2", "--consistency=sync"]),
        (signal.SIGTERM, ["--servers=2"]),
    ],
)
def test_ctrl_c_writes_a_snapshot_that_resumes_exactly(job, number, flags):
    with job.running(*flags, output="stopped") as run:
        run.wait_for_iteration(100)
        family = [pid for pids in run.descendants().values() for pid in pids]
        printed = run.interrupt(number)
    assert not any(map(is_alive, family))
    assert not any(job.temporary.iterdir())
    summary = job.summary("stopped")
    assert summary["stopped"]
    assert f"Resume with --snapshot {summary['state']}\n" in printed

    flags = [*flags, "--max-iter", summary["iterations"] + 30]
    resumed = job.trained_bytes(*flags, "--snapshot", summary["state"], output="resumed")
    assert resumed == job.trained_bytes(*flags)


def test_async_workers_stop_and_resume(job):
    with job.running("--workers=3") as run:
        run.wait_for_iteration(300)
        run.interrupt()
    stopped = job.summary()
    job.train(
        "--workers=3", "--snapshot", stopped["state"], "--max-iter", stopped["iterations"] + 9
    )
    assert job.summary()["samples"] == 9 * BATCH
    assert job.summary()["test"]["accuracy"] == 1


def listening_sockets():
    """By the name that /proc gives a descriptor."""
    tables = [path for path in Path("/proc/net").glob("tcp*")]
    rows = [row.split() for table in tables for row in table.read_text().splitlines()[1:]]
    return {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}


def descriptors(pid):
    targets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(link))
    return targets


def shared_memory(pid):
    rows = [row.split() for row in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {row[5] for row in rows if row[1] == "rw-s"}


def test_kill_9_leaves_nothing_behind(job):
    with job.running("--workers=2", "--servers=2") as run:
        run.wait_for_iteration(100)
        commands = run.descendants()
        counts = {command: len(pids) for command, pids in commands.items()}
        assert counts == {"scheduler": 1, "server": 2, "worker": 1, "trainer": 2}
        family = [pid for pids in commands.values() for pid in pids]
        ports = listening_sockets() & set().union(*map(descriptors, family))
        segments = set().union(*map(shared_memory, family))
        assert len(ports) >= 3
        assert segments
        assert any(job.temporary.iterdir())
        run.process.kill()

    wait_until(lambda: not any(map(is_alive, family)), "the children to end")
    wait_until(lambda: not ports & listening_sockets(), "the ports to close")
    assert not any(job.temporary.iterdir())
    # Memory without a name goes with its last process.
    assert not [name for name in segments if name.startswith("/SYSV") or Path(name).exists()]


def kill_a_task(run):
    run.wait_for_iteration(run.iteration() + 100)
    reported = run.log().count("its work goes to others")
    os.kill(run.descendants()["trainer"][0], signal.SIGKILL)
    run.wait_for(lambda: run.log().count("its work goes to others") > reported, "the report")
    run.wait_for_iteration(run.iteration() + 100)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_killed_tasks_do_not_change_a_sync_result(job, transport):
    flags = ["--consistency=sync", "--workers=3", "--servers=2", "--set=clip_gradients=0.01"]
    with job.running(*flags, "--transport", transport, output="hurt") as run:
        kill_a_task(run)
        kill_a_task(run)
        run.interrupt()
    undisturbed = job.trained_bytes(*flags, "--max-iter", job.summary("hurt")["iterations"])
    assert job.model("hurt").read_bytes() == undisturbed


def test_an_async_job_outlives_a_killed_task(job):
    with job.running("--workers=3") as run:
        kill_a_task(run)
        run.wait_for(lambda: len(run.descendants()["trainer"]) == 3, "a replacement")
        run.interrupt()
    summary = job.summary()
    assert summary["samples"] == summary["iterations"] * BATCH
