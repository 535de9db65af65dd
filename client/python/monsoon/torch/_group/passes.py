"""A pass whose places each hold a block of the loader's batches, one for each member."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ...session import member, members
from .._batches import END, Batches, Key
from .._worker import Pass


class Blocks(Batches):
    """They are laid so that one begins at the pass's `first` batch. Only the last may be short."""

    def __init__(
        self,
        inner: Batches,
        first: int,
        limit: int | None,
        announce: Callable[[Key, Sequence[int]], None],
    ) -> None:
        self._inner, self._shift, self._limit = inner, first % members(), limit
        self._announce = announce
        self.generators = inner.generators
        self.depth = max(inner.depth, 1)
        self.following: int | None = None  # the place that the job expects to deal next

    def digest(self, key: Key) -> int | None:
        return self._inner.digest(key)

    def _end(self, key: Key) -> int | None:
        return min((x for x in (self._inner.size(key), self._limit) if x is not None), default=None)

    def size(self, key: Key) -> int | None:
        end = self._end(key)
        return None if end is None else max(-(-(end - self._shift) // members()), 0)

    def index(self, key: Key, place: int) -> int:
        first, end = self._shift + place * members(), self._end(key)
        return first if end is None else min(first, end)

    def read(self, key: Key, places: Sequence[int]) -> Any:
        """This member's batch of the first place. The others are for reading ahead."""
        own, end = [self._shift + x * members() + member() for x in places], self._end(key)
        if end is not None and own[0] >= end:
            return END
        ahead = [each for each in own[1:] if end is None or each < end]
        return self._inner.get(key, own[0], ahead[: self._inner.depth])

    def get(self, key: Key, place: int, upcoming: Sequence[int] = ()) -> Any:
        """For the leader. The followers read theirs meanwhile."""
        self._announce(key, [place, *upcoming])
        self.following = upcoming[0] if upcoming else None
        batch = self.read(key, [place, *upcoming])
        last = self.index(key, place + 1) - 1
        if batch is not END and self._inner.size(key) is None and last > self.index(key, place):
            self._inner.get(key, last)  # which shows whether the data ends within the block
        return batch


@dataclasses.dataclass(eq=False)
class GroupPass(Pass):
    batches: Blocks

    def index(self, place: int) -> int:
        return self.batches.index(self.epoch, place)
