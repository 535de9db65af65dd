"""Checkpoints, and what is left of a job when its servers or their disks fail."""

import os
import resource
import signal

import pytest
from cluster import SYNC


def halt_with_checkpoints(cluster, run, count):
    """Kills the worker and the servers, and returns the status that the job is left with."""
    for _ in range(count):
        run.next_checkpoint()
    cluster.workers[0].stop()
    run.until(lambda status: status["workers"] == 0, "the worker to be missed")
    for server in cluster.servers:
        server.stop()
    return run.until(lambda status: "waiting for a server" in status["reason"], "the loss")


@pytest.mark.parametrize("servers_after", [1, 2, 3])
def test_everything_is_killed_at_once(cluster, servers_after):
    flags = [*SYNC, "--set=type=Adam", "--shuffle"]
    cluster.start(servers=2, slots=2, timeout_s=3)
    run = cluster.submit(*flags, "--servers=2:3", "--checkpoint-interval=1")
    checkpoint = run.next_checkpoint()
    for daemon in cluster.daemons():
        daemon.send(signal.SIGKILL)
    for daemon in (*cluster.servers[:servers_after], *cluster.workers, cluster.scheduler):
        daemon.restart()
    if servers_after == 3:
        cluster.add_server()
    cluster.until(run.rollbacks, "a rollback")
    assert run.rollbacks()[0][0] >= checkpoint
    run.latest["iteration"] = 0  # The scheduler stores progress only now and then.
    run.advance(servers=servers_after, workers=2)
    run.finish_as_if_undisturbed(flags)


def test_a_rollback_loses_nothing_that_was_saved(cluster):
    cluster.start()
    run = cluster.submit("--checkpoint-interval=3600")
    run.advance()
    saved = cluster.ask("save", run.id)["saved_iteration"]
    cluster.servers[0].restart()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] == saved > 0


def test_a_rollback_says_what_it_redid(cluster):
    cluster.start()
    run = cluster.submit_tally(checkpoint_ms=500)
    lost = halt_with_checkpoints(cluster, run, 1)
    cluster.servers[0].start()
    cluster.workers[0].start()
    cluster.until(run.rollbacks, "a rollback")
    redone = lost["iteration"] - lost["checkpoint"]
    assert run.rollbacks() == [(lost["checkpoint"], redone)]
    run.advance()
    assert run.finish()["redone_iterations"] == redone


def test_without_a_checkpoint_a_job_starts_over(cluster):
    cluster.start()
    run = cluster.submit_tally()
    reached = run.advance()["iteration"]
    cluster.servers[0].restart()
    ((to, redone),) = cluster.until(run.rollbacks, "a rollback")
    assert to == 0
    assert redone >= reached
    run.advance()
    run.finish()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip_a_bit, truncate])
def test_a_damaged_part_gives_way_to_an_older_checkpoint(cluster, damage):
    cluster.start()
    run = cluster.submit_tally(checkpoint_ms=100)
    lost = halt_with_checkpoints(cluster, run, 4)
    (server,) = cluster.servers
    # The newest on the disk may not have been reported yet, so this hits the latest either way.
    for checkpoint in server.checkpoints()[-2:]:
        damage(*server.parts(checkpoint))
    server.start()
    cluster.workers[0].start()
    cluster.until(lambda: len(run.rollbacks()) > 1, "a second rollback")
    run.advance()
    assert f"iteration {lost['checkpoint']} cannot be restored" in run.log()
    assert "is damaged" in run.log()
    assert 0 < run.rollbacks()[-1][0] < lost["checkpoint"]
    run.finish()


@pytest.mark.parametrize("damage", [flip_a_bit, truncate])
def test_a_damaged_part_gives_way_to_its_other_copy(cluster, damage):
    """The server that comes back first has only bad copies, and the other is a moment behind."""
    cluster.start(servers=2)
    run = cluster.submit_tally(servers=2, checkpoint_ms=100)
    lost = halt_with_checkpoints(cluster, run, 2)
    for path in cluster.servers[0].parts():
        damage(path)
    cluster.servers[0].start()
    cluster.until(lambda: "is damaged" in cluster.servers[0].log(), "the damage to be found")
    cluster.servers[1].start()
    cluster.workers[0].start()
    run.advance(workers=1, servers=2)
    assert run.rollbacks()[-1][0] == lost["checkpoint"]
    run.finish()


def test_a_full_disk_keeps_the_last_good_checkpoint(cluster):
    cluster.start()
    (server,) = cluster.servers
    run = cluster.submit_tally(checkpoint_ms=100)
    run.next_checkpoint()
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    cluster.until(lambda: run.log().count("was not written") > 3, "more failures than are kept")
    assert "File too large" in run.log()
    good = run.advance()["checkpoint"]
    server.restart()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] == good
    run.next_checkpoint()
    run.finish()


def test_a_kill_in_mid_write_keeps_the_last_good_checkpoint(cluster):
    cluster.start()
    (server,) = cluster.servers
    run = cluster.submit_tally("--values=1000000", "--step-ms=20", checkpoint_ms=100)
    run.next_checkpoint()

    def freeze_in_mid_write():
        server.send(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        if not (begun := list(server.state.glob("*/*.tmp"))):
            server.send(signal.SIGCONT)
        return begun

    (begun,) = cluster.until(freeze_in_mid_write, "a write")
    good = run.status()["checkpoint"]
    server.restart()
    assert cluster.until(run.rollbacks, "a rollback")[0][0] == good
    assert not begun.exists()
    run.advance()
    run.finish()


def test_old_checkpoints_are_removed(cluster):
    cluster.start()
    (server,) = cluster.servers
    run = cluster.submit_tally(checkpoint_ms=100)
    for _ in range(6):
        run.next_checkpoint()
    cluster.until(lambda: len(server.checkpoints()) == 3, "three to be left")
    run.finish()
    cluster.until(lambda: len(server.checkpoints()) == 1, "the last to be left")
    assert run.status()["checkpoint"] == run.status()["iteration"]
