"""Embedding layers whose rows are a table on the servers. The folder tables/ has the workings."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, get_args

import numpy as np
import torch

from .. import _library
from .._handle import choice
from .._program import PathLike
from ..arrays import Table
from ..errors import UsageError
from ..session import Eviction, Initializer, Precision, TableMethod
from ._values import as_array
from .tables.lookup import Feature, Prefetches, as_ids, look_up, uncompiled
from .tables.rows import Fetch, Given, Ids, TableRows
from .tables.weight import Weight

Finish = Callable[[torch.Tensor], torch.Tensor]  # makes a layer's result of its feature's
_INITIALIZERS = get_args(Initializer)
_LATER_OPTIONS = {"max_rows": 0, "eviction": "lru", "precision": "f32"}  # than the first pickles


def _as_it_is(rows: torch.Tensor) -> torch.Tensor:
    return rows


def _first_places(ids: Ids) -> Ids:
    """For each id, where it first occurs. PyTorch can then pool and count the rows itself."""
    _, first, distinct = np.unique(ids, return_index=True, return_inverse=True)
    places: Ids = first[distinct]
    return places


class TableModule(torch.nn.Module):
    """What Embedding and EmbeddingBag share.

    `weight` stands for the table in `parameters()`, so that an optimizer finds the table and gives
    it the numbers of its group. Its `grad` has a row for each id that has one, so that zero_grad,
    clipping and GradScaler treat it as any other. Initialisers, penalties and averages get the
    whole matrix through it, or are refused if that is too large.

    method: "sgd", "adagrad", "row_adagrad", "adam" or "ftrl". By default, the optimizer's kind.
    initializer, initial_scale, seed: how rows begin. The default seed comes from the layer's name.
    admit_count, expiry_iterations: the steps that must touch an id before it gets a row, and those
        without an update after which it loses it.
    max_rows, eviction: a cap on the rows, past which "lru" evicts those that were updated longest
        ago, and "lfu" those that were updated least often.
    precision: "bf16" keeps the servers' rows in 16 bits.
    rows_in_state_dict: False for a table that is too large for one process. Use `save_tables` then.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        method: TableMethod | None = None,
        initializer: Initializer = "normal",
        initial_scale: float = 1.0,
        seed: int | None = None,
        admit_count: int = 1,
        expiry_iterations: int = 0,
        max_rows: int = 0,
        eviction: Eviction = "lru",
        precision: Precision = "f32",
        rows_in_state_dict: bool = True,
    ) -> None:
        torch.nn.Module.__init__(self)  # and not the namesake's, which would make every row
        if max_norm is not None:
            raise UsageError("max_norm cannot be used: looking a row up never changes it")
        if num_embeddings is not None and num_embeddings < 0:
            raise UsageError(f"num_embeddings is {num_embeddings}; give None for any id")
        if padding_idx is not None and num_embeddings is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise UsageError(f"padding_idx is {padding_idx}, of {num_embeddings} rows")
            padding_idx %= num_embeddings
        choice(_library.Initializer, initializer)
        choice(_library.Eviction, eviction)
        choice(_library.Precision, precision)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.max_norm, self.norm_type, self.sparse = None, norm_type, sparse
        self.scale_grad_by_freq = scale_grad_by_freq
        self.method, self.rows_in_state_dict = method, rows_in_state_dict
        options = {
            "initializer": initializer.lower(),
            "initial_scale": initial_scale,
            "admit_count": admit_count,
            "expiry_iterations": expiry_iterations,
            "max_rows": max_rows,
            "eviction": eviction,
            "precision": precision,
        }
        self._rows = TableRows(num_embeddings, embedding_dim, padding_idx, seed, options)
        self._prefetches = Prefetches()
        self._assigned: Callable[[], torch.Tensor | None] | None = None  # to `weight`, weakly
        empty = torch.empty(0, embedding_dim, device=device, dtype=dtype)
        self.weight = Weight.adopt(torch.nn.Parameter(empty), self._rows)

    @classmethod
    def from_pretrained(
        cls, embeddings: torch.Tensor, freeze: bool = True, **options: Any
    ) -> TableModule:
        """A table whose row `i` begins as `embeddings[i]`."""
        if embeddings.dim() != 2:
            raise UsageError(f"the rows must be a matrix, not of shape {tuple(embeddings.shape)}")
        module = cls(embeddings.shape[0], embeddings.shape[1], **options)
        module.weight.assign(embeddings)
        module.weight.requires_grad_(not freeze)
        return module

    @property
    def padding_idx(self) -> int | None:
        return self._rows.padding_id

    @padding_idx.setter
    def padding_idx(self, id: int | None) -> None:
        self._rows.padding_id, self._rows.padding = id, None

    @property
    def seed(self) -> int | None:
        return self._rows.seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._rows.seed = seed

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    # The weight.

    def __setattr__(self, name: str, value: Any) -> None:
        is_given = isinstance(value, torch.nn.Parameter) and not isinstance(value, Weight)
        if name == "weight" and is_given:
            self.weight.assign(value)
            self.weight.requires_grad_(value.requires_grad)
            self._assigned = weakref.ref(value)
        else:
            super().__setattr__(name, value)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """A move to another kind of device makes a new parameter."""
        super()._apply(*arguments, **options)
        if type(weight := self._parameters.get("weight")) is torch.nn.Parameter:
            Weight.adopt(weight, self._rows)
        return self

    def _check_weight(self, parameters: Container[torch.Tensor]) -> None:
        """Before training, with those of the whole model."""
        if not isinstance(self._parameters.get("weight"), Weight):
            raise UsageError(f"the weight of {self._rows} cannot be parametrized or removed")
        if self._assigned and (other := self._assigned()) is not None and other in parameters:
            raise UsageError(
                f"another parameter is tied to a table, as the weight of {self._rows}. Use "
                "torch.nn.Embedding, or assign a copy"
            )

    @property
    def is_attached(self) -> bool:
        """Whether an optimizer has put the rows on the servers."""
        return self._rows.is_attached

    # Lookups.

    def _plan(self, *arguments: Any, **options: Any) -> tuple[Feature, Finish]:
        """For the arguments of `forward`."""
        raise NotImplementedError

    def _run(self, feature: Feature, finish: Finish) -> torch.Tensor:
        return finish(look_up([feature], self._prefetches.take([feature]))[0])

    def prefetch(self, input: torch.Tensor) -> None:
        """Begins to fetch the rows for a later call with the same ids. That call still sees this
        worker's steps in between, and in sync mode everyone's."""
        self._prefetches.add([Feature(self.weight, as_ids(input))])

    def read_from(self, fetch: Fetch) -> None:
        """From now on `fetch(ids)` gives the rows, which do not learn. It is for inference."""
        rows = self._rows
        rows.detach([])
        rows.fetch = fetch
        if not rows.loses_rows:  # so the job still has the padding row that it trained with
            rows.padding = None

    # Copies.

    @property
    def table(self) -> Table:
        """The rows, to `read`, `export` or `restore`. Until there is an optimizer, asking for it
        starts a private cluster."""
        return self._rows.need_table()

    def export(self, prefix: PathLike, *, with_state: bool = False) -> None:
        """Writes the rows that have been trained to PREFIX.ids.npy and PREFIX.values.npy."""
        self.table.export(prefix, with_state=with_state)

    def _make_namesake(self, **options: Any) -> torch.nn.Module:
        raise NotImplementedError

    def to_torch(self) -> torch.nn.Module:
        """The layer of torch.nn that gives the same results, with a copy of every row."""
        rows, weight = self._rows, self.weight
        if rows.bound is None:
            raise UsageError(
                "a table with num_embeddings=None has a row for any id, so torch.nn cannot hold "
                "it. Use export, which writes the trained rows with their ids"
            )
        rows.settle()
        values = torch.from_numpy(rows.read(np.arange(rows.bound))).to(weight.device, weight.dtype)
        plain = self._make_namesake(
            num_embeddings=rows.bound,
            embedding_dim=rows.width,
            padding_idx=rows.padding_id,
            scale_grad_by_freq=self.scale_grad_by_freq,
            sparse=self.sparse,
            _weight=values,
        )
        return plain.requires_grad_(weight.requires_grad).train(self.training)

    def __getstate__(self) -> dict[str, Any]:
        """Only plain values, so that a pickle does not depend on the workings."""
        state, rows = dict(vars(self)), self._rows
        del state["_rows"], state["_prefetches"], state["_assigned"]
        given = rows.read_all() if self.rows_in_state_dict else None
        return state | {
            "seed": rows.known_seed(),
            "padding_idx": rows.padding_id,
            "_options": rows.options,
            "_loaded": given and (given.ids, given.values),
            "_padding": rows.padding,
            "_more": (rows.number, rows.was_reinitialized, rows.padding is None, rows.fetch),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"max_norm": None, "norm_type": 2.0, "sparse": True, **state}
        options = _LATER_OPTIONS | state.pop("_options")
        shape = state["num_embeddings"], state["embedding_dim"]
        rows = TableRows(*shape, state.pop("padding_idx"), state.pop("seed"), options)
        if loaded := state.pop("_loaded"):
            rows.given = [Given(loaded[0].astype(np.int64), loaded[1])]
        if (padding := state.pop("_padding", None)) is not None:
            rows.padding = padding.copy()
        if more := state.pop("_more", None):
            rows.number, rows.was_reinitialized, is_padding_ordinary, rows.fetch = more
            rows.padding = None if is_padding_ordinary else rows.padding
        weight = state["_parameters"]["weight"]
        if not isinstance(weight, Weight):  # as it is for a shallow copy
            Weight.adopt(weight, rows)
        own = {"_rows": weight.rows, "_prefetches": Prefetches(), "_assigned": None}
        super().__setstate__(state | own)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        rows = self._rows
        if self.rows_in_state_dict and not rows.fetch:
            given = rows.read_all()
            destination[prefix + "weight"] = values = torch.from_numpy(given.values)
            destination[prefix + "ids"] = torch.from_numpy(given.ids)
            rows.watch(values)
        seed = rows.known_seed()
        destination[prefix + "seed"] = torch.from_numpy(
            np.array(-rows.number if seed is None else seed, np.int64)
        )
        if rows.was_reinitialized:
            kind = _INITIALIZERS.index(rows.options["initializer"])
            numbers = np.array([kind, rows.options["initial_scale"]], np.float32)
            destination[prefix + "initializer"] = torch.from_numpy(numbers)

    def _load_from_state_dict(
        self,
        state: Mapping[str, Any],
        prefix: str,
        _metadata: Any,
        _strict: bool,
        missing: list[str],
        _unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Also takes the state of a torch.nn.Embedding, which has every row and no ids."""
        rows, values = self._rows, state.get(prefix + "weight")
        if values is None:
            missing += [prefix + "weight"] * (self.rows_in_state_dict and not rows.fetch)
        else:
            has_ids = prefix + "ids" in state
            ids = as_ids(state[prefix + "ids"]).copy() if has_ids else np.arange(len(values))
            shape = len(ids) if has_ids or rows.bound is None else rows.bound, rows.width
            if values.shape != shape:
                errors.append(f"{prefix}weight has the shape {tuple(values.shape)}, not {shape}")
                return
            if not rows.has_room_for(ids):
                errors.append(f"{prefix}ids has some that are out of range for {rows.bound} rows")
                return
            rows.load(Given(ids, as_array(values)))
        first = None
        if prefix + "initializer" in state:
            kind, scale = state[prefix + "initializer"].tolist()
            first = _INITIALIZERS[int(kind)], scale
        rows.take_origin(int(state.get(prefix + "seed", -1)), first)


class Embedding(TableModule, torch.nn.Embedding):
    """torch.nn.Embedding, with rows made on first use. With `num_embeddings=None`, every int64 is
    an id. The added keywords are described in TableModule."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        **options: Any,
    ) -> None:
        options |= {"padding_idx": padding_idx, "max_norm": max_norm, "norm_type": norm_type}
        options |= {"scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
        super().__init__(num_embeddings, embedding_dim, **options)

    def _make_namesake(self, **options: Any) -> torch.nn.Module:
        return torch.nn.Embedding(**options)

    def _plan(self, input: torch.Tensor) -> tuple[Feature, Finish]:
        ids, width = as_ids(input), self.embedding_dim

        def finish(rows: torch.Tensor) -> torch.Tensor:
            if self.scale_grad_by_freq:
                places = torch.from_numpy(_first_places(ids)).to(rows.device)
                rows = torch.nn.functional.embedding(places, rows, scale_grad_by_freq=True)
            return rows if input.dim() == 1 else rows.view(*input.shape, width)

        return Feature(self.weight, ids), finish

    @uncompiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._run(*self._plan(input))


class EmbeddingBag(TableModule, torch.nn.EmbeddingBag):
    """torch.nn.EmbeddingBag, as Embedding is torch.nn.Embedding."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f'mode is {mode!r}, not "sum", "mean" or "max"')
        options |= {"max_norm": max_norm, "norm_type": norm_type, "sparse": sparse}
        super().__init__(
            num_embeddings, embedding_dim, scale_grad_by_freq=scale_grad_by_freq, **options
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    def _make_namesake(self, **options: Any) -> torch.nn.Module:
        options["sparse"] &= self.mode != "max"
        return torch.nn.EmbeddingBag(
            mode=self.mode, include_last_offset=self.include_last_offset, **options
        )

    def _lengths(self, input: torch.Tensor, offsets: torch.Tensor | None) -> Ids:
        if input.dim() == 2 and offsets is None:
            return np.full(len(input), input.shape[1])
        if input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise UsageError(
                "a bag takes ids of two dimensions and no offsets, or ids and offsets of one"
            )
        bounds = as_ids(offsets)
        if not self.include_last_offset:
            bounds = np.append(bounds, len(input)) if len(bounds) else np.zeros(1, np.int64)
        lengths = bounds[1:] - bounds[:-1]
        if not len(bounds) or bounds[0] or bounds[-1] > len(input) or lengths.min(initial=0) < 0:
            raise UsageError(f"a bag's offsets must rise from 0, to {len(input)} ids at most")
        return lengths

    def _plan(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> tuple[Feature, Finish]:
        ids, weights = as_ids(input), per_sample_weights
        is_plain = offsets is None and weights is None and self._rows.padding_id is None
        if is_plain and input.shape[1:] == (1,) and not self.scale_grad_by_freq:
            return Feature(self.weight, ids), _as_it_is  # a bag of one is its row, in any mode
        lengths = self._lengths(input, offsets)
        if weights is not None and weights.shape != input.shape:
            raise UsageError(
                f"per_sample_weights has the shape {tuple(weights.shape)}, and the ids "
                f"{tuple(input.shape)}"
            )
        count = len(ids) if offsets is None else int(lengths.sum())
        weights = None if weights is None else weights.reshape(-1)[:count]
        return self._plan_bags(ids[:count], lengths, weights)

    def _plan_bags(
        self, ids: Ids, lengths: Ids, weights: torch.Tensor | None
    ) -> tuple[Feature, Finish]:
        padding, mode = self._rows.padding_id, self.mode
        if weights is not None and mode != "sum":
            raise UsageError(f'per_sample_weights needs mode="sum", not "{mode}"')
        are_constant = weights is None or (
            weights.dtype == torch.float32 and not weights.requires_grad
        )
        if mode == "max" or self.scale_grad_by_freq or not are_constant:
            return Feature(self.weight, ids), lambda rows: self._pool(rows, ids, lengths, weights)
        factors = None if weights is None else as_array(weights)
        are_single = len(lengths) == len(ids) and bool(lengths.all())
        counts = lengths
        if padding is not None:
            is_real = ids != padding
            factors = is_real.astype(np.float32) if factors is None else factors * is_real
            ends = np.concatenate([[0], np.cumsum(is_real)])[np.cumsum(lengths)]
            counts = np.diff(ends, prepend=0)
        if mode == "mean" and not are_single:
            shares = np.repeat((1 / np.maximum(counts, 1)).astype(np.float32), lengths)
            factors = shares if factors is None else factors * shares
        return Feature(self.weight, ids, None if are_single else lengths, factors), _as_it_is

    def _pool(
        self, rows: torch.Tensor, ids: Ids, lengths: Ids, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """What is no plain sum. There is a row for each of the ids."""
        paddings = ids[:0] if self.padding_idx is None else np.flatnonzero(ids == self.padding_idx)
        return torch.nn.functional.embedding_bag(
            torch.from_numpy(_first_places(ids)).to(rows.device),
            rows,
            torch.from_numpy(np.cumsum(lengths) - lengths).to(rows.device),
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=weights,
            padding_idx=int(paddings[0]) if len(paddings) else None,
        )

    @uncompiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._run(*self._plan(input, offsets, per_sample_weights))


def to_torch(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of the model in which each table is a layer of torch.nn, with all its rows."""
    plain = {id(x): x.to_torch() for x in model.modules() if isinstance(x, TableModule)}
    return copy.deepcopy(model, plain)
