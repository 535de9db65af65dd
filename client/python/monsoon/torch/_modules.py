"""Finds the model behind a list of parameters: an optimizer is told nothing of its buffers."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence

import torch


def _owners(parameters: Sequence[torch.Tensor]) -> list[torch.nn.Module]:
    """The outermost modules that hold any of the parameters, in the order of those."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    gc.collect()  # a module that is garbage on one rank may be gone on another
    # By type, since isinstance would wake lazy proxies.
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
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


def named_modules(
    parameters: Sequence[torch.Tensor], model: torch.nn.Module | Sequence[torch.nn.Module] | None
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module of the model once, with the prefix for its members' names."""
    if model is None:
        roots = _owners(parameters)
    else:
        roots = [model] if isinstance(model, torch.nn.Module) else list(model)
    seen: set[torch.nn.Module] = set()
    for place, root in enumerate(roots):
        for name, module in root.named_modules(seen, str(place) if place else ""):
            yield name and f"{name}.", module
