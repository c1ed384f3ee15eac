"""Inside a worker: naming, compiling and starting the user's code."""

import ast
import builtins
import importlib.machinery
import linecache
import os
import pickle
import runpy
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from buglab.execution.job import Job
from buglab.execution.notebook import Flattened, flatten, is_notebook
from buglab.trace.sites import Site

_WITNESS = "__buglab_witness__"


class UserCode:
    def __init__(self, job: Job) -> None:
        self._job, self._target = job, job.target
        self._names: dict[str, str | None] = {}
        self._notebook: Flattened | None = None
        self.witnessed: set[str] = set()
        self.notes: list[str] = []

    def owns(self, filename: str) -> bool:
        return self._name(filename) is not None

    def site(self, filename: str, line: int, column: int, function: str) -> Site:
        name = self._name(filename) or filename
        text = linecache.getline(filename, line).rstrip()[:200]
        if self._notebook is not None and filename == str(self._target.file):
            return Site(name, line, column, function, text, *self._notebook.origins[line - 1])
        return Site(name, line, column, function, text)

    def run(self) -> object:
        """As `python` would. Returns what a function target returned."""
        target = self._target
        self._plant_witnesses()
        if target.function is not None:
            sys.path[:] = target.import_path
            sys.argv = [target.label]
            return pickle.loads(target.function)()
        if target.module is not None:
            sys.path.insert(0, str(target.cwd))
            sys.argv = ["-m", *target.args]
            sys.modules["__main__"] = types.ModuleType("__main__")
            runpy._run_module_as_main(target.module)  # type: ignore[attr-defined]
            return None
        filename = str(target.file)
        sys.path.insert(0, str(target.file.parent))
        sys.argv = [target.label, *target.args]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__file__=filename, __builtins__=builtins, __cached__=None)
        source: bytes | str = target.file.read_bytes()
        if is_notebook(filename):
            source = self._open_notebook(target.file)
            vars(main)["display"] = print
        exec(self._compile(source, filename), vars(main))
        return None

    def _open_notebook(self, file: Path) -> str:
        notebook = self._notebook = flatten(file.read_bytes(), file.name)
        os.chdir(file.parent)  # where Jupyter starts a kernel
        lines = [f"{line}\n" for line in notebook.lines]
        linecache.cache[str(file)] = (len(notebook.source), None, lines, str(file))
        if notebook.skipped:
            places = ", ".join(f"cell {cell}:{line}" for cell, line in notebook.skipped[:8])
            more = ", ..." if len(notebook.skipped) > 8 else ""
            self.notes.append(f"skipped magics and shell lines: {places}{more}")
        return notebook.source

    def _name(self, filename: str) -> str | None:
        if filename not in self._names:
            self._names[filename] = self._target.project.relative(filename)
        return self._names[filename]

    def _plant_witnesses(self) -> None:
        if not self._job.witnesses:
            return
        setattr(builtins, _WITNESS, self.witnessed.add)
        loader: Any = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def with_witnesses(this: Any, name: str) -> Any:
            if not self._witness_lines(this.path):
                return get_code(this, name)
            return self._compile(this.get_data(this.path), this.path)

        loader.get_code = with_witnesses

    def _witness_lines(self, filename: str) -> set[int]:
        return {line for file, line in self._job.witnesses if file == self._name(filename)}

    def _compile(self, source: bytes | str, filename: str) -> types.CodeType:
        lines = self._witness_lines(filename)
        if not lines:
            return compile(source, filename, "exec", dont_inherit=True)
        tree = ast.parse(source, filename)
        for block in list(_blocks(tree)):
            for index, statement in reversed(list(enumerate(block))):
                if statement.lineno in lines:
                    block.insert(index, _witness(f"{self._name(filename)}:", statement))
        return compile(tree, filename, "exec", dont_inherit=True)


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                yield value


def _witness(prefix: str, statement: ast.stmt) -> ast.stmt:
    label = ast.Constant(f"{prefix}{statement.lineno}")
    call = ast.Expr(ast.Call(ast.Name(_WITNESS, ast.Load()), [label], []))
    return ast.fix_missing_locations(ast.copy_location(call, statement))
