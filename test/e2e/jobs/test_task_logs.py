"""A job's log, and the rest of what the vault keeps: for whom, for how long, and in what form."""

import os
import shutil
import struct

import pytest
import wire
from harness import ROOT
from tasks import await_line, contents, fetched, reason, said, succeed

SAMPLE = ROOT / "test" / "files" / "vault-1"
VAULT_REQUEST, VAULT_RESPONSE, PUT, FAILURE, OUTPUTS = 40, 41, 3, 2, 1


def test_the_log_merges_the_tasks_and_outlasts_the_scheduler(cluster, monsoon):
    cluster.start(servers=0, slots=2)
    go = monsoon.folder / "go"
    text = f"echo before; until test -e {go}; do sleep 0.01; done; seq 3000 >&2; printf unended >&2"
    run = cluster.submit_script(text, "--workers=2")
    await_line(cluster, run, "before")
    cluster.scheduler.stop()
    go.touch()
    cluster.scheduler.start()
    followed = cluster.run("logs", run.id, "--follow").stdout
    cluster.scheduler.restart()
    assert run.log() == followed
    for rank in range(2):
        lines = said(cluster, run, rank)
        assert lines == ["before", *map(str, range(1, 3001)), "unended"]
        assert [line[4:] for line in followed.splitlines() if line[:4] == f"[{rank}] "] == lines

    flags = ["--follow", "--attempts=2"]
    shown = cluster.run("submit", *flags, "--", "sh", "-c", "echo hello; exit 4", status=1)
    assert (shown.stdout, shown.stderr.count("[0] hello\n")) == ("2\n", 2)
    entries = cluster.ask("logs", 2)
    assert [entry["task"] for entry in entries][:3] == [0, None, 0]
    assert "status 4" in entries[1]["text"]


def test_lines_are_plain_text_without_credentials(cluster):
    cluster.start(servers=0)
    text = r"""
        printf '\033[1;31mred\033[0m\ttab\a\r\n1%%\r2%%\r3%%\r100%%\n'
        echo "key $API_TOKEN"; echo https://analyst:hunter2@127.0.0.1/x
        printf '%16380s%s\n' x "$API_TOKEN"; echo "$PRIVATE_KEY"
        echo "bad $API_TOKEN" >&2; exit 1"""
    run = cluster.submit_script(
        text, "--env=API_TOKEN=swordfish-9000", "--env=PRIVATE_KEY=1st line\n2nd line"
    )
    assert "bad ***" in reason(run)
    lines = said(cluster, run)
    assert [line for line in lines if "bad" not in line][:4] == [
        "red\ttab?",
        "1%",
        "100%",
        "key ***",
    ]
    kept = b"".join(contents(cluster.scheduler.state / "vault").values())
    assert b"127.0.0.1/x" in kept
    assert not any(secret in kept for secret in [b"swor", b"-9000", b"hunter2", b"2nd line"])


@pytest.mark.slow
def test_a_long_log_keeps_its_start_and_its_end(cluster):
    cluster.start("--log-limit=1M", servers=0)
    run = succeed(cluster, "seq 500000")
    numbers = list(map(int, said(cluster, run)))
    (gap,) = [i for i in range(1, len(numbers)) if numbers[i] != numbers[i - 1] + 1]
    assert (numbers[0], numbers[-1]) == (1, 500000)
    assert min(gap, len(numbers) - gap) > 5000
    assert f"[0] {gap}\n(lines are left out here" in run.log()
    assert sum(map(len, contents(cluster.scheduler.state / "vault").values())) <= 1 << 20


def test_the_vault_takes_no_name_that_leaves_a_folder(cluster):
    cluster.start(servers=0)
    run = succeed(cluster, "true")
    with wire.Peer(cluster.file) as peer:
        for name in ["../up", "/etc/x", "a/../../b", "", "a//b"]:
            put = {1: OUTPUTS, 2: 1, 3: {1: name, 2: 0, 4: "/somewhere"}, 4: 0}
            request = wire.encode({VAULT_REQUEST: {1: 1, 2: run.id, PUT: put}})
            answer = wire.decode(peer.exchange(wire.PREFIX + request)[VAULT_RESPONSE])
            assert b"cannot be the name" in answer[FAILURE]
    assert fetched(cluster, run) == {}


def test_a_replaced_task_cannot_overwrite_its_replacement(cluster):
    cluster.start(servers=0)
    run = succeed(cluster, "echo new > result")
    late = {1: OUTPUTS, 2: 1, 3: {1: "result", 2: 0, 4: "/somewhere", 6: 1, 8: 1}, 4: 0}
    with wire.Peer(cluster.file) as peer:
        peer.exchange(wire.PREFIX + wire.encode({VAULT_REQUEST: {1: 1, 2: run.id, PUT: late}}))
    assert fetched(cluster, run) == {"result": b"new\n"}


def test_the_first_formats_open_and_newer_ones_are_named(cluster):
    """The sample is from `echo hello; echo 42 > answer.txt`."""
    cluster.start(servers=0, workers=0)
    run = cluster.submit_script("true")
    cluster.scheduler.stop()
    folder = cluster.scheduler.state / "vault/jobs/1"
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)
    with (folder / "log-0").open("ab") as log:
        log.write(b"\x40\0\0\0torn by a crash")
    cluster.scheduler.start()
    assert said(cluster, run) == ["hello"]
    assert fetched(cluster, run) == {"answer.txt": b"42\n"}

    for command, path in [("logs", folder / "log-0"), ("fetch", *folder.glob("outputs/*"))]:
        stored = path.read_bytes()
        path.write_bytes(stored[:8] + struct.pack("<I", 2) + stored[12:])
        assert "format version 2" in cluster.run(command, run.id, status=1).stderr


def test_only_the_owner_and_the_operator_read_a_job(cluster, monsoon):
    cluster.start(servers=0)
    for name in ["analyst", "vision-team"]:
        cluster.run("credentials", "issue", name, f"--output={name}.json")
    monsoon.write("sent", "mine")
    flags = ["--cluster=analyst.json", "--files=sent", "--wait"]
    monsoon.run("submit", *flags, "--", "sh", "-c", "cat sent | tee copy")
    assert "[0] mine" in monsoon.run("logs", 1, "--cluster=analyst.json").stdout
    assert "[0] mine" in cluster.run("logs", 1).stdout
    assert monsoon.run("fetch", 1, "--cluster=analyst.json").stdout == "job-1/copy\n"
    for command in ["logs", "fetch"]:
        assert "belongs to analyst" in monsoon.fails(command, 1, "--cluster=vision-team.json")


def test_a_forgotten_job_takes_its_files_along(cluster, monsoon):
    cluster.start("--history=1", servers=0)
    vault = cluster.scheduler.state / "vault"
    monsoon.write("own", "of the first job")
    monsoon.write("shared", "of both")
    succeed(cluster, "cat own > copy", "--files=own,shared")
    for path in (vault / "shipped").iterdir():
        os.utime(path, (0, 0))
    cluster.run("resubmit", 1, "--wait")
    cluster.until(lambda: not (vault / "jobs/1").exists(), "the first job's folder to go")
    assert "no job 1" in cluster.run("logs", 1, status=1).stderr
    assert len(list((vault / "shipped").iterdir())) == 2

    succeed(cluster, "true", "--files=shared")
    cluster.until(lambda: not (vault / "jobs/2").exists(), "the second job's folder to go")
    kept = b"".join(contents(vault).values())
    assert (b"of both" in kept, b"of the first job" in kept) == (True, False)
