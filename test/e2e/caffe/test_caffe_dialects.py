"""Files written for Caffe's master branch and for its forks, and nets without their data."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from training import read_model

RANDOM = np.random.default_rng(0)
X, GATES = RANDOM.normal(size=(2, 6, 6, 8)), RANDOM.normal(size=(2, 6, 1, 1))
SCALES, KERNELS = RANDOM.normal(size=6), RANDOM.normal(size=(6, 1, 3, 3))
INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 6, 6, 8] } } }\n'
SOLVER = 'net: "net.prototxt" base_lr: 0 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "net"'


def layer(kind, settings="", bottoms=("x",)):
    return f'layer {{ name: "y" {settings} type: "{kind}" bottom: {list(bottoms)} top: "y" }}\n'


def blob(array):
    return f"blobs {{ data: {array.ravel().tolist()} }}"


def windows(x, pad=0):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]


def norm(axes):
    return np.sqrt((X * X).sum(axes, keepdims=True) + 1e-10)


POOL = "pooling_param {{ kernel_size: 3 stride: 2 {} }}".format
LAYERS = {
    "swish": (layer("Swish"), X / (1 + np.exp(-X))),
    "swish-beta": (layer("Swish", "swish_param { beta: 2 }"), X / (1 + np.exp(-2 * X))),
    "clip": (layer("Clip", "clip_param { min: -0.5 max: 1 }"), X.clip(-0.5, 1)),
    "floor": (layer("Pooling", POOL("round_mode: FLOOR")), windows(X).max((4, 5))),
    "ceil-mode": (
        layer("Pooling", POOL("pool: AVE pad: 1 ceil_mode: false")),
        windows(X, 1).mean((4, 5)),
    ),
    "permute": (layer("Permute", "permute_param { order: [0, 2, 3, 1] }"), X.transpose(0, 2, 3, 1)),
    "permute-some": (layer("Permute", "permute_param { order: [0, 3] }"), X.transpose(0, 3, 1, 2)),
    "shuffle": (
        layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
        X[:, [0, 3, 1, 4, 2, 5]],
    ),
    "normalize": (layer("Normalize"), X / norm((1, 2, 3))),
    "normalize-places": (
        layer(
            "Normalize", "norm_param { across_spatial: false channel_shared: false }" + blob(SCALES)
        ),
        X / norm(1) * SCALES[:, None, None],
    ),
    "axpy": (
        'layer { name: "a" type: "Parameter" top: "a" '
        f"parameter_param {{ shape {{ dim: [2, 6, 1, 1] }} }} {blob(GATES)} }}"
        'layer { name: "z" type: "TanH" bottom: "x" top: "z" }' + layer("Axpy", "", "axz"),
        GATES * X + np.tanh(X),
    ),
    "depthwise": (
        layer(
            "ConvolutionDepthwise",
            "convolution_param { num_output: 6 kernel_size: 3 stride: 2 pad: 1 bias_term: false }"
            + blob(KERNELS),
        ),
        np.einsum("nchwij,cij->nchw", windows(X, 1), KERNELS[:, 0]),
    ),
}


@pytest.mark.parametrize(("text", "expected"), LAYERS.values(), ids=LAYERS)
def test_a_layer_computes_what_numpy_does(monsoon, text, expected):
    learned = 'layer { name: "p" type: "Parameter" top: "p" parameter_param { shape { dim: 1 } } }'
    monsoon.write("net.prototxt", INPUT + text + learned)
    monsoon.write("solver.prototxt", SOLVER)
    np.save(monsoon.folder / "x.npy", X)
    monsoon.run("train", "--solver=solver.prototxt", "--device=cpu", "--threads=1")
    flags = ["--model=net.prototxt", "--weights=net_iter_1.caffemodel", "--input=x=x.npy"]
    monsoon.run("features", *flags, "--blobs=y", "--output=.", "--device=cpu")
    np.testing.assert_allclose(np.load(monsoon.folder / "y.npy"), expected, rtol=1e-5, atol=1e-6)


def describe(monsoon, text, *flags):
    monsoon.write("net.prototxt", text)
    return json.loads(monsoon.run("describe", "--model=net.prototxt", "--json", *flags).stdout)


def refusal(monsoon, text, *flags, status=1):
    monsoon.write("net.prototxt", text)
    return monsoon.fails("describe", "--model=net.prototxt", *flags, status=status)


def test_an_input_line_without_a_shape_makes_no_blob(monsoon):
    assert describe(monsoon, 'input: "x"' + INPUT)["blobs"] == {"x": [2, 6, 6, 8]}


def test_what_a_fork_added_is_named_and_only_a_near_miss_is_corrected(monsoon):
    for text, cause in [
        (layer("CenterLoss", "center_loss_param { num_output: 3 }"), '"CenterLoss" is from a fork'),
        (layer("PriorBox"), '"PriorBox" is from the SSD fork'),
        (layer("Expo2", "expo_param {}"), 'unknown layer type "Expo2"'),
        (layer("SELU"), '"SELU" is from a fork'),
        (layer("Pooling", POOL("kernel_d: 2")), '"kernel_d" is from the C3D fork'),
        (layer("Dropout", "dropout_param { sample: 1 }"), "may be a fork's"),
        ('op { type: "Conv" }', "Caffe2"),
        (layer("Pooling", POOL("ceil_mode: true round_mode: FLOOR")), "disagree"),
        (layer("Permute", "permute_param { order: [1, 1] }"), "twice"),
        (layer("Permute", "permute_param { order: 4 }"), "no such axis"),
        (layer("ShuffleChannel", "shuffle_channel_param { group: 4 }"), "must divide"),
        (layer("Axpy", "", "xxx"), "samples and channels"),
        (layer("Clip", "clip_param { max: 6 }"), "both min and max"),
    ]:
        line = refusal(monsoon, INPUT + text)
        assert cause in line
        assert "did you mean" not in line
    assert "did you mean Swish?" in refusal(monsoon, INPUT + layer("Siwsh"))


def test_a_model_in_another_format_is_named(monsoon):
    def field(tag, contents):
        return tag + bytes([len(contents)]) + contents

    raw_blob = field(b"\x3a", field(b"\x0a", b"\x01")) + b"\x50\x01" + field(b"\x62", bytes(4))
    nvidia = field(b"\xa2\x06", field(b"\x0a", b"y") + field(b"\x3a", raw_blob))
    onnx = b"\x08\x07" + field(b"\x12", b"pytorch") + field(b"\x3a", field(b"\x12", b"graph"))
    monsoon.write("net.prototxt", INPUT + layer("Normalize"))
    for contents, cause in [(nvidia, "NVIDIA's fork"), (onnx, "an ONNX model")]:
        (monsoon.folder / "model").write_bytes(contents)
        flags = ["--model=net.prototxt", "--weights=model", "--iterations=1"]
        assert cause in monsoon.fails("test", *flags)


def test_a_solvers_weights_count_unless_a_flag_gives_others(job, cluster):
    def weights(path):
        return [blobs[0].tolist() for blobs in read_model(path).values() if blobs]

    job.train(output="first")
    job.train("--max-iter=9", output="second")
    job.edit("solver.prototxt", "random_seed", 'weights: " absent, " random_seed')
    assert "absent" in job.fails()[-1]
    job.edit(
        "solver.prototxt",
        "absent, ",
        f"{job.summary('second')['model']} , {job.summary('first')['model']}",
    )
    for flags, origin in [
        ([], "first"),
        ([f"--weights={job.model('second')}"], "second"),
        ([f"--snapshot={job.summary('second')['state']}"], "second"),
    ]:
        job.train("--set=base_lr=0", "--set=momentum=0", "--max-iter=10", *flags)
        assert weights(job.model()) == weights(job.model(origin))

    # A submitted job carries them along.
    expected = weights(job.model("first"))
    cluster.start(workers=0)
    flags = job.arguments(["--set=base_lr=0", "--max-iter=1"], job.folder / "sent")
    number = cluster.run("submit", *flags).stdout.strip()
    job.model("first").unlink()
    cluster.add_worker()
    cluster.run("wait", number)
    assert weights(job.folder / "sent/small_iter_1.caffemodel") == expected


def test_describe_does_without_data_whose_shape_is_stated_or_given(monsoon):
    def reader(kind, block, settings="", transform=""):
        transform = transform and f"transform_param {{ {transform} }}"
        source = f'{block}_param {{ source: "absent" batch_size: 5 {settings} }}'
        return f'layer {{ name: "in" type: "{kind}" top: "x" top: "t" {source} {transform} }}'

    plain = reader("Data", "data")
    for text, flags, x, label in [
        (plain, ["--shape=x=1x28x20"], [1, 28, 20], []),
        (reader("Data", "data", "", "crop_size: 7 mean_value: [1, 2, 3]"), [], [3, 7, 7], []),
        (reader("Data", "data", "", "crop_size: 7"), ["--shape=x=4x9x9"], [4, 7, 7], []),
        (reader("ImageData", "image_data", "new_height: 4 new_width: 6"), [], [3, 4, 6], []),
        (reader("MemoryData", "memory_data", "channels: 1 height: 2 width: 3"), [], [1, 2, 3], []),
        (reader("HDF5Data", "hdf5_data"), ["--shape=x=9", "--shape=t=2"], [9], [2]),
    ]:
        assert describe(monsoon, text, *flags)["blobs"] == {"x": [5, *x], "t": [5, *label]}
    line = refusal(monsoon, plain)
    assert "absent" in line
    assert "--shape x=CxHxW" in line
    for wrong in ("y=1x2x3", "x=0", "x=3x", "x", "x=1x1x1x1x1x1x1x1"):
        assert "--shape" in refusal(monsoon, plain, f"--shape={wrong}", status=2)


def test_a_name_cannot_drive_the_terminal(monsoon):
    name = "é\u009b2J\u202e€\u2066\u0085字"
    monsoon.write("net.prototxt", INPUT.replace('"x"', f'"{name}"'))
    shown = [
        monsoon.run("describe", "--model=net.prototxt", *f).stdout for f in ([], ["--graphviz"])
    ]
    assert all(
        "é?2J?€??字" in text for text in [*shown, monsoon.fails("describe", "--model", name)]
    )
    as_json = monsoon.run("describe", "--model=net.prototxt", "--json").stdout
    assert as_json.isascii()
    assert list(json.loads(as_json)["blobs"]) == [name]
    # A terminal in Latin-1 obeys the bare byte, which may also hide in an overlong sequence.
    line = monsoon.fails(
        "describe", "--model=a\udc9bb\udce0\udc82\udc9bc", errors="surrogateescape"
    )
    assert "a?b\udce0??c" in line
