"""A trained net, as an MLlib Model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from pyspark import Broadcast, SparkContext
from pyspark.ml import Model
from pyspark.ml.linalg import VectorUDT
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame

from ..errors import MonsoonError
from ._columns import Finder, with_columns
from ._encoders import RowEncoder
from ._executors import active_session, checked, context_of, on_executors, one_message
from ._inference import Inference, add_features, mean_scores, score_rows
from ._nets import Net, read_net, source_param
from ._params import ModelParams
from ._places import PathLike, Place
from ._scratch import Scratch
from ._sources import read_source

_FORMAT_VERSION = 1


class CaffeModel(Model, ModelParams, MLReadable["CaffeModel"], MLWritable):
    """From `CaffeEstimator.fit`, `fromFiles` or `load`. `summary` is training's summary.json."""

    summary: dict[str, Any] | None
    _net: Net
    _weights: bytes
    _sent: tuple[SparkContext, Broadcast[bytes]] | None = None

    @classmethod
    def _of(cls, net: Net, weights: bytes, summary: dict[str, Any] | None) -> CaffeModel:
        model = cls()
        model._net, model._weights, model.summary = net, weights, summary
        return model

    @classmethod
    def fromFiles(
        cls,
        net: PathLike,
        weights: PathLike,
        stages: Sequence[str] = (),
        level: int | None = None,
        **params: Any,
    ) -> CaffeModel:
        """A net's TEST phase, from a file on the driver, with a .caffemodel from anywhere."""
        context = context_of()
        layers = read_net(net, stages, level)
        layers.take_in_files(context, "net")
        return cls._of(layers, Place(context, weights).read(), None).setParams(**params)

    def saveWeights(self, path: PathLike) -> None:
        """Writes the .caffemodel."""
        Place(context_of(), path).write(self._weights)

    def readSource(self) -> DataFrame:
        """The data that the net's own `source` names."""
        layers = self._net.fed_layers()
        if len({source_param(layer).get("source") for layer in layers}) != 1:
            raise MonsoonError("the net does not have one source, so pass in a DataFrame")
        try:
            return read_source(active_session(), layers[0])
        except MonsoonError as error:
            raise MonsoonError(f'layer "{layers[0]["name"]}": {error}') from None

    def _broadcast(self, frame: DataFrame) -> Broadcast[bytes]:
        context = context_of(frame.sparkSession)
        if not self._sent or self._sent[0] is not context:
            self._sent = context, context.broadcast(self._weights)
        return self._sent[1]

    def _plan(self, net: Net, finder: Finder) -> Inference:
        net = net.fed_by_rows()
        layers = net.fed_layers()
        batch_size = self._value("batchSize") or source_param(layers[0]).get("batch_size")
        if not batch_size:
            raise MonsoonError(f'layer "{layers[0]["name"]}": batch_size must be 1 or more')
        return Inference(net, RowEncoder(finder, net, layers), batch_size, self._value("device"))

    def _transform(self, dataset: DataFrame) -> DataFrame:
        blobs, names = self._blobs_and_columns(self._net.predictions())
        finder = Finder(dataset, self._value("columns"), narrows=False)
        inference = self._plan(self._net.needed_for(blobs), finder)
        weights = self._broadcast(dataset)
        extend = on_executors(add_features, inference, blobs, shared=weights, lazy=True)
        return with_columns(dataset, names, VectorUDT(), extend)

    def test(self, dataset: DataFrame | None = None) -> dict[str, Any]:
        """Each output's mean over all the rows: of the DataFrame, or else of the net's source."""
        dataset = self.readSource() if dataset is None else dataset
        finder = Finder(dataset, self._value("columns"))
        inference = self._plan(self._net, finder)
        score = on_executors(score_rows, inference, shared=self._broadcast(dataset))
        with one_message("the test failed"):
            parts = finder.selected().rdd.mapPartitions(score).collect()
        return mean_scores(list(checked(parts)))

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[CaffeModel]:
        return _Reader()


class _Writer(MLWriter):
    def __init__(self, model: CaffeModel) -> None:
        super().__init__()
        self._model = model

    def saveImpl(self, path: str) -> None:
        model = self._model
        folder = Place(self.sc, path)
        DefaultParamsWriter.saveMetadata(model, folder.url, self.sc)
        contents = {
            "version": _FORMAT_VERSION,
            "files": list(model._net.files),
            "summary": model.summary,
        }
        with (folder / "data").new_folder() as data:
            (data / "contents.json").write_text(json.dumps(contents, indent=2) + "\n")
            (data / "weights.caffemodel").write_bytes(model._weights)
            model._net.write(data / "net.prototxt")


class _Reader(MLReader[CaffeModel]):
    def load(self, path: str) -> CaffeModel:
        folder = Place(self.sc, path)
        data = folder / "data"
        try:
            contents = json.loads((data / "contents.json").read())
            if contents["version"] != _FORMAT_VERSION:
                raise MonsoonError(
                    f"{folder} is of version {contents['version']}, and this monsoon reads "
                    f"{_FORMAT_VERSION}"
                )
            names, summary = contents["files"], contents["summary"]
            if any("/" in name for name in names):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise MonsoonError(f"{data}/contents.json is damaged") from None
        with Scratch() as scratch:
            (data / "net.prototxt").download(scratch.folder / "net.prototxt")
            net = read_net(scratch.folder / "net.prototxt")
        net.path = f"{data}/net.prototxt"
        net.files = {name: (data / name).read() for name in names}
        model = CaffeModel._of(net, (data / "weights.caffemodel").read(), summary)
        metadata = DefaultParamsReader.loadMetadata(folder.url, self.sc)
        model._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(model, metadata)
        return model
