"""The built program, as if it were of another release."""

import subprocess

from harness import PROGRAM


def write_other_release(path):
    """Returns our version and the copy's."""
    ours = subprocess.check_output([PROGRAM, "--version"], text=True).split()[1]
    # The first digit, since the linker shares a string's tail with other strings.
    theirs = ("8" if ours[0] == "9" else "9") + ours[1:]
    path.write_bytes(PROGRAM.read_bytes().replace(f"{ours}\0".encode(), f"{theirs}\0".encode()))
    path.chmod(0o700)
    return ours, theirs
