"""URLs where a file is read: what the transfer and the cache do when a server misbehaves."""

import concurrent.futures
import email.utils
import fcntl
import io
import os
import subprocess
import threading
import time
import urllib.parse

import numpy as np
import pytest
from harness import CASES, PROGRAM, wait_until
from stores import (
    Web,
    WebDav,
    isolate,
    list_input,
    make_certificate,
    read_tree,
    refusing_address,
    submit,
)
from webhdfs import DataNode, Gateway, Kerberos, NameNode, realm

NET = """layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 25000 } } }
layer { name: "y" type: "Power" bottom: "x" top: "y" }"""


def array(seed):
    stream = io.BytesIO()
    np.save(stream, np.random.default_rng(seed).random((1, 25000), np.float32))
    return stream.getvalue()


class Reader:
    """Passes a remote array through a net that changes nothing."""

    def __init__(self, monsoon):
        self.monsoon = monsoon
        monsoon.write("identity.prototxt", NET)

    @staticmethod
    def arguments(url, output="out"):
        flags = ["--model=identity.prototxt", "--blobs=y", "--device=cpu", f"--output={output}"]
        return ["features", *flags, f"--input=x={url}"]

    def expect(self, url, seed, output="out"):
        self.monsoon.run(*self.arguments(url, output))
        read = np.load(self.monsoon.folder / output / "y.npy")
        assert np.array_equal(read, np.load(io.BytesIO(array(seed))))

    def fails(self, url):
        return self.monsoon.fails(*self.arguments(url))

    def cached(self):
        return sorted(path.name for path in self.monsoon.folder.glob("cache/v1/*/*"))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture
def reader(monsoon):
    return Reader(monsoon)


@pytest.mark.parametrize(("validator", "count"), [("ETag", 2), ("Last-Modified", 2), (None, 3)])
def test_a_file_is_fetched_again_only_if_it_may_have_changed(reader, web, validator, count):
    web.validator = validator
    for seed in (1, 1, 2):
        web.files["a b é.npy"] = array(seed)
        reader.expect(f"{web.url}/a b %C3%A9.npy", seed)
    assert len(web.downloads("a b é.npy")) == count


def test_failures_are_retried_and_a_broken_transfer_is_resumed(reader, web, monkeypatch):
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "2")
    web.files["a.npy"] = array(1)
    web.faults = [503, ("cut", 1000), 429, ("cut", 500), ("cut", 1)]
    reader.expect(f"{web.url}/a.npy", 1)
    offsets = [1000, 1000, 1500, 1501]
    assert web.downloads("a.npy") == [None, None, *(f"bytes={each}-" for each in offsets)]


@pytest.mark.parametrize(
    "trait",
    [("has_ranges", False), ("validator", None), ("head_status", 405), ("head_status", 200)],
)
def test_a_plain_server_will_do(reader, web, trait):
    setattr(web, *trait)
    web.files["a.npy"] = array(1)
    web.redirects["moved.npy"] = "/a.npy"
    web.faults = [None] * (3 if web.head_status else 1) + [("cut", 1000)]
    reader.expect(f"{web.url}/moved.npy", 1)
    assert not web.faults


def test_two_versions_are_never_spliced(reader, web):
    web.files["a.npy"] = array(1)
    web.faults = [("cut", 1000), lambda _: web.files.update({"a.npy": array(2)})]
    assert "changed while it was being read" in reader.fails(f"{web.url}/a.npy")
    assert reader.cached() == []
    reader.expect(f"{web.url}/a.npy", 2)


def test_a_failure_names_the_url_and_its_cause_but_no_credential(reader, web, monkeypatch):
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "1")
    web.token = "right-token"
    web.files |= {"a.npy": array(1), "text.npy": b"some text"}
    web.redirects |= {"loop": "/loop?token=right-token", "local": f"file://{CASES}/data"}
    web.faults = [500, 500]
    site, shown = f"http://name:password@{web.address}", f"http://***@{web.address}"
    for name, cause in [
        ("a.npy", "the server failed (HTTP 500) (tried 2 times)"),
        ("absent", "it does not exist (HTTP 404)"),
        ("text.npy", "npy"),
        ("loop", "redirects"),
        ("local", "not allowed"),
    ]:
        line = reader.fails(f"{site}/{name}?token=right-token")
        assert cause in line.partition(f"{shown}/{name}?token=***")[2]
    assert "access is denied" in reader.fails(f"{site}/a.npy?token=wrong")
    with refusing_address() as address:
        assert "connect" in reader.fails(f"http://{address}/a.npy")
    assert "the known schemes are" in reader.fails(f"ftp://{web.address}/a.npy")
    assert "set MONSOON_WEBHDFS" in reader.fails("hdfs:///a.npy")


@pytest.mark.parametrize("is_date", [False, True])
def test_a_server_that_asks_for_a_pause_is_given_it(reader, web, monkeypatch, is_date):
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "1")
    web.files["a.npy"] = array(1)
    ready_at, answer = [], web.answer

    def answer_when_ready(request):
        if not ready_at:
            ready_at.append(int(time.time()) + pause)
        if time.time() >= ready_at[0]:
            return answer(request)
        after = email.utils.formatdate(ready_at[0], usegmt=True) if is_date else pause
        return request.reply(429, headers={"Retry-After": after})

    web.answer, pause = answer_when_ready, 2
    reader.expect(f"{web.url}/a.npy", 1)
    ready_at, pause = [], 86400
    assert "asks to be left alone" in reader.fails(f"{web.url}/a.npy")


def test_an_index_page_gives_every_file_below_it_once(cluster, web):
    cluster.start(servers=0)
    links = {
        "2026-12-01T00:00:00.csv": '<a href="./2026-12-01T00:00:00.csv">',
        "12:30.csv": '<a href="12:30.csv">',
        "R&D.csv": '<a href="R&amp;D.csv">',
        "it's é€.csv": '<a href="it&#39;s &#xE9;&#8364;.csv">',
        "absolute": '<A class="a>b" HREF = "/in/absolute">',
        "whole": f"<a\nhref='{web.url}/in/whole'>",
        "no-scheme": f"<a href=//{web.address}/in/no-scheme>",
        "round": '<a href="../in/round?download=1#top">',
        "sub/a": '<a href="sub/a"><a href="sub"><a href="sub/?C=N">',
        "based/b": '<a href="based/">',
    }
    others = ["../", "/", "?C=N", "#top", "mailto:a", "/input/a", "index.php?sort=size", "."]
    page = "".join([*links.values(), *(f'<a href="{each}">' for each in others)]) * 2
    page += """<!-- <a href="gone"> --><script>'<a href="gone">'</script><link href="style">"""
    web.files |= {f"in/{name}": b"1" for name in links}
    web.pages |= {"in/": page, "in/based/": '<base href="/"><a href="in/based/b">'}
    expected = [f"{web.url}/in/{urllib.parse.quote(name)}" for name in sorted(links)]
    assert list_input(cluster, f"{web.url}/in") == expected

    web.pages["in/"] = '<a href="../">'
    assert "no files" in submit(cluster, f"--input={web.url}/in/", "--", "true", status=1)
    web.pages["in/"], web.files["in/_SUCCESS"] = '<a href="_SUCCESS">', b"1"
    flags = [f"--input={web.url}/in/", "--input-mode=divide", "--", "true"]
    assert "no files to divide" in submit(cluster, *flags, status=1)


def test_folders_are_made_and_listed_on_webdav(cluster):
    cluster.start(servers=0)
    for refusal in [(405,), (200, b"This is WebDAV.", {"Content-Type": "text/html"})]:
        with WebDav(refusal) as dav:
            script = "mkdir sub; echo 1 > 'sub/a b'; : > empty"
            submit(cluster, f"--output={dav.url}/runs/7", "--", "sh", "-c", script)
            expected = [f"{dav.url}/runs/7/{name}" for name in ("empty", "sub/a%20b")]
            assert list_input(cluster, f"{dav.url}/runs") == expected


def test_a_silent_server_is_given_up_on(reader, web, monkeypatch):
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "0")
    monkeypatch.setenv("MONSOON_STORE_TIMEOUT", "1")
    web.files["a.npy"] = array(1)
    web.faults = [lambda request: request.rfile.read(1) or 500]
    assert "silent for 1 s" in reader.fails(f"{web.url}/a.npy")


def test_https_needs_a_trusted_certificate_and_stays_secure(reader, web, monkeypatch, tmp_path):
    certificate = make_certificate(tmp_path)
    with Web(certificate) as secure:
        secure.files["a.npy"] = web.files["a.npy"] = array(1)
        secure.redirects["down.npy"] = f"{web.url}/a.npy"
        assert "certificate" in reader.fails(f"{secure.url}/a.npy")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        reader.expect(f"{secure.url}/a.npy", 1)
        assert "not allowed" in reader.fails(f"{secure.url}/down.npy")
    assert web.requests == []


def test_concurrent_readers_share_one_download(reader, web):
    web.files["a.npy"] = array(1)
    web.faults = [lambda _: wait_until(lambda: len(web.requests) > 4, "all to ask") and None]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: reader.expect(f"{web.url}/a.npy", 1, f"out{i}"), range(4)))
    assert web.downloads("a.npy") == [None]


def test_a_killed_download_is_continued_by_the_next(reader, web):
    web.files["a.npy"] = array(1)
    is_resuming = threading.Event()
    web.faults = [("cut", 4000), lambda request: is_resuming.set() or request.rfile.read(1) or 500]
    command = [PROGRAM, *reader.arguments(f"{web.url}/a.npy")]
    with subprocess.Popen(command, cwd=reader.monsoon.folder) as process:
        has_stalled = is_resuming.wait(60)
        process.kill()
    assert has_stalled
    reader.expect(f"{web.url}/a.npy", 1)
    assert web.downloads("a.npy") == [None, "bytes=4000-", "bytes=4000-"]


def test_the_cache_evicts_the_least_recently_used(reader, web, monkeypatch):
    monkeypatch.setenv("MONSOON_CACHE_SIZE", "260K")
    web.files |= {f"{seed}.npy": array(seed) for seed in range(3)}
    for seed in (0, 1, 0, 2):
        reader.expect(f"{web.url}/{seed}.npy", seed)
    assert reader.cached() == ["0.npy", "2.npy"]
    monkeypatch.setenv("MONSOON_CACHE_SIZE", "1K")
    reader.expect(f"{web.url}/1.npy", 1)
    assert reader.cached() == ["1.npy"]


def test_the_cache_is_locked_in_the_way_that_nfs_shares(reader, web, monkeypatch, tmp_path):
    """Another host's lock shows here as one on a range of a regular file."""
    web.files |= {f"{seed}.npy": array(seed) for seed in range(2)}
    reader.expect(f"{web.url}/0.npy", 0)
    [entry] = tmp_path.glob("cache/v1/*-*")
    monkeypatch.setenv("MONSOON_CACHE_SIZE", "1K")
    with (tmp_path / "cache/v1/.locks").open("r+") as locks:
        fcntl.lockf(locks, fcntl.LOCK_SH, 1, int(entry.name[:15], 16))
        reader.expect(f"{web.url}/1.npy", 1)
    assert reader.cached() == ["0.npy", "1.npy"]


def test_a_file_in_use_is_not_evicted(job, reader, web, monkeypatch):
    web.files |= read_tree(job.folder) | {"a.npy": array(1)}
    job.edit("net.prototxt", '"train_lmdb"', f'"{web.url}/train_lmdb"')
    with job.running(output="trained") as run:
        run.wait_for_iteration(0)
        monkeypatch.setenv("MONSOON_CACHE_SIZE", "1K")
        reader.expect(f"{web.url}/a.npy", 1)
        assert reader.cached() == ["a.npy", "data.mdb"]


@pytest.mark.parametrize(
    ("case", "blob"),
    [
        ("data-mean-file", "data"),
        ("image-data", "data"),
        ("hdf5-data", "target"),
        ("infogain-multinomial", "infogain"),
    ],
)
def test_every_source_of_a_net_can_be_a_url(monsoon, web, case, blob):
    for folder in ("data", case):
        web.files |= {f"{folder}/{name}": data for name, data in read_tree(CASES / folder).items()}
    web.files["data/hdf5/list.txt"] = f"../hdf5/0.h5\n{web.url}/data/hdf5/1.h5\n".encode()
    net = (CASES / case / "net.prototxt").read_text()
    monsoon.write("net.prototxt", net.replace("../data/", f"{web.url}/data/"))
    for output, model, weights in [
        ("near", CASES / case / "net.prototxt", f"file://{CASES}/{case}/initial.caffemodel"),
        ("far", "net.prototxt", f"{web.url}/{case}/initial.caffemodel"),
    ]:
        flags = [f"--model={model}", f"--weights={weights}", f"--output={output}", "--device=cpu"]
        monsoon.run("features", *flags, f"--blobs={blob}", "--iterations=5")
    assert read_tree(monsoon.folder / "far") == read_tree(monsoon.folder / "near") != {}
    asked = [each[:2] for each in web.requests]
    assert len(asked) == len(set(asked)) > 2


def test_webhdfs_passes_over_a_standby_and_a_dead_namenode(reader, monkeypatch):
    monkeypatch.setenv("HADOOP_USER_NAME", "data owner")
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "1")
    with (
        DataNode() as data,
        NameNode(data) as first,
        NameNode(data) as second,
        refusing_address() as dead,
    ):
        nodes = f"webhdfs://{dead},{first.address},{second.address}"
        monkeypatch.setenv("MONSOON_WEBHDFS", f"cluster={nodes}")
        first.is_standby = True
        data.write("/a=1/x+y.npy", array(1))
        data.cuts = [700]
        reader.expect("hdfs://cluster:8020/a=1/x+y.npy", 1)
        assert [each[2]["offset"] for each in data.requests] == ["0", "700"]
        assert second.users == {"data owner"}

        first.is_standby, second.is_standby = False, True
        data.write("/a=1/x+y.npy", array(2))
        reader.expect("hdfs://cluster:8020/a=1/x+y.npy", 2)
        assert "FileNotFoundException" in reader.fails(f"{nodes}/absent")
        assert "Permission denied" in reader.fails(f"{nodes}/private")
        first.is_standby = True
        assert "no NameNode is active" in reader.fails(f"{nodes}/a=1/x+y.npy")


def test_an_hdfs_url_reaches_the_cluster_that_it_names_or_none(reader, monkeypatch):
    with DataNode() as one, NameNode(one) as first, DataNode() as two, NameNode(two) as second:
        one.write("/a.npy", array(1))
        two.write("/a.npy", array(2))
        monkeypatch.setenv("MONSOON_WEBHDFS", f"{first.url} old,nn:9000={second.url}")
        for host, seed in [("", 1), ("127.0.0.1:8020", 1), ("OLD:8020", 2), ("nn:9000", 2)]:
            reader.expect(f"hdfs://{host}/a.npy", seed)
        asked = len(first.requests + second.requests)
        for host in ("other", "nn:8020"):
            assert f'no cluster "{host}"' in reader.fails(f"hdfs://{host}/a.npy")
        assert len(first.requests + second.requests) == asked


def test_webhdfs_is_reached_through_a_gateway(reader, monkeypatch):
    with DataNode() as data, Gateway(data) as gateway:
        data.url = f"{gateway.url}/gateway/data"
        for seed, end in enumerate(["", "/", "/webhdfs/v1"]):
            data.write("/a.npy", array(seed))
            address = f"http://me:word@{gateway.address}/gateway/default{end}"
            monkeypatch.setenv("MONSOON_WEBHDFS", address)
            reader.expect("hdfs:///a.npy", seed)


def test_webhdfs_passes_over_dead_datanodes(reader, monkeypatch):
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "0")
    with (
        DataNode() as data,
        NameNode(data) as node,
        refusing_address() as one,
        refusing_address() as two,
    ):
        node.dead = [one, two]
        data.write("/a.npy", array(1))
        url = f"webhdfs://{node.address}"
        reader.monsoon.run(*reader.arguments(f"{url}/a.npy", f"{url}/out"))
        assert data.tree("/out")["y.npy"].endswith(array(1)[128:])


def test_webhdfs_takes_a_delegation_token_over_tls(reader, monkeypatch, tmp_path):
    certificate = make_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with DataNode(certificate) as data, NameNode(data, certificate) as node:
        node.token = "the-right-token"
        data.write("/a.npy", array(1))
        url = f"swebhdfs://{node.address}/a.npy"
        assert "Kerberos ticket or MONSOON_WEBHDFS_TOKEN" in reader.fails(url)
        monkeypatch.setenv("MONSOON_WEBHDFS_TOKEN_FILE", str(tmp_path / "token"))
        (tmp_path / "token").write_text("an-expired-one\n")
        assert "InvalidToken: token *** is not known" in reader.fails(url)
        reader.expect(f"{url}?delegation=the-right-token", 1)
        monkeypatch.setenv("MONSOON_WEBHDFS_TOKEN", "the-right-token")
        reader.expect(url, 1)

        data.write("/a.npy", array(2))
        data.url = f"http://{data.address}"
        assert "not https" in reader.fails(url)


@pytest.mark.slow
def test_webhdfs_takes_a_kerberos_ticket(job, reader, monkeypatch, tmp_path):
    with realm(tmp_path, monkeypatch) as log_in, DataNode() as data, NameNode(data) as node:
        node.kerberos = Kerberos()
        data.write("/a.npy", array(1))
        assert "Kerberos ticket" in reader.fails(f"webhdfs://{node.address}/a.npy")
        log_in()
        reader.expect(f"webhdfs://{node.address}/a.npy", 1)
        job.environment |= os.environ
        job.train(output=f"webhdfs://{node.address}/out")
        assert "summary.json" in data.tree("/out")
        assert node.users == {"trainer@TEST"}
        assert not any(headers["Authorization"] for *_, headers in data.requests)
