"""Where a layer's rows are: in this process until it has an optimizer, and then on the servers.

Here, a table is its initializer and the rows that it has been given, so it takes no memory until
the script writes to it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _library
from ..._handle import choice
from ...arrays import Floats, Table
from ...errors import UsageError
from ...session import Session, TableMethod
from .._values import as_array, digest

Ids = NDArray[np.int64]
Fetch = Callable[[Ids], Floats]
_PAGE_VALUES = 4 << 20
_MOST_GIVEN = 32

# A table's default seed comes from its name, which a layer learns only from an optimizer. Until
# then it has a number, which its copies share, so that they can follow it to that seed.
_numbers = itertools.count(2)
_seeds_by_number: dict[int, int] = {}


@dataclasses.dataclass
class Given:
    """Rows with distinct ids, in any order. The arrays may be mapped from files."""

    ids: Ids
    values: Floats
    state: Floats | None = None  # the optimizer's
    method: str | None = None  # whose state that is, if known

    @functools.cached_property
    def _index(self) -> tuple[Ids, Ids]:
        order = np.argsort(self.ids, kind="stable")
        return self.ids[order], order

    def copy_to(self, ids: Ids, values: Floats) -> NDArray[np.bool_]:
        """Returns which of the ids it has."""
        if not len(self.ids):
            return np.zeros(len(ids), bool)
        rising, order = self._index
        places = np.minimum(np.searchsorted(rising, ids), len(rising) - 1)
        found: NDArray[np.bool_] = rising[places] == ids
        values[found] = self.values[order[places[found]]]
        return found


class Resumed(NamedTuple):
    """The steps behind an optimizer's state that was loaded."""

    steps: int = 0
    job: str = ""  # that saved it
    before_job: int = 0  # those of the steps that came before that job


class _Draft(NamedTuple):
    """A copy of rows that the script holds, and may write to."""

    ids: Ids
    values: torch.Tensor
    digest: int


def _pages(count: int, width: int) -> Iterator[slice]:
    size = max(_PAGE_VALUES // width, 1)
    return (slice(first, first + size) for first in range(0, count, size))


def _store(table: Table, method: str, given: Given) -> None:
    wanted = table._row_size(with_state=True) - table.width
    state = given.state if wanted else None
    if state is not None and (state.shape[1] != wanted or given.method not in (None, method)):
        raise UsageError(
            f'the rows of "{table.name}" were saved with the state of another kind of optimizer. '
            "Use that kind, or give load_tables with_state=False"
        )
    for page in _pages(len(given.ids), table.width):
        values = given.values[page]
        if state is not None:
            values = np.concatenate([values, state[page]], axis=1)
        table.store(given.ids[page], values, with_state=state is not None)


class TableRows:
    """At most one of `table` and `fetch` is set, and `given` is then empty."""

    def __init__(
        self,
        bound: int | None,
        width: int,
        padding_id: int | None,
        seed: int | None,
        options: dict[str, Any],
    ) -> None:
        self.bound, self.width, self.padding_id = bound, width, padding_id
        self.seed, self.number, self.options = seed, next(_numbers), options
        self.was_reinitialized = False
        # The padding row, unless it is sure to be among the others.
        self.padding = None if padding_id is None else np.zeros(width, np.float32)
        self.resumed = Resumed()
        self.version = 0  # of all but the steps
        self.detach([])

    def __str__(self) -> str:
        named = f' "{self.table.name}"' if self.table and self.is_attached else ""
        return f"the table{named} of {self.bound or 'any number of'} rows of {self.width} values"

    def detach(self, given: list[Given]) -> None:
        """Leaves the servers, with only these rows."""
        self.given = given  # the later ones count
        self.session: Session | None = None
        self.table: Table | None = None
        self.fetch: Fetch | None = None
        self.method: TableMethod = "sgd"
        self.is_attached = False  # it has a table, for an optimizer
        self.awaits_step = self.has_stepped = False
        self.pushed: Ids | None = None  # in the latest step
        self.first_rows: list[Given | Table] = []  # until the job's first step
        self._drafts: dict[int | None, _Draft] = {}  # by id; None is the whole matrix
        self._drafted_at: object = None
        self._matrix: torch.Tensor | None = None  # the memory of the first of `given`
        self._saved: collections.deque[torch.Tensor] = collections.deque(maxlen=4)
        self.version += 1

    def has_room_for(self, ids: Ids) -> bool:
        return self.bound is None or not len(ids) or int(ids.view(np.uint64).max()) < self.bound

    @property
    def loses_rows(self) -> bool:
        """Whether ids are meant to be without a row, and then to have the initial values."""
        options = self.options
        return bool(
            options["admit_count"] > 1 or options["expiry_iterations"] or options["max_rows"]
        )

    # Reading.

    def known_seed(self) -> int | None:
        if self.seed is None and self.table is None:
            self.seed = _seeds_by_number.get(self.number)
        return self.seed

    def _seed_for_now(self) -> int:
        seed = self.known_seed()
        return (1 << 32) + self.number if seed is None else seed

    def read_here(self, ids: Ids, values: Floats) -> None:
        """Fills `values`, where there is no table."""
        if self.fetch:
            values[...] = self.fetch(ids)
            return
        is_missing = np.ones(len(ids), bool)
        for each in self.given:
            is_missing &= ~each.copy_to(ids, values)
        if is_missing.any():
            new = ids[is_missing]
            values[is_missing] = first = self._initial(new)
            if self.seed is None:  # the script has seen them, and the seed is yet to change
                self._give(Given(new, first))

    def _initial(self, ids: Ids) -> Floats:
        declaration = _library.Table(
            name=b"",
            width=self.width,
            method=_library.Method["SGD"],
            initializer=choice(_library.Initializer, self.options["initializer"]),
            initial_scale=self.options["initial_scale"],
            seed=self._seed_for_now(),
            has_exact_seed=True,
        )
        values = np.empty((len(ids), self.width), np.float32)
        initialize = _library.load()["initial_rows"]
        if initialize(declaration, ids.ctypes.data, len(ids), values.ctypes.data):
            raise UsageError(f"{self} is too wide or narrow, or its initial_scale is not finite")
        return values

    def finish_reading(self, ids: Ids, values: Floats) -> None:
        """For rows that have come from anywhere."""
        if self.table and self.seed is None:
            self.table.store(ids, values)  # as in read_here
        if self.padding is not None:
            values[ids == self.padding_id] = self.padding

    def read(self, ids: Ids) -> Floats:
        """The ids are distinct."""
        values = np.empty((len(ids), self.width), np.float32)
        # Here, the new rows of many pages would be merged over and over.
        for page in _pages(len(ids), self.width) if self.table or self.fetch else [slice(None)]:
            if self.table:
                values[page] = self.table.pull(ids[page])
            else:
                self.read_here(ids[page], values[page])
            self.finish_reading(ids[page], values[page])
        return values

    def _merged(self, parts: list[Given]) -> Given:
        none = Given(np.empty(0, np.int64), np.empty((0, self.width), np.float32))
        latest_first = [*reversed(parts), none]
        ids = np.concatenate([each.ids for each in latest_first])
        ids, places = np.unique(ids.view(np.uint64), return_index=True)
        values = np.concatenate([each.values for each in latest_first])[places]
        return Given(ids.view(np.int64), values)

    def _padding_row(self) -> list[Given]:
        if self.padding is None:
            return []
        return [Given(np.array([self.padding_id], np.int64), self.padding[None])]

    def read_all(self) -> Given:
        """A copy of the rows that have been made."""
        self.settle()
        if self.table:
            ids, values = self.table.read()
            return Given(ids.view(np.int64), values)
        return self._merged([*self.given, *self._padding_row()])

    # Writing.

    def _give(self, given: Given) -> None:
        self.given.append(given)
        if len(self.given) > _MOST_GIVEN:  # the first may be large, and have state
            self.given[1:] = [self._merged(self.given[1:])]

    def check_writable(self) -> None:
        if self.has_stepped or self.fetch:
            raise UsageError(
                f"the script has written to the weight of {self}, but from the first step on only "
                "the servers change its rows. Keep a running average in a copy of the model that "
                "is not passed to prepare. To clamp or swap a weight, use torch.nn.Embedding"
            )

    def write(self, given: Given) -> None:
        """It keeps the arrays. Servers ignore it once any worker has stepped, so that a
        replacement undoes nothing."""
        self.check_writable()
        self.version += 1
        if self.padding_id is not None:
            for place in np.flatnonzero(given.ids == self.padding_id):
                is_safe = self.table and not self.loses_rows
                self.padding = None if is_safe else np.array(given.values[place])
        if self.table:
            _store(self.table, self.method, given)
        elif len(given.ids) == self.bound:
            self.given, self._matrix = [given], None
        elif self._matrix is not None:
            self.given[0].values[given.ids] = given.values
        else:
            self._give(given)

    def load(self, given: Given) -> None:
        """A table in training cannot be set back, so the rows are then for use, or for a new
        optimizer."""
        if self.has_stepped or not self.is_attached:
            self.detach([])
        self._drafts.clear()
        self._saved.clear()
        self.resumed = self.resumed if self.is_attached else Resumed()
        self.write(given)

    def take_origin(self, seed: int, first: tuple[str, float] | None) -> None:
        """How the rows began that were not saved with the others. A seed below -1 is minus a
        layer's number. A table that is on the servers has its own already."""
        is_new = (seed >= 0 and seed != self.seed) or seed < -1 or first is not None
        if self.is_attached or self.fetch or not is_new:
            return
        if self.table:
            self.detach([self.read_all()])
        self.version += 1
        if seed >= 0:
            self.seed = seed
        elif seed < -1 and self.seed is None:
            self.number = -seed
        if first:
            self.options |= {"initializer": first[0], "initial_scale": first[1]}
            self.was_reinitialized = True
            # A padding row that was not saved had been initialised with the rest.
            if not any(
                self.padding_id in each.ids for each in self.given if self.padding is not None
            ):
                self.padding = None

    def reinitialize(self, initializer: str, scale: float) -> None:
        """Every row begins anew, that of the padding too."""
        assert self.table is None
        self.detach([])
        self.options |= {"initializer": initializer, "initial_scale": scale}
        self.was_reinitialized, self.padding = True, None

    # Rows in the script's hands.

    def _moment(self) -> object:
        return self.session and (self.session.iteration, self.session._work.barrier_number)

    def draft(self, id: int | None, like: torch.Tensor) -> torch.Tensor:
        """One row, or with no id the whole matrix. What the script writes to it counts from the
        next use of the table."""
        found = self._drafts.get(None) or self._drafts.get(id)
        values = found.values if found else self._matrix
        is_alike = values is None or (values.dtype, values.device) == (like.dtype, like.device)
        if not is_alike or self._drafted_at != self._moment() or (id is None and values is None):
            self.settle()
            found, values = None, self._matrix if is_alike else None
        if values is not None:
            return values[id] if id is not None and values.dim() == 2 else values
        ids = np.arange(self.bound or 0) if id is None else np.array([id])
        rows = self.read(ids)
        with torch.inference_mode(False):
            values = torch.from_numpy(rows if id is None else rows[0]).to(like.device, like.dtype)
        self._drafted_at = self._moment()
        if id is None and not (self.table or self.fetch) and values.data_ptr() == rows.ctypes.data:
            self.write(Given(ids, rows))
            self._matrix = values
            self.padding = None if self.padding_id is None else rows[self.padding_id]
        else:
            self._drafts[id] = _Draft(ids, values, digest(values))
        return values

    def watch(self, saved: torch.Tensor) -> None:
        """A state_dict's copy of the rows. Only its count of writes is kept."""
        if not saved.is_inference():
            self._saved.append(saved.detach())
            self._saved[-1].data = saved.new_empty(0)

    def settle(self) -> None:
        """Before any use of the rows."""
        for each in self._saved:
            if each._version:
                self._saved.clear()
                raise UsageError(
                    f"the script has written to a state_dict's rows of {self}, which are a copy. "
                    "Pass them to load_state_dict, or keep a running average through parameters()"
                )
        if self._drafts:
            drafts, self._drafts = self._drafts.values(), {}
            if written := [each for each in drafts if digest(each.values) != each.digest]:
                values = [as_array(each.values).reshape(-1, self.width) for each in written]
                self.write(Given(np.concatenate([x.ids for x in written]), np.concatenate(values)))

    # Going to the servers.

    def declare(
        self, session: Session, name: str, seed: int, method: TableMethod, **options: Any
    ) -> Table:
        """The rows so far are among the job's first weights, so those of rank 0 count."""
        self.settle()
        table = session.table(name, self.width, seed=seed, method=method, **self.options, **options)
        self.method = method
        self.first_rows = first = [*([self.table] if self.table else self.given)]
        first += self._padding_row()

        def load() -> None:
            for each in first:
                if isinstance(each, Given):
                    _store(table, method, each)
                else:
                    for ids, values in each.pages():
                        table.store(ids, values)

        session._loaders.append(load)
        return table

    def take_seed(self, seed: int) -> None:
        self.seed = seed
        _seeds_by_number.setdefault(self.number, seed)

    def attach(self, session: Session, table: Table) -> None:
        """Once the session has started."""
        first, method = self.first_rows, self.method
        if self.is_attached:  # another optimizer begins
            self.resumed = Resumed()
        self.detach([])
        self.session, self.table, self.first_rows, self.method = session, table, first, method
        self.is_attached = True
        if self.padding_id is not None:
            self._take_padding(table)

    def _take_padding(self, table: Table) -> None:
        """The job's counts. It has none if that has expired, or an earlier release began it."""
        ids = np.array([self.padding_id])
        theirs = table.pull(ids)
        if not np.allclose(theirs, self._initial(ids), rtol=2**-7, atol=0):  # as bfloat16 rounds
            self.padding = theirs[0] if self.loses_rows else None

    def need_table(self) -> Table:
        """Without an optimizer, that is in a private cluster."""
        self.settle()
        if self.fetch:
            raise UsageError(f"{self} is read from outside its job: use the reader's own calls")
        if self.table is None:
            session = Session(embedded=True)
            table = self.declare(session, "embedding", self._seed_for_now(), "sgd")
            session.start()
            self.attach(session, table)
            self.is_attached = False
            return table
        return self.table
