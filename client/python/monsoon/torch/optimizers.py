"""torch.optim's optimizers, as ones that join the job when they are made."""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch

from ..errors import UsageError
from ..session import Codec
from . import _methods, _prepare
from . import sampler as samplers
from ._served import Served
from ._values import objection
from ._worker import Options

Parameters = Iterable[Any]  # tensors, named tensors or groups


class Optimizer(torch.optim.Optimizer):
    """The base of the five. Each takes its namesake's arguments, and these keywords:

    model: the module or modules whose buffers are shared. By default, the outermost modules that
        hold any of the parameters.
    sampler: the TicketSampler that drives the job. By default, the latest that was made.
    overlap: push each gradient as soon as the backward pass has it.
    local_steps: take this many steps here, and then push the change in the weights. Sync mode
        takes the plain mean of the changes, and async mode has the rounds of `prepare`.
    codec: "bf16" or "int8" shrinks the gradients on the wire.
    """

    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, Any]
    _namesake: ClassVar[Any]

    def __init__(
        self,
        params: Parameters,
        *,
        model: torch.nn.Module | Sequence[torch.nn.Module] | None = None,
        sampler: samplers.TicketSampler | None = None,
        overlap: bool = False,
        local_steps: int = 1,
        codec: Codec = "f32",
        **numbers: Any,
    ) -> None:
        super().__init__(params, **numbers)
        if self.defaults.get("differentiable"):
            raise UsageError("differentiable=True cannot be used: the servers take the steps")
        if not _methods.describe(self):
            raise UsageError("amsgrad must be the same in all the parameter groups")
        _prepare.check_count("local_steps", local_steps)
        _prepare.check_local_steps(local_steps, codec)
        sampler = samplers.waiting() if sampler is None else sampler
        if local_steps > 1 and (overlap or sampler is not None):
            other = "overlap" if overlap else "a TicketSampler"
            raise UsageError(f"local_steps cannot be used with {other}")
        self._roots = [model] if isinstance(model, torch.nn.Module) else model
        self._options = Options(False, local_steps, codec=codec, overlaps=overlap, sampler=sampler)
        self._earlier_iterations = 0
        self._worker = _prepare.start(self._roots, [self], self._options)
        samplers.bind(sampler, self._worker)

    @property
    def iteration(self) -> int:
        """The steps that the whole job has taken. A replacement can go on from here."""
        return self._earlier_iterations + self._worker.iteration

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """In sync mode or with overlap, backward passes in this block only accumulate."""
        return self._worker.no_sync()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_worker" not in vars(self):
            return
        worker, held = self._worker, set(self._worker.model.held)
        new = [
            each for each in self.param_groups[-1]["params"] if each not in held and each.numel()
        ]
        options = self._options
        is_fixed = worker.session._is_task or options.sampler is not None or options.overlaps
        for each in new:
            if is_fixed or worker.model.tables or objection("", each):
                self.param_groups.pop()
                raise worker.model.absence(each)
        if new:  # outside a job, a private cluster can be replaced by one that has room for more
            self._update_state()
            self._earlier_iterations = self.iteration
            worker.detach()
            self._worker = _prepare.start(self._roots, [self], options)
            worker.session.close()

    def _update_state(self) -> None:
        if isinstance(self._worker, Served):
            self._worker.fetch_state(self)

    def close(self) -> None:
        """Leaves the job, so that no worker waits for this one. Exiting does as much."""
        self._worker.close()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is the namesake, with the state as it is now."""
        self._update_state()
        rebuild = vars(copyreg)["_reconstructor"]
        return rebuild, (self._namesake, object, None), self.__getstate__()


class SGD(Optimizer, torch.optim.SGD):
    """torch.optim.SGD, in the job. See monsoon.torch.Optimizer for the added keywords."""

    _namesake = torch.optim.SGD

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, weight_decay=weight_decay, nesterov=nesterov, **options)


class _AdamBase(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "betas": betas, "eps": eps}
        super().__init__(params, weight_decay=weight_decay, amsgrad=amsgrad, **options)


class Adam(_AdamBase, torch.optim.Adam):
    """torch.optim.Adam, in the job. See monsoon.torch.Optimizer for the added keywords."""

    _namesake = torch.optim.Adam


class AdamW(_AdamBase, torch.optim.AdamW):
    """torch.optim.AdamW, in the job. See monsoon.torch.Optimizer for the added keywords."""

    _namesake = torch.optim.AdamW

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class Adagrad(Optimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad, in the job. See monsoon.torch.Optimizer for the added keywords."""

    _namesake = torch.optim.Adagrad

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        options["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, foreach=foreach, **options)


class RMSprop(Optimizer, torch.optim.RMSprop):
    """torch.optim.RMSprop, in the job. See monsoon.torch.Optimizer for the added keywords."""

    _namesake = torch.optim.RMSprop

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        options |= {"momentum": momentum, "centered": centered, "capturable": capturable}
        options |= {"foreach": foreach, "maximize": maximize, "differentiable": differentiable}
        super().__init__(params, **options)
