"""A table on real servers, through their failures. The task is test/tasks/table_task.c."""

import signal

import numpy as np
import pytest
from cluster import Submitted
from harness import BUILD
from training import FOREVER

WIDTH = 16
SYNC = ["--consistency=sync", "--workers=2"]


def spread_ids(count):
    ids = np.random.default_rng(0).integers(0, 2**64, count, dtype=np.uint64)
    ids[:2] = 0, 2**64 - 1
    return ids


def ids_of_one_chunk(count):
    ids = hashes = np.arange(100 * count, dtype=np.uint64)
    for _ in range(2):
        hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return ids[hashes >> np.uint64(58) == 0][:count]


class Table:
    def __init__(self, cluster, kind, ids, batch):
        self.cluster, self.folder = cluster, cluster.job.folder
        self.kind, self.ids, self.batch, self.first = kind, ids, batch, {}
        ids.tofile(self.folder / "ids")

    def start_with(self, ids):
        values = (np.arange(ids.size * WIDTH) % 1000).astype(np.float32).reshape(-1, WIDTH)
        np.save(self.folder / "first.ids.npy", ids)
        np.save(self.folder / "first.values.npy", values)
        self.first = dict(zip(ids.tolist(), values))

    def submit(self, *flags, iterations=FOREVER, output="words"):
        task = [BUILD / "table_task", self.folder, self.folder / output, iterations]
        result = self.cluster.run("submit", *flags, "--", *task, self.batch, self.kind)
        return Submitted(self.cluster, result.stdout)

    def exported(self, array, output="words"):
        return np.load(self.folder / f"{output}.{array}.npy")

    def check_sums(self, tickets):
        """Every ticket has been applied once, and no other row exists."""
        sums, touched = np.zeros((self.ids.size, WIDTH)), np.zeros(self.ids.size, bool)
        for ticket in (ticket for ticket in range(tickets) if ticket % 7 != 3):
            places = (ticket * 7919 + np.arange(self.batch) ** 2) % self.ids.size
            gradients = (ticket + np.arange(self.batch * WIDTH)) % 5 - 2
            np.subtract.at(sums, places, gradients.reshape(-1, WIDTH))
            touched[places] = True
        expected = dict(self.first)
        for key, row in zip(self.ids[touched].tolist(), sums[touched]):
            expected[key] = expected.get(key, 0) + row
        ids, values = self.exported("ids"), self.exported("values")
        assert (ids.dtype, values.dtype) == (np.uint64, np.float32)
        assert sorted(ids.tolist()) == sorted(expected)
        assert np.array_equal(values, [expected[key] for key in ids.tolist()])

    def check_as_if_undisturbed(self, run):
        iterations = run.finish()["iteration"]
        self.submit(*SYNC, "--servers=1", iterations=iterations, output="calm").wait()
        assert self.exported("state").shape == (len(self.exported("ids")), 2 * WIDTH)
        assert len(self.exported("ids")) > 100
        for array in ("ids", "values", "state"):
            assert self.exported(array).tobytes() == self.exported(array, "calm").tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_pushes_larger_than_a_message_reach_one_chunk_and_its_replica(cluster, transport):
    cluster.start(servers=2)
    table = Table(cluster, "sums", ids_of_one_chunk(30011), batch=20000)
    run = table.submit("--servers=2", "--replicas=2", f"--transport={transport}")
    run.advance(replicas=2)
    cluster.servers[0].stop()
    run.advance(servers=1)
    table.check_sums(run.finish()["iteration"])
    assert not run.rollbacks()


def test_a_drain_moves_the_rows_while_they_train(cluster):
    cluster.start(slots=2)
    table = Table(cluster, "sums", spread_ids(20011), batch=300)
    table.start_with(np.concatenate([table.ids[::2], np.arange(1, 50000, dtype=np.uint64)]))
    run = table.submit("--servers=1:2", "--workers=2")
    run.advance()
    cluster.add_server()
    run.advance(servers=2)
    cluster.run("drain", cluster.node(cluster.servers[0])["id"])
    run.advance(servers=1)
    table.check_sums(run.finish()["iteration"])
    assert not run.rollbacks()


def test_sync_rows_are_the_same_bits_whichever_processes_are_killed(cluster):
    cluster.start(servers=2, workers=2)
    table = Table(cluster, "adam", spread_ids(5003), batch=200)
    run = table.submit(*SYNC, "--servers=2", "--replicas=2", "--checkpoint-interval=1")
    for victim in (*cluster.servers, cluster.workers[0]):
        run.advance(replicas=2, workers=2)
        victim.stop()
        run.advance(**({"servers": 1} if victim in cluster.servers else {"workers": 1}))
        victim.start()
    assert not run.rollbacks()
    run.next_checkpoint()
    for server in cluster.servers:
        server.send(signal.SIGKILL)
    cluster.servers[1].restart()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] > 0
    run.advance()
    table.check_as_if_undisturbed(run)


@pytest.mark.slow
def test_a_table_spreads_over_70_servers_and_comes_back_to_one(cluster):
    cluster.start(servers=70)
    table = Table(cluster, "sums", spread_ids(20011), batch=3000)
    run = table.submit("--servers=70", "--checkpoint-interval=3600")
    shards = run.advance(servers=70)["shards"]
    assert [shard["primary_chunks"] for shard in shards] == [1] * 70
    table.check_sums(run.finish()["iteration"])

    again = cluster.run("resubmit", run.id, "--resume", "--servers=1").stdout
    resumed = Submitted(cluster, again)
    assert [shard["primary_chunks"] for shard in resumed.advance(servers=1)["shards"]] == [70]
    table.check_sums(resumed.finish()["iteration"])


def save(run):
    """Returns the iteration of a new checkpoint."""
    run.advance()
    saved = run.cluster.ask("save", run.id)["saved_iteration"]
    return run.until(lambda status: (status["checkpoint"] or 0) >= saved, "it")["checkpoint"]


def part_sizes(server):
    return [server.parts(number)[0].stat().st_size for number in server.checkpoints()]


def test_a_rollback_restores_a_chain_of_checkpoints(cluster):
    cluster.start()
    (server,) = cluster.servers
    table = Table(cluster, "sums", spread_ids(1009), batch=20)
    table.start_with(np.arange(1, 50000, dtype=np.uint64))
    run = table.submit("--servers=1", "--checkpoint-interval=3600")
    saved = [save(run) for _ in range(5)]
    whole, *changes = part_sizes(server)
    assert len(changes) == 5  # the whole is from before the first step
    assert whole > 50000 * WIDTH * 4 > 20 * max(changes)
    server.restart()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] == saved[-1]
    run.advance()
    table.check_sums(run.finish()["iteration"])
    assert run.status()["checkpoint"] == run.status()["iteration"]


@pytest.mark.slow
def test_a_checkpoint_has_the_rows_that_changed_while_it_was_written(cluster):
    cluster.start(servers=2)
    table = Table(cluster, "sums", spread_ids(200003), batch=1000)
    table.start_with(table.ids)
    run = table.submit("--servers=2", "--checkpoint-interval=3600")
    saved = save(run)
    for server in cluster.servers:
        server.stop()
    cluster.servers[0].start()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] == saved
    run.advance()
    table.check_sums(run.finish()["iteration"])


@pytest.mark.slow
def test_a_chain_ends_when_its_changes_outweigh_its_start(cluster):
    cluster.start()
    (server,) = cluster.servers
    run = Table(cluster, "sums", spread_ids(101), batch=101).submit(
        "--servers=1", "--checkpoint-interval=3600"
    )
    save(run)
    first = server.checkpoints()[0]  # from before the first step
    for _ in range(5):
        save(run)
    cluster.until(lambda: first not in server.checkpoints(), "the first chain to go")
    run.finish()


def test_rows_that_outgrow_a_server_with_no_disk_fail_the_job_alone(cluster):
    cluster.start(servers=0)
    server = cluster.add_server("--memory=8M", has_state=False)
    table = Table(cluster, "sums", spread_ids(1000003), batch=5000)
    reason = table.submit("--servers=1").wait(status=1)["reason"]
    assert "rows have outgrown this server's memory" in reason
    table.submit("--servers=1", iterations=3).wait()
    table.check_sums(3)
    assert server.process.poll() is None


def test_rows_stay_where_they_are_if_a_new_server_has_no_room(cluster):
    cluster.start()
    table = Table(cluster, "sums", spread_ids(1009), batch=20)
    table.start_with(np.arange(1, 100000, dtype=np.uint64))
    run = table.submit("--servers=1:2")
    run.advance()
    cluster.add_server("--memory=2M", has_state=False)
    cluster.until(lambda: "Shards stay where they are" in run.log(), "the move to be given up")
    run.advance(servers=1)
    table.check_sums(run.finish()["iteration"])
