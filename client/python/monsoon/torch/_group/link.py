"""How the members of a group agree on what to do next.

In each turn, every follower says what it wants, and the leader gives all the same order. A follower
whose want that is, is present, and its script goes on. Any other only takes part in the order's
tensor operations, and says its want again. So those operations always match, even while a member
that has no batch sits a step out.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import pickle
import stat
import sys
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from ..._interrupts import guarded
from ...errors import ClusterError, MonsoonError, UsageError
from ...session import _before_exit, _before_failure, member, members
from .. import _collect, _job

if TYPE_CHECKING:
    from .team import Team

Value = TypeVar("Value")
Result = TypeVar("Result")

_KILL_S = 5  # for `monsoon group` to kill the rest of a group that has lost a member
_FAILURE_S = 30  # for the leader to hear of an exception


class Act(enum.IntEnum):
    START = enum.auto()
    LEVEL = enum.auto()  # only the leader's weights
    READ = enum.auto()  # the batches that are about to be handed out
    BATCH = enum.auto()
    GRADIENT = enum.auto()  # begin to average
    REDUCE = enum.auto()  # end that
    MEAN = enum.auto()  # the whole job's gradients
    SUM = enum.auto()  # within a step
    CLOSURE = enum.auto()
    STEP = enum.auto()
    EXIT = enum.auto()
    FAILURE = enum.auto()
    GATHER = enum.auto()
    BARRIER = enum.auto()
    EVALUATE = enum.auto()
    EVALUATED = enum.auto()
    ASIDE = enum.auto()  # as an order: do it without the leader


_COLLECTIVES = Act.GATHER, Act.BARRIER
_UNPAIRED = Act.LEVEL, Act.EVALUATE, Act.EVALUATED  # what a script may do on only some members


class Want(NamedTuple):
    act: Act
    value: Any = None
    has_gradient: bool = False  # that is in no average yet
    is_apart: bool = False  # it has evaluated without the leader, since its last batch


class Order(NamedTuple):
    act: Act
    present: Collection[int] = ()
    result: Any = None
    news: Any = None


def mismatch(other: int, want: Want, act: Act) -> UsageError:
    doings = {
        Act.BATCH: "asks for a batch",
        Act.GRADIENT: "runs a backward pass",
        Act.REDUCE: "ends a backward pass",
        Act.CLOSURE: "steps with a closure",
        Act.STEP: "steps",
        Act.EXIT: "has ended",
        Act.START: "calls prepare",
    }
    theirs, ours = (doings.get(each, "waits for the others") for each in (want.act, act))
    return UsageError(
        f"process {other} of this task {theirs} where its first process {ours}. As under DDP, all "
        "must run the same backward passes and steps. One may sit out an epoch's last step, so "
        "count with enumerate(loader) or monsoon.torch.iteration(), not across epochs"
    )


def lose_member(error: BaseException) -> NoReturn:
    """The task is to end as the lost member did, so this one waits to be killed first."""
    time.sleep(_KILL_S)
    raise ClusterError(f"another process of this task has ended too early: {error!r}") from error


def _descriptors() -> list[int]:
    numbers = [int(each) for each in os.environ.get("MONSOON_GROUP", "").split()]
    with contextlib.suppress(OSError):
        if len(numbers) > 1 and all(stat.S_ISSOCK(os.fstat(x).st_mode) for x in numbers[1:]):
            return numbers
    raise UsageError(
        "with --processes, the script needs the descriptors that MONSOON_GROUP lists, and what "
        "started it has closed them. Run it directly, or give subprocess close_fds=False"
    )


class Link:
    def __init__(self) -> None:
        self.file, *sockets = _descriptors()
        self._peers: dict[int, Connection] = dict(
            enumerate(map(Connection, sockets), start=int(member() == 0))
        )
        self._wants: dict[int, Want] = {}  # that have had no order yet
        self._is_apart = self._has_left = False
        self._pid = os.getpid()
        self.team: Team | None = None
        _before_exit.append(self._leave)
        _before_failure.append(self._fail)

    def attach(self, team: Team) -> None:
        self.team = team
        _before_exit.remove(self._leave)
        _before_exit.append(self._leave)  # after the worker's last step

    def _send(self, peers: Collection[int], message: Want | Order) -> None:
        data = _collect.dumps(message)
        try:
            for each in peers:
                self._peers[each].send_bytes(data)
        except OSError as error:
            lose_member(error)

    def _receive(self, peer: int) -> Any:
        try:
            data = self._peers[peer].recv_bytes()
        except (EOFError, OSError) as error:
            lose_member(error)
        return pickle.loads(data)

    # The leader.

    def _is_aside(self, want: Want, act: Act) -> bool:
        """A script's own counts may differ between members, and so bring one to a collective or an
        evaluation that the leader has passed. Those then have it among themselves."""
        if want.act == Act.BATCH:
            return self.team is not None and self.team.is_over(want.value)
        if want.act in _UNPAIRED:
            return want.act != act
        return want.act in _COLLECTIVES and (want.is_apart or act not in _COLLECTIVES + _UNPAIRED)

    @guarded
    def hear(self, act: Act) -> dict[int, Want]:
        """All the followers' wants, for a turn in which the leader's is `act`."""
        wants = self._wants
        while True:
            for other in self._peers:
                if other not in wants:
                    wants[other] = self._receive(other)
                if wants[other].act == Act.FAILURE and act != Act.EXIT:
                    self._share_failure(other, *wants[other].value)
            strays = {other: x for other, x in sorted(wants.items()) if self._is_aside(x, act)}
            if not strays:
                return dict(sorted(wants.items()))
            for kind in {each.act for each in strays.values()}:
                values = {other: each.value for other, each in strays.items() if each.act == kind}
                self._send(values, Order(Act.ASIDE, list(values), values))
            for other in strays:
                del wants[other]

    def tell(self, order: Order) -> None:
        assert len(self._wants) == len(self._peers)
        self._wants.clear()
        self._send(self._peers, order)

    def _share_failure(self, other: int, kind: str, text: str, had_no_batch: bool) -> NoReturn:
        if had_no_batch and _job.worker:
            _job.worker.rehearse_empty_passes(kind)
        raise ClusterError(f"its process {other} raised {kind}: {text}")

    # A follower.

    def _want(self, act: Act, value: Any) -> Want:
        has_gradient = self.team is not None and self.team.gradients.is_unsent
        return Want(act, value, has_gradient, self._is_apart)

    @guarded
    def _take_turn(self, want: Want) -> Order:
        self._send([0], want)
        order: Order = self._receive(0)
        if self.team and order.act != Act.ASIDE:
            self.team.obey(order, want)
        return order

    def follow(self, act: Act, value: Any = None) -> Order:
        """Returns the order at which it is present."""
        self._is_apart &= act not in (Act.BATCH, Act.STEP)
        while member() not in (order := self._take_turn(self._want(act, value))).present:
            if order.act == Act.EXIT:  # the leader's script has ended, so no more batches come
                self._has_left = True
                raise SystemExit(0)
        if act == Act.EVALUATE:
            self._is_apart = order.act == Act.ASIDE
        return order

    # The end.

    def _leave(self) -> None:
        if self._has_left or os.getpid() != self._pid:
            return
        self._has_left = True
        if member():
            self.follow(Act.EXIT)
        else:
            wants = self.hear(Act.EXIT)
            self.tell(Order(Act.EXIT, [other for other, x in wants.items() if x.act == Act.EXIT]))

    def _fail(self) -> None:
        """A follower leaves it to the leader to fail the job, or to have the task start again."""
        error, worker = sys.last_value, _job.worker
        if not member() or os.getpid() != self._pid:
            return
        if not isinstance(error, Exception):  # Ctrl-C, which the leader may be handling
            return self._leave()
        had_no_batch = bool(worker and worker.had_no_batch) and not isinstance(error, MonsoonError)
        failure = Want(Act.FAILURE, (type(error).__name__, str(error), had_no_batch))
        with contextlib.suppress(OSError):
            self._peers[0].send_bytes(_collect.dumps(failure))
            if self._peers[0].poll(_FAILURE_S):
                time.sleep(_KILL_S / 5)  # the leader has ended, and its ending is to count


@functools.cache
def link() -> Link:
    return Link()


@guarded
def _lead(act: Act, value: Value, lead: Callable[[dict[int, Value]], Result]) -> Result:
    own = link()
    values = {other: want.value for other, want in own.hear(act).items() if want.act == act}
    result = lead({0: pickle.loads(_collect.dumps(value)), **values})
    order = Order(act, list(values), result)
    # A sum may come in a backward pass, between the buckets of gradients.
    if own.team and act != Act.SUM:
        own.team.publish(order, is_whole=act in (Act.LEVEL, Act.BARRIER, Act.EVALUATE))
    else:
        own.tell(order)
    return result


def together(
    act: Act,
    value: Value,
    lead: Callable[[dict[int, Value]], Result],
    aside: Callable[[dict[int, Value]], Result],
) -> Result:
    """The leader calls `lead` with the present members' values, and they all get the result.
    Followers that are here without it call `aside`. Outside a group, it is only that first call."""
    if members() == 1 or (_job.worker and _job.worker.rehearsal):
        return (aside if member() else lead)({member(): value})
    if not member():
        return _lead(act, value, lead)
    order = link().follow(act, value)
    result: Result = aside(order.result) if order.act == Act.ASIDE else order.result
    return result
