"""Files on their way to a task and back. Where a test removes the submitter's files before a worker
joins, the job cannot have read them from a shared disk."""

import io
import json
import os
import shutil
import socket
import subprocess
import tarfile

import pytest
from cluster import Submitted
from tasks import await_line, contents, fetched, reason, said, succeed
from training import NET, SOLVER

ARCHIVED = {"lib/inner.txt": b"from the archive\n"}
HDF5_OUTPUT = """layer {
  name: "seen" type: "HDF5Output" bottom: "data" bottom: "label" include { phase: TEST }
  hdf5_output_param { file_name: "seen.h5" }
}"""


def write_archive(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def submit(cluster, *flags, **options):
    return Submitted(cluster, cluster.run("submit", *flags, **options).stdout)


def test_a_commands_files_go_there_and_its_outputs_come_back(cluster, monsoon):
    cluster.start(servers=0, workers=0)
    home = monsoon.folder / "home"
    large = os.urandom(1_300_000)
    monsoon.write("home/run me.sh", "#!/bin/sh\ncat a,b code/deep/x tools/lib/* lib/* rows/*\n")
    (home / "run me.sh").chmod(0o755)
    for name in ["a,b", "src/deep/x", "data/0", "data/1"]:
        monsoon.write(f"home/{name}", f"{name}\n")
    (home / "large").write_bytes(large)
    write_archive(home / "pack.tgz", ARCHIVED)
    text = (
        '"./run me.sh"; mkdir -p made/deep; cp large made/deep; : > empty; echo $MONSOON_RANK > n'
    )
    flags = ["--files=home/run me.sh,home/large", "--files=home/a,b", "--files=home/src#code"]
    flags += ["--archives=home/pack.tgz#tools,home/pack.tgz#.", "--workers=2"]
    run = cluster.submit_script(text, *flags, "--input=home/data#rows", "--input-mode=divide")
    shutil.rmtree(home)
    cluster.scheduler.restart()
    cluster.add_worker(2)
    run.wait()
    for rank in range(2):
        archived = ["from the archive"] * 2
        assert said(cluster, run, rank) == ["a,b", "src/deep/x", *archived, f"data/{rank}"]

    cluster.workers[0].stop()
    cluster.scheduler.restart()
    made = {"made/deep/large": large, "empty": b"", "n": b"0\n"}
    made |= {f"task-1/{name}": data for name, data in made.items()} | {"task-1/n": b"1\n"}
    assert cluster.run("fetch", run.id).stdout.split() == [f"job-1/{name}" for name in sorted(made)]
    assert contents(monsoon.folder / "job-1") == made
    assert set(fetched(cluster, run, "--only=made", "--only=*/n")) == {
        "made/deep/large",
        "task-1/n",
    }
    listed = cluster.ask("fetch", run.id, "--list")
    assert {file["name"]: file["bytes"] for file in listed} == {k: len(v) for k, v in made.items()}


def test_a_whole_folder_can_become_the_tasks(cluster, monsoon):
    cluster.start(servers=0)
    monsoon.write("project/lib/kept", "as it was")
    monsoon.write("project/changed", "before")
    run = succeed(cluster, "cat lib/kept >> changed", "--files=project#.")
    assert fetched(cluster, run) == {"changed": b"beforeas it was"}
    assert (monsoon.folder / "project/changed").read_text() == "before"


def test_a_folder_goes_without_git_and_what_it_ignores(cluster, monsoon):
    cluster.start(servers=0)
    kept = ["train.py", "forced.log", "new/a.py", "sub/a.py", "sub/b.log"]
    ignored = [".env", "a.log", "new/.env", "sub/key", "rows/1.log", "rows/.env", "build/deep/x"]
    for name in kept + ignored:
        monsoon.write(f"project/{name}", name)
    monsoon.write("project/.gitignore", ".env\r\n*.log\n/build/\n")
    monsoon.write("project/sub/.gitignore", "key\n!*.log\n")
    kept += [".gitignore", "sub/.gitignore"]
    monsoon.write("elsewhere/real", "")
    links = {"envlink": ".env", "new/up": "../.env", "deep": "build/deep"}
    links |= {"out.log": "../elsewhere/real", "hop": "out.log"}
    links |= {"alias": "new", "again.py": "train.py", "far": "../elsewhere/real"}
    kept += ["alias/a.py", "again.py", "far"]
    for name, target in links.items():
        (monsoon.folder / "project" / name).symlink_to(target)

    def arrive(*flags):
        run = succeed(cluster, "find -L . -type f | cut -c3-", *flags)
        return sorted(said(cluster, run))

    assert arrive("--files=project#.") == sorted(set(kept) - {"forced.log"})
    for words in (["init", "sub"], ["init"], ["add", "-f", "forced.log", "train.py"]):
        subprocess.run(["git", *words], cwd=monsoon.folder / "project", check=True)
    (monsoon.folder / "project/conf").symlink_to(".git/config")
    assert arrive("--files=project#.") == sorted(kept)
    assert arrive("--files=project/new/") == ["new/a.py"]
    # What is named is sent, and so is data.
    assert arrive("--files=project#.,project/.env") == sorted([*kept, ".env"])
    assert arrive("--files=project#.", "--input=project/rows") == sorted([*kept, "rows/1.log"])
    assert arrive("--files=project/build") == ["build/deep/x"]
    data = arrive("--input=project")
    assert "project/rows/1.log" in data
    assert not {"project/envlink", "project/new/up", "project/conf"} & set(data)
    assert not [name for name in data if name.endswith(".env") or ".git/" in name]
    said_so = cluster.run("submit", "--files=project/new", "--", "true").stderr
    assert "(.env, up)" in said_so or "(up, .env)" in said_so
    flags = ["--files=project", "--", "true"]
    assert "install git" in cluster.run("submit", *flags, status=1, env={"PATH": "/none"}).stderr


def test_output_names_a_folder_or_a_destination(cluster, monsoon):
    cluster.start(servers=0)
    text = 'echo scratch > scratch; echo kept > "$MONSOON_OUTPUT/model"'
    model = {"model": b"kept\n"}
    cluster.submit_script(text, "--output=./results/", "--wait")
    assert contents(monsoon.folder / "results") == model | {"scratch": b"scratch\n"}
    cluster.submit_script("echo in > both/model; echo out > model", "--output=both", "--wait")
    assert contents(monsoon.folder / "both") == {"model": b"in\n", "task-folder/model": b"out\n"}

    run = succeed(cluster, text, f"--output={monsoon.folder}/direct#results")
    assert contents(monsoon.folder / "direct") == model == fetched(cluster, run)
    assert "1 new file outside it will not be kept" in run.log()
    run = succeed(cluster, "echo astray > model", f"--output={monsoon.folder}/astray#results")
    assert contents(monsoon.folder / "astray") == {"model": b"astray\n"}

    run = succeed(cluster, text, f"--output={monsoon.folder}/net.prototxt/no#results")
    assert "the cluster keeps the outputs" in run.log()
    assert fetched(cluster, run) == model

    # The destination is spoilt once it has been checked.
    spoil = f"rmdir {monsoon.folder}/gone; touch {monsoon.folder}/gone made"
    run = cluster.submit_script(spoil, f"--output={monsoon.folder}/gone")
    assert "cannot save the output made" in reason(run)
    assert fetched(cluster, run) == {"made": b""}

    monsoon.write("direct/model", "lost\n")
    assert "not the file that the job wrote" in cluster.run("fetch", 3, "new", status=1).stderr
    assert "use `monsoon fetch 5`" in cluster.run("wait", 5).stderr
    cluster.submit_script("echo astray > model", "--output=elsewhere", "--wait")
    assert contents(monsoon.folder / "elsewhere") == {"model": b"astray\n"}


def test_a_stopped_task_delivers_and_a_later_attempt_replaces_all(cluster):
    cluster.start(servers=0)
    run = cluster.submit_script("echo half > state; echo ready; sleep 600")
    await_line(cluster, run, "ready")
    cluster.run("cancel", run.id)
    assert cluster.until(lambda: fetched(cluster, run), "its outputs") == {"state": b"half\n"}

    run = succeed(cluster, ": > of-$MONSOON_ATTEMPT; test $MONSOON_ATTEMPT = 2", "--attempts=2")
    assert fetched(cluster, run) == {"of-2": b""}


def test_mistakes_are_found_before_a_job_is_queued(cluster, monsoon):
    cluster.start(servers=0, workers=0)
    away = NET.replace("train_lmdb", "/nowhere/train_lmdb")
    for name, net in [
        ("type", away.replace("ReLU", "RELu")),
        ("bottom", away.replace('bottom: "conv"', 'bottom: "cnov"')),
    ]:
        monsoon.write(f"{name}.prototxt", net)
    train = ["--solver=solver.prototxt"]
    for flags, status, cause in [
        (["--files=absent", "--", "true"], 1, "cannot read absent"),
        (["--files=images#../up", "--", "true"], 1, "../up"),
        (["--files=images#/root", "--", "true"], 1, "/root"),
        (["--files=images#a,labels#a", "--", "true"], 2, 'two things would be called "a"'),
        (["--output=images", "--", "true"], 1, "a file is in the way"),
        (["--archives=train_lmdb", "--", "true"], 1, "is a folder"),
        (["--output=/tmp/x#..", "--", "true"], 2, "not a folder inside"),
        ([*train, "--set=net=type.prototxt"], 1, "RELu"),
        ([*train, "--set=net=bottom.prototxt"], 1, 'did you mean "conv"'),
        ([*train, "--weights=absent"], 1, "absent"),
        ([*train, "--weights=net.prototxt"], 1, "net.prototxt"),
    ]:
        assert cause in cluster.run("submit", *flags, status=status).stderr.splitlines()[-1]
    assert cluster.ask("jobs") == []


def test_an_archive_stays_inside_the_tasks_folder(cluster, monsoon):
    cluster.start(servers=0)
    write_archive(monsoon.folder / "bad.tgz", {"../../../escaped": b"x"})
    assert "bad.tgz" in reason(cluster.submit_script("true", "--archives=bad.tgz"))
    assert not list(monsoon.folder.rglob("escaped"))


def test_training_needs_no_shared_disk(cluster, monsoon):
    home = monsoon.folder / "home"
    monsoon.write("home/nets/net.prototxt", NET.replace("scale:", 'mean_file: "mean" scale:'))
    monsoon.write("home/solver.prototxt", SOLVER.replace('"net.', '"nets/net.') + "snapshot: 30")
    monsoon.run("convert", "mean", "train_lmdb", "home/nets/mean")
    train = ["--solver=home/solver.prototxt", "--threads=1"]
    monsoon.run("train", *train, "--max-iter=20", "--output=home/first")
    resume = [*train, "--snapshot=home/first/small_iter_20.solverstate"]
    tune = [*train, "--weights=home/first/small_iter_20.caffemodel"]
    monsoon.run("train", *resume, "--output=resumed")
    monsoon.run("train", *tune, "--output=tuned")

    cluster.start(workers=0)
    (monsoon.folder / "test_lmdb").rename(home / "checks")
    inputs = ["--input=train_lmdb", "--input=home/checks#test_lmdb"]
    runs = {"resumed": submit(cluster, *resume, *inputs), "tuned": submit(cluster, *tune, *inputs)}
    shutil.rmtree(home)
    shutil.rmtree(monsoon.folder / "train_lmdb")
    cluster.add_worker()
    for name, run in runs.items():
        run.wait()
        outputs = fetched(cluster, run)
        for model in ["small_iter_30.caffemodel", "small_iter_40.caffemodel"]:
            assert outputs[model] == (monsoon.folder / name / model).read_bytes()
            assert model.replace("caffemodel", "solverstate") in outputs
        assert json.loads(outputs["summary.json"])["model"] == "small_iter_40.caffemodel"


def test_data_may_exist_only_on_the_workers(cluster, monsoon):
    cluster.start(workers=0)
    monsoon.write("nets/net.prototxt", NET.replace("train_lmdb", "later") + HDF5_OUTPUT)
    flags = ["--solver=solver.prototxt", "--set=net=nets/net.prototxt"]
    run = submit(cluster, *flags, f"--output={monsoon.folder}/direct")
    (monsoon.folder / "train_lmdb").rename(monsoon.folder / "nets/later")
    cluster.add_worker()
    run.wait()
    assert {"small_iter_40.caffemodel", "summary.json", "seen.h5"} <= set(
        contents(monsoon.folder / "direct")
    )

    shutil.rmtree(monsoon.folder / "nets/later")
    cause = reason(submit(cluster, *flags))
    for part in [socket.gethostname(), f"{monsoon.folder}/later", "--input", "URL"]:
        assert part in cause


@pytest.mark.slow
def test_events_grow_and_an_announced_snapshot_outlasts_its_worker(cluster, monsoon):
    cluster.start()
    run = submit(
        cluster,
        "--solver=solver.prototxt",
        "--max-iter=1000000000",
        "--set=snapshot=300",
        "--cores=1",
    )
    cluster.until(lambda: "Snapshot small_iter_300" in run.log(), "a snapshot")

    def fetch_events():
        cluster.run("fetch", run.id, "board")
        return list((monsoon.folder / "board").rglob("*tfevents*"))

    with cluster.until(fetch_events, "an event file")[0].open("rb") as events:
        assert events.read()
        cluster.until(lambda: fetch_events() and events.read(), "more events in the open file")
    cluster.workers[0].stop()
    assert len(fetched(cluster, run, "--only=small_iter_300.*")) == 2


@pytest.mark.slow
def test_a_transfer_outlasts_the_scheduler_and_damage_is_found(cluster, monsoon):
    cluster.start(servers=0)
    data = os.urandom(24 << 20)
    (monsoon.folder / "data").write_bytes(data)
    incoming = cluster.scheduler.state / "vault/incoming"
    run = cluster.submit_script('cp "$HERE/data" .')
    cluster.until(
        lambda: list(incoming.glob("*")) or list(incoming.parent.glob("*/*/outputs/*")),
        "the transfer",
    )
    cluster.scheduler.restart()
    run.wait()
    assert fetched(cluster, run) == {"data": data}
    assert not list(incoming.glob("*"))

    (stored,) = incoming.parent.glob("jobs/1/outputs/*")
    with stored.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    earlier = monsoon.write("again/data", "earlier")
    assert "data is damaged" in cluster.run("fetch", run.id, "again", status=1).stderr
    assert contents(earlier.parent) == {"data": b"earlier"}
