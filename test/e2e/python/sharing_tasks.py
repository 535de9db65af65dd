"""The tasks of test_cluster_waiting.py's jobs."""

import itertools
from pathlib import Path

import monsoon
import numpy as np
from checks import HERE, is_first_time, main, signal_that, wait_for


def counts_files():
    """File N adds 1 to weight N."""
    session = monsoon.Session()
    counts = session.tensor("counts", np.zeros(12, np.float32))
    session.start()
    for path in sorted(Path("data").iterdir()):
        counts.push(np.eye(12, dtype=np.float32)[int(path.name)])
        session.step(monsoon.Group(rate=-1))
    signal_that(f"trained {session.rank}")
    wait_for("go")
    session.barrier()
    np.save(HERE / f"counts {session.rank} of {session.workers}", counts.weights)


def table_adder():
    session = monsoon.Session()
    table = session.table("rows", 16)
    session.start()

    def add_rows(step):
        ids = np.arange(2000 * step, 2000 * (step + 1), dtype=np.uint64)
        table.push(ids, np.ones((ids.size, 16), np.float32))
        session.step(monsoon.Group(rate=-1))
        assert (table.pull(ids) == 1).all()

    return add_rows


def grows():
    """Until it fails. The next run stops at the last step that had room."""
    add_rows, record = table_adder(), HERE / "steps"
    if is_first_time("unbounded"):
        for step in itertools.count():
            add_rows(step)
            record.write_text(str(step + 1))
    for step in range(int(record.read_text())):
        add_rows(step)
    signal_that("full")
    wait_for("grown")


def grows_a_little():
    add_rows = table_adder()
    add_rows(0)
    signal_that("begun")
    wait_for("full")
    for step in range(1, 14):
        add_rows(step)
    signal_that("grown")


main(globals())
