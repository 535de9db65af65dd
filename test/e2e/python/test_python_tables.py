"""monsoon.torch's embedding layers, and the recommender of examples/torch."""

import re
import subprocess

import numpy as np
import pytest
from harness import ROOT
from package import environment, run_checks, submit_command, torch_python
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


def test_a_late_load_leaves_the_job_one_whole_model(monsoon):
    run(monsoon.folder, f"--workers 1 --state state {ASYNC}", "restores_the_best", script=SCRIPT)
    monsoon.run("export", "model", "--state=state")
    assert np.load(monsoon.folder / "model" / "0.values.npy").item() == 8
    assert (monsoon.folder / "model" / "model.safetensors").read_bytes()[-4:] == np.float32(
        8
    ).tobytes()


def write_movielens(folder):
    """Made-up ratings, in the files of MovieLens 100K."""
    random = np.random.RandomState(0)
    users, movies = random.randint(1, 41, 3000), random.randint(1, 61, 3000)
    stars = 1 + users % 3 + movies % 3
    folder.mkdir()
    np.savetxt(folder / "u.data", np.c_[users, movies, stars, users * 0], "%d", "\t")
    flags = random.randint(2, size=(61, 19)).astype(str)
    lines = [
        f"{x}|Caf\xe9 {x} (1995)|01-Jan-1995||url|{'|'.join(flags[x])}\n" for x in range(1, 61)
    ]
    (folder / "u.item").write_text("".join(lines), "latin-1")


def test_the_recommender_is_trained_served_and_resumed(cluster, tmp_path):
    data, saves = tmp_path / "ml", tmp_path / "saves"
    example = [torch_python(), ROOT / "examples" / "torch" / "recommender.py"]
    write_movielens(data)

    def printed(*words):
        command, env = [*example, *map(str, words)], environment(tmp_path)
        return subprocess.check_output(command, env=env, text=True, timeout=600)

    def error(text):
        return float(re.search(r"held-out RMSE (\S+)", text)[1])

    cluster.start(servers=2)
    training = [*example, "train", data, "--epochs=2", f"--save={saves}"]
    job = submit_command(cluster, f"--workers=1 --servers=2 {SYNC}", training)
    job.wait()
    trained = error(cluster.run("logs", job.id, "--task=0").stdout)
    served = printed("serve", data, f"--cluster={cluster.file}", f"--job={job.id}", "--user=2")
    assert error(served) == trained
    assert int(re.search(r"Caf\xe9 (\d+)", served)[1]) % 3 == 2

    resumed = error(printed("train", data, "--epochs=4", f"--save={saves}"))
    assert resumed < trained < 0.8
    assert abs(resumed - error(printed("train", data, "--epochs=4", "--plain"))) <= 2e-4
