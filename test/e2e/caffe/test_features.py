"""The formats of `features`, and both it and `test` over several workers."""

import csv
import json
import os
import signal
import subprocess

import numpy as np
import pytest
from harness import PROGRAM, ROOT, wait_until
from training import BATCH, CLASSES, RECORDS, Run, is_alive, write_database

FEATURES = ["features", "--blobs=score,label,loss", "--threads=1", "--device=cpu"]
TRAINED = ["--model=net.prototxt", "--weights=out/small_iter_40.caffemodel"]


@pytest.fixture
def trained(job):
    job.train()
    return job.monsoon


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("workers", [2, 5, 20])
def test_several_workers_give_what_one_does(trained, workers):
    trained.run(*FEATURES, *TRAINED, "--output=one")
    trained.run(*FEATURES, *TRAINED, "--output=many", "--workers", workers)
    assert files(trained.folder / "many") == files(trained.folder / "one")
    keys = (trained.folder / "many" / "keys.txt").read_text().splitlines()
    assert keys == [f"{number:08d}" for number in range(RECORDS)]
    labels = np.load(trained.folder / "many" / "label.npy")
    np.testing.assert_array_equal(labels, np.arange(RECORDS) % CLASSES)

    test = ["test", *TRAINED, "--threads=1", "--json", "--iterations=13"]
    assert trained.run(*test, "--workers", workers).stdout == trained.run(*test).stdout


def test_a_solver_names_the_net_and_the_batches(trained, job):
    result = trained.run(
        "test", "--solver=solver.prototxt", TRAINED[1], "--json", "--output=scores"
    )
    scores = json.loads((trained.folder / "scores" / "test.json").read_text())
    assert scores == json.loads(result.stdout)
    assert scores["iterations"] == RECORDS // BATCH
    assert scores["test"] == pytest.approx(job.summary()["test"])


def test_every_format_holds_the_same_rows(trained):
    for kind in ("npy", "jsonl", "csv", "lmdb"):
        trained.run(*FEATURES, *TRAINED, "--output=f", "--format", kind, "--iterations=14")
    folder = trained.folder / "f"
    scores, keys = np.load(folder / "score.npy"), (folder / "keys.txt").read_text().splitlines()
    assert keys[RECORDS:] == keys[: 2 * BATCH]

    lines = [json.loads(line) for line in (folder / "score.jsonl").read_text().splitlines()]
    assert [line["key"] for line in lines] == keys
    np.testing.assert_array_equal(np.float32([line["values"] for line in lines]), scores)
    losses = [json.loads(line) for line in (folder / "loss.jsonl").read_text().splitlines()]
    assert [line["key"] for line in losses] == [None] * 14

    header, *rows = csv.reader((folder / "score.csv").read_text().splitlines())
    assert header == ["key", "score_0", "score_1", "score_2"]
    assert [row[0] for row in rows] == keys
    np.testing.assert_array_equal(np.float32([row[1:] for row in rows]), scores)

    reader = 'layer { name: "d" type: "Data" top: "d" data_param { source: "%s" batch_size: 5 } }'
    net = trained.write("reader.prototxt", reader % "f/score.lmdb")
    trained.run("features", "--model", net, "--blobs=d", "--output=back")
    back = trained.folder / "back"
    np.testing.assert_array_equal(np.load(back / "d.npy").reshape(-1, CLASSES), scores)
    numbered = [f"{row:010d}_{key}" for row, key in enumerate(keys)]
    assert (back / "keys.txt").read_text().splitlines() == numbered
    assert "already exists" in trained.fails(*FEATURES, *TRAINED, "--output=f", "--format=lmdb")


def test_keys_and_names_stay_text(monsoon):
    names = ["=1+1.png", 'café, "noir".png', "-2.png"]
    for name in names:
        (monsoon.folder / name).write_bytes((ROOT / "test/files/palette.png").read_bytes())
    monsoon.write("list.txt", "".join(f"{name} -1\n" for name in names))
    net = monsoon.write(
        "net.prototxt",
        """layer { name: "in" type: "ImageData" top: "image" top: "@label"
                   image_data_param { source: "list.txt" batch_size: 2 } }
           layer { name: "log" type: "Log" bottom: "@label" top: "log" }""",
    )
    for kind in ("csv", "jsonl"):
        monsoon.run(
            "features", "--model", net, "--blobs=@label,log", "--output=.", "--format", kind
        )
    rows = list(csv.reader((monsoon.folder / "@label.csv").read_text().splitlines()))
    assert rows == [["key", "'@label"], ["'=1+1.png", "-1"], [names[1], "-1"], ["'-2.png", "-1"]]
    lines = (monsoon.folder / "log.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"key": name, "values": [None]} for name in names]


def test_a_workers_error_is_the_last_line(trained, job):
    job.edit("net.prototxt", "test_lmdb", "bad_lmdb")
    from_record_50 = np.where(np.arange(RECORDS) == 50, 9, 0)
    write_database(trained, "bad_lmdb", from_record_50)
    line = trained.fails(*FEATURES, *TRAINED, "--output=f", "--workers=4")
    assert "bad_lmdb" in line
    assert "label 9" in line
    assert not files(trained.folder / "f")


def start(monsoon, *flags):
    command = [PROGRAM, *FEATURES, *TRAINED, "--workers=2", *flags]
    process = subprocess.Popen(command, cwd=monsoon.folder, stderr=subprocess.PIPE, text=True)
    run = Run(process, None)
    wait_until(lambda: len(run.descendants().get("features", [])) == 2, "the workers")
    return process, run.descendants()["features"]


def test_a_killed_worker_changes_nothing(trained):
    trained.run(*FEATURES, *TRAINED, "--output=one", "--iterations=20000")
    process, workers = start(trained, "--output=many", "--iterations=20000")
    with process:
        os.kill(workers[1], signal.SIGKILL)
        assert "starting it again" in process.communicate(timeout=120)[1]
    assert process.returncode == 0
    assert files(trained.folder / "many") == files(trained.folder / "one")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(trained, number):
    process, workers = start(trained, "--output=f", "--iterations=1000000000")
    with process:
        try:
            wait_until(lambda: any(trained.folder.glob("f/*score*")), "the first rows")
            process.send_signal(number)
            process.communicate(timeout=120)
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_alive, workers)), "the workers to end")
    assert number == signal.SIGKILL or not files(trained.folder / "f")
