"""Part of test_spark.py: training, features and MLlib."""

import json
import shutil

import numpy as np
import pytest
from harness import FASHION, ROOT
from spark_nets import BODY, STEPS, caption_net, cos_data, memory_data
from training import RECORDS, read_model


def assert_same_weights(model, expected_path):
    path = expected_path.with_name("from_spark.caffemodel")
    model.saveWeights(path)
    np.testing.assert_equal(read_model(path), read_model(expected_path))


def test_lenet_from_parquet_feeds_logistic_regression(spark, ms, monsoon):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.classification import LogisticRegression

    files = [FASHION / f"t10k-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    monsoon.run("convert", "idx", *files, "fashion")
    rows = ms.read_lmdb(spark, "fashion").selectExpr("id", "int(label)", "data")
    rows.where("id < '00003000'").write.parquet(f"file:{monsoon.folder}/parquet")
    rows = spark.read.parquet(f"file:{monsoon.folder}/parquet")

    solver = ROOT / "examples/spark/lenet_solver.prototxt"
    lenet = ms.CaffeEstimator(solver=solver, maxIter=300, workers=2, device="cpu")
    lenet.setBlobs(["f2"]).setOutputCols(["features"]).setFlags(["--threads=1"])
    lenet.setValidationIndicatorCol("held").setOverrides({"test_iter": 5})
    known = rows.where("id < '00002400'").selectExpr("*", "id >= '00002000' as held")
    pipeline = Pipeline(stages=[lenet, LogisticRegression(maxIter=10)]).fit(known)
    summary = pipeline.stages[0].summary
    assert (summary["iterations"], summary["workers"], summary["servers"]) == (300, 2, 2)
    assert summary["test"]["accuracy"] > 0.6

    pipeline.save("viewfs://cluster/far/pipeline")
    loaded = PipelineModel.load("viewfs://cluster/far/pipeline")
    unseen = rows.where("id >= '00002400'").withColumnRenamed("label", "truth")
    answers = loaded.transform(unseen).select("truth", "prediction").collect()
    assert len(answers) == 600
    assert np.mean([truth == prediction for truth, prediction in answers]) > 0.6
    assert loaded.stages[0].uid == pipeline.stages[0].uid
    assert loaded.stages[0].summary == summary


def test_each_source_class_trains_as_its_lmdb_does(spark, ms, job, estimator):
    """Four test nets, each with another source, and a fifth source to train on."""
    job.train("--consistency=sync", "--workers=2")
    train, test = (ms.read_lmdb(spark, f"{name}_lmdb") for name in ("train", "test"))
    ms.write_sequence_file(train, "viewfs://cluster/far/train.seq")
    ms.write_lmdb(test, "viewfs://cluster/far/test_lmdb")
    test.write.parquet(f"{job.folder}/parquet")
    test.selectExpr("label as kind", "data as pixels").write.orc(f"{job.folder}/orc")
    selection = (
        'dataframe_column_select: ["kind as label", "pixels as data"] dataframe_format: "orc"'
    )
    tests = [
        memory_data("TEST", "viewfs://cluster/far/test_lmdb/", "LMDB"),
        memory_data("TEST", "file:test_lmdb", "LMDB"),
        memory_data("TEST", "orc", "ImageDataFrame", selection),
        cos_data("TEST", f"file://{job.folder}/parquet"),
    ]
    for index, layer in enumerate(tests):
        job.monsoon.write(f"test{index}.prototxt", layer + BODY)
    source = memory_data("TRAIN", "viewfs://cluster/far/train.seq", "SeqImageDataSource")
    job.monsoon.write("net.prototxt", source + BODY)
    nets = [f'"test{index}.prototxt"' for index in range(len(tests))]
    overrides = {"test_net": nets, "test_iter": [RECORDS // 8] * len(tests)}

    model = estimator(consistency="sync", overrides=overrides).fit()
    assert_same_weights(model, job.folder / "out/small_iter_40.caffemodel")
    assert model.summary["test_nets"] == [job.summary()["test"]] * len(tests)
    assert model.test() == pytest.approx(job.summary()["test"], rel=1e-5)


def test_it_goes_on_from_a_snapshot_or_from_weights(spark, ms, job, estimator, session_folder):
    job.train("--set=snapshot=20")
    rows = ms.read_lmdb(spark, "train_lmdb")
    output = "viewfs://cluster/far/run 1"
    first = estimator(workers=1, maxIter=20, output=output, overrides={"snapshot": 10}).fit(rows)
    written = {path.name for path in (session_folder / "far/run 1").iterdir()}
    snapshots = {
        f"small_iter_{k}.{kind}" for k in (10, 20) for kind in ("caffemodel", "solverstate")
    }
    assert written >= {*snapshots, "summary.json"}
    assert_same_weights(first, job.folder / "out/small_iter_20.caffemodel")

    resumed = estimator(workers=1, snapshot=f"{output}/small_iter_10.solverstate").fit(rows)
    assert_same_weights(resumed, job.folder / "out/small_iter_40.caffemodel")

    job.train("--weights=out/small_iter_20.caffemodel", output="tuned")
    tuned = estimator(workers=1, weights=f"{output}/small_iter_20.caffemodel").fit(rows)
    assert_same_weights(tuned, job.folder / "tuned/small_iter_40.caffemodel")


def test_features_stay_with_their_rows(spark, ms, job):
    from pyspark.ml.linalg import DenseVector, Vectors

    job.train()
    weights = "out/small_iter_40.caffemodel"
    flags = f"--weights={weights}", "--blobs=data,hidden,score,label", "--output=blobs"
    job.monsoon.run("features", "--model=net.prototxt", *flags)
    expected = {name: np.load(f"blobs/{name}.npy") for name in ("data", "hidden", "score", "label")}
    model = ms.CaffeModel.fromFiles("net.prototxt", weights, blobs=["hidden", "score"])

    # Partitions of uneven sizes, one of them empty, and none of whole batches.
    rows = model.readSource().where("id < '00000037'").selectExpr("*", "array(id) as `a.b`")
    rows = rows.union(rows.selectExpr("*").where("id = '00000005'"))
    found = model.transform(rows.drop("label")).collect()
    assert [row.id for row in found] == [f"{number:08d}" for number in (*range(37), 5)]
    for row in found:
        assert isinstance(row.hidden, DenseVector)
        assert row["a.b"] == [row.id]
        np.testing.assert_allclose(row.hidden, expected["hidden"][int(row.id)], atol=1e-5)

    taken = [*range(37), 5]
    scores, labels = expected["score"][taken], expected["label"][taken].astype(int)
    losses = np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(taken)), labels]
    means = {"accuracy": np.mean(scores.argmax(axis=1) == labels), "loss": losses.mean()}
    assert model.test(rows) == pytest.approx(means, abs=1e-5)

    deploy = (
        'input: "data" input_dim: [4, 1, 6, 6]\n' + BODY[: BODY.rindex('layer {\n  name: "acc')]
    )
    job.monsoon.write("deploy.prototxt", deploy)
    model = ms.CaffeModel.fromFiles("deploy.prototxt", weights, columns={"data": "x"})
    vectors = [(Vectors.dense(image.ravel()),) for image in expected["data"][:5]]
    found = model.transform(spark.createDataFrame(vectors, ["x"])).collect()
    np.testing.assert_allclose([row.score for row in found], expected["score"][:5], atol=1e-5)


def test_an_lstm_learns_captions_through_cos_data(spark, ms, monsoon):
    from PIL import Image

    sentences = {"red": "A red bus stops.", "blue": "Two blue boats, one sail", "lime": "Grass!"}
    (monsoon.folder / "images").mkdir()
    for colour in sentences:
        Image.new("RGB", (9, 7), colour).save(f"images/{colour}.jpg")
    coco = {
        "images": [{"id": c, "file_name": f"{c}.jpg", "height": 7, "width": 9} for c in sentences],
        "annotations": [
            {"id": number, "image_id": colour, "caption": sentence}
            for number, (colour, sentence) in enumerate([*sentences.items()] * 3)
        ],
    }
    monsoon.write("captions.json", json.dumps(coco))
    captions = ms.read_coco(spark, "captions.json", "images")
    vocabulary = ms.build_vocabulary(captions)
    rows = ms.encode_captions(captions, vocabulary, STEPS).cache()
    bus = rows.where("id = '0'").first()
    tokens = [vocabulary.index(word) + 1 for word in ("a", "red", "bus", "stops")]
    assert bus.input_sentence == [0, *tokens, 0, 0, 0]
    assert bus.cont_sentence == [0, 1, 1, 1, 1, 0, 0, 0]
    assert bus.target_sentence == [*tokens, 0, -1, -1, -1]

    monsoon.write("captions.prototxt", caption_net(len(vocabulary) + 1))
    solver = """net: "captions.prototxt" type: "Adam" base_lr: 0.03 lr_policy: "fixed" max_iter: 150
        momentum: 0.9 test_iter: 0 test_interval: 0 test_state { stage: "speak" } random_seed: 1"""
    monsoon.write("solver.prototxt", solver)
    padded = "transform(input_sentence, (x, i) -> if(target_sentence[i] < 0, -1, x)) as padded"
    estimator = ms.CaffeEstimator(solver="solver.prototxt", blobs=["best"], consistency="sync")
    estimator.setParams(workers=2, device="cpu", flags=["--threads=1"])
    as_theirs = rows.selectExpr("*", padded)
    model = estimator.fit(as_theirs, {estimator.columns: {"input_sentence": "padded"}})
    spoken = ms.decode_captions(model.transform(as_theirs), vocabulary, "best").collect()
    assert {(row.file, row.decoded) for row in spoken} == {
        ("red.jpg", "a red bus stops"),
        ("blue.jpg", "two blue boats , one sail"),
        ("lime.jpg", "grass !"),
    }
    rows.unpersist()


def test_a_mean_file_travels_and_is_saved_with_the_model(spark, ms, job, estimator):
    job.monsoon.run("convert", "mean", "train_lmdb", "mean.binaryproto")
    transform = 'scale: 0.004 mean_file: "mean.binaryproto"'
    plain = (job.folder / "net.prototxt").read_text().replace("scale: 0.004", transform)
    job.monsoon.write("net.prototxt", plain)
    job.train()
    layers = [cos_data(phase, "", "ENCODED_IMAGE", transform) for phase in ("TRAIN", "TEST")]
    job.monsoon.write("net.prototxt", "".join(layers) + BODY)
    estimator(workers=1).save(f"{job.folder}/estimator")
    model = ms.CaffeEstimator.load(f"{job.folder}/estimator").fit(ms.read_lmdb(spark, "train_lmdb"))
    assert_same_weights(model, job.folder / "out/small_iter_40.caffemodel")

    model.save("model")
    (job.folder / "mean.binaryproto").unlink()
    scores = ms.CaffeModel.load("model").test(ms.read_lmdb(spark, "test_lmdb"))
    assert scores == pytest.approx(job.summary()["test"], rel=1e-5)


def test_a_model_of_version_1_loads(spark, ms, monsoon):
    shutil.copytree(ROOT / "test/files/spark_model_1", "model")
    model = ms.CaffeModel.load("model")
    (row,) = model.transform(spark.createDataFrame([([3.0, 5.0],)], "x array<float>")).collect()
    assert list(row.y) == [2 * (3 - 1) + 2 * (5 - 2)]
    monsoon.write("model/data/contents.json", '{"version": 2}')
    with pytest.raises(RuntimeError, match="model is of version 2, and this monsoon reads 1"):
        ms.CaffeModel.load("model")
