"""monsoon.torch.prepare in jobs."""

import re
import struct

import pytest
from package import run_checks, run_job, torch_python
from prepared_jobs import ASYNC, SYNC, records, run

pytestmark = pytest.mark.slow
EVERYDAY = "torch_everyday.py"


@pytest.mark.parametrize("flags", ["--workers 1", f"--workers 2 --servers 2 {SYNC}"])
def test_drawn_scripts_train_as_under_torch_optim_or_ddp(monsoon, flags):
    run_job(monsoon, flags, "torch_habits.py", "compare", torch_python())


@pytest.mark.parametrize(
    ("workers", "kills"), [(2, "1/0/4 0/1/end server/2/3 */3/5"), (1, "0/1/7 0/2/end")]
)
def test_kills_change_no_bit_and_repeat_no_save(tmp_path, workers, kills):
    flags = f"--workers {workers} --servers 2 {SYNC}"
    run(tmp_path / "calm", flags, "exact")
    log = run(tmp_path / "killed", flags, "exact", kills)
    assert log.count("killed by signal 9") >= 2 * workers
    assert records(tmp_path / "killed" / "model") == records(tmp_path / "calm" / "model")


@pytest.mark.parametrize("mode", [SYNC, ASYNC])
def test_the_schedule_and_the_draws_follow_the_batches(tmp_path, mode):
    run(tmp_path, f"--workers 2 {mode}", "counted")
    batches = {(epoch, *ids): rest for epoch, ids, *rest in records(tmp_path / "batches")}
    rates, draws = zip(*batches.values())
    assert sorted(rates) == [1 + step - step % (2 if mode == SYNC else 1) for step in range(96)]
    assert len(set(draws)) == 96


@pytest.mark.parametrize(
    ("mode", "kills", "options"),
    [
        (SYNC, "0/0/3 1/3/2", {}),
        (ASYNC, "first/0/1 1/1/0", {}),
        (ASYNC, "first/1/1", {"accumulation": 2}),
    ],
)
def test_each_batch_is_learned_once_through_kills(tmp_path, mode, kills, options):
    log = run(tmp_path, f"--workers 2 --servers 2 {mode}", "counted", kills, **options)
    assert "killed by signal 9" in log


@pytest.mark.parametrize("mode", [SYNC, "--consistency async"])
def test_workers_agree_stop_early_and_resume(tmp_path, mode):
    log = run(tmp_path, f"--workers 2 {mode}", "together")
    assert ("a warm-up of 50 steps" in log) == (mode != SYNC)


@pytest.mark.parametrize(
    ("flags", "name", "cause"),
    [
        (f"--workers 2 {SYNC}", "unshared_order", "no DistributedSampler"),
        ("--workers 2", "unshared_order", "no DistributedSampler"),
        ("--workers 1", "loads_only_weights", "at which epoch its loop begins"),
        ("--workers 1", "diverged", "training diverged"),
    ],
)
def test_what_would_give_a_wrong_model_fails_the_job(tmp_path, flags, name, cause):
    assert cause in run(tmp_path, flags, name, "0/2/0", status=1)


@pytest.mark.parametrize("mode", [SYNC, "--consistency async"])
def test_weights_that_are_changed_by_hand_are_shared(tmp_path, mode):
    run(tmp_path, f"--workers 2 {mode}", "by_hand")


def test_with_no_replacement_a_sync_job_goes_on_among_the_living(tmp_path):
    log = run(tmp_path, f"--workers 2 {SYNC}", "walks_out")
    assert "Step 3 goes on without task 1" in log
    batches = records(tmp_path / "batches")
    assert sorted(batches) == [[epoch, each] for epoch in range(2) for each in range(11)]


@pytest.mark.parametrize(
    ("mode", "options"), [(SYNC, {}), ("--consistency async", {}), (SYNC, {"local_steps": 2})]
)
def test_an_export_is_the_scripts_last_state_dict(monsoon, monkeypatch, mode, options):
    run(monsoon.folder, f"--workers 2 --state state {mode}", "exported", **options)
    monsoon.run("export", "model", "--state", "state")
    monkeypatch.setenv("EXPORTED", "model/model.safetensors")
    run_checks(monsoon.folder, "torch_prepared.py", "exported", python=torch_python())


def test_async_mode_finds_the_accumulation_and_loses_none_of_it(tmp_path):
    kills = "*/0/2 */1/3 server/2/end"
    log = run(tmp_path, f"--workers 2 --servers 2 {ASYNC}", "accumulates", kills, script=EVERYDAY)
    assert "killed by signal 9" in log


@pytest.mark.parametrize(
    ("mode", "kills", "options"),
    [
        (ASYNC, "0/0/evaluation/1 server/2/1 1/3/sum", {}),
        (ASYNC, "server/1/sum", {"accumulation": 4}),
        (SYNC, "0/0/evaluation/1 1/3/sum", {}),
    ],
)
def test_each_epoch_keeps_its_settings_its_tail_and_its_metric(tmp_path, mode, kills, options):
    flags = f"--workers 2 --servers 2 {mode}"
    run(tmp_path, flags, "changes_between_epochs", kills, script=EVERYDAY, **options)


def test_a_sync_job_on_the_servers_resumes_from_the_end_of_an_epoch(tmp_path):
    flags = f"--workers 2 --state state {SYNC}"
    run(tmp_path, flags, "fails_after_an_epoch", status=1, script=EVERYDAY)
    run(tmp_path, flags, "fails_after_an_epoch", script=EVERYDAY, is_mended=True)


def test_workers_share_one_running_average_and_have_one_main(tmp_path):
    run(tmp_path, f"--workers 2 {ASYNC}", "averages", script=EVERYDAY)
    assert len(records(tmp_path / "mains")) == 1


@pytest.mark.parametrize("name", ["keeps_the_length", "keeps_the_length_in_an_object"])
def test_a_last_step_that_never_comes_fails_the_job(tmp_path, name):
    log = run(tmp_path, f"--workers 2 {SYNC}", name, status=1, script=EVERYDAY)
    assert "Write len(loader) in the comparison" in log


@pytest.mark.parametrize("mode", [SYNC, ASYNC])
def test_a_replacement_bears_empty_epochs_and_stops_with_the_job(tmp_path, mode):
    log = run(tmp_path, f"--workers 2 {mode}", "stops_early", "*/6/2", script=EVERYDAY)
    assert "Such epochs now get one batch" in log
    assert sorted(records(tmp_path / "finished")) == [[0], [1]]


def test_a_used_up_schedule_stays_at_its_end_and_a_clamp_settles(tmp_path):
    log = run(tmp_path, f"--workers 3 {ASYNC}", "counts_its_steps", script=EVERYDAY)
    assert "while scheduler.last_epoch < 60" in log


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("stops_by_itself", "pass that through monsoon.torch.all_reduce"),
        ("cycles", "while True: yield from loader"),
        ("keeps_its_own_average", "Pass that module to monsoon.torch.prepare"),
    ],
)
def test_a_replacement_that_lacks_the_scripts_own_state_fails_the_job(tmp_path, name, cause):
    assert cause in run(tmp_path, "--workers 1", name, "0/3/1", 1, EVERYDAY)
    assert (tmp_path / "saved").exists() == (name == "keeps_its_own_average")


@pytest.mark.parametrize("flags", [f"--workers 1 {SYNC}", "--workers 2"])
def test_the_charts_fill_with_no_further_line(tmp_path, flags):
    run(tmp_path, flags, "charted")
    events = b"".join(each.read_bytes() for each in (tmp_path / "charts").iterdir())

    def values(name):
        found = re.findall(name.encode() + b"\x15(....)", events, re.DOTALL)
        return [struct.unpack("<f", each)[0] for each in found]

    assert set(values("train/loss")) == {3} and 0.25 in values("train/learning_rate")
    assert max(values("speed/data_ms")) > 0
