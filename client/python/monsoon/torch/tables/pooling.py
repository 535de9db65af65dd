"""Sums fetched rows into bags, and the bags' gradients into rows.

Each is one call of embedding_bag for all of a block's features. The second is the first with rows
and bags in one another's places, so it needs no sorting and gives the same bits in every run.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...arrays import Floats

if TYPE_CHECKING:
    from .lookup import Block, Feature


def _sum(
    matrix: torch.Tensor, places: NDArray[Any], starts: NDArray[Any] | None, factors: Floats | None
) -> torch.Tensor:
    """result[i] = the sum of factors[j] * matrix[places[j]], from j = starts[i] to the next."""
    chosen = torch.from_numpy(places).to(matrix.device)
    if starts is None:
        return matrix.index_select(0, chosen)
    if not len(places):
        return matrix.new_zeros(len(starts), matrix.shape[1])
    return torch.nn.functional.embedding_bag(
        chosen,
        matrix,
        torch.from_numpy(starts).to(matrix.device),
        mode="sum",
        per_sample_weights=None if factors is None else torch.from_numpy(factors).to(matrix),
    )


class _Bags:
    """Those of all a block's features, one feature after another."""

    def __init__(self, block: Block, features: Sequence[Feature]) -> None:
        self.block, like = block, block.weights[0]
        self.device, self.dtype = like.device, like.dtype
        self.wide_dtype = torch.promote_types(self.dtype, torch.float32)
        self.skips_padding = features[0].skips_padding
        self.counts = [len(x.ids if x.lengths is None else x.lengths) for x in features]
        self.lengths: NDArray[Any] | None = None
        self.factors: Floats | None = None
        if any(each.factors is not None for each in features):
            self.factors = np.concatenate(
                [
                    np.ones(len(x.ids), np.float32) if x.factors is None else x.factors
                    for x in features
                ]
            )
        if self.factors is not None or any(each.lengths is not None for each in features):
            self.lengths = np.concatenate(
                [
                    np.ones(len(x.ids), np.int64) if x.lengths is None else x.lengths
                    for x in features
                ]
            )

    def forward(self) -> tuple[torch.Tensor, ...]:
        rows = torch.from_numpy(self.block.values).to(self.device, self.wide_dtype)
        starts = None if self.lengths is None else np.cumsum(self.lengths) - self.lengths
        sums = _sum(rows, self.block.index.places, starts, self.factors).to(self.dtype)
        # Unlike split's views, these may be changed in place. They do not overlap.
        return tuple(sums.unsafe_split_with_sizes(self.counts))

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """A row gets no gradient from a feature that has none, not even one of zeros."""
        block, index = self.block, self.block.index
        like = next((each for each in gradients if each is not None), None)
        if like is None:
            return
        parts = [
            like.new_zeros(count, like.shape[1]) if each is None else each
            for each, count in zip(gradients, self.counts)
        ]
        joined = (torch.cat(parts) if len(parts) > 1 else like).detach().to(self.wide_dtype)
        bags = index.uses
        if self.lengths is not None:
            bags = np.repeat(np.arange(len(self.lengths)), self.lengths)[bags]
        factors = None if self.factors is None else self.factors[index.uses]
        sums = _sum(joined.contiguous(), bags, index.first_uses, factors).to(self.dtype)
        tables = sums.split_with_sizes([span.stop - span.start for span in index.spans])

        ends = itertools.pairwise(itertools.accumulate(block.sizes, initial=0))
        features = zip(gradients, ends)
        for weight, places, span, rows in zip(block.weights, block.tables, index.spans, tables):
            own = list(itertools.islice(features, len(places)))
            used = [slice(*each) for gradient, each in own if gradient is not None]
            if not used:
                continue
            ids, is_kept = index.distinct[span], None
            if len(used) < len(own):
                is_kept = np.zeros(len(ids), bool)
                for each in used:
                    is_kept[index.places[each] - span.start] = True
            if self.skips_padding and (padding := weight.rows.padding_id) is not None:
                is_kept = (ids != padding) & (True if is_kept is None else is_kept)
            if is_kept is not None:
                ids, rows = ids[is_kept], rows[torch.from_numpy(is_kept).to(self.device)]
            weight.accumulate(ids, rows)


class _Pool(torch.autograd.Function):
    """The weights are inputs only to bring it into the graph. It sets their gradients itself."""

    @staticmethod
    def forward(context: Any, bags: _Bags, learns: list[bool], *_: torch.Tensor) -> Any:
        context.bags, context.learns = bags, learns
        context.set_materialize_grads(False)
        results = bags.forward()
        context.mark_non_differentiable(*(x for x, each in zip(results, learns) if not each))
        return results

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        with torch._C.DisableTorchFunctionSubclass():
            context.bags.backward([x if y else None for x, y in zip(gradients, context.learns)])
        return (None,) * len(context.needs_input_grad)


def pool(block: Block, features: Sequence[Feature]) -> Sequence[torch.Tensor]:
    """The features are in the block's order."""
    bags = _Bags(block, features)
    learns = [each.weight.requires_grad and not each.weight.rows.fetch for each in features]
    if not (torch.is_grad_enabled() and any(learns)):
        return bags.forward()
    for feature, each in zip(features, learns):
        feature.weight.rows.awaits_step |= each
    results: Sequence[torch.Tensor] = _Pool.apply(bags, learns, *block.weights)
    return results
