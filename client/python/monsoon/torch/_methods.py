"""The optimizers of torch.optim that the servers have too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..arrays import Floats
from ..session import STATE_NAMES, Group, Method, TableMethod
from ._by_hand import ByHand
from ._values import as_array

ParamGroup = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Descriptor:
    method: Method
    table_method: TableMethod  # for tables that name none
    numbers: Callable[[ParamGroup], Group]
    kept: Callable[[ParamGroup], Sequence[str]]  # the state that torch.optim keeps for a parameter


def _common(group: ParamGroup, **numbers: Any) -> Group:
    decay = float(group.get("weight_decay", 0))
    return Group(float(group["lr"]), l2_decay=decay, maximizes=group["maximize"], **numbers)


def _adam(group: ParamGroup, decouples: bool = False) -> Group:
    """Before PyTorch 2.6, AdamW's groups did not say that they decouple the decay."""
    return _common(
        group,
        momentum=float(group["betas"][0]),
        square_decay=float(group["betas"][1]),
        epsilon=float(group["eps"]),
        decouples_decay=group.get("decoupled_weight_decay", decouples),
    )


def _adam_state(group: ParamGroup) -> list[str]:
    return ["step", "exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group.get("amsgrad"))


# SGD and RMSprop have room for a momentum, which a scheduler may turn on later.
_DESCRIPTORS = {
    torch.optim.SGD: Descriptor(
        "momentum_sgd",
        "sgd",
        lambda group: _common(
            group,
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            is_nesterov=group["nesterov"],
        ),
        lambda group: ["momentum_buffer"] if group["momentum"] else [],
    ),
    torch.optim.Adam: Descriptor("adam", "adam", _adam, _adam_state),
    torch.optim.AdamW: Descriptor("adam", "adam", lambda group: _adam(group, True), _adam_state),
    torch.optim.Adagrad: Descriptor(
        "adagrad",
        "adagrad",
        lambda group: _common(
            group, epsilon=float(group["eps"]), rate_decay=float(group["lr_decay"])
        ),
        lambda _: ["step", "sum"],
    ),
    torch.optim.RMSprop: Descriptor(
        "full_rmsprop",
        "adam",
        lambda group: _common(
            group,
            momentum=float(group["momentum"]),
            square_decay=float(group["alpha"]),
            epsilon=float(group["eps"]),
            is_centered=group["centered"],
        ),
        lambda group: (
            ["step", "square_avg"]
            + ["momentum_buffer"] * (group["momentum"] > 0)
            + ["grad_avg"] * bool(group["centered"])
        ),
    ),
}
_SPARSE_ADAM = Descriptor("adam", "adam", _adam, _adam_state)


def namesake(optimizer: torch.optim.Optimizer) -> type:
    return getattr(optimizer, "_namesake", type(optimizer))


def describe(optimizer: torch.optim.Optimizer) -> Descriptor | None:
    """None for any other, and for a subclass, whose step may do anything."""
    kind, groups = namesake(optimizer), optimizer.param_groups
    if kind is torch.optim.SparseAdam:  # the servers have it for tables alone
        is_for_tables = not any(each.numel() for group in groups for each in group["params"])
        return _SPARSE_ADAM if is_for_tables else None
    choices = {bool(group.get("amsgrad")) for group in groups}
    if kind not in _DESCRIPTORS or len(choices) > 1 or optimizer.defaults.get("differentiable"):
        return None
    found = _DESCRIPTORS[kind]
    return dataclasses.replace(found, method="amsgrad") if choices == {True} else found


def state_arrays(optimizer: torch.optim.Optimizer) -> int:
    """How many arrays of its parameters' size an optimizer may come to keep."""
    if isinstance(optimizer, ByHand):
        return 0
    if isinstance(optimizer, torch.optim.LBFGS):
        return 2 * int(optimizer.param_groups[0]["history_size"]) + 4
    if found := describe(optimizer):
        kept = (set(found.kept(group)) - {"step"} for group in optimizer.param_groups)
        return max(map(len, kept)) + (found.method == "full_rmsprop") or 1
    return 4


def state_arrays_of(
    optimizer: torch.optim.Optimizer, method: Method, state: Mapping[str, Any], shape: torch.Size
) -> dict[str, Floats]:
    """A parameter's entry in `optimizer.state`, as the servers take it."""
    first_sum = float(optimizer.defaults.get("initial_accumulator_value", 0))
    if first_sum and not state:
        return {"sum": np.full(shape, first_sum, np.float32)}
    return {x: as_array(state[x]) for x in STATE_NAMES[method] if state.get(x) is not None}
