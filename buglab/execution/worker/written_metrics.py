"""The metrics that a script leaves in text files, or that a function returns."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from buglab.execution.isolation import real as unredirected

RETURNED = "<returned>"
_TEXT_SUFFIXES = (".csv", ".json", ".jsonl", ".log", ".md", ".tsv", ".txt", ".yaml", ".yml")
_MOST_FILES = 16
_MOST_BYTES = 128 * 1024


def text_files(written: Mapping[str, str]) -> dict[str, str]:
    """By base name, because run folders are often named after the time."""
    found: dict[str, str] = {}
    for believed, real in written.items():
        if len(found) < _MOST_FILES and believed.lower().endswith(_TEXT_SUFFIXES):
            text = _new_text(believed, real)
            if text is not None:
                name = os.path.basename(believed)
                found[name] = found.get(name, "") + text
    return found


def returned_text(value: object) -> str:
    return "\n".join(line for _, line in zip(range(1000), _numbers(value, "result"), strict=False))


def _new_text(believed: str, real: str) -> str | None:
    """What an earlier run left in a file that this one appended to is not this run's result."""
    try:
        with unredirected.FileIO(real) as file:
            start = 0
            if unredirected.access(believed, os.R_OK):
                with unredirected.FileIO(believed) as original:
                    start = _shared_start(original, file)
            file.seek(start)
            return bytes(file.read(_MOST_BYTES) or b"").decode(errors="replace")
    except OSError:
        return None


def _shared_start(original: Any, copy: Any) -> int:
    size = os.fstat(original.fileno()).st_size
    if size >= os.fstat(copy.fileno()).st_size:
        return 0
    while chunk := original.read(2**20):
        if copy.read(len(chunk)) != chunk:
            return 0
    return size


def _numbers(value: Any, path: str) -> Iterator[str]:
    if hasattr(value, "tolist") and len(getattr(value, "shape", ())) <= 1:
        value = value.tolist()
    if isinstance(value, int | float):
        # Six digits, like a metric that a person would print.
        yield f"{path} = {value:.6g}"
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _numbers(item, f"{path}[{index}]")
