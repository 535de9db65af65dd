"""monsoon.h for ctypes. Structs and enums have the header's names, which a test compares."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import importlib
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from typing import Any

from . import _paths
from .errors import MonsoonError

Code = enum.IntEnum(
    "Code", "OK EINVAL ENOMEM EIO ETIMEOUT ECLUSTER EWITHDRAWN EMISMATCH ELOST", start=0
)
Rule = enum.IntEnum("Rule", "LEARNED FROZEN RUNNING SHARED COPIED SUMMED", start=0)
Method = enum.IntEnum(
    "Method",
    "SGD MOMENTUM_SGD ADAGRAD RMSPROP FULL_RMSPROP ADAM AMSGRAD ROW_ADAGRAD FTRL",
    start=6,  # after Caffe's
)
Initializer = enum.IntEnum("Initializer", "CONSTANT UNIFORM NORMAL", start=0)
Eviction = enum.IntEnum("Eviction", "LRU LFU", start=0)
Precision = enum.IntEnum("Precision", "F32 BF16", start=0)
Codec = enum.IntEnum("Codec", "F32 BF16 INT8 INT4", start=0)
WorkKind = enum.IntEnum("WorkKind", "LOAD TICKET CUT END EXCHANGE", start=0)
Urgency = enum.IntEnum("Urgency", "IF_DUE SEND SEND_AND_FETCH", start=0)
TurnKind = enum.IntEnum("TurnKind", "TRAIN GIVE MERGE REPLACE", start=0)

OPEN_END = 2**64 - 1
GATHER_BYTES = 4 << 20
_RESERVED = ("reserved", u64 * 4)


def _all(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Job(ctypes.Structure):
    _fields_ = (
        *_all(u32, "rank workers"),
        ("is_sync", c_bool),
        *_all(u32, "servers local_servers"),
        ("staleness_bound", u64),
        ("momentum_per_worker", c_bool),
        ("warm_up_iterations", u64),
        ("spike_limit", c_float),
        ("has_checkpoint", c_bool),
        *_all(u64, "checkpoint_iteration iteration"),
        *_all(u32, "starting_workers missing_workers"),
        ("stored_steps", u64),
        ("is_store_wanted", c_bool),
        ("awaits_checkpoint", c_bool),
        ("array_renewals", ctypes.c_uint16),
        *_all(u32, "era main_rank"),
    )


class Entry(ctypes.Structure):
    _fields_ = (
        *_all(c_char_p, "name type"),
        ("shape", POINTER(u64)),
        ("dimension_count", c_size_t),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("count", u64),
        ("rule", c_int),
        *_all(c_float, "rate_scale decay_scale keep"),
        ("group", u32),
        ("shape", POINTER(u64)),
        ("dimension_count", c_size_t),
        ("method", u64),
        ("entries", POINTER(Entry)),
        ("entry_count", c_size_t),
        ("reserved", u64 * 1),
    )


class Table(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("width", u32),
        ("method", c_int),
        ("group", u32),
        ("initializer", c_int),
        ("initial_scale", c_float),
        ("seed", u64),
        ("initial_state", c_float),
        ("admit_count", u32),
        ("expiry_iterations", u64),
        ("max_rows", u64),
        ("eviction", c_int),
        ("precision", c_int),
        ("has_exact_seed", c_bool),
        ("reserved", u64 * 1),
    )


class Plan(ctypes.Structure):
    _fields_ = (
        *_all(c_int, "method codec"),
        *_all(u64, "first_iteration end_iteration"),
        ("cut_periods", POINTER(u64)),
        ("cut_period_count", c_size_t),
        ("cut_at_start", c_bool),
        ("events_folder", c_char_p),
        ("has_own_data", c_bool),
        ("rounds_weights", u64),
        ("reserved", u64 * 3),
    )


class Totals(ctypes.Structure):
    _fields_ = (
        *_all(u64, "tickets samples refused_tickets"),
        *_all(c_double, "seconds mean_staleness"),
        ("max_staleness", u64),
    )


class Work(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        *_all(u64, "iteration ticket"),
        ("has_upcoming_ticket", c_bool),
        ("upcoming_ticket", u64),
        *_all(c_bool, "is_last_cut is_save_requested"),
        ("totals", Totals),
        *_all(c_bool, "were_arrays_renewed confirms_early_start"),
        ("round_tickets", u64),
        ("reserved", u64 * 3),
    )


class Result(ctypes.Structure):
    _fields_ = (("samples", u64), ("loss", c_float), ("data_seconds", c_double), _RESERVED)


class Group(ctypes.Structure):
    _fields_ = (
        *_all(c_double, "rate momentum square_decay epsilon l2_decay l1_decay"),
        *_all(c_double, "dampening rate_decay"),
        *_all(c_bool, "is_nesterov decouples_decay is_centered maximizes"),
        _RESERVED,
    )


class Step(ctypes.Structure):
    _fields_ = (
        *_all(c_float, "rate momentum square_decay epsilon l2_decay l1_decay"),
        *_all(c_float, "clip_norm gradient_scale"),
        ("groups", POINTER(Group)),
        ("group_count", c_size_t),
        _RESERVED,
    )


class Rounds(ctypes.Structure):
    _fields_ = (
        *_all(u32, "local_steps ticket_steps"),
        ("start_steps", u64),
        *_all(c_float, "rate momentum"),
        *_all(c_bool, "are_steps_normalized waits_for_all"),
        _RESERVED,
    )


class Turn(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        *_all(c_size_t, "first_tensor end_tensor"),
        ("local_steps", u32),
        _RESERVED,
    )


class Gathering(ctypes.Structure):
    _fields_ = (
        ("number", u64),
        ("data", c_char_p),
        ("size", c_size_t),
        ("keeps_ticket", c_bool),
        _RESERVED,
    )


class Rows(ctypes.Structure):
    _fields_ = (("count", c_size_t), *_all(c_void_p, "ids values"), _RESERVED)


class Lookup(ctypes.Structure):
    _fields_ = (("table", c_size_t), ("ids", c_void_p), ("count", c_size_t), ("values", c_void_p))


class IdIndex(ctypes.Structure):
    _fields_ = (*_all(c_void_p, "distinct distinct_bounds places uses use_bounds"),)


class Model(ctypes.Structure):
    _fields_ = (
        ("tensors", POINTER(Entry)),
        ("tensor_count", c_size_t),
        ("tables", POINTER(Entry)),
        ("table_count", c_size_t),
        ("iteration", u64),
        ("has_ended", c_bool),
        _RESERVED,
    )


class Changes(ctypes.Structure):
    _fields_ = (
        ("is_reset", c_bool),
        ("count", c_size_t),
        *_all(c_void_p, "ids values"),
        ("removed_count", c_size_t),
        ("removed_ids", c_void_p),
        ("cursor", c_char_p),
        *_all(c_bool, "is_complete is_last"),
        _RESERVED,
    )


_SESSION = _READER = c_void_p
# Each function's result and then its arguments, by its name without `monsoon_`.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "has_job": (c_bool,),
    "connect": (c_int, POINTER(_SESSION)),
    "embed": (c_int, c_char_p, POINTER(_SESSION)),
    "close": (None, _SESSION),
    "error": (c_char_p, _SESSION),
    "job": (c_int, _SESSION, POINTER(Job)),
    "note": (c_int, _SESSION, c_char_p),
    "abort": (c_int, _SESSION, c_char_p),
    "declare": (c_int, _SESSION, POINTER(Tensor), POINTER(c_size_t)),
    "declare_table": (c_int, _SESSION, POINTER(Table), POINTER(c_size_t)),
    "initial_rows": (c_int, POINTER(Table), c_void_p, c_size_t, c_void_p),
    "index_ids": (c_int, c_void_p, c_void_p, c_size_t, POINTER(IdIndex)),
    "state_count": (c_size_t, c_int),
    "start": (c_int, _SESSION, POINTER(Plan)),
    "weights": (c_void_p, _SESSION, c_size_t),
    "gradient": (c_void_p, _SESSION, c_size_t),
    "next": (c_int, _SESSION, POINTER(Work), c_int),
    "upcoming": (c_int, _SESSION, POINTER(u64), c_size_t, POINTER(c_size_t)),
    "finish": (c_int, _SESSION, POINTER(Result)),
    "pass": (c_int, _SESSION),
    "push_pull": (c_int, _SESSION, c_size_t, POINTER(Step)),
    "skip": (c_int, _SESSION, c_size_t),
    "pull": (c_int, _SESSION, POINTER(u64)),
    "pull_rows": (c_int, _SESSION, c_size_t, c_void_p, c_size_t, c_void_p, POINTER(u64)),
    "pull_tables": (c_int, _SESSION, POINTER(Lookup), c_size_t, POINTER(u64)),
    "push_rows": (c_int, _SESSION, c_size_t, c_void_p, c_size_t, c_void_p, POINTER(Step)),
    "wait": (c_int, _SESSION, u64, c_int),
    "outer_momentum": (c_float, u32),
    "set_rounds": (c_int, _SESSION, POINTER(Rounds)),
    "stepped": (c_int, _SESSION),
    "exchange": (c_int, _SESSION, c_int, POINTER(Turn), c_int),
    "give": (c_int, _SESSION, c_size_t),
    "barrier": (c_int, _SESSION, c_int),
    "gather": (c_int, _SESSION, POINTER(Gathering), c_int),
    "gathered": (c_void_p, _SESSION, u32, POINTER(c_size_t)),
    "leave": (c_int, _SESSION, c_int),
    "progress": (c_int, _SESSION, u64),
    "save": (c_int, _SESSION),
    "checkpoint": (c_int, _SESSION),
    "log": (c_int, _SESSION, POINTER(c_char_p), POINTER(c_float), c_size_t),
    "state": (c_void_p, _SESSION, c_size_t, c_size_t),
    "pull_state": (c_int, _SESSION, c_int),
    "store": (c_int, _SESSION, c_bool, c_int),
    "add": (c_int, _SESSION, POINTER(c_size_t), c_size_t, c_int),
    "row_size": (c_size_t, _SESSION, c_size_t, c_bool),
    "store_rows": (c_int, _SESSION, c_size_t, c_void_p, c_size_t, c_void_p, c_bool, c_int),
    "read_rows": (c_int, _SESSION, c_size_t, c_bool, POINTER(Rows), c_int),
    "export_table": (c_int, _SESSION, c_size_t, c_char_p, c_bool, c_int),
    "import_table": (c_int, _SESSION, c_size_t, c_char_p, c_int),
    "reader_open": (c_int, c_char_p, u64, POINTER(_READER)),
    "reader_close": (None, _READER),
    "reader_error": (c_char_p, _READER),
    "reader_model": (c_int, _READER, POINTER(Model), c_int),
    "reader_rows": (c_int, _READER, c_char_p, c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "reader_tensor": (c_int, _READER, c_char_p, c_void_p, c_size_t, c_int),
    "reader_changes": (c_int, _READER, c_char_p, c_char_p, POINTER(Changes), c_int),
    "reader_wait": (c_int, _READER, c_int),
}


@functools.cache
def load() -> dict[str, Any]:
    """The functions above. ctypes releases the GIL during each call."""
    path, functions = _paths.library(), {}
    # A process gets one OpenSSL of each name, and Python may need a newer one than ours.
    with contextlib.suppress(ImportError):
        importlib.import_module("ssl")
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in FUNCTIONS.items():
            function = functions[name] = library[f"monsoon_{name}"]
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise MonsoonError(f"cannot use {path}: {error}") from None
    return functions
