"""Random faults on real processes. No job may succeed with a wrong model, or end without one.

MONSOON_CHAOS=FIRST:END runs those seeds. Each prints a line, which `-rP` shows."""

import os
import random
import signal
import time

import pytest
from counting import Count, export

pytestmark = pytest.mark.slow
SEEDS = range(*map(int, os.environ.get("MONSOON_CHAOS", "0:8").split(":")))
FAULTS = 8
TIMEOUT_S = 5


def draw(seed, dice):
    """Eight seeds in a row have each library, kind of data and mode with each other."""
    library = "torch" if seed & 4 else "numpy"
    workers = dice.choice([1, 2, 2]) if library == "torch" else dice.choice([1, 2, 2, 4])
    count = Count(library, bool(seed & 1), bool(seed & 2), dice.random() < 0.5, workers, steps=400)
    count.holds = (count.steps - 20,)
    servers = dice.choice([1, 2, 3])
    replicas = dice.choice([1, 2]) if servers > 1 else 1
    return count, servers, replicas, dice.choice([0, 1])


def strike(cluster, run, count, dice):
    kind = dice.choice(["server"] * 4 + ["servers", "frozen server", "scheduler", "task", "task"])
    server = dice.choice(cluster.servers)
    if kind == "task" and dice.random() < 0.3:
        kind = "worker"
    if kind == "frozen server":
        server.send(signal.SIGSTOP)
        time.sleep(dice.choice([0.3, 0.3, TIMEOUT_S + 1]))
        server.send(signal.SIGCONT)
    elif kind == "task" and not count.by_ticket and dice.random() < 0.6:
        # At any moment of its next step, which a blind kill seldom hits.
        order = cluster.job.folder / f"die within {dice.randrange(count.workers)}"
        order.with_name("draft").write_text(str(dice.random()))
        order.with_name("draft").rename(order)
    elif kind == "task":
        tasks = [pid for worker in cluster.workers for pid in worker.descendants("counting_tasks")]
        if not tasks:
            return None
        os.kill(dice.choice(tasks), signal.SIGKILL)
    else:
        daemons = {"server": [server], "servers": cluster.servers, "scheduler": [cluster.scheduler]}
        daemons = daemons.get(kind, cluster.workers)
        for daemon in daemons:
            daemon.stop()
        time.sleep(dice.choice([0, 0, 0.5]))
        for daemon in daemons:
            daemon.start()
    return kind


def await_moment(cluster, run, count, dice):
    """Mostly after some progress, but also amid the recovery from the last fault."""
    before = cluster.ask("status", run.id)["iteration"]
    if before > 0 and dice.random() < 0.3:
        time.sleep(dice.random() * 0.3)
        return True

    def look():
        now = cluster.ask("status", run.id)
        is_held = (cluster.job.folder / f"at {count.holds[0]}").exists()
        return now if has_ended(now) or now["iteration"] > before + 2 or is_held else None

    return not has_ended(cluster.until(look, "progress"))


def has_ended(status):
    return status["state"] not in ("queued", "running")


@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_changes_or_loses_the_model(cluster, seed):
    dice, folder, faults = random.Random(seed), cluster.job.folder, []
    count, servers, replicas, interval = draw(seed, dice)
    cluster.start(servers=servers, slots=count.workers, timeout_s=TIMEOUT_S)
    (folder / "slowly").touch()
    flags = f"--servers={servers} --replicas={replicas} --checkpoint-interval={interval}"
    run = count.submit(cluster, flags)
    while len(faults) < FAULTS and await_moment(cluster, run, count, dice):
        faults += filter(None, [strike(cluster, run, count, dice)])
    (folder / "slowly").unlink()
    (folder / f"past {count.holds[0]}").touch()
    cluster.until(lambda: has_ended(cluster.ask("status", run.id)), "the end")
    status = cluster.ask("status", run.id)
    print(f"chaos {seed}: {len(faults)} faults, {status['state']}: {count} {flags} {faults}")
    print(run.log())
    if status["state"] == "succeeded":
        count.check(export(cluster, run))
        return
    # Only a task and a server that are lost together can take steps with them.
    assert {"task", "worker"} & set(faults) and not count.by_ticket
    assert {"server", "servers", "frozen server"} & set(faults)
    assert "took with it steps that no checkpoint has" in status["reason"]
    model = export(cluster, run, "--older")
    count.check_steps(model, model["each"].sum())
