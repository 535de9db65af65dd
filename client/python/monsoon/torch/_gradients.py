"""Averages the workers' gradients on the servers, as the backward pass ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..session import Session, members
from . import _cuda
from ._model import Model
from ._values import Shared, bind, download, upload, zeros


def kinds_of(parameters: Sequence[torch.Tensor]) -> bytes:
    """For each, 0 if it has no gradient, or else 1 + that gradient's sparse axes."""
    return bytes(
        0 if each.grad is None else 1 + (each.grad.sparse_dim() if each.grad.is_sparse else 0)
        for each in parameters
    )


class BackwardEnd:
    """Makes a call at the end of each of the script's backward passes in which it is expected."""

    def __init__(self, at_end: Callable[[], None]) -> None:
        self._at_end = at_end
        self._passes: set[int] = set()  # whose ends are awaited

    def expect(self, *_: object) -> None:
        if (number := torch._C._current_graph_task_id()) not in self._passes:
            self._passes.add(number)
            torch.autograd.Variable._execution_engine.queue_callback(self._end)

    def _end(self) -> None:
        # Reentrant checkpointing runs a backward pass within a node of the script's.
        if (node := torch._C._current_autograd_node()) is not None:
            node.register_hook(self.expect)
            return
        self._passes.clear()
        self._at_end()


class Gradients:
    def __init__(self, session: Session, model: Model) -> None:
        self._session = session
        self.locals = [each for each in model.held if each not in model.copies]
        self._sums = [
            Shared(session, f".gradient of {model.names[each]}", zeros(*each.shape), rule="summed")
            for each in (self.locals if session.workers > 1 else ())
        ]
        self._averaged: dict[torch.Tensor, weakref.ref[torch.Tensor]] = {}

    def bind(self, at_end: Callable[[], None], is_wanted: Callable[[], bool]) -> list[Any]:
        """Returns the hooks' handles. `is_wanted` is whether a backward pass's will be pushed."""
        bind(self._session, self._sums)
        places = {x: total.place for x, total in zip(self.locals, self._sums) if _cuda.is_on_gpu(x)}
        backward, end = _cuda.Backward(places), BackwardEnd(at_end)

        def notice(parameter: torch.Tensor) -> None:
            end.expect()
            if is_wanted():
                backward.notice(parameter)

        handles = []
        for each in self.locals:
            learns, hook = each.requires_grad, notice if each in places else end.expect
            handles.append(each.requires_grad_().register_post_accumulate_grad_hook(hook))
            each.requires_grad_(learns)
        return handles

    def stage(self, givers: int) -> tuple[bytes, list[int]]:
        """Fills the arrays. Returns a Slot's `gradients`, and the tensors to push. A group's mean
        over only some of its members counts for less."""
        given = [(total, x.grad) for total, x in zip(self._sums, self.locals) if x.grad is not None]
        download(given)
        for total, _ in given if givers < members() else ():
            total.gradient.mul_(givers / members())
        return kinds_of(self.locals) + bytes([givers]), [total.index for total, _ in given]

    def take_mean(self, kinds: Sequence[bytes]) -> None:
        """A parameter that no worker has used keeps no gradient."""
        copies, sparse = [], []
        for total, local, *given in zip(self._sums, self.locals, *kinds):
            if not any(given):
                continue
            if local.grad is None or local.grad.is_sparse:
                local.grad = torch.empty_like(local)
            copies.append((total, local.grad))
            if 1 not in given:
                sparse.append((local, max(given) - 1))
        upload(copies, sum(each[-1] for each in kinds) / members())
        for local, axes in sparse:
            local.grad = local.grad.to_sparse(axes)
        self._averaged = {x: weakref.ref(x.grad) for x in self.locals if x.grad is not None}

    def are_averaged(self, parameters: Sequence[torch.Tensor]) -> bool:
        """A script may also set gradients itself, as from torch.autograd.grad."""
        return all(
            each.grad is None or (each in self._averaged and self._averaged[each]() is each.grad)
            for each in parameters
            if each.numel()
        )

    def spend(self, parameters: Sequence[torch.Tensor]) -> None:
        for each in parameters:
            self._averaged.pop(each, None)

    def clear(self) -> None:
        for each in self.locals:
            each.grad = None
