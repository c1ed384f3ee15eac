"""Changes files in the view, with the same rules and errors as the kernel's."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from stat import S_IMODE, S_IRWXU, S_ISREG

from buglab.execution.isolation import real
from buglab.execution.isolation.paths import is_within, join
from buglab.execution.isolation.view import (
    DELETION_MARK,
    MARK_PREFIX,
    ORIGINAL_NAME,
    OWN_MODE_NAME,
    Area,
    Node,
    View,
    location_of,
    mark_for,
    mode_of,
    os_error,
    read_mark,
)

_MOST_OPENED = 10_000
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_UNLINKING_A_DIRECTORY = errno.EISDIR if sys.platform == "linux" else errno.EPERM


class Changes:
    """Records changes in the area. Callers must hold `Area.changing()`."""

    def __init__(self, area: Area, view: View) -> None:
        self._area = area
        self._view = view

    def own(self, node: Node, *, keep_contents: bool = True) -> str:
        """Give the job its own copy of one of the user's files, and return the copy's location.

        A directory's copy starts empty, and the user's files show through it.
        """
        if node.owned or node.original is None:
            return node.private
        self.own(self._view.parent(node))
        status = real.lstat(node.original)
        staged = self._staging_location()
        if node.is_directory:
            real.mkdir(staged)
            real.symlink(mark_for(node.original), join(staged, ORIGINAL_NAME))
            # The view must be able to write in it, whoever owns the user's directory.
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
                real.symlink(MARK_PREFIX, join(location, OWN_MODE_NAME))
        return location

    @contextlib.contextmanager
    def creating(self, node: Node) -> Iterator[str]:
        """Prepare for a new file, which the caller creates at the location that this yields."""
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
            self._mark(source, mark_for(source.location))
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
        self._mark(node, DELETION_MARK)
        return True

    def _mark(self, node: Node, mark: str) -> None:
        staged = self._staging_location()
        real.symlink(mark, staged)
        real.rename(staged, node.private)

    def _unmark(self, node: Node) -> None:
        if read_mark(node.private) is not None:
            real.unlink(node.private)

    def _staging_location(self) -> str:
        return join(self._area.staging, os.urandom(8).hex())


def permissions_location(node: Node) -> str:
    """The file whose permissions decide what the script may do with this one."""
    if node.original is None:
        return node.private
    if node.owned and mode_of(join(node.private, OWN_MODE_NAME)):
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
    # Remove the link to the user's directory first, or its deleted files would come back.
    for name in (ORIGINAL_NAME, *real.listdir(directory)):
        if read_mark(location := join(directory, name)) is not None:
            real.unlink(location)


class OpenedFiles(dict[str, None]):
    """The absolute paths opened, in order. Past a limit only source files are added."""

    def add(self, path: str) -> None:
        if len(self) < _MOST_OPENED or path.endswith(".py"):
            self[os.path.abspath(path)] = None


class Operations:
    """The file operations on the script's paths. Each `to_` method returns a real location."""

    def __init__(self, area: Area) -> None:
        self.area = area
        self.view = View(area)
        self._changes = Changes(area, self.view)
        self.opened = OpenedFiles()

    def to_read(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> str:
        node = self.view.find_existing(path, dir_fd, follow=follow or path.endswith("/"))
        if node.owned or node.original == node.path or not node.is_directory:
            return node.location
        # A descriptor or working directory is known by its real path, which for a directory inside
        # a renamed one would still have the old name. So give the job its own copy.
        with self.area.changing():
            return self._changes.own(self.view.find_existing(node.path))

    def to_enter(self, path: str) -> str:
        """Prefer the user's own directory, in which native code still finds the user's files."""
        node = self.view.find_existing(path)
        return node.path if node.original == node.path else self.to_read(path)

    def to_write(self, path: str, *, keep_contents: bool) -> str:
        with self.area.changing():
            node = self.view.find(path)
            if node.exists:
                return self._changes.own_for_writing(node, keep_contents=keep_contents)
            was_deleted = read_mark(node.private) is not None
            with self._changes.creating(node) as location:
                if was_deleted:  # Something must go on hiding the user's file.
                    real.FileIO(location, "x").close()
                return location

    def to_alter(self, path: str, dir_fd: int | None, *, follow: bool, permissions: bool) -> str:
        """Where to change the times, owner, attributes or permissions of a file."""
        with self.area.changing():
            node = self.view.find_existing(path, dir_fd, follow=follow)
            return self._changes.own_permissions(node) if permissions else self._changes.own(node)

    def users_file_of(self, descriptor: int) -> str | None:
        """The user's file that is open here, if any. Even a read-only one allows `fchmod`."""
        location = location_of(descriptor)
        is_users = location.startswith("/") and not self.view.is_direct(location)
        return location if is_users else None

    @contextlib.contextmanager
    def creating(self, path: str, dir_fd: int | None) -> Iterator[str]:
        with self.area.changing():
            node = self.view.find(path.rstrip("/") or path, dir_fd, follow=False)
            with self._changes.creating(node) as location:
                yield location

    def open(self, path: str, flags: int, mode: int, dir_fd: int | None = None) -> int:
        follow = not flags & os.O_NOFOLLOW
        if not flags & (_WRITING_FLAGS | os.O_CREAT):
            descriptor = real.open_descriptor(self.to_read(path, dir_fd, follow=follow), flags)
            if dir_fd is None:
                self.opened.add(path)
            return descriptor
        may_create = bool(flags & os.O_CREAT)
        must_create = may_create and bool(flags & os.O_EXCL)
        if may_create and path.endswith("/"):
            self.view.find(path.rstrip("/") or path, dir_fd, follow=False)
            raise os_error(errno.EISDIR)
        with self.area.changing():
            node = self.view.find(path, dir_fd, follow=follow and not must_create)
            if must_create or (may_create and not node.exists):
                with self._changes.creating(node) as location:
                    return real.open_descriptor(location, flags, mode)
            if not node.exists:
                raise os_error(errno.ENOENT)
            if flags & _WRITING_FLAGS:
                location = self._changes.own_for_writing(node, keep_contents=not flags & os.O_TRUNC)
            else:
                location = node.location
        # Outside the lock, because opening a pipe waits for its other end.
        return real.open_descriptor(location, flags, mode)

    def truncate(self, path: str, length: int) -> None:
        descriptor = self.open(path, os.O_WRONLY | (os.O_TRUNC if length == 0 else 0), 0)
        try:
            os.ftruncate(descriptor, length)
        finally:
            os.close(descriptor)

    def unlink(self, path: str, dir_fd: int | None) -> None:
        with self.area.changing():
            node = self.view.find_existing(path, dir_fd, follow=False)
            if node.direct:
                real.unlink(node.path)
            elif node.is_directory:
                raise os_error(_UNLINKING_A_DIRECTORY)
            else:
                self._changes.remove_file(node)

    def rmdir(self, path: str, dir_fd: int | None) -> None:
        with self.area.changing():
            node = self.view.find_existing(path, dir_fd, follow=False)
            if _last_part(path) == ".":
                raise os_error(errno.EINVAL)
            self._changes.remove_directory(node)

    def rename(self, old: str, new: str, old_dir_fd: int | None, new_dir_fd: int | None) -> None:
        with self.area.changing():
            source = self.view.find(old, old_dir_fd, follow=False)
            target = self.view.find(new, new_dir_fd, follow=False)
            if {_last_part(old), _last_part(new)} & {".", ".."}:
                raise os_error(errno.EBUSY)
            if not source.exists:
                raise os_error(errno.ENOENT)
            if new.endswith("/") and not source.is_directory:
                raise os_error(errno.ENOTDIR)
            if source.direct and target.direct:
                real.rename(source.path, target.path)
                return
            with self._moving_cwd(source, target):
                self._changes.rename(source, target)

    def link(
        self, old: str, new: str, old_dir_fd: int | None, new_dir_fd: int | None, *, follow: bool
    ) -> None:
        with self.area.changing():
            source = self.view.find_existing(old, old_dir_fd, follow=follow)
            with self.creating(new, new_dir_fd) as location:
                if source.is_directory:
                    raise os_error(errno.EPERM)
                # Always link to a copy, because a write through a link would change the user's
                # file.
                real.link(self._changes.own(source), location, follow_symlinks=False)

    @contextlib.contextmanager
    def _moving_cwd(self, source: Node, target: Node) -> Iterator[None]:
        """If the working directory is renamed, enter it under its new name."""
        try:
            cwd = self.view.cwd()
        except FileNotFoundError:
            cwd = ""
        yield
        if is_within(cwd, source.path):
            self.area.note_change()
            with contextlib.suppress(FileNotFoundError):
                real.chdir(self.to_enter(target.path + cwd.removeprefix(source.path)))


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
