"""Switching the overlay on, and the handle that the worker keeps."""

import functools
import multiprocessing.forkserver
import multiprocessing.spawn
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from buglab.execution.isolation import io_functions, real
from buglab.execution.isolation.area import Area
from buglab.execution.isolation.compile_cache import choose_compile_cache
from buglab.execution.isolation.operations import Operations
from buglab.execution.isolation.os_functions import AnyPath, os_stand_ins, replaced_names
from buglab.execution.isolation.rebinding import Bindings
from buglab.execution.isolation.temp_directory import use_temp_directory

_IO_STAND_INS: dict[Any, Any] = {
    real.open_file: io_functions.open_file,
    real.FileIO: io_functions.FileIO,
}


class Overlay:
    """Gives real locations to native code, which cannot see the view.

    For a path that cannot be used the answer is a location that cannot either, so the native
    code raises the kind of error that its callers expect.
    """

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._area = operations.area

    def for_reading(self, path: AnyPath) -> str:
        return self._locate(self._operations.to_enter, path)

    def for_writing(self, path: AnyPath) -> str:
        """A private location that holds what the file holds now."""
        return self._locate(functools.partial(self._operations.to_write, keep_contents=True), path)

    def for_overwriting(self, path: AnyPath) -> str:
        """As `for_writing`, without the cost of copying the user's file first."""
        return self._locate(functools.partial(self._operations.to_write, keep_contents=False), path)

    def written(self) -> dict[str, str]:
        """The regular files that the script wrote and kept: its absolute path to the real one."""
        files = self._area.files
        return {location.removeprefix(files): location for location in sorted(_files_in(files))}

    def code_read(self) -> list[str]:
        """The `.py` files that this process has opened for reading, as for `exec`."""
        return list(self._operations.code_read)

    def __reduce__(self) -> tuple[Callable[[str], "Overlay"], tuple[str]]:
        """Unpickled in another process, it brings that process into the same view."""
        return _join, (self._area.root,)

    def _locate(self, locate: Callable[[str], str], path: AnyPath) -> str:
        believed = os.fsdecode(path)
        try:
            return locate(believed)
        except OSError:
            return os.path.join(self._area.nowhere, os.path.basename(believed))


def prepare() -> None:
    """Make `install` cheap in the processes forked from this one. Redirects nothing.

    Call it after the last import: each child must search for itself what is imported later.
    """
    _bindings().search_new_modules()


def install(area: Path) -> Overlay:
    """Redirect this process's file changes into `area`, an empty directory, for good.

    The directory that holds `area` must be the job's own. It is not redirected, so that the worker
    can leave its results there.
    """
    root = os.path.realpath(area)
    if os.listdir(root):
        raise ValueError(f"the private write area must start empty, but {root} is not")
    temp = Area(root).temp
    use_temp_directory(temp)
    choose_compile_cache(temp)
    return _join(root)


@functools.cache
def _join(root: str) -> Overlay:
    area = Area(root)
    operations = Operations(area)
    tempfile.tempdir = area.temp
    for_os = {getattr(os, name): stand_in for name, stand_in in os_stand_ins(operations).items()}
    _bindings().replace({**for_os, **_IO_STAND_INS})
    overlay = Overlay(operations)
    _extend_to_spawned_workers(overlay)
    return overlay


@functools.cache
def _bindings() -> Bindings:
    return Bindings([*(getattr(os, name) for name in replaced_names()), *_IO_STAND_INS])


def _extend_to_spawned_workers(overlay: Overlay) -> None:
    """Forked workers inherit the overlay, but macOS and Python 3.14 do not fork by default."""
    preparation_data = multiprocessing.spawn.get_preparation_data

    def with_overlay(name: str) -> dict[str, Any]:
        return {**preparation_data(name), "buglab_overlay": overlay}

    multiprocessing.spawn.get_preparation_data = with_overlay
    # The fork server would run the top of the script itself, with no overlay.
    multiprocessing.forkserver.set_forkserver_preload([])


def _files_in(directory: str) -> Iterator[str]:
    with real.scandir(directory) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry.path
            # Bytecode is the interpreter's writing, not the script's.
            elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                yield from _files_in(entry.path)
