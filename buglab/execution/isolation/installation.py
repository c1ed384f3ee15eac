"""Switches the private write area on inside a worker: on top of overlays, or as the view."""

import contextlib
import errno
import functools
import multiprocessing.forkserver
import multiprocessing.spawn
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from buglab.execution.isolation import environment, real
from buglab.execution.isolation.file_functions import (
    AnyPath,
    FileIO,
    open_file,
    os_replacements,
    replaced_names,
)
from buglab.execution.isolation.kernel import Confinement
from buglab.execution.isolation.native_files import redirect_native_files
from buglab.execution.isolation.operations import OpenedFiles, Operations
from buglab.execution.isolation.paths import MOST_DATA_BYTES, MOST_DATA_FILES, files_in
from buglab.execution.isolation.plan import Plan
from buglab.execution.isolation.rebinding import Bindings
from buglab.execution.isolation.view import Area
from buglab.execution.network import guard
from buglab.execution.status import Status, Topic

_IO_REPLACEMENTS: dict[Any, Any] = {
    real.open_file: open_file,
    real.FileIO: FileIO,
}


class UnderOverlays:
    """Adds to the kernel's overlays: it renames folders, and lists what was written or read."""

    def __init__(self, covered: Mapping[str, str], plan: Plan) -> None:
        self._covered, self._status = covered, Status(plan.folder)
        self._since = os.stat(plan.area).st_mtime_ns
        self._opened = OpenedFiles()

    def replacements(self) -> dict[Any, Any]:
        return {
            real.open_file: self._open,
            os.rename: self._rename,
            os.replace: self._rename,
            os.link: self._link,
        }

    def written(self) -> dict[str, str]:
        """As `InView.written`, leaving out files that were only moved, which keep their times."""
        found = {}
        for root, upper in self._covered.items():
            for location in files_in(upper):
                with contextlib.suppress(FileNotFoundError):  # a subprocess has just removed it
                    if real.stat(location).st_mtime_ns >= self._since:
                        found[root + location.removeprefix(upper)] = location
        return dict(sorted(found.items()))

    def opened(self) -> list[str]:
        return list(self._opened)

    def _open(self, file: Any, *args: Any, **options: Any) -> Any:
        opened = real.open_file(file, *args, **options)
        if not isinstance(file, int):
            self._opened.add(os.fsdecode(file))
        return opened

    def _rename(self, src: Any, dst: Any, **descriptors: int | None) -> None:
        """Copy where the kernel cannot rename: between overlays, or a folder that existed."""
        try:
            return real.rename(src, dst, **descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        source, target = (os.fsdecode(path).rstrip("/") for path in (src, dst))
        if any(descriptors.values()) or _cannot_be_copied(source):
            self._status.abort(Topic.NEEDS_VIEW)
        # Copy it beside the target first, so that the kernel's rename still checks the target.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target) or ".") as beside:
            copy = os.path.join(beside, "copy")
            if is_folder := _is_folder(source):
                shutil.copytree(source, copy, symlinks=True)
            else:
                shutil.copy2(source, copy, follow_symlinks=False)
            real.rename(copy, target)
        return shutil.rmtree(source) if is_folder else real.unlink(source)

    def _link(self, *args: Any, **options: Any) -> None:
        try:
            real.link(*args, **options)
        except OSError as error:
            if error.errno == errno.EXDEV:
                self._status.abort(Topic.NEEDS_VIEW)
            raise


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _cannot_be_copied(path: str) -> bool:
    """Whether this is a large folder, or one in which this process has something open."""
    inside = os.path.join(os.path.realpath(path), "")
    for link in ("cwd", *(f"fd/{name}" for name in os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            if _is_folder(path) and f"{os.readlink(f'/proc/self/{link}')}/".startswith(inside):
                return True
    size = 0
    for count, file in enumerate(files_in(path) if _is_folder(path) else ()):
        size += real.stat(file).st_size
        if count >= MOST_DATA_FILES or size > MOST_DATA_BYTES:
            return True
    return False


class InView:
    """Translates the script's paths into real ones for native code, which cannot see the view.

    A path that cannot be used translates to one that does not exist, so the native code raises the
    kind of error that its callers expect.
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
        """The regular files that the script wrote and kept, each with its real location."""
        files = self._area.files
        return {location.removeprefix(files): location for location in sorted(files_in(files))}

    def opened(self) -> list[str]:
        """The files that this process has opened through Python, by absolute path."""
        return list(self._operations.opened)

    def __reduce__(self) -> tuple[Callable[..., "InView"], tuple[object, ...]]:
        """Unpickling this in another process makes that process use the same view."""
        return _enter_view, (self._area.root, self._area.writable)

    def _locate(self, locate: Callable[[str], str], path: AnyPath) -> str:
        script_path = os.fsdecode(path)
        try:
            return locate(script_path)
        except OSError:
            return os.path.join(self._area.nowhere, os.path.basename(script_path))


def prepare() -> None:
    """Make `install` fast in the processes forked from this one. This redirects nothing.

    Call it after the last import, because each child must search later imports itself.
    """
    _bindings().search_new_modules()


def install(plan: Plan, confinement: Confinement) -> UnderOverlays | InView:
    """Send all of this process's later file changes into the plan's area."""
    temp = _temp_directory(plan.area)
    os.makedirs(temp, exist_ok=True)
    environment.prepare(os.environ, plan, temp)
    environment.use_temp_directory(temp)
    guard.install(plan.folder)
    if confinement.is_watched:
        _restart_paused_calls()
    if not confinement.covered:
        return _enter_view(plan.area, plan.writable)
    overlaid = UnderOverlays(confinement.covered, plan)
    _bindings().replace(overlaid.replacements())
    return overlaid


def _temp_directory(area: str) -> str:
    return f"{area}/tmp"


def _restart_paused_calls() -> None:
    """Keep SIGCHLD, as from a DataLoader worker, from failing a call that seccomp has paused."""
    set_handler = signal.signal

    @functools.wraps(set_handler)
    def set_resuming_handler(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        if signalnum == signal.SIGCHLD:
            signal.siginterrupt(signalnum, False)
        return previous

    signal.signal = set_resuming_handler


@functools.cache
def _enter_view(root: str, writable: tuple[str, ...]) -> InView:
    operations = Operations(Area(root, writable))
    tempfile.tempdir = _temp_directory(root)
    for_os = {
        getattr(os, name): replacement for name, replacement in os_replacements(operations).items()
    }
    _bindings().replace({**for_os, **_IO_REPLACEMENTS})
    view = InView(operations)
    redirect_native_files(view.for_reading, view.for_writing, view.for_overwriting)
    _extend_to_spawned_workers(view)
    return view


@functools.cache
def _bindings() -> Bindings:
    return Bindings([*(getattr(os, name) for name in replaced_names()), *_IO_REPLACEMENTS])


def _extend_to_spawned_workers(view: InView) -> None:
    """Forked workers inherit the view. A spawned one unpickles its preparation data first."""
    preparation_data = multiprocessing.spawn.get_preparation_data

    def with_view(name: str) -> dict[str, Any]:
        return {**preparation_data(name), "buglab_view": view}

    multiprocessing.spawn.get_preparation_data = with_view
    # The fork server would run the top of the script itself, with no view.
    multiprocessing.forkserver.set_forkserver_preload([])
