"""Replacements for `open`, `io.FileIO` and the functions of `os`, which use the view.

They take the same arguments and raise the same errors as the originals. The two from `io` only
supply an opener, so the script gets an ordinary file object that is named by the script's path.
"""

import abc
import io
import os
import sys
from collections.abc import Callable, Iterable
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, Self

from buglab.execution.isolation import real
from buglab.execution.isolation.operations import Operations, permissions_location
from buglab.execution.isolation.paths import join
from buglab.execution.isolation.view import Node

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Function = Callable[..., Any]

# Groups of functions that differ only in their later arguments. Not every system has them all.
_READING = ("stat", "lstat", "statvfs", "pathconf", "getxattr", "listxattr")
_ALTERING = (
    *("chmod", "lchmod", "fchmod", "chown", "lchown", "fchown"),
    *("chflags", "lchflags", "utime", "setxattr", "removexattr"),
)
_CREATING = ("mkdir", "mkfifo", "mknod")
_NOT_FOLLOWING = frozenset({"lstat", "lchmod", "lchown", "lchflags"})

# Linux's link() ignores follow_symlinks=True, and Python called it until this release.
_LINK_FOLLOWS = sys.platform != "linux" or sys.version_info >= (3, 14)
Opener = Callable[[Any, int], int]


class Entry:
    """An entry from `os.scandir` in the view. A real `DirEntry` cannot be given another path."""

    __slots__ = ("_absolute", "_real", "name", "path")

    def __init__(
        self, name: str | bytes, path: str | bytes, absolute: str, real: os.DirEntry[str] | None
    ) -> None:
        self.name = name
        self.path = path
        self._absolute = absolute
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """Passes `isinstance(entry, os.DirEntry)`, which cannot be subclassed."""
        return os.DirEntry

    def __fspath__(self) -> str | bytes:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._real is not None and not self._real.is_symlink():
            return self._real.is_dir()
        return self._is(S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self._real is not None and not self._real.is_symlink():
            return self._real.is_file()
        return self._is(S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(S_ISLNK, False) if self._real is None else self._real.is_symlink()

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class Listing:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def replaced_names() -> list[str]:
    names = (*_single_names(), *_READING, *_ALTERING, *_CREATING)
    return [name for name in names if hasattr(os, name)]


def os_replacements(operations: Operations) -> dict[str, Function]:
    """The replacement for each function, by its name in `os`."""
    single = _SingleFunctions(operations)
    replacements = {name: getattr(single, name) for name in _single_names()}
    for family, make in ((_READING, _reading), (_ALTERING, _altering), (_CREATING, _creating)):
        replacements |= {name: make(operations, name) for name in family if hasattr(os, name)}
    return replacements


class _ErrorsName:
    """Makes an error name the script's paths, not the real ones."""

    __slots__ = ("_paths",)

    def __init__(self, *paths: AnyPath | int | None) -> None:
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno is not None:
            del error.filename2
            for attribute, path in zip(("filename", "filename2"), self._paths, strict=False):
                setattr(
                    error, attribute, os.fspath(path) if isinstance(path, os.PathLike) else path
                )


def _reading(operations: Operations, name: str) -> Function:
    function = getattr(os, name)
    follows = name not in _NOT_FOLLOWING

    def read(path: Any = None, *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
        if path is None or isinstance(path, int):
            return function(path, *args, **options)
        with _ErrorsName(path):
            follow = options.get("follow_symlinks", follows)
            location = operations.to_read(os.fsdecode(path), dir_fd, follow=follow)
            return function(location, *args, **options)

    return read


def _altering(operations: Operations, name: str) -> Function:
    function = getattr(os, name)
    by_path = getattr(os, name.removeprefix("f"))
    follows = name not in _NOT_FOLLOWING

    def alter(path: AnyPath | int, *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
        with _ErrorsName(path):
            if not isinstance(path, int):
                script_path = os.fsdecode(path)
            elif (users_file := operations.users_file_of(path)) is not None:
                script_path = users_file
            else:
                return function(path, *args, **options)
            follow = options.get("follow_symlinks", follows)
            location = operations.to_alter(
                script_path, dir_fd, follow=follow, permissions=name.endswith("chmod")
            )
            return by_path(location, *args, **options)

    return alter


def _creating(operations: Operations, name: str) -> Function:
    function = getattr(os, name)

    def create(path: AnyPath, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        with _ErrorsName(path), operations.creating(os.fsdecode(path), dir_fd) as location:
            function(location, *args, **options)

    return create


class _SingleFunctions:
    """Each public method replaces the function of that name."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._view = operations.view

    def open(
        self, path: AnyPath, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        with _ErrorsName(path):
            return self._operations.open(os.fsdecode(path), flags, mode, dir_fd)

    def access(
        self, path: AnyPath, mode: int, *, dir_fd: int | None = None, **options: bool
    ) -> bool:
        follow = options.get("follow_symlinks", True)
        try:
            node = self._view.find_existing(os.fsdecode(path), dir_fd, follow=follow)
            return real.access(permissions_location(node), mode, **options)
        except OSError:
            return False

    def readlink(self, path: AnyPath, *, dir_fd: int | None = None) -> str | bytes:
        with _ErrorsName(path):
            location = self._operations.to_read(os.fsdecode(path), dir_fd, follow=False)
            return _as_type_of(path)(real.readlink(location))

    def listdir(self, path: AnyPath | int | None = None) -> list[str | bytes]:
        with _ErrorsName(path):
            return list(map(_as_type_of(path), self._view.entries(self._directory(path))))

    def scandir(self, path: AnyPath | int | None = None) -> Listing:
        with _ErrorsName(path):
            directory = self._directory(path)
            entries = self._view.entries(directory)
        convert = _as_type_of(path)
        prefix = "" if isinstance(path, int) else os.path.join(os.fsdecode(path or "."), "")
        return Listing(
            Entry(convert(name), convert(prefix + name), join(directory.path, name), entry)
            for name, entry in entries.items()
        )

    def getcwd(self) -> str:
        return self._view.cwd()

    def getcwdb(self) -> bytes:
        return os.fsencode(self._view.cwd())

    def chdir(self, path: AnyPath | int) -> None:
        with _ErrorsName(path):
            real.chdir(self._operations.to_enter(self._script_path(path)))

    def fchdir(self, fd: Any) -> None:
        self.chdir(fd if isinstance(fd, int) else fd.fileno())

    def truncate(self, path: AnyPath | int, length: int) -> None:
        with _ErrorsName(path):
            if isinstance(path, int):
                os.ftruncate(path, length)
            else:
                self._operations.truncate(os.fsdecode(path), length)

    def unlink(self, path: AnyPath, *, dir_fd: int | None = None) -> None:
        with _ErrorsName(path):
            self._operations.unlink(os.fsdecode(path), dir_fd)

    remove = unlink

    def rmdir(self, path: AnyPath, *, dir_fd: int | None = None) -> None:
        with _ErrorsName(path):
            self._operations.rmdir(os.fsdecode(path), dir_fd)

    def rename(
        self,
        src: AnyPath,
        dst: AnyPath,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with _ErrorsName(src, dst):
            self._operations.rename(os.fsdecode(src), os.fsdecode(dst), src_dir_fd, dst_dir_fd)

    replace = rename

    def link(
        self,
        src: AnyPath,
        dst: AnyPath,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        relative = src_dir_fd is not None or dst_dir_fd is not None
        follow = follow_symlinks and (_LINK_FOLLOWS or relative)
        with _ErrorsName(src, dst):
            self._operations.link(
                os.fsdecode(src), os.fsdecode(dst), src_dir_fd, dst_dir_fd, follow=follow
            )

    def symlink(
        self,
        src: AnyPath,
        dst: AnyPath,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        with _ErrorsName(src, dst), self._operations.creating(os.fsdecode(dst), dir_fd) as location:
            real.symlink(src, location, target_is_directory)

    def _script_path(self, path: AnyPath | int) -> str:
        return self._view.path_of(path) if isinstance(path, int) else os.fsdecode(path)

    def _directory(self, path: AnyPath | int | None) -> Node:
        return self._view.find_existing("." if path is None else self._script_path(path))


def _single_names() -> list[str]:
    return [name for name in vars(_SingleFunctions) if not name.startswith("_")]


def _as_type_of(path: AnyPath | int | None) -> Callable[[str], str | bytes]:
    """Return a function that turns a result into bytes if the path was given as bytes."""
    if path is None or isinstance(path, int) or isinstance(os.fspath(path), str):
        return str
    return os.fsencode


def open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Opener | None = None,
) -> Any:
    return real.open_file(
        file, mode, buffering, encoding, errors, newline, closefd, opener or _open_in_view
    )


class _FileIOType(abc.ABCMeta):
    """Makes the real `FileIO` objects, which `open` still builds, pass as the replacement's."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(real.FileIO if cls is FileIO else cls, subclass)


class FileIO(io.FileIO, metaclass=_FileIOType):
    def __init__(
        self, file: Any, mode: str = "r", closefd: bool = True, opener: Opener | None = None
    ) -> None:
        super().__init__(file, mode, closefd, opener or _open_in_view)


def _open_in_view(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)
