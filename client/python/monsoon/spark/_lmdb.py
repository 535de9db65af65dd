"""LMDBs: read on the executors wherever they lie, and written."""

from __future__ import annotations

import itertools
import math
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
from pyspark import RDD, Broadcast, SparkContext
from pyspark.sql import DataFrame, SparkSession

from ..errors import MonsoonError
from ._columns import IMAGE_SCHEMA, Row, image_row
from ._executors import checked, context_of, on_executors, one_message
from ._labelled_images import stream_images
from ._places import PathLike, Place
from ._records import Image, pack_datum, unpack_datum
from ._scratch import Scratch

Entry = tuple[bytes, bytes]

_PARTITION_BYTES = 32 << 20
_TRANSACTION_BYTES = 16 << 20
_LONGEST_KEY_BYTES = 511
_PAGE_BYTES = 4096
_FIXED_LENGTH = "org.apache.spark.input.FixedLengthBinaryInputFormat"


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: list[Entry] = []
        self._pending_bytes = 0
        with self._explained():
            self._database = lmdb.open(str(folder), 1 << 20, sync=False, lock=False, mode=0o777)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (lmdb.Error, OSError) as error:
            raise MonsoonError(
                f"cannot write {self._folder} on {socket.gethostname()}: {error}"
            ) from None

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._flush()
        finally:
            self._database.close()

    def put(self, key: bytes, value: bytes) -> None:
        self._pending.append((key, value))
        self._pending_bytes += len(key) + len(value) + 16
        if self._pending_bytes > _TRANSACTION_BYTES:
            self._flush()

    def _flush(self) -> None:
        with self._explained():
            # Room for half-empty pages. A map is only addresses until it is written.
            used = (self._folder / "data.mdb").stat().st_size
            self._database.set_mapsize((2 * used + 4 * self._pending_bytes >> 20) + 2 << 20)
            with self._database.begin(write=True) as transaction:
                transaction.cursor().putmulti(self._pending)
        self._pending, self._pending_bytes = [], 0


@contextmanager
def _opened(file: str, shown: str) -> Iterator[Any]:
    try:
        size = os.path.getsize(file)
        with lmdb.open(file, 1 << 16, subdir=False, readonly=True, lock=False) as database:
            # Reading past the end of a mapped file would kill the process.
            if size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
                raise MonsoonError(f"{shown} is truncated")
            if not database.stat()["entries"]:
                raise MonsoonError(f"{shown} holds no records")
            yield database
    except (lmdb.Error, OSError) as error:
        cause = str(error).removeprefix(f"{file}: ")
        raise MonsoonError(f"cannot read the LMDB {shown}: {cause}") from None


def _data_file(path: str) -> str:
    return os.path.join(path, "data.mdb") if os.path.isdir(path) else path


def _measure(_: object, path: str) -> Iterator[list[int] | None]:
    if not os.path.exists(path):
        yield None
        return
    with _opened(_data_file(path), path) as database:
        yield [database.stat()["entries"], os.path.getsize(_data_file(path))]


def _read_ranges(ranges: Iterable[range], path: str) -> Iterator[Entry]:
    with _opened(_data_file(path), path) as database, database.begin() as transaction:
        for wanted in ranges:
            cursor = transaction.cursor()
            cursor.first()
            for _ in range(wanted.start):
                cursor.next()
            yield from itertools.islice(cursor, len(wanted))


def _partition_count(context: SparkContext, size: int) -> int:
    return max(context.defaultParallelism, math.ceil(size / _PARTITION_BYTES))


def _read_in_place(context: SparkContext, path: str, count: int, size: int) -> RDD[Entry]:
    parts = min(count, _partition_count(context, size))
    ranges = [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
    read = on_executors(_read_ranges, path, lazy=True)
    return context.parallelize(ranges, parts).mapPartitions(read)


def _read_broadcast(_: object, entries: Broadcast[list[Entry]]) -> list[Entry]:
    return entries.value


def _send_from_driver(context: SparkContext, path: str) -> RDD[Entry]:
    """Broadcasts can spill to the driver's disk, as parallelize cannot."""
    parts = []
    with _opened(_data_file(path), path) as database, database.begin() as transaction:
        count = _partition_count(context, os.path.getsize(_data_file(path)))
        rows = math.ceil(database.stat()["entries"] / count)
        entries = iter(transaction.cursor())
        while part := list(itertools.islice(entries, rows)):
            read = on_executors(_read_broadcast, shared=context.broadcast(part), lazy=True)
            parts.append(context.parallelize([None], 1).mapPartitions(read))
    return context.union(parts)


def _copy_and_deal(
    blocks: Iterable[tuple[int, bytes]], shown: str, parts: int
) -> Iterator[tuple[int, Entry]]:
    with Scratch() as scratch:
        with open(scratch.folder / "data.mdb", "wb") as copy:
            for number, block in blocks:
                copy.seek(number * len(block))
                copy.write(block)
        with _opened(copy.name, shown) as database, database.begin() as transaction:
            count = database.stat()["entries"]
            for number, entry in enumerate(transaction.cursor()):
                yield number * parts // count, entry


def _read_through_hadoop(context: SparkContext, place: Place) -> RDD[Entry]:
    """An LMDB has to be mapped, so one task makes a copy and hands out the records."""
    file = place / "data.mdb" if place.is_folder() else place
    size = file.size()
    if not size or size % _PAGE_BYTES:
        raise MonsoonError(f"{file} is truncated, or not an LMDB")
    blocks: RDD[tuple[int, bytes]] = context.newAPIHadoopFile(
        file.url,
        _FIXED_LENGTH,
        "org.apache.hadoop.io.LongWritable",
        "org.apache.hadoop.io.BytesWritable",
        conf={f"{_FIXED_LENGTH}.recordLength": str(math.gcd(size, 1 << 20))},
        batchSize=16,
    )
    parts = _partition_count(context, size)
    deal = on_executors(_copy_and_deal, str(place), parts, lazy=True)
    return blocks.coalesce(1).mapPartitions(deal).partitionBy(parts, int).values()


def read_entries(context: SparkContext, place: Place) -> RDD[Entry]:
    """In key order. A local path may be on every executor, or on the driver alone."""
    if not place.local:
        return _read_through_hadoop(context, place)
    path, tasks = str(place.local), context.defaultParallelism
    probes = context.parallelize(range(tasks), tasks).mapPartitions(on_executors(_measure, path))
    seen = list(checked(probes.collect()))
    at_home = next(_measure(None, path))
    if seen[0] and all(found == (at_home or seen[0]) for found in seen):
        return _read_in_place(context, path, *seen[0])
    if not at_home:
        raise MonsoonError(f"{path} is neither on the driver nor on every executor")
    return _send_from_driver(context, path)


def _to_rows(entries: Iterable[Entry], shown: str, has_floats: bool | None) -> Iterator[Row]:
    for key, value in entries:
        name = key.decode(errors="backslashreplace")
        try:
            image, label = unpack_datum(value)
            if has_floats is isinstance(image.data, bytes):
                raise MonsoonError("records of bytes and of floats cannot be mixed")
        except MonsoonError as error:
            raise MonsoonError(f'{shown}: record "{name}": {error}') from None
        yield image_row(name, label, image)


def read_lmdb(spark: SparkSession, path: PathLike) -> DataFrame:
    """A Caffe LMDB as rows of id, label, channels, height, width, encoded and data."""
    context = context_of(spark)
    place = Place(context, path)
    with one_message(f"cannot read {place}"):
        entries = read_entries(context, place)
        first = entries.mapPartitions(on_executors(_to_rows, str(place), None)).take(1)
        has_floats = isinstance(next(checked(first))[-1], list)
    rows = entries.mapPartitions(on_executors(_to_rows, str(place), has_floats, lazy=True))
    schema = IMAGE_SCHEMA + ("array<float>" if has_floats else "binary")
    return spark.createDataFrame(rows, schema, verifySchema=False)


def _to_entry(name: str, label: int, image: Image) -> Entry:
    # The number that an earlier LMDB gave it is replaced, not added to.
    return re.sub(r"^\d{8}(_|$)", "", name).encode(), pack_datum(image, label)


def write_lmdb(frame: DataFrame, path: PathLike) -> None:
    """Writes the rows in order as Datums, under their numbers and ids, as Caffe's tools do."""
    entries = stream_images(frame, _to_entry)
    with Place(context_of(frame.sparkSession), path).new_folder() as folder, Writer(folder) as out:
        for number, (name, value) in enumerate(entries):
            key = b"%08d_%s" % (number, name) if name else b"%08d" % number
            out.put(key[:_LONGEST_KEY_BYTES], value)
