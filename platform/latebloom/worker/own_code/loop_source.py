"""What the text of a user's loop over `trial.epochs` shows. Imports no torch."""

import ast
import functools
import linecache
import time
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from latebloom.errors import InputError

_COLLECTING = ("list", "tuple", "sorted")
_CLOCK_SECONDS = 600


def carried_numbers(frame: FrameType) -> list[str]:
    """The plain variables that one epoch leaves to the next. `frame` is calling `trial.epochs`.

    Refuses a call whose epochs are collected before any is trained.
    """
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return [name for name in _carried_names(source, frame.f_lineno) if _is_counter(frame.f_locals.get(name, ""))]


def _is_counter(value: Any) -> bool:
    """A reading of the clock is none: it is meant to start anew."""
    if type(value) is float and value > _CLOCK_SECONDS:
        return all(abs(now - value) > _CLOCK_SECONDS for now in (time.time(), time.perf_counter()))
    return value is None or isinstance(value, int | float)


@functools.lru_cache(maxsize=8)
def _carried_names(source: str, line: int) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    for node in nodes:
        if not isinstance(node, ast.Call) or getattr(node.func, "id", None) not in _COLLECTING:
            continue
        if any(_calls_epochs(argument, line) for argument in node.args):
            raise InputError(
                "trial.epochs saves and pauses between its items, so it cannot be made a list. Loop over it directly."
            )
    for node in nodes:
        if isinstance(node, ast.For) and _calls_epochs(node.iter, line):
            written = {name for statement in node.body for name in _names(statement, ast.Store)}
            read_first = _read_before_written(node.body, set(_names(node.target, ast.Store)))
            return [name for name in dict.fromkeys(read_first) if name in written]
    return []


def _calls_epochs(node: ast.expr, line: int) -> bool:
    is_there = node.lineno <= line <= (node.end_lineno or node.lineno)
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    return is_there and any(getattr(call.func, "attr", None) == "epochs" for call in calls)


def _names(node: ast.AST, use: type[ast.expr_context]) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, use)]


def _read_before_written(nodes: Iterable[ast.AST], written: set[str]) -> Iterator[str]:
    """Adds to `written` the names that these are sure to set. An inner loop is taken to run at least once."""
    for node in nodes:
        match node:
            case ast.Name(ctx=ast.Store()):
                written.add(node.id)
            case ast.Name() if node.id not in written:
                yield node.id
            case ast.AugAssign(target=ast.Name(id=name)) if name not in written:
                yield name
                yield from _read_before_written([node.value], written)
            case ast.Assign():
                yield from _read_before_written([node.value, *node.targets], written)
            case ast.If():
                yield from _read_before_written([node.test], written)
                if_so, if_not = set(written), set(written)
                yield from _read_before_written(node.body, if_so)
                yield from _read_before_written(node.orelse, if_not)
                written |= if_so & if_not
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                yield from _read_before_written([*node.generators, node.elt], set(written))
            case _:
                yield from _read_before_written(ast.iter_child_nodes(node), written)
