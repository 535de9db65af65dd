"""Caffe's Datum and our NamedFields (proto/caffe.proto), and the image that a row holds.

In a row, as in CaffeOnSpark's, raw pixels are interleaved. In a Datum they are planes.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ..errors import MonsoonError

Floats = NDArray[np.float32]
Shape = tuple[int, int, int]  # channels, height, width

_VARINT, _BYTES, _FIXED32 = 0, 2, 5
_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOAT_DATA, _ENCODED = range(1, 8)
_SIGNATURES = {b"\x89PNG\r\n\x1a\n": ".png", b"\xff\xd8\xff": ".jpg"}


def suffix_of(data: bytes) -> str | None:
    """If these are the bytes of a PNG or JPEG file."""
    return next((suffix for start, suffix in _SIGNATURES.items() if data.startswith(start)), None)


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape)) or "1"


class Image(NamedTuple):
    data: bytes | Floats  # floats are in a blob's order
    shape: Shape = (0, 0, 0)  # an encoded image needs none
    is_encoded: bool = False

    def planes(self) -> bytes:
        assert isinstance(self.data, bytes)
        if self.shape[0] == 1:
            return self.data
        return np.frombuffer(self.data, np.uint8).reshape(-1, self.shape[0]).T.tobytes()

    def as_file(self) -> bytes:
        """Raw pixels become a PNG."""
        if not isinstance(self.data, bytes):
            raise MonsoonError("it holds floats, which an image file cannot")
        if self.is_encoded:
            return self.data
        channels, height, width = self.shape
        modes = {1: ("L", "L"), 3: ("RGB", "BGR"), 4: ("RGBA", "BGRA")}
        if channels not in modes:
            raise MonsoonError(f"it has {channels} channels, which an image file cannot")
        mode, order = modes[channels]
        file = io.BytesIO()
        image = PIL.Image.frombytes(mode, (width, height), self.data, "raw", order)
        image.save(file, "PNG", compress_level=1)
        return file.getvalue()


def _varint(value: int) -> bytes:
    value &= 2**64 - 1
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


def _number_field(number: int, value: int) -> bytes:
    return bytes([number << 3 | _VARINT]) + _varint(value)


def _bytes_field(number: int, value: bytes) -> bytes:
    return bytes([number << 3 | _BYTES]) + _varint(len(value)) + value


def pack_values(values: bytes | Floats) -> bytes:
    """A Datum of nothing else, as NamedFields holds."""
    if isinstance(values, bytes):
        return _bytes_field(_DATA, values)
    return _bytes_field(_FLOAT_DATA, values.astype("<f4").tobytes())


def pack_named(name: str, datum: bytes) -> bytes:
    """One field of a NamedFields record, which is these joined."""
    return _bytes_field(1, _bytes_field(1, name.encode()) + _bytes_field(2, datum))


def pack_datum(image: Image, label: int) -> bytes:
    is_raw = isinstance(image.data, bytes) and not image.is_encoded
    sizes = zip((_CHANNELS, _HEIGHT, _WIDTH), image.shape)
    return b"".join(
        [
            *(_number_field(number, size) for number, size in sizes if size),
            pack_values(image.planes() if is_raw else image.data),
            _number_field(_LABEL, label),
            _number_field(_ENCODED, 1) if image.is_encoded else b"",
        ]
    )


def _read_varint(record: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (record[at] & 127) << shift
        at += 1
        if record[at - 1] < 128:
            return value, at
    raise IndexError


def _fields(record: bytes) -> Iterator[tuple[int, int, Any]]:
    at = 0
    while at < len(record):
        tag, at = _read_varint(record, at)
        number, kind = tag >> 3, tag & 7
        value, at = (4, at) if kind == _FIXED32 else _read_varint(record, at)
        if kind == _VARINT:
            yield number, kind, (value + 2**31) % 2**32 - 2**31
        elif kind in (_BYTES, _FIXED32) and at + value <= len(record):
            yield number, kind, record[at : at + value]
            at += value
        else:
            raise IndexError


def unpack_datum(record: bytes) -> tuple[Image, int]:
    numbers: dict[int, int] = {}
    data, floats = b"", []
    try:
        for number, kind, value in _fields(record):
            if kind == _VARINT:
                numbers[number] = value
            elif number == _DATA:
                data = value
            elif number == _FLOAT_DATA:
                floats.append(value)
        values = data or np.frombuffer(b"".join(floats), "<f4")
    except (IndexError, ValueError):
        raise MonsoonError("not a Caffe Datum, or a damaged one") from None
    shape = numbers.get(_CHANNELS, 0), numbers.get(_HEIGHT, 0), numbers.get(_WIDTH, 0)
    label = numbers.get(_LABEL, 0)
    if not len(values):
        raise MonsoonError("not a Caffe Datum, or one that holds no data")
    if numbers.get(_ENCODED) and data:
        return Image(data, shape, True), label
    if min(shape) < 1 or len(values) != shape[0] * shape[1] * shape[2]:
        raise MonsoonError(f"its shape is {shape_text(shape)}, but it holds {len(values)} values")
    if data and shape[0] > 1:
        values = np.frombuffer(data, np.uint8).reshape(shape[0], -1).T.tobytes()
    return Image(values, shape), label
