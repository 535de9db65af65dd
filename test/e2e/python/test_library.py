"""libmonsoon, through the C programs in test/library."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest
from harness import BUILD, PROGRAM, ROOT, wait_until
from local_runs import Run

PROGRAMS = BUILD / "test" / "library"
SCENES = PROGRAMS / "scenes"
MODES = pytest.mark.parametrize("mode", ["--plain-async", "--consistency=sync"])


def stage(folder, scene, *flags, **options):
    return Run(folder, PROGRAM, "run", *flags, "--", SCENES, scene, **options)


def play(folder, scene, *flags, workers=1):
    with stage(folder, scene, f"--workers={workers}", *flags) as run:
        assert sorted(run.wait().splitlines()) == [f"rank {r} is through" for r in range(workers)]
        return run.err


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def status_of(run):
    for file in run.temporary.glob("*/cluster.json"):
        for job in json.loads(output_of(PROGRAM, "jobs", "--json", f"--cluster={file}")):
            return job
    return {}


def test_it_exports_exactly_what_the_header_declares():
    header = (ROOT / "client" / "monsoon.h").read_text()
    declared = re.findall(r"^MONSOON_API [^(]*?(\w+)\(", header, re.MULTILINE)
    symbols = output_of("nm", "-D", "--defined-only", BUILD / "libmonsoon.so").splitlines()
    assert sorted(line.split()[-1] for line in symbols) == sorted(declared)
    assert all(name.startswith("monsoon_") for name in declared)


def test_it_has_a_soname_and_needs_nothing_of_the_engine():
    dynamic = output_of("readelf", "-d", BUILD / "libmonsoon.so")
    assert "soname: [libmonsoon.so.0]" in dynamic
    assert not re.search("dnnl|omp|hdf5|curl|lmdb", "".join(re.findall("NEEDED.*", dynamic)))


@MODES
@pytest.mark.parametrize("scene", ["mistakes", "skips", "stores", "saves", "looks_ahead"])
def test_one_task(tmp_path, scene, mode):
    assert play(tmp_path, scene, mode, "--servers=2").count("\n") == 1  # the dashboard's address


@MODES
def test_rows_are_summed_exported_and_imported(tmp_path, mode):
    play(tmp_path, "rows", mode, "--servers=2", "--transport=tcp")
    ids, values = np.load(tmp_path / "t.ids.npy"), np.load(tmp_path / "t.values.npy")
    table = dict(zip(ids.tolist(), values.tolist(), strict=True))
    assert table == {2**64 - 1: [7, 19], 3: [0, -1], 0: [-1, -1]}
    play(tmp_path, "rows", mode)


@MODES
def test_uneven_batches_add_up_exactly_and_start_from_rank_0(tmp_path, mode):
    play(tmp_path, "uneven", mode, "--servers=2", workers=3)


def test_a_paused_rank_holds_nobody_back_and_loses_nothing(tmp_path):
    play(tmp_path, "pauses", "--plain-async", workers=2)


def test_a_gradient_that_is_too_stale_is_dropped(tmp_path):
    play(tmp_path, "is_too_stale", "--plain-async", "--staleness=2", workers=2)


@MODES
def test_a_killed_rank_hangs_nobody_and_its_replacement_joins(tmp_path, mode):
    assert "Task 1 was killed" in play(tmp_path, "outlives_a_rank", mode, workers=2)


@pytest.mark.parametrize(
    ("replicas", "note"), [(1, "with all their steps"), (2, "replicas carry on")]
)
def test_own_data_outlasts_a_server(tmp_path, replicas, note):
    flags = ["--workers=2", "--servers=2", f"--replicas={replicas}", "--consistency=sync"]
    with stage(tmp_path, "outlasts_a_server", *flags) as run:
        run.await_file("saved")
        os.kill(run.processes("server")[0], signal.SIGKILL)
        run.await_file("recovered")
        (tmp_path / "enough").touch()
        run.wait()
        assert note in run.err


def test_a_tensor_is_saved_and_restored_exactly(tmp_path):
    """MEBIBYTES=3072 in the environment makes it a large one."""
    with stage(tmp_path, "is_restored", "--checkpoint-interval=3600") as run:
        run.await_file("saved")
        os.kill(*run.processes("server"), signal.SIGKILL)
        (tmp_path / "killed").touch()
        run.wait()
        assert "with all their steps" in run.err


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_final_model_outlasts_a_server(tmp_path, replicas):
    with stage(tmp_path, "reads_after_the_end", f"--replicas={replicas}") as run:
        run.until(lambda: status_of(run).get("replicas") == replicas, "the replicas")
        (tmp_path / "begin").touch()
        run.await_file("ended")
        os.kill(run.processes("server")[0], signal.SIGKILL)
        (tmp_path / "killed").touch()
        assert run.wait().splitlines()[0] == "read"


def test_models_that_differ_are_an_error_in_every_task(tmp_path):
    with stage(tmp_path, "differs", "--workers=2") as run:
        told = [line for line in run.wait(1).splitlines() if "through" not in line]
        assert len(told) == 2
        for line in [*told, run.err.splitlines()[-1]]:
            assert "fc.weight with shape 2 x 3" in line
            assert "fc.weight with shape 3 x 2" in line


def test_a_task_that_crashes_is_not_run_for_ever(tmp_path):
    with stage(tmp_path, "crashes") as run:
        run.wait(128 + signal.SIGUSR1)
        assert "was killed by signal" in run.err.splitlines()[-1]


def test_a_closed_session_may_be_silent_even_through_a_restart(cluster):
    cluster.start(slots=2, timeout_s=2)
    job = cluster.submit_script(f'cd "$HERE" && exec {SCENES} closes_early', "--workers=2")
    folder = cluster.job.folder
    cluster.until(lambda: len(list(folder.glob("closed ?"))) == 2, "both to close")
    cluster.scheduler.restart()
    # A worker that is found to be silent shows that a whole timeout has passed.
    witness = cluster.add_worker()
    cluster.await_nodes()
    witness.send(signal.SIGSTOP)
    cluster.until(lambda: cluster.node(witness).get("state", "dead") == "dead", "a timeout")
    (folder / "enough").touch()
    assert job.wait()["state"] == "succeeded"


def test_a_silent_scheduler_becomes_an_error(tmp_path):
    with stage(tmp_path, "trains_for_ever", env={"MONSOON_PATIENCE": "1"}) as run:
        run.await_file("training")
        (scheduler,) = run.processes("scheduler")
        os.kill(scheduler, signal.SIGSTOP)
        try:
            run.await_file("lost")
        finally:
            os.kill(scheduler, signal.SIGCONT)
        assert re.match(r"the cluster is lost: the scheduler at \S+ has not answered", run.wait())


def test_embedded_clusters_coexist_in_silence_and_end_with_their_sessions(tmp_path):
    with Run(tmp_path, SCENES, "embeds_twice") as run:
        assert (run.wait(), run.err, run.processes()) == ("rank 0 is through\n", "", [])


def test_an_embedded_cluster_ends_with_its_process(tmp_path):
    with Run(tmp_path, SCENES, "trains_for_ever") as run:
        run.await_file("training")
        assert run.processes("server")
        run.process.kill()
        wait_until(lambda: not run.processes(), "the cluster to end")


def test_the_loss_of_an_embedded_cluster_is_an_error(tmp_path):
    with Run(tmp_path, SCENES, "trains_for_ever") as run:
        run.await_file("training")
        os.kill(*run.processes("run"), signal.SIGKILL)
        assert "the embedded monsoon has ended" in run.wait()


@pytest.mark.slow
def test_running_out_of_memory_is_an_error(tmp_path):
    # A session that has run out of memory leaks its bookkeeping, which may be half changed.
    with Run(tmp_path, PROGRAMS / "starved", env={"LSAN_OPTIONS": "detect_leaks=0"}) as run:
        assert int(run.wait()) >= 5
        assert run.err == ""


def logistic_weights(folder):
    ids, values = np.load(folder / "weights.ids.npy"), np.load(folder / "weights.values.npy")
    return np.sort(ids), values[np.argsort(ids), 0]


def test_logistic_regression_learns_with_no_cluster_at_hand(tmp_path):
    with Run(tmp_path, PROGRAMS / "logistic") as run:
        assert float(run.wait().removeprefix("accuracy ")) > 0.92
    ids, weights = logistic_weights(tmp_path)
    assert len(ids) == 8 * 2000
    assert np.corrcoef(weights, ids % np.uint64(201))[0, 1] > 0.95


@pytest.mark.slow
def test_logistic_regression_gives_the_same_bits_through_kills(tmp_path):
    command = [PROGRAM, "run", "--workers=2", "--consistency=sync"]
    example = ["--", PROGRAMS / "logistic", 600]
    with Run(tmp_path, *command, *example) as run:
        calm = run.wait(), logistic_weights(tmp_path)
    with Run(tmp_path, *command, "--servers=2", "--replicas=2", *example) as run:
        run.until(lambda: status_of(run).get("replicas") == 2, "the replicas")
        run.until(lambda: status_of(run)["iteration"] > 0, "training")
        tasks = run.processes(str(PROGRAMS / "logistic"))
        os.kill(tasks[0], signal.SIGKILL)
        os.kill(run.processes("server")[0], signal.SIGKILL)
        assert set(run.wait().splitlines()) == set(calm[0].splitlines())
        assert "was killed" in run.err
        assert "replicas carry on" in run.err
    np.testing.assert_array_equal(logistic_weights(tmp_path)[1], calm[1][1])
