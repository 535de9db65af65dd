"""CaffeOnSpark's SequenceFiles of images. A value is the image, and a key is a serialized tuple:
(id, label) for an image file, or (id, label, channels, height, width, encoded)."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from pyspark import RDD
from pyspark.sql import DataFrame, SparkSession

from ..errors import MonsoonError
from ._columns import IMAGE_SCHEMA, Row
from ._executors import context_of, on_executors, one_message
from ._java_objects import read_tuple, write_tuple
from ._labelled_images import convert_images
from ._places import PathLike, Place
from ._records import Image

_KEY_TYPES = (str, str, int, int, int, bool)


def _to_rows(pairs: Iterable[tuple[Any, Any]], shown: str) -> Iterator[Row]:
    for key, value in pairs:
        if not all(isinstance(part, (bytes, bytearray)) for part in (key, value)):
            raise MonsoonError(f"{shown}: its keys and values must be BytesWritable")
        try:
            fields = read_tuple(bytes(key))
        except MonsoonError as error:
            raise MonsoonError(f"{shown}: {error}") from None
        fields += (0, 0, 0, True) if len(fields) == 2 else ()
        if tuple(map(type, fields)) != _KEY_TYPES:
            raise MonsoonError(f"{shown}: the key {fields!r:.200} is not of an id and a label")
        yield (*fields, bytes(value))


def read_sequence_file(spark: SparkSession, path: PathLike) -> DataFrame:
    """A SequenceFile, or a folder of them, with the columns of `read_lmdb`."""
    context = context_of(spark)
    place = Place(context, path)
    with one_message(f"cannot read the SequenceFile {place}"):
        pairs: RDD[tuple[Any, Any]] = context.sequenceFile(place.url)
    rows = pairs.mapPartitions(on_executors(_to_rows, str(place), lazy=True))
    return spark.createDataFrame(rows, IMAGE_SCHEMA + "binary", verifySchema=False)


def _to_pair(version: int, name: str, label: int, image: Image) -> tuple[bytes, bytes]:
    if not isinstance(image.data, bytes):
        raise MonsoonError("it holds floats, which CaffeOnSpark's SequenceFiles cannot")
    return write_tuple((name, str(label), *image.shape, image.is_encoded), version), image.data


def write_sequence_file(frame: DataFrame, path: PathLike) -> None:
    """Writes a folder with a SequenceFile for each partition."""
    context: Any = context_of(frame.sparkSession)
    place = Place(context, path)
    # Java refuses a class of another version, so this takes that of the cluster's own Scala.
    tuple_class = context._jvm.java.lang.Class.forName("scala.Tuple6")
    version = context._jvm.java.io.ObjectStreamClass.lookup(tuple_class).getSerialVersionUID()
    pairs = convert_images(frame, functools.partial(_to_pair, version), lazy=True)
    with one_message(f"cannot write {place}"), place.removed_on_failure():
        pairs.saveAsSequenceFile(place.url)
