"""Fetches the rows of any number of features, with one request to each server.

A fetch may begin long before its rows are used. It never changes what they are: each step of this
worker has it renewed, and rows that might have missed anything else are fetched again.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _library
from ...arrays import Floats, Pull, Table, pull_tables
from ...errors import WrongTypeError
from ...session import Session
from .pooling import pool
from .rows import Ids

if TYPE_CHECKING:
    from .weight import Weight

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_PREFETCHES = 16
_prefetches: weakref.WeakSet[Request] = weakref.WeakSet()


class Feature(NamedTuple):
    """Ids of one table. Its result has a row for each bag: the sum of the bag's rows."""

    weight: Weight
    ids: Ids
    lengths: Ids | None = None  # of the bags; None if each id is one
    factors: Floats | None = None  # for each id's row
    skips_padding: bool = True  # that row gets no gradient


def uncompiled(forward: _Function) -> _Function:
    """As torch.compiler.disable, but without importing the compiler, which takes a second."""
    wrapped: _Function = torch._disable_dynamo(forward)
    return wrapped


def as_ids(ids: torch.Tensor) -> Ids:
    """In one dimension. It may share the tensor's memory."""
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
        kind = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise WrongTypeError(f"an embedding's ids must be an int64 or int32 tensor, not {kind}")
    flat: Ids = ids.cpu().numpy().reshape(-1).astype(np.int64, copy=False)
    return flat


class Index:
    """Finds the repeats within each of some lists of ids. See struct monsoon_id_index."""

    def __init__(self, ids: Ids, sizes: Iterable[int]) -> None:
        bounds, count = np.array([0, *itertools.accumulate(sizes)], np.int64), len(ids)
        distinct, self.places, self.uses = np.empty((3, count), np.int64)
        use_bounds, distinct_bounds = np.empty(count + 1, np.int64), np.empty_like(bounds)
        arrays = distinct, distinct_bounds, self.places, self.uses, use_bounds
        index = _library.IdIndex(*(each.ctypes.data for each in arrays))
        if _library.load()["index_ids"](
            ids.ctypes.data, bounds.ctypes.data, len(bounds) - 1, index
        ):
            raise MemoryError(f"{count} ids are too many for one lookup")
        ends = distinct_bounds.tolist()
        self.spans = [slice(*each) for each in itertools.pairwise(ends)]  # of each list's
        self.distinct: Ids = distinct[: ends[-1]]
        self.first_uses: Ids = use_bounds[: ends[-1]]


class Block:
    """The features of a request whose rows can lie in one matrix."""

    def __init__(self, tables: dict[int, list[int]], features: Sequence[Feature]) -> None:
        self.tables = list(tables.values())  # for each, the places of its features
        self.weights = [features[places[0]].weight for places in self.tables]
        self.order = [place for places in self.tables for place in places]
        self.sizes = [len(features[place].ids) for place in self.order]
        self.ids = self.join(features)
        self.values: Floats = np.empty((0, 0), np.float32)

    def join(self, features: Sequence[Feature]) -> Ids:
        return np.concatenate([features[place].ids for place in self.order])

    @functools.cached_property
    def index(self) -> Index:
        sizes = iter(self.sizes)
        return Index(self.ids, (sum(itertools.islice(sizes, len(each))) for each in self.tables))

    def check(self) -> None:
        """Seen without a sign, a negative id is above every bound."""
        spans = self.index.spans
        if not (
            used := [each for each in zip(self.weights, spans) if each[1].start < each[1].stop]
        ):
            return
        starts = [span.start for _, span in used]
        highest = np.maximum.reduceat(self.index.distinct.view(np.uint64), starts).tolist()
        for (weight, _), id in zip(used, highest):
            if (bound := weight.rows.bound) is not None and id >= bound:
                signed = id - (id >> 63 << 64)
                raise IndexError(f"id {signed} is out of range for {bound} rows")

    def pushed_places(self) -> list[Ids]:
        """For each table, the places in `values` of the rows that the latest step changed."""
        own = self.index
        pushed = [each.rows.pushed for each in self.weights]
        lists = [
            (own.distinct[span], own.distinct[:0] if ids is None else ids)
            for span, ids in zip(own.spans, pushed)
        ]
        sizes = [len(wanted) + len(changed) for wanted, changed in lists]
        both, found = Index(np.concatenate([x for each in lists for x in each]), sizes), []
        for span, joint, (wanted, changed), end in zip(
            own.spans, both.spans, lists, itertools.accumulate(sizes)
        ):
            places = both.places[end - len(changed) : end] - joint.start
            found.append(places[places < len(wanted)] + span.start)
        return found


def _moment(session: Session, is_after_push: bool = False) -> object:
    """Rows of one moment are as good as one another, but for this worker's steps in async mode."""
    work = session._work
    round = work.iteration + is_after_push if session.is_sync else None
    return session._job().era, work.barrier_number, round


class Request:
    """The ids of some features, and their rows once those have come."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._weights = [each.weight for each in features]
        kinds: dict[object, dict[int, list[int]]] = {}
        for place, weight in enumerate(self._weights):
            kind = weight.rows.width, weight.dtype, weight.device
            kinds.setdefault(kind, {}).setdefault(id(weight), []).append(place)
        self.blocks = [Block(tables, features) for tables in kinds.values()]
        self._sent_at: object = None
        self._pulls: list[Pull] = []
        # Rows that this worker has changed since: where they go, and their new values.
        self._patches: list[tuple[Block, Ids, Floats]] = []

    def is_for(self, features: Sequence[Feature]) -> bool:
        return (
            len(features) == len(self._weights)
            and all(each.weight is weight for each, weight in zip(features, self._weights))
            and all(
                block.sizes == [len(features[place].ids) for place in block.order]
                and np.array_equal(block.ids, block.join(features))
                for block in self.blocks
            )
        )

    @property
    def sessions(self) -> list[Session]:
        return list(dict.fromkeys(x.rows.session for x in self._weights if x.rows.session))

    def _state(self, pushing: Session | None = None) -> object:
        versions = [each.rows.version for each in self._weights]
        return versions, [_moment(each, each is pushing) for each in self.sessions]

    def _settle(self) -> None:
        for weight in self._weights:
            weight.rows.settle()
        for session in self.sessions:
            session._work.settle()

    def _pull(self, lists: Sequence[tuple[Table, NDArray[Any], Floats]]) -> None:
        for session in self.sessions:
            if own := [each for each in lists if each[0]._work is session._work]:
                self._pulls.append(pull_tables(own))

    def _send(self, state: object) -> None:
        lists = []
        for block in self.blocks:
            index = block.index
            # A pull that has been given up may still write to its own array.
            block.values = np.empty((len(index.distinct), block.weights[0].rows.width), np.float32)
            lists += [
                (table, index.distinct[span], block.values[span])
                for weight, span in zip(block.weights, index.spans)
                if (table := weight.rows.table)
            ]
        self._sent_at, self._pulls, self._patches = None, [], []
        self._pull(lists)
        self._sent_at = state

    def prefetch(self, waits_for_push: bool) -> None:
        """Rows that the coming step may change are better fetched once, after it."""
        _prefetches.add(self)
        if not waits_for_push:
            self._settle()
            self._send(self._state())

    def renew(self, session: Session) -> None:
        """Just after a push, so that the pull shares the wait for the dense weights."""
        state = self._state(pushing=session)
        if session.is_sync or state != self._sent_at or len(self._pulls) > _MOST_PREFETCHES:
            return self._send(state)
        lists = []
        self._sent_at = None
        for block in self.blocks:
            for weight, places in zip(block.weights, block.pushed_places()):
                if len(places) and (table := weight.rows.table):
                    values = np.empty((len(places), table.width), np.float32)
                    lists.append((table, block.index.distinct[places], values))
                    self._patches.append((block, places, values))
        self._pull(lists)
        self._sent_at = state

    def wait(self) -> None:
        """Fills the blocks' values."""
        _prefetches.discard(self)
        for block in self.blocks:
            block.check()
        self._settle()
        if (state := self._state()) != self._sent_at:
            self._send(state)
        for pull in self._pulls:
            pull.wait()
        for block, places, values in self._patches:
            block.values[places] = values
        for block in self.blocks:
            for weight, span in zip(block.weights, block.index.spans):
                rows = weight.rows
                if rows.table is None:
                    rows.read_here(block.index.distinct[span], block.values[span])
                if rows.padding is not None or rows.seed is None:
                    rows.finish_reading(block.index.distinct[span], block.values[span])


class Prefetches:
    """Those of one module. A copy of the module has none."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Request] = collections.deque(maxlen=_MOST_PREFETCHES)

    def __reduce__(self) -> Any:
        return Prefetches, ()

    def add(self, features: Sequence[Feature], waits_for_push: bool | None = None) -> Request:
        with torch._C.DisableTorchFunctionSubclass():
            request = Request(features)
        if waits_for_push is None:
            tables = (each.weight.rows for each in features)
            waits_for_push = any(x.awaits_step and x.session and x.session.is_sync for x in tables)
        if request.sessions:
            request.prefetch(waits_for_push)
            self._waiting.append(request)
        return request

    def drop(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.remove(request)

    def take(self, features: Sequence[Feature]) -> Request | None:
        for request in self._waiting:
            if request.is_for(features):
                self._waiting.remove(request)
                return request
        return None


def renew_prefetches(session: Session) -> None:
    for request in list(_prefetches):
        if session in request.sessions:
            request.renew(session)


def look_up(features: Sequence[Feature], request: Request | None = None) -> list[torch.Tensor]:
    """Each feature's result, from a request that was made for them or else from a new one."""
    with torch._C.DisableTorchFunctionSubclass():
        request = request or Request(features)
        request.wait()
        results: dict[int, torch.Tensor] = {}
        for block in request.blocks:
            results.update(zip(block.order, pool(block, [features[x] for x in block.order])))
    return [results[place] for place in range(len(features))]
