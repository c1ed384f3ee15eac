"""Notices when a process that the script has started, and that has no probe, trains a model."""

import builtins
import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from buglab.execution.network import guard
from buglab.execution.network.patching import wrap
from buglab.execution.status import Status, Topic
from buglab.execution.target import START_UP_FOLDER
from buglab.probe.imports import when_imported
from buglab.source import intervals

_PYTHON = "BUGLAB_PYTHON"  # `sitecustomize` calls `watch_interpreter` only in this Python


def watch_children(status: Status, has_probe: Callable[[], bool]) -> None:
    """Watch the forks of this process, and the interpreters that it starts."""
    os.register_at_fork(after_in_child=lambda: guard.report_training(status.folder, has_probe))
    os.environ.update(_start_up_variables(os.environ, status))

    def start(original: Callable[..., None], *args: Any, **options: Any) -> None:
        if (given := options.get("env")) is None:  # the script may have replaced PYTHONPATH
            os.environ.update(_start_up_variables(os.environ, status))
        else:
            options["env"] = {**given, **_start_up_variables(given, status)}
        original(*args, **options)

    wrap(subprocess.Popen, "__init__", start)


def _start_up_variables(environment: Mapping[str, str], status: Status) -> dict[str, str]:
    """The variables with which a new Python runs buglab's `sitecustomize`."""
    own = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
    path = os.pathsep.join(filter(None, dict.fromkeys([str(START_UP_FOLDER), *own])))
    return {"PYTHONPATH": path, _PYTHON: sys.prefix, "BUGLAB_JOB_FOLDER": str(status.folder)}


@contextlib.contextmanager
def starting_ranks(status: Status) -> Iterator[None]:
    """Do not watch the interpreters that start in this block, since each will have a probe."""
    os.environ.update(_start_up_variables(os.environ, status))
    del os.environ[_PYTHON]
    try:
        yield
    finally:
        os.environ[_PYTHON] = sys.prefix


def watch_interpreter(folder: str) -> None:
    status = Status(folder)
    # Joblib and others may send a function of a shortened script here as bytecode.
    setattr(builtins, intervals.REMAINDER, lambda value, interval, *_: value % interval)

    def watch() -> None:
        from buglab.probe.process_groups import ProcessGroups

        ProcessGroups(status.folder, functools.partial(refuse_group, status))
        guard.report_training(folder)

    when_imported("torch", watch)


def refuse_group(status: Status, size: int) -> None:
    if size > 1:
        status.abort(
            Topic.UNSUPPORTED,
            f"it starts {size} ranks as processes of its own, where buglab would see nothing; "
            f"--nproc {size} starts a script as that many ranks, and mp.spawn needs no flag",
        )
