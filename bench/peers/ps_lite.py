"""Push-pull beside ps-lite, and what many workers, a replica and size cost.

ps-lite is a copy that the user has built, with its `include` folder and its `libps.a`. ps_lite.cpp
is compiled against that, and each work first gets a search for ps-lite's fastest settings.
"""

import json
import os
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from peers.report import Row
from peers.training import Setup

SECONDS = 0.6
WIDTH, TABLE_ROWS = 64, 1_000_000
ENCRYPTED_TCP = ("--transport=tcp",)
TRUSTED_TCP = (*ENCRYPTED_TCP, "--trusted-network")

Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    name: str
    size: int  # in bytes, or in rows if sparse
    pieces: tuple[int, ...]  # into which ps-lite's round may be cut
    is_sparse: bool = False
    is_latency: bool = False

    def flags(self) -> list[str]:
        if self.is_sparse:
            return ["sparse", f"--rows={self.size}", f"--width={WIDTH}"]
        return ["wire", f"--bytes={self.size}"]

    def figure(self, figures: Figures) -> float:
        return figures["p50_us" if self.is_latency else "gb_per_second"]


SMALL = Work("Round trip of 1 KB", 1024, (1,), is_latency=True)
LENET = Work("Push-pull of 1.7 MB", 1_724_320, (1, 2, 4, 8))
LARGE = Work("Push-pull of 100 MB", 100_000_000, (25, 100, 400))
UNCACHED = replace(LARGE, name="Push-pull of 17 MB", size=10 * LENET.size)
SPARSE = Work("10,000 sparse rows", 10_000, (1, 2, 4, 8), is_sparse=True)


@dataclass(frozen=True)
class Settings:
    pieces: int
    is_local: bool  # Unix sockets in place of TCP


def compile_driver(ps_lite: Path, folder: Path) -> Path:
    library = next(ps_lite.glob("**/libps.a"), None)
    if not library:
        raise SystemExit(f"{ps_lite} has no libps.a: build ps-lite first")
    driver, own_dependencies = folder / "ps_lite", ps_lite / "deps"
    if driver.exists():
        return driver
    command = [os.environ.get("CXX", "c++"), "-std=c++14", "-O3", "-march=native", "-pthread"]
    command += ["-isystem", str(ps_lite / "include"), f"-L{own_dependencies}/lib"]
    command += [f"-Wl,-rpath,{own_dependencies}/lib", str(Path(__file__).with_suffix(".cpp"))]
    subprocess.run([*command, library, "-lzmq", "-lprotobuf-lite", "-o", driver], check=True)
    return driver


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_peer(driver: Path, work: Work, settings: Settings, seconds: float = SECONDS) -> Figures:
    command = [str(driver), str(work.size), str(settings.pieces), str(seconds)]
    if work.is_sparse:
        command += [str(WIDTH), str(TABLE_ROWS // work.size)]
    shared = os.environ | {
        "DMLC_NUM_WORKER": "1",
        "DMLC_NUM_SERVER": "1",
        "DMLC_INTERFACE": "lo",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_LOCAL": str(int(settings.is_local)),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=2000000000"
        ":glibc.malloc.mmap_threshold=33554432",  # huge pages, and buffers that stay mapped
    }
    roles = ("scheduler", "server")
    daemons = [subprocess.Popen(command, env=shared | {"DMLC_ROLE": role}) for role in roles]
    try:
        output = subprocess.check_output(command, env=shared | {"DMLC_ROLE": "worker"}, timeout=120)
        for daemon in daemons:
            daemon.wait(10)
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()
    figures: Figures = json.loads(output)
    return figures


def fastest_settings(driver: Path, work: Work) -> tuple[Settings, Settings]:
    """Of all, and of those over TCP."""
    rates = {
        settings: run_peer(driver, work, settings, SECONDS / 2)["rounds_per_second"]
        for settings in (Settings(n, is_local) for n in work.pieces for is_local in (False, True))
    }
    ranked = sorted(rates, key=lambda settings: -rates[settings])
    return ranked[0], next(settings for settings in ranked if not settings.is_local)


def run_ours(monsoon: Path, flags: Sequence[str], seconds: float = SECONDS) -> Figures:
    command = [str(monsoon), "bench", *flags, f"--seconds={seconds}", "--repeats=1", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(result.stderr.strip())
    figures: Figures = json.loads(result.stdout)
    return figures


def new_row(work: str, against: str, unit: str) -> Row:
    return Row(work=work, against=against, unit=unit, ours=[], peer=[])


def beside_ps_lite(works: Sequence[Work], setup: Setup) -> list[Row]:
    assert setup.ps_lite
    driver, rows = compile_driver(setup.ps_lite, setup.folder), list[Row]()
    for work in works:
        unit = "µs" if work.is_latency else "GB/s"
        best, best_over_tcp = fastest_settings(driver, work)
        paths = {"one host": (), "trusted TCP": TRUSTED_TCP, "encrypted TCP": ENCRYPTED_TCP}
        if not (work.is_sparse or work.is_latency):
            paths["encrypted TCP, bf16"] = (*ENCRYPTED_TCP, "--codec=bf16")
        found = {name: new_row(f"{work.name}, {name}", "ps-lite", unit) for name in paths}
        for _ in range(setup.repeats):
            for name, flags in paths.items():
                ours = run_ours(setup.monsoon, [*work.flags(), *flags])
                found[name]["ours"].append(work.figure(ours))
                peer = run_peer(driver, work, best_over_tcp if flags else best)
                found[name]["peer"].append(work.figure(peer))
        rows += found.values()
    return rows


def beside_itself(
    setup: Setup, row: Row, work: Work, ours: Sequence[str], other: Sequence[str]
) -> Row:
    for _ in range(setup.repeats):
        for samples, flags in ((row["ours"], ours), (row["peer"], other)):
            samples.append(work.figure(run_ours(setup.monsoon, [*work.flags(), *flags])))
    return row


def scale(setup: Setup) -> list[Row]:
    rows = []
    crowd, pair = ["--workers=32", "--servers=8"], ["--workers=2", "--servers=2"]
    for work in (LENET, UNCACHED):
        row = new_row(f"{work.name}, 32 workers and 8 servers", "2 and 2", "GB/s")
        rows.append(beside_itself(setup, row, work, crowd, pair))
    time = new_row("A round of 1,000 MB", "100 MB", "ms")
    memory = new_row("Its server's peak memory", "100 MB", "MB")
    for _ in range(setup.repeats):
        for size, times, peaks in (
            (10 * LARGE.size, time["ours"], memory["ours"]),
            (LARGE.size, time["peer"], memory["peer"]),
        ):
            figures = run_ours(setup.monsoon, ["wire", f"--bytes={size}"])
            times.append(figures["p50_us"] / 1000)
            peaks.append(figures["server_peak_bytes"] / 1e6)
    return [*rows, time, memory]


def safety(setup: Setup) -> list[Row]:
    rows = []
    for name, path in (
        ("one host", ()),
        ("trusted TCP", TRUSTED_TCP),
        ("encrypted TCP", ENCRYPTED_TCP),
    ):
        row = new_row(f"{LENET.name}, two replicas, {name}", "one replica", "GB/s")
        flags = ["--servers=2", *path]
        rows.append(beside_itself(setup, row, LENET, [*flags, "--replicas=2"], flags))
    return rows
