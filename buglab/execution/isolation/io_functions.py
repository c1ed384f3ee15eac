"""Stand-ins for `open` and `io.FileIO`.

Both only supply an opener, so the file object is an ordinary one whose name is the script's path.
"""

import abc
import io
import os
from collections.abc import Callable
from typing import Any

from buglab.execution.isolation import real

Opener = Callable[[Any, int], int]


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


class _StandsForFileIO(abc.ABCMeta):
    """`open` still builds the real class, whose objects must go on counting as `io.FileIO`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(real.FileIO if cls is FileIO else cls, subclass)


class FileIO(io.FileIO, metaclass=_StandsForFileIO):
    def __init__(
        self, file: Any, mode: str = "r", closefd: bool = True, opener: Opener | None = None
    ) -> None:
        super().__init__(file, mode, closefd, opener or _open_in_view)


def _open_in_view(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)
