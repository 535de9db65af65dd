"""A training job's event files: their bytes, and what the real TensorBoard makes of them."""

import json
import os
import re
import signal
import struct
import sys

import pytest
import wire
from harness import wait_until
from web import PATIENCE_S, exchange, serving

SLOW_STEPS = ["--set=iter_size=20"]


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(path):
    data = path.read_bytes()
    while data:
        size, size_check = struct.unpack_from("<QI", data)
        record, (check,) = data[12 : 12 + size], struct.unpack_from("<I", data, 12 + size)
        assert (size_check, check) == (masked_crc32c(data[:8]), masked_crc32c(record))
        yield record
        data = data[16 + size :]


def scalars(path, tag):
    """Step to value."""
    pattern = re.escape(bytes([0x0A, len(tag)]) + tag.encode() + b"\x15") + b"(....)"
    found = ((record, re.search(pattern, record, re.DOTALL)) for record in records(path))
    return {
        wire.decode(record)[2]: struct.unpack("<f", match[1])[0] for record, match in found if match
    }


def event_files(job):
    return sorted((job.folder / "out").glob("events.out.tfevents.*"))


def test_the_file_has_the_losses_of_the_log_and_the_scores_of_the_summary(job):
    log = job.train("--set=display=1", "--set=test_interval=20").stderr
    (path,) = event_files(job)
    logged = {int(i): float(loss) for i, loss in re.findall(r"Iteration (\d+): loss (\S+),", log)}
    assert list(logged) == list(range(40))
    assert scalars(path, "train/loss") == pytest.approx(logged, rel=1e-4)
    accuracy = scalars(path, "test/accuracy")
    assert list(accuracy) == [20, 40]
    assert accuracy[40] == pytest.approx(job.summary()["test"]["accuracy"])


def test_several_tasks_make_one_curve(job):
    job.train("--workers=3", "--consistency=sync", "--set=test_interval=10")
    assert list(scalars(event_files(job)[-1], "train/loss")) == list(range(40))
    assert list(scalars(event_files(job)[-1], "test/loss")) == [10, 20, 30, 40]


@pytest.mark.slow
@pytest.mark.parametrize("reads_fast", ["false", "true"])
def test_tensorboard_follows_a_job_through_a_death_a_rollback_and_a_resume(job, reads_fast):
    out = job.folder / "out"
    out.mkdir()
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={out}", "--host=127.0.0.1"]
    command += ["--port=0", "--reload_interval=1", f"--load_fast={reads_fast}"]
    command += ["--samples_per_plugin=scalars=1000000"]
    flags = [*SLOW_STEPS, "--workers=2", "--set=test_interval=50"]

    with serving(command, job.folder / "tensorboard.log", r"127.0.0.1:(\d+)") as address:

        def shown(tag):
            response = exchange(address, "GET", f"/data/plugin/scalars/scalars?run=.&tag={tag}")
            return json.loads(response.body) if response.status == 200 else []

        def steps(tag):
            return [step for _, step, _ in shown(tag)]

        def await_step(least):
            def latest():
                return max(steps("train/loss"), default=-1)

            wait_until(lambda: latest() >= least, f"TensorBoard to show step {least}", PATIENCE_S)

        def await_agreement():
            """With the latest file, from its first step on; and nothing twice before that."""
            for tag in ("train/loss", "test/accuracy"):
                written = scalars(event_files(job)[-1], tag)

                def agrees(tag=tag, written=written):
                    tail = shown(tag)[-len(written) :]
                    return {step: value for _, step, value in tail} == pytest.approx(written)

                wait_until(agrees, f"TensorBoard to show the last of {tag}", PATIENCE_S)
                assert steps(tag) == sorted(set(steps(tag)))

        with job.running(*flags) as run:
            await_step(100)
            for victims in ("trainer", "server"):
                known = event_files(job)
                for pid in run.descendants()[victims]:
                    os.kill(pid, signal.SIGKILL)
                run.wait_for(lambda known=known: event_files(job) != known, "a new event file")
                await_step(run.iteration() + 100)
            assert "rolling back" in run.log()
            run.interrupt()
        await_agreement()
        stopped = job.summary()
        assert steps("train/loss")[-1] == stopped["iterations"] - 1

        end = stopped["iterations"] + 60
        job.train(*flags, f"--snapshot={stopped['state']}", f"--max-iter={end}")
        await_agreement()
        assert steps("train/loss")[0] < 50
        assert steps("train/loss")[-1] == end - 1
        assert shown("test/accuracy")[-1][1:] == [
            end,
            pytest.approx(job.summary()["test"]["accuracy"]),
        ]
