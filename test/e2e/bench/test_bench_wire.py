"""`bench wire`, `bench sparse` and `bench faults`. Each checks its own results before it times."""

import json
from xml.etree import ElementTree

import pytest

BRIEF = ["--seconds=0.06", "--repeats=3", "--json"]


def bench(monsoon, *flags):
    return json.loads(monsoon.run("bench", *flags, *BRIEF).stdout)


def test_a_sweep_gives_consistent_figures_and_a_plot(monsoon):
    found = bench(monsoon, "wire", "--bytes=1K,20000000", "--workers=1,2", "--plot=wire.svg")
    rows = found.pop("results")
    cases = [(size, workers) for size in (1024, 20000000) for workers in (1, 2)]
    assert [(row["bytes"], row["workers"]) for row in rows] == cases
    assert found == max(rows, key=lambda row: row["gb_per_second"])
    for row in rows:
        rate = row["gb_per_second"]
        assert rate == pytest.approx(row["rounds_per_second"] * 2 * row["bytes"] / 1e9, rel=1e-4)
        assert 0 < row["gb_per_second_min"] <= rate <= row["gb_per_second_max"]
        assert 0 < row["p50_us"] <= row["p99_us"] <= row["max_us"]
        assert row["worker_peak_bytes"] > row["bytes"]
    assert ElementTree.parse(monsoon.folder / "wire.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    "flags",
    [
        ["wire", "--bytes=3000004", "--transport=tcp", "--trusted-network"],
        ["wire", "--bytes=40M", "--codec=int8", "--servers=2"],
        ["wire", "--transport=tcp", "--codec=bf16", "--servers=3", "--replicas=2"],
        ["sparse", "--table-rows=30000", "--servers=2", "--replicas=2"],
        ["sparse", "--table-rows=30000", "--width=3", "--transport=tcp"],
    ],
    ids=" ".join,
)
def test_every_path_gives_right_results(monsoon, flags):
    assert bench(monsoon, *flags, "--workers=2")["rounds_per_second"] > 0


def test_a_users_cluster_is_measured_and_left_running(cluster):
    cluster.start(servers=2, slots=2)
    monsoon, flags = cluster.monsoon, [f"--cluster={cluster.file}", "--servers=2"]
    table = monsoon.run("bench", "sparse", *flags, "--table-rows=1", "--seconds=0.05").stdout
    assert table.splitlines()[-1].split()[:3] == ["10000", "1", "2"]
    assert "too small" in monsoon.fails("bench", "wire", *flags, "--workers=3")
    assert [job["state"] for job in cluster.ask("jobs")] == ["succeeded"]


@pytest.mark.slow
def test_faults_on_a_users_cluster_spare_its_daemons(cluster):
    cluster.start(slots=2)
    flags = [f"--cluster={cluster.file}", "--workers=2", "--servers=1", "--values=4096"]
    found = json.loads(cluster.monsoon.run("bench", "faults", *flags, "--quick", "--json").stdout)
    assert {"task_recovery_seconds", "straggler_ratio"} <= found.keys()
    assert "kill_recovery_seconds" not in found
    assert all(daemon.process.poll() is None for daemon in cluster.daemons())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["wire", "--bytes=1"], "--bytes"),
        (["wire", "--workers=1,,2"], "--workers"),
        (["wire", "--replicas=2"], "--servers 2"),
        (["sparse", "--trusted-network", "--cluster=x"], "--trusted-network"),
    ],
)
def test_wrong_usage_is_named(monsoon, flags, words):
    assert words in monsoon.fails("bench", *flags, status=2)
