"""Notices when a process that the script has started, and that has no probe, trains a model."""

import builtins
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator

from buglab.execution.network import guard
from buglab.execution.status import (
    Status,
    Topic,
)
from buglab.execution.target import START_UP_FOLDER
from buglab.probe.imports import when_imported
from buglab.source import intervals

_PYTHON = "BUGLAB_PYTHON"  # `sitecustomize` calls `watch_interpreter` only in this Python


def watch_children(status: Status, has_probe: Callable[[], bool]) -> None:
    """Watch the forks of this process, and the interpreters that it starts."""
    os.register_at_fork(after_in_child=lambda: _report_training(status, has_probe))
    paths = dict.fromkeys([str(START_UP_FOLDER), *os.getenv("PYTHONPATH", "").split(os.pathsep)])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.update({_PYTHON: sys.prefix, "BUGLAB_JOB_FOLDER": str(status.folder)})


@contextlib.contextmanager
def starting_ranks() -> Iterator[None]:
    """Do not watch the interpreters that start in this block, since each will have a probe."""
    os.environ.pop(_PYTHON, None)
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
        _report_training(status, lambda: False)

    when_imported("torch", watch)


def refuse_group(status: Status, size: int) -> None:
    if size > 1:
        status.abort(
            Topic.UNSUPPORTED,
            f"it starts {size} ranks as processes of its own, where buglab would see nothing; "
            f"--nproc {size} starts a script as that many ranks, and mp.spawn needs no flag",
        )


def _report_training(status: Status, has_probe: Callable[[], bool]) -> None:
    """A backward pass counts as training, but not in a DataLoader's worker, which makes data."""
    import torch

    @functools.cache
    def report() -> None:
        if not has_probe() and torch.utils.data.get_worker_info() is None:
            status.add(Topic.TRAINING)
            status.add(Topic.TRAINED_UNSEEN)

    guard.on_training(report)
