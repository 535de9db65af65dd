"""Any member but the first. Its optimizers take no step, and it has no line to the job."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch

from ...session import Session, member
from .. import _job
from .._batches import END
from .._model import Model, parameters_of
from .._schedules import Schedule, set_numbers
from .._worker import Options, Pass, Worker, difference
from .link import Act, Order, Want, link
from .passes import GroupPass
from .team import News, Start, Status, Team, Turn, introduce
from .tensors import plainly


class Member(Worker):
    """It answers the script with what the leader has told it."""

    status: Status
    turn: Turn

    def __init__(
        self,
        session: Session,
        model: Model,
        optimizers: Sequence[torch.optim.Optimizer],
        options: Options,
    ) -> None:
        super().__init__(session, model, optimizers, options)
        self._start: Start = link().follow(Act.START, introduce(model)).result
        self.origin, session.is_sync = self._start.origin, self._start.is_sync
        self._attach()
        for optimizer, flag in zip(optimizers, self._start.steps_on_infinity):
            optimizer._step_supports_amp_scaling = flag
            optimizer._opt_called = True  # or a scheduler warns, after a step that it sat out
            optimizer.state.clear()
        Follower(self, self._start)
        self.level()

    @property
    def is_main(self) -> bool:
        return False

    @property
    def iteration(self) -> int:
        return self.status.iteration

    @property
    def position(self) -> int:
        return self.status.position

    @property
    def latest_pass(self) -> int:
        return self._start.latest_pass

    @property
    def needs_batches(self) -> bool:
        return self.status.needs_batches

    @property
    def has_unstepped_gradient(self) -> bool:
        return False

    def place(self, run: Pass) -> int:
        return self.turn.done

    def has_more(self, run: Pass) -> bool:
        return member() < self.turn.with_more

    def is_last(self, run: Pass, size: int) -> bool:
        return self.turn.is_last

    def open_pass(self, loader: Any) -> Pass:
        assert self.team
        self.end_rehearsal()
        self.run = self.team.open_pass(self.pass_number, loader.batches, *loader.take_start())
        return self.run

    def _begin_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        self._stepping = [optimizer]
        return closure

    def _flush_at_exit(self) -> None:
        self.end_rehearsal()
        self.end_step()

    # These are the leader's to do.

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass

    def _reach(self, schedule: Schedule, has_batch: bool = True, is_first: bool = False) -> None:
        pass

    def _share_frozen(self) -> None:
        pass

    def _survive_empty_pass(self) -> None:
        pass


class Follower(Team):
    worker: Member

    def __init__(self, worker: Member, start: Start) -> None:
        super().__init__(worker, start)
        self._batch: Any = END
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._scaling: dict[str, Any] = {}
        self._has_closure = False

    def obey(self, order: Order, want: Want) -> None:
        is_present, run = member() in order.present, self.worker.run
        if order.news:
            self._take_tensors(order.news, order.act == Act.MEAN or want.act == Act.BATCH)
        if order.news and is_present:
            self._take_status(order.news.status)
        if order.act == Act.GRADIENT:
            expected, givers = order.result
            self.gradients.open(expected, len(givers), member() in givers)
            if not is_present:
                self._end_average()
        elif order.act == Act.READ and (want.act, want.value) == (Act.BATCH, order.result[0]):
            assert isinstance(run, GroupPass)
            self._batch = run.batches.read(*order.result[1:])

    def _take_tensors(self, news: News, wants_gradients: bool) -> None:
        held, buffers = self.worker.model.held, [self.buffers[place] for place in news.buffers]
        with plainly():
            targets = [
                torch.empty_like(each.first, device=each.device)
                if each.local is None
                else each.local
                for each in buffers
            ]
        self.backends.broadcast([*(held[place] for place in news.weights), *targets])
        if news.gradients is not None:
            self.gradients.receive(news.gradients, self.gradients.is_unsent or not wants_gradients)
        for scaler, state in zip(self.worker.scalers() if news.scalers else (), news.scalers):
            scaler.load_state_dict(state)

    def _take_status(self, status: Status) -> None:
        worker = self.worker
        worker.status, worker.live, worker.was_late = status, status.live, status.was_late
        worker.pass_number = status.pass_number
        _job.set_catching_up(status.is_catching_up)
        for optimizer, numbers in zip(worker.optimizers, status.numbers):
            set_numbers(optimizer, numbers)
        for scheduler, fields in zip(self.schedulers(), status.schedulers):
            vars(scheduler).update(fields)

    def next_batch(self, run: Pass) -> Any:
        worker, self._depth = self.worker, 0
        order = self.link.follow(Act.BATCH, self.passes)
        batch, self._batch = self._batch, END
        if order.act == Act.ASIDE:  # the leader's script has broken out of this pass
            return END
        turn = worker.turn = order.result
        run.number, run.epoch, run.has_learned = worker.pass_number, turn.epoch, turn.has_learned
        if turn.place is None:
            return END
        if batch is END:
            raise difference("order")
        worker.hand_over(run, turn.place, time.monotonic())
        return batch

    def _begin_average(self) -> None:
        self.link.follow(Act.GRADIENT)

    def _end_average(self) -> None:
        figures = self.worker.figures
        samples, figures.samples = figures.samples, 0
        report, has_mean = self.link.follow(
            Act.REDUCE, (self.gradients.send_rest(), samples)
        ).result
        self.gradients.finish(report)
        if has_mean:
            self.link.follow(Act.MEAN)

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        """With no gradients, the optimizer's own step does nothing."""
        loss, self._has_closure = None, closure is not None
        while self._has_closure and self.link.follow(Act.CLOSURE).result:
            with torch.enable_grad():
                loss = self._call(optimizer, closure)
        fields = vars(optimizer)
        self._scaling = {key: fields[key] for key in ("grad_scale", "found_inf") if key in fields}
        fields.update(dict.fromkeys(self._scaling))
        self._hidden = [(each, each.grad) for each in parameters_of(optimizer)]
        for each, _ in self._hidden:
            each.grad = None
        return (lambda: loss) if self._has_closure else None

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        vars(optimizer).update(self._scaling)
        for each, gradient in self._hidden:
            each.grad = gradient
        self._hidden, gradients = [], self.gradients
        if not self._has_closure:
            gradients.is_unsent = not gradients.take_for_step(parameters_of(optimizer))
        self.link.follow(Act.STEP, self.worker.marks)
        gradients.is_unsent &= self._has_closure
