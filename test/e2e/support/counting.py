"""The jobs of python/counting_tasks.py, and the exact model that each must end with."""

import dataclasses
import json
import struct
import sys

import numpy as np
import package
from numpy.testing import assert_array_equal

FIRST_ROW = 5000


def read_export(folder):
    """The tensors, and each table's rows in the order of their ids."""
    data = (folder / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    model = {"iteration": int(header.pop("__metadata__")["iteration"])}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        assert entry["dtype"] == "F32"
        model[name] = np.frombuffer(data[8 + length :][begin:end], "<f4").reshape(entry["shape"])
    for path in folder.glob("*.ids.npy"):
        values = np.load(str(path).replace(".ids.", ".values."))
        model[path.name.split(".")[0]] = values[np.load(path).argsort()]
    return model


def export(cluster, run, *flags):
    cluster.run("export", run.id, "exported", *flags)
    return read_export(cluster.job.folder / "exported")


@dataclasses.dataclass
class Count:
    library: str = "numpy"
    by_ticket: bool = False
    sync: bool = False
    rows: bool = False
    workers: int = 1
    steps: int = 200  # of each worker
    size: int = 300_000  # a few chunks
    holds: tuple = ()
    raises_at: int | None = None

    def flags(self):
        return f"--workers={self.workers} " + (
            "--consistency=sync" if self.sync else "--plain-async"
        )

    def command(self):
        python = package.torch_python() if self.library == "torch" else sys.executable
        options = json.dumps(dataclasses.asdict(self))
        return ["env", f"COUNT={options}", python, package.SCRIPTS / "counting_tasks.py"]

    def submit(self, cluster, flags=""):
        return package.submit_command(cluster, f"{self.flags()} {flags}", self.command())

    def check_steps(self, model, steps):
        """`steps` is the job's: rounds in sync mode, and pushes otherwise."""
        assert_array_equal(model["total"], steps)
        if self.rows:
            assert_array_equal(model["rows"], np.full((16, 2), FIRST_ROW + steps))

    def check(self, model):
        """Of a job that has succeeded."""
        each = model["each"]
        if self.sync and self.by_ticket:
            # A round takes the mean, and one that a worker sits out has fewer batches.
            assert set(each) <= {np.float32(1 / count) for count in range(1, self.workers + 1)}
            assert self.library == "torch" or set(each) == {np.float32(1 / self.workers)}
            self.check_steps(model, round(float(each.sum(dtype=np.float64))))
        elif self.sync:
            assert_array_equal(each, np.arange(len(each)) < self.steps)
            self.check_steps(model, self.steps)
        else:
            assert_array_equal(each, 1)
            self.check_steps(model, len(each))
