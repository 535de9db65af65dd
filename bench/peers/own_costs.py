"""monsoon against itself, for against_peers.py: the servers' cost, growth, start-up and rest."""

import contextlib
import gzip
import json
import re
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import fashion

from peers.report import Row
from peers.training import NETS, RANKS, Setup, path_of

GROWTH = 10
SMALL_DATA_RECORDS = 5952  # whole batches, so that the steps too grow tenfold
SETTLE_S, REST_S = 2, 5


def overhead(net: str, setup: Setup) -> list[Row]:
    facts, rows = NETS[net], []
    for threads in (1, 2):
        work = f"{facts.title}, {threads} thread{'s' * (threads > 1)}"
        row = Row(work=work, against="`bench time`", unit="ms a step", ours=[], peer=[])
        for _ in range(setup.repeats):
            flags = [f"--threads={threads}", "--repeats=1", f"--seconds={facts.seconds * 2 / 3}"]
            rate = setup.bench("train", path_of(net), *flags)["samples_per_second"]
            steps = max(3, round(facts.seconds * 2 / 3 * rate / facts.batch_size))
            alone = setup.bench("time", path_of(net), flags[0], f"--iterations={steps}")
            row["ours"].append(1000 * facts.batch_size / rate)
            row["peer"].append(1000 * facts.batch_size / alone["samples_per_second"])
        rows.append(row)
    return rows


def write_dense_net(path: Path, layers: int) -> Path:
    """Each layer has four million weights."""
    text = """layer { name: 'x' type: 'DummyData' top: '0' top: 'label' dummy_data_param {
        shape { dim: 64 dim: 2048 } shape { dim: 64 }
        data_filler { type: 'gaussian' } data_filler { type: 'constant' } } }"""
    for i in range(layers):
        text += f"""layer {{ name: '{i + 1}' type: 'InnerProduct' bottom: '{i}' top: '{i + 1}'
            inner_product_param {{ num_output: 2048 weight_filler {{ type: 'xavier' }} }} }}"""
    loss = f"layer {{ name: 'l' type: 'SoftmaxWithLoss' bottom: '{layers}' bottom: 'label' }}"
    path.write_text(text + loss)
    return path


def write_lenet_on(setup: Setup, records: int) -> Path:
    """LeNet on a database of Fashion-MNIST's first records."""
    files = []
    for kind, header_bytes, record_bytes in (("images-idx3", 16, 784), ("labels-idx1", 8, 1)):
        data = gzip.decompress((fashion.DATASET / f"train-{kind}-ubyte.gz").read_bytes())
        files.append(setup.folder / kind)
        end = header_bytes + records * record_bytes
        files[-1].write_bytes(data[:4] + struct.pack(">I", records) + data[8:end])
    setup.run(setup.monsoon, "convert", "idx", *files, f"first_{records}")
    net = setup.folder / f"first_{records}.prototxt"
    net.write_text(path_of("lenet").read_text().replace("fashion_train_lmdb", f"first_{records}"))
    return net


def model_costs(setup: Setup, net: Path) -> dict[tuple[str, str], float]:
    report = setup.bench("train", net, "--threads=1", "--repeats=1", "--seconds=1")
    return {
        ("Model: a step", "ms"): report["p50_ms"],
        ("Model: the task's peak", "MB"): report["task_peak_bytes"] / 1e6,
        ("Model: the server's peak", "MB"): report["server_peak_bytes"] / 1e6,
    }


def data_costs(setup: Setup, net: Path, records: int) -> dict[tuple[str, str], float]:
    steps = records // NETS["lenet"].batch_size
    solver = setup.write_solver(net, f"max_iter: {steps} snapshot_after_train: false")
    peak = setup.task_peak_mb(solver, f"--workers={RANKS}", "--shuffle")
    summary = json.loads((setup.folder / "trained" / "summary.json").read_text())
    return {("Data: an epoch", "s"): summary["seconds"], ("Data: a task's peak", "MB"): peak}


def growth(setup: Setup) -> list[Row]:
    models = {n: write_dense_net(setup.folder / f"dense_{n}.prototxt", 2 * n) for n in (1, GROWTH)}
    readers = {n: write_lenet_on(setup, n * SMALL_DATA_RECORDS) for n in (1, GROWTH)}
    rows: dict[str, Row] = {}
    for _ in range(setup.repeats):
        for n in (1, GROWTH):
            costs = model_costs(setup, models[n])
            costs |= data_costs(setup, readers[n], n * SMALL_DATA_RECORDS)
            for (work, unit), cost in costs.items():
                fresh = Row(work=work, against="a tenth the size", unit=unit, ours=[], peer=[])
                row = rows.setdefault(work, fresh)
                (row["ours"] if n == GROWTH else row["peer"]).append(cost)
    return list(rows.values())


def private_megabytes(pid: int) -> float:
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Private_Dirty: +(\d+) kB", rollup))) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


@contextlib.contextmanager
def daemon(command: list[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def at_rest(setup: Setup) -> list[Row]:
    joining = "--cluster=state/cluster.json"
    flags = {"scheduler": "--state=state", "server": joining, "worker": joining}
    with contextlib.ExitStack() as stack:
        daemons = [
            stack.enter_context(daemon([str(setup.monsoon), role, flag], setup.folder))
            for role, flag in flags.items()
        ]
        time.sleep(SETTLE_S)
        before = [cpu_seconds(each.pid) for each in daemons]
        time.sleep(REST_S)
        if any(each.poll() is not None for each in daemons):
            sys.exit("a daemon has exited")
        busy = [
            100 * (cpu_seconds(each.pid) - then) / REST_S for each, then in zip(daemons, before)
        ]
        memory = [private_megabytes(each.pid) for each in daemons]
    return [
        Row(work="The busiest daemon at rest", unit="% of a core", ours=[max(busy)], peer=[]),
        Row(work="The largest daemon at rest", unit="MB, private", ours=[max(memory)], peer=[]),
    ]


def start_and_rest(setup: Setup) -> list[Row]:
    solvers = {
        "A whole `train` of two iterations": setup.write_solver(path_of("lenet"), "max_iter: 2"),
        "The same with a test of 10,000 images": fashion.LENET_SOLVER,
    }
    rows = []
    for work, solver in solvers.items():
        rows.append(Row(work=work, unit="s", ours=[], peer=[]))
        for _ in range(setup.repeats):
            start = time.monotonic()
            flags = [f"--solver={solver}", "--max-iter=2", f"--workers={RANKS}", "--device=cpu"]
            fashion.train(setup.monsoon, setup.folder, flags)
            rows[-1]["ours"].append(time.monotonic() - start)
    return rows + at_rest(setup)
