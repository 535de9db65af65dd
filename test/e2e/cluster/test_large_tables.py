"""Tables that are larger than their servers' memory, or are many."""

import resource
import signal

import numpy as np
import package
import pytest
from test_cluster_tables import SYNC, WIDTH, Table, spread_ids
from web import Site

SMALL = "--row-memory=100K"


def await_table(run, condition, what):
    return run.until(lambda now: now["tables"] and condition(now["tables"][0]), what)["tables"][0]


def test_rows_on_disk_keep_their_bits_through_kills(cluster):
    cluster.start(servers=0, workers=2)
    small = [cluster.add_server(SMALL) for _ in range(2)]
    table = Table(cluster, "adam", spread_ids(5003), batch=400)
    run = table.submit(*SYNC, "--servers=2", "--replicas=2", "--checkpoint-interval=1")
    run.advance(replicas=2)
    await_table(run, lambda it: it["misses"], "a read from the disk")
    small[0].stop()
    run.advance(servers=1)
    small[0].start()
    run.advance(replicas=2)
    run.next_checkpoint()
    for server in small:
        server.send(signal.SIGKILL)
    small[1].restart()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] > 0
    run.advance()
    iterations = run.finish()["iteration"]

    small[1].stop(signal.SIGTERM)
    cluster.add_server()
    table.submit(*SYNC, "--servers=1", iterations=iterations, output="calm").wait()
    assert len(table.exported("ids")) > 1000
    for array in ("ids", "values", "state"):
        assert table.exported(array).tobytes() == table.exported(array, "calm").tobytes()


def test_rows_on_disk_are_counted_moved_and_exported(cluster):
    cluster.start(servers=0, slots=2)
    first = cluster.add_server("--memory=4M")
    table = Table(cluster, "sums", spread_ids(1009), batch=100)
    table.start_with(np.union1d(table.ids, np.arange(100000, dtype=np.uint64)))
    run = table.submit("--servers=1:2", "--workers=2")
    run.advance()
    figures = await_table(run, lambda it: it["misses"] and it["hits"], "a read from the disk")
    assert (figures["name"], figures["rows"], figures["evictions"]) == (
        "words",
        len(table.first),
        0,
    )
    assert figures["bytes"] > len(table.first) * 4 * WIDTH > 4 << 20 > figures["memory_bytes"]
    assert 0 < figures["hit_rate"] < 1
    metrics = Site(cluster.monsoon, cluster.file).ask("/metrics").body.decode()
    assert f'monsoon_table_rows{{job_id="{run.id}",table="words"}} {len(table.first)}\n' in metrics

    cluster.add_server("--memory=4M")
    run.advance(servers=2)
    cluster.run("drain", cluster.node(first)["id"])
    run.advance(servers=1)
    iterations = run.finish()["iteration"]
    table.check_sums(iterations)
    assert not run.rollbacks()
    cluster.run("export", run.id, table.folder / "model")
    table.folder /= "model"
    table.check_sums(iterations)


def test_a_job_waits_for_a_full_disk_and_holds_up_no_other(cluster):
    """A limit on the size of the server's files stands in for the end of its disk."""
    cluster.start(servers=0, slots=2)
    server = cluster.add_server("--memory=16M", SMALL)
    limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
    table = Table(cluster, "sums", spread_ids(60013), batch=1000)
    run = table.submit("--servers=1", "--checkpoint-interval=3600")
    reason = run.until(lambda now: "waiting for the disk" in now["reason"], "the disk to fill")[
        "reason"
    ]
    assert "cannot write rows to server0: File too large" in reason
    cluster.submit_tally("--iterations=5").wait()
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
    run.advance(reason="")
    table.check_sums(run.finish()["iteration"])
    assert "The job is waiting for the disk" in run.log()
    assert not run.rollbacks()


@pytest.mark.slow
def test_a_huge_push_keeps_a_server_within_its_memory(cluster):
    cluster.start(servers=0)
    server = cluster.add_server("--memory=64M", has_state=False)
    before = server.kilobytes("VmHWM")
    package.submit(cluster, "", "large_table_tasks.py", "pushes_millions_of_ids").wait()
    assert server.kilobytes("VmHWM") - before < 48 << 10


@pytest.mark.slow
def test_500_small_tables_are_cheap(cluster):
    cluster.start()
    run = package.submit(cluster, "", "large_table_tasks.py", "has_500_tables")
    cluster.until((cluster.job.folder / "trained").exists, "the step")
    tables = run.until(lambda now: sum(it["rows"] for it in now["tables"]) == 50000, "the rows")[
        "tables"
    ]
    assert len(tables) == 500
    assert max(it["memory_bytes"] for it in tables) < 20 << 10
    (cluster.job.folder / "go").touch()
    run.wait()
    cluster.run("export", run.id, cluster.job.folder / "model")
    assert (np.load(cluster.job.folder / "model" / "feature 499.values.npy") == 499).all()


def test_a_cap_and_narrow_rows_give_the_same_bits_wherever_the_rows_are(monsoon):
    for flags in ("--servers=2", "--row-memory=10K"):
        package.run_job(monsoon, flags, "large_table_tasks.py", "caps_and_narrows")
    first, second = (monsoon.folder / "results").read_text().split()
    assert first == second
