"""One function for each kind of layer, which adds it to a draft with random settings.

A recipe need not be right: a step that Caffe refuses is taken back.
"""

import copy
import math
from collections.abc import Callable

from draft import Blob, Draft, Enum, Fields, Shape

Recipe = Callable[[Draft], object]
RECIPES: list[Recipe] = []


def recipe(weight: int = 1) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.extend([function] * weight)
        return function

    return register


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def learned(d: Draft) -> Fields:
    """Fields that a layer with weights may have."""
    spec = {"lr_mult": d.one_of(None, None, 0, 2), "decay_mult": d.one_of(None, 0, 3)}
    return {"param": [spec], "may_overwrite": True}


def sides(d: Draft, name: str, prefix: str, rank: int, low: int, high: int) -> Fields:
    """A window's setting: once, for each axis, or as height and width."""
    values = [d.random.randint(low, high) for _ in range(max(rank, 1))]
    if rank == 2 and prefix and d.chance(0.3):
        return {f"{prefix}_h": values[0], f"{prefix}_w": values[1]}
    return {name: values if d.chance(0.5) else values[0]}


def window(d: Draft, x: Blob) -> tuple[int, Fields]:
    axis = 2 if len(x.shape) > 3 and d.chance(0.15) else 1
    rank = len(x.shape) - axis - 1
    settings = sides(d, "kernel_size", "kernel", rank, 1, 3)
    for name, prefix, low, high in [("stride", "stride", 1, 3), ("pad", "pad", 0, 2)]:
        settings |= sides(d, name, prefix, rank, low, high) if d.chance(0.5) else {}
    settings |= sides(d, "dilation", "", rank, 1, 3) if d.chance(0.25) else {}
    settings["axis"] = d.one_of(axis, axis - len(x.shape))
    settings["force_nd_im2col"] = d.flag()
    return x.shape[axis], settings


@recipe(7)
def convolution(d: Draft) -> None:
    x = d.pick(4) if d.chance(0.6) else d.pick(3, 4, 5)
    channels, settings = window(d, x)
    group = d.random.choice([g for g in (1, 1, 2, 3, channels) if channels % g == 0])
    outputs = group * d.random.choice([1, 2, 3, 8 if group == 1 else 1])
    settings |= {"group": group, "num_output": outputs, "bias_term": d.flag()}
    bottoms = [x, d.shaped(x.shape)] if d.chance(0.1) else [x]
    kind = d.random.choice(["Convolution", "Convolution", "Deconvolution"])
    d.add(kind, bottoms, len(bottoms), convolution_param=settings, **learned(d))


@recipe(2)
def wide_convolution(d: Draft) -> None:
    """Large enough for the kernels that real nets use."""
    group = d.random.choice([1, 1, 2])
    inputs, outputs = (group * d.random.choice([16, 17, 24, 32]) for _ in range(2))
    x = d.shaped((d.random.randint(2, 3), inputs, d.random.randint(7, 12), d.random.randint(7, 12)))
    settings = {"num_output": outputs, "group": group, "kernel_size": d.one_of(1, 3, 3, 5)}
    settings |= {"pad": d.one_of(0, 1, 2), "stride": d.one_of(1, 1, 1, 2), "bias_term": d.flag()}
    y = d.add("Convolution", [x], convolution_param=settings, **learned(d))
    if d.chance(0.5):
        d.add("ReLU", y, in_place=True)


@recipe()
def im2col(d: Draft) -> None:
    x = d.pick(3, 4, 5)
    d.add("Im2col", [x], convolution_param=window(d, x)[1])


@recipe(3)
def inner_product(d: Draft) -> None:
    x = d.pick()
    settings = {"num_output": d.random.randint(1, 9), "axis": d.axis(x)[1]}
    settings |= {"bias_term": d.flag(), "transpose": d.flag()}
    fields = learned(d) | {"propagate_down": False if d.chance(0.1) else None}
    if d.chance(0.15):
        fields |= {"loss_weight": 0.3, "may_overwrite": False}
    d.add("InnerProduct", [x], inner_product_param=settings, **fields)


@recipe(2)
def shared_weights(d: Draft) -> None:
    """Repeats an earlier layer on another blob."""
    kinds = {"Convolution", "Deconvolution", "InnerProduct", "PReLU", "Scale", "Bias", "BatchNorm"}
    owners = [x for x in d.layers if x["type"] in kinds and len(x["bottom"]) == 1]
    owners = [x for x in owners if x["bottom"] != x["top"] and not d.overwrites_gradient(x)]
    if not owners:
        return
    owner = d.random.choice(owners)
    count = 3 if owner["type"] == "BatchNorm" else 1
    specs = owner.setdefault("param", [{} for _ in range(count)])
    for index, spec in enumerate(specs):
        spec.setdefault("name", f"{owner['name']}_{index}")
    fields = {key: copy.deepcopy(value) for key, value in owner.items() if "param" in key}
    d.add(str(owner["type"]), [d.shaped(d.blobs[owner["bottom"][0]].shape)], **fields)


@recipe(3)
def pooling(d: Draft) -> None:
    settings: Fields = {"pool": d.enum("MAX", "AVE", "AVE")}
    if d.chance(0.15):
        settings["global_pooling"] = True
    else:
        for name, prefix, low, high in [
            ("kernel_size", "kernel", 1, 4),
            ("stride", "stride", 1, 3),
        ]:
            values = d.random.randint(low, high), d.random.randint(low, high)
            pair = {f"{prefix}_h": values[0], f"{prefix}_w": values[1]}
            settings |= pair if d.chance(0.4) else {name: values[0]}
        settings |= d.random.choice([{}, {}, {"pad": 1}, {"pad_h": 0, "pad_w": 2}])
    has_mask = settings["pool"] != "AVE" and d.chance(0.2)
    tops = d.add("Pooling", [d.pick(4)], 1 + has_mask, may_overwrite=True, pooling_param=settings)
    tops[-1].is_open = not has_mask


@recipe()
def pyramid(d: Draft) -> None:
    settings = {"pyramid_height": d.random.randint(1, 3), "pool": d.enum("MAX", "AVE")}
    d.add("SPP", [d.pick(4)], spp_param=settings)


@recipe(2)
def lrn(d: Draft) -> None:
    settings = {"local_size": d.one_of(None, 1, 3, 7), "alpha": d.number(0.1, 2)}
    settings |= {"beta": d.number(0.3, 1), "k": d.number(1, 2)}
    settings["norm_region"] = d.enum("WITHIN_CHANNEL")
    d.add("LRN", [d.pick(4)], lrn_param=settings)


@recipe()
def mvn(d: Draft) -> None:
    settings = {"normalize_variance": d.flag(), "across_channels": d.flag()}
    d.add("MVN", [d.pick(2, 3, 4)], mvn_param=settings | {"eps": d.number(0.05, 0.5)})


@recipe(3)
def batch_norm(d: Draft) -> None:
    """Often with what follows it in a residual block, which is fused with it."""
    x = d.pick()
    settings = {"use_global_stats": d.flag(), "moving_average_fraction": d.number(0.5, 1)}
    settings["eps"] = d.one_of(None, 0.01, 0.1)
    chained = {"in_place": True, "may_overwrite": True}
    y = d.add("BatchNorm", [x], batch_norm_param=settings, **chained)
    if d.chance(0.6):
        y = d.add("Scale", y, scale_param={"bias_term": d.flag()}, **chained)
    if d.chance(0.4):
        y = d.add("Eltwise", [*y, d.shaped(x.shape)], may_overwrite=True)
    if d.chance(0.5):
        d.add("ReLU", y, in_place=True)


@recipe(3)
def scale_or_bias(d: Draft) -> None:
    x, kind = d.pick(), d.random.choice(["Scale", "Bias"])
    axis, written = d.axis(x)
    count = d.random.randint(0, max(len(x.shape) - axis, 0))
    settings: Fields = {"axis": written, "bias_term": d.flag() if kind == "Scale" else None}
    fields: Fields = {f"{kind.lower()}_param": settings}
    if d.chance(0.4):
        d.add(kind, [x, d.shaped(x.shape[axis : axis + count])], may_overwrite=True, **fields)
    else:
        settings["num_axes"] = d.one_of(count, count, -1)
        d.add(kind, [x], in_place=True, may_overwrite=True, **fields)


@recipe(7)
def activation(d: Draft) -> None:
    exponential = {"base": d.one_of(None, 2, 0.5), "scale": d.number(-1, 1)}
    power = {"power": d.one_of(None, 0, 2, 2), "scale": d.number(-1, 1), "shift": d.number(-1, 1)}
    kind, in_place, fields = d.random.choice(
        [
            ("ReLU", True, {}),
            ("ReLU", True, {"relu_param": {"negative_slope": d.number(0, 0.5)}}),
            ("ReLU", False, {"relu_param": {"negative_slope": -0.5}}),
            ("PReLU", True, {"prelu_param": {"channel_shared": d.flag()}}),
            ("ELU", True, {"elu_param": {"alpha": d.number(0.1, 2)}}),
            ("Sigmoid", True, {}),
            ("TanH", True, {}),
            ("AbsVal", False, {}),
            ("BNLL", False, {}),
            ("Exp", True, {"exp_param": exponential | {"shift": d.number(-1, 1)}}),
            ("Power", False, {"power_param": power}),
            ("Power", False, {"power_param": {"power": 3, "shift": 0.37}}),
            # Its draws differ from Caffe's, so it stays in the phase that has none.
            ("Dropout", True, {"phase": Enum("TEST"), "dropout_param": {"dropout_ratio": 0.3}}),
        ]
    )
    d.add(kind, [d.pick()], in_place=in_place, **fields)


@recipe(2)
def of_positive(d: Draft) -> None:
    x = d.add("Sigmoid", [d.pick()])
    settings = {"scale": d.number(0.5, 2), "shift": d.number(0, 1)}
    if d.chance(0.5):
        d.add("Log", x, log_param=settings | {"base": d.one_of(None, 10, 0.5)})
    else:
        d.add("Power", x, power_param=settings | {"power": d.one_of(0.5, -1, 1.7, -0.3)})


@recipe()
def softmax(d: Draft) -> None:
    x = d.pick()
    d.add("Softmax", [x], softmax_param={"axis": d.axis(x)[1]})


@recipe(3)
def eltwise(d: Draft) -> None:
    x, operation = d.pick(), d.enum("SUM", "PROD", "MAX")
    bottoms = [x] + [d.shaped(x.shape) for _ in range(d.random.randint(1, 3))]
    settings: Fields = {"operation": operation}
    if operation != "PROD" and d.chance(0.5):
        settings["coeff"] = [d.one_of(1, -1, 0.5, 0) for _ in bottoms]
    d.add("Eltwise", bottoms, may_overwrite=operation != "PROD", eltwise_param=settings)


@recipe(2)
def concat(d: Draft) -> None:
    x = d.pick()
    axis, written = d.axis(x)
    sizes = [d.random.randint(1, 3) for _ in range(d.random.randint(0, 2))]
    bottoms = [x] + [d.shaped(resized(x.shape, axis, size)) for size in sizes]
    d.random.shuffle(bottoms)
    settings = d.one_of({"axis": written}, {"concat_dim": axis})
    d.add("Concat", bottoms, may_overwrite=len(bottoms) > 1, concat_param=settings)


@recipe(3)
def slice_up(d: Draft) -> None:
    x = d.pick(1, 2, 3, 4, 5)
    axis, written = d.axis(x)
    parts = d.random.randint(1, min(3, x.shape[axis]))
    settings: Fields = {"axis": written} if d.chance(0.7) else {"slice_dim": axis}
    if x.shape[axis] % parts or d.chance(0.5):
        settings["slice_point"] = sorted(d.random.sample(range(1, x.shape[axis]), parts - 1))
    d.add("Slice", [x], parts, may_overwrite=parts > 1, slice_param=settings)


@recipe(2)
def crop(d: Draft) -> None:
    x = d.pick(2, 3, 4, 5)
    axis, written = d.axis(x)
    shape = tuple(d.random.randint((size + 1) // 2, size) for size in x.shape)
    offsets = [d.random.randint(0, a - b) for a, b in zip(x.shape, shape)][axis:]
    settings = {"axis": written, "offset": d.one_of(None, min(offsets), offsets, offsets)}
    d.add("Crop", [x, d.source(shape)], may_overwrite=True, crop_param=settings)


@recipe(3)
def reshape(d: Draft) -> None:
    x = d.pick()
    first = d.random.randint(0, len(x.shape))
    end = d.random.randint(first, len(x.shape))
    left, dims = math.prod(x.shape[first:end]), []
    for _ in range(d.random.randint(0, 2)):
        dims.append(d.random.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= dims[-1]
    dims.append(d.random.choice([left, -1]))
    dims = [0 if (n,) == x.shape[first + i : first + i + 1] else n for i, n in enumerate(dims)]
    settings = {"shape": {"dim": dims}, "axis": d.one_of(first, first - len(x.shape) - 1)}
    settings["num_axes"] = None if end == len(x.shape) else end - first
    d.add("Reshape", [x], reshape_param=settings)


@recipe(2)
def flatten(d: Draft) -> None:
    x = d.pick()
    d.add("Flatten", [x], flatten_param={"axis": d.axis(x)[1], "end_axis": d.axis(x)[1]})


@recipe()
def tile(d: Draft) -> None:
    x = d.pick()
    d.add("Tile", [x], tile_param={"axis": d.axis(x)[1], "tiles": d.random.randint(1, 3)})


@recipe()
def split(d: Draft) -> None:
    d.add("Split", [d.pick()], d.random.randint(1, 3))


@recipe(2)
def reduction(d: Draft) -> None:
    x = d.pick()
    settings = {"operation": d.enum("ASUM", "SUMSQ", "MEAN"), "coeff": d.number(-1, 1)}
    d.add("Reduction", [x], reduction_param=settings | {"axis": d.axis(x)[1]})


@recipe()
def batch_reindex(d: Draft) -> None:
    x = d.pick(1, 2, 3, 4)
    d.add("BatchReindex", [x, d.source((d.random.randint(1, 5),), 0, x.shape[0], whole=True)])


@recipe()
def embed(d: Draft) -> None:
    words = d.random.randint(1, 6)
    settings = {"input_dim": words, "num_output": d.random.randint(1, 5), "bias_term": d.flag()}
    indexes = d.source(d.shape(d.random.randint(1, 3)), 0, words, whole=True)
    d.add("Embed", [indexes], embed_param=settings, **learned(d))


@recipe()
def without_bottoms(d: Draft) -> None:
    shape = {"dim": d.shape(d.random.randint(1, 4))}
    if d.chance(0.5):
        d.add("Parameter", [], parameter_param={"shape": shape})
    else:
        d.add("DummyData", [], dummy_data_param={"shape": shape, "data_filler": {"value": 0.7}})


@recipe(4)
def recurrent(d: Draft) -> None:
    x, kind = d.pick(3, 4), d.random.choice(["LSTM", "RNN"])
    width, streams = d.random.randint(1, 5), x.shape[1]
    cont = d.source(x.shape[:2], 0.7, 2, whole=True) if d.chance(0.8) else d.source(x.shape[:2], 0)
    cont.is_open = False
    bottoms = [x, cont]
    if d.chance(0.4):
        bottoms.append(d.shaped((streams, 2, 3)[: d.random.randint(2, 3)]))
    exposed = (2 if kind == "LSTM" else 1) * d.chance(0.3)
    bottoms += [d.shaped((1, streams, width)) for _ in range(exposed)]
    settings = {"num_output": width, "expose_hidden": exposed > 0}
    d.add(kind, bottoms, 1 + exposed, recurrent_param=settings, param=learned(d)["param"])


@recipe()
def lstm_unit(d: Draft) -> None:
    streams, width = d.shape(2)
    cont = d.source((1, streams), 0.7, 2, whole=True)
    d.add("LSTMUnit", [d.shaped((1, streams, width)), d.shaped((1, streams, 4 * width)), cont], 2)


@recipe(2)
def without_gradient(d: Draft) -> None:
    x = d.pick()
    settings = {"top_k": d.one_of(None, 2, 3), "out_max_val": d.flag()}
    settings["axis"] = d.one_of(None, d.axis(x)[1])
    kind, fields = d.random.choice(
        [
            ("ArgMax", {"argmax_param": settings}),
            ("ArgMax", {"argmax_param": settings}),
            ("Threshold", {"threshold_param": {"threshold": d.number(-0.5, 0.5)}}),
            ("Silence", {"tops": 0}),
        ]
    )
    d.add(kind, [x], is_open=False, **fields)


def add_loss(d: Draft, kind: str, bottoms: list[Blob], tops: int = 1, **fields: object) -> None:
    weights = [d.one_of(1, 0.5, 2), 0][:tops] if tops > 1 or d.chance(0.5) else None
    d.add(kind, bottoms, tops, is_open=False, loss_weight=weights, **fields)


def loss_settings(d: Draft, ignored: int | None) -> Fields:
    mode = {"normalization": d.enum("FULL", "VALID", "BATCH_SIZE", "NONE")}
    return {"ignore_label": ignored} | (mode if d.chance(0.7) else {"normalize": d.flag()})


@recipe(4)
def labelled(d: Draft) -> None:
    x = d.pick(2, 3, 4)
    axis = d.random.randrange(1, len(x.shape))
    classes, ignored = x.shape[axis], d.random.choice([None, None, -1, 0])
    labels = d.source(resized(x.shape, axis, 1), min(ignored or 0, 0), classes, whole=True)
    fields = {"tops": d.random.randint(1, 2), "loss_param": loss_settings(d, ignored)}
    kind = d.one_of("SoftmaxWithLoss", "InfogainLoss", "Accuracy")
    if kind == "SoftmaxWithLoss":
        add_loss(d, kind, [x, labels], softmax_param={"axis": axis}, **fields)
    elif kind == "InfogainLoss":
        bottoms = [x, labels, d.source((classes, classes), 0)]
        add_loss(d, kind, bottoms, infogain_loss_param={"axis": axis}, **fields)
    else:
        settings = {"axis": axis, "top_k": d.one_of(None, 2), "ignore_label": ignored}
        d.add("Accuracy", [x, labels], fields["tops"], is_open=False, accuracy_param=settings)


@recipe(2)
def label_for_each_sample(d: Draft) -> None:
    x = d.pick(2, 3, 4)
    labels = d.source(x.shape[:1], 0, math.prod(x.shape[1:]), whole=True)
    if d.chance(0.5):
        add_loss(d, "HingeLoss", [x, labels], hinge_loss_param={"norm": d.enum("L1", "L2")})
    else:
        add_loss(d, "MultinomialLogisticLoss", [*d.add("Sigmoid", [x]), labels])


@recipe()
def sigmoid_cross_entropy(d: Draft) -> None:
    x, ignored = d.pick(1, 2, 3, 4), d.random.choice([None, -1])
    targets = d.source(x.shape, -1, 2, whole=True) if ignored else d.source(x.shape, 0)
    add_loss(d, "SigmoidCrossEntropyLoss", [x, targets], loss_param=loss_settings(d, ignored))


@recipe()
def contrastive(d: Draft) -> None:
    x = d.pick(2)
    bottoms = [x, d.shaped(x.shape), d.source(x.shape[:1], 0, 2, whole=True)]
    settings = {"margin": d.number(0.5, 5), "legacy_version": d.flag()}
    add_loss(d, "ContrastiveLoss", bottoms, contrastive_loss_param=settings)


@recipe()
def euclidean(d: Draft) -> None:
    x = d.pick(1, 2, 3, 4)
    add_loss(d, "EuclideanLoss", [x, d.shaped(x.shape)])


def close_ends(d: Draft) -> None:
    """Gives the blobs that nothing reads a loss, so that every layer has a gradient to pass on."""
    for blob in d.open_blobs():
        if blob.is_read or d.chance(0.1):
            continue
        if len(blob.shape) > 4:
            rows = (blob.shape[0], math.prod(blob.shape[1:]))
            blob = d.add("Reshape", [blob], reshape_param={"shape": {"dim": rows}})[0]
            blob.shape = rows
        if blob.shape:
            d.add("EuclideanLoss", [blob, d.source(blob.shape)], is_open=False, loss_weight=0.2)
        else:
            d.add("TanH", [blob], is_open=False, loss_weight=1)
