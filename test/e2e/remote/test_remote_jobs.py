"""A submitted job's remote inputs and outputs."""

import concurrent.futures
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from minio import KEY_ID, SECRET, running_minio
from stores import Web, isolate, read_tree, refusing_address
from training import read_model
from webhdfs import DataNode, NameNode

PARTS = {f"part-{i}": f"{i}\n".encode() for i in range(7)} | {"sub/a b+é": b"7\n"}

# Saves what the task found at "data" and on its standard input.
LOOK = """
import json, os, pathlib, sys
data = pathlib.Path("data")
files = {str(p.relative_to(data)): p.read_text() for p in data.rglob("*") if p.is_file()}
seen = {"files": files, "stdin": sys.stdin.read(), "variable": os.environ.get("INPUT_FILE_LIST")}
seen["list"] = data.read_text().splitlines() if data.is_file() else None
pathlib.Path(sys.argv[1], os.environ["MONSOON_RANK"]).write_text(json.dumps(seen))
"""


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "1")


@pytest.fixture
def hdfs(monkeypatch):
    with DataNode() as data, NameNode(data) as node:
        monkeypatch.setenv("MONSOON_WEBHDFS", f"webhdfs://{node.address}")
        for name, contents in (PARTS | {"_SUCCESS": b""}).items():
            data.write(f"/parts/{name}", contents)
        yield node


def run(cluster, *arguments, state="succeeded"):
    """Returns the status and the log."""
    number = cluster.run("submit", *arguments).stdout.strip()
    cluster.run("wait", number, status=0 if state == "succeeded" else 1)
    status = cluster.ask("status", number)
    assert status["state"] == state
    return status, cluster.run("logs", number).stdout


def look(cluster, url, mode, workers=3):
    flags = [f"--input={url}#data", f"--input-mode={mode}", f"--workers={workers}"]
    folder = Path(tempfile.mkdtemp(dir=cluster.job.folder))
    run(cluster, *flags, "--", sys.executable, "-S", "-c", LOOK, folder)
    return [json.loads((folder / str(rank)).read_text()) for rank in range(workers)]


def has_same_weights(contents, path):
    """A model also holds its layers' sources, so the files differ."""
    other = path.with_name("uploaded")
    other.write_bytes(contents)
    first, second = (
        [b.tolist() for bs in read_model(p).values() for b in bs] for p in (path, other)
    )
    return first == second != []


def test_each_way_of_giving_input_to_commands(cluster, hdfs):
    cluster.start(servers=0, slots=3)
    texts = {name: contents.decode() for name, contents in PARTS.items()}
    shares = [list(PARTS)[rank::3] for rank in range(3)]

    for seen in look(cluster, "hdfs:///parts", "whole"):
        assert seen["files"] == texts | {"_SUCCESS": ""}
    for seen, share in zip(look(cluster, "hdfs:///parts", "divide"), shares):
        assert seen["files"] == {name: texts[name] for name in share}
    assert len(hdfs.data.requests) == len(PARTS)

    for seen, share in zip(look(cluster, "hdfs:///parts/", "list"), shares):
        escaped = [name.replace(" b+é", "%20b%2B%C3%A9") for name in share]
        assert seen["list"] == [f"hdfs:///parts/{name}" for name in escaped]
        assert json.loads(seen["variable"]) == {"data": seen["list"]}
    assert len(hdfs.data.requests) == len(PARTS)

    hdfs.is_old, hdfs.data.cuts = True, [1, 1]
    for seen, share in zip(look(cluster, "hdfs:///parts", "stream"), shares):
        assert seen["stdin"] == "".join(texts[name] for name in share)


def test_index_pages_and_local_folders_are_divided_too(cluster):
    cluster.start(servers=0, slots=2)
    for name, contents in PARTS.items():
        cluster.monsoon.write(f"parts/{name}", contents.decode())
    with Web() as web:
        web.files |= {f"parts/{name}": contents for name, contents in PARTS.items()}
        for url in (f"{web.url}/parts", "parts", f"file://{cluster.job.folder}/parts"):
            shares = [sorted(seen["files"]) for seen in look(cluster, url, "divide", 2)]
            assert shares == [list(PARTS)[rank::2] for rank in range(2)]


def test_a_stream_joins_no_two_lines_and_leaves_binary_files_as_they_are(cluster):
    cluster.start(servers=0)
    for name, files, joined in [
        ("text", ["1,2", "", "3,é\r\n", "5,6", "7,8"], "1,2\n3,é\r\n5,6\n7,8"),
        ("binary", ["\0a", "b\1", "c", "\2d"], "\0ab\1c\2d"),
    ]:
        for index, text in enumerate(files):
            cluster.monsoon.write(f"{name}/{index}", text)
        assert look(cluster, name, "stream", 1)[0]["stdin"] == joined


def test_a_task_that_changes_its_input_does_not_change_the_cache(cluster, hdfs):
    cluster.start(servers=0)
    for _ in range(2):
        script = 'test "$(cat part-3)" = 3 && printf 9 1<>part-3'
        run(cluster, "--input=hdfs:///parts/part-3", "--", "sh", "-c", script)
    assert len(hdfs.data.requests) == 1


def test_a_broken_stream_is_not_taken_for_the_whole_but_a_reader_may_leave(cluster):
    cluster.start(servers=0)
    with Web() as web:
        web.files["big"] = bytes(1 << 20)
        flags = [f"--input={web.url}/big", "--input-mode=stream", "--"]
        run(cluster, *flags, "head", "-c1")
        web.faults = [("cut", 1000), 404]
        status, log = run(cluster, *flags, "sh", "-c", "wc -c; echo whole", state="failed")
    assert "HTTP 404" in status["reason"]
    assert "whole" not in log


@pytest.mark.parametrize("is_old", [False, True])
def test_outputs_are_uploaded_on_save_and_at_the_end(cluster, hdfs, tmp_path, is_old):
    cluster.start(servers=0)
    hdfs.is_old = is_old
    script = f"""mkdir sub; echo 1 > sub/a; echo ready
        until test -e {tmp_path}/go; do sleep 0.01; done; echo 2 > sub/a; : > empty"""
    number = cluster.run("submit", "--output=hdfs:///out", "--", "sh", "-c", script).stdout.strip()
    cluster.until(lambda: "ready" in cluster.run("logs", number).stdout, "the first file")
    cluster.run("save", number)
    assert hdfs.data.tree("/out") == {"sub/a": b"1\n"}
    (tmp_path / "go").touch()
    cluster.run("wait", number)
    assert hdfs.data.tree("/out") == {"sub/a": b"2\n", "empty": b""}


def test_a_store_that_fails_ends_that_job_alone_and_shows_no_credential(cluster, hdfs):
    cluster.start(slots=2)
    bystander = cluster.submit()
    bystander.advance()
    hdfs.token = "the-right-token"
    secret, shown = "a-secret-word", []
    with refusing_address() as dead:
        for flags, cause in [
            (["--input=hdfs:///absent?delegation=the-right-token"], "FileNotFoundException"),
            (["--input=hdfs:///parts", f"--env=MONSOON_WEBHDFS_TOKEN={secret}"], "InvalidToken"),
            (["--output=hdfs:///private?delegation=the-right-token"], "Permission denied"),
            ([f"--input=http://name:{secret}@{dead}/a"], "connect"),
            (["--input=s3://bucket/a", f"--env=AWS_ENDPOINT_URL=http://{dead}"], "s3://bucket/a"),
        ]:
            status, log = run(cluster, *flags, "--", "echo", "began", state="failed")
            assert cause in status["reason"]
            assert "began" not in log
            shown += [json.dumps(status), log, cluster.run("status", status["id"]).stdout]
    shown += [json.dumps(cluster.ask("jobs")), *(daemon.log() for daemon in cluster.daemons())]
    assert not [text for text in shown if secret in text or hdfs.token in text]
    bystander.advance()


def test_training_reads_writes_and_resumes_through_urls(job, hdfs):
    job.train(output="local")
    for name, contents in read_tree(job.folder / "train_lmdb").items():
        hdfs.data.write(f"/train/{name}", contents)
    job.edit("net.prototxt", '"train_lmdb"', '"hdfs:///train"')
    job.environment |= {name: os.environ[name] for name in os.environ.keys() - {"TMPDIR"}}
    hdfs.token = job.environment["MONSOON_WEBHDFS_TOKEN"] = "the-right-token"

    result = job.train("--set=snapshot=20", output=f"hdfs:///out?delegation={hdfs.token}")
    written = hdfs.data.tree("/out")
    uploaded = written["small_iter_40.caffemodel"]
    assert has_same_weights(uploaded, job.model("local"))
    assert "Model: hdfs:///out/small_iter_40.caffemodel?delegation=***" in result.stdout
    assert hdfs.token not in result.stdout + result.stderr + repr(written)
    assert any("tfevents" in name for name in written)
    assert not any(job.temporary.iterdir())

    resumed = job.trained_bytes("--snapshot=hdfs:///out/small_iter_20.solverstate")
    assert resumed == uploaded
    assert "Permission denied" in job.fails(output="hdfs:///private")[-1]


def test_no_output_of_training_has_a_urls_password(cluster, job):
    job.monsoon.run("convert", "mean", "train_lmdb", "mean")
    cluster.start()
    with Web() as web:
        web.files["db/data.mdb"] = (job.folder / "train_lmdb/data.mdb").read_bytes()
        web.files["mean"] = (job.folder / "mean").read_bytes()
        url = web.url.replace("://", "://name:swordfish@")
        job.edit("net.prototxt", '"train_lmdb"', f'"{url}/db"')
        job.edit("net.prototxt", "scale:", f'mean_file: "{url}/mean?sig=swordfish" scale:')
        result = job.train(output=f"{url}/out")
        _, log = run(cluster, *job.arguments([], f"{url}/submitted"))
    assert {"out/small_iter_40.solverstate", "submitted/summary.json"} < set(web.files)
    assert b"://***@127.0.0.1" in web.files["out/small_iter_40.caffemodel"]
    assert not [name for name, contents in web.files.items() if b"swordfish" in contents]
    assert "swordfish" not in result.stdout + result.stderr + log


def test_training_keeps_what_it_could_not_upload(job):
    with Web() as web:
        web.faults = [403] * 9
        line = job.fails(output=f"{web.url}/out")[-1]
    assert "access is denied" in line
    assert (job.folder / line.split()[-1] / "small_iter_40.caffemodel").is_file()


def test_features_writes_to_a_url(job, hdfs):
    job.train()
    flags = ["--model=net.prototxt", f"--weights={job.model()}", "--blobs=score", "--format=lmdb"]
    for output in ("local", "hdfs:///out"):
        job.monsoon.run("features", *flags, "--device=cpu", f"--output={output}")
    assert hdfs.data.tree("/out") == read_tree(job.folder / "local") != {}


@pytest.mark.slow
def test_s3_with_a_real_minio(cluster, monkeypatch, tmp_path):
    with running_minio(tmp_path) as minio:
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
        keys = f"aws_access_key_id={KEY_ID}\r\naws_secret_access_key = {SECRET}\r\n"
        cluster.monsoon.write("home/.aws/credentials", f"[other]\n[default]\n{keys}")
        cluster.start(slots=2)
        minio.put("bucket")
        # More than a page of a listing.
        objects = {f"{i:04}": b"" for i in range(1001)} | {"z/a b+é=&%41?.txt": b"odd"}
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(minio.put, [f"bucket/in/{name}" for name in objects], objects.values()))
        minio.put("bucket/input-too", b"beside it")
        for rank, seen in enumerate(look(cluster, "s3://bucket/in", "list", 2)):
            assert seen["list"] == [f"s3://bucket/in/{name}" for name in list(objects)[rank::2]]

        for contents in (b"odd", b"new"):
            minio.put("bucket/in/z/a b+é=&%41?.txt", contents)
            [seen] = look(cluster, "s3://bucket/in/z", "whole", 1)
            assert seen["files"] == {"a b+é=&%41?.txt": contents.decode()}
        presigned = minio.url + minio.presign("GET", "bucket/input-too")
        assert look(cluster, presigned, "stream", 1)[0]["stdin"] == "beside it"

        big = os.urandom((32 << 20) + 1)
        (tmp_path / "big").write_bytes(big)
        run(cluster, "--output=s3://bucket/out", "--", "cp", tmp_path / "big", "b g")
        contents, headers = minio.ask("GET", "bucket/out/b g")
        assert contents == big
        assert headers["ETag"].endswith('-3"')
        assert b"<Upload>" not in minio.get("bucket", uploads="")

        cluster.job.train(output="local")
        minio.put("bucket/db/data.mdb", (tmp_path / "train_lmdb/data.mdb").read_bytes())
        cluster.job.edit("net.prototxt", '"train_lmdb"', '"s3://bucket/db"')
        run(cluster, *cluster.job.arguments([], "s3://bucket/model"))
        uploaded = minio.get("bucket/model/small_iter_40.caffemodel")
        assert has_same_weights(uploaded, cluster.job.model("local"))

        wrong = [f"--env=AWS_ACCESS_KEY_ID={KEY_ID}", "--env=AWS_SECRET_ACCESS_KEY=a-wrong-one"]
        for flags, cause in [
            (["--input=s3://bucket/absent"], "does not exist"),
            (["--output=s3://no-bucket/out"], "NoSuchBucket"),
            (["--input=s3://bucket/input-too", *wrong], "SignatureDoesNotMatch"),
        ]:
            status, log = run(cluster, *flags, "--", "true", state="failed")
            assert cause in status["reason"]
            assert "a-wrong-one" not in json.dumps(status) + log
