"""Embedding layers whose rows are a table on the servers."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import warnings
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._program import PathLike
from ..arrays import Pull, Table
from ..errors import UsageError, WrongTypeError
from ..session import Group, Initializer, Session, TableMethod
from ._values import as_array

_MOST_PREFETCHES = 16
Rows = tuple[NDArray[Any], NDArray[np.float32]]


@dataclasses.dataclass
class _Prefetch:
    input: torch.Tensor
    ids: torch.Tensor  # each once, in rising order
    places: torch.Tensor  # of the input's ids among those
    pull: Pull | None = None
    # The rows that this rank has changed since, as a mask over `ids`, and their new values.
    patches: list[tuple[NDArray[np.bool_], Pull]] = dataclasses.field(default_factory=list)


def _correction(numbers: Group, steps: int) -> float:
    """Adam's, for the bias of its moments."""
    return math.sqrt(1 - numbers.square_decay**steps) / (1 - numbers.momentum**steps)


class _Lookup(torch.autograd.Function):
    """Joins pulled rows to the graph, and hands their gradients to the module."""

    @staticmethod
    def forward(
        context: Any, _: torch.Tensor, module: TableModule, ids: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        context.module, context.ids = module, ids
        return rows.view_as(rows)

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[None, ...]:
        context.module._accumulate(context.ids, gradients.detach())
        return (None,) * 4


def _set_gradient_aside(reference: weakref.ref[TableModule], gradient: torch.Tensor | None) -> None:
    """A penalty on all the parameters gives `weight` a gradient of no rows, which autograd could
    not add to that of the touched rows."""
    module = reference()
    if module is not None and gradient is not None:
        module._aside, module.weight.grad = module.weight.grad, None


def _put_gradient_back(reference: weakref.ref[TableModule], _: torch.Tensor) -> None:
    module = reference()
    if module is not None and module._aside is not None:
        module.set_gradient(module._aside)
        module._aside = None


class _Weight(torch.nn.Parameter):
    """It has no values that could show a write, so one through `.data` has to count as a change."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        vars(torch._C._TensorBase)["data"].__set__(self, values)


class TableModule(torch.nn.Module):
    """What Embedding and EmbeddingBag share.

    `weight` has no rows. It stands for the table in `parameters()`, so that an optimizer finds the
    table and gives it the numbers of its group. Its `grad` has a row for each id that has one, so
    that zero_grad, clipping and GradScaler treat it as any other.

    method: "sgd", "adagrad", "row_adagrad", "adam" or "ftrl". By default, the optimizer's kind.
    initializer, initial_scale, seed: how rows begin. The default seed comes from the layer's name.
    admit_count, expiry_iterations: the steps that must touch an id before it gets a row, and those
        without an update after which it loses it.
    rows_in_state_dict: False for a table that is too large for one process. Use `export` then.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        scale_grad_by_freq: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        method: TableMethod | None = None,
        initializer: Initializer = "normal",
        initial_scale: float = 1.0,
        seed: int | None = None,
        admit_count: int = 1,
        expiry_iterations: int = 0,
        rows_in_state_dict: bool = True,
    ) -> None:
        super().__init__()
        if max_norm is not None:
            raise UsageError("max_norm cannot be used: looking a row up never changes it")
        if padding_idx is not None and num_embeddings is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise UsageError(f"padding_idx is {padding_idx}, of {num_embeddings} rows")
            padding_idx %= num_embeddings
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.scale_grad_by_freq = padding_idx, scale_grad_by_freq
        self.method, self.seed, self.rows_in_state_dict = method, seed, rows_in_state_dict
        self._options: dict[str, Any] = {
            "initializer": initializer,
            "initial_scale": initial_scale,
            "admit_count": admit_count,
            "expiry_iterations": expiry_iterations,
        }
        self.weight = _Weight(torch.empty(0, embedding_dim, device=device, dtype=dtype))
        self._first_version: int | None = self.weight._version
        self._loaded: Rows | None = None  # for the next table
        self._hooked: int | None = None  # the id of the weight that has the hooks above
        self._aside: torch.Tensor | None = None
        self._padding: NDArray[np.float32] | None = None  # the row of padding_idx, if not zeros
        self.__dict__.update(self._unattached())

    def _unattached(self) -> dict[str, Any]:
        return {
            "_session": None,
            "_table": None,
            "_is_private": False,
            "_keeps_seen_rows": False,
            "_ids": None,
            "_pushed": None,
            "_awaits_step": False,
            "_has_stepped": False,
            "_earlier_pushes": 0,
            "_prefetches": collections.deque(maxlen=_MOST_PREFETCHES),
        }

    _session: Session | None
    _table: Table | None
    _is_private: bool  # the table serves a model that has no optimizer
    _keeps_seen_rows: bool  # its seed is not the one that an optimizer will give it
    _ids: torch.Tensor | None  # of the rows of `weight.grad`
    _pushed: NDArray[np.int64] | None
    _awaits_step: bool
    _has_stepped: bool
    _earlier_pushes: int  # of the optimizer whose state was loaded
    _prefetches: collections.deque[_Prefetch]

    @classmethod
    def from_pretrained(
        cls, embeddings: torch.Tensor, freeze: bool = True, **options: Any
    ) -> TableModule:
        """A table whose row `i` begins as `embeddings[i]`."""
        module = cls(embeddings.shape[0], embeddings.shape[1], **options)
        module._loaded = np.arange(len(embeddings)), as_array(embeddings)
        module._keep_padding(*module._loaded)
        module.weight.requires_grad_(not freeze)
        return module

    def _keep_padding(self, ids: NDArray[Any], values: NDArray[np.float32]) -> None:
        for place in (
            np.flatnonzero(ids == self.padding_idx) if self.padding_idx is not None else ()
        ):
            self._padding = values[place].copy()

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    # For the optimizer.

    @property
    def is_attached(self) -> bool:
        return self._table is not None and not self._is_private

    def check_weight(self) -> None:
        if len(self.weight) or self._first_version not in (None, self.weight._version):
            raise UsageError(
                f"the weight of {self} has been written to or replaced, but the rows are on the "
                "servers: set them with initializer= and initial_scale=, or from_pretrained"
            )

    def declare(
        self, session: Session, name: str, group: int, method: TableMethod, initial_state: float
    ) -> Table:
        self.check_weight()
        self._first_version = None
        seed = zlib.crc32(name.encode()) if self.seed is None else self.seed
        if name:
            self.seed = seed
        self._method = self.method or method
        return session.table(
            name or "embedding",
            self.embedding_dim,
            method=self._method,
            group=group,
            seed=seed,
            initial_state=initial_state,
            **self._options,
        )

    def attach(self, session: Session, table: Table) -> None:
        """The rows of an earlier table carry over, as a parameter's values would."""
        if self._table is not None:
            for ids, values in self._table.pages():
                table.store(ids, values)
        if self._loaded is not None:
            table.store(*self._loaded)
        self.__dict__.update(self._unattached(), _session=session, _table=table, _loaded=None)

    def numbers(self, group: Mapping[str, Any], dense: Group) -> Group:
        """The table's method takes from the group what it understands."""
        numbers = Group(dense.rate, l2_decay=dense.l2_decay, maximizes=dense.maximizes)
        if group.get("momentum") and "nesterov" in group and self.method is None:
            raise UsageError(
                f"the rows of {self} have no momentum. Put its weight in a group with momentum=0, "
                'or give the layer a method, such as method="sgd" or "adagrad"'
            )
        # The servers count a table's steps from the job's start, and not from a loaded state's.
        steps, earlier = self._pushes + 1, self._earlier_pushes
        if self._method == "adam" and "betas" in group:
            factor = _correction(dense, steps + earlier) / _correction(dense, steps)
            return dataclasses.replace(dense, rate=dense.rate * factor)
        if self._method == "adam" and "alpha" in group:  # RMSprop is Adam with no first moment
            return dataclasses.replace(dense, is_centered=False)
        if self._method == "ftrl":
            l1_decay, beta = group.get("l1_decay", 0), group.get("beta", 1)
            return dataclasses.replace(numbers, l1_decay=l1_decay, epsilon=beta)
        if self._method in ("adagrad", "row_adagrad"):
            epsilon = group.get("eps", 1e-10)
            slowing = 1 + earlier * dense.rate_decay
            rate, decay = dense.rate / slowing, dense.rate_decay / slowing
            return dataclasses.replace(numbers, rate=rate, epsilon=epsilon, rate_decay=decay)
        return numbers

    @property
    def _pushes(self) -> int:
        return self._session.iteration if self._session else 0

    def optimizer_state(self) -> dict[str, torch.Tensor]:
        """The rows' state, for an optimizer's state_dict. The ids are bytes, one to a column, since
        loading converts all of it to the weight's type."""
        if not (self.rows_in_state_dict and self.is_attached) or self._method == "sgd":
            return {}
        ids, rows = self.table.read(with_state=True)
        steps = float(self._earlier_pushes + self._pushes)
        state = {
            "step": torch.tensor(steps, dtype=torch.float32, device="cpu"),
            "ids": torch.from_numpy(ids.view(np.uint8).reshape(-1, 8)),
            "rows": torch.from_numpy(rows[:, self.embedding_dim :].copy()),
        }
        return state if len(ids) else {}

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        """Also takes that of a torch.nn.Embedding under Adagrad, Adam or SparseAdam."""
        parts = [
            state[x] for x in ("rows", "sum", "exp_avg", "exp_avg_sq") if len(state.get(x, ()))
        ]
        if not parts:
            return
        if self._has_stepped:
            raise UsageError(
                f"the optimizer's state for {self} was loaded after its training had begun, and a "
                "table cannot be set back. Load it before the first step"
            )
        ids = np.arange(len(parts[0]), dtype=np.uint64)
        if "ids" in state:
            ids = as_array(state["ids"]).astype(np.uint8).view(np.uint64).ravel()
        rows = np.concatenate([self.table.pull(ids), *map(as_array, parts)], axis=1)
        self.table.store(ids, rows, with_state=True)
        self._earlier_pushes = int(state["step"])

    def push(self, session: Session) -> None:
        gradients, ids = self.weight.grad, self._ids
        if session is not self._session:
            if gradients is None or self.is_attached:  # another optimizer has taken it over
                return
            raise UsageError(
                "an Embedding was loaded after its training had begun. A table cannot be set back, "
                "so only a new optimizer can train those rows"
            )
        self._pushed, self._has_stepped = None, True
        if gradients is not None and ids is not None and self._table is not None:
            if len(gradients) != len(ids):  # only a penalty has reached the weight
                return
            if gradients._version and not gradients.any():  # zero_grad(set_to_none=False)
                return
            self._pushed = ids.numpy()
            self._table.push(ids.numpy(), as_array(gradients))

    def renew_prefetches(self) -> None:
        """Just after a push, so that these pulls share the wait for the dense weights."""
        self._awaits_step = False
        for each in self._prefetches:
            ids = each.ids.numpy()
            if each.pull is None or (self._session and self._session.is_sync):
                each.pull = self.table.prefetch(ids)
            elif self._pushed is not None:
                is_stale = np.isin(ids, self._pushed, assume_unique=True)
                each.patches.append((is_stale, self.table.prefetch(ids[is_stale])))
                if len(each.patches) > _MOST_PREFETCHES:
                    each.pull, each.patches = self.table.prefetch(ids), []

    # For the script.

    @property
    def table(self) -> Table:
        """The rows, to `read`, `export` or `restore`. Until there is an optimizer, they are in a
        private cluster."""
        if self._table is None:
            session = Session(embedded=True)
            table = self.declare(session, "", 0, "sgd", 0)
            session.start()
            is_fresh = self.seed is None and (self._loaded is None or not len(self._loaded[0]))
            self.attach(session, table)
            self._is_private, self._keeps_seen_rows = True, is_fresh
            return table
        return self._table

    def export(self, prefix: PathLike, *, with_state: bool = False) -> None:
        """Writes the rows that have been trained to PREFIX.ids.npy and PREFIX.values.npy."""
        self.table.export(prefix, with_state=with_state)

    def prefetch(self, input: torch.Tensor) -> None:
        """Begins to fetch the rows for a later call with the same ids. That call still sees this
        worker's steps in between, and in sync mode everyone's."""
        wanted = self._distinct(input)
        table = self.table
        if not (self._awaits_step and self._session and self._session.is_sync):
            wanted.pull = table.prefetch(wanted.ids.numpy())
        wanted.input = wanted.input.clone()
        self._prefetches.append(wanted)

    def _distinct(self, input: torch.Tensor) -> _Prefetch:
        if not torch.is_tensor(input) or input.dtype not in (torch.int64, torch.int32):
            kind = input.dtype if torch.is_tensor(input) else type(input).__name__
            raise WrongTypeError(f"an embedding's ids must be an int64 or int32 tensor, not {kind}")
        input = input.cpu().long()
        ids, places = torch.unique(input, return_inverse=True)
        if self.num_embeddings is not None and len(ids):
            for each in (int(ids[0]), int(ids[-1])):
                if not 0 <= each < self.num_embeddings:
                    raise IndexError(f"id {each} is out of range for {self.num_embeddings} rows")
        return _Prefetch(input, ids, places)

    def _take_prefetch(self, input: torch.Tensor) -> _Prefetch | None:
        if self._prefetches and torch.is_tensor(input) and not input.is_floating_point():
            input = input.cpu().long()
            for place, each in enumerate(self._prefetches):
                if torch.equal(each.input, input):
                    del self._prefetches[place]
                    return each
        return None

    def _look_up(self, input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """The rows of the distinct ids, each id's place among them, and that of the padding."""
        wanted = self._take_prefetch(input) or self._distinct(input)
        values = wanted.pull.wait() if wanted.pull else self.table.pull(wanted.ids.numpy())
        for is_stale, patch in wanted.patches:
            values[is_stale] = patch.wait()
        if self._keeps_seen_rows:
            self.table.store(wanted.ids.numpy(), values)
        padding = None
        if self.padding_idx is not None:
            for padding in np.flatnonzero(wanted.ids.numpy() == self.padding_idx).tolist():
                values[padding] = 0 if self._padding is None else self._padding
        rows = torch.from_numpy(values).to(self.weight)
        if torch.is_grad_enabled() and self.weight.requires_grad:
            rows = _Lookup.apply(self.weight, self, wanted.ids, rows)
            self._awaits_step = True
            self._hook_weight()
        return rows, wanted.places.to(rows.device), padding

    def _hook_weight(self) -> None:
        if self._hooked != id(self.weight):
            self._hooked, weight, module = id(self.weight), self.weight, weakref.ref(self)
            for register, hook in (
                (weight.register_hook, _set_gradient_aside),
                (weight.register_post_accumulate_grad_hook, _put_gradient_back),
            ):
                register(torch.utils.hooks.unserializable_hook(functools.partial(hook, module)))

    def set_gradient(self, gradients: torch.Tensor) -> None:
        # A gradient's shape is checked only when it is assigned.
        self.weight.grad = torch.empty_like(self.weight)
        self.weight.grad.data = gradients.contiguous()

    def _accumulate(self, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        if self._is_private:
            warnings.warn(
                f"the rows of {self} will not learn from this gradient: they need a monsoon.torch "
                "optimizer or monsoon.torch.prepare, before the backward pass",
                stacklevel=1,
            )
        if self.padding_idx is not None:
            is_real = ids != self.padding_idx
            ids, gradients = ids[is_real], gradients[is_real]
        earlier = self.weight.grad
        if earlier is not None and self._ids is not None and earlier.any():
            ids, places = torch.unique(torch.cat([self._ids, ids]), return_inverse=True)
            both = torch.cat([earlier, gradients])
            gradients = both.new_zeros(len(ids), self.embedding_dim)
            gradients.index_add_(0, places.to(both.device), both)
        self.set_gradient(gradients)
        self._ids = ids

    # Copies.

    def _rows(self) -> Rows:
        if self._table is not None:
            return self._table.read()
        none = np.empty(0, np.int64), np.empty((0, self.embedding_dim), np.float32)
        return self._loaded or none

    def __getstate__(self) -> dict[str, Any]:
        rows = self._rows() if self.rows_in_state_dict else None
        own = {"_loaded": rows, "_first_version": None, "_hooked": None}
        return {**vars(self), **self._unattached(), **own}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        if self.rows_in_state_dict:
            ids, values = self._rows()
            destination[prefix + "weight"] = torch.from_numpy(values)
            destination[prefix + "ids"] = torch.from_numpy(ids.view(np.int64))
        destination[prefix + "seed"] = torch.tensor(
            -1 if self.seed is None else self.seed, device="cpu"
        )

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
        seed = int(state.get(prefix + "seed", -1))
        if seed >= 0 and seed != self.seed and not self.is_attached:
            self._loaded = self._rows()
            self.__dict__.update(self._unattached(), seed=seed)
        values = state.get(prefix + "weight")
        if values is None:
            missing += [prefix + "weight"] * self.rows_in_state_dict
            return
        ids = state.get(prefix + "ids", torch.arange(len(values), device="cpu"))
        if values.shape != (len(ids), self.embedding_dim):
            errors.append(
                f"{prefix}weight has the shape {tuple(values.shape)}, not "
                f"{(len(ids), self.embedding_dim)}"
            )
            return
        self._keep_padding(ids.cpu().numpy(), as_array(values))
        if self._session and self.is_attached and not self._has_stepped:
            self.table.store(ids.cpu().numpy(), as_array(values))
            self._prefetches.clear()
        else:
            # A table in training cannot be set back. These rows are for use, or a new optimizer.
            self.__dict__.update(self._unattached())
            self._loaded = ids.cpu().numpy().copy(), as_array(values).copy()


class Embedding(TableModule):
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
        options |= {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq}
        super().__init__(num_embeddings, embedding_dim, max_norm=max_norm, **options)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, places, padding = self._look_up(input)
        return torch.nn.functional.embedding(
            places, rows, padding, scale_grad_by_freq=self.scale_grad_by_freq
        )


class EmbeddingBag(TableModule):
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
        options |= {"max_norm": max_norm, "scale_grad_by_freq": scale_grad_by_freq}
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, places, padding = self._look_up(input)
        return torch.nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
