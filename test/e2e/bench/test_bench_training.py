"""`monsoon bench time`, `monsoon bench train` and --trace. No test here asserts a time."""

import json
import signal
import subprocess
from collections import defaultdict
from xml.etree import ElementTree

import pytest
from harness import PROGRAM
from training import BATCH

TIME = ["bench", "time", "--model=net.prototxt", "--device=cpu", "--iterations=4"]
TRAIN = ["bench", "train", "--device=cpu", "--threads=1", "--seconds=0.05", "--repeats=1"]
ODD_NAME = 'a<b>&"\x1b[2J é'


def report(job, *arguments):
    printed = job.monsoon.run(*arguments, "--json", env=job.environment).stdout
    assert not any(job.temporary.iterdir())
    return json.loads(printed)


def texts_of(path):
    return [text.text for text in ElementTree.parse(path).iterfind("{*}text")]


def read_trace(path):
    """Each process's spans by its name, once they are found to nest as a viewer needs."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    processes = defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        processes[names[event["pid"]]].append(event)
    for spans in processes.values():
        ends = []
        for span in spans:
            ends = [end for end in ends if end > span["ts"]]
            assert span["ts"] >= 0 and all(span["ts"] + span["dur"] <= end for end in ends)
            assert bool(ends) == (span["cat"] in ("forward", "backward", "push", "data"))
            ends.append(span["ts"] + span["dur"])
    return processes


def test_time_gives_each_layer_and_says_which_are_fused(job):
    result = report(job, *TIME, "--trace=trace.json")
    layers = {layer["name"]: layer for layer in result["layers"]}
    assert list(layers) == ["input", "conv", "hidden", "relu", "drop", "score", "loss"]
    assert {n: e["fused_into"] for n, e in layers.items() if e["fused_into"]} == {"relu": "hidden"}
    assert layers["relu"]["forward_ms"] == layers["input"]["backward_ms"] == 0
    assert layers["conv"]["forward_ms"] > 0 and layers["conv"]["backward_ms"] > 0
    assert result["forward_ms"] == pytest.approx(sum(e["forward_ms"] for e in layers.values()))
    assert result["step_ms_min"] <= result["step_ms"] <= result["p99_ms"] <= result["step_ms_max"]
    assert (result["batch_size"], result["verified_against"]) == (BATCH, "plain loops")
    (spans,) = read_trace(job.folder / "trace.json").values()
    assert sum(span["name"] == "step" for span in spans) == 4

    forward_only = report(job, *TIME, "--phase=test")
    assert forward_only["backward_ms"] == 0
    assert "accuracy" in [layer["name"] for layer in forward_only["layers"]]


def test_a_layers_name_stays_text(job):
    job.edit("net.prototxt", 'name: "conv"', 'name: "a<b>&\\"\\033[2J é"')
    printed = job.monsoon.run(*TIME, "--plot=plot.svg", "--trace=trace.json").stdout
    shown = ODD_NAME.replace("\x1b", "?")
    assert shown in printed and shown in texts_of(job.folder / "plot.svg")
    (spans,) = read_trace(job.folder / "trace.json").values()
    assert ODD_NAME in [span["name"] for span in spans]


def test_train_sweeps_and_leaves_nothing_behind(job):
    before = set(job.folder.iterdir())
    flags = ["--solver=solver.prototxt", "--workers=1,2", "--servers=2", "--plot=plot.svg"]
    result = report(job, *TRAIN, *flags, "--set=type=Adam", "--set=iter_size=2")
    rows = result["results"]
    assert result["verified"] and [(r["workers"], r["servers"]) for r in rows] == [(1, 2), (2, 2)]
    assert result["samples_per_second"] == max(row["samples_per_second"] for row in rows)
    for row in rows:
        assert row["compute_ratio"] + row["data_ratio"] + row["wait_ratio"] == pytest.approx(1)
        assert 0 < row["p50_ms"] <= row["p99_ms"]
        assert row["limit"] in ("compute", "data", "servers") and row["servers_needed"] >= 1
        assert min(row[k] for k in ("server_cores", "task_peak_bytes", "server_peak_bytes")) > 0
    assert "servers 2" in texts_of(job.folder / "plot.svg")
    assert set(job.folder.iterdir()) == before | {job.folder / "plot.svg"}


def test_train_traces_every_task(job):
    job.train("--workers=2", "--consistency=sync", "--max-iter=30", "--trace=trace.json")
    processes = read_trace(job.folder / "trace.json")
    assert sorted(name.split(" on ")[0] for name in processes) == ["rank 0", "rank 1"]
    spans = [span for some in processes.values() for span in some]
    assert sum(span["name"] == "step" for span in spans) >= 60
    kinds = {(span["cat"], span["name"]) for span in spans}
    assert {("forward", "conv"), ("backward", "conv"), ("push", "push"), ("wait", "wait")} <= kinds
    assert not list((job.folder / "out").glob("record*")) and not any(job.temporary.iterdir())


def test_train_on_a_standing_cluster(cluster):
    cluster.start(slots=2)
    flags = [*TRAIN, "--model=net.prototxt", f"--cluster={cluster.file}"]
    result = report(cluster.job, *flags, "--workers=2", "--consistency=sync", "--codec=bf16")
    assert result["verified"] and result["samples_per_second"] > 0
    assert {each["state"] for each in cluster.ask("jobs")} == {"succeeded"}
    assert "too small" in cluster.monsoon.fails(*flags, "--servers=2")

    command = [PROGRAM, *flags, "--seconds=3000"]
    with subprocess.Popen(command, cwd=cluster.job.folder, env=cluster.job.environment) as bench:
        try:
            cluster.until(lambda: len(cluster.ask("jobs")) == 4, "the timed job")
        finally:
            bench.send_signal(signal.SIGINT)
    assert bench.returncode == 1 and not any(cluster.job.temporary.iterdir())
    assert {each["state"] for each in cluster.ask("jobs")} == {"succeeded", "cancelled"}


def test_train_refuses_a_cluster_that_computes_something_else(cluster):
    """The tasks are given other data under the net's name for it."""
    cluster.start()
    flags = ["--model=net.prototxt", f"--cluster={cluster.file}", "--input=test_lmdb#train_lmdb"]
    assert "result is wrong" in cluster.monsoon.fails(*TRAIN, *flags)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ([], 2, "either --solver or --model"),
        (["--model=net.prototxt", "--workers=1,,2"], 2, "--workers takes"),
        (["--model=net.prototxt", "--seconds=nan"], 2, "--seconds takes"),
        (["--model=net.prototxt", "--codec=zip"], 2, "zip"),
        (["--model=net.prototxt", "--servers=2,1", "--replicas=2"], 2, "two --servers"),
        (["--model=net.prototxt", "--plot=no/plot.svg"], 1, "no/plot.svg"),
        (["--model=missing.prototxt"], 1, "missing.prototxt"),
    ],
)
def test_mistakes_are_named_before_any_job(job, flags, status, cause):
    result = job.monsoon.run(*TRAIN, *flags, status=status, env=job.environment)
    assert cause in result.stderr.splitlines()[-1] and "Timing" not in result.stderr
    assert not any(job.temporary.iterdir())
