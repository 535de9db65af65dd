"""Fetches a collection's rows for the next batch of a prepared loader, with no line in the script.

The collection finds its ids in the batch at hand by their values, and expects the next batch's in
the same places. A wrong guess costs only its fetch, since a lookup takes no other rows than those
of its own ids.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...session import Session
from .._batches import END
from .jagged import is_keyed, split_ids
from .lookup import Feature, Prefetches, Request
from .rows import Ids

if TYPE_CHECKING:
    from .._worker import Pass
    from .weight import Weight

_MOST_SEARCHES = 16  # in a row, after which the ids are taken to be computed by the script


def _leaves(batch: object) -> Iterator[NDArray[Any]]:
    """Its arrays of integers."""
    if isinstance(batch, torch.Tensor):
        is_plain = batch.is_cpu and batch.layout is torch.strided and not batch.is_nested
        if is_plain and batch.dtype in (torch.int64, torch.int32):
            yield batch.numpy()
    elif isinstance(batch, np.ndarray):
        if batch.dtype.kind in "iu":
            yield batch
    elif is_keyed(batch):
        yield from split_ids(batch).values()
    elif isinstance(batch, (Mapping, list, tuple)):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(each)
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from _leaves(getattr(batch, field.name))


class _Place(NamedTuple):
    """A leaf of a batch, or what it has at one index of one of its first two axes."""

    leaf: int
    axis: int | None = None
    at: int = 0

    def ids(self, leaves: Sequence[NDArray[Any]]) -> Ids:
        array = leaves[self.leaf]
        if self.axis is not None:
            array = array[:, self.at] if self.axis else array[self.at]
        return array.reshape(-1).astype(np.int64, copy=False)


def _search(leaves: Sequence[NDArray[Any]], features: Sequence[Feature]) -> list[_Place] | None:
    sizes = {len(each.ids) for each in features}
    candidates = [_Place(leaf) for leaf, array in enumerate(leaves) if array.size in sizes]
    for leaf, array in enumerate(leaves):
        for axis, extent in enumerate(array.shape[:2] if array.ndim > 1 else ()):
            if extent and array.size // extent in sizes:
                candidates += [_Place(leaf, axis, at) for at in range(extent)]
    by_values: dict[bytes, list[_Place]] = {}
    for each in candidates:
        by_values.setdefault(each.ids(leaves).tobytes(), []).append(each)
    places = []
    for feature in features:
        if not (found := by_values.get(feature.ids.tobytes())):
            return None
        # Features that happen to be equal in this batch most likely come in the same order.
        places.append(found.pop(0) if len(found) > 1 else found[0])
    return places


class Forecast:
    """Of one collection's lookups, of which a batch may have several. A copy has none."""

    def __init__(self) -> None:
        self._batch: object = None
        self._lookups = self._searches = 0
        self._places: dict[int, tuple[list[Weight], list[_Place]]] = {}  # by lookup
        self._present: list[Request] = []
        self._coming: list[Request] = []
        self.hits = 0

    def __reduce__(self) -> Any:
        return Forecast, ()

    @property
    def knows_places(self) -> bool:
        return bool(self._places)

    def _features(self, lookup: int, leaves: Sequence[NDArray[Any]]) -> list[Feature]:
        weights, places = self._places.get(lookup, ([], []))
        try:
            return [Feature(weight, x.ids(leaves)) for weight, x in zip(weights, places)]
        except IndexError:  # this batch has another form
            return []

    def begin_batch(
        self, prefetches: Prefetches, batch: object, following: object, waits_for_push: bool
    ) -> None:
        for unused in self._present:
            prefetches.drop(unused)
        self._batch, self._lookups, self._present, self._coming = batch, 0, self._coming, []
        leaves = [] if following is END else list(_leaves(following))
        for lookup in self._places if leaves else ():
            if features := self._features(lookup, leaves):
                self._coming.append(prefetches.add(features, waits_for_push))

    def notice(self, features: Sequence[Feature], was_prefetched: bool) -> None:
        """A lookup in training."""
        lookup, self._lookups = self._lookups, self._lookups + 1
        if was_prefetched:
            self._searches, self.hits = 0, self.hits + 1
            return
        if self._batch is None or self._searches >= _MOST_SEARCHES:
            return
        leaves = list(_leaves(self._batch))
        expected = self._features(lookup, leaves)
        if len(expected) == len(features) and all(
            one.weight is other.weight and np.array_equal(one.ids, other.ids)
            for one, other in zip(expected, features)
        ):
            return
        self._searches += 1
        self._places.pop(lookup, None)
        if self._searches < _MOST_SEARCHES and (places := _search(leaves, features)):
            self._places[lookup] = [each.weight for each in features], places


class Lookahead:
    """Stands between a worker and its loader, and reads one batch ahead while that is of use."""

    def __init__(self, session: Session, modules: Sequence[torch.nn.Module]) -> None:
        self._session = session
        found = [vars(each) for each in modules]
        self._collections: list[tuple[Forecast, Prefetches]] = [
            (each["_forecast"], each["_prefetches"])
            for each in found
            if isinstance(each.get("_forecast"), Forecast)
        ]
        self._read: tuple[Pass, int, Any, Exception | None] | None = None

    @property
    def depth(self) -> int:
        return int(any(forecast.knows_places for forecast, _ in self._collections))

    def _waits_for_push(self) -> bool:
        """In sync mode the rows are due only once the round has closed. In async mode they can
        travel during this batch, but then those that it changes travel twice, which pays only
        over a network."""
        job = self._session._job()
        return bool(job.is_sync or job.local_servers == job.servers)

    def get(self, run: Pass, place: int, upcoming: Sequence[int], ends_ticket: bool) -> Any:
        read, self._read = self._read, None
        if read and read[0] is run and read[1] == place:
            *_, batch, error = read
            if error:
                raise error
        else:
            batch = run.batches.get(run.epoch, place, upcoming)
        if batch is END or not self._collections:
            return batch
        following, size = END, run.size
        if self.depth and upcoming and place < upcoming[0] and (size is None or upcoming[0] < size):
            try:
                following = run.batches.get(run.epoch, upcoming[0], upcoming[1:])
                self._read = run, upcoming[0], following, None
            except Exception as failure:  # the script gets it in that batch's turn
                self._read = run, upcoming[0], END, failure
        waits_for_push = ends_ticket and self._waits_for_push()
        for forecast, prefetches in self._collections:
            forecast.begin_batch(prefetches, batch, following, waits_for_push)
        return batch
