"""Hugging Face's Accelerator as a monsoon worker. One line changes:

from monsoon.accelerate import Accelerator
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.utils import concatenate, recursively_apply, send_to_device
from torch.utils.data import DataLoader

from ._handle import has_job
from .errors import UsageError
from .torch import _job, all_gather, all_reduce, barrier, is_main, no_sync, prepare, rank, workers
from .torch._charts import log_results
from .torch._loader import Loader
from .torch._prepare import take_link_options
from .torch._schedules import is_scheduler


class _Loader(Loader):
    """As Accelerate's, it moves batches to the device, and its length is one worker's share."""

    def __init__(self, original: DataLoader, accelerator: Accelerator, device: Any) -> None:
        super().__init__(original)
        self._accelerator, self._device, self.pads = accelerator, device, True

    def _length(self) -> int:
        return -(-len(self.original) // workers())

    def set_epoch(self, epoch: int) -> None:
        for each in (self.original.sampler, self.original.dataset):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def _present(self, batch: Any) -> Any:
        self._accelerator._latest_loader = self
        return batch if self._device is None else send_to_device(batch, self._device)


def _on_main(name: str) -> Callable[..., Any]:
    theirs = getattr(accelerate.Accelerator, name)

    @functools.wraps(theirs)
    def method(*arguments: Any, **options: Any) -> Any:
        return theirs(*arguments, **options) if is_main() else None

    return method


class Accelerator(accelerate.Accelerator):
    """accelerate.Accelerator, with its arguments, and `prepare`'s for slow links, such as
    local_steps. Outside a job it is just that."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _job.refuse_other_launchers()
        self._link = take_link_options(options)
        super().__init__(*arguments, **options)
        if has_job() and (self.state.num_processes > 1 or self.split_batches):
            raise UsageError(
                "a worker is one process, which takes whole batches: use neither `accelerate "
                "launch` nor split_batches"
            )
        self._latest_loader: _Loader | None = None

    num_processes = property(lambda _: workers())
    process_index = local_process_index = property(lambda _: rank())
    is_main_process = is_local_main_process = property(lambda _: is_main())
    is_last_process = property(lambda _: rank() == workers() - 1)

    print, save, save_model = _on_main("print"), _on_main("save"), _on_main("save_model")
    save_state, init_trackers = _on_main("save_state"), _on_main("init_trackers")

    def log(self, values: dict[str, Any], *arguments: Any, **options: Any) -> None:
        log_results(values)
        if is_main():
            super().log(values, *arguments, **options)

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **options) if is_main() else None

        return guarded

    on_local_main_process = on_main_process

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        is_first = is_main()
        if not is_first:
            all_gather(None)
        yield
        if is_first:
            all_gather(None)

    local_main_process_first = main_process_first

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        if workers() > 1:
            raise UsageError(
                "split_between_processes cannot be used in a job: prepare a DataLoader"
            )
        yield inputs

    def wait_for_everyone(self) -> None:
        barrier()

    # Training.

    def prepare(self, *things: Any, device_placement: list[bool] | None = None) -> Any:
        if not has_job():
            return super().prepare(*things, device_placement=device_placement)
        moves = device_placement or [self.device_placement] * len(things)
        places = [at for at, each in enumerate(things) if not isinstance(each, DataLoader)]
        made = [
            _Loader(each, self, self.device if move else None)
            if isinstance(each, DataLoader)
            else each
            for each, move in zip(things, moves)
        ]
        joined = list(made)
        # The two that are added make it return a tuple.
        placement = device_placement and [*(moves[at] for at in places), False, False]
        wrapped = super().prepare(
            *(things[at] for at in places), None, None, device_placement=placement
        )
        for at, each in zip(places, wrapped):
            made[at] = each
        kinds = torch.nn.Module, torch.optim.Optimizer, DataLoader
        prepare(
            *(each for each in joined if isinstance(each, kinds) or is_scheduler(each)),
            accumulation=self.gradient_accumulation_steps,
            **self._link,
        )
        return made[0] if len(made) == 1 else tuple(made)

    def skip_first_batches(self, dataloader: DataLoader, num_batches: int = 0) -> DataLoader:
        if not isinstance(dataloader, _Loader):
            return super().skip_first_batches(dataloader, num_batches)
        dataloader.aim(dataloader.epoch, num_batches * workers())
        return dataloader

    def _do_sync(self) -> None:
        """A step also ends with the last batch that this worker has for it."""
        super()._do_sync()
        loader = self._latest_loader
        if loader is not None and loader.is_training and not loader.has_more:
            self.step = 0
            self.gradient_state._set_sync_gradients(True)

    def no_sync(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return no_sync()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if _job.worker and loss.numel() == 1:
            _job.worker.figures.set_loss(loss)
        super().backward(loss, **options)

    # Collectives.

    def gather(self, tensor: Any) -> Any:
        return (
            self._join(list(all_gather(tensor).values())) if has_job() else super().gather(tensor)
        )

    def _join(self, parts: list[Any]) -> Any:
        parts = [send_to_device(recursively_apply(torch.atleast_1d, x), self.device) for x in parts]
        return concatenate(parts)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Leaves out the batch that a worker has only so that all have as many."""
        if not has_job():
            return super().gather_for_metrics(input_data, use_gather_object)
        is_padding = self._latest_loader is not None and self._latest_loader.is_padding
        found = all_gather((is_padding, input_data)).values()
        parts = [each for pads, each in found if not pads]
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return [x for part in parts for x in part]
        # There is none if the worker with this turn's only batch is lost.
        return self._join(
            parts or [recursively_apply(lambda x: torch.atleast_1d(x)[:0], input_data)]
        )

    def reduce(self, tensor: Any, reduction: Any = "sum", scale: float = 1.0) -> Any:
        if not has_job():
            return super().reduce(tensor, reduction, scale)
        op: Any = "sum" if reduction == "none" else reduction
        return recursively_apply(
            lambda each: all_reduce(each, op) * (scale if scale != 1 else 1), tensor
        )

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        def pad(each: torch.Tensor) -> torch.Tensor:
            if not -each.dim() <= dim < each.dim():
                return each
            shape = list(each.shape)
            shape[dim] = all_reduce(shape[dim], "max") - shape[dim]
            filler = each.new_full(shape, pad_index)
            return torch.cat([filler, each] if pad_first else [each, filler], dim)

        return recursively_apply(pad, tensor)
