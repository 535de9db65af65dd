"""Layers as a user of the program meets them."""

import json

import numpy as np
import pytest
from harness import CASES, ROOT

LSTM_SOLVER = ROOT / "examples" / "lstm" / "lstm_solver.prototxt"
FLOATS = CASES / "data" / "floats"
SOURCE = f"""layer {{ name: "in" type: "Data" top: "data" top: "label"
    data_param {{ source: "{FLOATS}" batch_size: 3 }} }}
layer {{ name: "x" type: "InnerProduct" bottom: "data" top: "x"
    inner_product_param {{ num_output: 6 weight_filler {{ type: "xavier" }} }} }}
"""
WRITER = """layer { name: "out" type: "HDF5Output" bottom: "x" bottom: "label"
    hdf5_output_param { file_name: "%s" } }"""
TRAIN = ["train", "--solver=solver.prototxt", "--output=."]


def write_net(monsoon, layers):
    monsoon.write("net.prototxt", SOURCE + layers)
    settings = 'base_lr: 0.01 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "net"'
    monsoon.write("solver.prototxt", f'net: "net.prototxt" {settings}')


def features(model, blobs, iterations):
    return [
        *["features", "--weights=net_iter_1.caffemodel", "--model", model, "--blobs", blobs],
        *["--iterations", iterations, "--output", model + ".out"],
    ]


def test_the_lstm_example_learns_its_task(monsoon):
    log = monsoon.run("train", "--solver", LSTM_SOLVER, "--output=.", "--threads=1").stderr
    assert json.loads((monsoon.folder / "summary.json").read_text())["test"]["accuracy"] > 0.99
    assert "Warning" not in log


def test_several_workers_are_warned_about_recurrent_state(monsoon):
    flags = ["--solver", LSTM_SOLVER, "--output=.", "--max-iter=2", "--workers=2"]
    assert "carries its own recurrent state" in monsoon.run("train", *flags).stderr


def test_a_flatten_that_loses_the_gradient_is_named(monsoon):
    write_net(
        monsoon,
        """layer { name: "r" type: "Reshape" bottom: "x" top: "r"
            reshape_param { shape { dim: [0, 2, 3] } } }
        layer { name: "flat" type: "Flatten" bottom: "r" top: "flat" }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "flat" bottom: "label" }""",
    )
    assert 'the gradient from Flatten layer "flat" is lost' in monsoon.run(*TRAIN).stderr


def test_hdf5_output_holds_every_batch(monsoon):
    write_net(monsoon, "")
    monsoon.run(*TRAIN)
    write_net(monsoon, WRITER % "x.h5")
    log = monsoon.run(*features("net.prototxt", "x,label", 2), "--workers=2").stderr
    assert "using one worker, because an HDF5Output" in log
    written = (monsoon.folder / "x.h5").read_bytes()
    monsoon.run("describe", "--model=net.prototxt", "--phase=test")
    assert (monsoon.folder / "x.h5").read_bytes() == written

    monsoon.write("list.txt", "x.h5\n")
    reader = """layer { name: "in" type: "HDF5Data" top: "data" top: "label"
        hdf5_data_param { source: "list.txt" batch_size: 6 } }"""
    monsoon.write("reader", reader)
    monsoon.run(*features("reader", "data,label", 1))
    for read, made, shape in [("data", "x", (6, 6, 1, 1)), ("label", "label", (6, 1, 1, 1))]:
        expected = np.load(monsoon.folder / "net.prototxt.out" / f"{made}.npy").reshape(shape)
        assert np.array_equal(np.load(monsoon.folder / "reader.out" / f"{read}.npy"), expected)


def test_hdf5_output_says_why_it_cannot_write(monsoon):
    write_net(monsoon, "")
    monsoon.run(*TRAIN)
    write_net(monsoon, WRITER % "absent/x.h5")
    assert "give it include { phase: TEST }" in monsoon.fails(*TRAIN)
    assert 'layer "out": absent/x.h5: cannot create it' in monsoon.fails(
        *features("net.prototxt", "x", 1)
    )


def run_rnn(monsoon, steps, arrays, status=0):
    """Feeds the arrays to an RNN of three streams that takes `steps` steps a batch."""
    shapes = {"x": [steps, 3, 2], "cont": [steps, 3], "scene": [3, 4]}
    inputs = "".join(f'input: "{name}" input_shape {{ dim: {shapes[name]} }}' for name in arrays)
    monsoon.write(
        "net.prototxt",
        f"""{inputs} layer {{ name: "y" type: "RNN" bottom: {list(arrays)} top: "y"
            recurrent_param {{ num_output: 5 weight_filler {{ type: "xavier" }} }} }}""",
    )
    if not (monsoon.folder / "net_iter_1.caffemodel").exists():
        monsoon.run(*TRAIN)
    for name, array in arrays.items():
        np.save(monsoon.folder / name, array)
    flags = [f"--input={name}={name}.npy" for name in arrays]
    log = monsoon.run(
        *features("net.prototxt", "y", 0), *flags, "--workers=2", status=status
    ).stderr
    return log if status else np.load(monsoon.folder / "net.prototxt.out" / "y.npy")


def test_a_sequence_gives_the_same_features_however_it_is_batched(monsoon):
    write_net(monsoon, "")
    arrays = {"x": np.random.default_rng(0).random((6, 3, 2)), "cont": np.ones((6, 3))}
    np.testing.assert_allclose(run_rnn(monsoon, 4, arrays), run_rnn(monsoon, 6, arrays), atol=1e-6)

    scene = np.random.default_rng(1).random((3, 4))
    (monsoon.folder / "net_iter_1.caffemodel").unlink()
    whole = run_rnn(monsoon, 6, arrays | {"scene": scene})
    in_parts = run_rnn(monsoon, 2, arrays | {"scene": np.tile(scene, (3, 1))})
    np.testing.assert_allclose(in_parts, whole, atol=1e-6)
    refusal = run_rnn(monsoon, 2, arrays | {"scene": scene}, status=1)
    assert "must hold as many whole batches, of 2 and 3 rows" in refusal


@pytest.mark.parametrize("kind", ["Python", "WindowData", "Filter"])
def test_a_layer_that_is_not_run_is_refused_by_name(monsoon, kind):
    write_net(monsoon, f'layer {{ name: "y" type: "{kind}" bottom: "x" top: "y" }}')
    assert f'layer "y": {kind} layers are not supported; ' in monsoon.fails(*TRAIN)
