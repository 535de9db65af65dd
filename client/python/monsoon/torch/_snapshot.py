"""The state of a sync job's workers, as the servers keep it for newcomers and checkpoints.

The parameters are under their own names. The rest is in the tensor ".state": a CRC-32, and then
what torch.save makes of a dict, whose "format" is 1.
"""

from __future__ import annotations

import io
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ..errors import ClusterError, UsageError
from ..session import Session
from ._methods import state_arrays
from ._model import Model, parameters_of
from ._schedules import numbers_of, set_numbers
from ._values import Blob, Parameter, as_bytes, bind, checksum, download, upload

_FORMAT = 1


class Snapshot:
    def __init__(
        self, session: Session, model: Model, optimizers: Sequence[torch.optim.Optimizer], more: int
    ) -> None:
        self._session, self._model = session, model
        self.parameters = [
            Parameter(session, name, each, rule="frozen", entries=model.aliases(name))
            for each in model.held
            for name in [model.names[each]]
        ]
        capacity = more + 200_000
        for optimizer in optimizers:
            # Any parameter that the servers hold may be added to an optimizer later.
            own = set(parameters_of(optimizer))
            others = {x for each in optimizers for x in parameters_of(each)} - own | model.copies
            sizes = [4 * each.numel() + 600 for each in model.held if each not in others]
            capacity += state_arrays(optimizer) * sum(sizes)
        self._blob = Blob(session, ".state", capacity, "frozen")

    def bind(self) -> None:
        self._blob.bind()
        bind(self._session, self.parameters)

    def take_weights(self) -> None:
        upload([(each, each.local) for each in self.parameters])

    def _checksum(self) -> int:
        return checksum(each.weights for each in self.parameters)

    def store(self, optimizers: Sequence[torch.optim.Optimizer], state: dict[str, Any]) -> None:
        for each in self.parameters:
            each.check()
        names = self._model.names
        state["optimizers"] = [
            (numbers_of(each), {names[x]: held for x, held in each.state.items() if x in names})
            for each in optimizers
        ]
        sums = as_bytes([each.local.detach().sum(dtype=torch.float32) for each in self.parameters])
        for each, total in zip(self.parameters, sums):
            if not math.isfinite(*struct.unpack("f", total)):
                reason = (
                    f"training diverged by step {state['progress']['steps']}: {each.name} is NaN "
                    "or infinite; try a lower learning rate"
                )
                self._session._handle.call("abort", reason.encode())
                raise ClusterError(reason)
        download([(each, each.local) for each in self.parameters], to_gradients=False)
        file = io.BytesIO()
        torch.save({**state, "format": _FORMAT, "weights": self._checksum()}, file)
        data = file.getbuffer()
        if len(data) + 4 > self._blob.capacity:
            raise UsageError(
                f"the optimizers' state has grown to {len(data)} bytes, and the servers have room "
                f"for {self._blob.capacity}, which is four values for each weight. Async mode "
                "keeps such state in the workers"
            )
        self._blob.write_for_store(zlib.crc32(data).to_bytes(4, "little") + data)
        self._session.store(overwrite=True)

    def fetch(self) -> dict[str, Any] | None:
        """Empty before the first store, and None if a failure has left parts of two."""
        self._session.pull()
        data = memoryview(self._blob.read())
        if not data:
            return {}
        if zlib.crc32(data[4:]) != int.from_bytes(data[:4], "little"):
            return None
        state: dict[str, Any] = torch.load(io.BytesIO(data[4:]), "cpu", weights_only=False)
        if state["format"] != _FORMAT:
            raise ClusterError("the job's state was stored by a later version of monsoon")
        return state if state["weights"] == self._checksum() else None

    def restore(self, optimizers: Sequence[torch.optim.Optimizer], state: dict[str, Any]) -> None:
        """Not by load_state_dict, which converts types, and wants groups that may come later."""
        self.take_weights()
        by_name = {name: each for each, name in self._model.names.items()}
        for optimizer, (numbers, held) in zip(optimizers, state["optimizers"]):
            set_numbers(optimizer, numbers)
            counts_there = any(
                g.get("fused") or g.get("capturable") for g in optimizer.param_groups
            )
            optimizer.state.clear()
            for name, entries in held.items():
                local = by_name[name]
                optimizer.state[local] = {
                    key: value
                    if key == "step" and not counts_there
                    else _moved(value, local.device)
                    for key, value in entries.items()
                }


def _moved(values: Any, device: torch.device) -> Any:
    return tree_map(lambda each: each.to(device) if torch.is_tensor(each) else each, values)
