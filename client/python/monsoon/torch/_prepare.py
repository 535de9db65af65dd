"""monsoon.torch.prepare, which makes a script for one process into a worker."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, SequentialSampler

from .. import _library
from .._handle import choice, has_job
from ..errors import UsageError, WrongTypeError
from ..session import Codec, Session, member, members, workers
from . import _job
from ._by_hand import ByHand
from ._group.follower import Member
from ._group.leader import Leader
from ._loader import Loader
from ._local import Local
from ._model import Model, parameters_of
from ._replica import Replica
from ._schedules import is_scheduler, optimizer_of
from ._served import Served
from ._worker import LocalSteps, Options, Worker
from .embedding import TableModule

# What earlier calls have passed in a job, until one brings an optimizer.
_waiting: list[Any] = []
_hooks: list[Any] = []


def check_count(name: str, count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise UsageError(f"{name} must be a whole number from 1, not {count!r}")


def check_local_steps(local_steps: LocalSteps, codec: Codec) -> None:
    if local_steps != "auto" and not (isinstance(local_steps, int) and 1 <= local_steps < 2**20):
        raise UsageError(
            f'local_steps must be a whole number from 1, or "auto", not {local_steps!r}'
        )
    if codec == "int4" and local_steps == 1:
        raise UsageError('codec="int4" needs local_steps; without them, use "int8"')


def _check_outer_step(start_steps: int | None, rate: float, momentum: float | None) -> None:
    if start_steps is not None and not (isinstance(start_steps, int) and start_steps >= 0):
        raise UsageError(f"start_steps must be a whole number from 0, not {start_steps!r}")
    if not (isinstance(rate, (int, float)) and 0 < rate < math.inf):
        raise UsageError(f"outer_rate must be a number above 0, not {rate!r}")
    if momentum is not None and not (isinstance(momentum, (int, float)) and 0 <= momentum < 1):
        raise UsageError(f"outer_momentum must be a number from 0 to below 1, not {momentum!r}")


def take_link_options(options: dict[str, Any]) -> dict[str, Any]:
    """For the frameworks' adapters: removes and returns the keywords that they pass to prepare."""
    names = "local_steps", "start_steps", "outer_rate", "outer_momentum", "codec"
    taken = {name: options.pop(name) for name in names if name in options}
    check_local_steps(taken.get("local_steps", 1), taken.get("codec", "f32"))
    return taken


def start(
    roots: Sequence[torch.nn.Module] | None,
    optimizers: Sequence[torch.optim.Optimizer],
    options: Options,
) -> Worker:
    model = Model(roots, optimizers, leaves_frozen_out=options.is_prepared)
    is_group = members() > 1 and has_job()
    if is_group:
        _check_group(model, options)
    session = _job.claim_session()
    if is_group and member():
        session.is_sync &= options.local_steps == 1
        return Member(session, model, optimizers, options)
    worker = _make_worker(session, model, optimizers, options)
    if is_group:
        Leader(worker)
    return worker


def _check_group(model: Model, options: Options) -> None:
    if model.tables:
        raise UsageError(
            "with --processes only a task's first process reaches the servers, but a table's rows "
            "are there. Make each process a worker, as with --workers 8 --gpus 1; or use a "
            "torch.nn.Embedding that is not made a table"
        )
    if not options.is_prepared:
        raise UsageError(
            "--processes needs an optimizer of torch.optim, and the line `model, optimizer, loader "
            "= monsoon.torch.prepare(model, optimizer, loader)`"
        )


def _make_worker(
    session: Session, model: Model, optimizers: Sequence[torch.optim.Optimizer], options: Options
) -> Worker:
    if options.is_prepared:
        steps_here = session.is_sync or session.workers == 1
    else:  # these promise a float32 copy of narrower weights
        is_wide = all(each.dtype == torch.float32 for each in model.held)
        steps_here = session.is_sync and session.workers > 1 and is_wide
    if session.workers == 1 and options.is_prepared:
        if options.local_steps != 1 and options.codec == "int4":
            options.codec = "f32"
        options.local_steps = 1
    if options.local_steps != 1 and model.held:
        return Local(session, model, optimizers, options)
    steps_here &= not model.tables
    return (Replica if steps_here else Served)(session, model, optimizers, options)


def _likeness_to_training(loader: Loader) -> tuple[bool, float]:
    original = loader.original
    sampler = getattr(original.batch_sampler, "sampler", original.sampler)
    size = len(original.dataset) if isinstance(original.dataset, Sized) else float("inf")
    return not isinstance(sampler, SequentialSampler), size


def _refuse_private_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    shared = {
        x for each in _waiting if isinstance(each, torch.nn.Module) for x in each.parameters()
    }
    has_loader = any(isinstance(each, Loader) for each in _waiting)
    if (has_loader and not shared) or not shared.isdisjoint(parameters_of(optimizer)):
        raise UsageError(
            f"this {type(optimizer).__name__} was not passed to monsoon.torch.prepare, so each "
            "worker would train a model of its own"
        )


def _check(thing: Any) -> None:
    if hasattr(thing, "_namesake"):
        name = thing._namesake.__name__
        raise UsageError(f"prepare takes a torch.optim.{name} in place of monsoon.torch.{name}")
    if isinstance(thing, torch.nn.parallel.DistributedDataParallel):
        raise UsageError("prepare takes the place of DistributedDataParallel: pass it the module")
    kinds = torch.nn.Module, torch.optim.Optimizer, DataLoader
    if not (thing is None or isinstance(thing, kinds) or is_scheduler(thing)):
        raise WrongTypeError(
            "prepare takes modules, optimizers, DataLoaders and schedulers, not "
            + type(thing).__name__
        )


def _add(worker: Worker, things: Sequence[Any]) -> None:
    """To a job that has its model."""
    known = [*(module for _, module in worker.model.modules), *worker.optimizers]
    for each in things:
        if isinstance(each, (torch.nn.Module, torch.optim.Optimizer)) and each not in known:
            _job.claim_session()  # which refuses
        if isinstance(each, Loader) and each not in worker.options.loaders:
            worker.add_loader(each)
        if is_scheduler(each):
            worker.add_scheduler(each)


def prepare(
    *things: Any,
    local_steps: LocalSteps = 1,
    start_steps: int | None = None,
    outer_rate: float = 1.0,
    outer_momentum: float | None = None,
    accumulation: int | None = None,
    codec: Codec = "f32",
    tensorboard: str | os.PathLike[str] | None = None,
) -> Any:
    """Joins modules, optimizers, DataLoaders and schedulers to the job, and returns them in the
    same order. Only the loaders are new objects. Outside a job, the script trains as it did.

    local_steps: for slow links, each worker takes about this many steps by itself in a round, and
        the servers take a Nesterov step on the mean of their changes. "auto" measures the link.
    start_steps: for so many steps at the job's start, every step is a round. By default 500, or
        fewer for a short schedule or for fine-tuning.
    outer_rate, outer_momentum: of the servers' step. The default momentum grows with the workers.
    accumulation: the batches for each step, if the script accumulates gradients. Where the servers
        take the steps, they then go to one worker together. Async mode finds it by itself.
    codec: "bf16" or "int8" shrinks the gradients on the wire, and what comes back. Local steps can
        have "int4" too.
    tensorboard: a folder in which a job keeps its charts for TensorBoard.
    """
    check_local_steps(local_steps, codec)
    _check_outer_step(start_steps, outer_rate, outer_momentum)
    check_count("accumulation", 1 if accumulation is None else accumulation)
    choice(_library.Codec, codec)
    _job.refuse_other_launchers()
    for each in things:
        _check(each)
    made = [
        Loader(x) if isinstance(x, DataLoader) and not isinstance(x, Loader) else x for x in things
    ]
    result = made[0] if len(made) == 1 else tuple(made)
    if _job.worker:
        _add(_job.worker, made)
        return result

    given = list({id(each): each for each in (*_waiting, *made)}.values())
    options = Options(
        local_steps=local_steps,
        start_steps=start_steps,
        outer_rate=outer_rate,
        outer_momentum=outer_momentum,
        accumulation=accumulation,
        codec=codec,
        tensorboard=tensorboard,
    )
    if has_job() and not any(isinstance(each, torch.optim.Optimizer) for each in given):
        _wait(given, options)
    else:
        _join(given, options)
    return result


def _join(given: Sequence[Any], options: Options) -> None:
    modules = [each for each in given if isinstance(each, torch.nn.Module)]
    optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
    schedulers = [each for each in given if is_scheduler(each)]
    if optimizers and any(optimizer_of(each) not in optimizers for each in schedulers):
        raise UsageError("prepare needs the optimizer of each scheduler that it is given")
    if has_job():
        options.schedulers = schedulers
        options.loaders = [each for each in given if isinstance(each, Loader)]
        for each in options.loaders:
            each.is_main = each is max(options.loaders, key=_likeness_to_training)
        _stop_waiting()
        start(modules or None, optimizers, options)
    elif optimizers and any(isinstance(x, TableModule) for each in modules for x in each.modules()):
        start(modules, optimizers, options)


def _stop_waiting() -> None:
    _waiting.clear()
    _job.start_by_hand = None
    while _hooks:
        _hooks.pop().remove()


def _wait(given: list[Any], options: Options) -> None:
    """For an optimizer. If training begins first, the script changes the weights by hand."""
    _stop_waiting()
    _waiting.extend(given)
    modules = [each for each in given if isinstance(each, torch.nn.Module)]

    def start_by_hand() -> None:
        learning = [
            x for x in modules if x.training and any(p.requires_grad for p in x.parameters())
        ]
        if learning and torch.is_grad_enabled():
            _join([*given, ByHand(modules)], options)

    def before_forward(module: torch.nn.Module, _: object) -> None:
        if _waiting and any(module is each for each in modules):
            start_by_hand()
            if _job.worker:
                _job.worker.see_forward(module, ())

    _job.start_by_hand = start_by_hand
    _hooks.append(torch.nn.modules.module.register_module_forward_pre_hook(before_forward))
    if workers() > 1:
        _hooks.append(register_optimizer_step_pre_hook(_refuse_private_step))


def no_sync() -> contextlib.AbstractContextManager[None]:
    """In sync mode, backward passes in this block only accumulate, as under DDP's no_sync."""
    return _job.worker.no_sync() if _job.worker else contextlib.nullcontext()
