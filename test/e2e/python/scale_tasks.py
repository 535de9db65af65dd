"""The tasks of test_cluster_scale.py's jobs."""

import monsoon
import numpy as np
from checks import main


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


main(globals())
