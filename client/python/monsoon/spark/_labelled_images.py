"""What the converters' writers share: a DataFrame's rows as names, labels and images."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyspark import RDD
from pyspark.sql import DataFrame

from ..errors import MonsoonError
from ._columns import Column, Finder, ImageColumns, Row, blame_row
from ._executors import checked, context_of, on_executors
from ._records import Image

Conversion = Callable[[str, int, Image], Any]  # of an id, which may be empty, a label and an image


def _convert(
    rows: Iterable[Row], images: ImageColumns, labels: Column, ids: Column | None, to: Conversion
) -> Iterator[Any]:
    for number, row in enumerate(rows):
        name = "" if not ids or row[ids.index] is None else str(row[ids.index])
        try:
            converted = to(name, labels.label(row), images.read(row))
        except MonsoonError as error:
            raise blame_row(error, row, number, ids) from None
        yield converted


def convert_images(frame: DataFrame, to: Conversion, lazy: bool) -> RDD[Any]:
    finder = Finder(frame)
    context_of(frame.sparkSession)
    images, labels = ImageColumns(finder, "data"), finder.need("label", "a number", "text")
    convert = on_executors(_convert, images, labels, finder.id_column(), to, lazy=lazy)
    if frame.isEmpty():
        raise MonsoonError("the DataFrame has no rows")
    return finder.selected().rdd.mapPartitions(convert)


def stream_images(frame: DataFrame, to: Conversion) -> Iterator[Any]:
    """In order, to the driver, which holds one partition at a time."""
    return checked(convert_images(frame, to, lazy=False).toLocalIterator())
