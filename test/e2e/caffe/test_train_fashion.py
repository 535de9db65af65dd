"""The example nets on Fashion-MNIST, with several asynchronous workers."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from harness import BUILD, FASHION, ROOT, Monsoon
from training import read_model

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    """The program, in a folder with the two databases."""
    monsoon = Monsoon(tmp_path_factory.mktemp("fashion"))
    for prefix, name in (("train", "fashion_train_lmdb"), ("t10k", "fashion_test_lmdb")):
        files = (FASHION / f"{prefix}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
        monsoon.run("convert", "idx", *files, name)
    return monsoon


def train(monsoon, name, *flags):
    solver = EXAMPLES / name / f"{name}_solver.prototxt"
    monsoon.run("train", "--solver", solver, "--output=out", "--servers=2", *flags, timeout=900)
    return json.loads((monsoon.folder / "out" / "summary.json").read_text())


def test_lenet_learns_in_a_short_run(fashion):
    summary = train(fashion, "lenet", "--workers=4", "--max-iter=300", "--set=test_iter=20")
    assert summary["test"]["accuracy"] > 0.72
    assert summary["staleness"]["mean"] > 1


@pytest.mark.slow
def test_lenet_converges_with_eight_workers_and_its_own_solver(fashion):
    summary = train(fashion, "lenet", "--workers=8")
    assert summary["test"]["accuracy"] >= 0.886
    assert summary["staleness"]["mean"] >= 2


@pytest.mark.slow
def test_the_examples_run_as_their_page_says(tmp_path):
    # The rest have tests beside their own libraries'.
    caffe_part, _ = (EXAMPLES / "README.md").read_text().split("## Your own model")
    *blocks, resnet = re.findall(r"```sh\n(.*?)```", caffe_part, re.DOTALL)
    script = "".join(blocks) + resnet.strip() + " --max-iter 2 --set test_iter=1"
    env = {**os.environ, "examples": str(EXAMPLES), "PATH": f"{BUILD}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, check=True, timeout=900)

    lenet, tuned = (
        json.loads((tmp_path / name / "summary.json").read_text())
        for name in ("lenet", "finetuned")
    )
    assert tuned["test"]["accuracy"] > 0.87
    before, after = (read_model(tmp_path / each["model"]) for each in (lenet, tuned))
    np.testing.assert_array_equal(before["c2"][0], after["c2"][0])
    answers = np.loadtxt(
        tmp_path / "answers/probabilities.csv", delimiter=",", skiprows=1, usecols=range(1, 11)
    )
    is_right = answers.argmax(1) == np.load(tmp_path / "features/label.npy")
    assert is_right.mean() == pytest.approx(lenet["test"]["accuracy"], abs=2e-4)


@pytest.mark.slow
def test_resnet20_learns(fashion):
    summary = train(fashion, "resnet20", "--workers=2", "--max-iter=160", "--set=test_iter=10")
    assert summary["test"]["accuracy"] > 0.6
