"""Recording changes in the area. Callers hold `Area.changing()`."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from stat import S_IMODE, S_IRWXU, S_ISREG

from buglab.execution.isolation import marks, real
from buglab.execution.isolation.area import Area
from buglab.execution.isolation.node import Node, is_within, join, os_error
from buglab.execution.isolation.view import View, mode_of


class Changes:
    def __init__(self, area: Area, view: View) -> None:
        self._area = area
        self._view = view

    def own(self, node: Node, *, keep_contents: bool = True) -> str:
        """Give the job its own version of one of the user's files, and say where it is.

        A directory's own version starts empty, with the user's files showing through.
        """
        if node.owned or node.original is None:
            return node.private
        self.own(self._view.parent(node))
        status = real.lstat(node.original)
        staged = self._staging_location()
        if node.is_directory:
            real.mkdir(staged)
            real.symlink(marks.pointing_at(node.original), join(staged, marks.ORIGINAL_NAME))
            # The overlay must be able to work in it, whoever owns the user's directory.
            _copy_status(status, staged, extra_permissions=S_IRWXU)
        elif node.is_symlink:
            real.symlink(real.readlink(node.original), staged)
        elif S_ISREG(node.mode):
            with real.open_file(staged, "xb") as copy:
                if keep_contents:
                    with real.open_file(node.original, "rb") as source:
                        shutil.copyfileobj(source, copy)
            _copy_status(status, staged)
        else:
            raise os_error(errno.EPERM)  # A pipe, socket or device cannot be copied.
        real.rename(staged, node.private)
        self._area.note_change()
        return node.private

    def own_for_writing(self, node: Node, *, keep_contents: bool) -> str:
        """As `own`, but only where the script could have written the user's file."""
        if not (S_ISREG(node.mode) or node.is_directory or node.is_symlink):
            return node.location  # A pipe or device holds nothing to protect.
        if not node.is_symlink and not node.owned:
            self._require_writable(node)
        return self.own(node, keep_contents=keep_contents)

    def own_permissions(self, node: Node) -> str:
        """As `own`, for a script that is about to set the permissions."""
        location = self.own(node)
        if node.is_directory and node.original is not None:
            with contextlib.suppress(FileExistsError):
                real.symlink(marks.PREFIX, join(location, marks.OWN_MODE_NAME))
        return location

    @contextlib.contextmanager
    def creating(self, node: Node) -> Iterator[str]:
        """Clear the way for something new, which the caller makes at the location given."""
        if node.exists:
            raise os_error(errno.EEXIST)
        self._own_parent(node)
        self._unmark(node)
        try:
            yield node.private
        finally:
            if not mode_of(node.private):
                self._hide_original(node)

    def remove_file(self, node: Node) -> None:
        self._own_parent(node)
        if not self._hide_original(node):
            real.unlink(node.private)

    def remove_directory(self, node: Node) -> None:
        if self._view.entries(node):
            raise os_error(errno.ENOTEMPTY)
        self._own_parent(node)
        if node.owned:
            _remove_marks(node.private)
            real.rmdir(node.private)
        self._hide_original(node)

    def rename(self, source: Node, target: Node) -> None:
        if target.exists and _are_one_file(source, target):
            return
        self._check_rename(source, target)
        self._own_parent(source)
        self._own_parent(target)
        if _device_of_parent(source) != _device_of_parent(target):
            raise os_error(errno.EXDEV)
        if target.direct:
            self._own_whole(source)  # Marks mean nothing outside the view.
        elif source.is_directory or source.is_symlink:
            self.own(source)
        elif not source.owned:
            self._mark(source, marks.pointing_at(source.location))
        if source.is_directory:
            if target.exists:
                self.remove_directory(target)
            self._unmark(target)
        real.rename(source.private, target.private)
        self._hide_original(source)

    def _check_rename(self, source: Node, target: Node) -> None:
        if is_within(target.path, source.path):
            raise os_error(errno.EINVAL)
        if is_within(source.path, target.path):
            raise os_error(errno.ENOTEMPTY)
        if target.exists and source.is_directory != target.is_directory:
            raise os_error(errno.ENOTDIR if source.is_directory else errno.EISDIR)
        if target.is_directory and self._view.entries(target):
            raise os_error(errno.ENOTEMPTY)

    def _own_whole(self, node: Node) -> None:
        self.own(node)
        if node.is_directory:
            directory = self._view.find(node.path)
            for name in self._view.entries(directory):
                self._own_whole(self._view.child(directory, name))
            _remove_marks(node.private)
            self._area.note_change()

    def _own_parent(self, node: Node) -> None:
        if not node.direct:
            parent = self._view.parent(node)
            self._require_writable(parent)
            self.own(parent)

    def _require_writable(self, node: Node) -> None:
        if not real.access(permissions_location(node), os.W_OK):
            raise os_error(errno.EACCES)

    def _hide_original(self, node: Node) -> bool:
        """Mark the name as deleted if one of the user's files would show there."""
        beneath = None if node.direct else self._view.parent(node).original
        if beneath is None or not mode_of(join(beneath, os.path.basename(node.path))):
            return False
        self._mark(node, marks.DELETED)
        return True

    def _mark(self, node: Node, mark: str) -> None:
        staged = self._staging_location()
        real.symlink(mark, staged)
        real.rename(staged, node.private)

    def _unmark(self, node: Node) -> None:
        if marks.read(node.private) is not None:
            real.unlink(node.private)

    def _staging_location(self) -> str:
        return join(self._area.staging, os.urandom(8).hex())


def permissions_location(node: Node) -> str:
    """The file whose permissions decide what the script may do with this one."""
    if node.original is None:
        return node.private
    if node.owned and mode_of(join(node.private, marks.OWN_MODE_NAME)):
        return node.private
    return node.original


def _are_one_file(first: Node, second: Node) -> bool:
    if first.path == second.path:
        return True
    # Hard links among the user's files count as separate files here.
    return (
        first.owned
        and second.owned
        and os.path.samestat(real.lstat(first.private), real.lstat(second.private))
    )


def _device_of_parent(node: Node) -> int:
    return real.stat(os.path.dirname(node.private)).st_dev


def _copy_status(status: os.stat_result, location: str, *, extra_permissions: int = 0) -> None:
    real.chmod(location, S_IMODE(status.st_mode) | extra_permissions)
    real.utime(location, ns=(status.st_atime_ns, status.st_mtime_ns))


def _remove_marks(directory: str) -> None:
    # The link to the user's directory goes first, or its deleted files would come back.
    for name in (marks.ORIGINAL_NAME, *real.listdir(directory)):
        if marks.read(location := join(directory, name)) is not None:
            real.unlink(location)
