"""The servers take the steps: in async mode, and wherever a model has tables.

An optimizer that the servers have sends its gradients. Any other steps here, and the change in its
weights travels. What else the script writes to a parameter shows as a difference from what was last
written to it from the servers.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _library
from .._interrupts import guarded
from ..arrays import Tensor
from ..errors import UsageError
from ..session import STATE_NAMES, Group, Method, Rule, Session, members
from . import _collect, _cuda, _job, _methods
from ._buffers import Buffers
from ._by_hand import ByHand
from ._dealer import AFTER, PROBING, Dealer, Start, latest
from ._model import Model, parameters_of
from ._schedules import numbers_of, set_numbers
from ._values import Blob, Parameter, bind, differ, download
from ._worker import Options, Pass, Worker, weakly
from ._written import Written
from .embedding import TableModule
from .tables import steps as table_steps
from .tables.lookahead import Lookahead
from .tables.weight import Weight

if TYPE_CHECKING:
    from ._loader import Loader

_UNUSED = Group(0, 0, 0, 0)
_SCALING = ("grad_scale", "found_inf")
_PART_BITS = 14  # of a barrier's number, for the meetings that go on from it
_EDIT_STEPS = 8  # for which a script that has written to its weights is expected to do so again

_Numbers = dict[torch.Tensor | None, tuple[Any, Group]]  # by parameter, with its group


class Served(Worker):
    """Groups are numbered as the optimizers' first ones. Then comes one for each table, and one for
    each parameter of the model that no optimizer has, in case it is added later."""

    steps_on_servers = True  # of the optimizers that they have; those of tables always do
    ticket_steps = 1
    _slot_kind = Blob

    _has_told_of_load = False
    missed_level = False  # the others had gone on when it took the weights at the end of a pass

    def __init__(
        self,
        session: Session,
        model: Model,
        optimizers: Sequence[torch.optim.Optimizer],
        options: Options,
    ) -> None:
        super().__init__(session, model, optimizers, options)
        self.room = _collect.room(session)
        self._known = [_methods.describe(each) for each in optimizers]
        self._descriptors = [each if self.steps_on_servers else None for each in self._known]
        self._has_pushed = self._has_first_edits = self.is_spent = False
        self.loaded_state: set[int] = set()  # the optimizers whose `state` the servers have to get
        self._staged: set[int] = set()  # the optimizers that have stepped since the last push
        self._stepped_on: dict[int, tuple[int, int]] = {}  # each one's latest pass and batch
        self._is_rounded = False  # the latest weights came in answer to a push
        self.is_level = False  # a pass has ended, so all the workers have had the same weights
        self._edited_at: int | None = 0 if options.loaders else None  # in its own steps
        self.has_unkept_changes = False  # it has made some that no checkpoint may have
        self._late_steps = 0  # since the latest pass
        self._numbers: dict[int, _Numbers] = {}  # of the staged optimizers, as they stepped
        self._ready: set[Parameter] = set()
        self._updates: dict[Parameter, int] = {}  # as far as this rank knows
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._scaling: dict[str, Any] = {}
        self._is_finite = True
        self._step: _library.Step | None = None
        self._early_versions: dict[Parameter, int] = {}
        self._optimized_count = 0
        self._has_stepped_here = False
        self._meetings = _collect.Meetings(session)
        self._rates: dict[int, tuple[Any, Any]] = {}  # each optimizer's first and latest
        self._declare(optimizers)
        self.lookahead = Lookahead(session, [module for _, module in model.modules])
        self.dealer = Dealer(self) if options.loaders and session._is_task else None
        self._start(optimizers)

    def _way_of(self, found: _methods.Descriptor | None) -> tuple[Rule, Method]:
        """Each worker's difference counts in full, but those of a sync round are averaged."""
        if found:
            return "learned", found.method
        return "learned" if self.session.is_sync else "added", "sgd"

    def _declare(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        session, model = self.session, self.model
        groups = [(i, group) for i, each in enumerate(optimizers) for group in each.param_groups]
        places = {x: place for place, (_, group) in enumerate(groups) for x in group["params"]}
        self._owners = {x: i for i, group in groups for x in group["params"]}
        uses = sum(len(set(parameters_of(each))) for each in optimizers)
        if len(self._owners) < uses and self.steps_on_servers:
            raise UsageError(
                "two optimizers have a parameter in common, and the servers keep one state for "
                "each. Use --consistency sync"
            )
        # For each group of a step, a parameter whose group in an optimizer has its numbers.
        self._leaders = [next(iter(group["params"]), None) for _, group in groups]
        self.tables: dict[int, TableModule] = {}  # by group
        for local, module in model.tables.items():
            if local in places and not self._known[self._owners[local]]:
                raise UsageError(
                    "a table needs torch.optim's SGD, Adam, AdamW, SparseAdam, Adagrad or RMSprop, "
                    "since its rows are on the servers"
                )
            if local in places or not module.is_attached:
                self.tables[len(self._leaders)] = module
                self._leaders.append(local)
        model.check_apart()
        self.parameters: dict[torch.Tensor, Parameter] = {}
        self._declared: dict[Parameter, Method | None] = {}  # None for one that is stepped here
        for local in model.held:
            found = self._descriptors[self._owners.get(local, 0)]
            if local not in places:
                places[local] = len(self._leaders)
                self._leaders.append(local)
            rule, method = self._way_of(found)
            each = self.parameters[local] = Parameter(
                session,
                model.names[local],
                local,
                rule=rule,
                group=places[local],
                method=method,
                entries=model.aliases(model.names[local]),
            )
            self._declared[each] = found.method if found else None
        self._slots = [
            self._slot_kind(session, f".slot {rank}", 512 + 50 * len(optimizers), "copied")
            for rank in range(session.workers if session._is_task else 0)
        ]
        self._buffers = Buffers(session, model, "copied" if self.options.is_prepared else "shared")
        self._declare_origin()

    def _start(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        session, options = self.session, self.options
        sums = [float(each.defaults.get("initial_accumulator_value", 0)) for each in optimizers]
        declared = []
        for group, module in self.tables.items():
            index = self._owners.get(module.weight, 0)
            found = self._known[index]
            name = self.model.names[module.weight].removesuffix(".weight")
            method = found.table_method if found else "sgd"
            table = table_steps.declare(module, session, name, group, method, sums[index])
            declared.append((module, table))
        methods: list[Method] = [each or "sgd" for each in self._declared.values()]
        iterations = _library.OPEN_END if self.dealer else None
        # Otherwise a worker's copy may overwrite the servers', or cannot be pulled for a save.
        self.rounds_weights = (
            options.codec != "f32"
            and self.is_dealt
            and session.workers > 1
            and options.local_steps == 1
            and not (session.is_sync or options.overlaps)
        )
        session.start(
            max(methods, key=lambda each: len(STATE_NAMES[each]), default="sgd"),
            iterations=iterations
            if options.sampler is None
            else options.sampler._iterations(session),
            codec=options.codec,
            rounds_weights=self.rounds_weights,
            initial_state=max(sums),
            tensorboard=options.tensorboard,
        )
        for module, table in declared:
            table_steps.attach(module, session, table)
        bind(session, list(self.parameters.values()))
        for slot in self._slots:
            slot.bind()
        self._buffers.bind()
        self._written = Written(list(self.parameters.values()), weakly(self.note_rewrite))
        self._written.refresh(self._written.all)
        on_gpus = [x for x, method in self._declared.items() if method and _cuda.is_on_gpu(x.local)]
        self._backward = _cuda.Backward({each.local: each.place for each in on_gpus})
        self._on_gpus = set(on_gpus)
        self._count_optimized()
        self._first_slots = self._read_slots()
        self.is_replacement = session.rank in self._first_slots
        for index, (optimizer, found) in enumerate(zip(optimizers, self._descriptors)):
            # GradScaler then calls step() even if it found an infinity, so the ranks stay in step.
            optimizer._step_supports_amp_scaling = True
            if not found:
                continue
            counts = [each.get("step", 1) for each in optimizer.state.values() if each]
            has_trained = any(
                not getattr(each, "is_meta", False) and float(each) for each in counts
            )
            if has_trained or (found.method == "adagrad" and sums[index] != max(sums)):
                self.loaded_state.add(index)
            else:
                optimizer.state.clear()
            self._handles += [
                optimizer.register_state_dict_pre_hook(self.fetch_state),
                optimizer.register_load_state_dict_pre_hook(self._check_state),
                optimizer.register_load_state_dict_post_hook(self._notice_state),
            ]
        self._attach()
        # Its first change to the weights is training, and no setting up.
        self._has_pushed = any(isinstance(each, ByHand) for each in optimizers)
        _job.set_catching_up(self.latest_start().number > 0)
        self._tell_of_recipe()

    def _tell_of_recipe(self) -> None:
        job, optimizers = self.session._job(), self.optimizers
        if job.rank or job.workers == 1 or job.is_sync or self.is_replacement:
            return
        if job.momentum_per_worker and any(self._descriptors):
            has_adam = not {"adam", "amsgrad"}.isdisjoint(self._declared.values())
            parts = [
                f"a warm-up of {job.warm_up_iterations} steps",
                f"a momentum of at least {min(1 - 0.8 / job.workers, 0.9):.2g} for each worker",
            ]
            if job.spike_limit:
                parts.append(
                    f"a limit on SGD's gradients, at {job.spike_limit:g} times their usual norm"
                )
            if job.workers > (2 if has_adam else 4):
                steps = "steps" if job.workers > 4 else "steps of Adam"
                parts.append(f"shorter {steps} along each tensor's strongest directions")
            self.session.note(
                f"To the script's settings async mode adds: {'; '.join(parts)}. "
                "--plain-async turns these off"
            )
        for optimizer, found in zip(optimizers, self._descriptors):
            if not found and not isinstance(optimizer, ByHand):
                self.session.note(
                    f"The servers do not have {type(optimizer).__name__}, so each worker steps "
                    "with its own state, and its changes are added up. --consistency sync is exact"
                )

    def _count_optimized(self) -> None:
        """Takes in groups that have been added."""
        owners = {x: i for i, each in enumerate(self.optimizers) for x in parameters_of(each)}
        if self._optimized_count == len(owners):
            return
        for local, index in owners.items():
            found, each = self._descriptors[index], self.parameters.get(local)
            if each and self._declared[each] != (found.method if found else None):
                raise UsageError(
                    f'"{each.name}" can only be added to the first optimizer, or to one of its kind'
                )
            is_known = local in self._owners and self._optimized_count
            is_early = self.options.overlaps or each in self._on_gpus
            if each and is_early and local.requires_grad and not is_known:
                hook = weakly(self._push_early if self.options.overlaps else self._copy_early)
                self._handles.append(local.register_post_accumulate_grad_hook(hook))
        self._owners, self._optimized_count = owners, len(owners)
        self._trained = [each for local, each in self.parameters.items() if local in owners]
        self._stepped_here = [each for each in self._trained if not self._declared[each]]

    @property
    def is_main(self) -> bool:
        """A replacement has not seen who was at the latest meeting."""
        return bool(self.session.rank == self.session._job().main_rank)

    @property
    def iteration(self) -> int:
        return self.dealer.iteration if self.dealer else self.session.iteration

    @property
    def position(self) -> int:
        if self.dealer:
            return self.dealer.position
        width = self.session.workers if self.session.is_sync else 1
        return self.session.iteration * width * members()

    @property
    def ends(self) -> Sequence[int]:
        return self.latest_start().ends

    @property
    def latest_pass(self) -> int:
        return self.latest_start().number

    @property
    def pass_position(self) -> int:
        return self.dealer.start.position if self.dealer else 0

    @property
    def idle(self) -> Sequence[int]:
        return (self.dealer.start.idle if self.dealer else ()) or [0] * len(self._optimizers)

    def place(self, run: Pass) -> int:
        assert self.dealer
        return self.dealer.place(run)

    def next_batch(self, run: Pass) -> Any:
        assert self.dealer
        self._late_steps = 0
        return self.dealer.next_batch(run)

    def has_more(self, run: Pass) -> bool:
        assert self.dealer
        return not self.dealer.is_ticket_over

    def is_last(self, run: Pass, size: int) -> bool:
        assert self.dealer
        return self.dealer.is_last(run, size)

    def add_loader(self, loader: Loader) -> None:
        if not self.dealer:
            raise UsageError(
                "in async mode, and with tables or local steps, the first loader has to be passed "
                "to prepare together with the optimizer"
            )
        super().add_loader(loader)

    @property
    def _is_in_pass(self) -> bool:
        return bool(self.run and self.run.is_open and self.run.count)

    @property
    def has_unsent_steps(self) -> bool:
        return bool(self._staged)

    @property
    def has_gradients(self) -> bool:
        return any(local.grad is not None for local in self._owners)

    # What the workers tell one another, with each push.

    def _read_slots(self) -> dict[int, dict[str, Any]]:
        found = {rank: each.read() for rank, each in enumerate(self._slots)}
        return {rank: pickle.loads(data) for rank, data in found.items() if data}

    def latest_start(self) -> Start:
        return latest(*(Start(*each["start"]) for each in self._read_slots().values()))

    def reached(self) -> int:
        """Above every ticket that a slot has come with."""
        return max((each["ticket"] + 1 for each in self._read_slots().values()), default=0)

    def learn_from_slots(self) -> None:
        for each in self._read_slots().values():
            self.learn_periods(each.get("periods", ()))

    def _stage_slot(self, ticket: int | None) -> list[int]:
        if not self._slots:
            return []
        own = self._slots[self.session.rank]
        start = tuple(self.dealer.start) if self.dealer else ()
        said: dict[str, Any] = {"start": start, "marks": self.marks, "rates": self._rates}
        said["ticket"], said["periods"] = ticket, self.periods
        said["carries"] = bool(self.dealer and self.dealer.carries_gradients)
        own.write_for_push(pickle.dumps({**said, "has_edited": self._has_first_edits}))
        return [own.index, *(self.history.stage() if self.history else ())]

    def _compare_slots(self) -> None:
        if self._own_steps < 1000 or self._own_steps % 100 == 0:
            for rank, each in self._read_slots().items():
                if rank != self.session.rank:
                    self.compare(each["marks"])

    def _check_rate(self, index: int, optimizer: torch.optim.Optimizer) -> None:
        rate = numbers_of(optimizer)[0].get("lr")
        if index in self._rates or not self.is_replacement:
            self._rates[index] = self._rates.get(index, (rate,))[0], rate
            return
        before = self._first_slots[self.session.rank]
        if before["carries"]:
            raise UsageError(
                "the task that this one replaces accumulated gradients, and the batches since its "
                "last step may be lost. Give prepare their number, as in accumulation=4"
            )
        self.compare({k: mark for k, mark in before["marks"].items() if k == "frozen"})
        first, last = before["rates"].get(index, (rate, rate))
        own = [each for each in self.schedules if each.optimizer is optimizer]
        if any(each.is_plateau for each in own) and self.history and self.history.has_told:
            last = rate  # the scheduler has had the job's metrics
        elif rate != last and rate and any(each.is_plateau for each in own):
            numbers = numbers_of(optimizer)
            set_numbers(optimizer, [{"lr": each["lr"] * last / rate} for each in numbers])
        elif rate == first != last and not (own and (self.dealer or own[0].follows)):
            raise self.refuse_first_rate()
        self._rates[index] = first, last

    # The script's own writes.

    def _pull(self) -> None:
        """Brings the arrays up to date, and leaves the model as it is."""
        self._written.hold()
        self.session.pull()

    @property
    def _can_add(self) -> bool:
        return self.options.codec == "f32" and not self.session.is_sync

    def _may_set_up(self) -> bool:
        """Whether what the script has written before its first step counts. It does not once the
        job has had the same from another task, which may have trained on it since."""
        if not self._slots:
            return True
        if self.is_replacement:
            return False
        self._pull()
        return not any(each["has_edited"] for each in self._read_slots().values())

    @property
    def expects_edits(self) -> bool:
        """Until a write such as a clamp has reached the servers, the other workers make it too, and
        its difference is added once for each. A whole step later, that would never settle."""
        is_added = self.session.workers > 1 and not self.session.is_sync and not self._staged
        lately = self._edited_at is not None and self._own_steps < self._edited_at + _EDIT_STEPS
        return is_added and lately and self._has_pushed

    @guarded
    def send_edits(self, is_last: bool = False) -> None:
        """A write between passes is one that every worker makes, so it replaces the weights.

        Within a pass, a worker keeps its own values of what no optimizer has, such as a running
        average. The servers get the main worker's writes to them between passes, and at the end."""
        session, written = self.session, self._written
        if session.ticket is None or self._step or self._keeps_load_here():
            return
        has_begun = self._has_pushed or self._has_stepped_here or bool(self._staged)
        is_whole = is_last or (self.is_level and self.is_main)
        watched = self._trained if has_begun and not is_whole else written.all
        # A write to what is stepped here travels with the steps' difference.
        if has_begun and not (self._was_loaded or self.is_level or is_last):
            watched = [each for each in watched if self._declared[each]]
        edited, was_loaded, self._was_loaded = written.edited(watched), self._was_loaded, False
        if self.is_level and self.missed_level:  # its weights may have had the write already
            written.refresh(edited)
            edited = []
        has_more = bool(self.loaded_state or (is_last and self._buffers.stage()))
        if not edited and not has_more:
            return
        is_shared = session.workers > 1
        if not has_begun:
            self._has_first_edits = True
            if not self._may_set_up():
                self._forget_loaded_state()
                written.refresh(written.all)
                self._buffers.take()
                return
        is_difference = has_begun and is_shared and not (session.is_sync or was_loaded)
        is_difference &= not self.is_level
        if is_difference and edited:
            self._edited_at = self._own_steps
        if is_difference and self._can_add and edited:
            written.stage_differences(edited, 1)
            session.add(*(each.remote for each in edited))
            self.has_unkept_changes = True
            written.accept(edited)
            edited = []
        if not edited and not has_more:
            return
        written.hold()
        if is_difference:
            written.stage_differences(edited, 1)
        is_between = self.dealer is not None and has_begun and not self._is_in_pass
        while True:
            era = session._job().era
            if is_shared and has_begun:
                self._pull()
            if is_difference:
                for each in edited:
                    each.weights += each.gradient
            else:
                download([(each, each.local) for each in edited], to_gradients=False)
            self._buffers.stage_for_store()
            session.store(self._state_to_store(), overwrite=has_begun or is_shared)
            # No batch would make this write again after a rollback, and repeating it does no harm.
            if is_difference or is_last or not is_between or self.take_checkpoint(era):
                break
        self.has_unkept_changes |= is_difference
        self._forget_loaded_state()
        written.accept(edited)
        if not has_begun:
            written.refresh(written.all)

    def _keeps_load_here(self) -> bool:
        """Whether the script has loaded a trained table, which the servers cannot set back. They
        then get none of that load, or their model would be part old and part new."""
        is_set_back = not self._stepping and any(
            each.weight.requires_grad and each._rows.session is None
            for each in self.tables.values()
        )
        if is_set_back and self.session._is_task and not self._has_told_of_load:
            self._has_told_of_load = True
            self.session.note(
                f"Task {self.session.rank} has loaded earlier weights, which are its own to use "
                "and save. The job keeps the last trained model, since tables cannot be set back"
            )
        return is_set_back

    @property
    def _untrained(self) -> list[Parameter]:
        return [each for local, each in self.parameters.items() if local not in self._owners]

    def send_untrained(self) -> None:
        """At the end of a pass, while the others wait. A rollback has this repeated."""
        if self._has_pushed and (untrained := self._untrained):
            self._pull()
            if any(differ([(each.local.data, each.weights) for each in untrained])):
                download([(each, each.local) for each in untrained], to_gradients=False)
                self.session.store(overwrite=True)

    def take_untrained(self) -> None:
        self._written.refresh(self._untrained)

    def take_checkpoint(self, era: int) -> bool:
        """Returns whether it has all that was done in that era. One that cannot be written is not
        waited for. A cut could hold it up, but none is due while this task has a ticket."""
        session, pause_s = self.session, 0.0002
        if session.ticket is None:
            return True
        session._handle.call("checkpoint")
        while (job := session._job()).awaits_checkpoint:
            session._work.wait("wait", 0)  # which fails if the job has
            time.sleep(pause_s := min(1.2 * pause_s, 0.02))
        return bool(job.era == era)

    def keep_changes(self) -> None:
        """Before a pass: those of one that the script broke out of, and of steps outside any."""
        if self.has_unkept_changes:
            self.has_unkept_changes = False
            self.take_checkpoint(self.session._job().era)

    def _check_state(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        for number, local in zip(numbers, parameters_of(optimizer)):
            for name, values in state["state"].get(number, {}).items():
                each = self.parameters.get(local)
                if (
                    each
                    and name != "step"
                    and torch.is_tensor(values)
                    and values.shape != each.shape
                ):
                    raise UsageError(
                        f'the state has {name} of shape {tuple(values.shape)} for "{each.name}", '
                        f"which has the shape {tuple(each.shape)}"
                    )

    def _notice_state(self, optimizer: torch.optim.Optimizer) -> None:
        self.loaded_state.add(self.optimizers.index(optimizer))

    def _forget_loaded_state(self) -> None:
        for index in self.loaded_state:
            optimizer = self.optimizers[index]
            for module in self.tables.values():
                if state := optimizer.state.get(module.weight):
                    table_steps.load_optimizer_state(module, state)
            optimizer.state.clear()
        self.loaded_state.clear()

    def _state_to_store(self) -> list[dict[str, Any]] | None:
        if not self.loaded_state:
            return None
        self._count_optimized()
        state: list[dict[str, Any]] = list(self.session.state())
        optimizers = self.optimizers
        for each in self._trained:
            index, method = self._owners[each.local], self._declared[each]
            if index in self.loaded_state and method:
                given = optimizers[index].state.get(each.local, {})
                self._updates[each] = int(given.get("step", bool(given)))
                state[each.index] = _methods.state_arrays_of(
                    optimizers[index], method, given, each.shape
                )
        return state

    def fetch_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Fills the optimizer's `state` from the servers."""
        index = self.optimizers.index(optimizer)
        found = self._descriptors[index]
        if not found or index in self.loaded_state:
            return
        remote = self.session.state()
        is_adagrad = found.method == "adagrad"  # whose state is there from the start
        tables = {each.weight: each for each in self.tables.values()}
        optimizer.state.clear()
        for group in optimizer.param_groups:
            for local in group["params"]:
                each = self.parameters.get(local)
                if each is None:
                    if is_adagrad:
                        optimizer.state[local] = {"step": _count(0), "sum": torch.zeros_like(local)}
                    if local in tables and (rows := table_steps.optimizer_state(tables[local])):
                        optimizer.state[local] |= rows
                    continue
                arrays, updates = remote[each.index], self._updates.get(each, 0)
                if not (is_adagrad or updates or any(a.any() for a in arrays.values())):
                    continue
                for name in found.kept(group):
                    optimizer.state[local][name] = (
                        _count(float(arrays.get("step", max(updates, 1))))
                        if name == "step"
                        else torch.from_numpy(arrays[name]).to(local.device, local.dtype)
                    )

    # Steps.

    def _numbers_of(self, index: int) -> _Numbers:
        by_parameter: _Numbers = {}
        found = self._known[index]
        for group in self.optimizers[index].param_groups:
            if found and group.get("amsgrad") and found.method != "amsgrad":
                raise UsageError("amsgrad cannot be turned on after the optimizer has been made")
            numbers = found.numbers(group) if found else Group(rate=1)
            by_parameter.update(dict.fromkeys(group["params"], (group, numbers)))
        return by_parameter

    def _groups(self) -> list[Group]:
        """A push may come after a scheduler has moved on from the step's numbers."""
        by_parameter: _Numbers = {}
        for index in range(len(self.optimizers)):
            is_kept = index in self._staged and index in self._numbers
            by_parameter |= self._numbers[index] if is_kept else self._numbers_of(index)
        known = [by_parameter.get(leader) for leader in self._leaders]
        groups = [each[1] if each else _UNUSED for each in known]
        for place, module in self.tables.items():
            if each := known[place]:
                groups[place] = table_steps.numbers(module, *each)
        return groups

    def _unscale(self, optimizer: torch.optim.Optimizer) -> bool:
        """Does GradScaler's part, if there is one. Returns whether the gradients are of use."""
        found_inf, scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
        if found_inf is not None and self.options.overlaps:
            raise UsageError("overlap cannot be used with a GradScaler, which checks too late")
        if found_inf:
            return False
        if scale is not None:
            factor = 1 / float(scale)
            with torch.no_grad():
                for each in parameters_of(optimizer):
                    if each.grad is not None:
                        each.grad.mul_(factor)
        return True

    def _is_wanted(self) -> bool:
        """False if the batch's ticket has gone to another task, which will learn it."""
        if (sampler := self.options.sampler) is not None:
            self.figures.samples = samples if (samples := sampler._samples_at_hand()) else 0
            return samples is not None
        if self.dealer and self.dealer.ticket is not None:
            return self.dealer.ticket == self.session.ticket
        return not (self.dealer and _job.is_catching_up)

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        index = self.optimizers.index(optimizer)
        is_here = not self._descriptors[index]
        if closure is not None and not is_here:
            with torch.enable_grad():
                loss = closure()
            if torch.is_tensor(loss) and loss.numel() == 1:
                self.figures.set_loss(loss)
            closure = lambda: loss  # noqa: E731
        self._count_optimized()
        parameters = parameters_of(optimizer)
        for each in parameters:
            if each.grad is not None and each not in self.parameters and each.numel():
                raise self.model.absence(each)
        if self.dealer and self.is_spent and not self._is_in_pass:
            self.dealer.ticket = None
        if self.dealer and not is_here:
            # If a ticket's batches were counted from a first step that had more, it sums two steps.
            batch = self.pass_number, self.run.count if self.run else 0
            is_again = self._stepped_on.get(index) == batch or not self.dealer.may_step_twice
            self.is_spent |= index in self._staged and is_again
            self._stepped_on[index] = batch
            self.dealer.check_ticket()
        self._is_finite = self._unscale(optimizer)
        if self._slots and not _job.is_catching_up:
            self.mark_frozen()
            self._check_rate(index, optimizer)
        if not self._staged:
            self.send_edits()
        self.is_level = False
        # What hides the gradients makes the optimizer's own step do nothing.
        self._scaling = {key: vars(optimizer)[key] for key in _SCALING if key in vars(optimizer)}
        vars(optimizer).update(dict.fromkeys(self._scaling))
        if not (is_here and self._is_finite):
            self._hidden = [(each, each.grad) for each in parameters if each.grad is not None]
            for each, _ in self._hidden:
                each.grad = None
        return closure

    def _show_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        vars(optimizer).update(self._scaling)
        for each, gradient in self._hidden:
            if isinstance(each, Weight):
                each.set_gradient(gradient)
            else:
                each.grad = gradient
        self._hidden = []

    @guarded
    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._show_gradients(optimizer)
        index, dealer = self.optimizers.index(optimizer), self.dealer
        is_here = not self._descriptors[index]
        if dealer:
            dealer.notice_step(index)
        self._has_stepped_here |= is_here
        if not is_here and not self._is_wanted():
            return
        # Between passes a push takes a ticket from the next, which a latecomer may be too late for.
        is_between = dealer is not None and dealer.ticket is None and not self.session.is_sync
        if is_between and not (self._is_finite and self.has_gradients):
            return
        if not is_here and self._is_finite:
            self._stage_gradients(index)
            self._numbers[index] = self._numbers_of(index)
        if is_here or self._is_finite:
            self._staged.add(index)
        if dealer and dealer.ticket is not None:
            # Steps that are taken here may be repeated, so they travel when the batch is over.
            is_complete = len(self._staged) == len(self._descriptors) and all(self._descriptors)
            if is_complete and dealer.is_ticket_over:
                self.end_ticket()
        else:
            self._late_steps += 1
            if is_between and not is_here and self._late_steps <= len(self._descriptors):
                self._push_tail(index)
            else:
                self._push() if self._staged else self.skip()

    def _push_tail(self, index: int) -> None:
        """A step after the loop, on what a pass has left over. No rollback would compute it again,
        so it is pushed until a checkpoint has it, which this task's slot then shows."""
        session = self.session
        while True:
            era, ticket, is_dropped = session._job().era, session.ticket, _job.is_catching_up
            self._push()
            while not (is_dropped or self.take_checkpoint(era)):
                era = session._job().era
            self._pull()
            if is_dropped or self._read_slots().get(session.rank, {}).get("ticket") == ticket:
                self.has_unkept_changes = False
                return
            self._stage_gradients(index)
            self._staged.add(index)

    def _stage_gradients(self, index: int) -> None:
        versions, self._early_versions = self._early_versions, {}
        for each, version in versions.items():
            if each.local.grad is None or each.local.grad._version != version:
                raise UsageError(
                    f'the gradient of "{each.name}" was changed after overlap had pushed it; '
                    "clipping needs overlap=False"
                )
        learning = [
            each
            for each in self._trained
            if each.local.grad is not None and self._owners[each.local] == index
        ]
        earlier = {each: each.gradient.clone() for each in learning if each in self._ready}
        sent = self.session._work.sent
        download([(each, each.local.grad) for each in learning if each.index not in sent])
        for each, gradient in earlier.items():
            each.gradient += gradient
        self._ready.update(learning)
        for module in self.tables.values():
            if self._owners.get(module.weight) == index:
                table_steps.push(module, self.session)

    def _copy_early(self, local: torch.Tensor) -> None:
        """During the backward pass. Another optimizer's step may have filled arrays already."""
        if self.may_copy_gradients() and not self._ready:
            self._backward.notice(local)

    def _push_early(self, local: torch.Tensor) -> None:
        """With overlap, during the backward pass."""
        if self.is_accumulating or local.grad is None or self.session.ticket is None:
            return
        if not self._is_wanted():
            return
        each = self.parameters[local]
        if self._step is None:
            self._early_versions.clear()
            self.send_edits()
            self._written.hold()
            self._step = self.session._describe(self._groups())
        if each in self._early_versions:
            raise UsageError(
                f'with overlap, the gradient of "{each.name}" has already been pushed. To '
                "accumulate, run all but the last backward pass under optimizer.no_sync(); and "
                "give torch.utils.checkpoint use_reentrant=False"
            )
        self._early_versions[each] = local.grad._version
        if each in self._on_gpus:
            self._backward.notice(local)
            arrived = [self.parameters[x] for x in self._backward.take_arrived()]
        else:
            download([(each, local.grad)])
            arrived = [each]
        for ready in arrived:
            self.session._work.send(ready.index, self._step)

    @guarded
    def _push(self) -> None:
        session, work, written = self.session, self.session._work, self._written
        work.need_ticket()
        if self.dealer and _job.is_catching_up:
            return self._drop()
        ticket, here = work.ticket, self._stepped_here
        written.stage_differences(here, -1 if session.is_sync else 1)
        # What the script has written since the ticket's first step goes with the next ticket.
        is_late = len(self._descriptors) > 1 and self.dealer is not None
        unsent = written.keep([x for x in self._trained if self._declared[x]] if is_late else [])
        work.ready.update(each.index for each in (*self._ready, *here))
        work.ready.update((*self._buffers.stage(), *self._stage_slot(ticket)))
        step, self._step = self._step or session._describe(self._groups()), None
        stepped, self._ready, self._staged = self._ready, set(), set()
        self._has_pushed = self.is_spent = self.has_unkept_changes = True
        written.expect(self._trained)
        self._is_rounded = self.rounds_weights
        session._finish(step, *self.figures.take())
        if self.dealer and ticket is not None:
            self.dealer.pushed(ticket)
        for each in stepped:
            # So that autograd refuses a graph that was built on the old values, as it would.
            torch.autograd.graph.increment_version(each.local)
            self._updates[each] = self._updates.get(each, 0) + 1
        table_steps.after_push(self.tables.values(), session)
        work.settle()
        written.refresh(self._trained, unsent)
        self._buffers.take()
        self._compare_slots()

    def _drop(self) -> None:
        self._ready, self._staged = set(), set()
        self.session._work.rows.clear()
        self._written.refresh(self._stepped_here)

    def skip(self) -> None:
        """Gives the ticket no gradient. The model stays as it is."""
        self._written.hold()
        self.session.skip()

    def push_slot(self) -> None:
        """Likewise."""
        self._written.hold()
        self.session._work.ready.update(self._stage_slot(self.session.ticket))
        self._is_rounded = self.rounds_weights
        self.session._finish(self.session._describe(self._groups()), None, 0)
        self.session._work.settle()

    def end_ticket(self) -> None:
        """Of a batch that the dealer has handed out. The others wait for a probe's slot."""
        assert self.dealer
        if self.is_spent and not self._staged:
            return
        if self.dealer.ticket != self.session.ticket:
            self._drop()
        elif self._staged:
            self._push()
        elif self.dealer.stage == PROBING:
            self.push_slot()
        else:
            self.skip()
        self.is_spent = True

    def settle_step(self) -> None:
        """Sends all that the servers lack."""
        dealer = self.dealer
        if dealer and dealer.ticket is not None:
            if self._staged and (dealer.is_ticket_over or not self._is_in_pass):
                self.end_ticket()
            if not self._is_in_pass:
                dealer.ticket = None
        elif self._staged and self.session.ticket is not None:
            self._push()
        if not self._staged:
            self.send_edits()

    @guarded
    def take_exact_weights(self, *_: object) -> None:
        if self._is_rounded and not (self.rehearsal or self.session._work.has_left):
            written = self._written
            written.hold()
            self.session.pull()
            written.refresh(self._trained, written.keep(self._trained))
            self._is_rounded = False

    def take_latest(self) -> None:
        """After a meeting that gave the ticket back."""
        if self._keeps_load_here():
            return
        self.take_exact_weights()
        written = self._written
        self.session._work.settle()
        wanted = self._trained if self._has_pushed else written.all
        written.refresh(wanted, written.keep(wanted))
        self._buffers.take_unchanged()

    # Collectives.

    def meet_at(
        self, number: int, stage: int, data: bytes, keeps_ticket: bool = False
    ) -> dict[int, bytes]:
        """Barriers are numbered by their place in the script, so that a replacement's match. The
        numbers between are for meetings that go on from one, which not all workers need attend."""
        work = self.session._work
        barrier = None
        if self.dealer:
            following = (work.barrier_number >> _PART_BITS) + 1 << _PART_BITS
            barrier = max((number << 3 | stage) << 36, following)
        if not keeps_ticket:
            self._written.hold()
        found = self._meetings.at(barrier, data, keeps_ticket)
        self.live, self.was_late = list(found) or self.live, not found
        return found

    def _meet_here(self, data: bytes, keeps_ticket: bool) -> dict[int, bytes]:
        stage = self.dealer.stage if self.dealer and self._is_in_pass else AFTER
        return self.meet_at(self.pass_number, stage, data, keeps_ticket)

    @property
    def can_meet_aside(self) -> bool:
        return self.dealer is not None

    def meet(self, data: bytes, goes_on: bool = False) -> dict[int, bytes]:
        if goes_on and self.dealer:
            return self._meetings.meet(data)
        has_batch = self.options.sampler is not None or (self._is_in_pass and not self.is_spent)
        return self._meet_here(data, has_batch or bool(self._staged) or self._step is not None)

    @guarded
    def barrier(self) -> None:
        if self.session._work.has_left:
            return
        self.settle_step()
        is_in_pass = self._is_in_pass
        keeps_ticket = is_in_pass and not self.is_spent
        self._meet_here(b"", keeps_ticket)
        if keeps_ticket:
            self._pull()
        self.take_latest()
        if self.dealer and self.was_late and self.latest_pass > self.pass_number:
            _job.set_catching_up(True)  # these weights are no longer those of its epoch
        if not is_in_pass:
            self.end_schedules()
        if self.dealer and not is_in_pass:
            self._meet_here(b"", keeps_ticket=True)  # as at the end of a pass
            self.dealer.check_rollback()

    def _raise_flag(self, flag: Tensor) -> bool:
        if not self._can_add:
            self._pull()
            flag.weights[0] = 1
            self.session.store(overwrite=True)
        else:
            self.session.add(flag)
        return True

    def flush(self) -> None:
        if self._staged or self._has_pushed:
            self.settle_step()
            self.send_edits(is_last=self.is_main)
            self.take_exact_weights()
        if self.dealer:
            self._pull()  # which waits out the loss of a server
            self.dealer.check_rollback()


def _count(steps: float) -> torch.Tensor:
    return torch.tensor(steps, dtype=torch.float32, device="cpu")
