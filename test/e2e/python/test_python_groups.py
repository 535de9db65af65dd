"""Workers that are groups of processes, over Gloo."""

import collections
import json

import pytest
from prepared_jobs import ASYNC, SYNC, records, run

pytestmark = pytest.mark.slow
SCRIPT = "torch_groups.py"


def test_groups_train_as_under_ddp_and_a_death_restarts_only_its_own(tmp_path):
    log = run(tmp_path, f"--workers 2 --processes 2 {SYNC}", "as_under_ddp", script=SCRIPT)
    assert "Process 1 of this task was killed by signal 9" in log
    assert sorted(records(tmp_path / "starts")) == [[0], [1], [2], [2], [3], [3]]
    steps = records(tmp_path / "steps")
    assert len(set(map(tuple, steps))) == 9, "the members' weights differ"
    assert len(steps) == 33


def test_a_group_bears_an_awkward_model_and_reports_a_members_error(tmp_path):
    log = run(tmp_path, "--processes 3", "awkward", status=1, script=SCRIPT)
    assert "KeyError" in log and "AssertionError" not in log


def test_each_batch_is_learned_once_by_async_groups(tmp_path):
    log = run(tmp_path, f"--workers 2 --processes 2 {ASYNC}", "counted", script=SCRIPT)
    assert "killed by signal 9" in log
    batches = {(epoch, *ids): rate for epoch, ids, rate, *_ in records(tmp_path / "batches")}
    # The batches of a step have the rate of its first, and share its gradient.
    assert sorted(batches.values()) == [
        1 + 23 * e + b // 2 * 2 for e in range(3) for b in range(23)
    ]
    expected = collections.Counter()
    for (_, *ids), rate in batches.items():
        expected.update(dict.fromkeys(ids, 1 if rate % 23 == 0 else 0.5))
    assert json.loads((tmp_path / "counts").read_text()) == [expected[each] for each in range(46)]
    seen = collections.defaultdict(list)
    for _, _, rate, group, weights in records(tmp_path / "batches"):
        seen[rate, group].append(weights)
    assert all(each[0] == each[-1] for each in seen.values())
