"""The first version of each stored format must go on opening. The sample's keys guard nothing.

It was left by a cluster that was killed with job 1 done and job 2 past a checkpoint."""

import ctypes
import json
import os
import random
import shutil
import socket
import struct

import lmdb
import pytest
from cluster import Submitted
from counting import Count, export
from harness import ROOT

SAMPLE = ROOT / "test" / "files" / "cluster-1"
CHECKPOINT = 89


@pytest.fixture
def stored(cluster):
    """The sample, moved to a port that is free here. Returns the path of jobs.mdb."""
    shutil.copytree(SAMPLE, cluster.job.folder, dirs_exist_ok=True)
    move_to_a_free_port(cluster)
    return cluster.file.with_name("jobs.mdb")


def move_to_a_free_port(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        for path in cluster.file.parent.glob("*.json"):
            edit_json(path, scheduler=f"127.0.0.1:{free.getsockname()[1]}")


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def resume(cluster):
    cluster.add_server()
    cluster.add_worker()
    cluster.add_scheduler(timeout_s=2)
    return Submitted(cluster, 2)


@pytest.mark.usefixtures("stored")
def test_the_sample_resumes(cluster):
    run = resume(cluster)
    done = cluster.ask("status", 1)
    assert (done["name"], done["state"], done["iteration"]) == ("tally", "succeeded", 5)
    assert cluster.until(run.rollbacks, "a rollback")[0][0] == CHECKPOINT
    run.advance()
    run.finish()
    assert "cannot be restored" not in run.log()
    assert cluster.submit_tally().id == 3


def test_the_sample_of_an_ended_jobs_model_is_exported(cluster):
    shutil.copytree(SAMPLE.with_name("kept-1"), cluster.job.folder, dirs_exist_ok=True)
    move_to_a_free_port(cluster)
    cluster.start(workers=0)
    model = export(cluster, Submitted(cluster, 1))
    assert model["iteration"] == cluster.ask("status", 1)["checkpoint"] == 7
    Count(rows=True).check_steps(model, 7)


def test_the_sample_of_people_and_queues_opens(cluster, monsoon):
    """Job 1 was forgotten, job 2 failed twice, and job 3 was left in the queue."""
    shutil.copytree(SAMPLE.with_name("team-1"), cluster.file.parent)
    move_to_a_free_port(cluster)
    cluster.start(servers=0, workers=0)
    analyst = f"--cluster={cluster.file.with_name('analyst.json')}"
    failed = json.loads(monsoon.run("status", 2, analyst, "--json").stdout)
    assert (failed["user"], failed["attempt"], failed["command"]) == ("analyst", 2, ["false"])
    assert [task["state"] for task in failed["tasks"]] == ["failed", "failed"]
    assert [person["state"] for person in cluster.ask("credentials")] == ["valid", "revoked"]
    assert cluster.ask("queues")[1].items() >= {"name": "lab", "share": 3, "queued": 1}.items()
    cluster.add_worker(3)
    Submitted(cluster, 3).wait()
    assert [task["role"] for task in Submitted(cluster, 3).tasks()] == ["worker", "worker", "ps"]


def test_a_queued_jobs_credentials_are_stored_until_it_ends(cluster, monsoon):
    shutil.copytree(SAMPLE.with_name("secrets-1"), cluster.file.parent)
    move_to_a_free_port(cluster)
    secrets = cluster.file.with_name("secrets")
    sample = (secrets / "job-1").read_bytes()
    for contents, complaint in [
        (sample[:8] + b"\2" + sample[9:], "job-1 has format version 2"),
        (sample.replace(b"sesame", b"sesamE"), "job-1 is damaged"),
    ]:
        (secrets / "job-1").write_bytes(contents)
        assert complaint in monsoon.fails("scheduler", "--state=scheduler")
    (secrets / "job-1").write_bytes(sample)
    (secrets / "job-7").write_bytes(sample)
    cluster.start(servers=0)
    Submitted(cluster, 1).wait()
    assert "6 letters" in Submitted(cluster, 1).log()
    assert not any(secrets.iterdir())
    assert b"sesame" not in cluster.file.with_name("jobs.mdb").read_bytes()


@pytest.mark.usefixtures("stored")
def test_a_newer_part_is_named(cluster):
    (part,) = cluster.job.folder.glob("server0/*/job-*")
    part.write_bytes(part.read_bytes()[:-8] + struct.pack("<I4s", 2, b"MNCP"))
    run = resume(cluster)
    cluster.until(lambda: "cannot be restored" in run.log(), "the refusal")
    assert f"{part.name} has format version 2, but this monsoon reads version 1" in run.log()


@pytest.mark.usefixtures("stored")
def test_newer_cluster_files_are_named(cluster, monsoon):
    for name, command in [
        ("cluster.json", ["nodes", f"--cluster={cluster.file}"]),
        ("scheduler.json", ["scheduler", "--state=scheduler"]),
    ]:
        edit_json(cluster.file.with_name(name), version=2)
        line = monsoon.fails(*command)
        assert f"{name}: format version 2, but this monsoon reads version 1" in line


def test_a_newer_store_is_named_and_left_alone(monsoon, stored):
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype = ctypes.c_uint64
    header = struct.pack("<2Q", 2, 0)
    checksum = struct.pack("<Q", xxh3(header, ctypes.c_size_t(len(header))))
    with lmdb.open(str(stored), subdir=False, lock=False) as store, store.begin(write=True) as txn:
        txn.put(bytes(8), header + checksum)
    before = stored.read_bytes()
    line = monsoon.fails("scheduler", "--state=scheduler")
    assert "jobs.mdb has format version 2, but this monsoon reads version 1" in line
    assert stored.read_bytes() == before


@pytest.mark.parametrize("size", [0, 100, 4096, 8192, 9000])
def test_a_truncated_store_is_named(monsoon, stored, size):
    os.truncate(stored, size)
    line = monsoon.fails("scheduler", "--state=scheduler")
    assert "jobs.mdb" in line
    assert "damaged" in line
    assert stored.stat().st_size == size


def test_a_damaged_store_never_crashes_the_scheduler(cluster, stored):
    """Much of the file is unused, so some damage goes unnoticed; then every job must be there."""
    sound, dice, endings = stored.read_bytes(), random.Random(1), set()
    for _ in range(int(os.environ.get("MONSOON_DAMAGE_TRIALS", "24"))):
        data = bytearray(sound)
        for page in range(0, len(data), 4096):
            data[page + dice.randrange(24 if page > 4096 else 144)] = dice.randrange(256)
            if dice.random() < 0.7:
                data[page : page + 4096] = sound[page : page + 4096]
        stored.write_bytes(data)
        cluster.add_scheduler()
        daemon = cluster.scheduler
        cluster.until(lambda d=daemon: d.process.poll() or "listening" in d.log(), "an outcome")
        if daemon.process.returncode is None:
            assert cluster.ask("status", 1)["state"] == "succeeded"
            assert cluster.submit_tally().id == 3
        else:
            assert daemon.process.returncode == 1
            assert "jobs.mdb" in daemon.log()
        endings.add(daemon.stop())
        daemon.log_path.unlink()
        cluster.scheduler = None
    assert 1 in endings
