"""The Params that the Estimator hands on to its Model, and what both need to declare theirs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters

from ..errors import MonsoonError

_Stage = TypeVar("_Stage", bound="type[Params]")


def param(name: str, about: str, convert: Callable[[Any], Any]) -> Param[Any]:
    return Param(Params._dummy(), name, about, convert)


def to_path(value: Any) -> str:
    return TypeConverters.toString(os.fspath(value))


def to_count(value: Any) -> int:
    if TypeConverters.toInt(value) < 1:
        raise TypeError(f"{value} is not 1 or more")
    return int(value)


def to_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{value!r} is not a dict")
    return {
        TypeConverters.toString(name): os.fspath(item) if isinstance(item, os.PathLike) else item
        for name, item in value.items()
    }


def one_of(*choices: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if value not in choices:
            raise TypeError(f"{value!r} is not one of {', '.join(choices)}")
        return str(value)

    return convert


def with_accessors(stage: _Stage) -> _Stage:
    """Gives each Param the getName and setName that MLlib's users expect."""

    def add(name: str) -> None:
        title = name[0].upper() + name[1:]
        setattr(stage, f"get{title}", lambda self: self._value(name))
        setattr(stage, f"set{title}", lambda self, value: self.setParams(**{name: value}))

    for declared in list(vars(stage).values()):
        if isinstance(declared, Param):
            add(declared.name)
    return stage


_Self = TypeVar("_Self", bound="ModelParams")


@with_accessors
class ModelParams(Params):
    blobs = param("blobs", "the blobs that transform adds as columns", TypeConverters.toListString)
    outputCols = param("outputCols", "their columns' names", TypeConverters.toListString)
    columns = param("columns", "from a name that the net expects, to the DataFrame's", to_dict)
    batchSize = param("batchSize", "for transform and test, in place of the net's", to_count)
    device = param("device", "auto, cpu or gpu", one_of("auto", "cpu", "gpu"))

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(columns={}, device="auto")

    def setParams(self: _Self, **params: Any) -> _Self:
        """None gives a Param its default again."""
        for name, value in params.items():
            if not isinstance(getattr(type(self), name, None), Param):
                known = ", ".join(declared.name for declared in self.params)
                raise TypeError(f"{type(self).__name__} has no Param {name}, only {known}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _blobs_and_columns(self, default: list[str]) -> tuple[list[str], list[str]]:
        blobs = self._value("blobs") or default
        names = self._value("outputCols") or blobs
        if len(names) != len(blobs):
            raise MonsoonError(f"outputCols needs one name for each of the blobs {blobs}")
        return blobs, names
