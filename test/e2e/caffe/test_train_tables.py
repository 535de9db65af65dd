"""Embed layers whose weights are sparse tables, against the same net with dense weights."""

import numpy as np
import pytest
from cluster import SYNC
from training import read_model

# Tokens repeat within a batch, and most of them are missing from it. Two layers share one table.
NET = """name: "words"
layer {
  name: "draw" type: "DummyData" top: "draw"
  dummy_data_param { shape { dim: 24 dim: 2 } data_filler { type: "uniform" min: 0 max: 0.999 } }
}
layer { name: "words" type: "Power" bottom: "draw" top: "words" power_param { scale: 100 } }
layer { name: "pair" type: "Slice" bottom: "words" top: "left" top: "right" }
layer {
  name: "first" type: "Embed" bottom: "left" top: "first" param { name: "vectors" lr_mult: 2 }
  embed_param { input_dim: 100 num_output: 5 weight_filler { type: "gaussian" } }
}
layer {
  name: "second" type: "Embed" bottom: "right" top: "second" param { name: "vectors" }
  embed_param { input_dim: 100 num_output: 5 bias_term: false }
}
layer { name: "both" type: "Concat" bottom: "first" bottom: "second" top: "both" }
layer {
  name: "guess" type: "InnerProduct" bottom: "both" top: "guess"
  inner_product_param { num_output: 2 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "EuclideanLoss" bottom: "guess" bottom: "draw" top: "loss" }
"""
TABLE = "--table=first"
# With these, a row that a batch lacks stays as it is in a dense Embed too.
PLAIN = ["--set=momentum=0", "--set=weight_decay=0", "--set=base_lr=0.05"]
SETTINGS = {
    "SGD": ["--set=base_lr=0.05", "--set=weight_decay=0.01"],
    "AdaGrad": ["--set=momentum=0", "--set=base_lr=0.2"],
    "RMSProp": ["--set=momentum=0"],
    "Adam": [],
}


@pytest.fixture
def job(job):
    job.monsoon.write("net.prototxt", NET)
    return job


def assert_same_models(job, one, other):
    first, second = read_model(job.model(one)), read_model(job.model(other))
    assert first.keys() == second.keys()
    for layer, blobs in first.items():
        for blob, expected in zip(blobs, second[layer], strict=True):
            np.testing.assert_allclose(blob, expected, atol=1e-5, err_msg=layer)
    assert job.summary(one)["test"] == pytest.approx(job.summary(other)["test"], rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        ["--set=iter_size=3"],
        ["--local-steps=4", "--set=test_interval=7"],
        ["--set=type=AdaGrad", "--consistency=sync", "--workers=2", "--servers=2"],
        ["--consistency=sync", "--workers=2", "--transport=tcp", "--set=test_interval=7"],
    ],
)
def test_a_table_learns_what_dense_weights_do(job, flags):
    job.train(*PLAIN, *flags, output="dense")
    log = job.train(*PLAIN, *flags, TABLE, output="sparse").stderr
    assert 'Layer "first" is a table' in log
    assert_same_models(job, "sparse", "dense")


@pytest.mark.parametrize("solver", SETTINGS)
def test_a_table_learns_and_resumes_with_its_history(job, solver):
    flags = [f"--set=type={solver}", "--max-iter=400", "--set=snapshot=100", *SETTINGS[solver]]
    job.train(*flags, output="dense")
    flags.append(TABLE)
    job.train(*flags, output="whole")
    losses = {name: job.summary(name)["test"]["loss"] for name in ("dense", "whole")}
    assert max(losses.values()) < 0.02, losses  # The mean alone would give 1 / 12.
    job.train(*flags, "--snapshot=whole/small_iter_100.solverstate", output="resumed")
    assert_same_models(job, "resumed", "whole")


def test_indexes_may_come_from_a_database(job):
    job.edit("net.prototxt", NET[NET.index("layer") : NET.index('layer { name: "pair"')], DATABASE)
    job.train(*PLAIN, "--shuffle", output="dense")
    job.train(*PLAIN, "--shuffle", TABLE, output="sparse")
    assert_same_models(job, "sparse", "dense")


DATABASE = """layer {
  name: "input" type: "Data" top: "data" transform_param { scale: 0.39 }
  data_param { source: "train_lmdb" batch_size: 4 }
}
layer {
  name: "words" type: "Reshape" bottom: "data" top: "words"
  reshape_param { shape { dim: -1 dim: 2 } }
}
layer { name: "draw" type: "Power" bottom: "words" top: "draw" power_param { scale: 0.01 } }
"""


@pytest.mark.parametrize("replicas", [1, 2])
def test_kills_do_not_change_a_tables_sync_result(cluster, replicas):
    cluster.start(servers=2, workers=2)
    flags = [*SYNC, TABLE, "--set=type=Adam"]
    run = cluster.submit(*flags, "--servers=2", f"--replicas={replicas}", "--checkpoint-interval=1")
    run.next_checkpoint()
    for daemon in (cluster.servers[0], cluster.workers[0]):
        daemon.stop()
        run.advance(**{"servers" if daemon in cluster.servers else "workers": 1})
        daemon.start()
        run.advance(workers=2, servers=2, replicas=replicas)
    run.finish_as_if_undisturbed(flags)


@pytest.mark.parametrize(
    ("flags", "edit", "cause"),
    [
        (["--table=frist"], None, 'no Embed layer of that name; did you mean "first"?'),
        (["--table=guess"], None, "no Embed layer of that name"),
        (["--table=second"], None, 'shares the weights of layer "first"'),
        ([TABLE, "--set=type=AdaDelta"], None, "AdaDelta"),
        ([TABLE, "--set=regularization_type=L1"], None, "L1"),
        ([TABLE], ("scale: 100", "scale: 300"), "outside 0 to 99"),
        ([TABLE], ('bottom: "right"', 'bottom: "first"'), "indexes cannot depend on it"),
    ],
)
def test_what_a_table_cannot_do_is_named(job, flags, edit, cause):
    if edit:
        job.edit("net.prototxt", *edit)
    if "depend" in cause:
        job.edit("net.prototxt", 'bottom: "first" bottom: "second"', 'bottom: "second"')
    assert cause in job.fails(*flags)[-1]
