"""TorchRec's KeyedJaggedTensor and KeyedTensor. Only a script that has imported TorchRec can have
one, so it is never imported here."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ...errors import UsageError
from .lookup import as_ids
from .rows import Ids

_MODULE = "torchrec.sparse.jagged_tensor"


def is_keyed(features: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(features, module.KeyedJaggedTensor)


def _spans(features: Any) -> dict[str, slice]:
    ends = itertools.pairwise(features.offset_per_key())
    return {key: slice(*each) for key, each in zip(features.keys(), ends)}


def split_ids(features: Any) -> dict[str, Ids]:
    ids = as_ids(features.values())
    return {key: ids[span] for key, span in _spans(features).items()}


def split(features: Any, is_weighted: bool) -> dict[str, tuple[Ids, Ids, torch.Tensor | None]]:
    """Each key's ids, the lengths of its bags, and its ids' weights."""
    if features.variable_stride_per_key():
        raise UsageError("the features of a KeyedJaggedTensor must all have the same batch size")
    ids, spans = as_ids(features.values()), _spans(features)
    lengths = as_ids(features.lengths()).reshape(len(spans), features.stride())
    if lengths.min(initial=0) < 0 or lengths.sum() > len(ids):
        raise UsageError(f"the lengths of a KeyedJaggedTensor do not fit its {len(ids)} values")
    weights = features.weights_or_none() if is_weighted else None
    return {
        key: (ids[span], own, None if weights is None else weights[span])
        for (key, span), own in zip(spans.items(), lengths)
    }


def join(results: Mapping[str, torch.Tensor]) -> Any:
    return sys.modules[_MODULE].KeyedTensor(
        keys=list(results),
        length_per_key=[each.shape[1] for each in results.values()],
        values=torch.cat(list(results.values()), dim=1),
    )
