"""Turns a DataFrame's rows into the records that a net's data layers read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ..errors import MonsoonError
from ._columns import Finder, ImageColumns, Row, blame_row
from ._nets import Message, Net, source_param
from ._records import Image, Shape, pack_datum, pack_named, pack_values, shape_text

Records = tuple[bytes, ...]  # one for each fed layer


def _declared_shape(message: Message) -> Shape:
    return message.get("channels", 0), message.get("height", 0), message.get("width", 0)


class _DatumEncoder:
    """For Data and MemoryData."""

    def __init__(self, finder: Finder, layer: Message) -> None:
        self._shape = _declared_shape(source_param(layer))
        self._crop = layer.get("transform_param", {}).get("crop_size")
        self._image = ImageColumns(finder, "data", self._shape)
        has_label = len(layer.get("top", [])) > 1
        self._label = finder.need("label", "a number", "text") if has_label else None

    def _fits(self, shape: Shape) -> bool:
        channels, height, width = self._shape
        is_cut = self._crop == height == width and min(shape[1:]) >= height
        return not channels or shape == self._shape or (shape[0] == channels and is_cut)

    def encode(self, row: Row) -> bytes:
        image = self._image.read(row)
        if not image.is_encoded and not self._fits(image.shape):
            if not isinstance(image.data, bytes):
                raise self._image.data.fail(
                    f"is {shape_text(image.shape)}, but the layer takes {shape_text(self._shape)}"
                )
            image = Image(image.as_file(), is_encoded=True)  # which the layer scales
        return pack_datum(image, self._label.label(row) if self._label else 0)


class _TopEncoder:
    """For one top of CoSData."""

    def __init__(self, finder: Finder, top: Message, is_token_input: bool) -> None:
        if "name" not in top:
            raise MonsoonError("each top { } needs a column's name")
        self._name: str = top["name"]
        self._type: str = top.get("type", {"=": "STRING"})["="]
        self._shape = _declared_shape(top)
        axes = self._shape[: top.get("sample_num_axes", 3)]
        self._count = math.prod(max(size, 1) for size in axes)
        self._is_token_input = is_token_input
        self._image = None
        if "IMAGE" in self._type:
            self._image = ImageColumns(finder, self._name, self._shape, takes_floats=False)
            self._column = self._image.data
        elif self._type.endswith("ARRAY"):
            self._column = finder.need(self._name, "an array of numbers")
        else:
            self._column = finder.need(self._name, "a number", *["text"] * (self._type == "STRING"))

    def _image_bytes(self, image: Image) -> bytes:
        if self._type != "RAW_IMAGE":
            return image.as_file()
        if image.is_encoded:
            raise self._column.fail("is a PNG or JPEG file, so its top needs type: ENCODED_IMAGE")
        if image.shape != self._shape:
            raise self._column.fail(
                f"is {shape_text(image.shape)}, but the layer takes {shape_text(self._shape)}"
            )
        return image.planes()

    def encode(self, row: Row) -> bytes:
        if self._image:
            return pack_named(self._name, pack_values(self._image_bytes(self._image.read(row))))
        values = self._column.floats(row, self._count, whole=self._type.startswith("INT"))
        if self._is_token_input:
            # CaffeOnSpark pads sentences with -1 in every column, and Embed has no row -1.
            values[values == -1] = 0
        return pack_named(self._name, pack_values(values))


class _FieldsEncoder:
    def __init__(self, finder: Finder, layer: Message, net: Net) -> None:
        tops, blobs = source_param(layer).get("top", []), layer.get("top", [])
        if len(tops) != len(blobs):
            raise MonsoonError(
                f"it has {len(blobs)} tops, but cos_data_param describes {len(tops)}"
            )
        self._tops = [
            _TopEncoder(finder, top, net.is_token_input(blob)) for top, blob in zip(tops, blobs)
        ]

    def encode(self, row: Row) -> bytes:
        return b"".join(top.encode(row) for top in self._tops)


class RowEncoder:
    """Made on the driver, where it checks the schema, and used on the executors."""

    def __init__(self, finder: Finder, net: Net, layers: list[Message]) -> None:
        self._encoders: list[_DatumEncoder | _FieldsEncoder] = []
        for layer in layers:
            try:
                self._encoders.append(
                    _FieldsEncoder(finder, layer, net)
                    if layer["type"] == "CoSData"
                    else _DatumEncoder(finder, layer)
                )
            except MonsoonError as error:
                raise MonsoonError(f'layer "{layer["name"]}": {error}') from None
        self._ids = finder.id_column()

    def encode(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Records]]:
        for number, row in enumerate(rows):
            try:
                records = tuple(encoder.encode(row) for encoder in self._encoders)
            except MonsoonError as error:
                raise blame_row(error, row, number, self._ids) from None
            yield row, records
