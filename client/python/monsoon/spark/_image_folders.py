"""Folders of PNG and JPEG files, labelled by their subfolders or by a list."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from ..errors import MonsoonError
from ._executors import context_of, one_message
from ._labelled_images import stream_images
from ._places import PathLike, Place
from ._records import Image, suffix_of

_LONGEST_NAME_BYTES = 200
_LISTED = re.compile(r"""(?:"(.+)"|'(.+)'|(.+?))\s+([+-]?\d+)""")
_READ = ("png", "jpg", "jpeg")
_NOT_READ = ("bmp", "gif", "jp2", "pbm", "pgm", "ppm", "tif", "tiff", "webp")


def read_files(spark: SparkSession, root: Place, suffixes: Sequence[str] = _READ) -> DataFrame:
    """The images below `root`, as `file`, which is relative to it, and `content`."""
    if not root.is_folder():
        raise MonsoonError(f"{root} is a file, not a folder of images")
    any_case = ("".join(f"[{letter}{letter.upper()}]" for letter in each) for each in suffixes)
    with one_message(f"cannot read {root}"):
        files = spark.read.load(
            re.sub(r"([\\*?\[\]{}])", r"\\\1", root.url),
            format="binaryFile",
            recursiveFileLookup="true",
            pathGlobFilter="*.{" + ",".join(any_case) + "}",
        )
    inner = sql.substring("path", len(root.url.rstrip("/")) + 2, 1 << 16)
    return files.select(inner.alias("file"), "content")


def expect_files(wanted: DataFrame, files: DataFrame, root: Place) -> None:
    missing = wanted.join(files.select("file"), "file", "left_anti").first()
    if missing:
        raise MonsoonError(f'{root} has no PNG or JPEG file "{missing.file}"')


def _parse_list(text: str, shown: str, files: set[str]) -> list[tuple[str, str, str]]:
    """Caffe's lines of PATH LABEL, or CaffeOnSpark's of PATH LABEL ID."""
    entries = []
    for number, line in enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), 1):
        if not line or line.startswith("#"):
            continue
        readings = [(line, ""), *[tuple(line.rsplit(None, 1))] * (len(line.split()) > 2)]
        found = [
            (posixpath.normpath(parts[1] or parts[2] or parts[3]).lstrip("/"), parts[4], name)
            for start, name in readings
            if (parts := _LISTED.fullmatch(start))
        ]
        if not found:
            raise MonsoonError(f"{shown}:{number}: expected a path and a whole number")
        file, label, name = next((entry for entry in found if entry[0] in files), found[0])
        if file not in files:
            raise MonsoonError(f'{shown}:{number}: there is no PNG or JPEG file "{file}"')
        entries.append((file, str(int(label)), name or file))
    return entries


def _label_by_folder(files: set[str], root: Place) -> list[tuple[str, str, str]]:
    if loose := [file for file in files if "/" not in file]:
        raise MonsoonError(f'{root}: "{min(loose)}" is in no class\'s folder, so give a list')
    classes = sorted({file.partition("/")[0] for file in files})
    are_numbers = all(re.fullmatch(r"-?[0-9]+", name) for name in classes)
    labels = {name: str(int(name) if are_numbers else rank) for rank, name in enumerate(classes)}
    return [(file, labels[file.partition("/")[0]], file) for file in sorted(files)]


def read_images(spark: SparkSession, root: PathLike, labels: PathLike | None = None) -> DataFrame:
    """Image files with the columns of `read_lmdb`, in no set order.

    `labels` lists a path and a label on each line. Without it each subfolder is a class, numbered
    in the order of their names, unless all the names are numbers themselves.
    """
    context = context_of(spark)
    folder = Place(context, root)
    files = read_files(spark, folder)
    with one_message(f"cannot list {folder}"):
        names = {row.file for row in files.select("file").collect()}
    if labels is None:
        # To pass these by would drop images, and could shift the classes' numbers.
        if other := read_files(spark, folder, _NOT_READ).select("file").first():
            raise MonsoonError(
                f'{folder}: "{other.file}" is no PNG or JPEG file; convert it, or give a list '
                "that leaves it out"
            )
        entries = _label_by_folder(names, folder)
    else:
        listing = Place(context, labels)
        contents = listing.read()
        encoding = "utf-16" if contents[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        entries = _parse_list(contents.decode(encoding, "replace"), str(listing), names)
    if not entries:
        raise MonsoonError(f"{labels or folder} has no PNG or JPEG file")
    listed = spark.createDataFrame(entries, "file string, label string, id string")
    return files.join(sql.broadcast(listed), "file").select(
        "id",
        "label",
        *(sql.lit(0).alias(name) for name in ("channels", "height", "width")),
        sql.lit(True).alias("encoded"),
        sql.col("content").alias("data"),
    )


def _to_file(name: str, label: int, image: Image) -> tuple[int, str, bytes]:
    contents = image.as_file()
    # An id is the user's text, and may hold anything that a file's name may not.
    stem = re.sub(r"(?i)\.(png|jpe?g)$", "", name.rpartition("/")[2])
    stem = re.sub(r"[^\w.-]", "_", re.sub(r"^\d{8}(_|$)", "", stem))
    stem = stem.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    return label, f"{'_' * bool(stem)}{stem}{suffix_of(contents)}", contents


def write_images(frame: DataFrame, root: PathLike) -> None:
    """Writes ROOT/LABEL/NUMBER_ID.png or .jpg, and lists them in order in ROOT/labels.txt."""
    files = stream_images(frame, _to_file)
    place = Place(context_of(frame.sparkSession), root)
    with place.new_folder() as folder, open(folder / "labels.txt", "w", encoding="utf-8") as listed:
        for number, (label, ending, contents) in enumerate(files):
            name = f"{label}/{number:08d}{ending}"
            (folder / str(label)).mkdir(exist_ok=True)
            (folder / name).write_bytes(contents)
            listed.write(f"{name} {label}\n")
