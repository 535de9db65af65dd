"""Runs a net over a partition's rows, on the executor that has them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from shutil import rmtree
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyspark import Broadcast
from pyspark.ml.linalg import DenseVector

from ..errors import MonsoonError
from ._columns import Row
from ._encoders import Records, RowEncoder
from ._executors import gpu_variables, task_context
from ._lmdb import Writer
from ._nets import Net, source_param
from ._records import shape_text
from ._scratch import Scratch
from ._staging import as_written, stage_layer

# The program starts once for each lot of rows, which wait in memory for their results.
_LOT_ROWS, _LOT_BYTES = 1 << 15, 128 << 20

Lot = list[tuple[Row, Records]]


@dataclass
class Inference:
    net: Net
    encoder: RowEncoder
    batch_size: int
    device: str

    def lots(self, rows: Iterable[Row]) -> Iterator[Lot]:
        """Each but the last is of whole batches."""
        lot: Lot = []
        size = 0
        for row, records in self.encoder.encode(rows):
            lot.append((row, records))
            size += sum(map(len, records))
            if len(lot) % self.batch_size == 0 and (len(lot) >= _LOT_ROWS or size >= _LOT_BYTES):
                yield lot
                lot, size = [], 0
        if lot:
            yield lot


class _Runner:
    def __init__(self, inference: Inference, scratch: Scratch, weights: Broadcast[bytes]) -> None:
        self._inference, self._scratch, self._weights = inference, scratch, weights
        self._net = inference.net.copy()
        self._data = scratch.folder / "data"
        self._rows_before = 0
        scratch.variables |= {"MONSOON_STAGED": str(self._data), **gpu_variables()}

    def store(self, lot: Lot) -> None:
        rmtree(self._data, ignore_errors=True)
        self._data.mkdir()
        partition = task_context().partitionId()
        with ExitStack() as stack:
            for index, layer in enumerate(self._net.fed_layers()):
                stage_layer(layer, f"staged-{index}")
                writer = stack.enter_context(Writer(self._data / f"staged-{index}"))
                for number, (_, records) in enumerate(lot, self._rows_before):
                    writer.put(b"p%06d-%010d" % (partition, number), records[index])
        self._rows_before += len(lot)

    def run(self, command: str, batch_size: int, batches: int, *flags: str) -> str:
        """Batches past the stored rows wrap round to the first."""
        layers = self._net.fed_layers()
        for layer in layers:
            source_param(layer)["batch_size"] = batch_size
            source_param(layer).pop("shuffle", None)
        self._net.write(self._scratch.folder / "staged-net.prototxt")
        weights = self._scratch.folder / "model.caffemodel"
        if not weights.exists():
            weights.write_bytes(self._weights.value)
        try:
            return self._scratch.run(
                command,
                "--model=staged-net.prototxt",
                f"--weights={weights.name}",
                f"--iterations={batches}",
                f"--device={self._inference.device}",
                f"--threads={max(1, int(task_context().cpus()))}",
                *flags,
            )
        except MonsoonError as error:
            sources = {f"staged-{index}": "the DataFrame" for index in range(len(layers))}
            raise MonsoonError(as_written(str(error), sources)) from None


def _by_row(
    joined: NDArray[Any], blob: str, batches: int, batch_size: int, is_time_major: bool
) -> NDArray[Any]:
    """From batches joined along axis 0, to one flat row for each record."""
    shape = (len(joined) // batches, *joined.shape[1:])
    axes = [axis for axis in (0, 1) if shape[axis : axis + 1] == (batch_size,)]
    if not axes:
        raise MonsoonError(
            f'blob "{blob}" is {shape_text(shape)}, which has no part for each of a batch\'s '
            f"{batch_size} rows; `test` gives the mean of such a blob"
        )
    axis = axes[-1] if is_time_major else axes[0]
    rows = np.moveaxis(joined.reshape(batches, *shape), 1 + axis, 1)
    return rows.reshape(batches * batch_size, -1)


def add_features(
    rows: Iterable[Row], inference: Inference, blobs: list[str], weights: Broadcast[bytes]
) -> Iterator[Row]:
    time_major, size = inference.net.time_major_blobs(), inference.batch_size
    with Scratch() as scratch:
        runner = _Runner(inference, scratch, weights)
        for lot in inference.lots(rows):
            batches = math.ceil(len(lot) / size)
            runner.store(lot)
            runner.run("features", size, batches, f"--blobs={','.join(blobs)}", "--output=blobs")
            columns = []
            for blob in blobs:
                joined = np.load(scratch.folder / "blobs" / f"{blob.replace('/', '_')}.npy", "r")
                columns.append(_by_row(joined, blob, batches, size, blob in time_major))
            for (row, _), *values in zip(lot, *columns):
                yield (*row, *(DenseVector(np.array(value, np.float64)) for value in values))


def _score(runner: _Runner, lot: Lot, batch_size: int) -> Iterator[list[Any]]:
    def means(size: int, batches: int) -> Any:
        return json.loads(runner.run("test", size, batches, "--json"))["test"]

    batches, rest = divmod(len(lot), batch_size)
    if batches:
        runner.store(lot[: len(lot) - rest])
        yield [len(lot) - rest, means(batch_size, batches)]
    if rest:
        runner.store(lot[-rest:])
        try:
            yield [rest, means(rest, 1)]
        except MonsoonError:
            # A Reshape may fix the batch size. Any other fault is met again here.
            yield [rest, means(batch_size, 1)]


def score_rows(
    rows: Iterable[Row], inference: Inference, weights: Broadcast[bytes]
) -> Iterator[list[Any]]:
    """Gives counts of rows, each with the outputs' means over them."""
    with Scratch() as scratch:
        runner = _Runner(inference, scratch, weights)
        for lot in inference.lots(rows):
            yield from _score(runner, lot, inference.batch_size)


def mean_scores(parts: list[list[Any]]) -> dict[str, Any]:
    if not parts:
        raise MonsoonError("the DataFrame has no rows")
    scores = {}
    for name in parts[0][1]:
        values = [np.array(means[name], np.float64) for _, means in parts]
        if len({value.shape for value in values}) > 1:
            raise MonsoonError(f'output "{name}" has a part for each row, so use `transform`')
        scores[name] = np.average(values, axis=0, weights=[rows for rows, _ in parts]).tolist()
    return scores
