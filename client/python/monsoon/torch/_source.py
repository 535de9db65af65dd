"""What only the script's own line shows of how it uses a loader."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import types

_PATHS = "LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF"


@functools.lru_cache(maxsize=256)
def _lines(code: types.CodeType) -> dict[int | None, list[dis.Instruction]]:
    numbers = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    lines = collections.defaultdict(list)
    for each in dis.get_instructions(code):
        lines[numbers.get(each.offset)].append(each)
    return lines


def _line(frame: types.FrameType) -> list[dis.Instruction]:
    return _lines(frame.f_code).get(frame.f_lineno, [])


def calls(frame: types.FrameType, *names: str) -> bool:
    """As for one batch to look at, rather than an epoch. A replacement has to know that before the
    first batch, since a finished epoch gives it none."""
    return {x.argval for x in _line(frame) if x.opname in _PATHS[:2]}.issuperset(names)


def calls_cycle(frame: types.FrameType) -> bool:
    """Whether the instruction is `cycle(loader)`."""
    done = [each for each in _line(frame) if each.offset <= frame.f_lasti]
    return (
        any(x.argval == "cycle" for x in done) and "CALL" in done[-1].opname and done[-1].arg == 1
    )


def consumer(frame: types.FrameType) -> types.FrameType:
    """The function that asks for a batch, through any generators."""
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _is_modulo(instruction: dis.Instruction) -> bool:
    return instruction.argrepr == "%" or instruction.opname == "BINARY_MODULO"


def compares_length(frame: types.FrameType) -> bool:
    """Whether the result of the call at hand, give or take 1, goes straight into a comparison."""
    while frame.f_back and frame.f_code.co_name == "__len__":  # a wrapper's, such as tqdm's
        frame = frame.f_back
    after = [
        each
        for each in _line(frame)
        if each.offset > frame.f_lasti and "CALL" not in each.opname[:7]
    ]
    if len(after) > 2:
        is_offset = after[0].argval == 1 and after[1].opname.startswith("BINARY_")
        after = after[2:] if is_offset or (_is_modulo(after[0]) and after[1].argval == 0) else after
    if after and after[0].opname == "COMPARE_OP":
        return True
    # It is on the left, as in `len(loader) == i + 1`.
    if not (after and after[0].opname.startswith(_PATHS)):
        return False
    rest = [x for x in after[1:4] if x.argval != 1 and not x.opname.startswith("BINARY_")]
    return bool(rest) and rest[0].opname == "COMPARE_OP"


def awaits_count(frame: types.FrameType, count: int, size: int) -> bool:
    """Whether the function tests a variable that holds its count of batches for equality with one
    that holds the epoch's, as in `i == last`."""
    values = frame.f_globals | dict(frame.f_locals)
    for line in _lines(frame.f_code).values() if count < size else ():
        for at, each in enumerate(line):
            if each.opname != "COMPARE_OP" or each.argval not in ("==", "!=", ">="):
                continue
            loads = [x.argval for x in line[max(at - 4, 0) : at] if x.opname.startswith(_PATHS)]
            names = [name for x in loads for name in (x if isinstance(x, tuple) else [x])]
            held = sorted(values[x] for x in names if type(values.get(x)) is int)
            is_plain = not any(map(_is_modulo, line[max(at - 4, 0) : at]))
            if is_plain and len(held) == 2 and {count - held[0], size - held[1]} <= {0, 1}:
                return True
    return False
