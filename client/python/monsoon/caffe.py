"""`monsoon train`, `test` and `features` as functions. Keyword options are the commands' flags."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _program
from ._program import PathLike, flags
from .errors import MonsoonError, UsageError, WrongTypeError


@dataclasses.dataclass(frozen=True)
class Training:
    """A finished training. `fields` has all of summary.json."""

    iterations: int
    seconds: float
    samples_per_second: float
    test: Mapping[str, Any]  # each output of the last test
    model: Path | None  # the last snapshot's weights
    state: Path | None  # and its solver state
    fields: Mapping[str, Any] = dataclasses.field(repr=False, compare=False)


def train(solver: PathLike, *, quiet: bool = False, **options: object) -> Training:
    """Trains on a cluster of its own, showing progress on standard error unless `quiet`.

    Ctrl-C writes a snapshot, stops the cluster and then raises KeyboardInterrupt.
    """
    printed = _program.output(["train", *flags({"solver": solver, **options})], shows_log=not quiet)
    path = printed.rpartition("\nSummary: ")[2].removesuffix("\n")
    if "://" in path:
        raise MonsoonError(f"the training succeeded, but its summary is not a local file: {path}")
    summary = json.loads(Path(path).read_text())
    model, state = (summary.get(key) for key in ("model", "state"))
    return Training(
        iterations=summary["iterations"],
        seconds=summary["seconds"],
        samples_per_second=summary["samples_per_second"],
        test=summary["test"],
        model=Path(model).absolute() if model else None,
        state=Path(state).absolute() if state else None,
        fields=summary,
    )


def test(
    model: PathLike | None, weights: PathLike | Sequence[PathLike], **options: object
) -> dict[str, Any]:
    """The mean of each output of the TEST phase: a float, or a list for an output with several
    values. `model` is None if `solver=` names the net."""
    words = ["test", *flags({"model": model, "weights": weights, **options})]
    return dict(_program.ask(words)["test"])


# Keeps pytest from collecting it from a module that has imported it.
test.__test__ = False  # type: ignore[attr-defined]


def features(
    model: PathLike | None,
    weights: PathLike | Sequence[PathLike],
    blobs: str | Sequence[str],
    *,
    input: Mapping[str, ArrayLike | PathLike] | None = None,
    output: PathLike | None = None,
    **options: object,
) -> dict[str, NDArray[np.float32]]:
    """Each blob's values over the TEST phase, with the batches joined along axis 0.

    `input` feeds a deploy net from arrays or .npy files. With `output`, the files stay in that
    folder, and the arrays map them instead of being read into memory.
    """
    if options.get("format", "npy") != "npy" or "://" in str(output):
        raise UsageError("features() returns arrays, so it needs the npy format and a local folder")
    names = blobs.split(",") if isinstance(blobs, str) else list(blobs)
    with tempfile.TemporaryDirectory(prefix="monsoon-") as scratch:
        folder = Path(output or Path(scratch, "features"))
        files = {
            name: _as_file(name, values, Path(scratch, f"{index}.npy"))
            for index, (name, values) in enumerate((input or {}).items())
        }
        given = {"model": model, "weights": weights, "blobs": names, "input": files}
        _program.output(["features", *flags({**given, "output": folder, **options})])
        paths = {name: folder / f"{name.replace('/', '_')}.npy" for name in names}
        return {name: np.load(path, "c" if output else None) for name, path in paths.items()}


def _as_file(name: str, values: ArrayLike | PathLike, path: Path) -> object:
    if isinstance(values, str) or hasattr(values, "__fspath__"):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise WrongTypeError(f'input "{name}" has {array.dtype} values, not real numbers')
    np.save(path, np.ascontiguousarray(array, np.float32))
    return path
