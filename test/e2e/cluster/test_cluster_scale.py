"""Many tasks, many tensors, the limit on open files, and spare copies."""

import resource

import package
import pytest
from test_cluster_waiting import await_reason


def limits_of(daemon):
    return resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)


def test_daemons_raise_their_limit_on_open_files_and_tasks_get_it_back(cluster):
    low = ["sh", "-c", 'ulimit -Sn 200 && exec "$@"', "sh"]
    cluster.start(servers=0, workers=0)
    daemons = cluster.add_server(prefix=low), cluster.add_worker(prefix=low)
    cluster.await_nodes()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert [limits_of(daemon) for daemon in daemons] == [(hard, hard)] * 2
    cluster.submit_script('test "$(ulimit -Sn)" = 200').wait()


def test_a_job_says_that_its_server_is_out_of_descriptors_and_then_goes_on(cluster):
    cluster.start()
    (server,) = cluster.servers
    before = limits_of(server)
    # It has more than these open already.
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (8, before[1]))
    run = cluster.submit_tally("--iterations=5")
    await_reason(run, f"server {server.pid} on ")
    await_reason(run, "has reached its limit of 8 open files")
    assert "LimitNOFILE" in server.log()
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, before)
    run.wait()


@pytest.mark.slow
def test_200_light_tasks_start_on_one_worker(cluster):
    cluster.start(servers=1, slots=200, timeout_s=30)
    run = cluster.submit_tally("--iterations=1000", workers=200)
    run.wait()
    assert len(run.tasks()) == len(run.tasks("succeeded", "stopped")) == 200
    assert "taken for dead" not in cluster.scheduler.log()


@pytest.mark.slow
def test_60000_tensors_with_long_names_train(cluster):
    cluster.start(servers=2, slots=2)
    flags = "--workers=2 --servers=2 --consistency=sync"
    run = package.submit(cluster, flags, "scale_tasks.py", "has_many_tensors")
    run.wait()
    cluster.run("export", run.id, "model")
    assert (cluster.job.folder / "model/model.safetensors").stat().st_size > 60000 * 150


@pytest.mark.slow
def test_a_returning_server_leaves_two_copies_and_the_history_counts_them(cluster):
    cluster.start(timeout_s=2)
    run = cluster.submit_tally("--iterations=5")
    run.wait()
    (first,) = cluster.servers

    def copies():
        return sum(len(server.parts()) for server in cluster.servers)

    def kept_bytes():
        return run.status()["kept_bytes"]

    cluster.until(lambda: copies() == 1, "the last checkpoint alone")
    one_copy = first.parts()[0].stat().st_size
    assert kept_bytes() < 1.5 * one_copy
    cluster.add_server()
    cluster.until(lambda: kept_bytes() > 1.5 * one_copy, "the second copy to count")

    first.stop()
    cluster.add_server()
    cluster.until(lambda: copies() == 3, "a copy in place of the one that is away")
    first.start()
    cluster.until(lambda: copies() == 2, "the third copy to go")
    cluster.until(lambda: 1.5 * one_copy < kept_bytes() < 2.5 * one_copy, "two copies to count")


def test_a_stopped_task_reads_its_table_in_its_grace_time(cluster):
    cluster.start()
    folder = cluster.job.folder
    flags = f"--output={folder}/saved --grace=600"
    run = package.submit(cluster, flags, "scale_tasks.py", "saves_when_stopped")
    cluster.until((folder / "begun").exists, "the training")
    cluster.run("cancel", run.id)
    assert (folder / "saved/verdict").exists(), run.log()
