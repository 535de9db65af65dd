"""Makes the CPU stand in for a GPU, with the rules of streams and pinning, and counts the calls.

A side stream's copies run only when something waits for them, so a missing wait gives a wrong
value. Pinning holds on to the pages that a range had then, as the driver does. All tensors count as
the device's, but for the session's arrays and pinned scratch memory.
"""

import collections
import contextlib
import ctypes
import types
from pathlib import Path
from unittest import mock

import torch
from monsoon.torch import _cuda, _values
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
# These bring a value to the host, and so wait for all that the script has queued.
BLOCKING = aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default


def arrays():
    """The address range and the file of each session's arrays."""
    lines = [x.split() for x in Path("/proc/self/maps").read_text().splitlines()]
    spans = [(x[0].split("-"), x[4]) for x in lines if "/memfd:monsoon-region" in x]
    return [(range(int(start, 16), int(end, 16)), file) for (start, end), file in spans]


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.count = gpu, collections.deque(), 0
        self.awaited = 0  # the script's stream's operations that this one is behind

    def run(self, count):
        with _disable_current_modes():
            while self.count - len(self.queue) < count:
                self.queue.popleft()()

    def record_event(self):
        count, gpu = self.count, self.gpu

        def synchronize():
            gpu.counts["event waits"] += 1
            self.run(count)

        def query():
            self.run(count)
            return True

        return types.SimpleNamespace(stream=self, count=count, synchronize=synchronize, query=query)

    def wait_event(self, event):
        if event.stream is self.gpu.main:
            self.awaited = event.count
        else:
            event.stream.run(event.count)


class Gpu(TorchDispatchMode):
    def __init__(self, refuses_pinning=False):
        super().__init__()
        self.counts, self.refuses_pinning = collections.Counter(), refuses_pinning
        self.main = self.current = Stream(self)
        self.pinned, self.scratch = {}, set()
        self.last_uses = {}  # by storage, the count of the script's stream

    def cudaHostRegister(self, address, size, flags):
        if self.refuses_pinning:
            return 2
        assert not any(address < x + n and x < address + size for x, (n, _) in self.pinned.items())
        self.pinned[address] = size, next(file for span, file in arrays() if address in span)
        self.counts["pinnings"] += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def new_scratch(self, size):
        made = torch.from_numpy(_values.np.empty(size, "u1"))
        self.scratch.add(made.data_ptr())
        self.kept.append(made)
        return made

    def __enter__(self):
        self.kept, self.patches = [], contextlib.ExitStack()
        calls = {
            "Stream": lambda _: Stream(self),
            "current_stream": lambda _: self.main,
            "stream": self.stream,
            "device": contextlib.nullcontext,
            "cudart": lambda: self,
        }
        for patch in (
            mock.patch.multiple(torch.cuda, **calls),
            mock.patch.multiple(_cuda, is_on_gpu=lambda x: x.is_cpu, _scratch=self.new_scratch),
            mock.patch.object(_values, "_is_in_host_memory", lambda _: False),
        ):
            self.patches.enter_context(patch)
        _cuda._side_stream.cache_clear()
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        if self.current is not self.main and operation is aten.copy_.default:
            return self.queue_copy(*arguments)
        self.main.count += self.current is self.main
        self.counts["stream waits"] += operation in BLOCKING
        if operation in (aten.copy_.default, aten._foreach_copy_.default, aten.div_.Tensor):
            tensors = [y for x in arguments[:2] for y in (x if isinstance(x, list) else [x])]
            tensors = [each for each in tensors if torch.is_tensor(each)]
            self.last_uses |= {x.untyped_storage().data_ptr(): self.main.count for x in tensors}
            places = [each.data_ptr() for each in tensors]
            self.counts["small copies"] += len(arguments) > 2 and bool(self.scratch & {*places})
            self.counts["host copies"] += any(
                start <= x < start + size
                for x in places
                for start, (size, _) in self.pinned.items()
            )
        return operation(*arguments, **(options or {}))

    def queue_copy(self, target, source, non_blocking=False):
        files = {
            x: file for x in (target, source) for span, file in arrays() if x.data_ptr() in span
        }
        [(host, file)] = files.items()
        mirror, start = source if host is target else target, host.data_ptr()
        assert non_blocking and target.is_contiguous() and source.is_contiguous()
        assert (target.dtype, target.shape) == (source.dtype, source.shape)
        last_use = self.last_uses.get(mirror.untyped_storage().data_ptr(), 0)
        assert self.current.awaited >= last_use, "the side stream may overtake the script's"
        assert self.refuses_pinning or any(
            x <= start and start + host.nbytes <= x + size and file == pages
            for x, (size, pages) in self.pinned.items()
        ), "the array's present pages are not pinned"
        way = "to the host" if host is target else "to the device"
        self.counts[way] += 1
        self.counts["in the backward pass"] += torch._C._current_graph_task_id() >= 0 and (
            torch._C._current_autograd_node() is not None
        )
        self.current.count += 1
        self.current.queue.append(
            lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
        )
        return target
