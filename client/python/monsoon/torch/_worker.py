"""What a script's model, optimizers and loaders have in common in every kind of job.

A Worker acts through hooks, so the script keeps its own objects. In a Replica the optimizers step
here on the workers' mean gradient, in a Served the servers take the steps, and in a Local the
optimizers step here on this worker's own gradient.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import pickle
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_flatten

from ..arrays import Tensor
from ..errors import MonsoonError, UsageError
from ..session import Codec, Session, _before_exit, _before_failure, member, rank, workers
from . import _batch_norm, _collect, _draws, _job
from ._batches import Batches
from ._by_hand import ByHand
from ._figures import Figures
from ._group.link import Act, together
from ._history import History
from ._model import Model, instances, parameters_of
from ._rehearsal import Rehearsal
from ._schedules import Schedule, is_scheduler, optimizer_of, schedulers_made
from ._values import Blob, as_bytes, checksum, digest, write_bytes

if TYPE_CHECKING:
    from ._group.team import Team
    from ._loader import Loader
    from .sampler import TicketSampler

Value = TypeVar("Value")
LocalSteps = int | Literal["auto"]
PLACE_KEY = "monsoon_place"
_Scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
_COMPARED_BATCHES = 3
_DIFFERENCES = {
    "order": "the workers' loaders give different batches in the same epoch, so they cannot share "
    "it. Give prepare a loader of all the data, with no DistributedSampler, and seed whatever "
    "shuffles it other than the generators of torch, random and numpy.random",
    "frozen": "this worker's frozen weights differ from the job's, and the servers do not hold "
    "them. Have every worker load them, or seed them, before its first step",
}


@dataclasses.dataclass
class Options:
    is_prepared: bool = True  # and not one of monsoon.torch's own optimizers
    local_steps: LocalSteps = 1
    accumulation: int | None = None  # None if the script has not said
    codec: Codec = "f32"
    tensorboard: str | os.PathLike[str] | None = None
    overlaps: bool = False
    sampler: TicketSampler | None = None
    loaders: list[Loader] = dataclasses.field(default_factory=list)
    schedulers: list[Any] = dataclasses.field(default_factory=list)
    start_steps: int | None = None
    outer_rate: float = 1.0
    outer_momentum: float | None = None


@dataclasses.dataclass(eq=False)
class Pass:
    """One run through a loader that is an epoch of the whole job. They are numbered from 1."""

    number: int
    batches: Batches
    epoch: int  # of that loader
    first_place: int = 0
    limit: int | None = None  # the place at which it ends, if that may be before the epoch's end
    place: int = -1  # of the batch that the script is on
    count: int = 0  # of the batches that it has had
    is_open: bool = True
    is_complete: bool = False
    has_learned: bool = False

    @property
    def size(self) -> int | None:
        """The place after its last batch, once that is known."""
        known = [each for each in (self.batches.size(self.epoch), self.limit) if each is not None]
        return min(known, default=None)

    def index(self, place: int) -> int:
        """How many of the loader's batches come before it. In a group, a place has several."""
        return place

    def span(self, place: int, count: int) -> int:
        """The batches in that many places from this one."""
        return self.index(place + count) - self.index(place)

    @property
    def batch(self) -> int:
        """The index of the one that the script is on."""
        return self.index(self.place) + member()


class _Hooks(collections.OrderedDict[Any, Any]):
    """A module's hooks for loading or saving. A copy or a file of it gets only the script's."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # torch.save reads the tensors of a whole module after it has pickled all the rest.
        for key, hook in self.items():
            if isinstance(key, _HookKey) and key.is_for_saving:
                hook()
        theirs = [(key, hook) for key, hook in self.items() if not isinstance(key, _HookKey)]
        return collections.OrderedDict, (), None, None, iter(theirs)


@dataclasses.dataclass(eq=False)
class _HookKey:
    is_for_saving: bool = False


def call_weakly(method: weakref.WeakMethod[Any], *arguments: Any) -> Any:
    return bound(*arguments) if (bound := method()) else None


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(call_weakly, weakref.WeakMethod(method))


def closure_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Of an optimizer's step, as a hook sees the call."""
    return arguments[1] if len(arguments) > 1 else options.get("closure")


def with_closure(closure: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What that hook returns to give the step this one."""
    if closure is closure_of(arguments, options):
        return None
    if len(arguments) > 1:
        return (arguments[0], closure, *arguments[2:]), options
    return arguments, {**options, "closure": closure}


class Worker:
    room: int  # for the bytes that it brings to one meeting
    rounds_weights = False  # between steps, its model may have them as the codec has left them
    reads_in_order = False  # as the only worker, it is dealt each batch in turn
    averages = False  # its steps are on the mean of all the workers' gradients

    def __init__(
        self,
        session: Session,
        model: Model,
        optimizers: Sequence[torch.optim.Optimizer],
        options: Options,
    ) -> None:
        self.session, self.model, self.options = session, model, options
        # A private cluster ends with its optimizer.
        self._optimizers = [weakref.ref(each) for each in optimizers]
        self._kept = list(optimizers) if session._is_task else []
        self.schedules: list[Schedule] = []
        self.live = list(range(session.workers))  # the ranks that were there when last seen
        self._schedulers_made = -1
        self.run: Pass | None = None
        self.pass_number = self.first_position = self._own_steps = 0
        self.is_accumulating = self._was_loaded = self._knows_place = False
        self.has_missed_tail = False  # the script's step on a pass's last batch has not come
        self._stepped_passes = 0  # the backward passes as of the latest step
        self.was_late = False  # the job had gone past its latest meeting without it
        self.is_latecomer = False  # the job had begun its passes before this task came
        self.figures = Figures(weakly(self.scalers))
        self.history: History | None = None
        self.rehearsal: Rehearsal | None = None
        self._needs_batches: Tensor | None = None  # above 0 once an empty pass has broken a script
        self._scalers: list[Any] = []
        self._outside_copies: dict[torch.nn.Module, int] = {}  # with their first checksums
        self.marks: dict[str, tuple[int, int]] = {}  # for comparing with other workers
        self._stepping: list[torch.optim.Optimizer] = []
        self._inputs: list[int] = []
        self._handles: list[Any] = []
        self._forward_hook: Any = None
        self._origin: Blob | None = None
        self.origin = b""
        self.token, self.seed = "", 0
        self.team: Team | None = None  # if the worker is a group of processes
        self.givers = 1  # the members whose mean its gradients are
        self.rewritten: set[torch.Tensor] | None = None  # by the job, since a group last had them
        self._own_weights = checksum(model.held) if options.loaders else None
        self._first_weights = self._own_weights  # the job's
        _batch_norm.check(model, self)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for reference in self._optimizers if (each := reference()) is not None]

    @property
    def is_main(self) -> bool:
        return self.session.rank == self.live[0]

    @property
    def is_dealt(self) -> bool:
        """Whether the job hands out the batches."""
        return bool(self.options.loaders) or self.options.sampler is not None

    def scalers(self) -> list[Any]:
        if not self._scalers:
            self._scalers = [each for each in instances(_Scaler) if each.is_enabled()]
        return self._scalers

    # What the two kinds do in their own ways.

    @property
    def iteration(self) -> int:
        raise NotImplementedError

    @property
    def position(self) -> int:
        """How many of the job's batches come before the one at hand."""
        raise NotImplementedError

    @property
    def latest_pass(self) -> int:
        """The latest that the job has begun."""
        raise NotImplementedError

    @property
    def pass_position(self) -> int:
        """That of the first batch of the pass at hand."""
        raise NotImplementedError

    @property
    def idle(self) -> Sequence[int]:
        """For each optimizer, the batches of the earlier passes in which it took no step."""
        raise NotImplementedError

    def place(self, run: Pass) -> int:
        """All the epoch's batches before this one have been learned."""
        raise NotImplementedError

    def next_batch(self, run: Pass) -> Any:
        raise NotImplementedError

    def has_more(self, run: Pass) -> bool:
        """Whether this worker's next batch may go into the same step as the one at hand."""
        raise NotImplementedError

    def is_last(self, run: Pass, size: int) -> bool:
        """Whether a script that accumulates has to step on this batch, whatever its count."""
        raise NotImplementedError

    def meet(self, data: bytes, goes_on: bool = False) -> dict[int, bytes]:
        """What each live worker brings. It `goes_on` from the meeting before, with those ranks."""
        raise NotImplementedError

    @property
    def can_meet_aside(self) -> bool:
        """Whether a meeting that goes on is held apart from the collectives of other workers."""
        return True

    @property
    def awaits_replacements(self) -> bool:
        """Whether the next collective does, so that one redoes what the lost worker had."""
        return False

    def barrier(self) -> None:
        raise NotImplementedError

    @property
    def ends(self) -> Sequence[int]:
        """The checksums of the weights at the ends of the job's latest passes."""
        raise NotImplementedError

    def notice_load(self, *_: object) -> None:
        """Before load_state_dict writes to one of the model's modules."""
        self._was_loaded = True

    def take_exact_weights(self, *_: object) -> None:
        """Before the model is saved, if it `rounds_weights`."""

    def flush(self) -> None:
        """Before the task leaves."""
        raise NotImplementedError

    def _raise_flag(self, flag: Tensor) -> bool:
        """Adds its gradient to it on the servers. Returns False if a replacement would not help."""
        raise NotImplementedError

    @property
    def expects_edits(self) -> bool:
        """Whether the script has lately written to its weights, so `send_edits` is urgent."""
        return False

    def send_edits(self) -> None:
        """Gives the servers what the script has written to its weights."""

    def average(self) -> None:
        """Gives the model the mean of the workers' gradients, if this kind `averages`."""

    def sum_in_batch(self, values: torch.Tensor) -> torch.Tensor:
        """Over the workers that take the step at hand together."""
        return values.clone()

    def _before_forward(self) -> None:
        """Before the first one that will lead to a gradient."""

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        """Returns the closure that the optimizer is to get."""
        raise NotImplementedError

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        raise NotImplementedError

    # With the other processes of its group.

    def note_rewrite(self, parameters: Iterable[torch.Tensor]) -> None:
        """The job, and no optimizer here, has written to these, and perhaps to the buffers."""
        if self.team:
            self.rewritten = {*(self.rewritten or ()), *parameters}

    def level(self) -> None:
        """Gives all the members the leader's weights."""
        together(Act.LEVEL, None, lambda _: None, lambda _: None)

    def sum_in_step(self, values: torch.Tensor) -> torch.Tensor:
        """Over all the processes that take the step at hand together."""

        def add(found: dict[int, torch.Tensor]) -> torch.Tensor:
            first, *others = found.values()
            return self.sum_in_batch(sum(others, first))

        return together(Act.SUM, values, add, add).to(values.device)

    # Starting.

    def _declare_origin(self) -> None:
        """Rank 0's random state, so that all the job's tasks draw the same orders and seeds."""
        if not self.session._is_task:
            return
        draws = [_draws.capture(each.generators) for each in self.options.loaders]
        seed = zlib.crc32(as_bytes([torch.get_rng_state()])[0])
        capacity = sum(20_000 + 6000 * len(each.generators) for each in self.options.loaders)
        data = pickle.dumps((os.urandom(8).hex(), seed, self._own_weights, draws))
        empty = self.model.empty_entries()
        self._origin = Blob(self.session, ".origin", 200 + capacity, "frozen", data, entries=empty)
        if self.options.loaders:
            self.history = History(self.session)
            self._needs_batches = self.session.tensor(".needs batches", [0], rule="added")

    def _attach(self) -> None:
        """Once the session has started."""
        if self._origin:
            self._origin.bind()
            if self.history:
                self.history.blob.bind()
            self.origin = self._origin.read()
        if self.origin:
            self.token, self.seed, self._first_weights, draws = pickle.loads(self.origin)
            for place, (loader, each) in enumerate(zip(self.options.loaders, draws)):
                loader.attach(self, (self.seed, place), each)
        for optimizer in self.optimizers:
            self._handles += [
                optimizer.register_step_pre_hook(self._enter_step),
                optimizer.register_step_post_hook(self._leave_step),
                optimizer.register_state_dict_post_hook(self._note_place),
            ]
        for _, module in self.model.modules:
            if module._parameters and not isinstance(module, torch.jit.ScriptModule):
                if not isinstance(module._load_state_dict_pre_hooks, _Hooks):
                    module._load_state_dict_pre_hooks = _Hooks(module._load_state_dict_pre_hooks)
                module._load_state_dict_pre_hooks[_HookKey()] = weakly(self.notice_load)
                if self.rounds_weights:
                    module._state_dict_pre_hooks = _Hooks(module._state_dict_pre_hooks)
                    module._state_dict_pre_hooks[_HookKey(True)] = weakly(self.take_exact_weights)
        if not self.session._is_task:
            return
        _job.worker = self
        _before_exit.append(self._flush_at_exit)
        _before_failure.append(self._survive_empty_pass)
        self.figures.watch_backward()
        if not self.is_dealt:
            self._watch_forward()
        if workers() > 1:
            register_optimizer_step_pre_hook(self._refuse_stranger)
        if self.session.workers > 1:
            self._share_frozen()

    def _share_frozen(self) -> None:
        if frozen := self.model.left_out:
            meet = _collect.Meetings(self.session).meet
            room = _collect.room(self.session)
            sums = _collect.gather(meet, room, checksum(frozen))
            for each in frozen if len(set(sums.values())) > 1 else ():
                own = as_bytes([each])[0] if self.session.rank == min(sums) else None
                if data := _collect.gather(meet, room, own).get(min(sums)):
                    write_bytes([(each, data, each.dtype)])

    def add_loader(self, loader: Loader) -> None:
        loader.is_main = not self.options.loaders
        self.options.loaders.append(loader)
        loader.attach(self, (self.seed, len(self.options.loaders) - 1), {})

    def add_scheduler(self, scheduler: Any) -> None:
        if optimizer_of(scheduler) not in self.optimizers:
            raise UsageError("prepare needs the optimizer of each scheduler that it is given")
        self.options.schedulers.append(scheduler)
        self._schedulers_made = -1
        for each in self.schedules:
            each.is_passed |= each.scheduler is scheduler

    def schedule_of(self, scheduler: Any) -> Schedule:
        self._find_schedules()
        return next(each for each in self.schedules if each.scheduler is scheduler)

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _flush_at_exit(self) -> None:
        if not self.session._handle.is_inherited and not self.session._work.has_left:
            with contextlib.suppress(MonsoonError):
                self.end_rehearsal()
                self.end_step()
                self._check_end()
                self._check_last_tail()
                self.flush()

    def end_step(self) -> None:
        for each in self._kept:
            if isinstance(each, ByHand):
                each.step_if_due()

    def close(self) -> None:
        if not self.session._work.has_left:
            self.flush()
        self.session.close()

    # Steps.

    def _refuse_stranger(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._stepping or optimizer in self._kept:
            return
        for each in parameters_of(optimizer):
            if each.grad is not None and each in self.model.names:
                raise UsageError(
                    f'a {type(optimizer).__name__} that is not part of the job steps "'
                    f'{self.model.names[each]}", which would then differ between the workers. Use '
                    "torch.optim's optimizers, and pass them all to monsoon.torch.prepare"
                )

    def _enter_step(
        self, optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """A subclass that calls its base's step may run the hooks twice."""
        begin = self.rehearsal.disarm if self.rehearsal else self._begin_step
        return with_closure(begin(optimizer, closure_of(arguments, options)), arguments, options)

    def _begin_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        self.session._work.need_ticket()
        self._find_schedules()
        for schedule in self.schedules:
            if schedule.optimizer is optimizer:
                if not self.is_dealt and schedule.follows:
                    schedule.reach(self.position, self.first_position)
                    self._tell_of_hold(schedule)
                schedule.before_step()
        self._stepping = [optimizer]
        try:
            return self._before_step(optimizer, closure)
        except BaseException:
            self._stepping = []
            raise

    def _leave_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self._stepping:
            return
        self._stepping = []
        self._own_steps += 1
        self._stepped_passes, _job.share = self.figures.backward_passes, None
        if self.run:
            self.run.has_learned |= self.run.is_open
        self._after_step(optimizer)
        if self.options.sampler is not None:
            self.options.sampler._advance()
        elif not self.is_dealt:
            self._seed_own_data()
            if len(self._inputs) < _COMPARED_BATCHES and self._own_steps < 100:
                self._watch_forward()
        if self.expects_edits and not self.options.loaders:
            self._watch_forward()

    def may_copy_gradients(self) -> bool:
        """In a backward pass: whether they are wanted, and their arrays may be written."""
        return self.session._work.ticket is not None and not (
            self.is_accumulating or self.rehearsal or self.team
        )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    def _find_schedules(self) -> None:
        if not self.session._is_task or self._schedulers_made == schedulers_made():
            return
        self._schedulers_made = schedulers_made()
        optimizers, known = self.optimizers, [each.scheduler for each in self.schedules]
        module = torch.optim.lr_scheduler
        found = instances(module.LRScheduler, module.ReduceLROnPlateau)
        found = [x for x in found if is_scheduler(x) and optimizer_of(x) in optimizers]
        parts = [part for each in found for part in vars(each).get("_schedulers", ())]
        for each in (*self.options.schedulers, *sorted(found, key=lambda x: type(x).__name__)):
            if each not in known and each not in parts:
                known.append(each)
                is_passed = each in self.options.schedulers
                self.schedules.append(Schedule(each, is_passed, self.options.accumulation or 1))

    def refuse_first_rate(self) -> UsageError:
        return UsageError(
            "this task replaces one that was lost, and its learning rate has gone back to the top "
            "of its schedule. Use a torch.optim optimizer and add the line `model, optimizer, "
            "loader, scheduler = monsoon.torch.prepare(model, optimizer, loader, scheduler)`, or "
            "work the rate out from monsoon.torch.iteration()"
        )

    # Workers with their own data.

    def _watch_forward(self) -> None:
        """The hook is on all modules, since one on the model would go into the script's copies."""
        if not self._forward_hook:
            register = torch.nn.modules.module.register_module_forward_pre_hook
            self._forward_hook = register(torch.compiler.disable(self.see_forward))

    def see_forward(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if not self._forward_hook or not torch.is_grad_enabled():
            return
        if not any(module is each for _, each in self.model.modules):
            return
        self._forward_hook.remove()
        self._forward_hook = None
        if not self._own_steps:
            self._before_forward()
            self.level()
            self._seed_own_data()
        elif self.expects_edits:
            self.send_edits()
        if workers() > 1 and not self.is_dealt and len(self._inputs) < _COMPARED_BATCHES:
            self._inputs.append(digest(inputs))
            is_varied = len(set(self._inputs)) == _COMPARED_BATCHES
            if is_varied and instances(torch.utils.data.dataloader._BaseDataLoaderIter):
                self.marks["inputs"] = 0, digest(self._inputs)

    def _seed_own_data(self) -> None:
        if self.options.is_prepared and workers() > 1:
            _draws.seed(self.seed, "step", self.iteration, self._own_steps, rank())

    def mark_frozen(self) -> None:
        if self.model.left_out and "frozen" not in self.marks:
            self.marks["frozen"] = 0, checksum(self.model.left_out)

    def mark_order(self, run: Pass) -> None:
        if (order := run.batches.digest(run.epoch)) is not None:
            self.marks["order"] = run.number, order

    def compare(self, theirs: dict[str, tuple[int, int]]) -> None:
        """With another worker's marks."""
        for name, (key, value) in theirs.items():
            own = self.marks.get(name)
            if name == "inputs" and own == (key, value):
                raise UsageError(
                    "the workers read the same batches. Use a torch.optim optimizer and add the "
                    "line `model, optimizer, loader = monsoon.torch.prepare(model, optimizer, "
                    "loader)`, which shares them out"
                )
            if name != "inputs" and own and own[0] == key and own[1] != value:
                raise difference(name)

    # Passes.

    def saved_place(self) -> list[Any]:
        """For a state_dict. A replacement that loads it will begin its loop at that epoch."""
        done = self.pass_number - bool(self.run and self.run.is_open)
        return [self.token, done, self.position, *(each.epoch for each in self.options.loaders)]

    def _note_place(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """In a group, because that comes back even if it is loaded before `prepare`."""
        if self.options.loaders and self.session._is_task:
            state["param_groups"][0][PLACE_KEY] = self.saved_place()

    def _take_saved_place(self) -> None:
        places = [each.param_groups[0].pop(PLACE_KEY, None) for each in self.optimizers]
        places += [each.loaded_place for each in self.options.loaders]
        for token, done, position, *epochs in filter(None, places):
            if token == self.token:
                self.pass_number, self.first_position, self._knows_place = done, position, True
                for loader, epoch in zip(self.options.loaders, epochs):
                    loader.epoch = loader.epoch if loader.is_aimed else epoch

    def _check_place(self) -> None:
        own = checksum(self.model.held) if self._was_loaded else self._own_weights
        is_later = own != self._first_weights and own in self.ends
        if _job.is_catching_up and is_later and not self._knows_place:
            raise UsageError(
                "this task replaces one that was lost, and has loaded weights that the job saved "
                "after an epoch, so it is not known at which epoch its loop begins. Save and load "
                "the optimizer's or the loader's state_dict with them"
            )

    def skip_finished_passes(self) -> int:
        """For a framework that can begin its loop at the job's latest pass. Returns how many."""
        self._take_saved_place()
        count = max(self.latest_pass - 1 - self.pass_number, 0)
        self.pass_number += count
        return count

    @property
    def has_unstepped_gradient(self) -> bool:
        return self.figures.backward_passes > self._stepped_passes

    def check_tail(self) -> None:
        """Only when the script goes on is it certain that no step comes after the loop."""
        if self.has_missed_tail and self.has_unstepped_gradient:
            raise UsageError(
                "the last batches of an epoch got no step. The loop compares its count with a "
                "length that it has kept, but a worker gets only some of the batches. Write "
                "len(loader) in the comparison itself, as in `i + 1 == len(loader)`"
            )
        self.has_missed_tail = False

    def _check_last_tail(self) -> None:
        try:
            self.check_tail()
        except UsageError as error:
            self.session._handle.call("abort", str(error).encode())

    def open_pass(self, loader: Loader) -> Pass:
        """A pass that the script only looked into is begun again."""
        self.end_rehearsal()
        before = self.run
        if before is None:
            self.is_latecomer = _job.is_catching_up
            for optimizer in self.optimizers if self.is_latecomer else ():
                optimizer._opt_called = True  # or its scheduler warns that it has yet to step
            for each in self.model.outside_copies() if self.is_latecomer else ():
                self._outside_copies[each] = checksum(each.parameters())
            self._take_saved_place()
            if not loader.is_aimed:
                self._check_place()
        self._find_schedules()
        for schedule in self.schedules:
            # A replacement does not know where an epoch that it has passed over began.
            if before is None:
                schedule.first_position = self.first_position
            elif _job.is_catching_up and schedule.first_position is None:
                schedule.first_position = -1
        if before is None or before.is_complete or before.has_learned:
            self.pass_number += 1
        begin = self.team.open_pass if self.team else Pass
        self.run = begin(self.pass_number, loader.batches, *loader.take_start())
        return self.run

    def hand_over(self, run: Pass, place: int, began: float) -> None:
        """Before the script gets a batch."""
        run.place, run.count, _job.share = place, run.count + 1, None
        self.figures.data_seconds += time.monotonic() - began
        _job.set_catching_up(False)
        self.mark_order(run)
        for schedule in self.schedules if self.options.is_prepared else ():
            self._reach(schedule, is_first=run.count == 1)

    def _reach(self, schedule: Schedule, has_batch: bool = True, is_first: bool = False) -> None:
        idle = self.idle[self.optimizers.index(schedule.optimizer)]
        first = self.pass_position if schedule.first_position is None else schedule.first_position
        run = self.run
        schedule.epoch_size = run.index(run.size) if run and run.size is not None else None
        schedule.reach(
            self.position - idle, first if first < 0 else max(first - idle, 0), has_batch, is_first
        )
        if schedule.is_lost:
            raise self.refuse_first_rate()
        self._tell_of_hold(schedule)

    def _tell_of_hold(self, schedule: Schedule) -> None:
        if schedule.held_batches == 2 * self.session.workers and self.is_main:
            schedule.held_batches += 1
            self.session.note(
                f"The workers have together taken all {schedule.horizon} steps of the "
                f"{type(schedule.scheduler).__name__}, which now stays at its end. A script that "
                f"counts its own steps can stop here: loop `while scheduler.last_epoch < "
                f"{schedule.horizon}`"
            )

    @property
    def periods(self) -> list[int | None]:
        """Of the schedulers that were passed, for other workers to learn."""
        passed = {id(each.scheduler): each.period for each in self.schedules}
        return [passed.get(id(each)) for each in self.options.schedulers]

    def learn_periods(self, periods: Sequence[int | None]) -> None:
        for scheduler, period in zip(self.options.schedulers, periods):
            for each in self.schedules:
                if each.scheduler is scheduler:
                    each.learn(period)

    def end_schedules(self) -> None:
        for schedule in self.schedules:
            if self.options.loaders or (schedule.follows and self._own_steps):
                self._reach(schedule, has_batch=False)

    # A replacement, whose script runs through the epochs that the job has finished.

    def recall(self, result: Value) -> Value:
        """In place of a collective's result, the one that the job had without this worker."""
        if not self.history or self.rehearsal or (self.run and self.run.is_open):
            return result
        is_alone = self.session.workers == 1
        is_the_jobs = not (_job.is_catching_up if is_alone else self.was_late)
        settled: Value = self.history.settle(
            self.pass_number, result, is_alone or self.was_late, is_the_jobs
        )
        return settled

    @property
    def needs_batches(self) -> bool:
        """Whether a pass that has no batch for this worker has to rehearse one."""
        return self._needs_batches is not None and bool(self._needs_batches.weights[0] > 0)

    @property
    def had_no_batch(self) -> bool:
        return bool(self.run and self.run.is_complete and not self.run.count)

    def _survive_empty_pass(self) -> None:
        self.end_rehearsal()
        error = sys.last_value
        if (
            isinstance(error, Exception)
            and not isinstance(error, MonsoonError)
            and self.had_no_batch
        ):
            self.rehearse_empty_passes(type(error).__name__)

    def rehearse_empty_passes(self, error: str) -> None:
        """Most scripts can bear an empty pass, and would record a rehearsed batch as a real one.
        So they get one only once a task has shown the need, which its replacement finds noted."""
        flag = self._needs_batches
        with contextlib.suppress(MonsoonError):
            if not flag or self.needs_batches or self.session.ticket is None:
                return
            flag.gradient[0] = 1
            if self._raise_flag(flag):
                _job.start_again(
                    self.session,
                    f"an epoch had no batch for it, and the script raised {error}. Such epochs "
                    "now get one batch, which changes nothing",
                )

    def begin_rehearsal(self) -> None:
        self._find_schedules()
        self.rehearsal = Rehearsal(self)

    def end_rehearsal(self) -> None:
        if self.rehearsal:
            self.end_step()
            self.rehearsal.end()
            self.rehearsal = None
            self.figures.take()

    def check_save(self, saved: object) -> None:
        """Before torch.save."""
        if not self._outside_copies:
            return
        leaves = tree_flatten(saved)[0]
        leaves += [y for x in leaves if isinstance(x, torch.nn.Module) for y in x.parameters()]
        places = {x.data_ptr() for x in leaves if torch.is_tensor(x) and x.layout == torch.strided}
        for module, first in self._outside_copies.items():
            own = list(module.parameters())
            is_saved = any(each.numel() and each.data_ptr() in places for each in own)
            if is_saved and all(x.grad is None for x in own) and checksum(own) != first:
                raise UsageError(
                    "this task replaces one that was lost, and saves a copy of the model, such as "
                    "a running average, that knows nothing of the steps before it came. Pass that "
                    "module to monsoon.torch.prepare too"
                )

    def _check_end(self) -> None:
        """A script that saves on rank 0 would have taken an unfinished model for the last."""
        if not (self.run and _job.is_catching_up and self.pass_number < self.latest_pass):
            return
        reason = (
            f"the replacement of task {self.session.rank} left after epoch {self.pass_number}, "
            f"though the job is in epoch {self.latest_pass}. If the script stops early by a "
            "metric, pass that through monsoon.torch.all_reduce or broadcast, which tell a "
            "replacement its earlier values"
        )
        if self.session.rank:
            self.session.note(reason.capitalize())
        else:
            self.session._handle.call("abort", reason.encode())


def difference(mark: str) -> UsageError:
    return UsageError(_DIFFERENCES[mark])


def idle_pass() -> UsageError:
    return UsageError(
        "a worker went through a prepared loader without training, while the others trained on "
        "that epoch. To only read a loader, do it under torch.no_grad(), or use the loader that "
        "was given to prepare"
    )
