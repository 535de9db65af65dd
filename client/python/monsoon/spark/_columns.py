"""Finds the columns that a layer needs and checks their types on the driver; reads and checks
their values on the executors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.ml.linalg import Vector, VectorUDT
from pyspark.sql import DataFrame, types

from ..errors import MonsoonError
from ._executors import task_context
from ._records import Floats, Image, Shape, shape_text, suffix_of

Row = Sequence[Any]

# CaffeOnSpark's, which has its labels as text.
IMAGE_SCHEMA = (
    "id string, label string, channels int, height int, width int, encoded boolean, data "
)

_SIZES = ("channels", "height", "width")
_LARGEST_EXACT = 2**24  # of the integers in a float32


def _is_number(kind: types.DataType) -> bool:
    return isinstance(kind, (types.NumericType, types.BooleanType))


def _is_numbers(kind: types.DataType) -> bool:
    if isinstance(kind, types.ArrayType):
        return _is_number(kind.elementType) or _is_numbers(kind.elementType)
    return isinstance(kind, VectorUDT)


def _is_bytes(kind: types.DataType) -> bool:
    if isinstance(kind, types.ArrayType):
        return isinstance(kind.elementType, types.ByteType)
    return isinstance(kind, types.BinaryType)


def _is_image(kind: types.DataType) -> bool:
    if isinstance(kind, types.StructType):
        return any(part.name in ("data", "image") and _is_bytes(part.dataType) for part in kind)
    return _is_bytes(kind)


_KINDS = {
    "a number": _is_number,
    "an integer": lambda kind: isinstance(kind, types.IntegralType),
    "a boolean": lambda kind: isinstance(kind, types.BooleanType),
    "text": lambda kind: isinstance(kind, types.StringType),
    "an array of numbers": _is_numbers,
    "an image's bytes": _is_image,
}


@dataclass
class Column:
    name: str
    index: int
    holds_image: bool

    def fail(self, cause: str) -> MonsoonError:
        return MonsoonError(f'column "{self.name}" {cause}')

    def value(self, row: Row) -> Any:
        if row[self.index] is None:
            raise self.fail("is null")
        return row[self.index]

    def floats(self, row: Row, count: int | None = None, whole: bool = False) -> Floats:
        value = self.value(row)
        try:
            exact = np.array(value.toArray() if isinstance(value, Vector) else value, np.float64)
        except (ValueError, TypeError):
            raise self.fail(
                f"is {value[:40]!r}, which is not a number"
                if isinstance(value, str)
                else "has inner arrays of different lengths"
            ) from None
        if count is not None and exact.size != count:
            raise self.fail(f"holds {exact.size} values, but the layer takes {count}")
        if not (np.abs(exact) <= np.finfo(np.float32).max).all():
            raise self.fail("holds a null, a NaN or a number too large for float32")
        if whole and not ((exact == exact.round()) & (np.abs(exact) <= _LARGEST_EXACT)).all():
            raise self.fail(f"must hold whole numbers up to {_LARGEST_EXACT:,}")
        return exact.astype(np.float32).reshape(-1)

    def label(self, row: Row) -> int:
        value = self.value(row)
        if type(value) is int and abs(value) <= _LARGEST_EXACT:
            return value
        if type(value) is str and value.isdecimal() and len(value) < 8:
            return int(value)
        return int(self.floats(row, 1, whole=True)[0])


class Finder:
    """Looks up a DataFrame's columns, under the other names that the user has given.

    With `narrows`, rows are those of `selected()`, so that Spark reads no other column.
    """

    def __init__(
        self, frame: DataFrame, renamed: Mapping[str, str] | None = None, narrows: bool = True
    ) -> None:
        if not isinstance(frame, DataFrame):
            raise MonsoonError(f"expected a DataFrame, not {type(frame).__name__}")
        self._frame, self._renamed, self._can_rename = frame, renamed or {}, renamed is not None
        self._names: list[str] = [] if narrows else list(frame.columns)

    def expect_renamed(self) -> None:
        for name in self._renamed.values():
            self._expect(name, "")

    def _expect(self, name: str, hint: str) -> None:
        if name not in self._frame.columns:
            present = ", ".join(self._frame.columns)
            raise MonsoonError(f'the DataFrame has no column "{name}", only {present}{hint}')

    def has(self, field: str) -> bool:
        return self._renamed.get(field, field) in self._frame.columns

    def need(self, field: str, *kinds: str) -> Column:
        name = self._renamed.get(field, field)
        hint = f'; rename one, or give columns={{"{field}": "NAME"}}'
        self._expect(name, hint if self._can_rename and name == field else "")
        if self._frame.columns.count(name) > 1:
            raise MonsoonError(f'the DataFrame has several columns named "{name}"')
        kind = self._frame.schema[name].dataType
        if kinds and not any(_KINDS[wanted](kind) for wanted in kinds):
            raise MonsoonError(
                f'column "{name}" is {kind.simpleString()}, but must be {" or ".join(kinds)}'
            )
        if name not in self._names:
            self._names.append(name)
        return Column(name, self._names.index(name), _is_image(kind))

    def maybe(self, field: str, *kinds: str) -> Column | None:
        return self.need(field, *kinds) if self.has(field) else None

    def id_column(self) -> Column | None:
        return self.maybe("id") or self.maybe("SampleID")

    def selected(self) -> DataFrame:
        return self._frame.select(*(quoted(name) for name in self._names))


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def blame_row(error: MonsoonError, row: Row, number: int, ids: Column | None) -> MonsoonError:
    if ids and row[ids.index] is not None:
        return MonsoonError(f'the row whose {ids.name} is "{row[ids.index]}": {error}')
    return MonsoonError(f"row {number} of partition {task_context().partitionId()}: {error}")


def _as_bytes(value: Any) -> bytes:
    if not isinstance(value, list):
        return bytes(value)
    return np.array(value, np.int8).tobytes()


class ImageColumns:
    """An image as bytes with CaffeOnSpark's columns beside them, as a struct, or as numbers.

    `shape` is the layer's, for where the row gives none.
    """

    def __init__(
        self, finder: Finder, field: str, shape: Shape = (0, 0, 0), takes_floats: bool = True
    ) -> None:
        self.data = finder.need(field, "an image's bytes", *["an array of numbers"] * takes_floats)
        self._sizes = [finder.maybe(name, "an integer") for name in _SIZES]
        self._encoded = finder.maybe("encoded", "a boolean")
        self._shape = shape

    def read(self, row: Row) -> Image:
        value = self.data.value(row)
        sizes: list[Any] = [column and row[column.index] for column in self._sizes]
        is_encoded = self._encoded and row[self._encoded.index]
        if isinstance(value, types.Row):  # Spark's image source, or CaffeOnSpark's captions
            parts = value.asDict()
            sizes = [parts.get("nChannels"), parts.get("height"), parts.get("width")]
            value, is_encoded = parts.get("data", parts.get("image")), None
        channels, height, width = (own or given for own, given in zip(sizes, self._shape))
        shape = channels or 0, height or 0, width or 0
        if not self.data.holds_image:
            floats = self.data.floats(row, math.prod(shape) or None)
            return Image(floats, shape if min(shape) else (len(floats), 1, 1))
        if not value or (isinstance(value, list) and None in value):
            raise self.data.fail("holds no image")
        data = _as_bytes(value)
        fits = min(shape) > 0 and len(data) == math.prod(shape)
        if is_encoded or (is_encoded is None and not fits):
            if suffix_of(data):
                return Image(data, is_encoded=True)
            if is_encoded:
                raise self.data.fail("is said to be encoded, but is not a PNG or JPEG file")
        if min(shape) < 1:
            raise self.data.fail("holds raw pixels, which need columns channels, height and width")
        if not fits:
            raise self.data.fail(f"holds {len(data)} bytes, but the image is {shape_text(shape)}")
        return Image(data, shape)


def image_row(name: str, label: int | str, image: Image) -> Row:
    """In IMAGE_SCHEMA."""
    data = image.data if isinstance(image.data, bytes) else image.data.tolist()
    return (name, str(label), *image.shape, image.is_encoded, data)


def expect_new_columns(frame: DataFrame, names: Sequence[str]) -> None:
    taken = [name.lower() for name in frame.columns]
    for name in names:
        if name.lower() in taken:
            raise MonsoonError(f'there would be two columns named "{name}"')
        taken.append(name.lower())


def with_columns(
    frame: DataFrame,
    names: Sequence[str],
    kind: types.DataType,
    extend: Callable[[Iterable[Row]], Iterator[Row]],
) -> DataFrame:
    """`extend` gives each row of a partition with the new values after its own."""
    expect_new_columns(frame, names)
    added = [types.StructField(name, kind, False) for name in names]
    schema = types.StructType([*frame.schema.fields, *added])
    rows = frame.rdd.mapPartitions(extend)
    return frame.sparkSession.createDataFrame(rows, schema, verifySchema=False)
