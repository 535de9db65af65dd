"""Shares a model's buffers, in their own types and to the bit. Only those that change travel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..session import Rule, Session
from ._model import Model
from ._values import as_array, as_bytes, write_bytes


class _Buffer:
    """Looked up at each use, since a module may put a new tensor under the name."""

    def __init__(
        self,
        session: Session,
        model: Model,
        prefix: str,
        module: torch.nn.Module,
        key: str,
        float_rule: Rule,
    ) -> None:
        self._buffers, self._key = module._buffers, key
        local, name = self._buffers[key], prefix + key
        self.shape, self.dtype = local.shape, local.dtype
        self.is_persistent = key not in getattr(module, "_non_persistent_buffers_set", ())
        self.seen: bytes | None = None  # what was last written to it here
        [data] = as_bytes([local])
        self._size = len(data)
        if self.is_persistent and local.dtype == torch.float32:
            aliases = model.aliases(name)
            self.remote = session.tensor(name, as_array(local), rule=float_rule, entries=aliases)
            return
        self.remote = session.tensor(
            f".bits of {name}",
            np.frombuffer(data + bytes(-len(data) % 4), np.float32),
            rule="copied" if self.is_persistent else "frozen",
            entries=model.entries(name, local.dtype),
        )

    def bind(self) -> None:
        self.weights, self.gradient = (
            each.reshape(-1).view(np.uint8)[: self._size]
            for each in (self.remote.weights, self.remote.gradient)
        )

    @property
    def local(self) -> torch.Tensor | None:
        """None while it has another shape, as a cache may."""
        values = self._buffers[self._key] if self._key in self._buffers else None  # noqa: SIM401
        return values if values is not None and values.shape == self.shape else None


class Buffers:
    """Those that are in no state_dict begin as rank 0's, and are then left alone."""

    def __init__(self, session: Session, model: Model, float_rule: Rule) -> None:
        self._all = [
            _Buffer(session, model, prefix, module, key, float_rule)
            for prefix, module in model.modules
            for key, values in module._buffers.items()
            if values is not None
            and not torch.nn.parameter.is_lazy(values)
            and values.layout == torch.strided
            and values.numel() > 0
            and not (values.is_quantized or values.is_meta)
        ]
        self._shared = [each for each in self._all if each.is_persistent]
        self.size = sum(each._size + 16 for each in self._shared)

    def bind(self) -> None:
        for each in self._all:
            each.bind()
        self._write([(each, each.weights.tobytes()) for each in self._all])

    def _read(self, buffers: Sequence[_Buffer]) -> dict[_Buffer, bytes]:
        present = {each: local for each in buffers if (local := each.local) is not None}
        return dict(zip(present, as_bytes([v.to(each.dtype) for each, v in present.items()])))

    def _write(self, wanted: Sequence[tuple[_Buffer, bytes]]) -> None:
        held = self._read([each for each, _ in wanted])
        write_bytes([(x.local, data, x.dtype) for x, data in wanted if held.get(x, data) != data])
        for each, data in wanted:
            each.seen = data

    def _changed(self) -> list[tuple[_Buffer, bytes]]:
        return [
            (each, data) for each, data in self._read(self._shared).items() if data != each.seen
        ]

    def _stage(self, changed: Sequence[tuple[_Buffer, bytes]]) -> list[int]:
        for each, data in changed:
            each.gradient[:] = np.frombuffer(data, np.uint8)
        return [each.remote._index for each, _ in changed]

    def stage(self) -> list[int]:
        """Fills the gradient arrays of those that have changed here, and returns what to push."""
        return self._stage(self._changed())

    def give(self) -> list[int]:
        """Likewise, when the answer comes later. Until they change again, they are not given."""
        changed = self._changed()
        for each, data in changed:
            each.seen = data
        return self._stage(changed)

    def stage_for_store(self, is_whole: bool = False) -> None:
        changed = list(self._read(self._shared).items()) if is_whole else self._changed()
        self._stage(changed)
        for each, _ in changed:
            each.weights[:] = each.gradient

    def take(self, mask: int = -1) -> None:
        """Gives the model the servers' values, of the tensors whose indexes are set in `mask`."""
        wanted = [each for each in self._shared if mask >> each.remote._index & 1]
        self._write([(each, each.weights.tobytes()) for each in wanted])

    def take_unchanged(self) -> None:
        """Likewise, but for changes that have yet to be pushed."""
        changed = {each for each, _ in self._changed()}
        self._write(
            [(each, each.weights.tobytes()) for each in self._shared if each not in changed]
        )

    def save(self, is_mid_batch: bool) -> list[bytes | None]:
        """In the middle of a batch, as they were before it."""
        held = {} if is_mid_batch else self._read(self._shared)
        return [held.get(each, each.seen) for each in self._shared]

    def restore(self, saved: Sequence[bytes | None]) -> None:
        self._write([(each, data) for each, data in zip(self._shared, saved) if data is not None])
