"""What a task cannot reach on its worker's host, and what it still can. Every secret here is made
by the test, in its own folder."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import Submitted
from stores import Web, isolate
from tasks import await_line, fetched, reason, said, succeed, task_folders
from webhdfs import DataNode, NameNode

# Runs a program on a host that lacks some system calls, as a container's does.
WITHOUT = """
import ctypes, os, platform, struct, sys
numbers = {"landlock": 444, "namespaces": {"x86_64": 272, "aarch64": 97}[platform.machine()]}
code = struct.pack("HBBI", 0x20, 0, 0, 0)
for name in sys.argv[1].split(","):
    code += struct.pack("HBBIHBBI", 0x15, 0, 1, numbers[name], 6, 0, 0, 0x50000 | 38)
code = ctypes.create_string_buffer(code + struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0 and prctl(22, word(2), program) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""
ASK_LANDLOCK = "import ctypes; print(ctypes.CDLL(None).syscall(444, None, ctypes.c_ulong(0), 1))"
LANDLOCK = int(subprocess.check_output([sys.executable, "-c", ASK_LANDLOCK]))
HAS_NAMESPACES = subprocess.run(["unshare", "-Urm", "true"], check=False).returncode == 0

needs_namespaces = pytest.mark.skipif(not HAS_NAMESPACES, reason="no user namespaces here")
each_means = pytest.mark.parametrize(
    "means",
    [
        pytest.param("namespaces", marks=needs_namespaces),
        pytest.param("landlock", marks=pytest.mark.skipif(LANDLOCK < 2, reason="no Landlock here")),
    ],
)


def without(names):
    return [sys.executable, "-S", "-c", WITHOUT, names]


def start(cluster, means, *flags, servers=0, slots=1):
    cluster.start(servers=servers, workers=0)
    cluster.add_worker(slots, *flags, prefix=without("namespaces") if means == "landlock" else ())
    cluster.await_nodes()


def readable(cluster, paths, *flags):
    text = "".join(
        f'head -c1 "{path}" 2>/dev/null | grep -aq "" && echo "{path}"\n' for path in paths
    )
    return said(cluster, succeed(cluster, text + "true", *flags))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "0")


@pytest.fixture
def hdfs(monkeypatch, monsoon):
    """A store that only the worker has the token for."""
    with DataNode() as data, NameNode(data) as node:
        node.token = "the-workers-token"
        data.write("/in/rows", b"rows\n")
        monkeypatch.setenv("MONSOON_WEBHDFS", f"webhdfs://{node.address}")
        monkeypatch.setenv(
            "MONSOON_WEBHDFS_TOKEN_FILE", str(monsoon.write("own/token", node.token))
        )
        yield node


@each_means
def test_a_task_reads_no_keys_no_secrets_and_nothing_of_another_job(
    cluster, monsoon, monkeypatch, hdfs, means
):
    names = ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "HF_TOKEN", "SITE_WORD", "LENT_TOKEN"]
    names += ["PGPASS", "ADMINPASS", "DB_PASS", "DB_PWD", "PASSWD_2"]
    monkeypatch.setenv("FIRST_PWD", str(monsoon.folder / "home"))
    for name in [*names, "SITE_NAME"]:
        monkeypatch.setenv(name, f"value-of-{name}")
    monkeypatch.setenv("DATABASE_URL", "postgres://name:swordfish@127.0.0.1/x")
    files = [".aws/credentials", ".netrc", ".ssh/id", ".config/monsoon/cluster.json", "diary"]
    secrets = [monsoon.write(f"home/{name}", "secret") for name in files]
    shown = [monsoon.write(name, "data") for name in ("home/data", "home/.kube/config")]
    flags = ["--hide=SITE_WORD", "--hide=home/diary", "--share=LENT_TOKEN", "--share=home/.kube"]
    start(cluster, means, *flags, servers=1, slots=2)
    cluster.run("credentials", "issue", "analyst", "--output=scheduler/analyst.json")
    monsoon.run("keys", "--scheduler=127.0.0.1:7400", "--output=far/keys")
    cluster.run("credentials", "issue", "guest", "--output=far/guest.json")
    secrets += [
        monsoon.folder / "far" / f"{name}.json"
        for name in ("guest", "keys/cluster", "keys/scheduler")
    ]

    for name in ("home/cluster.json", "home/lab.json", "home/Downloads/cluster.json", "copy.json"):
        secrets.append(monsoon.write(name, cluster.file.read_text()))
    shown.append(monsoon.write("home/settings.json", "{}"))

    text = "echo mine > notes; echo at $$ $PWD; sleep 600"
    other = cluster.submit_script(text, "--input=hdfs:///in/rows", "--env=OWN=1")
    pid, folder = await_line(cluster, other, "at ").split()
    secrets += [
        Path(folder, "notes"),
        Path(folder, "../cluster.json"),
        monsoon.folder / "own/token",
    ]
    (cached,) = (path for path in monsoon.folder.rglob("rows") if "v1" in path.parts)
    secrets += [cached, monsoon.write("server0/checkpoints-1/part", "weights")]
    secrets += [*cluster.scheduler.state.glob("*.json"), cluster.scheduler.state / "jobs.mdb"]
    for each in [pid, "$PPID", *(daemon.pid for daemon in cluster.daemons())]:
        secrets += [f"/proc/{each}/{name}" for name in ("environ", "maps", f"root{cluster.file}")]
    assert readable(cluster, [*secrets, *shown]) == list(map(str, shown))

    run = succeed(cluster, "env > variables", "--env=HF_TOKEN=the-jobs-own")
    variables = fetched(cluster, run)["variables"].decode()
    values = {line for line in variables.splitlines() if "value-of-" in line or "sword" in line}
    assert values == {"SITE_NAME=value-of-SITE_NAME", "LENT_TOKEN=value-of-LENT_TOKEN"}
    assert "HF_TOKEN=the-jobs-own" in variables

    if LANDLOCK >= 6:
        others = [pid, "$PPID", cluster.workers[0].pid]
        succeed(cluster, " && ".join(["kill -0 $$", *(f"! kill -0 {each}" for each in others)]))
    succeed(cluster, '! mv "$HERE/home" "$HERE/moved" && ! touch "$HERE/scheduler/new"')
    cluster.run("cancel", other.id)
    cluster.until(lambda: not task_folders(cluster.workers[0]), "the tasks' folders to go")


@each_means
def test_a_runner_uses_the_workers_credentials_and_hands_none_over(cluster, monsoon, hdfs, means):
    monsoon.write("home/data", "")
    start(cluster, means)
    token = monsoon.folder / "own/token"
    links = f"ln -s {token} a; ln -s {cluster.file} b; ln -s /proc/self/environ c; cp rows made"
    succeed(cluster, links, "--input=hdfs:///in/rows", "--output=hdfs:///out")
    assert hdfs.data.tree("/out") == {"made": b"rows\n"}

    succeed(cluster, "echo made > made", f"--output={monsoon.folder}/beside the state")
    assert (monsoon.folder / "beside the state/made").read_text() == "made\n"

    succeed(cluster, '! (mkdir -p "$HERE/home/.aws"; echo > "$HERE/home/.aws/config")')

    monsoon.write("links/plain", "")
    (monsoon.folder / "links/token").symlink_to(token)
    for flags in [
        [f"--input=file:{token}", "--input-mode=stream"],
        [f"--input=file:{monsoon.folder}/links", "--input-mode=stream"],
        [f"--archives=file:{token}"],
        [f"--output={cluster.scheduler.state}/new"],
    ]:
        assert "hidden from tasks" in reason(cluster.submit_script("cat", *flags))
    assert not (cluster.scheduler.state / "new").exists()

    with DataNode() as data, NameNode(data) as node:
        node.token = hdfs.token
        data.write("/rows", b"")
        reason(cluster.submit_script("true", f"--input=webhdfs://{node.address}/rows"))
        assert node.requests
        assert hdfs.token not in repr(node.requests)
        succeed(cluster, "true", f"--input=webhdfs://{hdfs.address}/in/rows")
        flags = ["--input=hdfs:///rows", f"--env=MONSOON_WEBHDFS=webhdfs://{node.address}"]
        run = cluster.submit_script("true", *flags)
        reason(run)
        assert "the worker's credentials are not used" in run.log()
        succeed(cluster, "true", *flags, f"--env=MONSOON_WEBHDFS_TOKEN={node.token}")


@each_means
def test_training_shares_memory_with_its_server_and_writes_to_a_shared_path(cluster, job, means):
    (job.folder / "out").mkdir()
    start(cluster, means, servers=1)
    with Web() as web:
        web.files["large"] = bytes(16 << 20)
        run = cluster.submit(f"--input={web.url}/large")
        run.advance()
    (folder,) = task_folders(cluster.workers[0])
    (cached,) = job.folder.glob("**/v1/*/large")
    assert (folder / "work/large").samefile(cached)
    assert "monsoon-region" in Path(f"/proc/{cluster.servers[0].pid}/maps").read_text()
    run.finish_as_if_undisturbed([])


@each_means
def test_a_task_cannot_change_its_inputs_original(cluster, monsoon, means):
    start(cluster, means)
    original = monsoon.write("shared/data/rows", "before")
    succeed(cluster, "echo after > data/rows && grep after data/rows", "--input=shared/data")
    text = "grep before data/rows && ! (echo after > data/rows) && touch made"
    for mode in ("whole", "divide"):
        succeed(cluster, text, f"--input=file:{original.parent}", f"--input-mode={mode}")
    assert original.read_text() == "before"


def test_a_host_without_means_takes_other_peoples_jobs_only_if_told_to(cluster, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the-workers")
    cluster.start(servers=0, workers=0)
    worker = cluster.add_worker(prefix=without("namespaces,landlock"))
    cluster.await_nodes()
    assert "--trust-tasks" in worker.log()
    cluster.run("credentials", "issue", "analyst")
    words = ["submit", "--cluster=analyst.json", "--", "sh", "-c", 'test "$HF_TOKEN"']
    theirs = Submitted(cluster, cluster.monsoon.run(*words).stdout)
    succeed(cluster, 'test -z "$HF_TOKEN"')
    assert theirs.status()["state"] == "queued"
    cluster.add_worker(1, "--trust-tasks", prefix=without("namespaces,landlock"))
    theirs.wait()


def test_a_local_run_keeps_the_users_own_secrets(monsoon, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "own-token")
    monsoon.write("home/.aws/credentials", "own-file")
    text = "echo $HF_TOKEN; cat ~/.aws/credentials"
    assert monsoon.run("run", "--", "sh", "-c", text).stdout == "own-token\nown-file"


@needs_namespaces
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests do this where we are not root")
def test_isolation_needs_no_root(cluster, monkeypatch):
    cluster.start(servers=0, workers=0)
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("HOME", name)
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.delenv("MONSOON_CACHE", raising=False)
        folder = tempfile.mkdtemp(dir=name)
        keys = shutil.copy(cluster.file, folder)
        program = shutil.copy(cluster.scheduler.command[0], name)
        for path in (name, folder, keys):
            os.chown(path, nobody.pw_uid, -1)
        options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}
        with subprocess.Popen([program, "worker", f"--cluster={keys}"], **options) as worker:
            try:
                paths = [keys, f"/proc/{worker.pid}/environ", "/proc/$PPID/environ", program]
                assert readable(cluster, paths) == [program]
                succeed(cluster, "echo new > ~/beside && grep new ~/beside")
                os.chmod(folder, 0)
                succeed(cluster, f"chmod 700 {folder}; ! cat {keys}")
            finally:
                worker.terminate()
