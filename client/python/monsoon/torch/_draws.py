"""The random generators that a script draws from: PyTorch's, Python's and NumPy's."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

# Only tensors, lists and numbers, so that torch.load takes it with weights_only.
State = dict[str, Any]


def seed(*key: object, generators: Sequence[torch.Generator] = ()) -> None:
    """Makes the next draws depend on the key alone."""
    number = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(number)
    random.seed(number)
    np.random.seed(number % 2**32)
    for place, generator in enumerate(generators):
        generator.manual_seed(number + 1 + place)


def capture(generators: Sequence[torch.Generator] = ()) -> State:
    version, words, gaussian = random.getstate()
    name, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [],
        "python": [version, list(words), gaussian],
        "numpy": [name, np.asarray(keys).tolist(), *rest],
        "generators": [each.get_state() for each in generators],
    }


def put(state: State, generators: Sequence[torch.Generator] = ()) -> None:
    torch.set_rng_state(state["torch"].cpu())
    for each in state["cuda"] if torch.cuda.is_available() else ():
        torch.cuda.set_rng_state(each.cpu())
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    for generator, each in zip(generators, state["generators"]):
        generator.set_state(each.cpu())


@contextlib.contextmanager
def aside(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """The script's draws go on afterwards as if the block had made none."""
    before = capture(generators)
    try:
        yield
    finally:
        put(before, generators)
