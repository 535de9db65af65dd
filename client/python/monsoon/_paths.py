"""Where the `monsoon` program and libmonsoon are."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from .errors import MonsoonError

_LIBRARY = "libmonsoon.so"


def program() -> Path:
    """In $MONSOON_BUILD if that is set; else in this package, as in a wheel; else on the PATH."""
    if build := os.environ.get("MONSOON_BUILD"):
        path = Path(build).resolve() / "monsoon"
        if not path.is_file():
            raise MonsoonError(f"MONSOON_BUILD is set, but {path} does not exist")
        return path
    packaged = Path(__file__).resolve().parent / "_native" / "bin" / "monsoon"
    if packaged.is_file():
        return packaged
    for folder in os.get_exec_path():
        found = shutil.which("monsoon", path=folder)
        if found and _is_compiled(found):
            return Path(found).resolve()
    raise MonsoonError(
        "the monsoon program was not found: install this package with pip, or set MONSOON_BUILD "
        "to the build folder"
    )


def library() -> Path:
    """The library that was built or installed with `program()`."""
    folder = program().parent
    prefix = folder.parent
    for place in (folder, prefix / "lib", prefix / "lib64", *sorted(prefix.glob("lib/*-linux-*"))):
        for path in sorted(place.glob(f"{_LIBRARY}*")):
            if path.is_file():
                return path
    raise MonsoonError(f"{_LIBRARY} was not found in {folder} or {prefix / 'lib'}")


def _is_compiled(path: str) -> bool:
    """pip's `monsoon` is a script that leads back here."""
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"
