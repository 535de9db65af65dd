"""Training, as an MLlib Estimator."""

from __future__ import annotations

import sys
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import TypeConverters
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ..errors import MonsoonError
from ._columns import Finder, quoted
from ._executors import active_session, context_of, one_message
from ._nets import Solver, read_model_net, read_solver, source_param
from ._params import ModelParams, one_of, param, to_count, to_dict, to_path, with_accessors
from ._places import Place
from ._scratch import Scratch
from ._slots import plan_tasks
from ._staging import Staging, as_written
from ._training import Request, origin_flags, train
from .model import CaffeModel


@with_accessors
class CaffeEstimator(
    Estimator[CaffeModel],
    ModelParams,
    DefaultParamsReadable["CaffeEstimator"],
    DefaultParamsWritable,
):
    """Trains a Caffe solver's net on the executors. Any Param can be given as a keyword."""

    solver = param("solver", "a Caffe solver, in a file on the driver", to_path)
    overrides = param("overrides", "from a field of the solver, to the value it gets", to_dict)
    maxIter = param("maxIter", "replaces the solver's max_iter", TypeConverters.toInt)
    weights = param("weights", "a .caffemodel to fine-tune", to_path)
    snapshot = param("snapshot", "a .solverstate to resume from", to_path)
    output = param("output", "a folder for the snapshots and summary.json", to_path)
    workers = param("workers", "tasks; by default one an executor, or one a GPU", to_count)
    shares = param("shares", "the parts that the training rows are dealt into", to_count)
    consistency = param("consistency", "async or sync", one_of("async", "sync"))
    shuffle = param("shuffle", "read the rows in a new order each epoch", TypeConverters.toBoolean)
    flags = param("flags", "more flags for `monsoon submit`", TypeConverters.toListString)
    validationIndicatorCol = param(
        "validationIndicatorCol", "true in the rows for the test nets", TypeConverters.toString
    )
    timeout = param("timeout", "the seconds to wait for an executor", TypeConverters.toFloat)
    quiet = param("quiet", "do not print the job's log", TypeConverters.toBoolean)

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(
            overrides={}, consistency="async", shuffle=False, flags=[], timeout=300.0, quiet=False
        )
        self.setParams(**params)

    def fit(self, dataset: DataFrame | None = None, params: Any = None) -> Any:
        """Trains on the DataFrame, or with none on the `source` that the net names."""
        return super().fit(dataset, params)  # type: ignore[arg-type]

    def _say(self, line: str) -> None:
        if not self._value("quiet"):
            print(line, file=sys.stderr, flush=True)

    def _stage(self, staging: Staging, solver: Solver, dataset: DataFrame | None) -> None:
        held_out = None
        if dataset is not None and (name := self._value("validationIndicatorCol")):
            Finder(dataset).need(name, "a boolean")
            if not solver.test_nets:
                raise MonsoonError("validationIndicatorCol is set, but the solver has no tests")
            is_held_out = sql.col(quoted(name)).eqNullSafe(True)
            dataset, held_out = dataset.where(~is_held_out), dataset.where(is_held_out)
        if dataset is not None:
            solver.train_net = solver.train_net.fed_by_rows()
        elif any(layer["type"] == "Input" for layer in solver.train_net.layers):
            raise MonsoonError("the net has an Input layer, so pass in a DataFrame")
        staging.add(solver.train_net, dataset, "the DataFrame", is_training=True)

        if held_out is not None:
            solver.test_nets = [net.fed_by_rows() for net in solver.test_nets]
        elif any(
            layer["type"] == "Input" or (layer in net.fed_layers() and not _has_source(layer))
            for net in solver.test_nets
            for layer in net.layers
        ):
            self._say("No tests: a test net names no source, and validationIndicatorCol is not set")
            solver.drop_tests()
        for net in solver.test_nets:
            staging.add(net, held_out, "the DataFrame's validation part", is_training=False)

    def _fit(self, dataset: DataFrame | None) -> CaffeModel:
        if dataset is not None:
            Finder(dataset, self._value("columns")).expect_renamed()
        spark = active_session() if dataset is None else dataset.sparkSession
        context = context_of(spark)
        if not (path := self._value("solver")):
            raise MonsoonError("CaffeEstimator needs a solver")
        overrides = dict(self._value("overrides"))
        if self.isDefined("maxIter"):
            overrides["max_iter"] = self._value("maxIter")
        # The last snapshot is the model.
        solver = read_solver(path, {**overrides, "snapshot_after_train": True})
        model_net = read_model_net(path, overrides, solver)
        model_net.needed_for(self._blobs_and_columns(model_net.predictions())[0])
        for index, net in enumerate([model_net, solver.train_net, *solver.test_nets]):
            net.take_in_files(context, f"net-{index}")

        layout = plan_tasks(context, self._value("workers"), self._value("timeout"), self._say)
        if (self._value("shares") or 1) > layout.tasks:
            raise MonsoonError(f"there can be no more shares than workers, of which {layout.tasks}")
        output = Place(context, self._value("output")) if self._value("output") else None
        flags = [f"--{name}={self._value(name)}" for name in ("consistency", "device")]
        flags += ["--shuffle"] * self._value("shuffle") + self._value("flags")
        with (
            one_message("training failed"),
            Scratch() as scratch,
            Staging(spark, self._value("columns")) as staging,
        ):
            origin = origin_flags(
                context, self._value("weights"), self._value("snapshot"), scratch.folder
            )
            self._stage(staging, solver, dataset)
            if output:
                output.make_folder()
            staging.read()
            request = Request(
                solver,
                layout,
                staging.choose_shares(self._value("shares"), layout.tasks),
                flags,
                output,
                self._value("timeout"),
                lambda line: self._say(as_written(line, staging.sources)),
            )
            weights, summary = train(request, staging, scratch, origin)
        return self._copyValues(CaffeModel._of(model_net, weights, summary))


def _has_source(layer: dict[str, Any]) -> bool:
    return bool(source_param(layer).get("source"))
