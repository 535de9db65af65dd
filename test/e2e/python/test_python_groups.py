"""Workers that are groups of processes, over Gloo."""

import collections
import json

import pytest
from package import submit, torch_python
from prepared_jobs import ASYNC, SYNC, records, run
from web import Site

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


def read_steps(folder):
    """Of `counted`: each step's epoch and samples, by its rate. Checks what holds in any mode."""
    batches, weights = {}, {False: set(), True: set()}
    for epoch, ids, rate, is_follower, after in records(folder / "batches"):
        batches[epoch, *ids] = rate
        weights[is_follower].add((rate, after))
    assert weights[True] <= weights[False], "the members' weights differ"
    # The batches of a step have the rate of its first.
    rates = [1 + 23 * epoch + batch // 2 * 2 for epoch in range(3) for batch in range(23)]
    assert sorted(batches.values()) == rates
    steps = collections.defaultdict(list)
    for (epoch, *ids), rate in batches.items():
        steps[rate] += [(epoch, each) for each in ids]
    assert len({each for samples in steps.values() for each in samples}) == 3 * 46
    return steps


def test_each_batch_is_learned_once_by_async_groups(tmp_path):
    run(tmp_path, f"--workers 2 --processes 2 {ASYNC}", "counted", script=SCRIPT)
    counts = records(tmp_path / "counts")[0]
    for samples in read_steps(tmp_path).values():
        assert {counts[epoch][each] for epoch, each in samples} == {2 / len(samples)}


def test_groups_take_local_steps_through_a_kill_and_their_rounds_are_shown(cluster):
    cluster.start(slots=2)
    folder, site = cluster.job.folder, Site(cluster.monsoon, cluster.file)
    options = json.dumps({"local_steps": 3, "start_steps": 0}, separators=(",", ":"))
    flags = f"--workers=2 --processes=2 --servers=1 {SYNC} --env=KILLS=one --env=OPTIONS={options}"
    job = submit(cluster, flags, SCRIPT, "counted", torch_python())
    job.until(lambda _: (folder / "counts").exists(), "the training to end")

    def shown():
        tasks = json.loads(site.ask(f"/api/v1/jobs/{job.id}").body)["tasks"]
        running = [each for each in tasks if each["state"] == "running" and each["rounds"]]
        return [each for each in running if each["rounds"]["count"] and each["rounds"]["steps"]]

    task = cluster.until(shown, "a task's rounds")[0]
    rounds = task["rounds"]
    assert rounds["steps_per_round"] == pytest.approx(rounds["steps"] / rounds["count"])
    assert rounds["local_steps"] == 3 and rounds["steps"] <= 3 * 12 * 2
    assert min(rounds["sent_bytes"], rounds["received_bytes"]) >= 4 * 3 * 46
    labels = f'{{job_id="{job.id}",rank="{task["rank"]}"}}'
    metrics = site.ask("/metrics").body.decode()
    for name in ("rounds", "round_steps", "sent_bytes", "received_bytes", "wait_seconds"):
        assert metrics.count(f"monsoon_task_{name}_total{labels} ") == 1
    assert f'monsoon_job_iteration{{job_id="{job.id}"}} ' in metrics, "a job with an open end"
    (folder / "seen").touch()
    job.wait()

    assert "Process 1 of this task was killed" in job.log()
    counts = records(folder / "counts")[0]
    # The outer step scales each difference, but all the samples of one step alike.
    for samples in read_steps(folder).values():
        found = [counts[epoch][each] for epoch, each in samples]
        assert found[0] > 0 and found == pytest.approx([found[0]] * len(found), rel=1e-4)
