"""What a running statement touches, read from its bytecode and its frame."""

import dis
import functools
from collections.abc import Iterator, Reversible
from itertools import islice
from types import CodeType, FrameType, ModuleType

_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_EXPRESSIONS = ("CALL", "BUILD", "BINARY")
_MOST_PARTS = 8  # of a container, from each end
_DEPTH = 3  # a loader, its dataset, and the dataset's tuple of tensors


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.cache
def _names(code: CodeType, line: int) -> tuple[str, ...]:
    """The variables and attributes in the expressions that begin on this line."""
    placed = [
        (each, at.lineno, at.end_lineno)
        for each in _instructions(code)
        if (at := each.positions) and at.lineno and at.end_lineno
    ]
    ends = (end for i, start, end in placed if start == line and i.opname.startswith(_EXPRESSIONS))
    last = max(ends, default=line)
    named = (i.argval for i, start, _ in placed if line <= start <= last and i.opcode in _NAMING)
    groups = (each if isinstance(each, tuple) else (each,) for each in named)
    return tuple(dict.fromkeys(name for group in groups for name in group))


def touched(frame: FrameType, line: int) -> Iterator[object]:
    """The objects that the line names, and those that they hold."""
    names, variables = _names(frame.f_code, line), frame.f_locals
    for name in names:
        yield from parts_of(variables.get(name, frame.f_globals.get(name)), names)


def parts_of(value: object, names: tuple[str, ...] = (), depth: int = _DEPTH) -> Iterator[object]:
    """The value and what it holds. Of an object with attributes among `names`, only those."""
    if isinstance(value, str | int | float | type | ModuleType | None):
        return
    yield value
    if not depth or hasattr(type(value), "__array__"):
        return
    parts: Reversible[object]
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
    else:
        held = getattr(value, "__dict__", {})
        parts = [held[name] for name in names if name in held] or held.values()
    ends = (*islice(parts, _MOST_PARTS), *islice(reversed(parts), _MOST_PARTS))
    for part in {id(each): each for each in ends}.values():
        yield from parts_of(part, names, depth - 1)


def drops_result(frame: FrameType, function: str) -> bool:
    """Whether the frame is calling this function as a statement of its own."""
    following = (
        each.opname
        for each in _instructions(frame.f_code)
        if each.offset > frame.f_lasti and each.opname != "CALL"  # Python 3.11 may stand before it
    )
    return function in _names(frame.f_code, frame.f_lineno) and next(following, "") == "POP_TOP"
