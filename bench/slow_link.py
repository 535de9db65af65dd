#!/usr/bin/env python3
"""Trains LeNet with each codec, with its worker behind a slow link.

The two hosts are network namespaces that lead nowhere else, joined by a veth pair that tc holds to
the rate in each direction. It needs unshare, nsenter, ip and tc, and no privileges. With
--accuracy the link is left fast, and the whole schedule is trained.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import fashion
from peers.report import Row
from peers.training import Setup

CODECS = ("f32", "bf16", "int8")
NEAR, FAR = "10.77.0.1", "10.77.0.2"
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
PATIENCE_S = 30


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.01)


@contextlib.contextmanager
def running(command: Sequence[str | Path]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def join_hosts(far_pid: int, megabits: int | None) -> list[str]:
    """Returns the words that run a command on the far host."""
    network = Path(f"/proc/{far_pid}/ns/net")
    wait_until(lambda: network.readlink() != Path("/proc/self/ns/net").readlink(), "a namespace")
    far = ["nsenter", f"--net={network}"]
    subprocess.run(f"ip link add near type veth peer name far netns {far_pid}".split(), check=True)
    for prefix, device, address in (([], "near", NEAR), (far, "far", FAR)):
        commands = [f"ip address add {address}/24 dev {device}", f"ip link set {device} up"]
        commands.append("ip link set lo up")
        if megabits:
            limit = f"rate {megabits}mbit burst 64kb latency 200ms"
            commands.append(f"tc qdisc add dev {device} root tbf {limit}")
        for command in commands:
            subprocess.run([*prefix, *command.split()], check=True)
    return far


@contextlib.contextmanager
def cluster(monsoon: Path, folder: Path, megabits: int | None) -> Iterator[Path]:
    file = folder / "scheduler" / "cluster.json"
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(running(["unshare", "--net", "cat"]))
        far = join_hosts(host.pid, megabits)
        flags = [f"--state={file.parent}", f"--listen={NEAR}:0", "--trusted-network"]
        stack.enter_context(running([monsoon, "scheduler", *flags, "--node-timeout=30"]))
        wait_until(file.exists, "the scheduler")
        stack.enter_context(running([monsoon, "server", f"--cluster={file}"]))
        flags = [f"--cluster={file}", f"--state={folder / 'worker'}", "--slots=1"]
        stack.enter_context(running([*far, monsoon, "worker", *flags]))
        yield file


def train(monsoon: Path, folder: Path, file: Path, flags: Sequence[str]) -> dict[str, Any]:
    output = Path(tempfile.mkdtemp(dir=folder))
    command = [str(monsoon), "submit", f"--cluster={file}", "--wait", f"--output={output}"]
    command += [f"--solver={fashion.LENET_SOLVER}", "--transport=tcp", "--threads=1", *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(result.stderr.strip())
    summary: dict[str, Any] = json.loads((output / "summary.json").read_text())
    return summary


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    fashion.convert(arguments.monsoon, folder)
    samples: dict[str, list[float]] = {codec: [] for codec in arguments.codecs}
    megabits = None if arguments.accuracy else arguments.megabits
    with cluster(arguments.monsoon, folder, megabits) as file:
        for seed in range(1, arguments.repeats + 1):
            for codec in arguments.codecs:
                flags = [f"--codec={codec}", f"--set=random_seed={seed}"]
                if arguments.accuracy:
                    flags.append("--set=test_interval=4000")
                    summary = train(arguments.monsoon, folder, file, flags)
                    samples[codec].append(100 * summary["test"]["accuracy"])
                else:
                    flags += [f"--max-iter={arguments.iterations}", "--set=test_iter=1"]
                    summary = train(arguments.monsoon, folder, file, flags)
                    samples[codec].append(summary["samples_per_second"])
    if arguments.json:
        print(json.dumps(samples))
        return
    unit = "% right" if arguments.accuracy else " samples a second"
    for codec, values in samples.items():
        median = statistics.median(values)
        print(f"{codec}: {median:.2f}{unit} ({min(values):.2f} to {max(values):.2f})")


def gains(setup: Setup) -> list[Row]:
    """For against_peers.py, which stays outside the namespaces."""
    flags = [f"--monsoon={setup.monsoon}", f"--repeats={setup.repeats}", "--json"]
    samples = json.loads(subprocess.check_output([sys.executable, __file__, *flags]))
    return [
        Row(
            work=f"LeNet, --codec {codec}",
            unit="samples/s",
            ours=samples[codec],
            against="f32",
            peer=samples["f32"],
        )
        for codec in CODECS[1:]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=100, help="a second, in each direction")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="each has a seed of its own")
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=CODECS)
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    fashion.add_program_argument(parser)
    arguments = parser.parse_args()
    if not arguments.isolated:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv, "--isolated"])
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
