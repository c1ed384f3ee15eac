"""What a job runs (a script, notebook, module or function), and which files are the user's."""

import functools
import inspect
import io
import marshal
import os
import re
import shlex
import sys
import sysconfig
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

from buglab.errors import CannotJudge, UsageError
from buglab.source.formats import flatten, is_notebook

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]
# The folders of buglab's code that appears in a script's stack, as prefixes of file names.
HARNESS_FOLDERS = (f"{PACKAGE_FOLDER}/execution/", f"{PACKAGE_FOLDER}/probe/")
START_UP_FOLDER = PACKAGE_FOLDER / "execution/start_up"  # holds only a `sitecustomize.py`
_LOOPS = PACKAGE_FOLDER / "loops"
_ROOT_MARKS = ("pyproject.toml", "setup.py", ".git")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_DISTRIBUTED_LAUNCHERS = (
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate.commands.launch",
)
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
_SHELL_SHEBANG = re.compile(rb"#!.*[/ ](ba|da|k|z|c|tc|fi)?sh\b")


@dataclass(frozen=True)
class Project:
    root: Path  # file names in traces and patches are relative to this
    scope: Path  # the user's code lies under this; it differs for an installed package

    @classmethod
    def around(cls, file: Path) -> "Project":
        for folder in file.parents:
            if folder.name in _LIBRARY_FOLDERS:
                return cls(folder, folder / file.relative_to(folder).parts[0])
        # A home directory that is under version control is not one project.
        too_wide = (Path(os.path.realpath(os.path.expanduser("~"))), Path(file.anchor))
        for folder in file.parents:
            if folder not in too_wide and any(os.path.exists(folder / m) for m in _ROOT_MARKS):
                return cls(folder, folder)
        folder = file.parent
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder = folder.parent
        # A script started as `python tools/train.py` often imports from where it was started.
        here = Path.cwd().resolve()
        if here in folder.parents and here not in too_wide:
            folder = here
        return cls(folder, folder)

    def relative(self, filename: str) -> str | None:
        """The name that traces give this file, or None if it is not the user's."""
        if filename.startswith(("<", *HARNESS_FOLDERS)) or "/site-packages/torch/" in filename:
            return None
        if not os.path.isabs(filename) and not os.path.isfile(filename):
            return None  # compiled extensions name their frames after sources that are not here
        real = os.path.realpath(filename)
        if not f"{real}/".startswith(os.path.join(self.scope, "")):
            return None
        path = Path(real)
        if path.is_relative_to(PACKAGE_FOLDER) and not path.is_relative_to(_LOOPS):
            return None
        relative = path.relative_to(self.root)
        if any(part in _LIBRARY_FOLDERS for part in relative.parts):
            return None
        if self.root == self.scope and path.is_relative_to(_STANDARD_LIBRARY):
            return None
        return relative.as_posix()


@dataclass(frozen=True)
class Target:
    label: str  # as the user named it
    file: Path  # absolute
    project: Project
    cwd: Path
    args: tuple[str, ...] = ()
    module: str | None = None
    function: bytes | None = None  # pickled, for the trip to the worker only
    # Searched before the libraries; a function needs its caller's path.
    import_path: tuple[str, ...] = ()

    @property
    def command(self) -> str:
        """The target as a buglab command takes it, without its arguments."""
        return shlex.join(["-m", self.module] if self.module else [self.label])


def script_target(path: str | Path, args: Sequence[str] = ()) -> Target:
    file = Path(path)
    if file.is_dir():
        raise UsageError(f"{path} is a directory; name a script in it, or use -m for a package")
    try:
        data = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if file.suffix in _SHELL_SUFFIXES or (file.suffix != ".py" and _SHELL_SHEBANG.match(data)):
        raise UsageError(
            f"{path} is a shell script; name the Python script that it starts, and put that "
            "script's arguments after --"
        )
    check_syntax(data, str(path))
    file = file.resolve()
    return Target(str(path), file, Project.around(file), Path.cwd(), tuple(args))


def module_target(name: str, args: Sequence[str] = ()) -> Target:
    if name in _DISTRIBUTED_LAUNCHERS:
        raise CannotJudge(f"buglab starts the ranks itself; name the script and nproc, not {name}")
    spec = _find_module(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
        if spec is None:
            raise UsageError(f"{name} is a package with no __main__.py; name a module in it")
    if spec is None or not spec.has_location or spec.origin is None:
        raise UsageError(f"no module named {name!r} can be imported from {Path.cwd()}")
    file = script_target(spec.origin).file
    return Target(f"-m {name}", file, Project.around(file), Path.cwd(), tuple(args), module=name)


def function_target(function: Callable[[], object]) -> Target:
    import cloudpickle

    inner: object = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    code = getattr(inspect.unwrap(inner), "__code__", None) if callable(inner) else None
    if code is None or not Path(code.co_filename).is_file():
        raise UsageError(f"{function!r} is not a function that is defined in a file")
    label = getattr(inner, "__qualname__", "function")
    # A worker cannot import a test module that pytest has loaded by its path.
    home = sys.modules.get(getattr(inner, "__module__", ""))
    by_value = home is not None and not _is_on_path(home.__name__)
    if by_value:
        cloudpickle.register_pickle_by_value(home)
    try:
        pickled = _pickle(function)
    except Exception as error:
        raise UsageError(f"{label} cannot be sent to a worker process: {error}") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(home)
    file = Path(code.co_filename).resolve()
    project, path = Project.around(file), tuple(map(os.path.abspath, sys.path))
    return Target(label, file, project, Path.cwd(), function=pickled, import_path=path)


def _pickle(function: Callable[[], object]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> object:
            # Cloudpickle would drop the file name, by which buglab knows the user's code.
            if type(item) is CodeType:
                return marshal.loads, (marshal.dumps(item, 2),)  # later formats give varying bytes
            return super().reducer_override(item)

    Pickler(pickled := io.BytesIO()).dump(function)
    return pickled.getvalue()


def check_syntax(data: bytes, name: str) -> None:
    notebook = flatten(data, name) if is_notebook(name) else None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(data if notebook is None else notebook.source, name, "exec", dont_inherit=True)
    except SyntaxError as error:
        where = f"{name}:{error.lineno}" if error.lineno else name
        if notebook is not None and error.lineno:
            cell, line = notebook.origins[min(error.lineno, len(notebook.origins)) - 1]
            where = f"{name}:cell {cell}:{line}"
        raise UsageError(f"{where}: syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{name} is not Python source: {error}") from None


def _find_module(name: str) -> ModuleSpec | None:
    """Find a module without importing its parents, which would run the user's code here."""
    top, *rest = name.split(".")
    if not all(
        part.isidentifier() or part.replace("-", "_").isidentifier() for part in (top, *rest)
    ):
        return None
    try:
        spec = PathFinder.find_spec(top, [str(Path.cwd()), *sys.path]) or find_spec(top)
    except ValueError:
        return None
    for part in rest:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = PathFinder.find_spec(part, _locations(spec))
    return spec


def _locations(spec: ModuleSpec) -> list[str]:
    # A namespace package would search `sys.path` again, which lacks the working directory.
    found = spec.submodule_search_locations or []
    return list(getattr(found, "_path", found))


def _is_on_path(name: str) -> bool:
    top = name.partition(".")[0]
    loaded = getattr(sys.modules.get(top), "__file__", None)
    spec = PathFinder.find_spec(top)
    return name != "__main__" and spec is not None and spec.origin == loaded
