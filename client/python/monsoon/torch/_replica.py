"""Sync mode, as DDP has it: every worker holds the whole state, and takes the same steps.

The servers sum the gradients, and keep a Snapshot. Which batches are done is part of the state, so
that a snapshot is a whole job at some step. _rounds.py has the protocol.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
import pickle
import time
from collections.abc import Sequence
from typing import Any

import torch

from ..arrays import Tensor
from ..errors import ClusterError, MonsoonError, UsageError
from ..session import Group, Session, _before_failure
from ..session import members as group_size
from . import _collect, _draws, _job
from ._batches import END
from ._buffers import Buffers
from ._gradients import Gradients
from ._model import Model, parameters_of
from ._rounds import PATIENT_ROUNDS, Act, Plan, Slot, Stage, Want, decide
from ._schedules import numbers_of, optimizer_of, set_numbers
from ._snapshot import Snapshot
from ._values import Blob, checksum
from ._worker import Options, Pass, Worker, idle_pass

_DATA_BYTES = 64 << 10  # in all the slots, which travel in every round
_VACANCY_S = 3  # for the scheduler to find a lost task a new place
# Snapshots take a hundredth of the time at most.
_LEAST_GAP_S, _GAP_FACTOR = 0.25, 100
_TURN_S = 2  # that each worker gives the one before it to store the last step


@dataclasses.dataclass
class Progress:
    """The same on all workers of one version."""

    members: list[int]  # each deal gives these ranks the next places, in order
    idle: list[int]
    version: int = 0
    steps: int = 0
    iteration: int = 0
    loads: int = 0  # of optimizers' states
    is_clean: bool = True  # every gradient so far has been stepped on
    position: int = 0
    pass_number: int = 0
    pass_position: int = 0
    ends: list[int] = dataclasses.field(default_factory=list)
    busy: list[int] = dataclasses.field(default_factory=list)  # the optimizers that have stepped
    is_open: bool = False
    again: list[int] = dataclasses.field(default_factory=list)  # places that come before `cursor`
    cursor: int = 0
    gathers: tuple[int, int] = (0, 0)  # the latest between passes: which pass, and its count
    first_rates: dict[int, Any] = dataclasses.field(default_factory=dict)  # by optimizer
    frozen: tuple[int, int] | None = None

    def place(self, deal: int, rank: int) -> int:
        index = deal * len(self.members) + self.members.index(rank)
        return (
            self.again[index] if index < len(self.again) else self.cursor + index - len(self.again)
        )

    def account(self, deals: dict[int, int], size: float) -> None:
        """Takes note of each member's deals."""
        most = max(deals.values(), default=0)
        lost = [
            self.place(j, rank) for rank in self.members for j in range(deals.get(rank, 0), most)
        ]
        count = most * len(self.members)
        self.cursor += max(count - len(self.again), 0)
        self.again = sorted(each for each in lost + self.again[count:] if each < size)


class Replica(Worker):
    reads_in_order = averages = True

    def __init__(
        self,
        session: Session,
        model: Model,
        optimizers: Sequence[torch.optim.Optimizer],
        options: Options,
    ) -> None:
        super().__init__(session, model, optimizers, options)
        self.progress = Progress(list(range(session.workers)), [0] * len(optimizers))
        self._is_fresh = True
        self._has_unsent = False  # it has gradients from under no_sync
        self._deals = self._batches = self._misses = self._joined = 0
        self._gathers = (0, 0)
        self._stepped: set[int] = set()
        self._checksum: int | None = None  # after the latest step
        self._is_leader = session.rank == 0
        self._stored: object = None  # what the snapshot that this worker stored last was of
        self._due_s = 0.0
        self._snapshot_place: object = None  # where in the script the restored one was taken
        self._restored_rates: dict[int, Any] = {}
        self._own_rates: list[Any] = []
        self._has_noted_copy = False

        self._gradients = Gradients(session, model)
        self._buffers = Buffers(session, model, "copied" if options.is_prepared else "shared")
        self.room = max(_DATA_BYTES // session.workers, 512)
        numbers = pickle.dumps([numbers_of(each) for each in optimizers])
        capacity = (
            self.room + len(model.held) + len(session._tensors) // 8 + 2 * len(numbers) + 1536
        )
        self._slots = [
            Blob(session, f".slot {rank}", capacity, "copied") for rank in range(session.workers)
        ]
        self._snapshot = Snapshot(session, model, optimizers, self._buffers.size)
        self._declare_origin()
        session.start(codec=options.codec, rounds_weights=True, tensorboard=options.tensorboard)

        for each in self._slots:
            each.bind()
        self._snapshot.bind()
        self._buffers.bind()
        self._snapshot.take_weights()
        self._handles += self._gradients.bind(self._after_backward, self.may_copy_gradients)
        self._handles += [
            each.register_load_state_dict_post_hook(self._notice_state) for each in optimizers
        ]
        self._is_new = self._is_junior = session.iteration > 0
        self._attach()
        if self._is_new:
            self._attend(Want.LOOK)
            _job.set_catching_up(self.is_dealt and self.progress.pass_number > 0)
        self._checksum = self._weigh()
        self._tell_progress()
        _before_failure.append(self._keep_last_step)

    def _tell_progress(self) -> None:
        self.session._handle.call("progress", self.progress.iteration)

    @property
    def iteration(self) -> int:
        return self.progress.iteration

    @property
    def position(self) -> int:
        return self.progress.position + self._deals * len(self.progress.members) * group_size()

    def place(self, run: Pass) -> int:
        return min([*self.progress.again, self.progress.cursor])

    @property
    def ends(self) -> Sequence[int]:
        return self.progress.ends

    @property
    def latest_pass(self) -> int:
        return self.progress.pass_number

    @property
    def pass_position(self) -> int:
        return self.progress.pass_position

    @property
    def idle(self) -> Sequence[int]:
        return self.progress.idle

    def _notice_state(self, _: torch.optim.Optimizer) -> None:
        self.progress.loads += 1

    def _weigh(self) -> int | None:
        return checksum(self.model.held) if self.session.workers > 1 else None

    # The snapshot.

    def _identity(self) -> object:
        return self.progress.version, self.progress.steps, checksum(self.model.held)

    def _store(self, place: object = None, is_mid_batch: bool = False) -> None:
        began, run = time.monotonic(), self.run
        scalers = self._scalers if self._own_steps > 1 and self._stored else self.scalers()
        state: dict[str, Any] = {
            "progress": dataclasses.asdict(self.progress),
            "place": place,
            "buffers": self._buffers.save(is_mid_batch),
            "schedules": [(self._name(each.scheduler), each.save()) for each in self.schedules],
            "scalers": [each.state_dict() for each in scalers],
        }
        if self.session.workers * group_size() == 1:  # any others' draws go by the batch
            loaders = self.options.loaders
            state["draws"] = _draws.capture([x for each in loaders for x in each.generators])
            state["start"] = (run.epoch, run.batches.draws(run.epoch)) if run and loaders else None
        if not is_mid_batch:
            self._buffers.stage_for_store(is_whole=True)
        self._tell_progress()
        self._snapshot.store(self.optimizers, state)
        self._stored = self._identity()
        cost_s = time.monotonic() - began if self._own_steps > 1 else 0
        self._due_s = time.monotonic() + max(_LEAST_GAP_S, _GAP_FACTOR * cost_s)

    def _store_if_due(self) -> None:
        if not self._is_leader or self._is_new:
            return
        if time.monotonic() >= self._due_s or self.session._job().is_store_wanted:
            if "frozen" in self.marks and checksum(self.model.left_out) != self.marks["frozen"][1]:
                raise UsageError(
                    "weights that were frozen when prepare was called have changed, and the "
                    "servers do not hold them: freeze them after that call"
                )
            self._store()

    def _store_if_changed(self, place: object) -> None:
        if self._is_leader and not self._is_new and self._stored != self._identity():
            self._store(place)

    def _name(self, scheduler: Any) -> tuple[int, str]:
        return self.optimizers.index(optimizer_of(scheduler)), type(scheduler).__name__

    def _restore(self, is_mid_batch: bool = False) -> bool:
        """Returns whether the snapshot was whole."""
        state = self._snapshot.fetch()
        if not state:
            return state is not None
        self._snapshot.restore(self.optimizers, state)
        self.note_rewrite(self.model.held)
        self._buffers.restore(state["buffers"])
        self.progress, self._snapshot_place = Progress(**state["progress"]), state["place"]
        self._restored_rates = {i: self._rates(each) for i, each in enumerate(self.optimizers)}
        self._find_schedules()
        waiting = list(self.schedules)
        for name, saved in state["schedules"]:
            if found := [each for each in waiting if self._name(each.scheduler) == name]:
                waiting.remove(found[0])
                found[0].restore(saved, is_mid_batch)
        for scaler, saved in zip(self.scalers() if state["scalers"] else (), state["scalers"]):
            scaler.load_state_dict(saved)
        if "draws" in state and group_size() == 1:
            loaders = self.options.loaders
            _draws.put(state["draws"], [x for each in loaders for x in each.generators])
            if self.run and state["start"] and self.run.number == self.progress.pass_number:
                self.run.batches.resume(*state["start"])
        if not is_mid_batch:
            self._deals, self._has_unsent, self._is_fresh = 0, False, True
            self._stepped.clear()
            if self.progress.is_clean and self._gradients.are_averaged(self._gradients.locals):
                self._gradients.clear()
        self._checksum = self._weigh()
        return True

    def _become_current(self) -> None:
        if self._is_new:
            self._is_new, self._is_junior, self._joined = False, True, self.progress.version

    def _catch_up_at(self, place: object) -> None:
        """The script has come to where the snapshot was taken. From here on, what it does between
        passes, such as stepping a scheduler, is done to that state for the first time."""
        is_restored = self._is_new and place == self._snapshot_place and self._restore()
        if is_restored and place == self._snapshot_place:  # it may be a later one by now
            self._become_current()

    # Rounds.

    def _exchange(self, slot: Slot, pushed: Sequence[int]) -> dict[int, Slot] | None:
        """None unless every server had all of the same workers' pushes."""
        session, work = self.session, self.session._work
        work.need_ticket()
        number, own = work.iteration, self._slots[session.rank]
        own.write_for_push(pickle.dumps((number, *slot[1:])))
        work.ready.update((own.index, *pushed, *(self.history.stage() if self.history else ())))
        # The servers take no step, so the rate is only for the dashboard.
        rates = [each[0].get("lr", 0) for each in (slot.numbers or ())[:1] if each]
        groups = [Group(each) for each in rates if 0 <= each < math.inf]
        session._finish(session._describe(groups), *self.figures.take())
        work.need_ticket()
        if session.workers == 1:
            return {0: slot}
        if work.iteration != number + 1 or not work.round_tickets:
            return None
        slots = {
            r: Slot(*pickle.loads(x)) for r, each in enumerate(self._slots) if (x := each.read())
        }
        slots = {rank: each for rank, each in slots.items() if each.round == number}
        return slots if len(slots) == work.round_tickets and session.rank in slots else None

    def _slot(self, want: Want, **more: Any) -> Slot:
        progress, run = self.progress, self.run if self.run and self.run.is_open else None
        return Slot(
            0,
            int(want),
            self._is_new,
            progress.version,
            progress.steps,
            loads=progress.loads,
            joined=self._joined,
            is_junior=self._is_junior,
            is_fresh=self._is_fresh,
            members=sum(1 << rank for rank in progress.members) if self.is_dealt else 0,
            misses=self._misses,
            job_pass=(progress.pass_number, progress.is_open),
            own_pass=run.number if run else 0,
            has_learned=bool(run and run.has_learned) or self._has_unsent,
            deals=self._deals,
            batches=self._batches if self._deals else 0,
            size=run.size if run else None,
            first_place=run.first_place if run else 0,
            marks=self.marks,
            **more,
        )

    def _await_replacement(self) -> None:
        deadline = time.monotonic() + (0 if self._misses else _VACANCY_S)
        self._misses += 1
        while True:
            job = self.session._job()
            if job.starting_workers:
                self._misses, deadline = 1, time.monotonic() + _VACANCY_S
            elif not job.missing_workers or time.monotonic() >= deadline:
                return
            self.session._work.wait("wait", 0)  # which fails if the job has
            time.sleep(0.02)

    def _attend(
        self, want: Want, compares: bool = True, **more: Any
    ) -> tuple[Plan, dict[int, Slot]] | None:
        """Goes to rounds until one is this worker's turn. Returns None sooner if it has been given
        another state, or found out of date, and so has to think again."""
        rank, has_stored = self.session.rank, False
        is_mid_batch = (
            want == Want.GRADIENT or more.get("stage", Stage.BETWEEN_PASSES) < Stage.BETWEEN_PASSES
        )
        compares &= not self._is_new
        weight = self._weigh() if compares else None
        kinds, sums = b"", list[int]()
        if want == Want.GRADIENT or (want == Want.BATCH and self._has_unsent):
            kinds, sums = self._gradients.stage(self.givers)
        buffers = self._buffers.stage() if compares else []
        while True:
            edited = weight not in (None, self._checksum)
            slot = self._slot(
                want,
                checksum=weight,
                has_edited=edited,
                has_stored=has_stored,
                gradients=kinds,
                buffers=sum(1 << index for index in buffers),
                **more,
            )
            slots = self._exchange(slot, [*sums, *buffers])
            if slots is None:
                self._stored, self._due_s = None, 0.0  # a server may have lost part of it
                continue
            plan, has_stored = decide(slots), False
            self.live = list(slots)
            for other, each in slots.items():
                if other != rank:
                    self.compare(each.marks)
            if all(member in slots for member in self.progress.members):
                self._misses = 0
            if plan.act == Act.RESTORE:
                self._restore_alone(want)
                return None
            if plan.act == Act.WAIT:
                self._await_replacement()
            elif plan.act == Act.WITHDRAW and rank in plan.ranks:
                self._has_unsent, kinds, sums, buffers = False, b"", [], []
                if want == Want.GRADIENT:
                    self._is_new = True
                    return None
            elif plan.act == Act.COPY and rank == plan.source:
                if not slot.has_stored:
                    self._store(is_mid_batch=is_mid_batch)
                    has_stored = True
            elif plan.act == Act.COPY:
                is_ours = rank in plan.ranks and slots[plan.source].has_stored
                if is_ours and self._take_copy(slot, slots[plan.source], plan.source, is_mid_batch):
                    return None
            elif rank in plan.ranks:
                self._is_leader = rank == plan.ranks[0]
                return plan, slots
            elif plan.act == Act.AVERAGE and want == Want.BATCH:
                # The script may step on this gradient only in the next pass.
                self._gradients.take_mean([x.gradients for x in slots.values() if x.gradients])
                self._has_unsent, kinds, sums = False, b"", []
            if plan.act in (Act.AVERAGE, Act.DEAL):  # it is behind now, and so are its buffers
                self._is_leader, buffers = False, []

    def _is_past(self, want: int) -> bool:
        progress, run = self.progress, self.run
        is_over = run is not None and run.number < progress.pass_number + (not progress.is_open)
        return want == Want.LOOK or (want == Want.BATCH and is_over)

    def _restore_alone(self, want: Want) -> None:
        if not self._restore():
            raise ClusterError(
                "all the workers were lost while one stored its state, so the servers hold parts "
                "of two steps. Go on from the last checkpoint, with `monsoon resubmit --resume`"
            )
        if not self._is_past(want):
            self._become_current()
        elif want == Want.LOOK and self.session.rank == self.live[0] and self.progress.steps:
            self.session.note(f"The workers go on from the stored state of step {self.iteration}")

    def _take_copy(self, own: Slot, theirs: Slot, source: int, is_mid_batch: bool) -> bool:
        before = self.progress
        if not self._restore(is_mid_batch):
            return False
        if (self.progress.version, self.progress.steps) != (theirs.version, theirs.steps):
            self._is_new = True  # a server that was rebuilt has an older snapshot
            return False
        if not own.is_new and own.version == theirs.version and before.version > 0:
            if not self._has_noted_copy:
                self.session.note(
                    f"Task {self.session.rank} takes the weights of task {source} at step "
                    f"{self.iteration}, since the script has changed them on only one"
                )
            self._has_noted_copy = True
        if not self._is_past(own.want):
            self._become_current()
        return True

    def _take_buffers(self, slots: dict[int, Slot]) -> None:
        self._buffers.take(functools.reduce(operator.or_, (x.buffers for x in slots.values())))

    def _account(self, plan: Plan, slots: dict[int, Slot]) -> int:
        """Settles the pass's deals, and who is dealt to from now on. Returns the batches done."""
        progress = self.progress
        here = {r: x for r, x in slots.items() if x.own_pass == progress.pass_number}
        active = {r: x for r, x in here.items() if not x.is_new and x.version == progress.version}
        if plan.act == Act.AVERAGE and any(
            x.want == Want.BATCH and x.deals > 1 and not x.has_learned for x in active.values()
        ):
            raise idle_pass()
        size = min((x.size for x in here.values() if x.size is not None), default=math.inf)
        progress.account({rank: each.deals for rank, each in active.items()}, size)
        count = sum(each.batches for rank, each in active.items() if rank in progress.members)
        members = [r for r, x in here.items() if x.want in (Want.GRADIENT, Want.BATCH)]
        absent = [rank for rank in progress.members if rank not in slots]
        if min(each.misses for each in active.values()) < PATIENT_ROUNDS:
            members = sorted(members + absent)  # they are waited for at the next step
        if absent and self._is_leader:
            self.session.note(
                f"Step {self.iteration + 1} goes on without task {', '.join(map(str, absent))}; "
                "any batches that it had are dealt again"
            )
        progress.members, self._deals = members, 0
        return count

    # Gradients and steps.

    def _before_forward(self) -> None:
        while self._is_new:
            self._attend(Want.JOIN)

    def _after_backward(self) -> None:
        if self.rehearsal:
            return
        if self.is_accumulating:
            self._has_unsent = True
        elif not self.team:  # which has its own mean to take first
            self.average()

    def average(self) -> None:
        if not self.session._work.has_left:
            self._average()

    def _rates(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        return [group.get("lr") for group in numbers_of(optimizer)]

    def _average(self) -> None:
        optimizers, result = self.optimizers, None
        self.mark_frozen()
        if self.progress.frozen:
            self.compare({"frozen": self.progress.frozen})
        self._own_rates = [self._rates(each) for each in optimizers] if self._is_junior else []
        while result is None:
            if self._is_new and self.is_dealt:
                return  # it takes the job's state before its next batch
            if self._is_new:
                self._attend(Want.JOIN, stage=int(Stage.IN_BATCH))
            else:
                result = self._attend(Want.GRADIENT, numbers=list(map(numbers_of, optimizers)))
        plan, slots = result
        if len({(slots[rank].steps, slots[rank].own_pass) for rank in plan.ranks}) > 1:
            raise UsageError(
                "in sync mode each backward pass averages the workers' gradients, so all must run "
                "the same passes between their steps, and these have not. Put those that only some "
                "workers run under monsoon.torch.no_sync()"
            )
        given = [each.gradients for each in slots.values() if each.gradients]
        self._gradients.take_mean(given)
        self._take_buffers(slots)
        # A rate that the script works out from its own counts may be off on a newer worker.
        senior = min(plan.ranks, key=lambda rank: (slots[rank].joined, rank))
        for optimizer, numbers in zip(optimizers, slots[senior].numbers):
            set_numbers(optimizer, numbers)
        progress = self.progress
        if slots[self.session.rank].own_pass and self.run:
            progress.position += self._account(plan, slots)
            self.run.has_learned = True
        elif not self.is_dealt:
            progress.position += sum(each[-1] for each in given)
        progress.version += 1
        progress.frozen = self.marks.get("frozen")
        progress.is_clean = self._is_fresh = self._has_unsent = False
        self._checksum = slots[self.session.rank].checksum

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        parameters = parameters_of(optimizer)
        if self.options.sampler is not None:
            self.options.sampler._samples_at_hand()
        if closure is None and (self._has_unsent or not self._gradients.are_averaged(parameters)):
            held = set(self._gradients.locals)
            for each in parameters:
                if each.grad is not None and each.numel() and each not in held:
                    raise self.model.absence(each)
            self._average()
        index, rates = self.optimizers.index(optimizer), self._rates(optimizer)
        first = self.progress.first_rates.setdefault(index, rates)
        restored = self._restored_rates.pop(index, first)
        has_scheduler = any(each.optimizer is optimizer for each in self.schedules)
        is_at_top = restored != first and first in (rates, *self._own_rates[index : index + 1])
        if is_at_top and self._is_junior and not has_scheduler:
            raise self.refuse_first_rate()
        if closure is not None and isinstance(optimizer, torch.optim.LBFGS):
            # It goes by the loss too, so that must be the same on all workers.
            def averaged() -> torch.Tensor:
                loss = closure()
                loss = loss.detach() if torch.is_tensor(loss) else torch.tensor(loss, device="cpu")
                total, count = self.sum_in_batch(torch.stack([loss, torch.ones_like(loss)]))
                return total / count

            return averaged
        return closure

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        progress, index = self.progress, self.optimizers.index(optimizer)
        self._gradients.spend(parameters_of(optimizer))
        progress.steps += 1
        progress.busy = sorted({*progress.busy, index})
        progress.iteration += index == 0
        self._tell_progress()
        progress.is_clean = True
        self._is_junior &= self._is_new
        self._checksum = self._weigh()
        self._stepped.add(index)
        if self.run and self.run.is_complete:
            self._pass_tail()
        if not self.is_dealt and len(self._stepped) == len(self._optimizers):
            self._stepped.clear()
            self._is_fresh = True
            self._store_if_due()

    # Batches.

    def _deal(self, run: Pass, plan: Plan, slots: dict[int, Slot]) -> None:
        progress = self.progress
        if run.number > progress.pass_number:
            for index in set(range(len(progress.idle))).difference(progress.busy):
                progress.idle[index] += progress.position - progress.pass_position
            progress.pass_position, progress.busy = progress.position, []
            progress.pass_number, progress.is_open = run.number, True
            progress.members, progress.again = plan.ranks, []
            progress.cursor, self._deals = slots[plan.source].first_place, 0
        else:
            count = self._account(plan, slots)
            progress.position += count if any(slots[r].has_learned for r in plan.ranks) else 0
            sizes = [size for rank in plan.ranks if (size := slots[rank].size) is not None]
            progress.is_open = bool(progress.again) or progress.cursor < min(
                sizes, default=math.inf
            )
            if progress.is_clean and not (progress.is_open or count):
                self._pass_tail()
        progress.version += 1
        self._take_buffers(slots)
        self._is_fresh, self._checksum = True, slots[self.session.rank].checksum
        if not progress.is_open:
            if progress.busy:
                progress.ends = [*progress.ends[-63:], self._checksum or checksum(self.model.held)]
            self.end_schedules()
            self._store_if_changed((run.number, 0))

    def next_place(self, run: Pass) -> int | None:
        """The place of this worker's next batch, which may turn out to be past the last."""
        rank = self.session.rank
        if not run.count:
            self._deals = 0
        if self.progress.is_clean and not self._deals:
            self._is_fresh = True
        while True:
            progress = self.progress
            if self._is_past(Want.BATCH):
                self._catch_up_at((run.number, 0))
                _job.set_catching_up(run.number < self.progress.pass_number)
                return None
            if not self._is_new and run.number == progress.pass_number and rank in progress.members:
                place, size = progress.place(self._deals, rank), run.size
                if size is None or place < size:
                    if progress.is_clean and not self._deals:
                        self._store_if_due()
                    return place
            if result := self._attend(Want.BATCH):
                self._deal(run, *result)

    def upcoming(self, count: int) -> list[int]:
        rank = self.session.rank
        if rank not in self.progress.members:
            return []
        return [self.progress.place(self._deals + ahead, rank) for ahead in range(count)]

    def has_more(self, run: Pass) -> bool:
        return any(run.size is None or place < run.size for place in self.upcoming(1))

    def is_last(self, run: Pass, size: int) -> bool:
        """The same on all the workers of a step: none of them has another batch."""
        members = self.progress.members
        return not members or self.progress.place(self._deals, members[0]) >= size

    @property
    def has_unstepped_gradient(self) -> bool:
        return self._has_unsent or not self.progress.is_clean

    def _pass_tail(self) -> None:
        """A short step at the end of a pass takes a scheduler as far as a whole one."""
        window = max((each.period or 1 for each in self.schedules), default=1)
        self.progress.position += -self.progress.position % window

    def accept(self, run: Pass, place: int, began: float) -> None:
        self.hand_over(run, place, began)
        self._batches = (self._batches if self._deals else 0) + run.span(place, 1)
        self._deals += 1

    def next_batch(self, run: Pass) -> Any:
        while (place := self.next_place(run)) is not None:
            began = time.monotonic()
            batch = run.batches.get(run.epoch, place, self.upcoming(run.batches.depth + 1)[1:])
            if batch is not END:
                self.accept(run, place, began)
                return batch
        return END

    # Collectives.

    def _gather(self, data: bytes, stage: Stage, is_barrier: bool = False) -> dict[int, bytes]:
        if stage == Stage.BETWEEN_PASSES:
            number, count = self._gathers
            self._gathers = self.pass_number, count + 1 if number == self.pass_number else 1
        result, self.was_late = None, True
        while result is None:
            if self._is_new and stage != Stage.BETWEEN_PASSES:
                return {}
            passed = max(self.progress.gathers, (self.progress.pass_number, 0))
            if self._is_new and self._gathers <= passed:
                self._catch_up_at(self._gathers)
                return {}
            result = self._attend(
                Want.GATHER, is_barrier, stage=int(stage), gathers=self._gathers, data=data
            )
        plan, slots = result
        self.was_late = False
        if stage == Stage.BETWEEN_PASSES:
            self._gathers = self.progress.gathers = max(slots[r].gathers for r in plan.ranks)
        elif self.is_dealt or not self.progress.is_clean:
            self._is_fresh = False
        if is_barrier:
            self._take_buffers(slots)
            self._checksum = slots[self.session.rank].checksum
        return {rank: slots[rank].data for rank in plan.ranks}

    @property
    def _stage(self) -> Stage:
        return Stage.IN_BATCH if self.run and self.run.is_open else Stage.BETWEEN_PASSES

    @property
    def awaits_replacements(self) -> bool:
        return self._stage == Stage.BETWEEN_PASSES

    def meet(self, data: bytes, goes_on: bool = False) -> dict[int, bytes]:
        return self._gather(data, Stage.GOING_ON if goes_on else self._stage)

    def sum_in_batch(self, values: torch.Tensor) -> torch.Tensor:
        if self.rehearsal:
            return values.clone()

        def meet(data: bytes, goes_on: bool) -> dict[int, bytes]:
            found = self._gather(data, Stage.GOING_ON if goes_on else Stage.IN_BATCH)
            self._is_fresh = False
            return found

        first, *others = _collect.gather(meet, self.room, values).values()
        return sum(others, first).to(values.device)

    def barrier(self) -> None:
        if self.session._work.has_left:
            return
        self._gather(b"", self._stage, is_barrier=True)
        if self._stage == Stage.BETWEEN_PASSES:
            self.end_schedules()
            if self._stored != self._identity() and self.progress.steps:
                self._store_if_changed(self._gathers)

    def _raise_flag(self, flag: Tensor) -> bool:
        if self.is_latecomer:  # any other has too few batches in each epoch, and always will
            self._is_new = True
            self._exchange(self._slot(Want.LOOK), [flag._index])
        return self.is_latecomer

    def flush(self) -> None:
        if self._buffers.stage():
            self._stored = None
        self._store_if_changed(None)
        self._store_for_leader()

    def _store_for_leader(self) -> None:
        """At the end. The leader may have died, or may be waiting for this worker in a round."""
        session, turn = self.session, sum(rank < self.session.rank for rank in self.live)
        if self._is_leader or self._is_new:
            return
        deadline = time.monotonic() + _TURN_S * max(turn, 1)
        while session._job().stored_steps < self.progress.iteration:
            if time.monotonic() >= deadline:
                return self._store()
            session._work.wait("wait", 0)  # which fails if the job has
            time.sleep(0.01)

    def _keep_last_step(self) -> None:
        """After an exception, the script's own state may be in any condition."""
        session = self.session
        if session._is_task and not session._handle.is_inherited and not session._work.has_left:
            with contextlib.suppress(MonsoonError):
                if self.progress.is_clean and self._checksum in (None, self._weigh()):
                    self.flush()
