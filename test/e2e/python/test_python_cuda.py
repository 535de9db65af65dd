"""The PyTorch client's path for CUDA tensors, with the CPU standing in for the device."""

import pytest
from prepared_jobs import SYNC, records, run

pytestmark = pytest.mark.slow
SCRIPT = "torch_cuda.py"
BUCKETS = 5  # of ResNet-50's 102 MB


@pytest.mark.parametrize(
    ("flags", "variable", "small_copies", "waits"),
    [(f"--workers 2 {SYNC}", "PLAIN", 7, 8), ("--workers 1", "OVERLAP", 4, 5)],
)
def test_a_step_copies_each_bucket_once_and_waits_only_for_events(
    tmp_path, monkeypatch, flags, variable, small_copies, waits
):
    monkeypatch.setenv(variable, "1")
    run(tmp_path, flags, "counted", script=SCRIPT)
    for [counts] in records(tmp_path / "counts"):
        assert counts.pop("small copies") <= small_copies and counts.pop("event waits") <= waits
        ways = "to the host", "in the backward pass", "to the device"
        assert counts == dict.fromkeys(ways, BUCKETS)


@pytest.mark.parametrize("flags", [f"--workers 2 {SYNC}", "--workers 1"])
def test_the_arrays_are_pinned_again_after_the_loss_of_a_server(tmp_path, flags):
    run(tmp_path, f"{flags} --servers 2 --replicas 2", "trained", "server/6", script=SCRIPT)
    for [counts] in records(tmp_path / "counts"):
        assert counts["pinnings"] >= 4


def test_a_failure_to_pin_is_in_the_log_once(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSES", "1")
    assert run(tmp_path, "--workers 1", "trained", script=SCRIPT).count("cannot pin memory") == 1
