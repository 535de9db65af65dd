"""A DataLoader as `prepare` returns it: a pass over it is one epoch of the whole job."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..errors import UsageError
from ..session import members, rank, workers
from . import _draws, _job, _source
from ._batches import END, Batches, Native, generators_of, shared_kind
from ._share import Share
from ._worker import Pass, Worker


def _count_samples(batch: Any) -> int:
    while isinstance(batch, (Mapping, list, tuple)) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if isinstance(batch, torch.Tensor) and batch.dim() else 0


class Loader(DataLoader):
    """Its length and other attributes are those of `original`, the loader that it was made from."""

    def __init__(self, original: DataLoader) -> None:
        self.original, self.generators = original, generators_of(original)
        self.epoch = 0  # the one at hand, or else the next
        self.loaded_place: list[Any] | None = None
        self.is_main = True  # the one that most likely is for training
        self._worker: Worker | None = None
        self._seed: object = 0
        self.batches: Batches = Native(original, 0, {})
        self._run: Pass | None = None
        self._first_place = 0
        self._limit: int | None = None
        self.pads = False  # whether all workers get as many batches to evaluate
        self.is_padding = False  # the batch at hand is another worker's
        self._loaded_draws: tuple[int, _draws.State] | None = None
        self._side_passes = (0, 0)
        self._is_cycled = False

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __len__(self) -> int:
        """A worker's count of its batches never comes to the epoch's. So for a line that compares
        the two, as in `i + 1 == len(loader)`, the length at the last batch is that count."""
        length, run = self._length(), self._run
        if self._worker and run and run.is_open and run.count:
            size = -(-len(self.original) // members()) if run.size is None else run.size
            is_last = workers() > 1 and self._worker.is_last(run, size)
            if is_last and _source.compares_length(sys._getframe(1)):
                return run.count
        return length

    def _length(self) -> int:
        return len(self.original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Loader, (self.original,)

    def attach(self, worker: Worker | None, seed: object, draws: _draws.State) -> None:
        self._worker, self._seed = worker, seed
        if workers() > 1 or (worker and not worker.reads_in_order):
            self.batches = shared_kind(self.original)(self.original, seed, draws)
        if self._loaded_draws:
            self.batches.resume(*self._loaded_draws)

    def take_start(self) -> tuple[int, int, int | None]:
        """The epoch, first place and limit of a new pass."""
        return self.epoch, self._first_place, self._limit

    def aim(self, epoch: int, first_place: int, limit: int | None = None) -> None:
        """Makes the next pass a part of an epoch."""
        self.epoch, self._first_place, self._limit = epoch, first_place, limit
        self.batches.jump(epoch)

    @property
    def is_aimed(self) -> bool:
        return self._limit is not None

    @property
    def is_training(self) -> bool:
        return bool(self._run and self._run.is_open)

    @property
    def has_more(self) -> bool:
        """Whether this worker's next batch may go into the same step as the one at hand."""
        return bool(self._worker and self._run and self._worker.has_more(self._run))

    def state_dict(self) -> dict[str, Any]:
        """The job's place in the data. In async mode, some batches past it may be done too."""
        run, worker, place = self._run, self._worker, self._first_place
        if run and run.is_open:
            place = run.index(worker.place(run)) if worker else run.place + 1
        state = {"epoch": self.epoch, "place": place, "draws": self.batches.draws(self.epoch)}
        return {**state, "job": worker.saved_place() if worker else []}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass is the rest of the epoch in which the state was taken."""
        if not {"epoch", "place", "draws", "job"} <= state.keys():
            raise UsageError(
                "this is not the state of a prepared loader. Load another loader's state into that "
                "loader, before prepare"
            )
        self.epoch, self._first_place = state["epoch"], state["place"]
        self.loaded_place, self._loaded_draws = state["job"], (self.epoch, state["draws"])
        self.batches.resume(*self._loaded_draws)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        if _source.calls(caller, "next", "iter"):
            return map(self._present, self.original)
        self._is_cycled = _source.calls_cycle(caller)
        return self._choose()

    def train(self) -> Generator[Any, None, None]:
        """A pass that is for training, whatever the model's mode."""
        assert self._worker
        return self._train(self._worker)

    def _present(self, batch: Any) -> Any:
        return batch

    def _choose(self) -> Iterator[Any]:
        """At the first batch, since a script may turn gradients off after making the iterator."""
        if _job.start_by_hand:
            _job.start_by_hand()
        worker = self._worker
        if worker is None and workers() == 1:
            yield from self._read_alone()
            return
        roots = worker.model.roots if worker else []
        is_training = any(each.training for each in roots) or not roots
        is_beside = worker and worker.run and worker.run.is_open and worker.run is not self._run
        is_usual = is_training and not is_beside and not _source.calls(sys._getframe(1), "next")
        is_for_training = torch.is_grad_enabled() and (self.is_main or is_usual)
        is_for_training &= not (is_beside and worker and worker.run and worker.run.count)
        if worker and is_for_training:
            yield from self._train(worker)
        elif workers() == 1:
            yield from map(self._present, self.original)
        elif worker and is_training and torch.is_grad_enabled():
            yield from self._follow(worker)
        else:
            yield from self._share()

    def _end(self, run: Pass) -> None:
        if not run.is_open:
            return
        run.is_open = False
        if run.is_complete or run.has_learned:
            self.epoch, self._first_place = run.epoch + 1, 0
        if run.limit is None:
            self.batches.rest()

    def _read_alone(self) -> Iterator[Any]:
        if not torch.is_grad_enabled() or (
            self._run and self._run.is_open and self._run.has_learned
        ):
            yield from map(self._present, self.original)
            return
        run = self._run = Pass(0, self.batches, *self.take_start())
        run.place = run.first_place - 1
        batches = self.batches
        try:
            while (batch := batches.get(run.epoch, run.place + 1)) is not END:
                run.place, run.count, run.has_learned = run.place + 1, run.count + 1, run.count > 0
                yield self._present(batch)
            run.is_complete = True
        finally:
            if run is self._run:
                self._end(run)

    def _train(self, worker: Worker) -> Generator[Any, None, None]:
        if self._run:
            self._end(self._run)
        worker.check_tail()
        run = self._run = worker.open_pass(self)
        if self._is_cycled and worker.is_latecomer:
            raise UsageError(
                "this task replaces one that was lost, and with it the batches that "
                "itertools.cycle had kept. Begin a new pass each time, as in "
                "`while True: yield from loader`"
            )
        self.batches.begin(run.epoch)
        own_draws = None if isinstance(self.batches, Native) else _draws.capture()
        try:
            while run.is_open and (batch := (worker.team or worker).next_batch(run)) is not END:
                worker.figures.samples += _count_samples(batch)
                if own_draws:
                    _draws.seed(self._seed, "step", run.epoch, run.batch)
                yield self._present(batch)
                worker.end_step()
            if not run.is_open and run.has_learned:
                raise UsageError(
                    "a pass over a prepared loader was begun within another. To evaluate on it in "
                    "the middle of an epoch, use torch.no_grad()"
                )
            if run.is_open and not run.count and run.limit is None and worker.needs_batches:
                worker.begin_rehearsal()
                with _draws.aside(self.generators):
                    spare = list(itertools.islice(self.original, 1))
                yield from map(self._present, spare)
            run.is_complete, _job.share = run.is_open, None
            if workers() > 1 and run.count and run.size and worker.has_unstepped_gradient:
                loop = _source.consumer(sys._getframe())
                worker.has_missed_tail = _source.awaits_count(loop, run.count, run.index(run.size))
        finally:
            if run is worker.run:
                worker.end_rehearsal()
            if own_draws and run.is_open:
                _draws.put(own_draws)
            self._end(run)

    def _side_batches(self) -> Batches:
        if isinstance(self.batches, Native):  # prepare has had no optimizer yet
            self.attach(None, self._seed, {})
        return self.batches

    def _read(self, key: tuple[int, ...], place: int, upcoming: Sequence[int]) -> Any:
        with _draws.aside():
            return self._side_batches().get(key, place, upcoming)

    def _share(self) -> Iterator[Any]:
        """For evaluation: the live workers take the batches in turn."""
        worker, batches = self._worker or _job.worker, self._side_batches()
        key = worker.pass_number if worker else 0, -1
        share = Share(worker, is_loop=not _source.calls(_source.consumer(sys._getframe()), "next"))
        todo: Sequence[int] = range(sys.maxsize)
        try:
            while todo:
                for first, own in share.turns(todo, batches.depth):
                    batch = self._read(key, own[0], own[1:]) if own else END
                    self.is_padding = batch is END
                    if batch is END and self.pads:
                        batch = self._read(key, todo[first], ())
                    if batch is END:
                        break
                    share.begin_turn(first)
                    yield self._present(batch)
                self.is_padding = False
                todo = share.left_over(batches.size(key) or 0)
        finally:
            self.is_padding = share.is_open = False
            if not (self._run and self._run.is_open):
                batches.rest()

    def _follow(self, worker: Worker) -> Iterator[Any]:
        """For a loader that is read beside the training one: it keeps pace with that."""
        number, count = self._side_passes
        self._side_passes = key = (
            worker.pass_number,
            count + 1 if number == worker.pass_number else 0,
        )
        place, before = -1, None
        try:
            while True:
                run = worker.run if worker.run and worker.run.is_open else None
                if before is None:
                    place = run.batch if run and run.count == 1 else rank()
                elif run and before[0] is run and run.batch != before[1]:
                    place = max(place + run.batch - before[1], 0)
                else:
                    place += workers()
                before = run, run.batch if run else 0
                ahead = range(place + workers(), sys.maxsize, workers())[: self.batches.depth]
                if (batch := self._read(key, place, ahead)) is END:
                    return
                yield self._present(batch)
        finally:
            self.batches.rest()
