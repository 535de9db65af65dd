"""Saves all of a model's tables in a folder, and loads them.

    FOLDER/tables.json              what each table is, and which of the folders below counts
    FOLDER/tables-XXXX/NAME.*.npy   as `export` writes them

The first is replaced only when the second is whole, so a save that is cut short loses nothing.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._program import PathLike
from ...errors import UsageError
from .. import _job
from ..embedding import TableModule
from . import steps
from .rows import Given, Resumed, TableRows

_FORMAT, _VERSION = "monsoon tables", 1
_MANIFEST = "tables.json"


def _tables(model: torch.nn.Module) -> dict[str, TableRows]:
    """By the names that the servers know them by."""
    found = {x or "weight": y._rows for x, y in model.named_modules() if isinstance(y, TableModule)}
    if not found:
        raise UsageError(f"this {type(model).__name__} has no monsoon.torch.Embedding or bag")
    return found


def _prefix(files: Path, name: str) -> str:
    return str(files / urllib.parse.quote(name, safe=""))


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _MANIFEST
    try:
        manifest = json.loads(path.read_text())
    except FileNotFoundError:
        raise UsageError(
            f"{folder} has no {_MANIFEST}: save_tables has not written there"
        ) from None
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise UsageError(f"{path} is damaged, or was not written by save_tables")
    if manifest.get("version") != _VERSION:
        raise UsageError(f"{path} is of version {manifest.get('version')}: use a newer monsoon")
    if not re.fullmatch(r"tables-[0-9a-f]+", str(manifest.get("folder"))):
        raise UsageError(f"{path} is damaged")
    return manifest


def _save(rows: TableRows, prefix: str) -> dict[str, Any]:
    rows.settle()
    if rows.table or rows.fetch:
        rows.need_table().export(prefix, with_state=True)
    else:
        given = rows.read_all()
        for kind, array in (("ids", given.ids.view(np.uint64)), ("values", given.values)):
            with open(f"{prefix}.{kind}.npy", "wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())
    has_state = rows.is_attached and rows.method != "sgd"
    return {
        "seed": -rows.number if (seed := rows.known_seed()) is None else seed,
        "initializer": rows.options["initializer"],
        "initial_scale": float(rows.options["initial_scale"]),
        "was_reinitialized": rows.was_reinitialized,
        "method": rows.method if has_state else None,
        **(steps.progress(rows) if has_state else Resumed())._asdict(),
    }


def _commit(folder: Path, written: Path) -> None:
    """Several workers may save at once. Each removes only the save that it has replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        earlier = _read_manifest(folder)["folder"] if (folder / _MANIFEST).exists() else None
        written.replace(folder / _MANIFEST)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    if earlier:
        shutil.rmtree(folder / earlier, ignore_errors=True)


def save_tables(model: torch.nn.Module, folder: PathLike) -> None:
    """Writes the rows of all the model's tables, with their optimizer's state, a page at a time.

    Call it on one worker, between epochs or after a barrier. It replaces an earlier save in the
    folder, and leaves other files alone.
    """
    tables, folder = _tables(model), Path(folder)
    if (folder / _MANIFEST).exists():
        if _job.is_catching_up:  # as torch.save does
            return
        _read_manifest(folder)
    files = folder / f"tables-{os.urandom(6).hex()}"
    files.mkdir(parents=True)
    try:
        saved = {name: _save(rows, _prefix(files, name)) for name, rows in tables.items()}
        manifest = {"format": _FORMAT, "version": _VERSION, "folder": files.name, "tables": saved}
        with open(files / _MANIFEST, "w") as file:
            json.dump(manifest, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(files, ignore_errors=True)
        raise
    _commit(folder, files / _MANIFEST)


def _open(rows: TableRows, prefix: str, with_state: bool) -> Given:
    kinds = ["ids", "values", "state"][: 2 + with_state]
    try:
        ids, values, *state = (np.load(f"{prefix}.{kind}.npy", mmap_mode="r") for kind in kinds)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"the files {prefix}.*.npy cannot be read: {error}") from None
    if (ids.dtype, ids.ndim) != (np.uint64, 1) or not all(
        (each.dtype, each.ndim) == (np.float32, 2) and len(each) == len(ids)
        for each in (values, *state)
    ):
        raise UsageError(f"the files {prefix}.*.npy do not belong together")
    if values.shape[1] != rows.width or not rows.has_room_for(ids):
        raise UsageError(
            f"{prefix}.values.npy has rows of {values.shape[1]} values, with ids up to "
            f"{ids.max(initial=0)}, which do not fit {rows}"
        )
    return Given(ids.view(np.int64), values, *state)


def load_tables(model: torch.nn.Module, folder: PathLike, *, with_state: bool = True) -> None:
    """Gives the model's tables what `save_tables` wrote, whatever the servers were then.

    Call it before `prepare`, or after it and before the first step. With no optimizer, the rows
    are read from the files as they are needed.
    """
    tables, folder = _tables(model), Path(folder)
    _read_manifest(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Another worker's save cannot remove the files until they are mapped.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        manifest = _read_manifest(folder)
        saved = manifest["tables"]
        if missing := [name for name in tables if name not in saved]:
            raise UsageError(f'{folder} has no table "{missing[0]}"; it has {", ".join(saved)}')
        files = folder / manifest["folder"]
        opened = {
            name: _open(rows, _prefix(files, name), with_state and bool(saved[name]["method"]))
            for name, rows in tables.items()
        }
    finally:
        os.close(descriptor)
    for name, rows in tables.items():
        facts, given = saved[name], opened[name]
        given.method = facts["method"]
        first = facts["initializer"], facts["initial_scale"]
        rows.load(given)
        is_ours = first == (rows.options["initializer"], rows.options["initial_scale"])
        rows.take_origin(
            facts["seed"], None if is_ours and not facts["was_reinitialized"] else first
        )
        if given.state is not None:
            rows.resumed = Resumed(facts["steps"], facts["job"], facts["before_job"])
