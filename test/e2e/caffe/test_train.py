"""What `monsoon train` computes, writes and shows."""

import contextlib
import json
import os
import pty
import re
import termios

import numpy as np
import pytest
from training import BATCH, FOREVER, read_model

SYNC = ["--consistency=sync", "--workers=3"]


def names(folder):
    """TensorBoard's files have tests of their own."""
    return sorted(path.name for path in folder.iterdir() if "tfevents" not in path.name)


def weights(path):
    return np.concatenate([blob for blobs in read_model(path).values() for blob in blobs])


def scores_of_test_command(job, model, iterations=12):
    flags = ["--model=net.prototxt", "--weights", model, "--iterations", iterations, "--json"]
    return json.loads(job.monsoon.run("test", *flags).stdout)["test"]


def test_a_run_ends_with_a_model_and_a_summary(job):
    result = job.train("--max-iter=200", "--set=iter_size=2", "--servers=2")
    assert names(job.folder / "out") == [
        "small_iter_200.caffemodel",
        "small_iter_200.solverstate",
        "summary.json",
    ]
    summary = job.summary()
    assert (summary["iterations"], summary["samples"]) == (200, 200 * 2 * BATCH)
    assert summary["samples_per_second"] == pytest.approx(summary["samples"] / summary["seconds"])
    assert summary["staleness"] == {"mean": 0, "max": 0, "refused": 0}
    assert summary["test"]["accuracy"] == 1
    assert summary["test"] == pytest.approx(scores_of_test_command(job, job.model()), rel=1e-4)
    assert "Test accuracy = 1\n" in result.stdout
    assert "Model: out/small_iter_200.caffemodel\n" in result.stdout
    assert "Iteration 100: loss" in result.stderr
    assert not any(job.temporary.iterdir())


def test_without_output_the_snapshot_prefix_says_where(job):
    job.monsoon.run("train", "-solver", "solver.prototxt")
    assert job.model("snapshots") == job.folder / "snapshots" / "small_iter_40.caffemodel"
    assert job.model("snapshots").exists()


@pytest.mark.parametrize("cluster", [[], SYNC, ["--workers=3"]], ids=["one", "sync", "async"])
def test_tests_and_snapshots_fall_on_their_iterations(job, cluster):
    periods = ["--set=test_interval=10", "--set=snapshot=20", "--set=test_initialization=true"]
    log = job.train(*cluster, *periods, "--max-iter=45").stderr
    losses = dict(re.findall(r"Iteration (\d+): test accuracy \S+ loss (\S+)", log))
    assert list(losses) == ["0", "10", "20", "30", "40", "45"]
    models = [name for name in names(job.folder / "out") if name.endswith(".caffemodel")]
    assert models == [f"small_iter_{iteration}.caffemodel" for iteration in (20, 40, 45)]
    saved = scores_of_test_command(job, "out/small_iter_20.caffemodel")
    assert saved["loss"] == pytest.approx(float(losses["20"]), rel=1e-3)


def test_tests_and_snapshots_do_not_disturb_training(job):
    plain = job.trained_bytes()
    assert job.trained_bytes("--set=test_interval=7", "--set=snapshot=5", output="cut") == plain


def test_snapshot_after_train_can_be_turned_off(job):
    job.train("--set=snapshot_after_train=false")
    assert names(job.folder / "out") == ["summary.json"]
    assert job.summary()["model"] is None


def test_a_layer_of_the_test_net_alone_keeps_its_filler(job):
    probe = """layer {
      name: "probe" type: "InnerProduct" bottom: "hidden" top: "probe" include { phase: TEST }
      inner_product_param { num_output: 1 bias_filler { value: 7 } }
    }
    """
    job.edit("net.prototxt", 'layer { name: "loss"', probe + 'layer { name: "loss"')
    job.train()
    assert job.summary()["test"]["probe"] == [7] * BATCH
    assert list(read_model(job.model())) == ["conv", "hidden", "score"]


def test_test_compute_loss_shows_the_weighted_total(job):
    job.edit("net.prototxt", 'top: "loss"', 'top: "loss" loss_weight: 2')
    log = job.train("--set=test_compute_loss=true").stderr
    total = float(re.search(r"; total loss (\S+)", log)[1])
    assert total == pytest.approx(2 * job.summary()["test"]["loss"], rel=1e-3)


def test_fields_that_are_not_followed_are_named(job):
    fields = {
        "solver_mode": "GPU",
        "device_id": 1,
        "snapshot_format": "HDF5",
        "snapshot_diff": "true",
        "debug_info": "true",
        "layer_wise_reduce": "false",
    }
    log = job.train("--workers=2", *(f"--set={name}={value}" for name, value in fields.items()))
    assert re.findall(r"Ignoring (\w+): ", log.stderr) == list(fields)
    assert "Ignoring" not in job.train("--set=solver_mode=CPU").stderr


def test_fine_tuning_loads_by_name_and_spares_frozen_layers(job):
    job.train(output="first")
    before = read_model(job.model("first"))
    job.edit("net.prototxt", 'name: "score"', 'name: "new_score"')
    job.edit("net.prototxt", 'top: "conv"', 'top: "conv" param { lr_mult: 0 } param { lr_mult: 0 }')
    log = job.train("--weights", job.model("first"), "--max-iter=1").stderr
    after = read_model(job.model())
    assert "new_score" in log
    np.testing.assert_array_equal(after["conv"][0], before["conv"][0])
    assert 0 < np.abs(after["hidden"][0] - before["hidden"][0]).max() < 0.02
    assert np.abs(after["new_score"][0] - before["score"][0]).max() > 0.1


def test_the_seed_and_shuffle_decide_the_result(job):
    shuffled = job.trained_bytes("--shuffle")
    assert job.trained_bytes("--shuffle") == shuffled
    assert job.trained_bytes() != shuffled
    assert job.trained_bytes("--shuffle", "--set=random_seed=2") != shuffled


def test_a_drawn_seed_is_reported_and_repeats_the_run(job):
    drawn = job.trained_bytes(*SYNC, "--set=random_seed=")
    assert job.trained_bytes(*SYNC, f"--set=random_seed={job.summary()['seed']}") == drawn


@pytest.mark.parametrize(
    "cluster", [[], SYNC, [*SYNC, "--codec=int8"]], ids=["one", "sync", "codec"]
)
def test_tcp_gives_the_same_bytes_as_shared_memory(job, cluster):
    assert "over shared memory" in job.train(*cluster, "--servers=2", output="near").stderr
    assert "over TCP" in job.train(*cluster, "--servers=2", "--transport=tcp").stderr
    assert job.model().read_bytes() == job.model("near").read_bytes()


def test_sync_results_do_not_depend_on_the_servers(job):
    flags = [*SYNC, "--set=clip_gradients=0.5"]
    assert len({job.trained_bytes(*flags, "--servers", count) for count in (1, 2, 5)}) == 1


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("codec", ["bf16", "int8"])
def test_a_codec_rounds_the_gradients_and_no_more(job, codec, transport):
    job.train("--max-iter=0", output="start")
    job.train("--max-iter=5", output="exact")
    job.train("--max-iter=5", "--codec", codec, "--transport", transport, "--servers=2")
    start, exact, coded = (weights(job.model(name)) for name in ("start", "exact", "out"))
    assert 0 < np.linalg.norm(coded - exact) < 0.02 * np.linalg.norm(exact - start)


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ([], "momentum 0.9 per worker, rate warm-up over 100 iterations, gradients clipped at 1.5"),
        (["type=Adam"], "momentum 0.9 per worker, rate warm-up over 100 iterations (--plain"),
        (["type=RMSProp", "momentum=0", "base_lr=0.002"], "momentum 0.8 per worker, rate warm-up"),
        (["type=AdaDelta", "base_lr=1", "delta=1e-6"], "momentum 0.8 per worker, rate times 0.5,"),
    ],
    ids=["SGD", "Adam", "RMSProp", "AdaDelta"],
)
def test_async_workers_get_the_recipe_and_learn(job, settings, recipe):
    flags = [f"--set={setting}" for setting in settings]
    assert recipe in job.train("--workers=4", "--servers=2", "--max-iter=400", *flags).stderr
    summary = job.summary()
    assert (summary["iterations"], summary["samples"]) == (400, 400 * BATCH)
    assert 0 < summary["staleness"]["mean"] <= summary["staleness"]["max"] <= 32
    assert summary["test"]["accuracy"] == 1


def test_plain_async_takes_the_solvers_first_step(job):
    job.train("--max-iter=0", output="start")
    start = weights(job.model("start"))

    def first_step(*flags):
        log = job.train("--max-iter=1", *flags).stderr
        return weights(job.model()) - start, log

    alone, _ = first_step()
    plain, log = first_step("--workers=2", "--plain-async")
    assert "Plain async" in log
    np.testing.assert_array_equal(plain, alone)
    # Nesterov's 1.9, less what is held back of it, and the warm-up has 50 iterations to go.
    tempered, _ = first_step("--workers=2")
    np.testing.assert_allclose(tempered, alone * (1.9 - 0.81 / 4) / 50, atol=1e-7)


@pytest.mark.parametrize("bound", [0, 2])
def test_no_update_is_staler_than_the_bound(job, bound):
    job.train("--workers=6", "--servers=2", "--staleness", bound, "--max-iter=200")
    summary = job.summary()
    assert summary["staleness"]["max"] <= bound
    assert summary["staleness"]["refused"] > 0
    assert (summary["iterations"], summary["samples"]) == (200, 200 * BATCH)


PROGRESS = rf"iteration \d+/{FOREVER}  loss \S+  \d+ samples/s  [\dhms ]+ left"


def test_a_terminal_gets_a_bar(job):
    terminal, attached = pty.openpty()
    termios.tcsetwinsize(attached, (24, 120))
    os.set_blocking(terminal, False)
    shown = bytearray()

    def bars():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(terminal, 65536))
        return re.findall(rf"\r\[[= ]+\] {PROGRESS}\x1b\[K", shown.decode())

    with job.running(f"--set=display={FOREVER}", stderr=attached) as run:
        run.wait_for(lambda: len(set(bars())) > 1, "a bar that moves")
        run.interrupt()
    bars()
    assert b"\r\x1b[KSnapshot out/small_iter_" in shown
    assert shown.endswith(b"\n")
    os.close(terminal)
    os.close(attached)


def test_a_file_gets_plain_lines(job):
    with job.running() as run:
        run.wait_for(lambda: re.search(f"^{PROGRESS}$", run.log(), re.MULTILINE), "a line")
        run.interrupt()
    assert not re.search(b"[\r\x1b]", run.log_path.read_bytes())
