"""Reads any batch of a DataLoader by its place, the same on every worker."""

from __future__ import annotations

import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import _draws
from ._values import digest

# An epoch of training, or what sets any other pass apart.
Key = int | tuple[int, ...]
END = object()  # in place of a batch past the last


def generators_of(loader: DataLoader) -> list[torch.Generator]:
    holders = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    found = [getattr(each, "generator", None) for each in holders]
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


class Batches:
    """`draws` is where the random generators stand as `epoch` begins."""

    depth = 0  # how many batches it would like to know of ahead

    def __init__(self, loader: DataLoader, seed: object, draws: _draws.State) -> None:
        self._loader, self._seed, self.generators = loader, seed, generators_of(loader)
        self._starts = {0: draws}

    def resume(self, epoch: int, draws: _draws.State) -> None:
        self._starts = {epoch: draws}

    def jump(self, epoch: int) -> None:
        """Makes the epoch's order independent of the earlier ones, which may not be drawn."""
        self._starts[epoch] = {}

    def draws(self, epoch: int) -> _draws.State:
        with _draws.aside(self.generators):
            self._put(epoch)
            return _draws.capture(self.generators)

    def _put(self, key: Key) -> None:
        if isinstance(key, int) and self._starts.get(key):
            _draws.put(self._starts[key], self.generators)
        else:
            _draws.seed(self._seed, key, generators=self.generators)

    def begin(self, key: Key) -> None:
        """At the start of each pass, even one of which this worker will read nothing."""

    def size(self, key: Key) -> int | None:
        """None until it is known."""
        raise NotImplementedError

    def digest(self, key: Key) -> int | None:
        """Of the order, for workers to compare."""
        raise NotImplementedError

    def get(self, key: Key, place: int, upcoming: Sequence[int] = ()) -> Any:
        raise NotImplementedError

    def rest(self) -> None:
        """After a pass."""


class Stream(Batches):
    """For a loader that can only be run through: every worker reads it all, and keeps its part."""

    def __init__(self, loader: DataLoader, seed: object, draws: _draws.State) -> None:
        super().__init__(loader, seed, draws)
        self._sizes: dict[Key, int] = {}
        self._digests: dict[Key, int] = {}
        self._runs: dict[Key, tuple[Iterator[Any], int, _draws.State]] = {}

    def size(self, key: Key) -> int | None:
        return self._sizes.get(key)

    def digest(self, key: Key) -> int | None:
        return self._digests.get(key)

    def get(self, key: Key, place: int, upcoming: Sequence[int] = ()) -> Any:
        if place >= self._sizes.get(key, place + 1):
            return END
        with _draws.aside(self.generators):
            run = self._runs.pop(key, None)
            if run and run[1] <= place:
                iterator, count, draws = run
                _draws.put(draws, self.generators)
            else:
                self._put(key)
                iterator, count = iter(self._loader), 0
            for at in range(count, place + 1):
                if (batch := next(iterator, END)) is END:
                    self._sizes[key] = at
                    return END
                if at == 0:
                    self._digests[key] = digest(batch)
            self._runs[key] = iterator, place + 1, _draws.capture(self.generators)
        return batch

    def rest(self) -> None:
        self._runs.clear()


class Native(Batches):
    """For the only worker: the loader as it is, with the script's own draws."""

    def __init__(self, loader: DataLoader, seed: object, draws: _draws.State) -> None:
        super().__init__(loader, seed, draws)
        self._starts = {}
        self._sizes: dict[Key, int] = {}
        self._run: tuple[Key, Iterator[Any], int] | None = None

    def jump(self, epoch: int) -> None:
        pass

    def draws(self, epoch: int) -> _draws.State:
        return self._starts.get(epoch) or _draws.capture(self.generators)

    def size(self, key: Key) -> int | None:
        return self._sizes.get(key)

    def digest(self, key: Key) -> int | None:
        return None

    def _open(self, epoch: int, place: int) -> Iterator[Any]:
        if self._starts.get(epoch):
            _draws.put(self._starts[epoch], self.generators)
        self._starts = {epoch: _draws.capture(self.generators)}
        iterator: Iterator[Any] = iter(self._loader)
        for _ in range(place):
            next(iterator, END)
        return iterator

    def get(self, key: Key, place: int, upcoming: Sequence[int] = ()) -> Any:
        assert isinstance(key, int)
        if self._run and (self._run[0], self._run[2]) == (key, place):
            iterator = self._run[1]
        elif place > 0:  # it resumes, and the script's draws have gone on since
            with _draws.aside():
                iterator = self._open(key, place)
        else:
            iterator = self._open(key, 0)
        self._run = key, iterator, place + 1
        if (batch := next(iterator, END)) is END:
            self._sizes = {key: place}
        return batch

    def rest(self) -> None:
        self._run, self._starts = None, {}


@dataclasses.dataclass
class _Fetcher:
    """Stands for the data set in the loader's processes. Its items are whole batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool

    def __getitem__(self, request: tuple[str, Any] | None) -> Any:
        if request is None:
            return "", None
        name, indexes = request
        _draws.seed(name)
        if not self.is_batched:
            return name, self.collate(self.dataset[indexes])
        if getattr(self.dataset, "__getitems__", None):
            return name, self.collate(self.dataset.__getitems__(indexes))
        return name, self.collate([self.dataset[index] for index in indexes])


def _as_it_is(item: Any) -> Any:
    return item


def _start_process(theirs: Callable[[int], None] | None, number: int) -> None:
    info = torch.utils.data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if theirs:
        theirs(number)


class _Requests:
    """A sampler with no end, since a loader stops asking one that has once run dry."""

    def __init__(self) -> None:
        self.waiting: collections.deque[tuple[str, Any]] = collections.deque()
        self.sent: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, Any] | None]:
        while True:
            request = self.waiting.popleft() if self.waiting else None
            self.sent.update(request[:1] if request else ())
            yield request


class Indexed(Batches):
    """For a loader with a sampler: a worker reads only its own batches. The epochs' orders are
    drawn one after the other, as in one process."""

    def __init__(self, loader: DataLoader, seed: object, draws: _draws.State) -> None:
        super().__init__(loader, seed, draws)
        self._orders: dict[Key, list[Any]] = {}
        self._reader: tuple[Iterator[Any], _Requests] | None = None
        self._ready: dict[str, Any] = {}
        self.depth = loader.num_workers * (loader.prefetch_factor or 0)

    def resume(self, epoch: int, draws: _draws.State) -> None:
        super().resume(epoch, draws)
        self._orders.clear()

    def _draw(self, key: Key) -> list[Any]:
        loader = self._loader
        with _draws.aside(self.generators):
            self._put(key)
            if key == 0 or not loader.persistent_workers:  # as a DataLoader draws its own seed
                torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
            order = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
            if isinstance(key, int):
                self._starts[key + 1] = _draws.capture(self.generators)
        return order

    def _order(self, key: Key) -> list[Any]:
        if key not in self._orders:
            for earlier in range(max(self._starts), key) if isinstance(key, int) else ():
                self._draw(earlier)
            self._orders = dict(list(self._orders.items())[-2:])
            self._orders[key] = self._draw(key)
        return self._orders[key]

    def begin(self, key: Key) -> None:
        self._order(key)

    def size(self, key: Key) -> int:
        return len(self._order(key))

    def digest(self, key: Key) -> int:
        order = self._order(key)
        return zlib.crc32(repr((len(order), order[:16])).encode())

    def _open(self) -> tuple[Iterator[Any], _Requests]:
        loader, requests = self._loader, _Requests()
        inner = DataLoader(
            _Fetcher(loader.dataset, loader.collate_fn, loader.batch_sampler is not None),
            batch_size=None,
            sampler=requests,
            collate_fn=_as_it_is,
            worker_init_fn=functools.partial(_start_process, loader.worker_init_fn),
            generator=torch.Generator(),
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor,
            multiprocessing_context=loader.multiprocessing_context,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
        )
        return iter(inner), requests

    def get(self, key: Key, place: int, upcoming: Sequence[int] = ()) -> Any:
        order = self._order(key)
        if place >= len(order):
            return END
        iterator, requests = self._reader = self._reader or self._open()
        wanted = {
            f"{self._seed} {key} {at}": order[at] for at in (place, *upcoming) if at < len(order)
        }
        self._ready = {name: batch for name, batch in self._ready.items() if name in wanted}
        requests.waiting = collections.deque(
            each
            for each in wanted.items()
            if not (each[0] in requests.sent or each[0] in self._ready)
        )
        name = next(iter(wanted))
        while name not in self._ready:
            try:
                came, batch = next(iterator)
            except BaseException:
                self._reader = None  # which of the requests has failed is not known
                raise
            requests.sent.discard(came)
            self._ready[came] = batch
        return self._ready.pop(name)

    def rest(self) -> None:
        self._ready.clear()
        if not self._loader.persistent_workers:
            self._reader = None


def shared_kind(loader: DataLoader) -> type[Batches]:
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    has_end = isinstance(loader.sampler if sampler is None else sampler, Sized)
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and (
        type(loader)._get_iterator is DataLoader._get_iterator
    )
    is_indexed = is_plain and has_end and not isinstance(loader.dataset, IterableDataset)
    return Indexed if is_indexed else Stream
