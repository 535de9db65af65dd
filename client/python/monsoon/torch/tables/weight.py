"""The parameter that stands for a table.

It holds no values. To optimizers and to this package it is an empty tensor, whose `grad` has a row
for each id that has a gradient. To a script it is the whole matrix, as in torch.nn.Embedding: an
operation gets the rows from wherever they are. What cannot be done that way is refused.
"""

from __future__ import annotations

import math
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...errors import UsageError
from .._values import as_array
from .lookup import Feature, look_up
from .rows import Given, Ids, TableRows

MOST_VALUES = 1 << 26  # of a matrix that a script gets whole
# Up to here PyTorch draws an initialiser's values itself, as it would for torch.nn.Embedding.
_SMALL_VALUES = 1 << 22

_INSIDERS = "monsoon.", "torch.optim.", "torch.nn.modules.module", "torch._dynamo."
_GO_BETWEENS = "torch.overrides", "torch._tensor"
_ATTRIBUTES_OF_VALUES = {"data", "shape", "nbytes", "T", "mT", "H", "mH", "real"}
_SIZES = {"shape", "size", "numel", "nelement", "nbytes", "__len__"}
_WITHOUT_VALUES = {
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("backward", "grad", "dim", "ndimension", "element_size", "get_device", "stride"),
    *("data_ptr", "storage", "untyped_storage", "storage_offset", "share_memory_", "detach_"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "__dir__"),
}
_GRADIENT = torch.Tensor.grad

as_empty = torch._C.DisableTorchFunctionSubclass  # in this block, a Weight is just its tensor


class Weight(torch.nn.Parameter):
    rows: TableRows
    gradient_ids: Ids | None = None  # of the rows of `grad`

    @classmethod
    def adopt(cls, parameter: torch.Tensor, rows: TableRows) -> Weight:
        """Turns an empty parameter into one, in place, since an optimizer may hold it."""
        parameter.__class__ = cls
        assert isinstance(parameter, cls)
        parameter.rows = rows
        return parameter

    @property
    def grad(self) -> torch.Tensor | None:
        """Each step asks several times, and this is quicker than __torch_function__."""
        with as_empty():
            return _GRADIENT.__get__(self)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        with as_empty():
            _GRADIENT.__set__(self, gradient)

    def _empty(self, requires_grad: bool) -> torch.nn.Parameter:
        with as_empty():
            return torch.nn.Parameter(self.data.clone(), requires_grad)

    def __repr__(self) -> str:
        return f"<the weight of {self.rows}>"

    # A layer's copy adopts these.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self._empty(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._empty(self.requires_grad).__reduce_ex__(protocol)

    def set_gradient(self, gradients: torch.Tensor) -> None:
        with as_empty():
            # A gradient's shape is checked only when it is assigned.
            self.grad = holder = torch.empty_like(self)
            holder.data = gradients

    def accumulate(self, ids: Ids, gradients: torch.Tensor) -> None:
        """The ids are distinct."""
        if not self.rows.is_attached:
            warnings.warn(
                f"{self.rows} will not learn from this gradient: it needs a monsoon.torch "
                "optimizer or monsoon.torch.prepare, before the backward pass",
                stacklevel=1,
            )
        earlier = self.grad
        if earlier is not None and self.gradient_ids is not None and earlier.any():
            ids, places = np.unique(np.concatenate([self.gradient_ids, ids]), return_inverse=True)
            both = torch.cat([earlier, gradients])
            gradients = both.new_zeros(len(ids), self.rows.width)
            gradients.index_add_(0, torch.from_numpy(places).to(both.device), both)
        self.set_gradient(gradients)
        self.gradient_ids = ids

    def assign(self, values: torch.Tensor) -> None:
        """Sets every row."""
        rows = self.rows
        if values.shape != (rows.bound, rows.width):
            raise UsageError(
                f"a matrix of shape {tuple(values.shape)} cannot be the weight of {rows}: make "
                "the layer with from_pretrained"
            )
        rows.settle()
        rows.write(Given(np.arange(len(values)), as_array(values)))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        if is_attribute := name in ("__get__", "__set__"):
            owner = getattr(function, "__self__", None)
            name = getattr(owner, "__name__", "")
        with as_empty():
            if name in _ATTRIBUTES_OF_VALUES if is_attribute else _uses_values(name, arguments):
                caller = _module_of(sys._getframe(1))
                if not caller.startswith(_INSIDERS) or caller == "torch.optim.swa_utils":
                    return _operate(function, name, arguments, options, caller)
            return function(*arguments, **options)


def _uses_values(name: str, arguments: Sequence[Any]) -> bool:
    if name in ("to", "type_as"):  # as in `x.to(weight)`
        return isinstance(arguments[0], Weight)
    return not (name in _WITHOUT_VALUES or name.startswith("is_"))


def _module_of(frame: types.FrameType) -> str:
    while frame.f_back and (
        frame.f_globals.get("__name__") in _GO_BETWEENS
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _fits(rows: TableRows, most: int = MOST_VALUES) -> bool:
    return rows.bound is not None and rows.bound * rows.width <= most


def _refusal(rows: TableRows, name: str) -> UsageError:
    return UsageError(
        f"{name} needs the whole weight of {rows}, which is too large for one process. To "
        "initialise it, use initializer= and initial_scale=, or torch.nn.init's normal_, uniform_ "
        "or constant_ about 0, before the optimizer. Leave it out of a penalty or a running "
        "average of the parameters, and penalise the layer's output instead. To read rows, call "
        "the layer or its export"
    )


def _stays_lazy(rows: TableRows) -> bool:
    """Whether an initialiser is better left to make each row at its first use."""
    return not (rows.table or rows.fetch) and (rows.loses_rows or not _fits(rows, _SMALL_VALUES))


def _initializer(
    rows: TableRows, name: str, numbers: Sequence[Any], options: Mapping[str, Any]
) -> tuple[str, float] | None:
    """The table's own that does as this method of Tensor or function of torch.nn.init does."""

    def number(place: int, default: float, *keys: str) -> float:
        named = (options[key] for key in keys if key in options)
        return float(next(named, numbers[place] if place < len(numbers) else default))

    if name == "normal_" and number(0, 0, "mean") == 0:
        return "normal", number(1, 1, "std")
    if name == "uniform_" and number(0, 0, "a", "from") == -number(1, 1, "b", "to"):
        return "uniform", number(1, 1, "b", "to")
    if name in ("zero_", "fill_", "constant_"):
        return "constant", number(0, 0, "val", "value")
    if name == "kaiming_uniform_":
        fan = rows.width if options["mode"].lower() == "fan_in" else rows.bound
        gain = torch.nn.init.calculate_gain(options["nonlinearity"], options["a"])
        return ("uniform", gain * math.sqrt(3 / fan)) if fan else None
    return None


def _learns(weight: Weight) -> bool:
    return bool(torch.is_grad_enabled() and weight.requires_grad and not weight.rows.fetch)


def _as_ids(rows: TableRows, index: torch.Tensor) -> Ids:
    ids: Ids = index.cpu().numpy().astype(np.int64).ravel()
    if rows.bound is not None:
        if len(ids) and not -rows.bound <= ids.min() <= ids.max() < rows.bound:
            raise IndexError(f"an index is out of range for {rows.bound} rows")
        ids[ids < 0] += rows.bound
    return ids


def _select(weight: Weight, ids: Ids) -> torch.Tensor:
    """Unlike a lookup by the layer, this gives the padding row its gradient."""
    rows = weight.rows
    if _learns(weight) and rows.is_attached and rows.padding is not None and rows.padding_id in ids:
        rows.padding = None  # the servers have had it since the start
    [values] = look_up([Feature(weight, ids, skips_padding=False)])
    # PyTorch refuses a write to one of several views, as it does to a parameter that learns.
    return values.split([len(values), 0])[0] if _learns(weight) else values


def _whole(weight: Weight, name: str, is_written: bool) -> torch.Tensor:
    rows = weight.rows
    if not _fits(rows):
        raise _refusal(rows, name)
    if is_written:
        rows.check_writable()
    elif _learns(weight):
        return _select(weight, np.arange(rows.bound or 0))
    return rows.draft(None, weight)


def _index(weight: Weight, name: str, index: Any, *value: Any) -> Any:
    """Some rows, without the others. Returns NotImplemented for any other index."""
    rows, is_read = weight.rows, name == "__getitem__"
    if not is_read:
        rows.check_writable()
    if type(index) is int and (index == rows.padding_id or not _fits(rows) or _learns(weight)):
        ids = _as_ids(rows, torch.from_numpy(np.array([index])))
        if is_read and _learns(weight):
            return _select(weight, ids)[0]
        row = rows.draft(int(ids[0]), weight)
        return row if is_read else row.__setitem__(..., *value)
    if type(index) is not torch.Tensor or index.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    if is_read and index.dim():
        return _select(weight, _as_ids(rows, index)).view(*index.shape, rows.width)
    if is_read or _fits(rows):
        return _index(weight, name, int(index), *value) if not index.dim() else NotImplemented
    values = torch.as_tensor(value[0]).expand(*index.shape, rows.width).reshape(-1, rows.width)
    ids, places = np.unique(_as_ids(rows, index)[::-1], return_index=True)
    rows.settle()
    rows.write(Given(ids, as_array(values)[::-1][places]))
    return None


def _operate(
    function: Callable[..., Any],
    name: str,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    caller: str,
) -> Any:
    """What the script means by a call that has a Weight among its arguments."""
    first = arguments[0] if arguments else options.get("tensor")
    if isinstance(first, Weight):
        rows = first.rows
        if name in _SIZES:
            if rows.bound is None and caller == "torch.nn.init":
                raise _refusal(rows, "this initialiser")
            outline = first.new_empty(rows.bound or 0, rows.width, device="meta")
            return function(outline, *arguments[1:], **options)
        if name == "data" and len(arguments) > 1:
            return first.assign(arguments[1])
        if name in ("data", "detach"):
            if _stays_lazy(rows) or not _fits(rows):
                return Weight.adopt(first._empty(requires_grad=False), rows)
            return rows.draft(None, first).detach()
        if _stays_lazy(rows) and (found := _initializer(rows, name, arguments[1:], options)):
            rows.reinitialize(*found)
            return first
        if name == "copy_" and not _fits(rows) and type(arguments[1]) is torch.Tensor:
            first.assign(arguments[1])
            return first
        is_indexed = name in ("__getitem__", "__setitem__")
        if is_indexed and (result := _index(first, name, *arguments[1:])) is not NotImplemented:
            return result

    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    targets = [options.get("out"), *(first if isinstance(first, (list, tuple)) else [first])]
    written = set(map(id, targets if is_in_place else targets[:1]))
    matrices: dict[int, torch.Tensor] = {}

    def matrix(weight: Weight) -> torch.Tensor:
        if id(weight) not in matrices:
            matrices[id(weight)] = _whole(weight, name, id(weight) in written)
        return matrices[id(weight)]

    arguments, options = tree_map_only(Weight, matrix, (tuple(arguments), dict(options)))
    result = function(*arguments, **options)
    return first if is_in_place and result is matrices.get(id(first), first) else result
