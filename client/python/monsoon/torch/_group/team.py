"""What the leader and the followers do alike: they watch the script's backward passes and steps."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...session import members
from .._batches import Batches, Key
from .._gradients import BackwardEnd
from .._model import Model
from .._schedules import Numbers, optimizer_of
from .._values import checksum
from .._worker import Pass, closure_of, with_closure
from .gradients import GroupGradients
from .link import Order, Want, link
from .passes import Blocks, GroupPass
from .tensors import Backends

if TYPE_CHECKING:
    from .._worker import Worker


class Introduction(NamedTuple):
    """What a member says at the start."""

    tensors: list[tuple[Any, ...]]
    frozen: int  # the checksum of the weights that the servers do not hold
    gpus: str


class Start(NamedTuple):
    origin: bytes
    has_own_gpu: bool
    shares_frozen: bool
    steps_on_infinity: list[bool]  # for each optimizer, under a GradScaler
    latest_pass: int
    is_sync: bool  # which local steps are not, whatever the job's flags


class Status(NamedTuple):
    """What a script can ask of its worker."""

    live: list[int]
    was_late: bool
    is_catching_up: bool
    needs_batches: bool
    iteration: int
    position: int
    pass_number: int
    numbers: list[Numbers]
    schedulers: list[dict[str, Any]]


class News(NamedTuple):
    """It comes with an order, and says which of the leader's tensors are then broadcast."""

    status: Status
    weights: list[int]  # their places in Model.held
    buffers: list[int]
    gradients: bytes | None  # their kinds
    scalers: list[dict[str, Any]]


class Turn(NamedTuple):
    """The result of asking for a batch."""

    epoch: int
    place: int | None  # None at the end of the pass
    has_learned: bool
    done: int = 0  # the place before which all are learned
    with_more: int = 0  # the members below this may get another batch for the same step
    is_last: bool = False


class Buffer(NamedTuple):
    """It is looked up at each use, since a module may put a new tensor under the name."""

    module: torch.nn.Module
    key: str
    first: torch.Tensor  # on the meta device
    device: torch.device

    @property
    def local(self) -> torch.Tensor | None:
        """None while it has another shape or type, as a cache may."""
        found, first = getattr(self.module, self.key, None), self.first
        wanted = first.shape, first.dtype, self.device
        is_alike = found is not None and (found.shape, found.dtype, found.device) == wanted
        return found if is_alike else None

    @property
    def is_persistent(self) -> bool:
        return self.key not in getattr(self.module, "_non_persistent_buffers_set", ())


def _buffers(model: Model) -> list[Buffer]:
    return [
        Buffer(module, key, torch.empty_like(each, device="meta"), each.device)
        for _, module in model.modules
        for key, each in module._buffers.items()
        if each is not None and not torch.nn.parameter.is_lazy(each)
        if each.layout == torch.strided and each.numel() and not (each.is_quantized or each.is_meta)
    ]


def introduce(model: Model) -> Introduction:
    tensors = [
        (model.names[x], x.shape, x.dtype, x.device.type) for x in model.held + model.left_out
    ]
    tensors += [(x.key, x.first.shape, x.first.dtype, x.device.type) for x in _buffers(model)]
    has_gpu = any(each.is_cuda for each in model.held)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "") if has_gpu else ""
    return Introduction(tensors, checksum(model.left_out), gpus)


class Team:
    def __init__(self, worker: Worker, start: Start) -> None:
        self.worker, self.link, model = worker, link(), worker.model
        self.backends = Backends(self.link.file, start.has_own_gpu)
        self.buffers = _buffers(model)
        self.gradients = GroupGradients(
            self.backends, [each for each in model.held if each not in model.copies]
        )
        self.passes = 0  # that the script has begun
        self._depth = 0  # of steps: a subclass that calls its base's may run the hooks twice
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._backward_end = BackwardEnd(self._after_backward)

        unsaved = [getattr(x.module, x.key) for x in self.buffers if not x.is_persistent]
        self.backends.broadcast(unsaved + model.left_out * start.shares_frozen)
        for each in self.gradients.parameters:
            learns = each.requires_grad
            each.requires_grad_().register_post_accumulate_grad_hook(self._notice_gradient)
            each.requires_grad_(learns)
        for optimizer in worker.optimizers:  # these hooks go around the worker's
            handle = optimizer.register_step_pre_hook(self._enter_step)
            optimizer._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)
            optimizer.register_step_post_hook(self._leave_step)
        worker.team = self
        self.link.attach(self)

    # What the two roles do in their own ways.

    def next_batch(self, run: Pass) -> Any:
        raise NotImplementedError

    def _begin_average(self) -> None:
        raise NotImplementedError

    def _end_average(self) -> None:
        raise NotImplementedError

    def _before_step(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        """Returns the closure that the optimizer is to get."""
        raise NotImplementedError

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        raise NotImplementedError

    # The leader's part in the link's turns, and then a follower's.

    def is_over(self, passes: int) -> bool:
        """Whether the pass is, that a follower began as that one of its script's."""
        raise NotImplementedError

    def publish(self, order: Order, is_whole: bool = False) -> None:
        raise NotImplementedError

    def _announce(self, key: Key, places: Sequence[int]) -> None:
        raise NotImplementedError

    def obey(self, order: Order, want: Want) -> None:
        raise NotImplementedError

    # Hooks.

    def open_pass(
        self, number: int, batches: Batches, epoch: int, first: int, limit: int | None
    ) -> Pass:
        self.passes += 1
        blocks = Blocks(batches, first, limit, self._announce)
        places = None if limit is None else -(-(limit - first % members()) // members())
        return GroupPass(number, blocks, epoch, first // members(), places)

    def _notice_gradient(self, parameter: torch.Tensor) -> None:
        if self.worker.rehearsal:
            return
        if self.worker.is_accumulating:
            self.gradients.is_unsent = True
            return
        with self._lock:
            self._backward_end.expect()
            if not self.gradients.is_open:
                self._begin_average()
            self.gradients.notice(parameter)

    def _after_backward(self) -> None:
        if self.gradients.is_open:
            self._end_average()

    def _enter_step(
        self, optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        self._depth += 1
        if self._depth > 1 or self.worker.rehearsal:
            return None
        closure = self._before_step(optimizer, closure_of(arguments, options))
        return with_closure(closure, arguments, options)

    def _leave_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._depth -= 1
        if not (self._depth or self.worker.rehearsal):
            self._after_step(optimizer)

    def _call(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        """LBFGS goes by the loss too, so that must be the mean."""
        loss = closure()
        if not isinstance(optimizer, torch.optim.LBFGS):
            return loss
        loss = loss.detach() if torch.is_tensor(loss) else torch.tensor(loss, device="cpu")
        total, count = self.worker.sum_in_step(torch.stack([loss, torch.ones_like(loss)]))
        return total / count

    def schedulers(self) -> list[Any]:
        """With their parts, in the same order on all members."""
        worker = self.worker
        worker._find_schedules()
        found = [each.scheduler for each in worker.schedules]
        found.sort(key=lambda each: worker.optimizers.index(optimizer_of(each)))
        for each in found:
            found += vars(each).get("_schedulers", ())
        return found
