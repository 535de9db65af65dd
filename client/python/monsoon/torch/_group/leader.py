"""Member 0: it leads the followers through whatever its Worker does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._interrupts import guarded
from ...errors import UsageError
from ...session import members
from .. import _job
from .._batches import END, Key
from .._gradients import kinds_of
from .._model import parameters_of
from .._schedules import numbers_of
from .gradients import combine
from .link import Act, Order, Want, link, mismatch
from .passes import GroupPass
from .team import Introduction, News, Start, Status, Team, Turn, introduce

if TYPE_CHECKING:
    from .._worker import Pass, Worker


def _is_number(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_number, value))
    return isinstance(value, (int, float))


def _wanting(wants: dict[int, Want], act: Act) -> list[int]:
    return [other for other, want in wants.items() if want.act == act]


def _require(wants: dict[int, Want], act: Act, *others: Act) -> None:
    for other, want in wants.items():
        if want.act != act and want.act not in others:
            raise mismatch(other, want, act)


def _welcome(worker: Worker) -> Start:
    wants, own = link().hear(Act.START), introduce(worker.model)
    _require(wants, Act.START)
    said: list[Introduction] = [own, *(each.value for each in wants.values())]
    for other, each in enumerate(said):
        if each.tensors != own.tensors:
            name = min(set(each.tensors) ^ set(own.tensors) or each.tensors, key=str)[0]
            raise UsageError(
                f'process {other} of this task has another model than its first, as in "{name}". '
                "All must give prepare the same tensors, on the same kind of device"
            )
    assert worker.origin
    start = Start(
        worker.origin,
        has_own_gpu=len({each.gpus for each in said if each.gpus}) == members(),
        shares_frozen=len({each.frozen for each in said}) > 1,
        steps_on_infinity=[
            getattr(each, "_step_supports_amp_scaling", False) for each in worker.optimizers
        ],
        latest_pass=worker.latest_pass,
        is_sync=worker.session.is_sync,
    )
    link().tell(Order(Act.START, list(wants), start))
    return start


class Leader(Team):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker, _welcome(worker))
        self._places = {each: place for place, each in enumerate(worker.model.held)}
        # A follower has sat out what the leader's script may have undone since, as by zero_grad.
        self._is_stale = False
        self._closures: int | None = None  # its calls in the step at hand, if that has one
        worker.level()

    def _status(self) -> Status:
        worker = self.worker
        return Status(
            worker.live,
            worker.was_late,
            _job.is_catching_up,
            worker.needs_batches,
            worker.iteration,
            worker.position,
            worker.pass_number,
            [numbers_of(each) for each in worker.optimizers],
            [{k: v for k, v in vars(x).items() if _is_number(v)} for x in self.schedulers()],
        )

    @guarded
    def publish(
        self, order: Order, is_whole: bool = False, stepped: Sequence[torch.Tensor] = ()
    ) -> None:
        worker, gradients, status = self.worker, self.gradients, self._status()
        rewritten, worker.rewritten = worker.rewritten, None
        self._is_stale |= bool(rewritten) and worker.averages  # with the gradients and the scalers
        mends = order.act == Act.BATCH and self._is_stale and not gradients.is_unsent
        is_whole |= mends or (bool(rewritten) and worker.averages)
        changed = {*stepped, *(rewritten or ())}
        weights = [each for each in worker.model.held if is_whole or each in changed]
        buffers = {
            place: local
            for place, each in enumerate(self.buffers if weights or rewritten is not None else ())
            if each.is_persistent and (local := each.local) is not None
        }
        news = News(
            status,
            [self._places[each] for each in weights],
            list(buffers),
            kinds_of(gradients.parameters) if mends or order.act == Act.MEAN else None,
            [each.state_dict() for each in worker._scalers] if is_whole else [],
        )
        self.link.tell(order._replace(news=news))
        self.backends.broadcast([*weights, *buffers.values()])
        if news.gradients is not None:
            gradients.send()
        if order.act == Act.BATCH:
            self._is_stale &= not mends
        elif weights and len(order.present) < members() - 1:
            self._is_stale = True

    # Batches.

    def is_over(self, passes: int) -> bool:
        run = self.worker.run
        return passes < self.passes or (passes == self.passes and not (run and run.is_open))

    @guarded
    def _announce(self, key: Key, places: Sequence[int]) -> None:
        self.link.hear(Act.READ)
        self.link.tell(Order(Act.READ, result=(self.passes, key, places)))

    def next_batch(self, run: Pass) -> Any:
        assert isinstance(run, GroupPass)
        worker, self._depth = self.worker, 0
        if worker.averages and self.gradients.is_unsent and run.count and not worker.has_more(run):
            # The other workers may average without it, and take what it has accumulated.
            self._begin_average()
            self._end_average(is_for_job=False)
        batch = worker.next_batch(run)
        wants = self.link.hear(Act.BATCH)
        asking = [
            other for other in _wanting(wants, Act.BATCH) if wants[other].value == self.passes
        ]
        if batch is END:
            turn = Turn(run.epoch, None, run.has_learned)
            self.publish(Order(Act.BATCH, asking, turn), is_whole=True)
            return batch
        present = range(1, run.span(run.place, 1))
        for other in present:
            if other not in asking:
                want = wants[other]
                raise mismatch(other, Want(Act.LEVEL) if want.act == Act.BATCH else want, Act.BATCH)
        following = run.batches.following
        with_more = members() if following is None else run.span(following, 1)
        turn = Turn(
            run.epoch,
            run.place,
            run.has_learned,
            worker.place(run),
            with_more if worker.has_more(run) else 0,
            run.size is not None and worker.is_last(run, run.size),
        )
        self.publish(Order(Act.BATCH, present, turn), is_whole=run.count == 1)
        return batch

    # Gradients.

    @guarded
    def _begin_average(self) -> None:
        wants = self.link.hear(Act.GRADIENT)
        present, expected = _wanting(wants, Act.GRADIENT), self.gradients.expected()
        givers = [0, *(other for other, x in wants.items() if other in present or x.has_gradient)]
        self.link.tell(Order(Act.GRADIENT, present, (expected, givers)))
        self.gradients.open(expected, len(givers), gives=True)
        self.worker.givers = len(givers)
        self._is_stale |= any(each.act == Act.BATCH for each in wants.values())

    @guarded
    def _end_average(self, is_for_job: bool = True) -> None:
        worker, own = self.worker, self.gradients.send_rest()
        wants = self.link.hear(Act.REDUCE)
        _require(wants, Act.REDUCE)
        reports, samples = zip(*(each.value for each in wants.values()))
        worker.figures.samples += sum(samples)
        report = combine([own, *reports])
        has_mean = is_for_job and worker.averages and worker.session.workers > 1
        self.link.tell(Order(Act.REDUCE, list(wants), (report, has_mean)))
        self.gradients.finish(report)
        if is_for_job:
            worker.average()
            self.gradients.note_averaged()
        if has_mean:
            self.publish(Order(Act.MEAN, list(self.link.hear(Act.MEAN))))

    # Steps.

    def _order_closure(self, is_wanted: bool, stepped: Sequence[torch.Tensor] = ()) -> None:
        wants = self.link.hear(Act.CLOSURE)
        _require(wants, Act.CLOSURE, Act.BATCH, Act.EXIT)
        self.publish(Order(Act.CLOSURE, _wanting(wants, Act.CLOSURE), is_wanted), stepped=stepped)

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        self._closures = None if closure is None else 0
        if closure is None:
            if not self.gradients.take_for_step(parameters_of(optimizer)):
                self._begin_average()
                self._end_average()
            return None

        def on_all_members() -> Any:
            assert self._closures is not None
            self._order_closure(True, parameters_of(optimizer) if self._closures else ())
            self._closures += 1
            return self._call(optimizer, closure)

        return on_all_members

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._closures is not None:
            self._order_closure(False)
        wants = self.link.hear(Act.STEP)
        _require(wants, Act.STEP, Act.BATCH, Act.EXIT)
        present = _wanting(wants, Act.STEP)
        for other in present:
            self.worker.compare(wants[other].value)
        self.publish(Order(Act.STEP, present), stepped=parameters_of(optimizer))
