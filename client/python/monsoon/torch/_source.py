"""What only the script's own line shows of how it uses a loader."""

from __future__ import annotations

import ast
import collections
import contextlib
import dis
import functools
import inspect
import linecache
import types
from collections.abc import Mapping
from typing import Any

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


def _value(node: ast.AST, names: Mapping[str, Any]) -> Any:
    """Of an expression that calls nothing, or None."""
    if any(isinstance(each, (ast.Call, ast.NamedExpr, ast.Mod)) for each in ast.walk(node)):
        return None
    assert isinstance(node, ast.expr)
    try:
        return eval(compile(ast.Expression(node), "", "eval"), dict(names))
    except Exception:
        return None


@functools.lru_cache(maxsize=64)
def _nodes(code: types.CodeType) -> list[ast.AST]:
    """The comparisons and calls on the function's own lines."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    kinds = ast.Compare, ast.Call
    return [x for x in ast.walk(tree) if isinstance(x, kinds) and x.lineno in _lines(code)]


def _falls_short(
    code: types.CodeType, names: Mapping[str, Any], count: int, size: int, depth: int = 2
) -> bool:
    for node in _nodes(code):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.GtE)):
            sides = [_value(each, names) for each in (node.left, node.comparators[0])]
            are_counts = all(type(each) is int for each in sides)
            if are_counts and {count - min(sides), size - max(sides)} in ({0}, {1}):
                return True
        elif isinstance(node, ast.Call) and depth:
            called = _value(node.func, names)
            owner = [called.__self__] if inspect.ismethod(called) else []
            if inspect.isfunction(function := called.__func__ if owner else called):
                inner = function.__code__
                given = owner + [_value(each, names) for each in node.args]
                known = dict(function.__globals__)
                with contextlib.suppress(ValueError):  # a cell may still be empty
                    known |= inspect.getclosurevars(function).nonlocals
                known |= zip(inner.co_varnames[: inner.co_argcount], given)
                known |= {each.arg: _value(each.value, names) for each in node.keywords if each.arg}
                if _falls_short(inner, known, count, size, depth - 1):
                    return True
    return False


def awaits_count(frame: types.FrameType, count: int, size: int) -> bool:
    """Whether the function, or one that it calls, tests its count of batches for equality with a
    length that it has kept, as in `i + 1 == self.steps`."""
    names = frame.f_globals | dict(frame.f_locals)
    return count < size and _falls_short(frame.f_code, names, count, size)
