"""The metrics that a script leaves in text files, or that a function returns."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from buglab.execution.isolation import real as unredirected

RETURNED = "<returned>"
_TEXT_SUFFIXES = (".csv", ".json", ".jsonl", ".log", ".md", ".tsv", ".txt", ".yaml", ".yml")
_MAX_FILES = 16
_MAX_BYTES = 128 * 1024


def text_files(written: Mapping[str, str]) -> dict[str, str]:
    """The text that the script wrote, by base name: run folders often hold a timestamp."""
    found: dict[str, str] = {}
    for script_path, private_path in written.items():
        if len(found) < _MAX_FILES and script_path.lower().endswith(_TEXT_SUFFIXES):
            text = _new_text(script_path, private_path)
            if text is not None:
                name = os.path.basename(script_path)
                found[name] = found.get(name, "") + text
    return found


def returned_text(value: object) -> str:
    return "\n".join(line for _, line in zip(range(1000), _numbers(value, "result"), strict=False))


def _new_text(script_path: str, private_path: str) -> str | None:
    """A written file's text, less what it held before if the script appended to it."""
    try:
        with unredirected.FileIO(private_path) as file:
            start = 0
            if unredirected.access(script_path, os.R_OK):
                with unredirected.FileIO(script_path) as original:
                    start = _appended_at(original, file)
            file.seek(start)
            return bytes(file.read(_MAX_BYTES) or b"").decode(errors="replace")
    except OSError:
        return None


def _appended_at(original: Any, copy: Any) -> int:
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
