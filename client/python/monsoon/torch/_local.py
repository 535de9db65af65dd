"""Local steps: every optimizer steps here, and the library's rounds join the workers' weights.

The model is `apart` from its first step until an exchange that sends everything. Meanwhile it
differs from the servers' weights by design, so whatever the script writes to it simply travels with
the steps. Once it is no longer apart, a write shows, and is treated as in _served.py.

With a loader, the library changes the model only between batches, and otherwise after a step.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from .. import _library
from .._interrupts import guarded
from .._library import TurnKind, Urgency
from ..session import Method, Rule, Session, members
from . import _cuda, _job, _methods
from ._batches import END
from ._dealer import PROBING
from ._local_start import Start
from ._model import Model
from ._newcomer import Newcomer
from ._served import Served
from ._values import Blob, Parameter, add_gradient_arrays, checksum, download
from ._worker import Options, Pass, weakly
from .embedding import TableModule
from .tables import steps as table_steps

_ROUND_TICKETS = 1024  # two thirds of the most that the library allows
_MOST_MEASURED_STEPS = 500
_LOSS_STEPS = 8  # reading a GPU's loss waits for the device


class _Slot(Blob):
    """Its array changes in the background, and may for a while hold parts of two writes."""

    _whole = b""

    def write_for_push(self, data: bytes) -> None:
        super().write_for_push(zlib.crc32(data).to_bytes(4, "little") + data)

    def bind(self) -> None:
        super().bind()
        self.take()

    def take(self) -> None:
        data = super().read()
        if not data or zlib.crc32(data[4:]) == int.from_bytes(data[:4], "little"):
            self._whole = data[4:]

    def read(self) -> bytes:
        return self._whole


class Local(Served):
    steps_on_servers = False
    _slot_kind = _Slot

    def __init__(
        self,
        session: Session,
        model: Model,
        optimizers: Sequence[torch.optim.Optimizer],
        options: Options,
    ) -> None:
        # monsoon.torch.SGD and its kin promise the plain mean of exactly so many steps.
        self._waits_for_all = not options.is_prepared and (session.is_sync or session.workers == 1)
        session.is_sync = False
        self._given_steps = 0 if options.local_steps == "auto" else options.local_steps
        if not model.tables:  # whose rows are pushed with each ticket
            steps = self._given_steps or _MOST_MEASURED_STEPS
            self.ticket_steps = -(-steps * session.workers // _ROUND_TICKETS)
        self._is_apart = self._has_news = self._lacks_weights = False
        self._stepped_now: set[int] = set()  # the optimizers, since the latest counted step
        self._counted_steps = self._position = 0
        self._latest_ticket = -1
        self._before_load: int | None = None  # a checksum
        self._turn = _library.Turn()
        super().__init__(session, model, optimizers, options)

    def _way_of(self, found: _methods.Descriptor | None) -> tuple[Rule, Method]:
        return "learned", "momentum_sgd"

    def _declare(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super()._declare(optimizers)
        self._newcomer = Newcomer(self.session, self.model, optimizers)
        self._beginning = Start(self.session, optimizers, self.options)
        self._set_rounds()
        self.session._work.pushable.clear()

    def _set_rounds(self) -> None:
        options, momentum = self.options, self.options.outer_momentum
        if momentum is None and not self._waits_for_all:
            momentum = _library.load()["outer_momentum"](self.session.workers)
        rounds = _library.Rounds(
            self._given_steps,
            self.ticket_steps,
            self._beginning.steps,
            options.outer_rate,
            momentum or 0,
            self._beginning.are_steps_normalized,
            self._waits_for_all,
        )
        self.session._handle.call("set_rounds", rounds)

    def _start(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super()._start(optimizers)
        self._newcomer.bind()
        self._written.hold()  # of what no optimizer has, the servers' values may now move on
        self._exchange(Urgency.IF_DUE)
        self.session._work.exchange = weakly(self._send)
        self._position = self._first_steps = self.session.iteration * self.ticket_steps
        for optimizer in optimizers if self.tables else ():
            self._load_rows_state(optimizer)
            self._handles += [
                optimizer.register_state_dict_pre_hook(self.fetch_state),
                optimizer.register_load_state_dict_post_hook(self._load_rows_state),
            ]

    def _tell_of_recipe(self) -> None:
        if not (self.session.rank or self.is_replacement or self._waits_for_all):
            self._beginning.tell()

    def fetch_state(self, optimizer: torch.optim.Optimizer) -> None:
        for module in self._tables_of(optimizer):
            if rows := table_steps.optimizer_state(module):
                optimizer.state[module.weight] |= rows

    def _load_rows_state(self, optimizer: torch.optim.Optimizer) -> None:
        for module in self._tables_of(optimizer):
            state = optimizer.state.pop(module.weight, None)
            if state and float(state.get("step", 1)) and not self.is_replacement:
                table_steps.load_optimizer_state(module, state)

    def _tables_of(self, optimizer: torch.optim.Optimizer) -> list[TableModule]:
        index = self.optimizers.index(optimizer)
        return [x for x in self.tables.values() if self._owners.get(x.weight) == index]

    @property
    def _job_steps(self) -> int:
        """With own data. The tickets are done only a round later, but are leased as they come."""
        if self._waits_for_all:
            return self._first_steps + self._counted_steps * self.session.workers
        self._position = max(self._position, (self.session.ticket or 0) * self.ticket_steps)
        return self._position

    @property
    def iteration(self) -> int:
        if self.dealer:
            return self.dealer.iteration * self.ticket_steps
        if self.options.is_prepared:
            return self._job_steps
        width = self.session.workers if self._waits_for_all else 1
        return self._job_steps // (self._given_steps * width)  # they count their pushes

    @property
    def position(self) -> int:
        return self.dealer.position if self.dealer else self._job_steps * members()

    # Exchanges.

    def _count_step(self) -> None:
        if self._stepped_now:
            self._stepped_now.clear()
            self._counted_steps += 1
            self.session._handle.call("stepped")

    def _send(self) -> None:
        self._exchange(Urgency.SEND)

    @guarded
    def _exchange(self, urgency: Urgency, takes: bool = True) -> None:
        """Unless it `takes`, only the arrays change, and the model must not be apart."""
        session, turn = self.session, self._turn
        if session._work.has_left:
            return
        self._count_step()
        if takes and self._lacks_weights:
            self._lacks_weights = False
            self._replace(self._trained, has_the_rest=True)
        while True:
            session._handle.wait("exchange", urgency, turn)
            if turn.kind == TurnKind.TRAIN:
                break
            own = [x for x in self._trained if turn.first_tensor <= x.index < turn.end_tensor]
            has_the_rest = turn.end_tensor == len(session._tensors)
            if turn.kind == TurnKind.GIVE:
                self._give(own if self._is_apart else [], has_the_rest and takes)
                continue
            for slot in self._slots if has_the_rest else ():
                assert isinstance(slot, _Slot)
                slot.take()
            if not takes:
                self._lacks_weights = True
            elif turn.kind == TurnKind.MERGE:
                self._merge(own, has_the_rest)
            else:
                self._replace(own, has_the_rest)
            if has_the_rest and self._is_apart:
                self._compare_slots()
        self._is_apart &= urgency == Urgency.IF_DUE
        if self._beginning.review(self._counted_steps, self.schedules):
            self._set_rounds()

    def _give(self, parameters: Sequence[Parameter], has_the_rest: bool) -> None:
        for each in parameters:
            if each.local.shape != each.shape or each.local.dtype != torch.float32:
                each.check()
        download([(each, each.local) for each in parameters])
        if self._turn.local_steps == 1:
            self._beginning.watch(self._counted_steps, parameters)
        given = [each.index for each in parameters]
        if has_the_rest and self._has_pushed and not _job.is_catching_up:
            given += self._buffers.give()
            if self._is_apart and self.is_main:
                given += self._newcomer.stage(self._counted_steps, self._turn.local_steps)
        if has_the_rest and (self._has_news or self._is_apart):
            self._has_news = False
            given += self._stage_slot(self._latest_ticket)
        for index in given:
            self.session._handle.call("give", index)

    def _merge(self, parameters: Sequence[Parameter], has_the_rest: bool) -> None:
        """The steps that were taken while the fragment was away stay in the model."""
        add_gradient_arrays([(each, each.local) for each in parameters if self._is_apart])
        if has_the_rest:
            self._buffers.take_unchanged()
        self.note_rewrite(each.local for each in parameters)

    def _replace(self, parameters: Sequence[Parameter], has_the_rest: bool) -> None:
        self._written.refresh(parameters)
        if has_the_rest and self._has_pushed:
            self._buffers.take()
        elif has_the_rest:
            self._buffers.take_unchanged()

    def _pull(self) -> None:
        self._written.hold()
        self._exchange(Urgency.SEND_AND_FETCH, takes=self._is_apart)

    # The script's own writes.

    @property
    def expects_edits(self) -> bool:
        return False

    @property
    def _can_add(self) -> bool:
        return False

    def notice_load(self, *_: object) -> None:
        if self._is_apart and not self._was_loaded:
            self._before_load = checksum(each.local for each in self._trained)
        super().notice_load()

    def _may_set_up(self) -> bool:
        """A task that comes after the first pass has begun is a newcomer, whatever its rank."""
        return super()._may_set_up() and not self.latest_pass

    def _set_steps_aside(self) -> None:
        """Before a load replaces the job's weights. One that has been undone is nothing."""
        before, self._before_load = self._before_load, None
        if before == checksum(each.local for each in self._trained):
            self._was_loaded = False
        else:
            self._is_apart = False
            self._pull()

    @guarded
    def send_edits(self, is_last: bool = False) -> None:
        if self._was_loaded and self._is_apart:
            self._set_steps_aside()
        if self._has_pushed and not (self._was_loaded or self.is_level):
            if not self._is_apart and self._written.edited(self._trained):
                self._is_apart = True
                self._send()
            if not is_last:
                return
        had_first_edits = self._has_first_edits
        super().send_edits(is_last)
        if self._has_first_edits > had_first_edits and not self.is_replacement:
            self._has_news = not self.latest_pass
        self._exchange(Urgency.IF_DUE)

    # Steps.

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        if self._was_loaded and self._staged:
            self.send_edits()
        closure = super()._before_step(optimizer, closure)
        for module in self._tables_of(optimizer) if self.tables else ():
            if module.weight.grad is not None:
                self._hidden.append((module.weight, module.weight.grad))
                module.weight.grad = None
        if not _job.is_catching_up:
            self._newcomer.before_step(optimizer, is_late=bool(self._first_slots))
        return closure

    @guarded
    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._newcomer.after_step(optimizer)
        self._show_gradients(optimizer)
        index, dealer = self.optimizers.index(optimizer), self.dealer
        if dealer:
            dealer.notice_step(index)
        if dealer and _job.is_catching_up:
            self._written.refresh(self._trained)
            return
        if self.tables and self._is_finite:
            for module in self._tables_of(optimizer):
                table_steps.push(module, self.session)
            self._numbers[index] = self._numbers_of(index)
        is_whole = index in self._stepped_now or len(self._stepped_now) + 1 == len(self._optimizers)
        self._stepped_now.add(index)
        self._is_apart = self._has_pushed = self.has_unkept_changes = True
        if dealer and dealer.ticket is None and not self.session._work.rows:
            return  # outside a pass, a step needs no ticket
        self._staged.add(index)
        if dealer and dealer.ticket is None:
            self._push()
        elif not dealer and is_whole:
            self._count_step()
            if self._counted_steps % self.ticket_steps == 0:
                self._push()
            self._exchange(Urgency.IF_DUE)

    def next_batch(self, run: Pass) -> Any:
        if self._was_loaded:
            self.send_edits()
        batch = super().next_batch(run)
        if batch is not END:
            if not self._is_apart:
                self.send_edits()
            self._exchange(Urgency.IF_DUE)
        return batch

    @guarded
    def _push(self) -> None:
        """Only rows go with the ticket."""
        session, work = self.session, self.session._work
        work.need_ticket()
        assert work.ticket is not None
        self._count_step()
        self._latest_ticket = max(self._latest_ticket, ticket := work.ticket)
        step = session._describe(self._groups()) if work.rows else _library.Step()
        self._staged, self.is_spent, self._has_news = set(), True, True
        is_cheap = not any(map(_cuda.is_on_gpu, self.model.held[:1]))
        session._finish(step, *self.figures.take(is_cheap or ticket % _LOSS_STEPS == 0))
        if self.dealer:
            self.dealer.pushed(ticket)
        table_steps.after_push(self.tables.values(), session)
        work.settle()

    def _drop(self) -> None:
        self._staged = set()
        self.session._work.rows.clear()

    def push_slot(self) -> None:
        assert self.dealer and self.dealer.stage == PROBING
        self._has_news = True
        self.session.skip()

    def skip(self) -> None:
        self.session.skip()

    def settle_step(self) -> None:
        super().settle_step()
        self.send_edits()
        self._send()

    def take_latest(self) -> None:
        self.session._work.settle()
        if self._keeps_load_here():
            return
        if not self._has_pushed:
            self._pull()
            self._lacks_weights = False
            super().take_latest()
            return
        self.send_edits()
        self._exchange(Urgency.SEND_AND_FETCH)

    # Collectives.

    def meet_at(
        self, number: int, stage: int, data: bytes, keeps_ticket: bool = False
    ) -> dict[int, bytes]:
        if not keeps_ticket:
            self._send()
        return super().meet_at(number, stage, data, keeps_ticket)

    def meet(self, data: bytes, goes_on: bool = False) -> dict[int, bytes]:
        """A collective leaves the round alone."""
        return super().meet(data, True) if goes_on and self.dealer else self._meet_here(data, True)
