"""Looks up the script's paths in the view: in the job's area first, then in the user's files.

The view is a copy-on-write file system in Python, for machines that allow no overlays. This module
holds the layout of the area and the look-ups. `operations` makes the changes.

Deletions and renames are recorded as marks. A mark is a dangling symlink: one system call makes or
reads it, nothing can follow it to the user's files, and it moves with its directory.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from stat import S_IFDIR, S_IFLNK, S_ISDIR, S_ISLNK
from typing import NamedTuple

from buglab.execution.isolation import real
from buglab.execution.isolation.paths import SHARED_MEMORY, is_within, join

MARK_PREFIX = "buglab-mark:"

# In place of a file: the prefix alone if it was deleted, or the prefix and its old path if it was
# renamed.
DELETION_MARK = MARK_PREFIX

# A mark inside a directory, which points at the user's directory whose files show through it.
ORIGINAL_NAME = ".buglab-original"
# A mark inside a directory whose permissions the script has set, so that the user's do not count.
OWN_MODE_NAME = ".buglab-own-mode"
RESERVED_NAMES = frozenset({ORIGINAL_NAME, OWN_MODE_NAME})
_COUNTER_BYTES = 8

_SYSTEM_DIRECTORIES = ("/dev", "/proc", "/sys")
_SYSTEM_PREFIXES = tuple(f"{directory}/" for directory in _SYSTEM_DIRECTORIES)
_MAX_SYMLINK_HOPS = 40


class Node(NamedTuple):
    """One path in the script's view of the file system."""

    path: str
    """The absolute path that the script sees, with no symlink among its directories."""
    private: str
    """Where the job's own version is, or would go."""
    mode: int = 0
    """As in `st_mode`; 0 when nothing has this name."""
    owned: bool = False
    """Whether the job's own version exists."""
    original: str | None = None
    """The user's file shown here. For an owned directory, the one whose files show through."""
    direct: bool = False
    """Whether it is really written, so that `private` is `path`."""

    @property
    def exists(self) -> bool:
        return self.mode != 0

    @property
    def is_directory(self) -> bool:
        return S_ISDIR(self.mode)

    @property
    def is_symlink(self) -> bool:
        return S_ISLNK(self.mode)

    @property
    def location(self) -> str:
        """Where the content really is."""
        return self.private if self.owned or self.original is None else self.original


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def mark_for(original: str) -> str:
    return MARK_PREFIX + original


def read_mark(location: str) -> str | None:
    """The user's path that the mark points at: "" for a deletion, None if there is no mark."""
    try:
        target = real.readlink(location)
    except OSError:
        return None
    return target.removeprefix(MARK_PREFIX) if target.startswith(MARK_PREFIX) else None


class Area:
    """The layout of the area, and the lock and change counter that a job's processes share."""

    def __init__(self, root: str, writable: tuple[str, ...]) -> None:
        self.root, self.writable = root, writable
        self.job = os.path.dirname(root)
        # The script's /a/b is files/a/b.
        self.files = f"{root}/files"
        # Copies are made here and then renamed, so that no reader sees half of one.
        self.staging = f"{root}/staging"
        # This is never created, so native code that is sent here fails as on any missing directory.
        self.nowhere = f"{root}/nowhere"
        self._counter_file = f"{root}/generation"
        if not real.access(self._counter_file, os.F_OK):
            self._lay_out()
        with real.FileIO(self._counter_file, "r+") as file:
            self._counter = memoryview(mmap.mmap(file.fileno(), _COUNTER_BYTES)).cast("Q")
        self._thread = threading.local()

    def _lay_out(self) -> None:
        for directory in (self.files, self.staging, f"{self.files}/dev"):
            real.mkdir(directory)
        real.symlink(mark_for("/"), f"{self.files}/{ORIGINAL_NAME}")
        with real.FileIO(self._counter_file, "w") as file:
            file.write(bytes(_COUNTER_BYTES))

    @property
    def generation(self) -> int:
        """Rises whenever any process of the job changes the view."""
        return self._counter[0]

    def note_change(self) -> None:
        self._counter[0] += 1

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Keep the job's other threads and processes from changing the view meanwhile."""
        # A finalizer or a signal handler can delete a file in the middle of another change.
        if getattr(self._thread, "is_changing", False):
            try:
                yield
            finally:
                self.note_change()
            return
        # Opened each time: a lock on an inherited descriptor would be shared with forked workers.
        with real.FileIO(self._counter_file) as lock:
            try:
                self._thread.is_changing = True
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
            finally:
                self.note_change()
                fcntl.flock(lock, fcntl.LOCK_UN)
                self._thread.is_changing = False


class View:
    def __init__(self, area: Area) -> None:
        self._area = area
        self._root = Node("/", area.files, S_IFDIR, owned=True, original="/")
        self._direct_roots = {
            path: Node(path, path, real.stat(path).st_mode, owned=True, direct=True)
            for path in (area.job, *area.writable, *_SYSTEM_DIRECTORIES)
            if real.access(path, os.F_OK)
        }
        self._known_directories: tuple[int, dict[str, Node]] = (area.generation, {})

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Node:
        """Resolve a path as the kernel would. Only its last part may be missing."""
        if not path:
            raise os_error(errno.ENOENT)
        if path[0] != "/":
            path = join(self.cwd() if dir_fd is None else self.path_of(dir_fd), path)
        node = self._resolve(path.rstrip("/"), follow, _MAX_SYMLINK_HOPS)
        if path[-1] == "/" and node.exists and not node.is_directory:
            raise os_error(errno.ENOTDIR)
        return node

    def find_existing(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Node:
        node = self.find(path, dir_fd, follow=follow)
        if not node.mode:
            raise os_error(errno.ENOENT)
        return node

    def parent(self, node: Node) -> Node:
        return self._directory(node.path.rpartition("/")[0], _MAX_SYMLINK_HOPS)

    def child(self, directory: Node, name: str) -> Node:
        path = join(directory.path, name)
        # Private, unlike the rest of /dev.
        if path == SHARED_MEMORY and path not in self._direct_roots:
            directory = Node("/dev", f"{self._area.files}/dev", S_IFDIR, True, "/dev")
        if directory.direct:
            mode = _system_mode(path) if _is_system(path) else mode_of(path)
            return Node(path, path, mode, owned=mode != 0, direct=True)
        if path in self._direct_roots:
            return self._direct_roots[path]
        private = f"{directory.private}/{name}"
        original = directory.original and join(directory.original, name)
        if directory.owned and (mode := mode_of(private)):
            if S_ISDIR(mode):
                original = read_mark(f"{private}/{ORIGINAL_NAME}")
                return Node(path, private, mode, True, original)
            original = read_mark(private) if S_ISLNK(mode) else None
            if original is None:
                return Node(path, private, mode, True)
        if original and (mode := mode_of(original)):
            return Node(path, private, mode, False, original)
        return Node(path, private)

    def entries(self, directory: Node) -> dict[str, os.DirEntry[str] | None]:
        """The names in a directory, each with its real entry unless the file was renamed."""
        if not directory.is_directory:
            raise os_error(errno.ENOTDIR)
        found: dict[str, os.DirEntry[str] | None] = {}
        if directory.original is not None:
            found.update(_scan(directory.original))
        if directory.owned:
            for name, entry in _scan(directory.private).items():
                mark = read_mark(entry.path) if entry.is_symlink() else None
                if mark == "" or name in RESERVED_NAMES:
                    found.pop(name, None)
                else:
                    found[name] = None if mark else entry
        # The scratch folder may lie in the project, which a script may copy or delete as a whole.
        for folder in (self._area.job, *self._area.writable[:1]):
            above, name = os.path.split(folder)
            if directory.original == above:
                found.pop(name, None)
        return found

    def is_direct(self, location: str) -> bool:
        holders = [root for root in self._direct_roots if is_within(location, root)]
        return bool(holders) and not (holders == ["/dev"] and is_within(location, SHARED_MEMORY))

    def cwd(self) -> str:
        return self._script_path(real.getcwd())

    def path_of(self, descriptor: int) -> str:
        """For a directory only: a renamed file's descriptor would give its old name."""
        if not S_ISDIR(os.fstat(descriptor).st_mode):
            raise os_error(errno.ENOTDIR)
        return self._script_path(location_of(descriptor))

    def _script_path(self, location: str) -> str:
        files = self._area.files
        return (location.removeprefix(files) or "/") if is_within(location, files) else location

    def _resolve(self, path: str, follow: bool, hops: int) -> Node:
        if path in self._direct_roots:
            return self._direct_roots[path]
        above, _, name = path.rpartition("/")
        directory = self._directory(above, hops)
        if name in ("", "."):
            return directory
        if name == "..":
            return self.parent(directory)
        node = self.child(directory, name)
        if not (follow and S_ISLNK(node.mode)) or (node.direct and _is_system(node.path)):
            return node
        if hops == 0:
            raise os_error(errno.ELOOP)
        target = os.path.join(directory.path, real.readlink(node.location))
        return self._resolve(target, follow, hops - 1)

    def _directory(self, path: str, hops: int) -> Node:
        """Look up a directory. It is cached until the next change, so deep paths cost no more."""
        if not path:
            return self._root
        generation, known = self._known_directories
        if generation != (current := self._area.generation):
            known = {}
            self._known_directories = (current, known)
        node = known.get(path)
        if node is None:
            node = self._resolve(path, True, hops)
            if not node.is_directory:
                raise os_error(errno.ENOTDIR if node.exists else errno.ENOENT)
            known[path] = node
        return node


def mode_of(location: str) -> int:
    try:
        return real.lstat(location).st_mode
    except FileNotFoundError:
        return 0


def location_of(descriptor: int) -> str:
    os.fstat(descriptor)  # A closed descriptor is EBADF, not a missing file under /proc.
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return real.readlink(f"/proc/self/fd/{descriptor}")


def _is_system(path: str) -> bool:
    return path.startswith(_SYSTEM_PREFIXES)


def _system_mode(path: str) -> int:
    """Links such as /dev/stdout lead to things with no path, so the kernel must follow them."""
    try:
        return real.stat(path).st_mode
    except OSError:
        return S_IFLNK if mode_of(path) else 0


def _scan(location: str) -> dict[str, os.DirEntry[str]]:
    with real.scandir(location) as entries:
        return {entry.name: entry for entry in entries}
