"""Runs the built program. MONSOON_BUILD names the build folder."""

import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("MONSOON_BUILD", ROOT / "build")).resolve()
PROGRAM = BUILD / "monsoon"
SUPPORT = Path(__file__).resolve().parent
CASES = ROOT / "test" / "cases"
FASHION = Path("/usr/share/datasets/fashion-mnist")


class Monsoon:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *args, status=0, timeout=120, **options):
        result = subprocess.run(
            [PROGRAM, *map(str, args)],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **options,
        )
        assert result.returncode == status, result.stderr
        return result

    def fails(self, *args, status=1, **options):
        """Expects a failure, and returns its last line."""
        return self.run(*args, status=status, **options).stderr.splitlines()[-1]

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


def wait_until(condition, what, timeout=30, pause=0.01):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return value
