"""What was last written to each parameter from the servers. What differs from it is the script's.

For float32 on the CPU that is the session's own array, until something other than a step is about
to change the array.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from . import _cuda
from ._values import Parameter, differ, download, upload


class Written:
    def __init__(
        self, parameters: Sequence[Parameter], on_refresh: Callable[[list[torch.Tensor]], None]
    ) -> None:
        self.all, self._on_refresh = parameters, on_refresh
        self._copies: dict[Parameter, torch.Tensor] = {}
        self._expected: Sequence[Parameter] = ()  # their arrays are newer, after Ctrl-C

    def _values(self, each: Parameter) -> torch.Tensor:
        return self._copies.get(each, each.weights)

    def hold(self) -> None:
        """Before the arrays change, and the model does not."""
        self._finish()
        for each in self.all:
            if each not in self._copies:
                self._copies[each] = each.weights.clone()

    def expect(self, parameters: Sequence[Parameter]) -> None:
        """Before a step, which `refresh` is to follow. The others stay as the script has them."""
        if len(parameters) < len(self.all):
            for each in set(self.all).difference(parameters, self._copies):
                self._copies[each] = each.weights.clone()
        self._expected = parameters

    def _finish(self) -> None:
        if self._expected:
            self.refresh(self._expected)

    def refresh(
        self, parameters: Sequence[Parameter], unsent: Mapping[Parameter, torch.Tensor] = {}
    ) -> None:
        """Gives the model the servers' values, and on top the differences that they lack."""
        upload([(each, each.local) for each in parameters])
        self._on_refresh([each.local for each in parameters])
        copied = []
        for each in parameters:
            if each.local.dtype == torch.float32 and not _cuda.is_on_gpu(each.local):
                self._copies.pop(each, None)
            else:
                copied.append(each)
        self.accept(copied)
        for each, difference in unsent.items():
            each.local.data.add_(difference)
        self._expected = ()

    def accept(self, parameters: Sequence[Parameter]) -> None:
        """The servers have what the script has written to these."""
        for each in parameters:
            old, local = self._copies.get(each), each.local
            if old is None or (old.dtype, old.device) != (local.dtype, local.device):
                with torch.inference_mode(False):
                    self._copies[each] = torch.empty_like(local)
        _cuda.copy_all([(self._copies[each], each.local) for each in parameters])

    def edited(self, parameters: Sequence[Parameter]) -> list[Parameter]:
        self._finish()
        for each in parameters:
            if each.local.shape != each.shape or each.local.dtype != torch.float32:
                each.check()
        found = differ([(each.local.data, self._values(each)) for each in parameters])
        return list(itertools.compress(parameters, found))

    def _difference(self, each: Parameter) -> torch.Tensor:
        local = each.local.detach().float()
        return local - self._values(each).to(local)

    def keep(self, parameters: Sequence[Parameter]) -> dict[Parameter, torch.Tensor]:
        """For `refresh`."""
        return {each: self._difference(each) for each in self.edited(parameters)}

    def stage_differences(self, parameters: Sequence[Parameter], sign: int) -> None:
        """Fills the gradient arrays."""
        self._finish()
        download([(each, self._difference(each).mul_(sign)) for each in parameters])
