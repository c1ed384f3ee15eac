"""Reading the running script: its variables and objects, its statements, and each line as it runs.

Nothing of the script's is called: no property, no `__getitem__`.
"""

import ast
import ctypes
import dis
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Reversible
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar

from torch import nn

from buglab.probe.memory import ScriptMemory
from buglab.probe.recorder import Recorder, outward
from buglab.trace.sites import Stack

Node = TypeVar("Node")
_TAKES_ITS_LOCALS = re.compile(r"\b(?:locals|vars)\(\s*\)")
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_EXPRESSIONS = ("CALL", "BUILD", "BINARY")
_MOST_TRACED_STEPS = 4
_MOST_PARTS = 8  # of a container, from each end
_DEPTH = 3  # a loader, its dataset, and the dataset's tuple of tensors


@functools.cache
def _source(filename: str) -> tuple[ast.Module, bool]:
    text = "".join(linecache.getlines(filename))
    try:
        return ast.parse(text), bool(_TAKES_ITS_LOCALS.search(text))
    except SyntaxError:  # the file is not what ran
        return ast.Module([], []), True


def tree_of(filename: str) -> ast.Module:
    return _source(filename)[0]


def statements_around(frame: FrameType) -> list[ast.stmt]:
    """The statements that a frame is inside, outermost first, within its function."""
    return _statements_at(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _statements_at(filename: str, line: int) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for node in ast.walk(tree_of(filename)):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            found = [] if isinstance(node, ast.FunctionDef) else [*found, node]
    return found


def last_name(node: ast.AST) -> str:
    """The `lr` of `lr`, `args.lr` and `config["lr"]`. Empty for any other expression."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def variables_in(node: ast.AST) -> Iterator[ast.AST]:
    """The longest expressions within the node that have a `last_name`."""
    if last_name(node):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from variables_in(child)


def _local_variables(frame: FrameType) -> dict[str, Any]:
    snapshot, code = frame.f_locals, frame.f_code
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    if sys.version_info >= (3, 13):
        return {name: snapshot.get(name) for name in names}
    # The frame would keep its snapshot alive, and fill it again once a line is traced.
    variables = {name: snapshot.pop(name, None) for name in names}
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return variables


class Scope:
    """A frame's variables as they are now. It keeps them alive, so drop it at once."""

    def __init__(self, frame: FrameType) -> None:
        self._globals, code = frame.f_globals, frame.f_code
        self._own: dict[str, Any] = {}
        if not code.co_flags & inspect.CO_OPTIMIZED:
            self._own = frame.f_locals
        elif not _source(code.co_filename)[1]:  # `locals()` gives the very snapshot that we empty
            self._own = _local_variables(frame)

    def value(self, node: ast.AST) -> Any:
        """The value of a variable, an attribute or a dictionary's entry. Otherwise None."""
        match node:
            case ast.Name(name):
                return self._own.get(name, self._globals.get(name))
            case ast.Attribute(owner, name):
                return inspect.getattr_static(self.value(owner), name, None)
            case ast.Subscript(owner, ast.Constant(key)):
                table = self.value(owner)
                return dict.get(table, key) if issubclass(type(table), dict) else None
        return None

    def number(self, node: ast.AST) -> float | None:
        value = self.value(node)
        return float(value) if type(value) is int or issubclass(type(value), float) else None


def integer_arguments(frame: FrameType) -> tuple[int, ...]:
    """The integers among the arguments of a frame's function."""
    code, scope = frame.f_code, Scope(frame)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return tuple(value for name in names if type(value := scope.value(ast.Name(name))) is int)


def deciding_numbers(frame: FrameType) -> Iterator[tuple[float, bool]]:
    """The numbers in each `a < b` or `a > b`, of two variables, that led a frame to its line.

    With each comes whether the file assigns to that variable, unlike an option or `math.inf`.
    """
    tests = (each.test for each in statements_around(frame) if isinstance(each, ast.If))
    for node in (node for test in tests for node in ast.walk(test)):
        match node:
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                scope, sides = Scope(frame), (left, right)
                is_score = any(issubclass(type(scope.value(side)), float) for side in sides)
                for side in sides if is_score and all(map(last_name, sides)) else ():
                    if (number := scope.number(side)) is not None:
                        yield number, last_name(side) in _assigned_in(frame.f_code.co_filename)


@functools.cache
def _assigned_in(filename: str) -> set[str]:
    nodes = ast.walk(tree_of(filename))
    return {last_name(each) for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store)}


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


def reachable(roots: Iterable[Node], links: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Walk a graph of objects, nearest first, and yield each once."""
    found = {id(each): each for each in roots}
    pending = list(found.values())
    for node in pending:
        yield node
        for other in links(node):
            if id(other) not in found:
                found[id(other)] = other
                pending.append(other)


def subclasses(base: type) -> Iterator[Any]:
    return reachable(base.__subclasses__(), lambda kind: kind.__subclasses__())


def drops_result(frame: FrameType, function: str) -> bool:
    """Whether the frame is calling this function as a statement of its own."""
    following = (
        each.opname
        for each in _instructions(frame.f_code)
        if each.offset > frame.f_lasti and each.opname != "CALL"  # Python 3.11 may stand before it
    )
    return function in _names(frame.f_code, frame.f_lineno) and next(following, "") == "POP_TOP"


@dataclass
class _LineCheck:
    check: Callable[[Stack], bool]
    lines_left: int


class LineWatch:
    """Finds the line that does something which no wrapper can see, by tracing for a short while."""

    def __init__(self, recorder: Recorder, memory: ScriptMemory) -> None:
        self._recorder, self._memory = recorder, memory
        self._watches: list[_LineCheck] = []
        self._last: Stack = ()
        self._last_step = 0

    def start(self, check: Callable[[Stack], bool], lines: int) -> None:
        """Call `check` with each of the user's lines once it has run, until it returns True."""
        if not self._watches:
            if sys.gettrace() is not None:
                return  # a debugger or coverage is tracing already
            self._last = self._recorder.stacks.current()
            for frame in self._recorder.stacks.user_frames():
                frame.f_trace = self._on_line
            sys.settrace(self._on_call)
        self._watches.append(_LineCheck(check, lines))
        self._last_step = self._recorder.step + _MOST_TRACED_STEPS

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._recorder.step > self._last_step:  # a library's loop may run no line of the user's
            self._watches = []
            sys.settrace(None)
            return None
        self._memory.traced(frame.f_code)
        return self._on_line if self._recorder.stacks.owns(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._recorder.thread is None:
            self._watches = []
        with self._recorder.own_work("a line"):
            watches, self._watches = self._watches, []
            for watch in watches:
                watch.lines_left -= 1
                if not watch.check(self._last) and watch.lines_left > 0:
                    self._watches.append(watch)
            running = frame.f_back if event == "return" else frame
            self._last = () if running is None else self._recorder.stacks.of(running)
        if self._watches:
            return self._on_line
        sys.settrace(None)
        return None


def running_layer(until: CodeType | None = None) -> nn.Module | None:
    """The innermost module that is being called, looking no further out than this code."""
    for frame in outward(sys._getframe()):
        if frame.f_code is until:
            break
        if frame.f_code is nn.Module._call_impl.__code__:
            layer: nn.Module = frame.f_locals["self"]
            return layer
    return None
