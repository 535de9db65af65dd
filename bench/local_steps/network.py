"""Hosts that are network namespaces, each with one link to a router in this process.

The router holds each packet for the time that the two links on its way would take. That needs no
privileges, and no netem in the kernel. The caller is host 0, in a namespace of its own.
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

TUNSETIFF, IFF_TUN_NO_PI = 0x400454CA, 0x1001
QUEUE_S = 0.2  # beyond which a link drops packets


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


class Lane:
    """One direction of a link."""

    def __init__(self, megabits: float) -> None:
        self._seconds_a_byte, self._free_at = 8 / (megabits * 1e6), 0.0

    def carry(self, size: int, at: float) -> float | None:
        if self._free_at > at + QUEUE_S:
            return None
        self._free_at = max(self._free_at, at) + size * self._seconds_a_byte
        return self._free_at


def route(devices: list[int], megabits: list[float], delay_s: float, stop: threading.Event) -> None:
    ups, downs = [*map(Lane, megabits)], [*map(Lane, megabits)]
    # The time, an order, whether it has yet to pass the second link, its host, and the packet.
    under_way: list[tuple[float, int, bool, int, bytes]] = []
    order = itertools.count()
    while not stop.is_set():
        wait_s = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
        for device in select.select(devices, [], [], wait_s)[0]:
            with contextlib.suppress(BlockingIOError):
                while packet := os.read(device, 2048):
                    at = ups[devices.index(device)].carry(len(packet), time.monotonic())
                    if at and packet[0] >> 4 == 4 and 0 < packet[19] <= len(devices):
                        entry = at + delay_s, next(order), True, packet[19] - 1, packet
                        heapq.heappush(under_way, entry)
        while under_way and under_way[0][0] <= time.monotonic():
            due, _, is_halfway, host, packet = heapq.heappop(under_way)
            if not is_halfway:
                os.write(devices[host], packet)
            elif at := downs[host].carry(len(packet), due):
                heapq.heappush(under_way, (at, next(order), False, host, packet))


def add_host(host: int, stack: contextlib.ExitStack) -> tuple[int, list[str]]:
    device, name = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK), f"link{host}"
    stack.callback(os.close, device)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TUN_NO_PI))
    prefix = []
    if host:
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        network = Path(f"/proc/{stack.enter_context(holder).pid}/ns/net")
        while network.readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.01)
        subprocess.run(["ip", "link", "set", name, "netns", str(holder.pid)], check=True)
        prefix = ["nsenter", f"--net={network}"]
    commands = f"address add {address(host)}/24 dev {name}\nlink set {name} up\nlink set lo up\n"
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)
    return device, prefix


@contextlib.contextmanager
def hosts(megabits: list[float], round_trip_s: float) -> Iterator[list[list[str]]]:
    """Gives the words that run a command on each."""
    with contextlib.ExitStack() as stack:
        devices, prefixes = zip(*(add_host(host, stack) for host in range(len(megabits))))
        stop = threading.Event()
        router = threading.Thread(target=route, args=([*devices], megabits, round_trip_s / 2, stop))
        router.start()
        stack.callback(router.join)
        stack.callback(stop.set)
        yield list(prefixes)
