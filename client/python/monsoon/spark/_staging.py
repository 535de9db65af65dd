"""Brings a solver's data to the training tasks, as an LMDB for each data layer on each task.

The training rows are dealt into shares, each held by several tasks, so that a share outlives an
executor. With one share every task has all the rows, and a ticket fixes them as it does in
`monsoon train`. Every task has all the test rows, since any may be asked to test.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark import RDD, StorageLevel
from pyspark.sql import DataFrame, SparkSession

from ..errors import MonsoonError
from ._columns import Finder, Row
from ._encoders import Records, RowEncoder
from ._executors import checked, context_of, on_executors, one_message, task_context
from ._lmdb import Entry, Writer, read_entries
from ._nets import Message, Net, source_param
from ._sources import class_of, place_of, read_source

_BLOCK_BYTES = 1 << 20
_SHARE_BYTES = 2 << 30

Block = list[Any]  # the partition, the number of its first row there, and a list of Records
Parcel = tuple[list[str], list[tuple[bytes, Records]]]  # the LMDBs' names, and keyed records


def share_of(task: int, tasks: int, shares: int) -> int:
    return task * shares // tasks


def _in_blocks(all_records: Iterable[Records]) -> Iterator[Block]:
    block: list[Records] = []
    partition, first, size = task_context().partitionId(), 0, 0
    for records in all_records:
        block.append(records)
        size += sum(map(len, records))
        if size >= _BLOCK_BYTES:
            yield [partition, first, block]
            block, first, size = [], first + len(block), 0
    if block:
        yield [partition, first, block]


def _blocks_of_rows(rows: Iterable[Row], encoder: RowEncoder) -> Iterator[Block]:
    return _in_blocks(records for _, records in encoder.encode(rows))


def _blocks_of_entries(entries: Iterable[Entry]) -> Iterator[Block]:
    return _in_blocks((value,) for _, value in entries)


def _measure(blocks: Iterable[Block]) -> Iterator[list[int]]:
    rows = size = 0
    for _, _, block in checked(blocks):
        rows += len(block)
        size += sum(len(record) for records in block for record in records)
    yield [rows, size]


def _deal(
    blocks: Iterable[Block], names: list[str], starts: list[int], tasks: int, shares: int
) -> Iterator[tuple[int, Parcel]]:
    for partition, first, block in checked(blocks):
        dealt: list[list[tuple[bytes, Records]]] = [[] for _ in range(shares)]
        for row, records in enumerate(block, first):
            # So a share's size is in proportion to its holders, and all rows are read as often.
            share = share_of((starts[partition] + row) % tasks, tasks, shares)
            dealt[share].append((b"p%06d-%010d" % (partition, row), records))
        for task in range(tasks):
            yield task, (names, dealt[share_of(task, tasks, shares)])


def write_parcels(parcels: Iterable[tuple[int, Parcel]], folder: Path) -> None:
    folder.mkdir()
    with ExitStack() as stack:
        writers: dict[str, Writer] = {}
        for _, (names, rows) in parcels:
            for index, name in enumerate(names):
                if name not in writers:
                    writers[name] = stack.enter_context(Writer(folder / name))
                for key, records in rows:
                    writers[name].put(key, records[index])


def stage_layer(layer: Message, name: str) -> None:
    """Points it at the LMDB of that name in whichever folder $MONSOON_STAGED names."""
    source_param(layer)["source"] = f"$MONSOON_STAGED/{name}"
    layer.pop("source_class", None)


def as_written(message: str, sources: Mapping[str, str]) -> str:
    """The program's message, with the user's names in place of those of our copies."""
    message = re.sub(r"[^ ]*staged-[\w-]+\.prototxt(:\d+)*: ", "", message)
    message = re.sub(
        r'record \d+ \("p0*(\d+)-0*(\d+)"\)', r"row \2 of partition \1", message, flags=re.ASCII
    )
    return re.sub(r"[^ ]*/(staged-\d+)\b", lambda found: sources.get(found[1], found[0]), message)


@dataclass
class _Dataset:
    names: list[str]
    shown: str
    blocks: RDD[Block]
    is_divided: bool
    counts: list[int]  # of rows, by partition
    size: int = 0


class Staging:
    """Use it in a `with`, which frees what Spark has stored for it."""

    def __init__(self, spark: SparkSession, columns: Mapping[str, str]) -> None:
        self._spark, self._columns = spark, columns
        self._datasets: list[_Dataset] = []
        self._dealt: RDD[Any] | None = None
        self.sources: dict[str, str] = {}

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *_: object) -> None:
        if context_of(self._spark)._jsc is None:
            return
        for dataset in self._datasets:
            dataset.blocks.unpersist(blocking=True)
        if self._dealt:
            self._dealt.cleanShuffleDependencies(blocking=True)

    def add(self, net: Net, frame: DataFrame | None, shown: str, is_training: bool) -> None:
        """Feeds the net from the DataFrame, or else from its own sources. Reads no row yet."""
        if frame is not None:
            blocks = self._encode(Finder(frame, self._columns), net, net.fed_layers())
            self._keep(net.fed_layers(), shown, blocks, is_training)
            return
        for layer in net.fed_layers():
            try:
                place = place_of(self._spark, layer)
                if class_of(layer) == "LMDB":
                    with one_message(f"cannot read {place}"):
                        entries = read_entries(context_of(self._spark), place)
                    blocks = entries.mapPartitions(on_executors(_blocks_of_entries))
                else:
                    own = read_source(self._spark, layer)
                    renamed = {k: name for k, name in self._columns.items() if name in own.columns}
                    blocks = self._encode(Finder(own, renamed), net, [layer])
            except MonsoonError as error:
                phase, cause = "TRAIN" if is_training else "TEST", str(error)
                cause = cause.removeprefix(f'layer "{layer["name"]}": ')
                raise MonsoonError(f'{phase} layer "{layer["name"]}": {cause}') from None
            self._keep([layer], str(place), blocks, is_training)

    def _encode(self, finder: Finder, net: Net, layers: list[Message]) -> RDD[Block]:
        encode = on_executors(_blocks_of_rows, RowEncoder(finder, net, layers))
        return finder.selected().rdd.mapPartitions(encode)

    def _keep(self, layers: list[Message], shown: str, blocks: RDD[Block], divide: bool) -> None:
        names = [f"staged-{len(self.sources) + index}" for index in range(len(layers))]
        for layer, name in zip(layers, names):
            stage_layer(layer, name)
            self.sources[name] = shown
        self._datasets.append(_Dataset(names, shown, blocks, divide, []))

    def read(self) -> None:
        """Checks every row, and keeps the records on the executors' disks."""
        for dataset in self._datasets:
            dataset.blocks.persist(StorageLevel.DISK_ONLY)
            try:
                with one_message("Spark cannot read it"):
                    measures = dataset.blocks.mapPartitions(on_executors(_measure)).collect()
                dataset.counts = [rows for rows, _ in checked(measures)]
            except MonsoonError as error:
                cause = str(error).removeprefix(f"{dataset.shown}: ")
                raise MonsoonError(f"{dataset.shown}: {cause}") from error.__cause__
            dataset.size = sum(size for _, size in measures)
            if not sum(dataset.counts):
                raise MonsoonError(f"{dataset.shown} has no rows")

    def choose_shares(self, asked: int | None, tasks: int) -> int:
        divided = [dataset for dataset in self._datasets if dataset.is_divided]
        if not divided or min(sum(dataset.counts) for dataset in divided) < tasks:
            return 1
        size = sum(dataset.size for dataset in divided)
        return asked or max(1, min(tasks // 2, math.ceil(size / _SHARE_BYTES)))

    def deal(self, tasks: int, shares: int) -> RDD[Any]:
        """A partition of parcels for each task. Spark can make it again for a rerun."""
        context = context_of(self._spark)
        parts: list[RDD[tuple[int, Parcel]]] = []
        for dataset in self._datasets:
            starts = [0, *itertools.accumulate(dataset.counts)]
            count = shares if dataset.is_divided else 1
            deal = on_executors(_deal, dataset.names, starts, tasks, count, lazy=True)
            parts.append(dataset.blocks.mapPartitions(deal))
        to_task: Callable[[int], int] = int
        self._dealt = context.union(parts or [context.emptyRDD()]).partitionBy(tasks, to_task)
        return self._dealt
