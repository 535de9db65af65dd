"""Programs that start a cluster of their own, and the processes and files that they make."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import wait_until

PATIENCE_S = 180


def kept_folders(log):
    """Where a run that failed says that its checkpoint is."""
    return list(map(Path, re.findall(r"checkpoint of iteration \d+ is kept in (\S+)\. ", log)))


class Run:
    """All its processes inherit a mark, and must be gone with their files when the block ends."""

    def __init__(self, folder, *command, env=None, **options):
        self.folder = folder
        self.temporary = Path(tempfile.mkdtemp())
        self.mark = f"RUN_MARK={self.temporary}".encode()
        environment = os.environ | {"TMPDIR": str(self.temporary), "RUN_MARK": str(self.temporary)}
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment | (env or {}),
                stdout=out,
                stderr=err,
                **{"stdin": subprocess.DEVNULL} | options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.err[-3000:])
        wait_until(lambda: not self.processes(), "its processes to end", PATIENCE_S)
        for kept in kept_folders(self.err):
            if kept.parent == self.temporary:
                shutil.rmtree(kept)
        for cache in self.temporary.glob("torchinductor_*"):
            shutil.rmtree(cache)
        self.temporary.rmdir()

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    def processes(self, word=None):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            try:
                if self.mark in (path / "environ").read_bytes().split(b"\0"):
                    words = (path / "cmdline").read_bytes().decode().split("\0")
                    found += [int(path.name)] if word is None or word in words[:2] else []
            except OSError:
                continue
        return found

    def until(self, condition, what):
        def holds():
            has_ended = self.process.poll() is not None
            value = condition()
            assert value or not has_ended, self.err
            return value

        return wait_until(holds, what, PATIENCE_S)

    def await_file(self, name):
        self.until((self.folder / name).exists, name)

    def wait(self, status=0):
        assert self.process.wait(PATIENCE_S) == status, self.err
        return self.out
