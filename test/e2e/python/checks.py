"""For the scripts beside this one, which run where pytest may not be installed."""

import contextlib
import json
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

HERE = Path(os.environ["HERE"])
KILLS = os.environ.get("KILLS", "").split()


def main(functions):
    """Runs the function that the command line names, or else each one named check_*."""
    if len(sys.argv) > 1:
        return functions[sys.argv[1]]()
    failed = []
    for name in [name for name in functions if name.startswith("check_")]:
        try:
            functions[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


@contextlib.contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} does not match {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def signal_that(name):
    (HERE / name).touch()


def wait_for(name):
    deadline = time.monotonic() + 180
    while not (HERE / name).exists():
        assert time.monotonic() < deadline, f"timed out waiting for {name}"
        time.sleep(0.01)


def is_first_time(name):
    try:
        (HERE / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def reach(*moment):
    """The test names the moments at which a rank, all ranks ("*"), the first to come ("first") or
    a server is killed. In async mode a given rank may get no batch of an epoch."""
    rank = os.environ["MONSOON_RANK"]
    name = "/".join(map(str, moment))
    is_named = {f"{rank}/{name}", f"*/{name}", f"first/{name}"} & set(KILLS)
    victim = "first" if f"first/{name}" in KILLS else rank
    if is_named and is_first_time(f"killed {victim} {name}".replace("/", " ")):
        os.kill(os.getpid(), signal.SIGKILL)
    if f"server/{name}" in KILLS:
        signal_that("waiting")
        wait_for("go on")


def record(name, *values):
    with open(HERE / name, "a") as file:
        file.write(json.dumps(values) + "\n")
