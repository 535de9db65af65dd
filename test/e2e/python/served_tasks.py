"""A task for test_serving.py. It takes the tickets below the number in $HERE/gate, and at that one
writes what its own session shows of the model to $HERE/at-TICKET.npz."""

import json
import os
import sys
import time
from pathlib import Path

import monsoon
import numpy as np

HERE = Path(os.environ["HERE"])
UNSEEN = np.array([2**64 - 1, 2**63, 123456789], np.uint64)


def ids_of(ticket, count, stride):
    return ((ticket * stride + np.arange(count)) % (8 * count) * 1_000_003).astype(np.uint64)


def show(session, tables, weights):
    shown = {"weights": weights.weights}
    for name, table in tables.items():
        shown[f"{name}.ids"], shown[f"{name}.values"] = table.read()
        shown[f"{name}.unseen"] = table.pull(UNSEEN)
    np.savez(HERE / "shown.npz", **shown)
    (HERE / "shown.npz").rename(HERE / f"at-{session.ticket}.npz")


def train(tables, iterations=30, offset=0, shape=(3, 500), batch=50, stride=37, stores=0):
    with monsoon.Session() as session:
        weights = session.tensor("head.weight", np.zeros(shape, np.float32))
        bits = np.array([2**40 + 1], np.int64).view(np.float32)
        session.tensor(".bits", bits, rule="frozen", entries=[("steps", "I64", ())])
        tables = {
            name: session.table(name, initializer="normal", initial_scale=1, seed=5, **options)
            for name, options in tables.items()
        }
        session.start("sgd", iterations=iterations)
        for table in tables.values():
            table.store(np.arange(stores), np.full((stores, table.width), 7, np.float32))
        shown = None
        while session.ticket is not None:
            if session.ticket >= int((HERE / "gate").read_text()):
                if shown != session.ticket:
                    show(session, tables, weights)
                    shown = session.ticket
                time.sleep(0.01)
                continue
            ticket = session.ticket + offset
            for table in tables.values():
                ids = ids_of(ticket, batch, stride)
                table.push(ids, table.pull(ids) + np.float32(ticket % 5))
            weights.push(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
            session.step(monsoon.Group(0.125, momentum=0.9 * (sys.argv[1].count("adam") > 0)))


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
