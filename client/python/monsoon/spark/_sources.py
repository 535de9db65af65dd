"""Reads what a data layer's `source` and `source_class` name."""

from __future__ import annotations

from pyspark.sql import DataFrame, SparkSession

from ..errors import MonsoonError
from ._executors import context_of, one_message
from ._lmdb import read_lmdb
from ._nets import Message, source_param
from ._places import Place
from ._sequence_files import read_sequence_file

_PACKAGE = "com.yahoo.ml.caffe."
_CLASSES = ("LMDB", "ImageDataFrame", "DataFrameSource", "SeqImageDataSource")


def class_of(layer: Message) -> str:
    name: str = layer.get("source_class", "LMDB").removeprefix(_PACKAGE)
    if name not in _CLASSES:
        raise MonsoonError(
            f"the source_class {layer['source_class']} is none of {_PACKAGE}{', '.join(_CLASSES)}; "
            "read that data into a DataFrame, and pass it in"
        )
    return name


def place_of(spark: SparkSession, layer: Message) -> Place:
    source = source_param(layer).get("source")
    if not source:
        raise MonsoonError("it names no source, so pass in a DataFrame")
    return Place(context_of(spark), source)


def read_source(spark: SparkSession, layer: Message) -> DataFrame:
    kind, place, param = class_of(layer), place_of(spark, layer), source_param(layer)
    if kind == "LMDB":
        return read_lmdb(spark, place.url)
    if kind == "SeqImageDataSource":
        return read_sequence_file(spark, place.url)
    with one_message(f"cannot read {place}"):
        frame = spark.read.load(place.url, format=param.get("dataframe_format", "parquet"))
        expressions = param.get("dataframe_column_select")
        return frame.selectExpr(*expressions) if expressions else frame
