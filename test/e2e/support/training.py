"""A job that trains in a blink, and ways to watch `monsoon train` while it runs."""

import contextlib
import json
import os
import re
import runpy
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
from harness import PROGRAM, ROOT, wait_until

RECORDS, BATCH, CLASSES = 96, 8, 3
FOREVER = 10**9

NET = f"""name: "small"
layer {{
  name: "input" type: "Data" top: "data" top: "label" include {{ phase: TRAIN }}
  transform_param {{ scale: 0.004 }}
  data_param {{ source: "train_lmdb" batch_size: {BATCH} }}
}}
layer {{
  name: "input" type: "Data" top: "data" top: "label" include {{ phase: TEST }}
  transform_param {{ scale: 0.004 }}
  data_param {{ source: "test_lmdb" batch_size: {BATCH} }}
}}
layer {{
  name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param {{ num_output: 4 kernel_size: 3 weight_filler {{ type: "xavier" }} }}
}}
layer {{
  name: "hidden" type: "InnerProduct" bottom: "conv" top: "hidden"
  inner_product_param {{ num_output: 16 weight_filler {{ type: "xavier" }} }}
}}
layer {{ name: "relu" type: "ReLU" bottom: "hidden" top: "hidden" }}
layer {{
  name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" dropout_param {{ dropout_ratio: 0.1 }}
}}
layer {{
  name: "score" type: "InnerProduct" bottom: "hidden" top: "score"
  inner_product_param {{ num_output: {CLASSES} weight_filler {{ type: "xavier" }} }}
}}
layer {{
  name: "accuracy" type: "Accuracy" bottom: "score" bottom: "label" top: "accuracy"
  include {{ phase: TEST }}
}}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "loss" }}
"""

SOLVER = f"""net: "net.prototxt"
base_lr: 0.01
lr_policy: "fixed"
momentum: 0.9
weight_decay: 0.001
max_iter: 40
display: 100
test_iter: {RECORDS // BATCH}
test_interval: {FOREVER}
test_initialization: false
snapshot_prefix: "snapshots/small"
random_seed: 1
"""

_read_model = runpy.run_path(str(ROOT / "test" / "conform"))["read_model"]


def read_model(path):
    """Each layer's blobs, flat."""
    layers = _read_model(path.read_bytes())
    return {name: [np.array(blob.values) for blob in blobs] for name, blobs in layers.items()}


def write_database(monsoon, name, labels, seed=0):
    """Noisy 6 by 6 images, in which the label says which row is bright."""
    pixels = np.random.default_rng(seed).integers(0, 100, (len(labels), 6, 6), np.uint8)
    pixels[np.arange(len(labels)), labels % 6] += 150
    images_header = struct.pack(">4I", 0x803, *pixels.shape)
    labels_header = struct.pack(">2I", 0x801, len(labels))
    (monsoon.folder / "images").write_bytes(images_header + pixels.tobytes())
    (monsoon.folder / "labels").write_bytes(labels_header + labels.astype(np.uint8).tobytes())
    monsoon.run("convert", "idx", "images", "labels", name)


class Job:
    """The net, solver and databases above, in the program's working directory."""

    def __init__(self, monsoon):
        self.monsoon = monsoon
        self.folder = monsoon.folder
        monsoon.write("net.prototxt", NET)
        monsoon.write("solver.prototxt", SOLVER)
        write_database(monsoon, "train_lmdb", np.arange(RECORDS) % CLASSES, seed=1)
        write_database(monsoon, "test_lmdb", np.arange(RECORDS) % CLASSES, seed=2)
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.environment = {**os.environ, "TMPDIR": str(self.temporary), "TERM": "xterm"}

    @staticmethod
    def arguments(flags, output):
        defaults = ["--solver=solver.prototxt", "--device=cpu", "--threads=1", f"--output={output}"]
        return ["train", *defaults, *map(str, flags)]

    def train(self, *flags, output="out"):
        return self.monsoon.run(*self.arguments(flags, output), env=self.environment)

    def fails(self, *flags, output="out", status=1):
        """Expects a failure that leaves no temporary files, and returns the lines of the log."""
        arguments = self.arguments(flags, output)
        result = self.monsoon.run(*arguments, status=status, env=self.environment)
        assert result.stdout == ""
        assert not any(self.temporary.iterdir())
        return result.stderr.splitlines()

    def summary(self, output="out"):
        return json.loads((self.folder / output / "summary.json").read_text())

    def model(self, output="out"):
        return self.folder / self.summary(output)["model"]

    def trained_bytes(self, *flags, output="out"):
        self.train(*flags, output=output)
        return self.model(output).read_bytes()

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.monsoon.write(name, text.replace(old, new))

    @contextlib.contextmanager
    def running(self, *flags, output="out", stderr=None):
        """Trains without end, in a process group of its own, as a shell would start it."""
        log = self.folder / f"{output}.log"
        with (
            log.open("w") as stream,
            subprocess.Popen(
                [PROGRAM, *self.arguments([f"--max-iter={FOREVER}", *flags], output)],
                cwd=self.folder,
                env=self.environment,
                stdout=subprocess.PIPE,
                stderr=stream if stderr is None else stderr,
                text=True,
                process_group=0,
            ) as process,
        ):
            try:
                yield Run(process, log)
            finally:
                process.kill()


class Run:
    def __init__(self, process, log_path):
        self.process = process
        self.log_path = log_path

    def log(self):
        return self.log_path.read_text()

    def iteration(self):
        """The highest that the log has shown."""
        return max(map(int, re.findall(r"Iteration (\d+): loss", self.log())), default=-1)

    def wait_for(self, condition, what):
        def holds():
            assert self.process.poll() is None, self.log()
            return condition()

        return wait_until(holds, what, timeout=120)

    def wait_for_iteration(self, iteration):
        self.wait_for(lambda: self.iteration() >= iteration, f"iteration {iteration}")

    def interrupt(self, number=signal.SIGINT):
        """Signals the group, as Ctrl-C does, and returns the standard output."""
        os.killpg(self.process.pid, number)
        printed, _ = self.process.communicate(timeout=120)
        assert self.process.returncode == (0 if number == signal.SIGINT else 128 + number), (
            self.log()
        )
        return printed

    def descendants(self):
        """The process ids of each command: scheduler, server, worker and trainer."""
        found = {}
        for pid in _descendants(self.process.pid):
            with contextlib.suppress(OSError, IndexError):
                command = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1]
                found.setdefault(command, []).append(pid)
        return found


def _status(pid):
    """The state and the parent of a process, or None if there is no such process."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return state, int(parent)


def is_alive(pid):
    status = _status(pid)
    return status is not None and status[0] != "Z"


def _descendants(ancestor):
    statuses = {int(pid): _status(pid) for pid in os.listdir("/proc") if pid.isdigit()}
    family = [ancestor]
    for member in family:
        family += [
            pid
            for pid, status in statuses.items()
            if status and status[0] != "Z" and status[1] == member
        ]
    return family[1:]
