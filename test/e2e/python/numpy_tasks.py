"""The tasks of test_python_session.py's jobs."""

import os
import signal

import monsoon
import numpy as np
from checks import HERE, is_first_time, main, raises, signal_that, wait_for
from monsoon import Group
from numpy.testing import assert_allclose, assert_array_equal


def counter(size=3, **plan):
    session = monsoon.Session()
    tensor = session.tensor("counts", np.full(size, 100 * session.rank, np.float32))
    session.start(**plan)
    return session, tensor


def count(session, tensor):
    tensor.push(np.ones(tensor.shape, np.float32))
    session.step(Group(rate=-1))


def uneven():
    """Rank 1 ends early and without close(). Each round is the mean of those that took part."""
    session, tensor = counter()
    assert_array_equal(tensor.weights, 0)
    for _ in range([5, 2, 9][session.rank]):
        count(session, tensor)
    if session.rank != 1:
        session.barrier()
        assert_array_equal(tensor.weights, 9)


def counts_pushes():
    """Quick async tasks are leased many numbers ahead, and those are not steps."""
    session, tensor = counter()
    for step in range(100):
        before = session.iteration
        count(session, tensor)
        assert before < session.iteration <= 100 * (session.workers - 1) + step + 1
    session.barrier()
    assert session.iteration == 100 * session.workers


def gathers():
    """Rank 2 is killed after two gatherings. Its replacement is late for those two alone."""
    session, _ = counter()
    is_replacement = session.rank == 2 and not is_first_time("started")
    for size in (0, 1 << 20):
        found = session.gather(bytes([session.rank]) * size)
        assert found == ({} if is_replacement else {r: bytes([r]) * size for r in range(3)})
    if session.rank == 2 and not is_replacement:
        os.kill(os.getpid(), signal.SIGKILL)
    if is_replacement:
        signal_that("back")
    wait_for("back")
    assert session.gather(b"%d" % session.rank) == {0: b"0", 1: b"1", 2: b"2"}
    with raises(monsoon.UsageError, "over 1398101 bytes"):
        session.gather(bytes(2 << 20))


def sums_and_copies():
    session = monsoon.Session()
    total = session.tensor("total", np.zeros(3, np.float32), rule="summed")
    first = session.tensor("first", np.zeros(1, np.float32), rule="copied")
    session.start()
    total.push(np.array([session.rank + 1, [0, np.inf, 0][session.rank], -1], np.float32))
    if session.rank:
        first.push(np.array([0x7F800001 + session.rank], np.uint32).view(np.float32))
    session.step()
    assert_array_equal(total.weights, [6, np.inf, -3])
    assert first.weights.view(np.uint32) == 0x7F800002 and session._work.round_tickets == 3


def adds():
    """Additions amid the others' steps lose none of them."""
    session, tensor = counter()
    for step in range(100):
        count(session, tensor)
        if step % 10 == 0:
            tensor.gradient[:] = 1000
            session.add(tensor)
    session.barrier()
    assert_array_equal(tensor.weights, 10100 * session.workers)


def logs():
    session, tensor = counter(tensorboard=HERE / "charts")
    for _ in range(3):
        count(session, tensor)
    session.log({"first": 1, "second": 5})
    session.barrier()
    session.log({"second": 2, "third": 3})
    with raises(monsoon.UsageError, "at most 32"):
        session.log({str(number): 0 for number in range(33)})
    session.close()


def always_killed():
    session, tensor = counter()
    for _ in range(20):
        count(session, tensor)
    session.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def sparse():
    """Against a local table, in sync mode. One id is on one shard, however many there are."""
    session = monsoon.Session()
    table = session.table("t", 3, method="adagrad", initializer="normal", initial_scale=1, seed=4)
    session.start()
    every = np.array([0, 1, 7, 2**32 + 7, 2**63, 2**64 - 1, *range(50, 250)], np.uint64)
    expected = table.pull(every).astype(np.float64)
    sums = np.zeros_like(expected)
    random = np.random.default_rng(0)
    for step in range(24):
        mean = np.zeros_like(expected)
        for rank in range(session.workers):
            places = [
                random.integers(0, 6, 40),
                random.integers(0, len(every), 300),
                np.full(9, 3),
                np.zeros(0, int),
                random.integers(0, 6, 5 * rank),
            ][step % 5]
            gradients = random.normal(size=(len(places), 3)).astype(np.float32)
            np.add.at(mean, places, gradients / session.workers)
            if rank == session.rank:
                table.push(every[places], gradients)
        session.step(Group(rate=0.1, epsilon=1e-10))
        sums += mean**2
        expected -= 0.1 * mean / (np.sqrt(sums) + 1e-10)
        assert_allclose(table.pull(every), expected, atol=1e-5)


def each_ticket_once():
    session, tensor = counter(60, iterations=60 // monsoon.workers())
    for ticket in session.tickets():
        if ticket > 20 and session.rank == 1 and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        tensor.push(np.eye(60, dtype=np.float32)[ticket])
        session.step(Group(rate=-session.workers))
    assert_array_equal(tensor.weights, 1)


def late_joiner():
    if monsoon.rank() == 1:
        wait_for("trained")
    session = monsoon.Session()
    tensor = session.tensor("w", np.zeros(3, np.float32))
    session.start()
    before = tensor.weights.copy()
    tensor.weights[:] = 50
    session.store()
    if session.rank == 0:
        assert_array_equal(tensor.weights, 50)
        count(session, tensor)
        signal_that("trained")
    else:
        assert (before > 50).all()
        assert_array_equal(tensor.weights, before)
    session.barrier()


def different_models():
    try:
        session, tensor = counter(3 + monsoon.rank())
        while True:
            count(session, tensor)
    except monsoon.MismatchError as error:
        (HERE / "mismatch").write_text(str(error))
        raise


def failing():
    session, tensor = counter()
    count(session, tensor)
    if session.rank == 1:
        raise KeyError("the labels are missing")
    while True:
        count(session, tensor)


def interrupted():
    """Rank 1 gets Ctrl-C in each kind of wait, and goes on afterwards."""

    def interrupt(wait, name):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.15)
            wait()
        except KeyboardInterrupt:
            signal_that(name)
        else:
            raise AssertionError(f"{name} did not wait")

    session = monsoon.Session()
    tensor = session.tensor("w", np.zeros(3, np.float32))
    table = session.table("t", 2)
    if session.rank == 0:
        wait_for("start")
        session.start()
        wait_for("step")
        count(session, tensor)
        wait_for("barrier")
        return session.barrier()
    interrupt(session.start, "start")
    interrupt(lambda: tensor.push([1, 1, 1]) or session.step(Group(rate=-1)), "rows")
    interrupt(lambda: table.pull([1]), "step")
    assert_array_equal(tensor.weights, 1)
    interrupt(session.barrier, "barrier")
    count(session, tensor)
    assert_array_equal(tensor.weights, 2)


def abandoned():
    os.environ["MONSOON_PATIENCE"] = "1"
    session, tensor = counter()
    try:
        while True:
            count(session, tensor)
    except monsoon.ClusterError as error:
        (HERE / "cause").write_text(str(error))
        signal_that("lost")


main(globals())
