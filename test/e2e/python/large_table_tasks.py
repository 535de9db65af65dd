"""The tasks of test_large_tables.py's jobs."""

import monsoon
import numpy as np
from checks import HERE, main, signal_that, wait_for


def pushes_millions_of_ids():
    session = monsoon.Session()
    table = session.table("rows", 14, max_rows=6400)
    session.start(iterations=1)
    for _ in session.tickets():
        table.push(np.arange(2_000_000), np.ones((2_000_000, 14), np.float32))
        session.step(monsoon.Group(rate=-1))
    ids, values = table.read()
    assert len(ids) == 6400 and (values == 1).all()


def has_500_tables():
    session = monsoon.Session()
    tables = [session.table(f"feature {i}", 16) for i in range(500)]
    session.start()
    ids = np.arange(100)
    for i, table in enumerate(tables):
        table.push(ids, np.full((100, 16), i, np.float32))
    session.step(monsoon.Group(rate=-1))
    assert all((table.pull(ids) == i).all() for i, table in enumerate(tables))
    signal_that("trained")
    wait_for("go")


def caps_and_narrows():
    session = monsoon.Session()
    options = {"initializer": "normal", "initial_scale": 1, "method": "adam"}
    capped = session.table("capped", 9, max_rows=1000, eviction="lfu", **options)
    narrow = session.table("narrow", 9, precision="bf16", **options)
    session.start(iterations=20)
    for ticket in session.tickets():
        ids = np.concatenate([np.arange(50), 1000 * (ticket + 1) + np.arange(200)])
        for table in (capped, narrow):
            table.push(ids, table.pull(ids))
        session.step(monsoon.Group(rate=0.01))
    (ids, values), (_, weights) = capped.read(with_state=True), narrow.read()
    assert len(ids) == 1000 and set(range(50)) <= set(ids.tolist())
    assert len(weights) == 50 + 20 * 200 and not (weights.view(np.uint32) & 0xFFFF).any()
    with open(HERE / "results", "a") as results:
        print((ids.tobytes() + values.tobytes() + weights.tobytes()).hex(), file=results)


main(globals())
