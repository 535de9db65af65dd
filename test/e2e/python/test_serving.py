"""Reading a job's model from outside it, following its changes, and taking over its tables."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import wire
from numpy.testing import assert_array_equal
from package import SCRIPTS, environment, ps, submit_command, torch_python

PATIENCE_S = 180
UNSEEN = [-1, 2**63, 123456789]
TABLES = {"items": {"width": 8}, "recent": {"width": 3, "expiry_iterations": 4}}


def open_gate(cluster, ticket):
    cluster.monsoon.write("next-gate", str(ticket)).rename(cluster.job.folder / "gate")


def start(cluster, flags="", gate=0, tables=TABLES, **options):
    open_gate(cluster, gate)
    command = [
        sys.executable,
        SCRIPTS / "served_tasks.py",
        json.dumps({"tables": tables, **options}),
    ]
    return submit_command(cluster, f"--checkpoint-interval=0 {flags}", command)


def advance(cluster, ticket):
    """Returns what the task sees once it has done the tickets before that one."""
    path = cluster.job.folder / f"at-{ticket}.npz"
    open_gate(cluster, ticket)
    cluster.until(path.exists, f"ticket {ticket}")
    with np.load(path) as shown:
        return dict(shown)


def exported(cluster, job, names=TABLES):
    folder = cluster.job.folder / f"export-{job.id}"
    cluster.run("export", job.id, folder)
    keys = [f"{name}.{part}" for name in names for part in ("ids", "values")]
    return {key: np.load(folder / f"{key}.npy") for key in keys}


def reader_of(cluster, job, file=None):
    return ps.Cluster(file or cluster.file).reader(job.id, timeout=PATIENCE_S)


def rows_of(shown, name):
    return dict(zip(shown[f"{name}.ids"].tolist(), shown[f"{name}.values"].tolist()))


def assert_reads(reader, shown):
    for name in reader.tables:
        assert_array_equal(reader.rows(name, shown[f"{name}.ids"]), shown[f"{name}.values"])
        if f"{name}.unseen" in shown:
            assert_array_equal(reader.rows(name, UNSEEN), shown[f"{name}.unseen"])
    if "weights" in shown:
        assert_array_equal(reader.tensor("head.weight"), shown["weights"])


class Copy:
    """Another store, fed by the stream."""

    def __init__(self, name):
        self.name, self.rows, self.cursor = name, {}, None

    def follow(self, reader, shown, **options):
        """Returns how many resets and rows it took to become what is shown."""
        resets = count = 0
        for page in reader.changes(self.name, self.cursor, **options):
            if page.is_reset:
                self.rows.clear()
            self.rows.update(zip(page.ids.tolist(), page.values.tolist()))
            for each in page.removed.tolist():
                del self.rows[each]
            self.cursor = page.cursor
            resets, count = resets + page.is_reset, count + len(page.ids)
        assert self.rows == rows_of(shown, self.name)
        return resets, count


@pytest.mark.parametrize("flags", ["--consistency=sync", "--transport=tcp"])
def test_a_reader_follows_a_job_through_failover_restarts_and_its_end(cluster, flags):
    cluster.start(servers=2)
    job = start(cluster, f"--servers=2 --replicas=2 {flags}")
    reader, items, recent = reader_of(cluster, job), Copy("items"), Copy("recent")
    assert reader.tables == {"items": 8, "recent": 3}
    assert reader.tensors == {"steps": (), "head.weight": (3, 500)}
    assert reader.tensor("steps") == 2**40 + 1

    shown = advance(cluster, 5)
    assert_reads(reader, shown)
    assert items.follow(reader, shown)[0] == recent.follow(reader, shown)[0] == 1
    assert items.follow(reader, shown) == recent.follow(reader, shown) == (0, 0)
    shown = advance(cluster, 6)
    assert items.follow(reader, shown) == recent.follow(reader, shown) == (0, 50)
    assert not set(shown["items.ids"].tolist()) & {each % 2**64 for each in UNSEEN}

    job.until(lambda status: status["replicas"] == 2, "both replicas")
    cluster.servers[0].stop()
    assert_reads(reader, shown)
    shown = advance(cluster, 7)
    assert items.follow(reader, shown) == recent.follow(reader, shown) == (0, 50)

    cluster.scheduler.restart()
    shown = advance(cluster, 20)
    assert_reads(reader, shown)
    assert items.follow(pickle.loads(pickle.dumps(reader)), shown)[0] == 0
    assert recent.follow(reader, shown)[0] == 0

    open_gate(cluster, 30)
    job.wait()
    final = exported(cluster, job)
    assert items.follow(reader, final, follow=True)[0] == 0
    assert recent.follow(reader, final, follow=True)[0] == 0
    assert recent.follow(reader_of(cluster, job), final) == (0, 0)
    assert_reads(reader, final)
    assert reader.iteration == 30
    assert_array_equal(reader.tensor("head.weight").ravel(), -30 * 0.125 * np.arange(1500))

    cluster.servers[1].restart()
    assert_reads(reader, final)


def test_after_a_rollback_nothing_of_the_lost_era_is_read(cluster):
    cluster.start()
    job = start(cluster, stores=9, batch=1500, tables={"items": {"width": 700}})
    first, reader, items = advance(cluster, 0), reader_of(cluster, job), Copy("items")
    assert items.follow(reader, first) == (1, 9)
    shown = advance(cluster, 3)
    assert_reads(reader, shown)
    items.follow(reader, shown)
    for one, other in zip(reader.changes("items"), reader.changes("items"), strict=True):
        assert_array_equal(one.ids, other.ids)

    cluster.servers[0].stop()
    with pytest.raises(ps.WaitTimeoutError):
        ps.Cluster(cluster.file).reader(job.id, timeout=0.2).rows("items", [1])
    cluster.servers[0].start()
    assert_reads(reader, first)
    assert items.follow(reader, first) == (1, 9)
    assert items.follow(reader, advance(cluster, 4))[0] == 0


def test_a_copy_loses_the_rows_that_are_evicted(cluster):
    cluster.start()
    tables = {"items": {"width": 4, "max_rows": 256, "precision": "bf16"}}
    job = start(cluster, tables=tables, batch=200, iterations=9)
    reader, items = reader_of(cluster, job), Copy("items")
    seen = set()
    for ticket in (1, 4, 8):
        shown = advance(cluster, ticket)
        assert_reads(reader, shown)
        assert items.follow(reader, shown)[0] == (ticket == 1)
        seen |= set(items.rows)
    assert len(seen) > 256 >= len(items.rows)
    assert items.follow(reader_of(cluster, job), shown)[0] == 1
    open_gate(cluster, 9)
    job.wait()
    items.follow(reader, exported(cluster, job, tables), follow=True)


def test_an_ended_table_that_is_larger_than_memory_is_read_and_taken_over(cluster):
    cluster.start(servers=0)
    cluster.add_server("--memory=24M")
    tables = {"items": {"width": 512}}
    first = start(cluster, gate=99, tables=tables, batch=4000, stride=4000, iterations=8)
    first.wait()
    final = exported(cluster, first, tables)
    ids, values = final["items.ids"], final["items.values"]
    assert values.nbytes > 60 << 20
    second = start(cluster, f"--tables-from={first.id}", 99, tables, batch=0, iterations=1)
    assert_array_equal(reader_of(cluster, first).rows("items", ids), values)
    second.wait()
    pages = list(reader_of(cluster, second).changes("items"))
    found = np.concatenate([page.ids for page in pages])
    assert_array_equal(np.sort(found), np.sort(ids))
    assert_array_equal(
        np.concatenate([page.values for page in pages])[found.argsort()], values[ids.argsort()]
    )


def test_wrong_names_ids_jobs_and_cursors_are_refused(cluster):
    cluster.start()
    job = start(cluster)
    reader = reader_of(cluster, job)
    assert reader.rows("items", []).shape == (0, 8)
    assert_array_equal(reader.rows("items", [[4, 9], [9, 4]])[0, 1], reader.rows("items", 9))
    cursor = next(reader.changes("items")).cursor
    for call, cause in [
        (lambda: reader.rows("item", [1]), 'no table "item"; it has "items", "recent"'),
        (lambda: reader.rows("items", [1.5]), "must be 64-bit integers"),
        (lambda: reader.rows("items", [2**64]), "must be 64-bit integers"),
        (lambda: reader.rows(b"items", [1]), "must be a str"),
        (lambda: reader.tensor("head.weigth"), 'the nearest is "head.weight"'),
        (lambda: reader.tensor("items"), "is a table"),
        (lambda: reader.tensor(".bits"), "no tensor"),
        (lambda: reader.changes("items", "yesterday"), "not a cursor"),
        (lambda: reader.changes("recent", cursor), 'not of table "recent"'),
    ]:
        with pytest.raises(ps.UsageError, match=cause):
            call()
    with pytest.raises(ps.ClusterError, match="there is no job 99"):
        ps.Cluster(cluster.file).reader(99, timeout=PATIENCE_S)
    refused = cluster.run("submit", f"--tables-from={job.id}", "--", "true", status=1)
    assert "has not ended" in refused.stderr
    reader.close()
    with pytest.raises(ps.UsageError, match="closed"):
        reader.rows("items", [1])
    cluster.run("cancel", job.id)
    idle = cluster.submit_script("true")
    idle.wait()
    with pytest.raises(ps.ClusterError, match="ended with no checkpoint"):
        reader_of(cluster, idle)


@pytest.mark.parametrize("network", [[], ["--trusted-network"]])
def test_a_read_only_credential_reads_and_changes_nothing(cluster, network):
    cluster.start(*network)
    job, folder = start(cluster, "--transport=tcp"), cluster.job.folder
    cluster.run("credentials", "issue", "web", "--read-only")
    cluster.run("credentials", "issue", "shop", "--read-only", "--user=ann")
    cluster.run("credentials", "issue", "ann")
    assert [each["read_only"] for each in cluster.ask("credentials")] == [True, True, False]
    shown, reader = advance(cluster, 2), reader_of(cluster, job, folder / "web.json")
    assert_reads(reader, shown)
    for name in ("shop", "ann"):
        with pytest.raises(ps.ClusterError, match="belongs to"):
            reader_of(cluster, job, folder / f"{name}.json")

    flags = ["--cluster=web.json", f"--timeout={PATIENCE_S}"]
    cluster.monsoon.run("status", job.id, *flags)
    for words in (
        ["submit", *flags, "--", "true"],
        ["submit", *flags, "--files=gate", "--", "true"],
        *([verb, job.id, *flags] for verb in ("cancel", "save", "logs")),
        ["credentials", "issue", "friend", *flags],
    ):
        assert "read-only" in cluster.monsoon.fails(*words), words

    # The keys that it gets for the servers allow no push, and no read of another job.
    with wire.Peer(folder / "web.json") as peer:
        view = wire.decode(peer.request({70: {1: job.id, 2: True, 3: 0, 4: 0}})[70])
    number, *keys = wire.decode(view[4]).values()
    names = ("public_key", "secret_key", "server_public_key", "tensor_token")
    granted = {name: key.decode() for name, key in zip(names, keys) if key} | {"job": number}
    granted["scheduler_public_key"] = granted["server_public_key"]
    address = cluster.node(cluster.servers[0])["address"]
    with wire.Peer(cluster.monsoon.write("granted.json", json.dumps(granted)), address) as peer:
        push = {28: {1: {1: job.id, 2: view[5], 3: 2**63, 4: 0}, 2: 0, 3: 1, 4: False}}
        assert "does not allow that" in peer.refusal(wire.PREFIX + wire.encode(push))

        def is_refused(job_id):
            read = {70: {1: job_id, 2: view[5], 3: 1, 5: 0, 6: 0, 7: 4}}
            return 2 in wire.decode(peer.exchange(wire.PREFIX + wire.encode(read))[71])

        assert is_refused(job.id + 1)
        assert not is_refused(job.id)
        cluster.run("credentials", "revoke", "web")
        cluster.until(lambda: is_refused(job.id), "the server to hear of the revocation")
    with pytest.raises(ps.MonsoonError, match="revoked"):
        reader.rows("items", [1])


def test_a_job_takes_over_tables_as_if_it_had_trained_them(cluster):
    cluster.start(servers=2)
    adam = {"width": 8, "method": "adam"}
    whole = start(cluster, gate=99, tables={"items": adam}, iterations=20)
    first = start(
        cluster, gate=99, tables={"old": adam, "users": adam, "other": adam}, iterations=12
    )
    whole.wait()
    first.wait()

    # So many servers make other chunks. Its stores count only in the table that is new.
    tables = {"new": adam, "users": {"width": 8}, "items": adam}
    flags = f"--servers=2:17 --replicas=2 --tables-from={first.id} --rename-table=old=items"
    second = start(cluster, flags, tables=tables, iterations=8, offset=12, shape=(7,), stores=3)
    shown = advance(cluster, 0)
    assert rows_of(shown, "users") == rows_of(exported(cluster, first, ["users"]), "users")
    assert sorted(shown["new.ids"]) == [0, 1, 2]
    open_gate(cluster, 99)
    second.wait()
    assert rows_of(exported(cluster, second, ["items"]), "items") == rows_of(
        exported(cluster, whole, ["items"]), "items"
    )
    for line in ("Taking over 2 tables", "other is left behind", "users has another optimizer"):
        assert line in second.log()

    for tables, cause in [
        ({"users": {"width": 9}}, "rows of 9 values"),
        (TABLES, "no table to take"),
    ]:
        failed = start(cluster, f"--tables-from={first.id}", 99, tables)
        assert cause in failed.wait(status=1)["reason"]
    with pytest.raises(ps.MonsoonError, match='no table "absent"'):
        ps.Cluster(cluster.file).submit(
            ["true"], tables_from=first.id, rename_table={"absent": "a"}
        )


@pytest.mark.slow
def test_a_pytorch_model_runs_inference_on_a_reader(cluster):
    cluster.start()
    command = [torch_python(), SCRIPTS / "torch_served.py", "train"]
    submit_command(cluster, "", command).wait()
    folder = cluster.job.folder
    subprocess.run([*command[:2], "serve"], env=environment(folder), timeout=600, check=True)
