"""As much of Java's object serialization as the keys of CaffeOnSpark's SequenceFiles use:
tuples of strings, integers and booleans. Reading runs no code."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from ..errors import MonsoonError

_HEADER = b"\xac\xed\x00\x05"
_NULL, _REFERENCE, _CLASS, _OBJECT, _STRING = b"p", b"q", b"r", b"s", b"t"
_END_OF_BLOCK, _SERIALIZABLE = b"x", b"\x02"
_FIRST_HANDLE = 0x7E0000
_PRIMITIVES = {b"I": ">i", b"Z": ">?", b"J": ">q", b"S": ">h", b"B": ">b", b"F": ">f", b"D": ">d"}

# A class's fields, each with its type code, after those of the classes above it.
_Fields = list[tuple[bytes, str]]


class _Reader:
    def __init__(self, stream: bytes) -> None:
        self._stream, self._at = stream, 0
        self._handles: list[Any] = []

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._stream):
            raise ValueError
        return self._stream[self._at - count : self._at]

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def _text(self) -> str:
        """Java's UTF-8 spells NUL with two bytes, and each half of a surrogate pair apart."""
        halves = self.take(self._number(">H")).replace(b"\xc0\x80", b"\0")
        units = halves.decode("utf-8", "surrogatepass").encode("utf-16", "surrogatepass")
        return units.decode("utf-16", "replace")

    def _class(self) -> _Fields:
        fields: _Fields = []
        self._handles.append(fields)
        self._text()
        self.take(8)  # its version, which differs between releases of Scala
        if self.take(1) != _SERIALIZABLE:
            raise ValueError
        for _ in range(self._number(">H")):
            fields.append((self.take(1), self._text()))
            if fields[-1][0] == b"L":
                self.item()
        if self.take(1) != _END_OF_BLOCK:
            raise ValueError
        fields[:0] = self.item() or []
        return fields

    def _object(self) -> Any:
        fields, handle = self.item(), len(self._handles)
        self._handles.append(None)
        values = {
            name: self.item() if code == b"L" else self._number(_PRIMITIVES[code])
            for code, name in fields
        }
        is_boxed = list(values) == ["value"]
        self._handles[handle] = values["value"] if is_boxed else tuple(values.values())
        return self._handles[handle]

    def item(self) -> Any:
        code = self.take(1)
        if code == _NULL:
            return None
        if code == _REFERENCE:
            return self._handles[self._number(">I") - _FIRST_HANDLE]
        if code == _STRING:
            self._handles.append(self._text())
            return self._handles[-1]
        return {_CLASS: self._class, _OBJECT: self._object}[code]()


def read_tuple(stream: bytes) -> tuple[Any, ...]:
    """A Scala tuple's or a Pair's fields, which Java writes in the order of their names."""
    reader = _Reader(stream)
    try:
        if reader.take(len(_HEADER)) == _HEADER and isinstance(value := reader.item(), tuple):
            return value
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise MonsoonError("a key is not a serialized tuple, as those of CaffeOnSpark are")


def _text(text: str) -> bytes:
    wide = text.encode("utf-16-be", "surrogatepass")
    halves = "".join(map(chr, struct.unpack(f">{len(wide) // 2}H", wide)))
    data = halves.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")
    if len(data) > 0xFFFF:
        raise MonsoonError("its id is over 65,535 bytes")
    return struct.pack(">H", len(data)) + data


def _class(name: str, version: int, fields: Sequence[bytes], above: bytes = _NULL) -> bytes:
    head = _text(name) + struct.pack(">q", version) + _SERIALIZABLE + struct.pack(">H", len(fields))
    return _CLASS + head + b"".join(fields) + _END_OF_BLOCK + above


_NUMBER = _class("java.lang.Number", -8742448824652078965, [])
_INTEGER = _class("java.lang.Integer", 1360826667806852920, [b"I" + _text("value")], _NUMBER)
_BOOLEAN = _class("java.lang.Boolean", -3665804199014368530, [b"Z" + _text("value")])


def _value(value: str | int) -> bytes:
    if isinstance(value, str):
        return _STRING + _text(value)
    if isinstance(value, bool):
        return _OBJECT + _BOOLEAN + struct.pack(">?", value)
    return _OBJECT + _INTEGER + struct.pack(">i", value)


def write_tuple(values: Sequence[str | int], version: int) -> bytes:
    """`version` is the serialVersionUID of the reader's tuple class."""
    any_object = _STRING + _text("Ljava/lang/Object;")
    fields = [b"L" + _text(f"_{number + 1}") + any_object for number in range(len(values))]
    described = _class(f"scala.Tuple{len(values)}", version, fields)
    return _HEADER + _OBJECT + described + b"".join(map(_value, values))
