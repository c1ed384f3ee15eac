"""Runs the user's code as `python` would, with the job's edits and witnesses in place."""

import ast
import builtins
import contextlib
import importlib.machinery
import inspect
import linecache
import multiprocessing.spawn
import os
import pickle
import runpy
import shutil
import stat
import sys
import traceback
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from buglab.execution.job import Job, Link, digest, input_digest
from buglab.execution.status import Status, Topic
from buglab.execution.target import HARNESS_FOLDERS
from buglab.probe.recorder import WRAPPER_FILE
from buglab.source import coverage_markers, intervals
from buglab.source.formats import Flattened, flatten, is_notebook
from buglab.trace.events import Event
from buglab.trace.model import Outcome
from buglab.trace.sites import Site, Stack

# Modules that Python or buglab imports before the script's folder is on `sys.path`.
_NEVER_SHADOWED = frozenset(
    {"__main__", "abc", "buglab", "codecs", "encodings", "io", "os", "site", "stat"}
    | set(sys.builtin_module_names)
)
# Frames to leave out of tracebacks. Python hides importlib's only if no other frame is among them.
_HIDDEN = (*HARNESS_FOLDERS, WRAPPER_FILE, "<frozen importlib._bootstrap")
_MOST_INPUT_FILES = 200


class RecentWitnesses:
    """The witnessed statements, with the one that ran last first. See `Job.witness_until`.

    Forked processes, such as DataLoader workers, report theirs through the status log. Their order
    is unknown, so they come next. Then comes "file:0" for each file that was loaded with witnesses,
    and "file:line@N" for each statement that first ran after update N.
    """

    def __init__(self, events: Sequence[Event], until: tuple[str, int], status: Status) -> None:
        self._events, self._counted = events, 0
        self._kind, self._left = until
        self._labels: dict[str, bool] = {}
        self._first_runs: list[str] = []
        self.loaded: list[str] = []
        self._status, self._pid = status, os.getpid()

    def add(self, label: str) -> None:
        if self._left > 0 and len(self._events) > self._counted:
            fresh, self._counted = self._events[self._counted :], len(self._events)
            self._left -= sum(type(event).__name__ == self._kind for event in fresh)
        if self._left > 0:
            if not self._labels.pop(label, False):
                self._first_run(label)
            self._labels[label] = True

    def _first_run(self, label: str) -> None:
        self._first_runs.append(f"{label}@{self._events[-1].step if self._events else 0}")
        if os.getpid() != self._pid:
            self._status.add(Topic.WITNESSED, label)

    def __iter__(self) -> Iterator[str]:
        forked = self._status.values(Topic.WITNESSED)
        labels = [*reversed(self._labels), *forked, *self.loaded, *self._first_runs]
        return iter(dict.fromkeys(labels))


class UserCode:
    def __init__(self, job: Job, replaced: Container[str]) -> None:
        self._job, self._target, self._replaced = job, job.target, replaced
        self._imported = {str(job.target.file)}
        self._names: dict[str, str | None] = {}
        self._notebook: Flattened | None = None
        self.witnessed: set[str] | RecentWitnesses = set()
        self.notes: list[str] = []
        # Changes to make to the syntax tree of each of the user's files.
        self.rewrites: list[Callable[[ast.Module], object]] = []
        if job.short:
            self.rewrites.append(intervals.route_intervals)

    def owns(self, filename: str) -> bool:
        return self._name(filename) is not None

    def site(self, filename: str, line: int, column: int, function: str) -> Site:
        name = self._name(filename) or filename
        text = linecache.getline(filename, line).rstrip()[:200]
        if self._notebook is not None and filename == str(self._target.file):
            return Site(name, line, column, function, text, *self._notebook.origins[line - 1])
        return Site(name, line, column, function, text)

    def used_files(self, opened: Iterable[str], *, but_not: Container[str]) -> dict[str, str]:
        """The digest of each of the user's files that ran, or that was read as source."""
        found = {}
        for filename in {*self._imported, *(path for path in opened if path.endswith(".py"))}:
            name = self._name(filename)
            if name is not None and os.path.realpath(filename) not in but_not:
                with contextlib.suppress(OSError):
                    found[name] = digest(Path(filename).read_bytes())
        return dict(sorted(found.items()))

    def input_files(self, opened: Iterable[str], *, but_not: Container[str]) -> dict[str, str]:
        """Return `Trace.input_files`: the project's other files that the script read."""
        root, found = self._target.project.root, dict[str, str]()
        for path in map(Path, opened):
            if len(found) == _MOST_INPUT_FILES:
                break
            is_input = path.suffix != ".py" and path != self._target.file and path.is_file()
            if is_input and self.owns(str(path)) and os.path.realpath(path) not in but_not:
                with contextlib.suppress(OSError):
                    found[os.path.relpath(path, root)] = input_digest(path)
        return dict(sorted(found.items()))

    def run(self, spawned: Callable[[], object] | None = None) -> object:
        """Run the script, notebook, module or function. Only a function returns a value.

        In a process that `mp.spawn` has started, import it instead, and then call `spawned`.
        """
        target = self._target
        self._watch_imports()
        if spawned is not None:
            self._import_main()
            return spawned()
        if target.function is not None:
            # On another machine, the libraries are elsewhere.
            sys.path[:] = dict.fromkeys([*target.import_path, *sys.path])
            sys.argv = [target.label]
            return pickle.loads(target.function)()
        if target.module is not None:
            _import_first_from(target.cwd, target.import_path)
            sys.argv = ["-m", *target.args]
            sys.modules["__main__"] = types.ModuleType("__main__")
            runpy._run_module_as_main(target.module)  # type: ignore[attr-defined]
            return None
        _import_first_from(target.file.parent, target.import_path)
        sys.argv = [target.label, *target.args]
        self._run_file("__main__")
        return None

    def _import_main(self) -> None:
        """Import the script as multiprocessing would. That has set `sys.path` and `sys.argv`."""
        target = self._target
        if target.module is not None:
            _unload_shadowed_modules(target.cwd)
            suffix = ".__main__" if target.file.stem == "__main__" else ""
            multiprocessing.spawn.prepare({"init_main_from_name": target.module + suffix})
        elif target.function is None and not is_notebook(target.file.name):
            _unload_shadowed_modules(target.file.parent)
            self._run_file("__mp_main__")

    def _run_file(self, name: str) -> None:
        target, filename = self._target, str(self._target.file)
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType(name)
        vars(main).update(__file__=filename, __builtins__=builtins, __cached__=None)
        source: bytes | str = target.file.read_bytes()
        if is_notebook(filename):
            source = self._open_notebook(target.file)
            vars(main)["display"] = print
            # With this name, a spawned DataLoader worker does not run the file as a script.
            main.__spec__ = importlib.machinery.ModuleSpec("__main__", None)
        exec(self._compile(source, filename), vars(main))

    def _open_notebook(self, file: Path) -> str:
        notebook = self._notebook = flatten(file.read_bytes(), file.name)
        os.chdir(file.parent)  # where Jupyter starts a kernel
        lines = [f"{line}\n" for line in notebook.lines]
        linecache.cache[str(file)] = (len(notebook.source), None, lines, str(file))
        if notebook.skipped:
            cells = ", ".join(f"cell {cell}:{line}" for cell, line in notebook.skipped[:8])
            more = ", ..." if len(notebook.skipped) > 8 else ""
            self.notes.append(f"skipped magics and shell lines: {cells}{more}")
        return notebook.source

    def _name(self, filename: str) -> str | None:
        if filename not in self._names:
            self._names[filename] = self._target.project.relative(filename)
        return self._names[filename]

    def _watch_imports(self) -> None:
        if self._job.witnesses:
            setattr(builtins, coverage_markers.WITNESS, self.witnessed.add)
        if self._job.witness_until is not None:
            self._witness_compiled_functions()
        loader: Any = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def get_users_code(this: Any, name: str) -> Any:
            if self.owns(this.path):
                self._imported.add(this.path)
                # Cached bytecode would be used if the edit kept the file's size and second.
                if self.rewrites or os.path.realpath(this.path) in self._replaced:
                    return self._compile(this.get_data(this.path), this.path)
            has_intervals = self._job.short and name in intervals.LIBRARY_MODULES
            if has_intervals or self._witness_lines(this.path):
                return self._compile(this.get_data(this.path), this.path)
            return get_code(this, name)

        loader.get_code = get_users_code

    def _witness_lines(self, filename: str) -> set[int]:
        """The lines to witness in a file. A library's file is named by its absolute path."""
        name = self._name(filename) or filename
        return {line for file, line in self._job.witnesses if file == name}

    def _witness_compiled_functions(self) -> None:
        """Count a function as run if its source is read.

        TorchScript and Triton compile a function from its source text, which has no witnesses.
        """
        get_source_lines = inspect.getsourcelines

        def witnessing(item: Any) -> tuple[list[str], int]:
            lines, first = get_source_lines(item)
            if isinstance(code := getattr(item, "__code__", None), types.CodeType):
                for line in self._witness_lines(code.co_filename):
                    if first <= line < first + len(lines):
                        self.witnessed.add(f"{self._name(code.co_filename)}:{line}")
            return lines, first

        setattr(inspect, "getsourcelines", witnessing)  # noqa: B010

    def _compile(self, source: bytes | str, filename: str) -> types.CodeType:
        lines = self._witness_lines(filename)
        if not (lines or self.rewrites):
            return compile(source, filename, "exec", dont_inherit=True)
        tree, name = ast.parse(source, filename), self._name(filename) or filename
        coverage_markers.plant(tree, name, lines)
        if lines and isinstance(self.witnessed, RecentWitnesses):
            self.witnessed.loaded.append(f"{name}:0")
        for rewrite in self.rewrites:
            rewrite(tree)
        return compile(tree, filename, "exec", dont_inherit=True)


def _import_first_from(folder: Path, then: Sequence[str]) -> None:
    """Set `sys.path` as a new interpreter would for a script in this folder."""
    chosen = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([str(folder), *then, *map(os.path.abspath, chosen), *sys.path])
    _unload_shadowed_modules(folder)


def _unload_shadowed_modules(folder: Path) -> None:
    """Let a module of the user's, say `statistics.py`, replace the one that torch imported."""
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            name = entry.removesuffix(".py")
            if name in sys.modules and name not in _NEVER_SHADOWED:
                file = folder / entry if entry != name else folder / entry / "__init__.py"
                if file.is_file() and getattr(sys.modules[name], "__file__", "") != str(file):
                    for loaded in [m for m in sys.modules if m.partition(".")[0] == name]:
                        del sys.modules[loaded]


def replace_files(job: Job) -> set[str]:
    """Write `job.files` over the user's, in the private write area, and return their paths."""
    replaced = set()
    for name, contents in job.files.items():
        path = Path(os.path.normpath(job.target.project.root / name))
        try:
            _replace(path, contents)
        except PermissionError:
            # The script may not write there, as in a package that root installed, but buglab may.
            nearest = (path,) if contents is not None else ()
            obstacle = next(each for each in (*nearest, *path.parents) if each.exists())
            mode = stat.S_IMODE(obstacle.stat().st_mode)
            obstacle.chmod(mode | stat.S_IWUSR)
            _replace(path, contents)
            obstacle.chmod(mode)
        for folder in path.parents:
            sys.path_importer_cache.pop(str(folder), None)
        replaced.add(os.path.realpath(path))
    return replaced


def _replace(path: Path, contents: bytes | None) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif contents is None or isinstance(contents, Link) or path.is_symlink():
        path.unlink(missing_ok=True)
    if contents is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, Link):
            path.symlink_to(os.fsdecode(contents))
        else:
            path.write_bytes(contents)


def outcome_of(error: BaseException, stack: Stack) -> Outcome:
    """Describe an exception as plain `python` would have, with none of buglab's frames."""
    report = traceback.TracebackException.from_exception(error)
    waiting = [report]
    while waiting:
        link = waiting.pop()
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_HIDDEN)]
        waiting += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))
    message = ""
    with contextlib.suppress(Exception):
        message = str(error)[:2000]
    facts = type(error).__name__, message, "".join(report.format())[-8000:], stack
    return Outcome("exited" if isinstance(error, SystemExit) else "raised", *facts)
