"""What the program does for monsoon.spark, without Spark."""

import json
import os

import pytest
from spark_nets import BODY, cos_data, memory_data
from training import NET


def test_a_solver_is_outlined_without_its_data(job):
    layers = cos_data("TRAIN", "abfs://nowhere/rows", transform="scale: inf")
    job.monsoon.write("net.prototxt", layers + memory_data("TEST", "none", "LMDB") + BODY)
    outline = json.loads(job.monsoon.run("outline", "--solver=solver.prototxt").stdout)
    assert outline["solver"]["base_lr"] == pytest.approx(0.01)
    assert "iter_size" not in outline["solver"]
    train, test = (entry["net"]["layer"] for entry in outline["nets"])
    assert (train[0]["type"], test[0]["type"], len(test) - len(train)) == (
        "CoSData",
        "MemoryData",
        1,
    )
    assert train[0]["cos_data_param"]["top"][0] == {
        "name": "data",
        "type": {"=": "RAW_IMAGE"},
        "channels": 1,
        "height": 6,
        "width": 6,
        "transform_param": {"scale": {"=": "inf"}},
    }
    job.monsoon.write("net.prototxt", NET.replace('"ReLU"', '"Relu"'))
    assert 'layer "relu"' in job.monsoon.fails("outline", "--model=net.prototxt")


def test_a_staged_source_is_in_the_folder_that_the_variable_names(job):
    job.monsoon.write("net.prototxt", NET.replace("train_lmdb", "$MONSOON_STAGED/rows"))
    (job.folder / "elsewhere").mkdir()
    (job.folder / "train_lmdb").rename(job.folder / "elsewhere/rows")
    assert "$MONSOON_STAGED/rows" in job.monsoon.fails("describe", "--model=net.prototxt")
    staged = {**os.environ, "MONSOON_STAGED": str(job.folder / "elsewhere")}
    described = job.monsoon.run("describe", "--model=net.prototxt", "--json", env=staged)
    assert json.loads(described.stdout)["blobs"]["data"] == [8, 1, 6, 6]


def test_a_dataframe_source_points_to_the_package(job):
    job.monsoon.write("rows/part-0.parquet", "")
    job.monsoon.write("net.prototxt", memory_data("TRAIN", "rows", "ImageDataFrame") + BODY)
    said = job.monsoon.fails("describe", "--model=net.prototxt")
    assert "only monsoon.spark reads a source_class of com.yahoo.ml.caffe.ImageDataFrame" in said
