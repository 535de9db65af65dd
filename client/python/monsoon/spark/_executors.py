"""Runs this package's functions on executors, and brings back one message if they fail."""

from __future__ import annotations

import functools
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError  # type: ignore[import-untyped]
from pyspark import SparkContext, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from .. import _paths
from ..errors import MonsoonError
from ._scratch import run_program

# Sets our message apart from the stack traces that Spark wraps round it.
_OPENING, _CLOSING = "monsoon says: ", " [end]"
_MARKED = re.compile(f"{_OPENING}(.*?){re.escape(_CLOSING)}", re.DOTALL)
_FAILURE = "monsoon failure"

SPARK_ERRORS: tuple[type[Exception], ...] = (Py4JError, PySparkException)


def context_of(spark: SparkSession | None = None) -> SparkContext:
    spark = spark or active_session()
    try:
        return spark.sparkContext
    except (AttributeError, PySparkException):
        raise MonsoonError("monsoon.spark needs a classic session, not Spark Connect") from None


def active_session() -> SparkSession:
    try:
        return SparkSession.active()
    except PySparkException:
        raise MonsoonError("there is no Spark session; start one first") from None


@functools.cache
def _version_of(program: Path) -> str:
    return run_program("--version").strip()


def version() -> str:
    return _version_of(_paths.program())


def on_executors(
    function: Callable[..., Iterable[Any]], *arguments: Any, shared: Any = None, lazy: bool = False
) -> Callable[[Iterable[Any]], Iterator[Any]]:
    """For mapPartitions: calls function(items, *arguments), and `shared`, a Broadcast, if given.

    A failure becomes the last item, for `checked` to raise, since Spark would retry an exception
    and log each trace. With `lazy` the items are the user's, so it has to be an exception.
    """
    call, wanted = pickle.dumps((function, arguments)), version()

    # Spark sends this by value. It names nothing of monsoon's, so that it can say what is missing.
    def run(items: Iterable[Any]) -> Iterator[Any]:
        import importlib
        import socket
        import sys

        here = f"the executor on {socket.gethostname()}"
        try:
            try:
                found = importlib.import_module("monsoon.spark._executors").version()
            except (ImportError, RuntimeError) as error:
                cause = f"{here} cannot run monsoon with {sys.executable}: {error}"
                raise RuntimeError(_OPENING + cause + _CLOSING) from None
            if found != wanted:
                cause = f"{here} has {found}, but the driver has {wanted}; install the same on all"
                raise RuntimeError(_OPENING + cause + _CLOSING)
            work, given = pickle.loads(call)
            try:
                yield from work(items, *given, *([shared] if shared is not None else []))
            except sys.modules["monsoon.errors"].MonsoonError as error:
                raise RuntimeError(f"{_OPENING}{error}{_CLOSING}") from None
        except RuntimeError as error:
            marked = _MARKED.search(str(error))
            if lazy or not marked:
                raise
            yield _FAILURE, marked[1]

    return run


def checked(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) is tuple and item[0] == _FAILURE:
            raise MonsoonError(item[1])
        yield item


def cause_of(error: BaseException) -> str:
    """Our message inside Spark's, or else the line of Spark's that names the cause."""
    text = str(error)
    if marked := _MARKED.search(text):
        return marked[1]
    if raised := re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE):
        return str(raised[-1])
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("An error")]
    return re.sub(r"^: [\w.$]+: ", "", lines[0]) if lines else type(error).__name__


@contextmanager
def one_message(doing: str) -> Iterator[None]:
    try:
        yield
    except (Py4JError, PySparkException, OSError) as error:
        if _MARKED.search(str(error)):
            raise MonsoonError(cause_of(error)) from None
        raise MonsoonError(f"{doing}: {cause_of(error)}") from error


def task_context() -> TaskContext:
    context = TaskContext.get()
    assert context
    return context


def gpu_variables() -> dict[str, str]:
    """Confines the program to the GPUs that Spark gave this task, if Spark deals in GPUs."""
    gpus = task_context().resources().get("gpu")
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus.addresses)} if gpus else {}
