"""What a job trains: the modules, their tensors' names, and which of those the servers hold."""

from __future__ import annotations

import gc
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..session import Entry
from ._values import objection
from .embedding import TableModule

# Frozen weights up to this size cost the servers little, and may then be trained later.
_SMALL_BYTES = 4 << 20
_SAFETENSORS_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def instances(*kinds: type) -> list[Any]:
    """The script's objects of these classes."""
    # By type, since isinstance would wake lazy proxies.
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    return [each for each in objects if type(each) in wanted]


def _owners(parameters: Sequence[torch.Tensor]) -> list[torch.nn.Module]:
    """The outermost modules that hold any of the parameters, in the order of those."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    gc.collect()  # a module that is garbage on one rank may be gone on another
    modules = instances(torch.nn.Module)
    first: dict[int, int] = {}
    parents: dict[int, list[torch.nn.Module]] = {}
    for module in modules:
        for _, child in vars(module).get("_modules", {}).items():
            parents.setdefault(id(child), []).append(module)
    for module in modules:
        for _, parameter in vars(module).get("_parameters", {}).items():
            place = places.get(id(parameter))
            holders = [module]
            while place is not None and holders:
                holder = holders.pop()
                if place < first.get(id(holder), len(places)):
                    first[id(holder)] = place
                    holders += parents.get(id(holder), [])
    roots = [each for each in modules if id(each) in first and id(each) not in parents]
    return sorted(roots, key=lambda root: (first[id(root)], -len(list(root.modules()))))


def _named_modules(roots: Sequence[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module once, with the prefix for its members' names."""
    seen: set[torch.nn.Module] = set()
    for place, root in enumerate(roots):
        for name, module in root.named_modules(seen, str(place) if place else ""):
            yield name and f"{name}.", module


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _shapes(module: torch.nn.Module) -> list[torch.Size]:
    return [x.shape for x in module.parameters() if not torch.nn.parameter.is_lazy(x)]


class Model:
    """Without `roots`, it is the outermost modules that hold any of the optimizers' parameters."""

    def __init__(
        self,
        roots: Sequence[torch.nn.Module] | None,
        optimizers: Sequence[torch.optim.Optimizer],
        leaves_frozen_out: bool,
    ) -> None:
        optimized = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        self.roots = _owners(optimized) if roots is None else list(roots)
        self.modules = list(_named_modules(self.roots))
        self.names = self._names(optimizers)  # in the model's order, roughly the forward pass's
        self.tables = self._tables(optimized)
        self._keys = self._state_dict_keys()
        dense = [each for each in self.names if torch.nn.parameter.is_lazy(each) or each.numel()]

        # A frozen copy of a module that is trained, such as a running average, changes with it.
        self.copies: set[torch.Tensor] = set()
        frozen = []
        if leaves_frozen_out:
            self.copies = self._copies(set(optimized))
            frozen = [each for each in dense if not each.requires_grad and each not in self.copies]
        left_out = set(frozen) if sum(each.nbytes for each in frozen) > _SMALL_BYTES else set()
        needed = set(optimized) - set(frozen)
        self.held: list[torch.Tensor] = []
        for each in dense:
            error = objection(self.names[each], each)
            if error and each in needed:
                raise error
            if not error and each not in left_out:
                self.held.append(each)
        held = set(self.held)
        self.left_out = [each for each in frozen if each not in held and not each.is_meta]

    def _names(self, optimizers: Sequence[torch.optim.Optimizer]) -> dict[torch.Tensor, str]:
        names: dict[torch.Tensor, str] = {}
        for prefix, module in self.modules:
            for name, local in module.named_parameters(recurse=False):
                names.setdefault(local, prefix + name)
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            for place, local in enumerate(group["params"]):
                given = group["param_names"][place] if "param_names" in group else None
                names.setdefault(local, given or f"parameter {len(names)}")
        return names

    def _state_dict_keys(self) -> dict[str, tuple[torch.Tensor, list[str]]]:
        """By its name here, each tensor that a state_dict has, with all its keys there."""
        prefixes = {module: prefix for prefix, module in self.modules}
        found: dict[str, tuple[torch.Tensor, list[str]]] = {}
        earlier: set[torch.nn.Module] = set()
        for place, root in enumerate(self.roots):
            for path, module in root.named_modules(earlier, str(place) if place else "", False):
                unsaved = getattr(module, "_non_persistent_buffers_set", ())
                for key, each in (*module._parameters.items(), *module._buffers.items()):
                    if each is not None and key not in unsaved:
                        name = self.names.get(each, prefixes[module] + key)
                        found.setdefault(name, (each, []))[1].append(f"{path}.{key}".lstrip("."))
            earlier |= set(root.modules())
        return found

    def entries(self, name: str, dtype: torch.dtype = torch.float32) -> list[Entry]:
        """What `monsoon export` is to write for a tensor that the servers keep in this type."""
        if name not in self._keys or dtype not in _SAFETENSORS_TYPES:
            return []
        local, keys = self._keys[name]
        return [(key, _SAFETENSORS_TYPES[dtype], local.shape) for key in keys]

    def aliases(self, name: str) -> list[Entry]:
        """Likewise, for a tensor that it writes under that name anyway."""
        return [each for each in self.entries(name) if each[0] != name]

    def empty_entries(self) -> list[Entry]:
        return [
            entry
            for name, (each, _) in self._keys.items()
            if not (torch.nn.parameter.is_lazy(each) or each.numel() or each in self.tables)
            for entry in self.entries(name)
        ]

    def _tables(self, optimized: Sequence[torch.Tensor]) -> dict[torch.Tensor, TableModule]:
        modules = self.modules
        if strays := [x for x in optimized if not torch.nn.parameter.is_lazy(x) and not x.numel()]:
            modules = [*modules, *_named_modules(_owners(strays))]
        tables: dict[torch.Tensor, TableModule] = {}
        for _, module in modules:
            if isinstance(module, TableModule) and any(
                x in self.names for x in module.parameters()
            ):
                module._check_weight(self.names)
                if tables.setdefault(module.weight, module) is not module:
                    raise UsageError("two tables share a weight: use one layer in both places")
        for prefix, module in self.modules:
            for name, local in module.named_parameters(recurse=False):
                if tables.get(local, module) is not module:
                    raise UsageError(
                        f'"{prefix}{name}" is tied to a table, whose rows are on the servers: give '
                        "it a weight of its own, or use torch.nn.Embedding"
                    )
        return tables

    def _copies(self, optimized: set[torch.Tensor]) -> set[torch.Tensor]:
        parts = [*self.roots, *(child for root in self.roots for child in root.children())]
        trained = [
            _shapes(part)
            for part in parts
            if all(each.requires_grad and each in optimized for each in part.parameters())
        ]
        return {
            each
            for part in parts
            if optimized.isdisjoint(part.parameters()) and _shapes(part) in trained
            for each in part.parameters()
        }

    def outside_copies(self) -> list[torch.nn.Module]:
        """Modules like the job's own that are no part of it, such as a running average."""
        own = [_shapes(root) for root in self.roots]
        return [
            each
            for each in instances(torch.nn.Module)
            if "_modules" in vars(each) and _shapes(each) and _shapes(each) in own
            if not any(x in self.names or x.is_meta for x in each.parameters())
        ]

    def absence(self, local: torch.Tensor) -> UsageError:
        """For a parameter that has to learn, though the servers do not hold it."""
        if error := objection(self.names.get(local, "the new parameter"), local):
            return error
        if local in self.names:
            return UsageError(
                f'"{self.names[local]}" was frozen when prepare was called, so the servers do not '
                "hold it. To train or change it later, freeze it after that call"
            )
        return UsageError(
            "a job cannot get new tensors once it has begun, and this parameter was not in the "
            "model then. Make it earlier, and pass its module to prepare, or name it in model="
        )

    def check_apart(self) -> None:
        """The servers would step each of two parameters in one memory by itself."""
        spans = sorted(
            (str(x.device), x.data_ptr(), place) for place, x in enumerate(self.held) if x.numel()
        )
        for (device, start, one), (next_device, next_start, other) in itertools.pairwise(spans):
            first, second = self.held[one], self.held[other]
            reach = sum((size - 1) * stride for size, stride in zip(first.shape, first.stride()))
            is_near = device == next_device and next_start <= start + reach * first.itemsize
            if is_near and np.shares_memory(_outline(first), _outline(second)):
                raise UsageError(
                    f'"{self.names[first]}" and "{self.names[second]}" share memory, but the '
                    "servers would train them apart. Keep one parameter, and make the view of it "
                    "in forward()"
                )


def _outline(local: torch.Tensor) -> Any:
    """An array over the same addresses, which must never be read."""
    interface = {
        "data": (local.data_ptr(), True),
        "shape": tuple(local.shape),
        "strides": tuple(stride * local.itemsize for stride in local.stride()),
        "typestr": f"|V{local.itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
