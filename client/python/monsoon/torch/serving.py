"""Inference with the model of a running or ended job."""

from __future__ import annotations

import functools
from typing import TypeVar

import torch

from ..errors import UsageError
from ..reader import Reader
from ._model import _SMALL_BYTES
from ._values import objection
from .embedding import TableModule

_Module = TypeVar("_Module", bound=torch.nn.Module)


def _tables_of(model: torch.nn.Module, reader: Reader, prefix: str) -> dict[str, TableModule]:
    tables = {
        (f"{prefix}{path}".removesuffix(".") or "weight"): module
        for path, module in model.named_modules()
        if isinstance(module, TableModule)
    }
    widths = reader.tables
    for name, module in tables.items():
        if name not in widths:
            known = ", ".join(f'"{each}"' for each in list(widths)[:10]) or "none"
            raise UsageError(f'job {reader.job} has no table "{name}"; it has {known}')
        if widths[name] != module.embedding_dim:
            raise UsageError(
                f'table "{name}" has rows of {widths[name]} values in job {reader.job}, and of '
                f"{module.embedding_dim} in this model"
            )
    return tables


def _absence(reader: Reader, name: str) -> UsageError:
    return UsageError(
        f'job {reader.job} has no tensor "{name}". Build the model as the job did, and freeze what '
        "it froze"
    )


def _tensors_of(model: torch.nn.Module, reader: Reader, prefix: str) -> dict[str, torch.Tensor]:
    """The dense parameters and buffers that the job holds. It may have left frozen ones out."""
    shapes, tensors, frozen = reader.tensors, {}, {}
    for path, module in model.named_modules():
        if isinstance(module, TableModule):
            continue
        start = f"{prefix}{path}." if path else prefix
        for key, local in (*module._parameters.items(), *module._buffers.items()):
            if local is None or key in module._non_persistent_buffers_set:
                continue
            name = start + key
            if torch.nn.parameter.is_lazy(local) or local.is_meta:
                raise UsageError(f'"{name}" has no values to replace: run or place the model first')
            if name in shapes and shapes[name] != tuple(local.shape):
                raise UsageError(
                    f'"{name}" has the shape {shapes[name]} in job {reader.job}, and '
                    f"{tuple(local.shape)} in this model"
                )
            if name in shapes:
                tensors[name] = local
            elif key in module._parameters and not local.requires_grad:
                frozen[name] = local
            elif local.numel():
                raise _absence(reader, name)
    # A job leaves frozen weights out only if they are large, and then it has trained others.
    missing = [name for name, each in frozen.items() if each.numel() and not objection(name, each)]
    is_small = not prefix and sum(each.nbytes for each in frozen.values()) <= _SMALL_BYTES
    if missing and (is_small or not (tensors or reader.tables)):
        raise _absence(reader, missing[0])
    return tensors


def serve(model: _Module, reader: Reader, *, prefix: str = "") -> _Module:
    """Gives a newly built model the job's dense weights, and has its tables look their rows up in
    the job. Returns it, in evaluation mode. Call it again for newer dense weights.

    For a part of the job's model, `prefix` is its path there, such as "user_tower".
    """
    prefix = prefix and f"{prefix.removesuffix('.')}."
    tables, tensors = _tables_of(model, reader, prefix), _tensors_of(model, reader, prefix)
    # All are read first, so that a failure leaves the model as it was.
    values = [torch.from_numpy(reader.tensor(name)) for name in tensors]
    with torch.no_grad():
        for local, each in zip(tensors.values(), values):
            local.copy_(each)
    for name, module in tables.items():
        module.read_from(functools.partial(reader.rows, name))
    model.eval()
    return model
