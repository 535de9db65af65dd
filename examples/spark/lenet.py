"""Trains LeNet from Parquet on Spark's executors, and fits logistic regression on its features.

Usage: spark-submit lenet.py TRAIN_LMDB TEST_LMDB OUTPUT
"""

import sys
from pathlib import Path

from monsoon.spark import CaffeEstimator, read_lmdb
from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.sql import DataFrame, SparkSession


def to_parquet(spark: SparkSession, lmdb: str, path: str) -> DataFrame:
    # MLlib wants a number for a label, where CaffeOnSpark's columns have text.
    read_lmdb(spark, lmdb).selectExpr("id", "int(label)", "data").write.parquet(path)
    return spark.read.parquet(path)


def main(train_lmdb: str, test_lmdb: str, output: str) -> None:
    spark = SparkSession.builder.appName("lenet").getOrCreate()
    train = to_parquet(spark, train_lmdb, f"{output}/train")
    test = to_parquet(spark, test_lmdb, f"{output}/test")

    lenet = CaffeEstimator(
        solver=Path(__file__).with_name("lenet_solver.prototxt"),
        output=f"{output}/snapshots",
        blobs=["f2"],
        outputCols=["features"],
    )
    pipeline = Pipeline(stages=[lenet, LogisticRegression(maxIter=20)]).fit(train)
    pipeline.save(f"{output}/pipeline")

    evaluator = MulticlassClassificationEvaluator(metricName="accuracy")
    print(f"accuracy {evaluator.evaluate(pipeline.transform(test)):.4f}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
