"""The `monsoon` command, for pip's script and `python -m monsoon`."""

from __future__ import annotations

import os
import signal
import sys

from . import _paths
from .errors import MonsoonError


def main() -> None:
    """Becomes the program, so that signals and the exit status are its own."""
    try:
        program = _paths.program()
        # Python ignores these, and an exec would pass that on.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execv(program, [str(program), *sys.argv[1:]])
    except (MonsoonError, OSError) as error:
        sys.exit(f"monsoon: {error}")


if __name__ == "__main__":
    main()
