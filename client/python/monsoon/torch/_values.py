"""Copies between a model's tensors and a session's arrays.

The model's tensors stay the script's: none is given another storage or shown to NumPy. Values
travel in row-major order, whatever a tensor's own layout.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..arrays import Floats
from ..errors import UsageError, WrongTypeError
from ..session import Rule, Session
from . import _cuda

_CONVERTED = (torch.float32, torch.float16, torch.bfloat16)
_Memory = ctypes.c_char * (1 << 46)  # longer than any tensor; it is only laid over an address
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def objection(name: str, parameter: torch.Tensor) -> UsageError | None:
    """Why the servers cannot hold it."""
    if torch.nn.parameter.is_lazy(parameter):
        return UsageError(f'"{name}" has no shape yet: run the model once before the optimizer')
    if parameter.dtype not in _CONVERTED:
        return WrongTypeError(
            f'"{name}" is {parameter.dtype}, but the servers keep float32: use that, float16 or '
            "bfloat16"
        )
    if parameter.layout != torch.strided or parameter.is_meta:
        kind = "on the meta device" if parameter.is_meta else parameter.layout
        return WrongTypeError(f'"{name}" is {kind}, not a dense tensor with values')
    return None


def as_array(values: torch.Tensor | float) -> Floats:
    if not isinstance(values, torch.Tensor):
        return np.array(values, np.float32)
    array: Floats = values.detach().to("cpu", torch.float32, copy=True).numpy()
    return array


def zeros(*shape: int) -> Floats:
    """They take no memory."""
    return np.broadcast_to(np.float32(0), shape)


def bits(values: torch.Tensor) -> torch.Tensor:
    flat = values.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(
        torch.uint8
    )


def _is_in_host_memory(values: torch.Tensor) -> bool:
    """Whether its bits lie at its address, in row-major order. Reading them there spares a step
    several of PyTorch's operations for each tensor, which add up for a small model."""
    return bool(
        type(values) in (torch.Tensor, torch.nn.Parameter)
        and values.is_cpu
        and values.layout is torch.strided
        and values.is_contiguous()
        and values.numel()
        and not (values.is_conj() or values.is_neg())
    )


def _host_bits(values: torch.Tensor) -> NDArray[np.uint8]:
    """Only good until the tensor changes. Its own `numpy` would forbid it ever to be resized."""
    memory = memoryview(_Memory.from_address(values.data_ptr()))
    return np.frombuffer(memory, np.uint8, values.nbytes)


def _is_unchanged(one: torch.Tensor, other: torch.Tensor) -> bool:
    """NaN differs from itself, but its bits do not."""
    if one.dtype != other.dtype or one.device != other.device:
        other = other.to(one)
    if one.shape == other.shape and _is_in_host_memory(one) and _is_in_host_memory(other):
        return not _memcmp(one.data_ptr(), other.data_ptr(), one.nbytes)
    return bool(torch.equal(one, other) or torch.equal(bits(one), bits(other)))


def differ(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """For each two tensors of one shape, in the first one's type."""
    on_gpus = iter(_cuda.differ([pair for pair in pairs if _cuda.is_on_gpu(pair[0])]))
    return [next(on_gpus) if _cuda.is_on_gpu(x) else not _is_unchanged(x, y) for x, y in pairs]


def as_bytes(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Each one's bits, with one copy from each device."""
    if all(map(_is_in_host_memory, tensors)):
        return [_host_bits(each).tobytes() for each in tensors]
    flat, found = [bits(each) for each in tensors], {}
    for device in {each.device for each in flat}:
        places = [place for place, each in enumerate(flat) if each.device == device]
        joined, start = torch.cat([flat[place] for place in places]), 0
        joined = (_cuda.fetch(joined) if _cuda.is_on_gpu(joined) else joined.cpu()).numpy()
        for place in places:
            found[place] = joined[start : start + len(flat[place])].tobytes()
            start += len(flat[place])
    return [found[place] for place in range(len(flat))]


def write_bytes(writes: Sequence[tuple[torch.Tensor, bytes, torch.dtype]]) -> None:
    """Gives each target the values whose bits these are, with one copy to each device."""
    for device in {target.device for target, _, _ in writes}:
        own = [each for each in writes if each[0].device == device]
        padded = [data + bytes(-len(data) % 16) for _, data, _ in own]
        joined = torch.frombuffer(bytearray().join(padded), dtype=torch.uint8)
        joined = _cuda.send(joined, device) if _cuda.is_on_gpu(own[0][0]) else joined.to(device)
        starts = itertools.accumulate(map(len, padded), initial=0)
        _cuda.copy_all(
            [
                (target, joined[start : start + len(data)].view(dtype).view(target.shape))
                for (target, data, dtype), start in zip(own, starts)
            ]
        )


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Sums of whole numbers, so that neither the device nor the threads change it."""
    sums: list[Any] = []
    for each in tensors:
        # NumPy is the quicker to begin, and PyTorch the quicker to add.
        if _is_in_host_memory(each) and each.nbytes % 8 == 0 and each.nbytes <= 64 << 10:
            sums.append(np.add.reduce(_host_bits(each).view(np.int64)))
            continue
        flat = bits(each)
        if len(flat) % 8 or flat.storage_offset() % 8:
            padded = flat.new_zeros(-(-len(flat) // 8) * 8)
            padded[: len(flat)] = flat
            flat = padded
        sums.append(flat.view(torch.int64).sum())
    fetched = iter(as_bytes([each for each in sums if torch.is_tensor(each)]))
    return zlib.crc32(b"".join(next(fetched) if torch.is_tensor(x) else x.tobytes() for x in sums))


def digest(batch: object) -> int:
    """Of the tensors, numbers and text in a batch."""
    if isinstance(batch, torch.Tensor):
        is_plain = batch.layout == torch.strided and not (batch.is_nested or batch.is_meta)
        return zlib.crc32(as_bytes([batch])[0]) if is_plain and batch.numel() else 0
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)):
        batch = str([digest(each) for each in batch])
    return zlib.crc32(repr(batch).encode()) if isinstance(batch, (str, int, float)) else 0


class Shared:
    """One tensor on the servers. Its arrays and its place are there once it is bound."""

    weights: torch.Tensor
    gradient: torch.Tensor
    place: _cuda.Place

    def __init__(self, session: Session, name: str, initial: Floats, **options: Any) -> None:
        self.name, self.shape = name, torch.Size(initial.shape)
        self.remote = session.tensor(name, initial, **options)
        self.index = self.remote._index


def bind(session: Session, tensors: Sequence[Shared]) -> None:
    """Once the session has started."""
    assert all(one.index + 1 == other.index for one, other in itertools.pairwise(tensors))
    for each in tensors:
        each.weights = torch.from_numpy(each.remote.weights)
        each.gradient = torch.from_numpy(each.remote.gradient)
    arrays = [each.weights for each in tensors], [each.gradient for each in tensors]
    for each, place in zip(tensors, _cuda.places(session, *arrays) if tensors else ()):
        each.place = place


def download(copies: Sequence[tuple[Shared, torch.Tensor]], to_gradients: bool = True) -> None:
    """Copies each source to its tensor's gradient array, or else to its weights."""
    from_gpus = []
    with torch.no_grad():
        for shared, source in copies:
            dense = source if source.layout is torch.strided else source.to_dense()
            if _cuda.is_on_gpu(source):
                from_gpus.append((shared.place, dense))
            else:
                (shared.gradient if to_gradients else shared.weights).copy_(dense)
        if from_gpus:
            _cuda.download(from_gpus, to_gradients)


def upload(copies: Sequence[tuple[Shared, torch.Tensor]], divisor: float = 1) -> None:
    """Copies the servers' weights to each target, without counting as a change to it."""
    to_gpus = []
    for shared, target in copies:
        if _cuda.is_on_gpu(target):
            to_gpus.append((shared.place, target))
        elif divisor == 1:
            target.data.copy_(shared.weights)
        elif target.is_cpu:
            torch.div(shared.weights, divisor, out=target.data)
        else:
            target.data.copy_(shared.weights / divisor)
    if to_gpus:
        _cuda.upload(to_gpus, divisor)


def add_gradient_arrays(sums: Sequence[tuple[Shared, torch.Tensor]]) -> None:
    """To each target, likewise."""
    for shared, target in sums:
        if not _cuda.is_on_gpu(target):
            target.data.add_(shared.gradient.to(target.device))
    if on_gpus := [(shared.place, target) for shared, target in sums if _cuda.is_on_gpu(target)]:
        _cuda.add_gradient_arrays(on_gpus)


class Parameter(Shared):
    def __init__(self, session: Session, name: str, local: torch.Tensor, **options: Any) -> None:
        super().__init__(session, name, as_array(local), **options)
        self.local = local

    def check(self) -> None:
        if self.local.shape != self.shape:
            raise UsageError(
                f'"{self.name}" has changed its shape from {tuple(self.shape)} to '
                f"{tuple(self.local.shape)} since the optimizer was made"
            )
        if error := objection(self.name, self.local):
            raise error


class Blob:
    """Bytes in a tensor on the servers, after their count."""

    def __init__(
        self,
        session: Session,
        name: str,
        capacity: int,
        rule: Rule,
        initial: bytes = b"",
        **options: Any,
    ) -> None:
        self.capacity, count = capacity, 2 + math.ceil(capacity / 4)
        values = np.zeros(count, np.float32) if initial else zeros(count)
        if initial:
            self._write(values, initial)
        self._remote = session.tensor(name, values, rule=rule, **options)
        self.index = self._remote._index

    def bind(self) -> None:
        self._weights, self._gradient = self._remote.weights, self._remote.gradient

    def _write(self, array: Floats, data: bytes | memoryview) -> None:
        assert len(data) <= self.capacity
        array[:2].view(np.uint64)[0] = len(data)
        array[2:].view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)

    def read(self) -> bytes:
        return self._weights[2:].view(np.uint8)[: self._weights[:2].view(np.uint64)[0]].tobytes()

    def write_for_push(self, data: bytes) -> None:
        self._write(self._gradient, data)

    def write_for_store(self, data: bytes | memoryview) -> None:
        self._write(self._weights, data)
