"""The task of test_cluster_waiting.py's job with divided inputs."""

from pathlib import Path

import monsoon
import numpy as np
from checks import HERE, main, signal_that, wait_for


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


main(globals())
