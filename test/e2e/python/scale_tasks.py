"""The tasks of test_cluster_scale.py's jobs."""

import contextlib
import signal
from pathlib import Path

import monsoon
import numpy as np
from checks import main, signal_that


def has_many_tensors():
    session = monsoon.Session()
    tensors = [session.tensor(f"{n:0150}", np.full(2, n, np.float32)) for n in range(60000)]
    session.start()
    for _ in range(2):
        for tensor in tensors[::1000]:
            tensor.push(np.ones(2, np.float32))
        session.step(monsoon.Group(rate=-1))
    session.barrier()
    assert [tensors[n].weights[0] for n in (0, 1, 59000, 59999)] == [2, 1, 59002, 59999]


def saves_when_stopped():
    """Each step adds 1 to 5,000 rows, until the job is cancelled."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    session = monsoon.Session()
    table = session.table("rows", 64)
    session.start()
    ids, steps = np.arange(5000, dtype=np.uint64), 0
    with contextlib.suppress(monsoon.ClusterError):
        while True:
            table.push(ids, np.ones((ids.size, 64), np.float32))
            session.step(monsoon.Group(rate=-1))
            steps += 1
            if steps == 4:
                signal_that("begun")

    rows = table.pull(ids)
    assert rows.min() == rows.max() and 3 <= rows.max() <= steps + 1, (rows, steps)
    found, values = table.read()
    assert np.array_equal(found, ids) and np.array_equal(values, rows)
    table.export("rows")
    assert np.array_equal(np.load("rows.values.npy"), rows)
    Path("verdict").touch()


main(globals())
