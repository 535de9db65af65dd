"""Copies between CUDA tensors and a session's arrays, which are pinned where they lie.

Tensors that are neighbours in the arrays form a bucket, which has a flat float32 mirror on the
device. The script's stream copies between the tensors and the mirror, and a side stream between the
mirror and the arrays, once for each bucket. Events order the two streams, and the host waits only
for events. When a function here returns, no copy that it began is still using the arrays, but for
`Backward.notice` and `add_gradient_arrays`, whose copies `download` completes.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..session import Session

# As under DDP. The first layers' gradients come last, with no computation left to hide their copy.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_WHOLE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_unpinned: weakref.WeakSet[Session] = weakref.WeakSet()  # those whose log says so


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _wait_for_side_stream(device: torch.device) -> None:
    _side_stream(device).record_event().synchronize()


def _scratch(size: int) -> torch.Tensor:
    """PyTorch keeps such memory for reuse, once the copies that use it are done."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def fetch(data: torch.Tensor) -> torch.Tensor:
    """A few bytes, once the script's stream has come this far."""
    host = _scratch(len(data)).copy_(data, non_blocking=True)
    torch.cuda.current_stream(data.device).record_event().synchronize()
    return host


def send(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A few bytes, in the script's stream."""
    return torch.empty_like(data, device=device).copy_(
        _scratch(len(data)).copy_(data), non_blocking=True
    )


def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """From each second tensor to the first. One kernel serves those of the same type and layout."""
    alike = collections.defaultdict(list)
    for target, source in pairs:
        if target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous():
            alike[target.device, target.dtype].append((target.data, source.detach()))
        else:
            target.data.copy_(source.detach())
    for each in alike.values():
        torch._foreach_copy_(*map(list, zip(*each)))


def differ(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """Whether each two have other bits, in the first one's type. It waits once for each device."""
    flags = collections.defaultdict(list)
    for one, other in pairs:
        whole = _WHOLE[one.itemsize]
        flags[one.device].append((one.detach().view(whole) != other.to(one).view(whole)).any())
    found = {
        device: iter(fetch(torch.stack(each).view(torch.uint8)).tolist())
        for device, each in flags.items()
    }
    return [bool(next(found[one.device])) for one, _ in pairs]


class _Area:
    """The weights or the gradients of some neighbouring tensors, with the padding between them."""

    def __init__(self, session: Session, arrays: Sequence[torch.Tensor]) -> None:
        self.offsets = [(each.data_ptr() - arrays[0].data_ptr()) // 4 for each in arrays]
        count, first = self.offsets[-1] + arrays[-1].numel(), arrays[0].numpy().reshape(-1)
        self.values = torch.from_numpy(np.lib.stride_tricks.as_strided(first, (count,), (4,)))
        self._session = session
        self.renewals: int | None = None  # the session's, when it was last pinned
        self._unpin: weakref.finalize[..., Any] | None = None

    def pin(self, device: torch.device) -> None:
        """A device keeps the pages that it has pinned, but after the loss of a server the arrays
        have new ones. That cannot happen between here and the script's next call of the library."""
        renewals = self._session._job().array_renewals
        if renewals == self.renewals:
            return
        self.renewals, runtime = renewals, torch.cuda.cudart()
        with torch.cuda.device(device):
            if self._unpin:
                _wait_for_side_stream(device)
                self._unpin()
            address = self.values.data_ptr()
            if code := int(runtime.cudaHostRegister(address, self.values.nbytes, _PORTABLE)):
                return self._go_on_unpinned(device, code)
        self._unpin = weakref.finalize(self, _unpin, runtime, self.values)
        self._unpin.atexit = False

    def _go_on_unpinned(self, device: torch.device, code: int) -> None:
        """The same copies work, through the driver's own staging memory."""
        with contextlib.suppress(RuntimeError):  # the next kernel's launch reports that error too
            torch.ones(1, device=device).add_(1)
        if self._session not in _unpinned:
            _unpinned.add(self._session)
            self._session.note(
                f"Task {self._session.rank} cannot pin memory, so its copies to and from the GPU "
                f"are slower: CUDA error {code}"
            )


def _unpin(runtime: Any, values: torch.Tensor) -> None:
    """`values` has kept the memory mapped until now."""
    runtime.cudaHostUnregister(values.data_ptr())


class Bucket:
    """Its members are numbered by their place in the areas."""

    def __init__(self, weights: _Area, gradients: _Area, shapes: dict[int, torch.Size]) -> None:
        self.weights, self.gradients, self._shapes = weights, gradients, shapes
        self._mirrors: dict[torch.device, tuple[torch.Tensor, dict[int, torch.Tensor]]] = {}
        # The members whose gradient array has what this device's mirror has, or is about to.
        self._early: dict[int, tuple[torch.device, int | None]] = {}

    def _span(self, first: int, last: int) -> tuple[int, int]:
        offsets = self.weights.offsets
        return offsets[first], offsets[last] + self._shapes[last].numel()

    def _part(self, flat: torch.Tensor, first: int, last: int) -> torch.Tensor:
        origin, (start, end) = self.weights.offsets[min(self._shapes)], self._span(first, last)
        return flat[start - origin : end - origin]

    def views(self, device: torch.device) -> dict[int, torch.Tensor]:
        if device not in self._mirrors:
            start, end = self._span(min(self._shapes), max(self._shapes))
            with torch.inference_mode(False):
                flat = torch.zeros(end - start, dtype=torch.float32, device=device)
                views = {x: self._part(flat, x, x).view(shape) for x, shape in self._shapes.items()}
            self._mirrors[device] = flat, views
        return self._mirrors[device][1]

    def _runs(
        self, area: _Area, members: Sequence[int], device: torch.device
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The host's and the device's memory of each run of neighbours. The other members' arrays
        may be in use."""
        for _, group in itertools.groupby(enumerate(sorted(members)), lambda x: x[1] - x[0]):
            run = [member for _, member in group]
            start, end = self._span(run[0], run[-1])
            yield area.values[start:end], self._part(self._mirrors[device][0], run[0], run[-1])

    def to_host(
        self, area: _Area, sources: Mapping[int, torch.Tensor], device: torch.device
    ) -> None:
        area.pin(device)
        views, side = self.views(device), _side_stream(device)
        self.forget(list(sources))
        copy_all([(views[member], each) for member, each in sources.items()])
        side.wait_event(torch.cuda.current_stream(device).record_event())
        with torch.cuda.stream(side):
            for host, mirror in self._runs(area, list(sources), device):
                host.copy_(mirror, non_blocking=True)

    def to_device(
        self, targets: Mapping[int, torch.Tensor], device: torch.device, divisor: float
    ) -> None:
        """The side stream must be behind all that the script's has done with the mirror."""
        self.weights.pin(device)
        views, side = self.views(device), _side_stream(device)
        self.forget(list(targets))
        runs = list(self._runs(self.weights, list(targets), device))
        with torch.cuda.stream(side):
            for host, mirror in runs:
                mirror.copy_(host, non_blocking=True)
        torch.cuda.current_stream(device).wait_event(side.record_event())
        for _, mirror in runs if divisor != 1 else ():
            mirror.div_(divisor)
        copy_all([(each, views[member]) for member, each in targets.items()])

    def add_on_device(self, targets: Mapping[int, torch.Tensor], device: torch.device) -> None:
        """Adds their gradient arrays to them."""
        self.gradients.pin(device)
        views, side = self.views(device), _side_stream(device)
        self.forget(list(targets))
        side.wait_event(torch.cuda.current_stream(device).record_event())
        with torch.cuda.stream(side):
            for host, mirror in self._runs(self.gradients, list(targets), device):
                mirror.copy_(host, non_blocking=True)
        torch.cuda.current_stream(device).wait_event(side.record_event())
        torch._foreach_add_([x.data for x in targets.values()], [views[at] for at in targets])

    def begin_early(self, sources: Mapping[int, torch.Tensor], device: torch.device) -> None:
        self.to_host(self.gradients, sources, device)
        self._early |= dict.fromkeys(sources, (device, self.gradients.renewals))

    def take_early(self, member: int, device: torch.device) -> bool:
        """Whether such a copy has been begun, to the pages that the array has now."""
        return self._early.pop(member, None) == (device, self.gradients.renewals)

    def forget(self, members: Sequence[int]) -> None:
        for each in members:
            self._early.pop(each, None)


class Place(NamedTuple):
    bucket: Bucket
    member: int


def places(
    session: Session, weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
) -> list[Place]:
    """For the arrays of tensors that were declared one after the other. Nothing is pinned or
    allocated until a CUDA tensor is copied."""
    areas = _Area(session, weights), _Area(session, gradients)
    groups: list[dict[int, torch.Size]] = [{}]
    room = _FIRST_BUCKET_BYTES
    for member, each in enumerate(weights):
        if room <= 0:
            groups.append({})
            room = _BUCKET_BYTES
        groups[-1][member] = each.shape
        room -= each.nbytes
    buckets = [Bucket(*areas, shapes) for shapes in groups]
    return [Place(bucket, member) for bucket, shapes in zip(buckets, groups) for member in shapes]


def _by_bucket(
    items: Sequence[tuple[Place, torch.Tensor]],
) -> dict[tuple[Bucket, torch.device], dict[int, torch.Tensor]]:
    groups: dict[tuple[Bucket, torch.device], dict[int, torch.Tensor]] = {}
    for (bucket, member), each in items:
        groups.setdefault((bucket, each.device), {})[member] = each
    return groups


def download(items: Sequence[tuple[Place, torch.Tensor]], to_gradients: bool) -> None:
    """A gradient that the backward pass has copied is copied again only if it has changed since,
    as by clipping. Its bits must show that, since a write through `.data` leaves no other trace."""
    groups = _by_bucket(items)
    if to_gradients:
        for bucket, device in groups:
            bucket.gradients.pin(device)
        early = [(at, x) for at, x in items if at.bucket.take_early(at.member, x.device)]
        changed = differ([(x, at.bucket.views(x.device)[at.member]) for at, x in early])
        for (at, each), has_changed in zip(early, changed):
            if not has_changed:
                del groups[at.bucket, each.device][at.member]
    for (bucket, device), sources in groups.items():
        if sources:
            bucket.to_host(bucket.gradients if to_gradients else bucket.weights, sources, device)
    for device in {device for _, device in groups}:
        _wait_for_side_stream(device)


def upload(items: Sequence[tuple[Place, torch.Tensor]], divisor: float) -> None:
    """While one bucket is unpacked, the next is on the bus."""
    groups = _by_bucket(items)
    devices = {device for _, device in groups}
    for bucket, device in groups:
        bucket.views(device)  # a new mirror is filled with zeros first
    for device in devices:
        _side_stream(device).wait_event(torch.cuda.current_stream(device).record_event())
    for (bucket, device), targets in groups.items():
        bucket.to_device(targets, device, divisor)
    for device in devices:
        _wait_for_side_stream(device)


def add_gradient_arrays(items: Sequence[tuple[Place, torch.Tensor]]) -> None:
    """The host does not wait: the arrays are next written by `download`, in the same stream."""
    for (bucket, device), targets in _by_bucket(items).items():
        bucket.add_on_device(targets, device)


class Backward:
    """Begins to copy each bucket's gradients as soon as a backward pass has them all."""

    def __init__(self, places: Mapping[torch.Tensor, Place]) -> None:
        self._places = places
        self._groups = _by_bucket([(place, each) for each, place in places.items()])
        self._number = -1  # of the backward pass
        self._awaited: dict[tuple[Bucket, torch.device], set[int]] = {}
        self._copying: collections.deque[tuple[Any, list[torch.Tensor]]] = collections.deque()

    def notice(self, parameter: torch.Tensor) -> None:
        """Its gradient array, and those of its neighbours, must be free."""
        if (number := torch._C._current_graph_task_id()) != self._number:
            self._number, self._awaited = number, {}
            self._copying.clear()
        bucket, member = self._places[parameter]
        key = bucket, parameter.device
        members = self._groups.get(key, {})  # none if it has moved to another device
        if key not in self._awaited:
            self._awaited[key] = {at for at, each in members.items() if each.requires_grad}
        if member not in self._awaited[key]:
            return
        self._awaited[key].remove(member)
        if self._awaited[key]:
            return
        ready = {
            at: each
            for at, each in members.items()
            if each.requires_grad and each.grad is not None and each.grad.layout is torch.strided
        }
        bucket.begin_early({at: each.grad for at, each in ready.items()}, parameter.device)
        self._copying.append((_side_stream(parameter.device).record_event(), [*ready.values()]))

    def take_arrived(self) -> list[torch.Tensor]:
        """The parameters whose gradients have come to the host since the last call."""
        arrived = []
        while self._copying and self._copying[0][0].query():
            arrived += self._copying.popleft()[1]
        return arrived
