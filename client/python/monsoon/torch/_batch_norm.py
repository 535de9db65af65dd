"""Makes a model's SyncBatchNorm layers use the statistics of all the batches of a step."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from ..errors import UsageError
from ..session import members

if TYPE_CHECKING:
    from ._model import Model
    from ._worker import Worker

_layers: weakref.WeakKeyDictionary[torch.nn.Module, Any] = weakref.WeakKeyDictionary()
_theirs = torch.nn.SyncBatchNorm.forward


def check(model: Model, worker: Worker) -> None:
    layers = [(name, x) for name, x in model.modules if isinstance(x, torch.nn.SyncBatchNorm)]
    if not layers or worker.session.workers * members() == 1:
        return
    if not worker.averages and members() == 1:
        raise UsageError(
            f'"{layers[0][0].removesuffix(".")}" is a SyncBatchNorm, which needs workers that go '
            "batch by batch together: use --consistency sync, with no tables or local steps; or "
            "use BatchNorm"
        )
    _layers.update({layer: worker.sum_in_step for _, layer in layers})
    # On the class, since a layer's own attribute would go into the script's copies of it.
    torch.nn.SyncBatchNorm.forward = _forward


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, total: Any) -> torch.Tensor:
        context.total = total
        return total(values)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.total(gradient), None


def _forward(self: torch.nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    if self not in _layers or not self.training:
        return _theirs(self, input)
    self._check_input_dim(input)
    axes, shape = [0, *range(2, input.dim())], [1, -1] + [1] * (input.dim() - 2)
    wide = input.double()
    own = [
        wide.sum(axes),
        wide.square().sum(axes),
        wide.new_full([input.shape[1]], input[:, 0].numel()),
    ]
    sums, squares, count = _Sum.apply(torch.stack(own), _layers[self])
    mean = sums / count
    variance = (squares / count - mean.square()).clamp_min(0)
    if self.track_running_stats:
        with torch.no_grad():
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            unbiased = variance * count / (count - 1).clamp_min(1)
            self.running_mean.lerp_(mean.to(self.running_mean), share)
            self.running_var.lerp_(unbiased.to(self.running_var), share)
    output = (input - mean.float().view(shape)) * (variance + self.eps).rsqrt().float().view(shape)
    if self.affine:
        output = output * self.weight.view(shape) + self.bias.view(shape)
    return output.to(input.dtype)
