"""What a user's argument names: a script, a module, a function or a baseline."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from buglab.errors import UsageError
from buglab.execution.target import Target, function_target, module_target, script_target
from buglab.trace import storage

Named: TypeAlias = str | os.PathLike[str] | Callable[[], object]

BASELINE_SUFFIX = ".trace"
FUNCTIONS_TAKE_NO_ARGS = "a function takes no args; bind its arguments with functools.partial"
_MODULE_PREFIX = "-m "
_SOURCE_SUFFIXES = (".py", ".pyw", ".ipynb")


def resolve(named: Named, args: Sequence[str] = ()) -> Target:
    words = script_arguments(args)
    if isinstance(named, str) and named.startswith(_MODULE_PREFIX):
        return module_target(named.removeprefix(_MODULE_PREFIX).strip(), words)
    if isinstance(named, str | os.PathLike):
        if baseline_path(named) is not None:
            raise UsageError(f"{named} is a baseline, not a script; only `diff` reads baselines")
        return script_target(os.fspath(named), words)
    if not callable(named):
        raise UsageError(f'expected a path, "-m package.module" or a function, but got {named!r}')
    if words:
        raise UsageError(FUNCTIONS_TAKE_NO_ARGS)
    return function_target(named)


def script_arguments(args: Sequence[str]) -> tuple[str, ...]:
    if isinstance(args, str | bytes):
        raise UsageError(f'args must be a list such as ["--epochs", "1"], not the string {args!r}')
    return tuple(map(str, args))


def baseline_path(named: Named) -> Path | None:
    """An emptied or mangled baseline counts too: it could pass for a script that does nothing."""
    if not isinstance(named, str | os.PathLike) or str(named).startswith(_MODULE_PREFIX):
        return None
    path = Path(named)
    if path.suffix == BASELINE_SUFFIX or storage.is_trace(path):
        return path
    if path.suffix.lower() in _SOURCE_SUFFIXES:
        return None
    try:
        with path.open("rb") as file:
            return path if file.read(1) in (b"", b"{") else None
    except OSError:
        return None
