"""The test, features and describe commands."""

import json
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import CASES, ROOT

DEPLOY = """
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 4 dim: 3 } } }
layer { name: "relu" type: "ReLU" bottom: "x" top: "out/relu" }
layer { name: "prob" type: "Softmax" bottom: "x" top: "prob" }
"""
ACCURACY = CASES / "accuracy"
TRAINED = ["--model", ACCURACY / "net.prototxt", "--weights", ACCURACY / "initial.caffemodel"]


def deploy(monsoon, array, blobs="prob"):
    np.save(monsoon.folder / "x.npy", array)
    net = monsoon.write("deploy.prototxt", DEPLOY)
    return ["features", "--model", net, "--input", "x=x.npy", "--blobs", blobs, "--output", "out"]


@pytest.mark.parametrize("rows", [1, 8, 11])
def test_features_make_one_pass_over_an_array(monsoon, rows):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    monsoon.run(*deploy(monsoon, x, "out/relu,prob"))
    relu, prob = (np.load(monsoon.folder / "out" / name) for name in ("out_relu.npy", "prob.npy"))
    np.testing.assert_array_equal(relu, np.maximum(x, 0).astype(np.float32))
    np.testing.assert_allclose(prob, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_features_refuse_what_does_not_fit(monsoon):
    assert "has shape 4x2" in monsoon.fails(*deploy(monsoon, np.zeros((4, 2))))
    assert 'did you mean "prob"' in monsoon.fails(*deploy(monsoon, np.zeros((4, 3)), "porb"))
    bare = ["features", "--model", "deploy.prototxt", "--blobs", "prob", "--output", "out"]
    assert "give --input x=" in monsoon.fails(*bare)
    assert not (monsoon.folder / "out").exists()


def test_features_read_each_record_once_by_default(monsoon):
    monsoon.run("features", *TRAINED, "--blobs", "data", "--output", "once")
    monsoon.run("features", *TRAINED, "--blobs", "data", "--output", "more", "--iterations", 50)
    once, more = (np.load(monsoon.folder / name / "data.npy") for name in ("once", "more"))
    assert len(np.unique(once, axis=0)) == len(once)
    np.testing.assert_array_equal(more[: 2 * len(once)], np.concatenate([once, once]))


def test_scores_are_the_means_of_caffes(monsoon):
    top1 = np.load(ACCURACY / "expected-top1.npy")
    per_class = np.load(ACCURACY / "expected-per_class.npy").reshape(len(top1), -1)
    command = ["test", *TRAINED, "--iterations", len(top1)]
    scores = json.loads(monsoon.run(*command, "--json").stdout)["test"]
    assert scores["top1"] == pytest.approx(top1.mean())
    assert scores["per_class"] == pytest.approx(per_class.mean(0))
    assert f"top1 = {top1.mean():.6g}\n" in monsoon.run(*command).stdout


def test_a_net_with_parameters_needs_weights(monsoon):
    assert "--weights is required" in monsoon.fails("test", *TRAINED[:2], status=2)


def test_describe(monsoon):
    command = ["describe", "--model", ROOT / "examples" / "alexnet" / "alexnet.prototxt"]
    train = json.loads(monsoon.run(*command, "--json").stdout)
    test = json.loads(monsoon.run(*command, "--json", "--phase", "test").stdout)
    assert train["parameters"] == 60_965_224
    assert train["blobs"]["p5"] == [32, 256, 6, 6]
    assert set(test["blobs"]) - set(train["blobs"]) == {"accuracy"}
    rows = [" ".join(line.split()) for line in monsoon.run(*command).stdout.splitlines()]
    assert "f8 InnerProduct f8 32x1000 4,097,000 131,072,000 128.0 kB" in rows


def test_describe_draws_a_graph_in_which_names_stay_text(monsoon):
    name = 'a "b" \\N &lt; <i>'
    net = monsoon.write("net.prototxt", DEPLOY.replace('name: "relu"', f"name: {json.dumps(name)}"))
    graph = monsoon.run("describe", "--model", net, "--graphviz").stdout
    svg = subprocess.run(["dot", "-Tsvg"], input=graph, capture_output=True, text=True, check=True)
    texts = [node.text for node in ElementTree.fromstring(svg.stdout).findall(".//{*}text")]
    assert name in texts
    assert texts.count(" 4x3") == 4


def test_a_test_of_a_deploy_net_says_that_it_reads_zeros(monsoon):
    net = monsoon.write("deploy.prototxt", DEPLOY)
    assert "inputs are all zeros" in monsoon.run("test", "--model", net).stderr
    assert "zeros" not in monsoon.run("test", *TRAINED).stderr
