"""Paths as Spark's users write them, read and written from the driver."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyspark import SparkContext

from ..errors import MonsoonError
from ._executors import one_message
from ._scratch import Scratch

PathLike = str | os.PathLike[str]


def has_scheme(text: str) -> bool:
    return bool(re.match(r"file:|[A-Za-z][\w+.-]*:/", text))


def on_driver(text: PathLike, beside: Path | None = None) -> Path | None:
    """Caffe's rule: from the working directory, then from `beside`. None for another scheme."""
    text = os.fspath(text)
    if text.startswith("file:"):
        text = re.sub(r"^file:(//(localhost)?(?=/))?", "", text)
    elif has_scheme(text):
        return None
    if beside and not os.path.exists(text) and (beside / text).exists():
        return (beside / text).absolute()
    return Path(text).absolute()


class Place:
    """A file or folder. With no scheme it is on Hadoop's default file system, or failing that on
    the driver."""

    def __init__(self, context: SparkContext, text: PathLike, beside: Path | None = None) -> None:
        text = os.fspath(text)
        if not text:
            raise MonsoonError("a path cannot be empty")
        self._context: Any = context
        self.local = on_driver(text, beside)
        with one_message(f"cannot reach {text}"):
            self._aim(f"file:{self.local}" if self.local and has_scheme(text) else text)
            is_default_remote = self.local and not self.url.startswith("file:")
            if self.local and is_default_remote and (self.exists() or not self.local.exists()):
                self.local = None
            elif self.local:
                self._aim(f"file:{self.local}")

    def _aim(self, text: str) -> None:
        path = self._context._jvm.org.apache.hadoop.fs.Path(text)
        self._files = path.getFileSystem(self._context._jsc.hadoopConfiguration())
        self._path = self._files.makeQualified(path)
        self.url: str = self._path.toString()

    def __str__(self) -> str:
        return str(self.local or self.url)

    def __truediv__(self, name: str) -> Place:
        return Place(self._context, f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def sibling(self, name: str) -> Place:
        return Place(self._context, f"{self.url.rpartition('/')[0]}/{name}")

    def exists(self) -> bool:
        with one_message(f"cannot reach {self}"):
            return bool(self._files.exists(self._path))

    def _status(self) -> Any:
        if not self.exists():
            raise MonsoonError(f"{self} does not exist")
        with one_message(f"cannot reach {self}"):
            return self._files.getFileStatus(self._path)

    def is_folder(self) -> bool:
        return bool(self._status().isDirectory())

    def size(self) -> int:
        return int(self._status().getLen())

    def download(self, target: Path) -> None:
        if self.is_folder():
            raise MonsoonError(f"{self} is a folder, not a file")
        with one_message(f"cannot read {self}"):
            if self.local:
                shutil.copyfile(self.local, target)
            else:
                path = Place(self._context, f"file:{target}")._path
                self._files.copyToLocalFile(False, self._path, path, True)

    def read(self) -> bytes:
        with Scratch() as scratch:
            self.download(scratch.folder / "file")
            return (scratch.folder / "file").read_bytes()

    def make_folder(self) -> None:
        with one_message(f"cannot make the folder {self}"):
            if self.local:
                self.local.mkdir(parents=True, exist_ok=True)
            elif not self._files.mkdirs(self._path):
                raise MonsoonError(f"cannot make the folder {self}")

    def upload(self, source: Path) -> None:
        """A file, or a new folder. It appears whole or not at all."""
        partial = self.sibling(f"_{uuid.uuid4().hex}.tmp")
        with one_message(f"cannot write {self}"):
            try:
                if self.local and partial.local:
                    self.local.parent.mkdir(parents=True, exist_ok=True)
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial.local)
                    partial.local.replace(self.local)
                    return
                path = Place(self._context, f"file:{source}")._path
                self._files.copyFromLocalFile(False, True, path, partial._path)
                self._files.delete(self._path, False)
                if not self._files.rename(partial._path, self._path):
                    raise MonsoonError(f"cannot write {self}: the rename was refused")
            finally:
                if partial.exists():
                    self._files.delete(partial._path, True)

    def write(self, contents: bytes) -> None:
        with Scratch() as scratch:
            (scratch.folder / "file").write_bytes(contents)
            self.upload(scratch.folder / "file")

    def expect_vacant(self) -> None:
        if self.exists():
            raise MonsoonError(f"{self} already exists; remove it, or choose another name")

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Gives a folder on the driver to fill, which then goes here."""
        self.expect_vacant()
        with Scratch() as scratch, one_message(f"cannot write {self}"):
            (scratch.folder / "new").mkdir()
            yield scratch.folder / "new"
            self.upload(scratch.folder / "new")

    @contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        """For what Spark writes to a vacant place."""
        self.expect_vacant()
        try:
            yield
        except BaseException:
            self._files.delete(self._path, True)
            raise
