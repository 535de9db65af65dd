"""Hugging Face's Trainer as a monsoon worker. One line changes:

from monsoon.transformers import Trainer
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from ._handle import has_job
from .errors import UsageError
from .session import members
from .torch import _job, barrier, is_main, no_sync, prepare, rank
from .torch._charts import log_results
from .torch._loader import Loader
from .torch._prepare import take_link_options
from .torch._worker import Worker
from .torch.collectives import gather_live

_FLAGS = "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop"
_ROLES = {"is_world_process_zero", "is_local_process_zero"}


class _Endless(DataLoader):
    """A loader of unknown length, begun again whenever it ends. So a step has a known place."""

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader.dataset)
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        for epoch in itertools.count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            batches = iter(self._loader)
            if (first := next(batches, None)) is None:
                raise UsageError("the training data has no batch")
            yield first
            yield from batches


@dataclasses.dataclass
class _Rounds:
    """Stands for the loader where the Trainer counts steps."""

    dataset: Any
    count: int

    def __len__(self) -> int:
        return self.count


@dataclasses.dataclass
class _Losses:
    """Of some steps, with the entries of the Trainer's log for them."""

    total: Any = 0.0
    steps: int = 0
    logs: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Trainer(transformers.Trainer):
    """transformers.Trainer, with its arguments, and `prepare`'s for slow links, such as
    local_steps. Outside a job it is just that.

    A step is a round of all the workers in sync mode, as under DDP, and one worker's in async mode.
    Each stretch of steps up to an evaluation or a save is one pass of the job. So the workers are
    together for those, with the same weights, and a replacement passes over the ones that are done.
    """

    control: Any
    state: Any
    _globalstep_last_logged: int
    _stands_in = False  # for a main worker that was lost before it had saved

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _job.refuse_other_launchers()
        self._link = take_link_options(options)
        if has_job() and not hasattr(transformers.Trainer, "_run_epoch"):
            raise UsageError(
                f"the Trainer of transformers {transformers.__version__} has another training "
                "loop than the one that monsoon knows, which is that of 5.27"
            )
        super().__init__(*arguments, **options)
        args = self.args
        if has_job() and (args.world_size > 1 or args.n_gpu > 1 or args.auto_find_batch_size):
            raise UsageError(
                "a worker is one process with one device and a fixed batch size: give each task "
                "one GPU, or as many --processes as --gpus, and use neither torchrun nor "
                "auto_find_batch_size"
            )
        self._is_behind = False  # its log and best metric lack what came before it
        self._own_steps = 0  # since its last log
        self._unshared = _Losses()  # its own, since the workers last met
        self._losses = _Losses()  # the job's
        self._wishes: set[str] = set()  # of the callbacks, for the end of the stretch

    @property
    def _width(self) -> int:
        session = _job.joined()
        is_sync = session.is_sync and self._link.get("local_steps", 1) == 1
        return (session.workers if is_sync else 1) * members()

    # One worker writes.

    def is_world_process_zero(self) -> bool:
        return is_main() and bool(super().is_world_process_zero())

    def is_local_process_zero(self) -> bool:
        return is_main() and bool(super().is_local_process_zero())

    def save_model(self, *arguments: Any, **options: Any) -> None:
        if is_main() or self._stands_in:
            super().save_model(*arguments, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if is_main() or self._stands_in:
            super()._save_checkpoint(*arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        timings = "_runtime", "_per_second", "_time"
        log_results(
            {k: v for k, v in logs.items() if k.startswith("eval_") and not k.endswith(timings)}
        )
        super().log(logs, *arguments, **options)
        if "loss" in logs and has_job():
            self._unshared.logs.append(self.state.log_history[-1])

    # Setting up.

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        if has_job() and transformers.trainer_utils.has_length(dataloader):
            dataloader = _Rounds(dataloader.dataset, -(-len(dataloader) // self._width))
        return super().set_initial_training_values(args, dataloader)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) * (self._width if has_job() else 1)

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        model, loader = super()._prepare_for_training(*arguments, **options)
        if has_job():
            plain = getattr(loader, "base_dataloader", loader)
            is_sized = transformers.trainer_utils.has_length(loader)
            self._size = len(loader) if is_sized else None
            self._loader = Loader(plain if is_sized else _Endless(plain))
            prepare(
                self.model,
                getattr(self.optimizer, "optimizer", self.optimizer),
                self._loader,
                self.lr_scheduler,
                accumulation=self.args.gradient_accumulation_steps,
                **self._link,
            )
            assert _job.worker
            self._worker: Worker = _job.worker
            self._is_behind = _job.is_catching_up
            self._schedule = self._worker.schedule_of(self.lr_scheduler)
            self._schedule.go_to(self.state.global_step)
            self._has_been_main = is_main()
            self._show_role()
        return model, loader

    def _show_role(self) -> None:
        self.state.is_world_process_zero = self.state.is_local_process_zero = is_main()
        if is_main() and not self._has_been_main:
            self._has_been_main = True
            # What a callback opens only on the main process, such as the progress bar, is missing.
            for each in self.callback_handler.callbacks:
                code = getattr(each.on_train_begin, "__code__", None)
                if code and not _ROLES.isdisjoint(code.co_names):
                    handler = copy.copy(self.callback_handler)
                    handler.callbacks = [each]
                    handler.call_event("on_train_begin", self.args, self.state, self.control)

    # Training.

    def _run_epoch(self, **given: Any) -> None:
        if not has_job():
            super()._run_epoch(**given)
            return
        args, epoch, steps = self.args, given["epoch"], given["num_update_steps_per_epoch"]
        self._given, self._first_step, self._epoch_steps = given, epoch * steps, steps
        self._step_batches = args.gradient_accumulation_steps * self._width
        self._norm = self._rate = None
        if hasattr(given["train_dataloader"], "set_epoch"):
            given["train_dataloader"].set_epoch(epoch)
        periods = [self.state.eval_steps] * (args.eval_strategy == "steps")
        periods += [self.state.save_steps] * (args.save_strategy == "steps")
        step = max(self.state.global_step, self._first_step)
        last = min(self._first_step + steps, self.state.max_steps)
        while step < last and not (
            self.control.should_epoch_stop or self.control.should_training_stop
        ):
            end = min([last, *((step // each + 1) * each for each in periods if each)])
            places = [(each - self._first_step) * self._step_batches for each in (step, end)]
            self._loader.aim(epoch, *places)
            step = end if self._train_stretch() else self.state.global_step
            self._set_step(step)
            transformers.DefaultFlowCallback().on_step_end(args, self.state, self.control)
            self._act_together()
            step = self.state.global_step
        self.control = self.callback_handler.on_epoch_end(args, self.state, self.control)
        self._act_together()

    def _set_step(self, step: int) -> None:
        self.state.global_step = step
        self.state.epoch = self._given["epoch"] + (step - self._first_step) / self._epoch_steps
        self._schedule.go_to(step)

    def _train_stretch(self) -> bool:
        """Returns False if a callback has cut it short."""
        with contextlib.closing(self._loader.train()) as batches:
            for batch in batches:
                assert self._worker.run
                step = self._first_step + self._worker.run.batch // self._step_batches
                window = [batch]
                while len(window) < self.args.gradient_accumulation_steps and self._loader.has_more:
                    window.append(next(batches))
                self._take_step(step, window)
                wishes = {name for name in _FLAGS if getattr(self.control, name)}
                if step + 1 >= self.state.max_steps:  # the stretch ends there anyway
                    wishes.discard("should_training_stop")
                self._wishes |= wishes
                vars(self.control).update(dict.fromkeys(_FLAGS, False))
                self._log_if_due()
                if wishes & {"should_epoch_stop", "should_training_stop"}:
                    return False
        return True

    def _count_items(self, window: list[Any]) -> Any:
        """In sync mode the loss is a mean over all the workers' tokens."""
        items, worker = self._get_num_items_in_batch(window, self.args.device), self._worker
        is_shared = self._width > 1 and self.args.average_tokens_across_devices
        if items is None or not is_shared:
            return items
        total, count = worker.sum_in_step(torch.stack([items, torch.ones_like(items)]).float())
        return total / count

    def _take_step(self, step: int, window: list[Any]) -> None:
        args, model, handler = self.args, self._given["model"], self.callback_handler
        self._set_step(step)
        self._show_role()
        self.control = handler.on_step_begin(args, self.state, self.control)
        items, losses = self._count_items(window), []
        self.current_gradient_accumulation_steps = len(window)
        for remaining, inputs in zip(reversed(range(len(window))), window):
            self.accelerator.gradient_state._set_sync_gradients(not remaining)
            with no_sync() if remaining else contextlib.nullcontext():
                losses.append(self.training_step(model, inputs, items))
            self.current_flos += float(self.floating_point_ops(inputs))
            self._track_num_input_tokens(inputs)
            if remaining:
                self.control = handler.on_substep_end(args, self.state, self.control)
        loss = torch.stack(losses).sum()
        self._worker.figures.set_loss(loss)
        if loss.isfinite() or not args.logging_nan_inf_filter:
            self._tr_loss += loss
            self._own_steps += 1
            self._unshared.total += loss.detach()
            self._unshared.steps += 1
        norm = self._clip_grad_norm(model) if args.max_grad_norm > 0 else None
        self._norm = self._get_grad_norm(model, grad_norm=norm)
        self.control = handler.on_pre_optimizer_step(args, self.state, self.control)
        self.optimizer.step()
        self.control = handler.on_optimizer_step(args, self.state, self.control)
        self._rate = self._get_learning_rate()
        model.zero_grad()
        self._set_step(step + 1)
        self.control = handler.on_step_end(args, self.state, self.control)

    def _act(self) -> None:
        given, step = self._given, self.state.global_step
        self.control.should_log &= self._own_steps > 0 and step > self._globalstep_last_logged
        if self.control.should_log:
            # The Trainer divides by the job's steps, of which this worker has taken only some.
            self._tr_loss *= (step - self._globalstep_last_logged) / self._own_steps
            self._own_steps = 0
        self._maybe_log_save_evaluate(
            self._tr_loss,
            self._norm,
            *(given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval")),
            given["start_time"],
            learning_rate=self._rate,
        )

    def _log_if_due(self) -> None:
        """In async mode, the step at which a log is due may have been another worker's."""
        if self.args.logging_strategy == "steps":
            period, step = self.state.logging_steps, self.state.global_step
            self.control.should_log |= step // period > self._globalstep_last_logged // period
        self._act()

    def _act_together(self) -> None:
        """Evaluates and saves as the callbacks of any worker wish. Each evaluates all the data.

        A replacement may come between any two of the meetings, so it attends them all."""
        self._wishes |= {name for name in _FLAGS if getattr(self.control, name)}
        self.control.should_evaluate = self.control.should_save = False
        self._act()  # which now only logs
        step, losses = self.state.global_step, self._unshared
        losses.total = float(losses.total)
        own = self._wishes, self._is_behind, step, losses
        self._wishes, self._unshared = set(), _Losses()
        said = {} if _job.is_catching_up else gather_live(own)
        if not said or (self._worker.was_late and step < self.state.max_steps):
            for _ in range(3 if said else 0):
                gather_live(None)
            self._globalstep_last_logged = step
            return
        wishes, are_behind, steps, all_losses = zip(*said.values())
        self._set_step(max(steps))
        self._share_history(any(are_behind))
        self._show_role()
        self._take_losses(all_losses)
        for name in _FLAGS:
            setattr(self.control, name, any(name in each for each in wishes))
        saves = self.control.should_save
        self._act()
        # The main worker's word comes once its files are whole. If it is lost first, another
        # writes them.
        are_main = {k: v for k, v in gather_live(is_main()).items() if v is not None}
        is_writer = rank() == max(are_main, key=are_main.__getitem__)
        if saves and is_writer and not (are_main[rank()] or self._worker.was_late):
            self._stands_in = True
            self._save_checkpoint(self._given["model"], self._given["trial"])
            self._stands_in = False
        word = not is_writer, self.control.should_training_stop, self.state.best_model_checkpoint
        words = [each for each in gather_live(word).values() if each]
        self.control.should_training_stop = any(stops for _, stops, _ in words)
        self.state.best_model_checkpoint = min(words, key=lambda each: each[0])[2]

    def _take_losses(self, all_losses: Sequence[_Losses]) -> None:
        """In async mode a worker may have had no step for a while. Its log and its callbacks then
        get another's entry for each period that they lack."""
        self._losses.total += sum(each.total for each in all_losses)
        self._losses.steps += sum(each.steps for each in all_losses)
        state, history = self.state, self.state.log_history
        period = state.logging_steps if self.args.logging_strategy == "steps" else 1
        logged = {each["step"] // period for each in history if "loss" in each}
        for entry in sorted((x for each in all_losses for x in each.logs), key=lambda x: x["step"]):
            if entry["step"] // period not in logged:
                logged.add(entry["step"] // period)
                history.append(entry)
                then = dataclasses.replace(state, global_step=entry["step"])
                logs = {key: value for key, value in entry.items() if key != "step"}
                self.callback_handler.on_log(self.args, then, self.control, logs)
        history.sort(key=lambda each: each["step"])

    def _share_history(self, is_wanted: bool) -> None:
        """A worker that lacks it takes another's, or else that of the latest checkpoint."""
        names = "log_history", "best_metric", "best_global_step", "best_model_checkpoint"
        stoppers = [
            each
            for each in self.callback_handler.callbacks
            if isinstance(each, transformers.EarlyStoppingCallback)
        ]
        state, patience = self.state, [each.early_stopping_patience_counter for each in stoppers]
        losses = self._losses
        if self._is_behind:
            state = _last_state(self._get_output_dir(trial=self._given["trial"])) or state
            if logged := [each["loss"] for each in state.log_history if "loss" in each]:
                losses = _Losses(statistics.fmean(logged) * state.global_step, state.global_step)
        fields = {name: getattr(state, name) for name in names}
        own = self._is_behind, fields, patience, losses
        offers = [each for each in gather_live(own if is_wanted else None).values() if each]
        if self._is_behind:
            _, found, patience, self._losses = min(offers, key=lambda each: each[0])
            vars(self.state).update(found)
            for each, count in zip(stoppers, patience):
                each.early_stopping_patience_counter = count
        self._is_behind = False

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        if not has_job():
            return super()._finalize_training(*arguments, **options)
        self._tr_loss.zero_()
        mean = self._losses.total / max(self._losses.steps, 1)
        self._total_loss_scalar = mean * self.state.global_step
        best = self.state.best_model_checkpoint
        if not is_main():  # it gets the best weights from the one that has the files
            self.state.best_model_checkpoint = None
        result = super()._finalize_training(*arguments, **options)
        self.state.best_model_checkpoint = best
        barrier()
        return result


def _last_state(folder: str) -> Any:
    """That of the latest whole checkpoint, in which it is written last."""
    paths = Path(folder).glob("checkpoint-*/trainer_state.json")
    numbered = {int(n): path for path in paths if (n := path.parent.name.split("-")[-1]).isdigit()}
    return transformers.TrainerState.load_from_json(numbered[max(numbered)]) if numbered else None
