"""Compares and lists paths. The hook of `--tests` loads this too, so its import is relative."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from . import real

SHARED_MEMORY = "/dev/shm"
# LLVM's and Intel's OpenMP make one for each process, with its ID and its user's after this.
OPENMP_MARK = f"{SHARED_MEMORY}/__KMP_REGISTERED_LIB_"
# A folder that is over either limit counts as a data set, and is never copied.
MOST_DATA_FILES, MOST_DATA_BYTES = 2_000, 64 * 2**20


def join(directory: str, name: str) -> str:
    """`os.path.join` for the one case needed, at a fraction of its cost."""
    return "/" + name if directory == "/" else f"{directory}/{name}"


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(join(directory, ""))


def files_in(directory: str) -> Iterator[str]:
    with contextlib.suppress(OSError), real.scandir(directory) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry.path
            # Bytecode is the interpreter's writing, not the script's.
            elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                yield from files_in(entry.path)
