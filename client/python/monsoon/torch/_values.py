"""Ties a model's parameters and buffers to a session's arrays.

A contiguous float32 parameter on the CPU is made to lie in the array that the servers write to.
Everything else is copied at each step, in row-major order whatever its own layout.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
import torch

from ..arrays import Floats
from ..errors import UsageError, WrongTypeError
from ..session import Session

_CONVERTED = (torch.float32, torch.float16, torch.bfloat16)
_unpinned: weakref.WeakSet[Session] = weakref.WeakSet()  # those whose log says so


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
    array: Floats = values.detach().to("cpu", torch.float32).numpy()
    return array


def _is_pinned_for(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


def _wait_for_device(device: torch.device) -> None:
    torch.cuda.synchronize(device)


def _pinned(session: Session, shape: torch.Size) -> torch.Tensor:
    """float32 in the host's memory, whatever the script has made PyTorch's defaults."""
    plain = torch.empty(shape, dtype=torch.float32, device="cpu")
    try:
        return plain.pin_memory()
    except RuntimeError as error:
        if session not in _unpinned:
            _unpinned.add(session)
            cause = str(error).partition("\n")[0]
            session.note(
                f"Task {session.rank} cannot pin memory, so its copies to and from the GPU are "
                f"slower: {cause}"
            )
        return plain


class Shared:
    """One tensor on the servers. `weights` and `gradient` are there once it is bound."""

    weights: torch.Tensor
    gradient: torch.Tensor

    def __init__(self, session: Session, name: str, local: torch.Tensor, group: int | None) -> None:
        self.name, self.shape, self._session = name, local.shape, session
        self._staging: torch.Tensor | None = None
        initial = as_array(local)
        if group is None:
            self.remote = session.tensor(name, initial, rule="shared")
        else:
            self.remote = session.tensor(name, initial, group=group)

    def bind(self) -> None:
        self.weights_array, self.gradient_array = self.remote.weights, self.remote.gradient
        self.weights = torch.from_numpy(self.weights_array)
        self.gradient = torch.from_numpy(self.gradient_array)

    def staging(self) -> torch.Tensor:
        if self._staging is None:
            self._staging = _pinned(self._session, self.shape)
        return self._staging


def download(copies: Sequence[tuple[Shared, torch.Tensor, torch.Tensor]]) -> None:
    """Copies to the session's arrays; for each tensor, to one of them from a source."""
    staged = []
    with torch.no_grad():
        for shared, array, source in copies:
            dense = source if source.layout is torch.strided else source.to_dense()
            if _is_pinned_for(source):
                shared.staging().copy_(dense, non_blocking=True)
                staged.append((shared, array, source.device))
            else:
                array.copy_(dense)
    for device in {device for _, _, device in staged}:
        _wait_for_device(device)
    for shared, array, _ in staged:
        array.copy_(shared.staging())


def upload(copies: Sequence[tuple[Shared, torch.Tensor]]) -> None:
    """Copies the servers' weights to each target, without counting as a change to it."""
    devices = set()
    for shared, target in copies:
        if _is_pinned_for(target):
            target.data.copy_(shared.staging().copy_(shared.weights), non_blocking=True)
            devices.add(target.device)
        else:
            target.data.copy_(shared.weights)
    for device in devices:  # the staging memory may be written again at once
        _wait_for_device(device)


class Parameter(Shared):
    """One that is not `is_trained` gets rank 0's values, and is then left alone."""

    def __init__(
        self, session: Session, name: str, local: torch.Tensor, group: int, is_trained: bool
    ) -> None:
        super().__init__(session, name, local, group)
        self.local, self.group, self.is_trained = local, group, is_trained
        self.updates = 0  # as far as this rank knows
        self.is_in_place = False
        self._mark: tuple[int, int] | None = None
        self._checksum: int | None = None

    def move_in(self) -> None:
        local = self.local
        fits = local.dtype == torch.float32 and local.is_cpu and local.is_contiguous()
        self.is_in_place = fits and not _is_pinned_for(local)
        # Parameters that are views of one another, as in a flattened LSTM, must stay so.
        self.is_in_place &= local.untyped_storage().nbytes() == local.nbytes
        if self.is_in_place:
            # The stride of an axis of size 1 is what marks a one-channel filter as channels-last.
            local.data = self.weights.as_strided(local.shape, local.stride())

    def move_out(self) -> None:
        if self.local.data_ptr() == self.weights.data_ptr():
            self.local.data = self.weights.clone().as_strided(self.shape, self.local.stride())
            self.mark()
        self.is_in_place = False

    def mark(self) -> None:
        self._mark = (self.local._version, self.local.data_ptr())

    @property
    def is_marked(self) -> bool:
        """Whether PyTorch knows of no change since."""
        return (self.local._version, self.local.data_ptr()) == self._mark

    def _sum_bits(self) -> int:
        return int(self.local.detach().float().view(torch.int32).sum(dtype=torch.int32))

    def watch_closely(self, is_watched: bool) -> None:
        """A change through `.data` leaves no trace but in the values, which cost a pass to read."""
        self._checksum = self._sum_bits() if is_watched else None

    def was_edited(self) -> bool:
        if self.is_marked:
            return self._checksum is not None and self._checksum != self._sum_bits()
        if self.local.shape != self.shape:
            raise UsageError(
                f'"{self.name}" has changed its shape from {tuple(self.shape)} to '
                f"{tuple(self.local.shape)} since the optimizer was made"
            )
        if error := objection(self.name, self.local):
            raise error
        return True


class Buffer(Shared):
    """Looked up at each use, since a module may put a new tensor under the name."""

    def __init__(self, session: Session, prefix: str, module: torch.nn.Module, key: str) -> None:
        self._buffers, self._key = module._buffers, key
        super().__init__(session, prefix + key, self._buffers[key], None)

    @staticmethod
    def keys(module: torch.nn.Module) -> list[str]:
        """Those that belong in a state_dict, and that float32 can stand for."""
        return [
            key
            for key, values in module._buffers.items()
            if values is not None
            and key not in getattr(module, "_non_persistent_buffers_set", ())
            and not torch.nn.parameter.is_lazy(values)
            and values.layout == torch.strided
            and values.numel() > 0
            and not (values.is_complex() or values.is_quantized or values.is_meta)
        ]

    @property
    def local(self) -> torch.Tensor | None:
        """None while it has another shape, as a cache may."""
        values = self._buffers[self._key] if self._key in self._buffers else None  # noqa: SIM401
        return values if values is not None and values.shape == self.shape else None


class Buffers:
    """Only buffers that have changed travel, so a constant keeps the bits that float32 lacks."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.all = buffers
        self._seen: dict[Buffer, bytes] = {}  # the model's values, as float32

    def _present(self) -> list[tuple[Buffer, torch.Tensor]]:
        return [(each, local) for each in self.all if (local := each.local) is not None]

    def changed(self) -> list[Buffer]:
        """Those that the model has changed since the last look. Fills their gradient arrays."""
        present, changed = self._present(), []
        download([(each, each.gradient, local) for each, local in present])
        for each, _ in present:
            if (values := each.gradient_array.tobytes()) != self._seen.get(each):
                self._seen[each] = values
                changed.append(each)
        return changed

    def refresh(self) -> None:
        copies = []
        for each, local in self._present():
            if (values := each.weights_array.tobytes()) == self._seen.get(each):
                continue
            if local.dtype == torch.float32:
                copies.append((each, local))
            else:  # a mean of counts need not be whole
                exact = each.weights if local.is_floating_point() else each.weights.round()
                values = as_array(local.data.copy_(exact)).tobytes()
            self._seen[each] = values
        upload(copies)
