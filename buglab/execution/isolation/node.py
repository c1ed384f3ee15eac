"""One name in the script's view of the file system."""

import os
from stat import S_ISDIR, S_ISLNK
from typing import NamedTuple


class Node(NamedTuple):
    path: str
    """The absolute path that the script believes, with no symlink among its directories."""
    private: str
    """Where the job's own version is, or would go."""
    mode: int = 0
    """As in `st_mode`; 0 when nothing has this name."""
    owned: bool = False
    """Whether the job's own version exists."""
    original: str | None = None
    """The user's file shown here. For an owned directory, the one whose files show through."""
    direct: bool = False
    """Whether it passes straight through, so that `private` is `path`."""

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


def join(directory: str, name: str) -> str:
    """`os.path.join` for the one case needed, at a fraction of its cost."""
    return "/" + name if directory == "/" else f"{directory}/{name}"


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(join(directory, ""))


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
