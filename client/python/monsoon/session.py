"""Training on the servers from NumPy."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import math
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from . import _library
from ._handle import Handle, choice, has_job
from ._work import Work
from .arrays import Floats, Table, Tensor, as_floats
from .errors import MonsoonError, UsageError

Method = Literal["sgd", "momentum_sgd", "adagrad", "rmsprop", "full_rmsprop", "adam", "amsgrad"]
TableMethod = Literal["sgd", "adagrad", "row_adagrad", "adam", "ftrl"]
Initializer = Literal["constant", "uniform", "normal"]
Eviction = Literal["lru", "lfu"]
Precision = Literal["f32", "bf16"]
Rule = Literal["learned", "frozen", "added", "shared", "copied", "summed"]
Codec = Literal["f32", "bf16", "int8", "int4"]
Entry = tuple[str, str, Sequence[int]]  # a name, a type as safetensors names it, and a shape

# Each method's arrays of state, by PyTorch's names.
STATE_NAMES: Mapping[str, tuple[str, ...]] = {
    "sgd": (),
    "momentum_sgd": ("momentum_buffer",),
    "adagrad": ("sum", "step"),
    "rmsprop": ("square_avg",),
    "full_rmsprop": ("square_avg", "momentum_buffer", "grad_avg"),
    "adam": ("exp_avg", "exp_avg_sq", "step"),
    "amsgrad": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"),
}


def task_rank() -> int:
    return int(os.environ.get("MONSOON_RANK", 0))


def tasks() -> int:
    return int(os.environ.get("MONSOON_WORKERS", 1))


def member() -> int:
    """This process's number within its task."""
    return int(os.environ.get("MONSOON_MEMBER", 0))


def members() -> int:
    """The job's --processes."""
    return int(os.environ.get("MONSOON_MEMBERS", 1))


def rank() -> int:
    """This process's number in the job, from 0. A replacement has that of the one it replaces."""
    return task_rank() * members() + member()


def workers() -> int:
    """How many processes the job has when it has all the tasks that it asked for."""
    return tasks() * members()


@dataclasses.dataclass(frozen=True, slots=True)
class Group:
    """One step's numbers for some tensors and tables. A method ignores those that it lacks."""

    rate: float  # PyTorch's lr; FTRL's alpha
    momentum: float = 0.9  # Adam's first beta too
    square_decay: float = 0.999  # RMSprop's alpha; Adam's second beta
    epsilon: float = 1e-8  # FTRL's beta
    l2_decay: float = 0.0  # weight_decay
    l1_decay: float = 0.0  # FTRL's
    dampening: float = 0.0
    rate_decay: float = 0.0  # Adagrad's lr_decay
    is_nesterov: bool = False
    decouples_decay: bool = False  # as in AdamW
    is_centered: bool = False
    maximizes: bool = False


_numbers = operator.attrgetter(*(field.name for field in dataclasses.fields(Group)))


def _whole(what: str, value: int, bits: int = 64) -> int:
    """ctypes would wrap a number that does not fit."""
    if not isinstance(value, (int, np.integer)) or not 0 <= value < 2**bits:
        raise UsageError(f"{what} must be a whole number from 0 to 2**{bits} - 1, not {value!r}")
    return int(value)


def _extents(shape: Sequence[int]) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * len(shape))(*shape)


class Session:
    """A task's line to the servers. Outside a job, or if `embedded`, it has a private cluster.

    Declare the tensors and tables, `start`, and then for each batch push gradients and `step`.
    A wait that takes over `timeout` seconds raises WaitTimeoutError.

    The arrays stay valid for as long as anything refers to them, even after `close`, and a private
    cluster lasts as long.
    """

    def __init__(self, *, embedded: bool = False, timeout: float | None = None) -> None:
        self._is_task = has_job() and not embedded
        self._handle = Handle(not self._is_task, timeout)
        self._work = Work(self._handle)
        self._tensors: list[Tensor] = []
        self._initial: list[Floats] = []
        self._loaders: list[Callable[[], None]] = []  # they store rows among the first weights
        self._group_count = 0
        self._methods: list[Method | None] = []
        self._state_names: list[tuple[str, ...]] = []  # for each tensor
        job = self._job()
        self.rank: int = job.rank
        self.workers: int = job.workers
        self.is_sync: bool = job.is_sync
        _open.add(self)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()

    def _job(self) -> _library.Job:
        job = _library.Job()
        self._handle.call("job", job)
        return job

    def _group(self, group: int) -> int:
        self._group_count = max(self._group_count, _whole("a group", group, 16) + 1)
        return group

    def tensor(
        self,
        name: str,
        initial: ArrayLike,
        *,
        rule: Rule = "learned",
        group: int = 0,
        method: Method | None = None,
        entries: Sequence[Entry] = (),
    ) -> Tensor:
        """Declares a tensor. Rank 0's `initial` values count, as they are when it starts.

        The rules are those of `enum monsoon_rule`; under "added", what is pushed is added to the
        weights. `method` takes the place of that given to `start`, which must keep as much state.
        `monsoon export` also writes the tensor's first bytes as each of the `entries`.
        """
        values = as_floats(f'tensor "{name}"', initial)
        if values.size == 0:
            raise UsageError(f'tensor "{name}" has no values')
        listed = [
            _library.Entry(x.encode(), kind.encode(), _extents(shape), len(shape))
            for x, kind, shape in entries
        ]
        declaration = _library.Tensor(
            name=name.encode(),
            count=values.size,
            rule=choice(_library.Rule, "running" if rule == "added" else rule),
            keep=float(rule == "added"),
            method=choice(_library.Method, method) if method else 0,
            group=self._group(group) if rule == "learned" else 0,
            shape=_extents(values.shape),
            dimension_count=values.ndim,
            entries=(_library.Entry * len(listed))(*listed),
            entry_count=len(listed),
        )
        index = ctypes.c_size_t()
        self._handle.call("declare", declaration, index)
        if rule != "frozen":
            self._work.pushable.append(index.value)
        self._tensors.append(Tensor(self._work, index.value, name, values.shape))
        self._initial.append(values)
        self._methods.append(method)
        return self._tensors[-1]

    def table(
        self,
        name: str,
        width: int,
        *,
        method: TableMethod = "sgd",
        group: int = 0,
        initializer: Initializer = "constant",
        initial_scale: float = 0.0,
        seed: int | None = None,
        initial_state: float = 0.0,
        admit_count: int = 1,
        expiry_iterations: int = 0,
        max_rows: int = 0,
        eviction: Eviction = "lru",
        precision: Precision = "f32",
    ) -> Table:
        """Declares a table. The options are those of `struct monsoon_table`, and the default seed
        comes from the name."""
        declaration = _library.Table(
            name=name.encode(),
            width=_whole("a table's width", width, 32),
            method=choice(_library.Method, method),
            group=self._group(group),
            initializer=choice(_library.Initializer, initializer),
            initial_scale=initial_scale,
            seed=0 if seed is None else _whole("a seed", seed),
            has_exact_seed=seed is not None,
            initial_state=initial_state,
            admit_count=_whole("admit_count", admit_count, 32),
            expiry_iterations=_whole("expiry_iterations", expiry_iterations),
            max_rows=_whole("max_rows", max_rows),
            eviction=choice(_library.Eviction, eviction),
            precision=choice(_library.Precision, precision),
        )
        index = ctypes.c_size_t()
        self._handle.call("declare_table", declaration, index)
        return Table(self._work, index.value, name, width)

    def start(
        self,
        method: Method = "sgd",
        *,
        iterations: int | None = None,
        codec: Codec = "f32",
        rounds_weights: bool = False,
        initial_state: float = 0.0,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> None:
        """Ends the declarations, and waits for rank 0's weights, or if late, the current ones.

        Without `iterations`, each task has its own data and stops when it likes. With them, the
        ticket must decide which batch is read: each is then learned once, whichever tasks die.
        `initial_state` is Adagrad's first sum. `tensorboard` is a folder for the job's charts.
        With `rounds_weights`, the weights may come back in the codec too; `pull` gives exact ones.
        """
        plan = _library.Plan(
            method=choice(_library.Method, method),
            codec=choice(_library.Codec, codec),
            rounds_weights=bool(rounds_weights),
            end_iteration=_whole("iterations", iterations or 0),
            has_own_data=iterations is None,
            events_folder=None if tensorboard is None else os.fsencode(tensorboard),
        )
        self._handle.call("start", plan)
        self._work.end_iteration = plan.end_iteration % _library.OPEN_END
        self._work.counts_pushes = plan.has_own_data and not self.is_sync and self.workers > 1
        methods = [each or method for each in self._methods]
        self._state_names = [STATE_NAMES[each] for each in methods]
        handle, initial, self._initial = self._handle, self._initial, []
        shapes, loaders = [tensor.shape for tensor in self._tensors], self._loaders

        # A later call comes only before any task has pushed, so the arrays still have these values.
        def load() -> None:
            for index, values in enumerate(initial):
                handle.view(handle.attempt("weights", index), values.shape)[...] = values
            for index, shape in enumerate(shapes):
                if methods[index] == "adagrad" and initial_state:
                    handle.view(handle.attempt("state", index, 0), shape).fill(initial_state)
            for loader in loaders:
                loader()

        self._work.load, self._work.is_started = load, True
        self._work.settle()
        initial.clear()

    @property
    def ticket(self) -> int | None:
        """The number of the next step, or None after the end. In sync mode it is
        `iteration * workers` plus a place in the round; in async mode, unique in the job."""
        self._work.settle()
        return self._work.ticket

    @property
    def iteration(self) -> int:
        """The job's, over all its tasks. After the end, the number that was planned."""
        self._work.settle()
        return self._work.iteration

    def tickets(self) -> Iterator[int]:
        """Yields the ticket at hand until the job ends. Step, or skip, once for each."""
        while (ticket := self.ticket) is not None:
            yield ticket

    def upcoming(self, count: int) -> list[int]:
        """A forecast of up to `count` tickets after the one at hand, for reading ahead."""
        if self.ticket is None:
            return []
        tickets, known = (ctypes.c_uint64 * min(count, 60))(), ctypes.c_size_t()
        self._handle.call("upcoming", tickets, len(tickets), known)
        return list(tickets[: known.value])

    def step(self, *groups: Group, loss: float | None = None, samples: int = 0) -> None:
        """Has the servers apply what was pushed, and waits for fresh weights.

        Give a Group for each `group` that was declared. A tensor with no push stays as it is.
        `loss` and `samples` are for the dashboard.
        """
        self._finish(self._describe(groups), loss, samples)
        self._work.settle()

    def _describe(self, groups: Sequence[Group]) -> _library.Step:
        if len(groups) < self._group_count or not all(type(each) is Group for each in groups):
            raise UsageError(f"a step needs {self._group_count} Group(s), and got {groups!r}")
        numbers = (_library.Group * len(groups))(*(_library.Group(*_numbers(g)) for g in groups))
        return _library.Step(groups=numbers, group_count=len(groups))

    def _finish(
        self, step: _library.Step, loss: float | None, samples: int, data_seconds: float = 0
    ) -> None:
        self._work.need_ticket()
        result = _library.Result(samples, math.nan if loss is None else loss, data_seconds)
        self._work.finish(step, result)

    def skip(self) -> None:
        """Ends the ticket with no gradient. It changes nothing, and counts in no round's mean."""
        self._work.skip()
        self._work.settle()

    def pull(self) -> None:
        """Fetches the weights again. In async mode they then show what others have done since."""
        self._work.settle()
        self._work.pull()

    def state(self) -> list[dict[str, Floats]]:
        """A copy of each tensor's optimizer state, by PyTorch's names. `step` is one number."""
        self._work.settle()
        if any(self._state_names):
            self._work.wait("pull_state")

        def read(tensor: Tensor, index: int, name: str) -> Floats:
            values = tensor._array("state", index)
            return np.array(values.flat[0] if name == "step" else values)

        return [
            {name: read(tensor, index, name) for index, name in enumerate(names)}
            for tensor, names in zip(self._tensors, self._state_names)
        ]

    def store(
        self, state: Sequence[Mapping[str, ArrayLike]] | None = None, *, overwrite: bool = False
    ) -> None:
        """Gives the servers what has been written to the tensors' weights, and perhaps a `state`.

        Unless told to `overwrite`, servers that have begun to train ignore it, so that a
        replacement which runs the script from the top undoes nothing.
        """
        if state is not None and len(state) != len(self._tensors):
            raise UsageError(f"the state is for {len(state)} tensors, not {len(self._tensors)}")
        if not self._work.can_store():
            return
        arrays = []
        for tensor, names, given in zip(self._tensors, self._state_names, state or ()):
            if unknown := set(given) - set(names):
                raise UsageError(f"the method has no state named {unknown.pop()!r}")
            for index, name in enumerate(names):
                what, shape = f'{name} of "{tensor.name}"', () if name == "step" else tensor.shape
                values = as_floats(what, given[name], shape) if name in given else 0
                arrays.append((tensor, index, values))
        for tensor, index, values in arrays:
            tensor._array("state", index)[...] = values
        self._work.wait("store", overwrite)

    def add(self, *tensors: Tensor) -> None:
        """Adds each tensor's `gradient` array to its weights on the servers, as it is.

        Unlike `store`, it undoes no other task's step. It is for async mode with no codec, and the
        next step or pull shows it.
        """
        indexes = sorted(each._index for each in tensors)
        if self._work.can_store():
            self._work.wait("add", (ctypes.c_size_t * len(indexes))(*indexes), len(indexes))

    def log(self, figures: Mapping[str, float]) -> None:
        """Adds up to 32 figures to the job's charts, at its present iteration."""
        names = (ctypes.c_char_p * len(figures))(*(name.encode() for name in figures))
        values = (ctypes.c_float * len(figures))(*map(float, figures.values()))
        self._handle.call("log", names, values, len(figures))

    def note(self, line: str) -> None:
        """Adds a line to the job's log."""
        self._handle.call("note", line.encode(errors="replace"))

    def save(self) -> None:
        """Asks the servers for a checkpoint, to go back to if they are lost. They write it within
        the next few steps."""
        self._handle.call("save")

    @property
    def checkpoint(self) -> int | None:
        """The iteration of the servers' latest checkpoint."""
        job = self._job()
        return int(job.checkpoint_iteration) if job.has_checkpoint else None

    def barrier(self) -> None:
        """Waits for every other live task to come here too, or leave. The weights then show all
        their steps. Gradients that were pushed for the next step are dropped."""
        self._work.barrier()

    def gather(self, data: bytes) -> dict[int, bytes]:
        """A barrier that returns each rank's `data`; together they may be 4 MB. A replacement gets
        nothing from one that the job has passed."""
        self._work.barrier(data)
        return self._work.gathered(self.workers)

    def close(self) -> None:
        """Leaves the job, so that nobody waits for this task. The model can still be read."""
        self._work.leave()


_open: weakref.WeakSet[Session] = weakref.WeakSet()
# For the layers above, which may have more to send.
_before_exit: list[Callable[[], None]] = []
_before_failure: list[Callable[[], None]] = []


def _report(error: BaseException) -> None:
    """Fails the job's attempt, with the exception as its reason."""
    reason = f"task {task_rank()} raised {type(error).__name__}: {error}".partition("\n")[0]
    for session in list(_open):
        if session._is_task and isinstance(error, Exception):
            with contextlib.suppress(MonsoonError, OSError, ValueError):
                sys.stdout.flush()  # the job's tasks are stopped at once
                session._handle.call("abort", reason.encode(errors="replace"))


@atexit.register
def _leave_at_exit() -> None:
    if error := getattr(sys, "last_value", None):
        for finish in _before_failure:
            finish()
        return _report(error)
    for finish in _before_exit:
        finish()
    for session in list(_open):
        if not session._handle.is_inherited:
            with contextlib.suppress(MonsoonError):
                session.close()
