"""Part of test_spark.py: bad input gets one line that names the cause."""

from unittest import mock

import pytest
from spark_nets import BODY, UNSOURCED, memory_data

PIXELS = "unhex(repeat('10', 36))"


def refusal(action, *arguments):
    from monsoon import MonsoonError

    with pytest.raises(MonsoonError) as caught:
        action(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rows(spark, *columns):
    return spark.range(0, 10, 1, 1).selectExpr("id", *columns)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            [f"{PIXELS} as data"],
            'layer "input": the DataFrame has no column "label", only id, data',
        ),
        (["id as data", "0 as label"], 'column "data" is bigint, but must be an image\'s bytes or'),
        ([f"{PIXELS} as data", "array(1) as label"], '"label" is array<int>, but must be a number'),
        (
            [f"{PIXELS} as data", "if(id = 7, null, 1) as label"],
            'the DataFrame: the row whose id is "7": column "label" is null',
        ),
        ([f"{PIXELS} as data", "'cat' as label"], "is 'cat', which is not a number"),
        ([f"{PIXELS} as data", "0.5 as label"], 'column "label" must hold whole numbers'),
        (["unhex('0102') as data", "0 as label"], "holds 2 bytes, but the image is 1 x 6 x 6"),
        (["array(1.0) as data", "0 as label"], "holds 1 values, but the layer takes 36"),
        (["array_repeat(double(null), 36) as data", "0 as label"], '"data" holds a null'),
        (
            [f"{PIXELS} as data", "if(id = 4, 3, 0) as label"],
            'layer "input": the DataFrame: row 4 of partition 0: label 3 is out of range',
        ),
    ],
)
def test_a_bad_column_is_named(spark, unsourced, columns, message):
    assert message in refusal(unsourced.fit, rows(spark, *columns))


def test_wrong_requests_are_refused(spark, ms, job, unsourced, estimator):
    good = rows(spark, f"{PIXELS} as data", "0 as label")
    assert refusal(unsourced.fit, good.where("id < 0")) == "the DataFrame has no rows"
    assert "names no source, so pass in a DataFrame" in refusal(unsourced.fit)
    assert "needs 5 task slots at once, but Spark has 4" in refusal(estimator(workers=5).fit, good)
    assert 'has no blob "hiden"; it has data,' in refusal(estimator(blobs=["hiden"]).fit, good)
    assert "none.caffemodel does not exist" in refusal(
        estimator(weights="none.caffemodel").fit, good
    )
    assert "base_rate" in refusal(estimator(overrides={"base_rate": 1}).fit, good)
    for source, kind, message in [
        ("none", "LMDB", "none is neither on the driver nor on every executor"),
        ("net.prototxt", "LMDB", "cannot read the LMDB"),
        ("none", "ImageDataFrame", "Path does not exist"),
        ("net.prototxt", "SeqImageDataSource", "not a SequenceFile"),
        ("none", "Mine", "the source_class com.yahoo.ml.caffe.Mine is none of"),
    ]:
        job.monsoon.write("net.prototxt", memory_data("TRAIN", source, kind) + BODY)
        said = refusal(estimator(overrides={"test_interval": 0}).fit)
        assert said.startswith('TRAIN layer "input": ')
        assert message in said
    with pytest.raises(TypeError, match="has no Param solvr"):
        ms.CaffeEstimator(solvr="solver.prototxt")


def test_a_model_refuses_what_it_cannot_do(spark, ms, job):
    job.train()
    job.monsoon.write("net.prototxt", UNSOURCED + BODY)
    model = ms.CaffeModel.fromFiles("net.prototxt", "out/small_iter_40.caffemodel")
    good = rows(spark, f"{PIXELS} as data", "0 as label")
    assert refusal(model.test, good.where("id < 0")) == "the DataFrame has no rows"
    assert model.transform(good.where("id < 0")).collect() == []
    assert 'no column "data"' in refusal(model.transform, good.drop("data"))
    assert 'two columns named "label"' in refusal(model.setBlobs(["label"]).transform, good)
    with pytest.raises(Exception, match=r'monsoon says: blob "loss" is 1, which has no part for'):
        model.setBlobs(["loss"]).transform(good).collect()


def test_an_executor_without_the_same_monsoon_is_named(spark, job, unsourced):
    good = rows(spark, f"{PIXELS} as data", "0 as label")

    def with_variables(**variables):
        with mock.patch.dict(spark.sparkContext.environment, variables):
            return refusal(unsourced.fit, good)

    assert "monsoon does not exist" in with_variables(MONSOON_BUILD=str(job.folder))
    job.monsoon.write("old/monsoon", "#!/bin/sh\necho monsoon 0.0.1\n").chmod(0o755)
    ours = job.monsoon.run("--version").stdout.strip()
    said = with_variables(MONSOON_BUILD=str(job.folder / "old"))
    assert f"has monsoon 0.0.1, but the driver has {ours}" in said
    job.monsoon.write("bare/sitecustomize.py", "import sys\nsys.modules['monsoon'] = None\n")
    said = with_variables(PYTHONPATH=str(job.folder / "bare"))
    assert "cannot run monsoon with" in said
    assert "No module named 'monsoon" in said
