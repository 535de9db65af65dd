"""Moves tensors between a group's members: over NCCL if each has its own GPU, and else over Gloo.

The back ends are kept from torch.distributed's default group, since a framework that saw one would
start DistributedDataParallel as well. All members must make the same calls in the same order.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed

from ...errors import UsageError
from ...session import member, members
from .. import _cuda
from .link import lose_member

_BUCKET_BYTES = 25 << 20  # as in DDP
_BUCKETS_IN_FLIGHT = 3  # of a broadcast
_TIMEOUT = datetime.timedelta(minutes=30)


def buckets(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """The places of those that travel together, in the order in which they fill."""
    found: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for place, each in enumerate(tensors):
        key = each.device, each.dtype
        places, size = filling.pop(key, ([], 0))
        places.append(place)
        if size + each.nbytes >= _BUCKET_BYTES:
            found.append(places)
        else:
            filling[key] = places, size + each.nbytes
    return found + [places for places, _ in filling.values()]


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.detach().to_dense().reshape(-1) for each in tensors])


def unflatten(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like)]


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Gloo's threads cannot write to a tensor that was made in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        lose_member(error)


class Backends:
    def __init__(self, file: int, has_own_gpu: bool) -> None:
        if not distributed.is_available():
            raise UsageError("--processes needs a PyTorch that was built with torch.distributed")
        store = distributed.FileStore(f"/proc/self/fd/{file}", -1)
        self._nccl = None
        # On loopback, so that neither a firewall nor the host's name matters.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        try:
            self._gloo = distributed.ProcessGroupGloo(
                distributed.PrefixStore("gloo", store), member(), members(), _TIMEOUT
            )
        except RuntimeError as error:
            lose_member(error)
        if has_own_gpu and distributed.is_nccl_available():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            self._nccl = distributed.ProcessGroupNCCL(
                distributed.PrefixStore("nccl", store), member(), members(), options
            )

    def _of(self, tensor: torch.Tensor) -> Any:
        return self._nccl if tensor.is_cuda and self._nccl else self._gloo

    def begin_sum(self, flat: torch.Tensor) -> Any:
        """In place. Returns what to `wait` for."""
        return self._of(flat).allreduce([flat])

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Writes the leader's bits to the followers' tensors, without counting as a change."""
        in_flight: collections.deque[tuple[Any, torch.Tensor, list[torch.Tensor]]]
        in_flight = collections.deque()

        def finish() -> None:
            work, flat, targets = in_flight.popleft()
            wait(work)
            _cuda.copy_all(list(zip(targets, unflatten(flat, targets))) if targets else [])

        with plainly():
            for places in buckets(tensors):
                own = [tensors[place] for place in places]
                size = sum(each.numel() for each in own)
                flat = own[0].new_empty(size) if member() else flatten(own)
                work = self._of(flat).broadcast([flat.view(torch.uint8)])
                in_flight.append((work, flat, own if member() else []))
                if len(in_flight) == _BUCKETS_IN_FLIGHT:
                    finish()
            while in_flight:
                finish()
