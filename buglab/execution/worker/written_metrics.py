"""The metrics that a script leaves in text files, or that a function returns."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from buglab.execution.isolation import real as unredirected
from buglab.trace.events import Checkpoint, SavedArray
from buglab.trace.model import Trace

_TEXT_SUFFIXES = (".csv", ".json", ".jsonl", ".log", ".md", ".tsv", ".txt", ".yaml", ".yml")
_MAX_FILES = 16
_MAX_BYTES = 128 * 1024
_MAX_UNREAD_FILES = 64
_TENSORBOARD_SIGNATURE = b"brain.Event:"


def text_files(written: Mapping[str, str], beneath: str) -> dict[str, str]:
    """The text that the script wrote, by base name: run folders often hold a timestamp."""
    found: dict[str, str] = {}
    for script_path, private_path in written.items():
        if len(found) < _MAX_FILES and script_path.lower().endswith(_TEXT_SUFFIXES):
            text = _new_text(beneath + script_path, private_path)
            if text is not None:
                name = os.path.basename(script_path)
                found[name] = found.get(name, "") + text
    return found


def early_lines(early: Mapping[str, str], final: Mapping[str, str]) -> dict[str, int]:
    """How many lines at the start of each file are as they were before the model first ran."""
    return {
        name: len(text.splitlines()) if final[name] == text else text.count("\n")
        for name, text in early.items()
        if text and final.get(name, "").startswith(text)
    }


def unread_files(
    written: Mapping[str, str], folders: Sequence[Path], trace: Trace
) -> dict[str, int]:
    """Digests, by base name, of the files under `folders` whose contents the trace lacks."""
    held = {event.name for event in trace.events if isinstance(event, Checkpoint | SavedArray)}
    held |= {name for name, text in trace.files.items() if len(text.encode()) < _MAX_BYTES}
    digests: dict[str, int] = {}
    for script_path, private_path in written.items():
        name, is_inside = os.path.basename(script_path), Path(script_path).is_relative_to
        if name in held or len(digests) >= _MAX_UNREAD_FILES or not any(map(is_inside, folders)):
            continue
        with contextlib.suppress(OSError), unredirected.FileIO(private_path) as file:
            digest = xxh3_64(start := file.read(64))
            if _TENSORBOARD_SIGNATURE not in start:
                while chunk := file.read(2**20):
                    digest.update(chunk)
                digests[name] = (digests.get(name, 0) + digest.intdigest()) % 2**64
    return digests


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
