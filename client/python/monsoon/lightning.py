"""PyTorch Lightning as a monsoon worker. One line changes:

trainer = lightning.Trainer(strategy=MonsoonStrategy())
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from ._handle import has_job
from .errors import UsageError
from .session import members, tasks
from .torch import _job, all_reduce, barrier, is_main, no_sync, prepare, rank, workers
from .torch._charts import log_results
from .torch._loader import Loader
from .torch._prepare import take_link_options
from .torch._schedules import is_scheduler
from .torch.collectives import gather_live


class _Feed:
    """Stands for Lightning's fetcher, with one batch."""

    done = False

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class MonsoonStrategy(SingleDeviceStrategy):
    """Each worker is a Trainer with one device. Steps are counted as in one process, over all the
    job's batches. After an epoch the workers have the same weights, and each validates."""

    strategy_name = "monsoon"

    def __init__(self, **options: Any) -> None:
        """It takes `prepare`'s keywords for slow links, such as local_steps."""
        _job.refuse_other_launchers()
        self._link = take_link_options(options)
        if options:
            raise UsageError(f"MonsoonStrategy has no option {next(iter(options))}")
        super().__init__()
        self._is_accumulating = self._is_at_end = self._can_reduce = self._is_behind = False
        rank_zero_only.rank = rank()

    @property
    def root_device(self) -> torch.device:
        return self.accelerator.get_parallel_devices(self.accelerator.parse_devices(1))[0]

    @property
    def is_global_zero(self) -> bool:
        return is_main()

    @property
    def is_distributed(self) -> bool:
        """Otherwise Lightning ignores sync_dist."""
        return has_job()

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        trainer._accelerator_connector.use_distributed_sampler = False  # the job deals the batches

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """What is logged with sync_dist is reduced at the end of a training epoch."""
        if not self._can_reduce or not isinstance(tensor, torch.Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        op: Any = "mean" if name == "avg" else name
        return all_reduce(tensor, op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        if workers() > 1 and self.lightning_module.trainer.training:
            raise UsageError("in a job, gather what is trained on with monsoon.torch.all_gather")
        return tensor

    def backward(self, closure_loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if _job.worker and closure_loss.numel() == 1:
            window = self.lightning_module.trainer.accumulate_grad_batches
            _job.worker.figures.set_loss(closure_loss.detach() * window)
        return super().backward(closure_loss, *arguments, **options)

    def _check(self, trainer: Any, loaders: list[Any]) -> None:
        is_sync = _job.joined().is_sync and self._link.get("local_steps", 1) == 1
        is_sync |= tasks() == 1
        periods = [
            x._every_n_train_steps for x in trainer.callbacks if isinstance(x, ModelCheckpoint)
        ]
        refusals = {
            "one DataLoader with a length to train on, and a training_step that takes a batch": (
                len(loaders) > 1
                or not isinstance(loaders[0], DataLoader)
                or trainer.num_training_batches == math.inf
                or isinstance(trainer.fit_loop._data_fetcher, _DataLoaderIterDataFetcher)
            ),
            "validation between epochs, with no val_check_interval": (
                trainer.enable_validation
                and trainer.val_check_batch != trainer.num_training_batches
            ),
            "reload_dataloaders_every_n_epochs=0": trainer.reload_dataloaders_every_n_epochs,
            "sync mode for every_n_train_steps, and a multiple of the workers": (
                workers() > 1
                and any(each and (each % workers() or not is_sync) for each in periods)
            ),
        }
        for need, is_unmet in refusals.items():
            if is_unmet:
                raise UsageError(f"MonsoonStrategy needs {need}")

    def on_train_start(self) -> None:
        super().on_train_start()
        if not has_job():
            return
        trainer = self._trainer = self.lightning_module.trainer
        loaders, loop = trainer.fit_loop._combined_loader.flattened, trainer.fit_loop.epoch_loop
        self._check(trainer, loaders)
        self._loader, configs = Loader(loaders[0]), self.lr_scheduler_configs
        prepare(
            self.lightning_module,
            *self.optimizers,
            self._loader,
            *(x.scheduler for x in configs if x.interval == "step" and is_scheduler(x.scheduler)),
            accumulation=trainer.accumulate_grad_batches,
            **self._link,
        )
        loop.run = self._run_epoch
        loop._should_accumulate = lambda: self._is_accumulating
        loop._num_ready_batches_reached = lambda: self._is_at_end
        loop._should_check_val_fx = lambda _: self._is_at_end and loop._should_check_val_epoch()

        assert _job.worker
        self._is_behind = _job.is_catching_up
        for _ in range(_job.worker.skip_finished_passes()):
            progress = trainer.fit_loop.epoch_progress
            for stage in ("ready", "started", "processed", "completed"):
                getattr(progress, f"increment_{stage}")()
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _set_steps(self, steps: int) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        loop._batches_that_stepped = steps
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
        loop.manual_optimization.optim_step_progress.total.completed = steps * len(self.optimizers)

    def _chart_epoch(self) -> None:
        """Once it is over. Asking the Trainer for its metrics would compute them unreduced."""
        metrics = self._trainer._logger_connector._callback_metrics
        log_results({name: value for name, value in metrics.items() if name != "loss"})

    def _run_epoch(self, _: object) -> None:
        trainer, worker, self._can_reduce = self._trainer, _job.worker, False
        loop, window = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        assert worker
        self._chart_epoch()
        loop.restarting = trainer.fit_loop.restarting = self._is_at_end = False
        loop.reset()
        limit = trainer.num_training_batches
        first = trainer.current_epoch * math.ceil(limit / window)
        if trainer.max_steps > 0:
            steps_each = 1 if self.lightning_module.automatic_optimization else len(self.optimizers)
            limit = min(limit, (math.ceil(trainer.max_steps / steps_each) - first) * window)
        width, count, has_trained = workers() if worker.session.is_sync else members(), 0, False
        self._loader.aim(trainer.current_epoch, 0, limit)
        with contextlib.closing(self._loader.train()) as batches:
            for batch in batches:
                assert worker.run
                turn = worker.run.batch // (window * width)
                self._set_steps(first + min((turn + 1) * width, math.ceil(limit / window)) - 1)
                index = turn * window + count
                vars(loop.batch_progress.current).update(
                    dict.fromkeys(("ready", "started", "processed", "completed"), index)
                )
                self._is_accumulating = count + 1 < window and self._loader.has_more
                count, has_trained = count + 1 if self._is_accumulating else 0, True
                with no_sync() if self._is_accumulating else contextlib.nullcontext():
                    loop.advance(_Feed(batch))
                loop.on_advance_end(None)
                if trainer.should_stop and trainer.fit_loop._can_stop_early and not count:
                    break
        self._is_accumulating, self._is_at_end = False, True
        loop.batch_progress.is_last_batch = True
        barrier()
        can_reduce, steps = self._agree(has_trained), first + math.ceil(limit / window)
        self._set_steps(steps)
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        loop.on_advance_end(None)  # which validates
        self._set_steps(steps)
        self._can_reduce = can_reduce

    def _agree(self, has_trained: bool) -> bool:
        """Gives all the workers what the callbacks of the oldest know. Returns whether all have
        trained in this epoch, and so have logged the same names."""
        trainer = self._trainer
        states = [(each.state_dict(), getattr(each, "dirpath", None)) for each in trainer.callbacks]
        said = gather_live((self._is_behind, rank(), has_trained, trainer.should_stop, states))
        for each, (state, folder) in zip(trainer.callbacks, min(said.values())[4]):
            if folder:
                each.dirpath = folder
            if state:
                each.load_state_dict(state)
        trainer.should_stop = any(each[3] for each in said.values())
        assert _job.worker
        self._is_behind &= _job.worker.was_late
        if self._is_behind and trainer.current_epoch + 1 != trainer.max_epochs:
            _job.set_catching_up(True)  # another worker has saved this epoch
        return all(each[2] for each in said.values())

    def on_train_end(self) -> None:
        super().on_train_end()
        if has_job():
            self._can_reduce = self._is_behind = False
            _job.set_catching_up(False)
            self._chart_epoch()
            self._agree(False)  # so that all know the best checkpoint, once it is written
