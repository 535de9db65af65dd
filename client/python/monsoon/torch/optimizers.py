"""torch.optim's optimizers, with their state and arithmetic on the servers."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from ..errors import MonsoonError, UsageError
from ..session import Codec, Group, Method, TableMethod, _before_exit
from . import sampler as samplers
from ._link import Link, Recipe
from ._values import Parameter

Parameters = Iterable[Any]  # tensors, named tensors or groups
_UNUSED = Group(0, 0, 0, 0)


class Optimizer(torch.optim.Optimizer):
    """The base of the five. Each takes its namesake's arguments, and these keywords:

    model: the module or modules whose buffers are shared. By default, the outermost modules that
        hold any of the parameters.
    sampler: the TicketSampler that drives the job. By default, the latest that was made.
    overlap: push each gradient as soon as the backward pass has it.
    local_steps: take this many steps here, and then push the change in the weights.
    codec: "bf16" or "int8" shrinks the gradients on the wire.
    """

    param_groups: list[dict[str, Any]]
    state: dict[torch.Tensor, Any]
    _namesake: ClassVar[Any]
    _table_method: ClassVar[TableMethod]
    # GradScaler then calls step() even if it found an infinity, so the ranks stay in step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Parameters,
        *,
        model: torch.nn.Module | Sequence[torch.nn.Module] | None = None,
        sampler: samplers.TicketSampler | None = None,
        overlap: bool = False,
        local_steps: int = 1,
        codec: Codec = "f32",
        **numbers: Any,
    ) -> None:
        super().__init__(params, **numbers)
        if self.defaults.get("differentiable"):
            raise UsageError("differentiable=True cannot be used: the servers take the steps")
        if not isinstance(local_steps, int) or local_steps < 1:
            raise UsageError(f"local_steps must be a whole number from 1, not {local_steps!r}")
        self._sampler = samplers.waiting() if sampler is None else sampler
        if local_steps > 1 and (overlap or self._sampler is not None):
            other = "overlap" if overlap else "a TicketSampler"
            raise UsageError(f"local_steps cannot be used with {other}")
        self._local_steps, self._local_count = local_steps, 0
        self._overlaps, self._is_accumulating = overlap, False
        self._early_versions: dict[Parameter, int] = {}
        self._served_method: Method = "sgd" if local_steps > 1 else self._method()
        initial_state = float(self.defaults.get("initial_accumulator_value", 0))
        recipe = Recipe(
            self._served_method, self._table_method, initial_state, codec, local_steps > 1
        )
        self._model, self._recipe, self._earlier_iterations = model, recipe, 0
        self._connect()
        if local_steps == 1:
            self.state.clear()

    def _connect(self) -> None:
        link = Link(self.param_groups, self._model, self._recipe)
        link.start(None if self._sampler is None else self._sampler._iterations(link.session))
        self._link = link
        samplers.bind(self._sampler, link)
        self._hook(link.trained)
        weakref.finalize(self, link.release).atexit = False
        if self._local_steps > 1:
            _before_exit.append(functools.partial(_flush, weakref.ref(link)))

    def _method(self) -> Method:
        raise NotImplementedError

    def _numbers(self, group: Mapping[str, Any]) -> Group:
        raise NotImplementedError

    def _kept(self, group: Mapping[str, Any]) -> Sequence[str]:
        """The state that the namesake keeps for a parameter of this group."""
        raise NotImplementedError

    @property
    def iteration(self) -> int:
        """The steps that the whole job has taken. A replacement can go on from here."""
        return self._earlier_iterations + self._link.session.iteration

    def _groups(self) -> list[Group]:
        link, by_parameter = self._link, {}
        if self._served_method == "adam" and self._method() != "adam":
            raise UsageError("amsgrad cannot be turned on after the optimizer has been made")
        for group in self.param_groups:
            by_parameter.update(dict.fromkeys(group["params"], (group, self._numbers(group))))
        found = [by_parameter.get(leader) for leader in link.leaders]
        groups = [each[1] if each else _UNUSED for each in found]
        for place, module in link.tables.items():
            if each := found[place]:
                groups[place] = module.numbers(*each)
        return groups

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes the gradients, and waits for the new weights."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        link, sampler = self._link, self._sampler
        samples = 0 if sampler is None else sampler._samples_at_hand()
        is_finite = self._unscale()
        if self._local_steps > 1:
            self._step_here(is_finite)
        elif samples is None:
            pass  # the batch's ticket has gone to another task, which will learn it
        elif is_finite:
            self._check_early_gradients()
            link.step(self._groups(), samples, _as_number(loss))
        else:
            link.skip()
        if sampler is not None:
            sampler._advance()
        return loss

    def _unscale(self) -> bool:
        """Does GradScaler's part, if there is one. Returns whether the gradients are of use."""
        found_inf, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if found_inf is not None and self._overlaps:
            raise UsageError("overlap cannot be used with a GradScaler, which checks too late")
        if found_inf:
            return False
        if scale is not None:
            factor = 1 / float(scale)
            with torch.no_grad():
                for group in self.param_groups:
                    for each in group["params"]:
                        if each.grad is not None:
                            each.grad.mul_(factor)
        return True

    def _step_here(self, is_finite: bool) -> None:
        link = self._link
        link.session._work.need_ticket()
        link.send_edits()
        if is_finite:
            step = self._namesake.step
            # Without the wrapper that runs the step hooks, which ours has run.
            step = step.__wrapped__ if getattr(step, "hooked", False) else step
            scaling = {
                key: vars(self)[key] for key in ("grad_scale", "found_inf") & vars(self).keys()
            }
            self.__dict__.update(dict.fromkeys(scaling))
            try:
                step(self)
            finally:
                self.__dict__.update(scaling)
        link.accept_edits()
        self._local_count += 1
        if self._local_count % self._local_steps == 0:
            link.step_by_difference(0)

    def _hook(self, parameters: Sequence[Parameter]) -> None:
        for each in parameters:
            if self._overlaps and each.local.requires_grad:
                hook = functools.partial(_on_gradient, weakref.ref(self))
                handle = each.local.register_post_accumulate_grad_hook(hook)
                weakref.finalize(self, handle.remove)

    def _push_early(self, local: torch.Tensor) -> None:
        link = self._link
        if self._is_accumulating or local.grad is None or link.session.ticket is None:
            return
        if self._sampler is not None and self._sampler._samples_at_hand() is None:
            return
        each = link.parameters[local]
        if not link.has_pushed_early:
            self._early_versions.clear()
        if each in self._early_versions:
            raise UsageError(
                f'with overlap, the gradient of "{each.name}" has already been pushed: to '
                "accumulate, run all but the last backward pass under optimizer.no_sync()"
            )
        link.push_early(each, None if link.has_pushed_early else self._groups())
        self._early_versions[each] = local.grad._version

    def _check_early_gradients(self) -> None:
        versions, self._early_versions = self._early_versions, {}
        for each, version in versions.items():
            if each.local.grad is None or each.local.grad._version != version:
                raise UsageError(
                    f'the gradient of "{each.name}" was changed after overlap had pushed it; '
                    "clipping needs overlap=False"
                )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """With overlap, backward passes in this block only accumulate."""
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_link" not in vars(self):
            return
        link, added = self._link, self.param_groups[-1]["params"]
        try:
            is_new = [link.lacks(each) for each in added]
            if any(is_new) and (
                link.session._is_task or self._sampler is not None or link.tables or self._overlaps
            ):
                raise UsageError(
                    "a job cannot get new tensors once it has begun, and this parameter was not in "
                    "the model then. Make it before the optimizer, and name its module in model="
                )
        except UsageError:
            self.param_groups.pop()
            raise
        if any(is_new):
            self._move_to_new_job()
        else:
            link.add(added)
            self._hook([link.parameters[each] for each in added if each.numel()])

    def _move_to_new_job(self) -> None:
        """Outside a job, a private cluster can be replaced by one that has room for more."""
        self._update_state()
        self._earlier_iterations = self.iteration
        earlier = self._link
        self._connect()
        earlier.session.close()
        if self._local_steps == 1:
            self._link.loaded_state = self.state

    def state_dict(self) -> dict[str, Any]:
        """As the namesake's, which can load it. `self.state` is brought up to date too."""
        self._update_state()
        return dict(super().state_dict())

    def _update_state(self) -> None:
        if self._local_steps > 1 or self._link.loaded_state is not None:
            return
        link, remote = self._link, self._link.session.state()
        is_adagrad = self._served_method == "adagrad"  # whose state is there from the start
        self.state.clear()
        for group in self.param_groups:
            for local in group["params"]:
                each = link.parameters.get(local)
                if each is None:
                    if is_adagrad and local.numel() == 0:
                        self.state[local] = {
                            "step": _count(0),
                            "sum": torch.zeros_like(local),
                        }
                    continue
                arrays = remote[each.remote._index]
                if not (is_adagrad or each.updates or any(a.any() for a in arrays.values())):
                    continue
                steps = float(arrays.get("step", max(each.updates, 1)))
                for name in self._kept(group):
                    self.state[local][name] = (
                        _count(steps)
                        if name == "step"
                        else torch.from_numpy(arrays[name]).to(local.device, local.dtype)
                    )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The servers get the state with the next step, under the same rule as loaded weights."""
        before = self.state, self.param_groups
        super().load_state_dict(state_dict)
        if self._local_steps > 1:
            return
        for local, each in self._link.parameters.items():
            for name, values in self.state.get(local, {}).items():
                if name != "step" and torch.is_tensor(values) and values.shape != each.shape:
                    self.state, self.param_groups = before
                    raise UsageError(
                        f'the state has {name} of shape {tuple(values.shape)} for "{each.name}", '
                        f"which has the shape {tuple(each.shape)}"
                    )
        self._link.loaded_state = self.state

    def close(self) -> None:
        """Leaves the job, so that no worker waits for this one. The model keeps its weights, in
        memory of its own. Exiting does as much."""
        if self._local_steps > 1:
            _flush(weakref.ref(self._link))
        self._link.release()
        self._link.session.close()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is the namesake, with the state as it is now."""
        self._update_state()
        rebuild = vars(copyreg)["_reconstructor"]
        return rebuild, (self._namesake, object, None), self.__getstate__()


def _count(steps: float) -> torch.Tensor:
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


def _as_number(loss: object) -> float | None:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return float(loss.detach())
    return loss if isinstance(loss, float) else None


def _on_gradient(reference: weakref.ref[Optimizer], local: torch.Tensor) -> None:
    if optimizer := reference():
        optimizer._push_early(local)


def _flush(reference: weakref.ref[Link]) -> None:
    link = reference()
    if link and not link.session._handle.is_inherited:
        with contextlib.suppress(MonsoonError):
            link.flush()


class SGD(Optimizer, torch.optim.SGD):
    """torch.optim.SGD on the servers. See monsoon.torch.Optimizer for the added keywords."""

    _namesake, _table_method = torch.optim.SGD, "sgd"

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, weight_decay=weight_decay, nesterov=nesterov, **options)

    def _method(self) -> Method:
        return "momentum_sgd"  # a scheduler may turn momentum on later

    def _numbers(self, group: Mapping[str, Any]) -> Group:
        return Group(
            rate=float(group["lr"]),
            momentum=float(group["momentum"]),
            l2_decay=float(group["weight_decay"]),
            dampening=float(group["dampening"]),
            is_nesterov=group["nesterov"],
            maximizes=group["maximize"],
        )

    def _kept(self, group: Mapping[str, Any]) -> Sequence[str]:
        return ["momentum_buffer"] if group["momentum"] else []


class _AdamBase(Optimizer):
    _table_method = "adam"
    _always_decouples = False  # before PyTorch 2.6, AdamW's groups did not say so

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "betas": betas, "eps": eps}
        super().__init__(params, weight_decay=weight_decay, amsgrad=amsgrad, **options)

    def _method(self) -> Method:
        choices = {bool(group["amsgrad"]) for group in self.param_groups}
        if len(choices) > 1:
            raise UsageError("amsgrad must be the same in all the parameter groups")
        return "amsgrad" if choices.pop() else "adam"

    def _numbers(self, group: Mapping[str, Any]) -> Group:
        return Group(
            rate=float(group["lr"]),
            momentum=float(group["betas"][0]),
            square_decay=float(group["betas"][1]),
            epsilon=float(group["eps"]),
            l2_decay=float(group["weight_decay"]),
            decouples_decay=group.get("decoupled_weight_decay", self._always_decouples),
            maximizes=group["maximize"],
        )

    def _kept(self, group: Mapping[str, Any]) -> Sequence[str]:
        return ["step", "exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])


class Adam(_AdamBase, torch.optim.Adam):
    """torch.optim.Adam on the servers. See monsoon.torch.Optimizer for the added keywords."""

    _namesake = torch.optim.Adam


class AdamW(_AdamBase, torch.optim.AdamW):
    """torch.optim.AdamW on the servers. See monsoon.torch.Optimizer for the added keywords."""

    _namesake, _always_decouples = torch.optim.AdamW, True

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class Adagrad(Optimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad on the servers. See monsoon.torch.Optimizer for the added keywords."""

    _namesake, _table_method = torch.optim.Adagrad, "adagrad"

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        options["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, foreach=foreach, **options)

    def _method(self) -> Method:
        return "adagrad"

    def _numbers(self, group: Mapping[str, Any]) -> Group:
        return Group(
            rate=float(group["lr"]),
            epsilon=float(group["eps"]),
            l2_decay=float(group["weight_decay"]),
            rate_decay=float(group["lr_decay"]),
            maximizes=group["maximize"],
        )

    def _kept(self, group: Mapping[str, Any]) -> Sequence[str]:
        return ["step", "sum"]


class RMSprop(Optimizer, torch.optim.RMSprop):
    """torch.optim.RMSprop on the servers. See monsoon.torch.Optimizer for the added keywords."""

    _namesake, _table_method = torch.optim.RMSprop, "adam"

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        options |= {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        options |= {"momentum": momentum, "centered": centered, "capturable": capturable}
        options |= {"foreach": foreach, "maximize": maximize, "differentiable": differentiable}
        super().__init__(params, **options)

    def _method(self) -> Method:
        return "full_rmsprop"  # a scheduler may turn momentum on later

    def _numbers(self, group: Mapping[str, Any]) -> Group:
        return Group(
            rate=float(group["lr"]),
            momentum=float(group["momentum"]),
            square_decay=float(group["alpha"]),
            epsilon=float(group["eps"]),
            l2_decay=float(group["weight_decay"]),
            is_centered=group["centered"],
            maximizes=group["maximize"],
        )

    def _kept(self, group: Mapping[str, Any]) -> Sequence[str]:
        names = ["step", "square_avg"] + ["momentum_buffer"] * (group["momentum"] > 0)
        return names + ["grad_avg"] * bool(group["centered"])
