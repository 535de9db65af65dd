"""Keeps a model and the servers' copy of it in step. It knows no optimizer's numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _library
from .._interrupts import guarded
from ..errors import UsageError
from ..session import STATE_NAMES, Codec, Group, Method, TableMethod
from . import _job, _modules
from ._values import Buffer, Buffers, Parameter, as_array, download, objection, upload
from .embedding import TableModule

# Finding a write through `.data` costs a pass over the weights. A script that clamps or masks them
# that way does so at every step, so the search ends if so many steps have shown none.
_WATCHED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Recipe:
    method: Method
    table_method: TableMethod  # for tables that name none
    initial_state: float
    codec: Codec
    is_local: bool  # the parameters are trained here, and the arrays keep what they began from


class Link:
    """Groups are numbered as the optimizer's first ones. Then comes one for each table, and one for
    each parameter of the model that the optimizer lacks, in case it is added later."""

    def __init__(
        self,
        groups: Sequence[Mapping[str, Any]],
        model: torch.nn.Module | Sequence[torch.nn.Module] | None,
        recipe: Recipe,
    ) -> None:
        self._recipe = recipe
        self.has_stepped = False
        self._steps, self._has_quiet_edits = 0, False
        self.loaded_state: Mapping[torch.Tensor, Mapping[str, Any]] | None = None
        self._early: _library.Step | None = None
        places = {each: place for place, group in enumerate(groups) for each in group["params"]}
        modules = list(_modules.named_modules(list(places), model))
        names = _names(groups, modules)
        tables = {each.weight: each for _, each in modules if isinstance(each, TableModule)}
        for local in places:
            if error := objection(names[local], local):
                raise error
            if local.numel() == 0 and local not in tables and model is not None:
                tables |= _tables_holding(local)
        if recipe.is_local and tables:
            raise UsageError("local_steps cannot be used with an Embedding, whose rows are remote")
        self.session = _job.claim_session(self.barrier)

        # For each group of a step, a parameter whose group in the optimizer has its numbers.
        self.leaders: list[torch.Tensor | None] = [
            next(iter(group["params"]), None) for group in groups
        ]
        self.parameters: dict[torch.Tensor, Parameter] = {}
        self.tables: dict[int, TableModule] = {}  # by group
        self._names = names
        for local, name in names.items():
            if local in tables:
                if local in places or not tables[local].is_attached:
                    self.tables[len(self.leaders)] = tables[local]
                    self.leaders.append(local)
            elif local in places and local.numel():
                self.parameters[local] = Parameter(self.session, name, local, places[local], True)
            elif not objection(name, local) and local.numel():
                group = len(self.leaders)
                self.parameters[local] = Parameter(self.session, name, local, group, False)
                self.leaders.append(local)
        self._buffers = Buffers(
            [
                Buffer(self.session, prefix, module, key)
                for prefix, module in modules
                for key in Buffer.keys(module)
            ]
        )
        self._trained_tables = [each for each in self.tables.values() if each.weight in places]
        self.trained = [each for each in self.parameters.values() if each.is_trained]

    def start(self, iterations: int | None) -> None:
        recipe, session = self._recipe, self.session
        declared = [
            (
                module,
                module.declare(
                    session,
                    self._names[module.weight].removesuffix(".weight"),
                    group,
                    recipe.table_method,
                    recipe.initial_state,
                ),
            )
            for group, module in self.tables.items()
        ]
        session.start(
            recipe.method,
            iterations=iterations,
            codec=recipe.codec,
            initial_state=recipe.initial_state,
        )
        for module, table in declared:
            module.attach(session, table)
        for each in (*self.parameters.values(), *self._buffers.all):
            each.bind()
        self._buffers.changed()
        self._buffers.refresh()
        self._take(list(self.parameters.values()))

    def _take(self, parameters: Sequence[Parameter]) -> None:
        """Gives the model the servers' values, whatever has become of its tensors."""
        for each in parameters:
            if each.is_trained and not self._recipe.is_local:
                each.move_in()
        upload([(each, each.local) for each in parameters if not each.is_in_place])
        for each in parameters:
            each.mark()
            each.watch_closely(self._is_watched)

    @property
    def _is_watched(self) -> bool:
        if self._recipe.is_local:  # any write then travels with the difference
            return not self.has_stepped
        return self._steps <= _WATCHED_STEPS or self._has_quiet_edits

    def refresh(self) -> None:
        """After the servers have written new weights."""
        upload([(each, each.local) for each in self.trained if not each.is_in_place])
        if self._is_watched:
            for each in self.trained:
                each.watch_closely(True)

    def lacks(self, local: torch.Tensor) -> bool:
        if error := objection(self._names.get(local, "the new parameter"), local):
            raise error
        return local not in self.parameters and local.numel() > 0

    def add(self, locals_: Sequence[torch.Tensor]) -> None:
        added = [self.parameters[each] for each in locals_ if each in self.parameters]
        for each in added:
            each.is_trained = True
        self.trained += added
        self._trained_tables += [x for x in self.tables.values() if x.weight in set(locals_)]
        self._take([each for each in added if not each.was_edited()])

    @guarded
    def send_edits(self) -> None:
        """Gives the servers what the script has written to the model, as by load_state_dict.

        Before this rank's first step that counts only if the job has not begun to train: the
        script may be a replacement's, which loads the checkpoint that the job began from.
        """
        if self.session.ticket is None or self._early:
            return
        watched = self.trained if self.has_stepped else self.parameters.values()
        edited = [each for each in watched if each.was_edited()]
        if self.has_stepped and any(each.is_marked for each in edited):
            self._has_quiet_edits = True
        if not edited and self.loaded_state is None:
            return
        download([(each, each.weights, each.local) for each in edited])
        buffers = self._buffers.changed()
        for buffer in buffers:
            buffer.weights.copy_(buffer.gradient)
        self._look_away()
        self.session.store(self._state_to_store(), overwrite=self.has_stepped)
        self.loaded_state = None
        self._take(edited)
        self.refresh()
        self._buffers.refresh()

    def _state_to_store(self) -> list[dict[str, Any]] | None:
        if self.loaded_state is None:
            return None
        names, state = STATE_NAMES[self._recipe.method], []
        for local, each in self.parameters.items():
            given = self.loaded_state.get(local, {})
            each.updates = int(given.get("step", bool(given)))
            if self._recipe.initial_state and not given:
                given = {"sum": torch.full_like(each.weights, self._recipe.initial_state)}
            present = [name for name in names if given.get(name) is not None]
            state.append({name: as_array(given[name]) for name in present})
        return state + [{}] * len(self._buffers.all)

    def push_early(self, each: Parameter, groups: Sequence[Group] | None) -> None:
        """During the backward pass. `groups` are needed for a ticket's first push."""
        if self._early is None:
            self.session._work.need_ticket()
            self.send_edits()
            self._early = self.session._describe(groups or ())
        download([(each, each.gradient, each.local.grad)])
        self.session._work.send(each.remote._index, self._early)

    @property
    def has_pushed_early(self) -> bool:
        return self._early is not None

    @guarded
    def step(self, groups: Sequence[Group], samples: int, loss: float | None) -> None:
        self.send_edits()
        sent = self.session._work.sent
        learning = [each for each in self.trained if each.local.grad is not None]
        late = [each for each in learning if each.remote._index not in sent]
        download([(each, each.gradient, each.local.grad) for each in late])
        for module in self._trained_tables:
            module.push(self.session)
        self._finish(late, groups, samples, loss)
        for each in learning:
            # So that autograd refuses a graph that was built on the old values, as it would.
            torch.autograd.graph.increment_version(each.local)
            each.mark()
            each.updates += 1

    @guarded
    def step_by_difference(self, samples: int) -> None:
        download([(each, each.gradient, each.local) for each in self.trained])
        for each in self.trained:
            torch.sub(each.weights, each.gradient, out=each.gradient)
        self._finish(self.trained, [Group(rate=1)] * len(self.leaders), samples, None)
        self.accept_edits()

    def accept_edits(self) -> None:
        """What has been written to the parameters is training, and will go with the difference."""
        self._begin()
        for each in self.trained:
            each.mark()

    def _begin(self) -> None:
        if not self.has_stepped:
            self._look_away()
            self.has_stepped = True

    def _look_away(self) -> None:
        """Before the servers write, so that after Ctrl-C their weights are not taken for edits."""
        if self._is_watched:
            for each in self.trained:
                each.watch_closely(False)

    def _finish(
        self, ready: Sequence[Parameter], groups: Sequence[Group], samples: int, loss: float | None
    ) -> None:
        session = self.session
        session._work.need_ticket()
        session._work.ready.update(
            each.remote._index for each in (*ready, *self._buffers.changed())
        )
        step, self._early = self._early or session._describe(groups), None
        self._begin()
        self._look_away()
        self._steps += 1
        session._finish(step, loss, samples)
        for module in self._trained_tables:
            module.renew_prefetches()
        session._work.settle()
        self.refresh()
        self._buffers.refresh()

    def skip(self) -> None:
        """Gives the ticket no gradient. Changes to the buffers go with the next one."""
        self.send_edits()
        self._look_away()
        self.session.skip()
        if not (self._recipe.is_local and self.has_stepped):
            self.refresh()

    def barrier(self) -> None:
        if self._recipe.is_local and self.has_stepped and self.session.ticket is not None:
            self.flush()
        self.send_edits()
        self._look_away()
        self.session.barrier()
        if not self.session._work.has_left:
            self._buffers.changed()
            self._buffers.refresh()
            self.refresh()
            if not self.has_stepped:
                self._take(list(self.parameters.values()))

    def flush(self) -> None:
        """Sends the local steps that the servers lack."""
        if any(
            not torch.equal(each.weights.to(each.local), each.local.detach())
            for each in self.trained
        ):
            self.step_by_difference(0)

    def release(self) -> None:
        """Gives the parameters memory of their own again."""
        if not self.session._handle.is_inherited:
            for each in self.trained:
                each.move_out()


def _names(
    groups: Sequence[Mapping[str, Any]], modules: Sequence[tuple[str, torch.nn.Module]]
) -> dict[torch.Tensor, str]:
    """Every parameter once, in the model's order, which is roughly that of the forward pass."""
    names: dict[torch.Tensor, str] = {}
    for prefix, module in modules:
        for name, local in module.named_parameters(recurse=False):
            names.setdefault(local, prefix + name)
    for group in groups:
        for place, local in enumerate(group["params"]):
            given = group["param_names"][place] if "param_names" in group else None
            names.setdefault(local, given or f"parameter {len(names)}")
    return names


def _tables_holding(local: torch.Tensor) -> dict[torch.Tensor, TableModule]:
    """For an Embedding that the optimizer trains, but that `model=` has left out."""
    for _, module in _modules.named_modules([local], None):
        if isinstance(module, TableModule) and module.weight is local:
            return {local: module}
    return {}
