"""What `os.scandir` returns under the overlay. The real entries cannot be given another path."""

import os
from collections.abc import Callable, Iterable
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, Self


class Entry:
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
