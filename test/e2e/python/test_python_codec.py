"""With a codec, what comes back to a PyTorch script is rounded, and what it saves is not."""

import json

import pytest
from prepared_jobs import ASYNC, SYNC, run

pytestmark = pytest.mark.slow


def train(folder, flags, name):
    """Returns what the two workers saw, and the weights on which they agree."""
    run(folder, f"--workers 2 {flags}", name, script="torch_rounding.py")
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    assert first["weights"] == second["weights"]
    return {tuple(each) for each in first["seen"] + second["seen"]}, first["weights"]


def test_async_steps_get_rounded_weights_and_saves_get_exact_ones(tmp_path):
    seen, _ = train(tmp_path, f"{ASYNC} --transport tcp", "weights")
    # A step that is too stale, or the epoch's last, may be followed by exact weights.
    assert seen - {("step", False)} == {("step", True), ("saved", False), ("epoch", False)}


def test_sync_means_are_rounded_alike_over_tcp_and_in_shared_memory(tmp_path):
    far, near = (train(tmp_path / x, f"{SYNC} --transport {x}", "sums") for x in ("tcp", "auto"))
    assert far == near
    assert far[0] == {("mean", True), ("epoch", False)}
