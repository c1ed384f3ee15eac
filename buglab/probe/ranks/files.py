"""The files that a rank writes, and the checkpoints that it loads."""

import builtins
import io
import os
import sys
from collections import Counter
from pathlib import PurePath
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from buglab.probe.context import Context
from buglab.probe.imports import when_imported
from buglab.trace.ranks import Access, FileAccess

_MOST_FROM_ONE_PLACE = 200


class FileObserver:
    def __init__(self, context: Context) -> None:
        self._recorder = recorder = context.recorder
        self._calls = Counter[int]()
        recorder.patch(builtins, "open", self._opened)
        recorder.patch(io, "open", self._opened)
        recorder.patch(torch, "save", self._saved)
        recorder.patch(torch, "load", self._loaded)
        when_imported("safetensors.torch", self._watch_safetensors)

    def _watch_safetensors(self) -> None:
        module = sys.modules["safetensors.torch"]
        self._recorder.patch(module, "save_file", self._saved)
        self._recorder.patch(module, "load_file", self._loaded)

    def _opened(self, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if "w" in mode or "a" in mode:
            self._note(Access.WRITE if "w" in mode else Access.APPEND, file)

    def _saved(self, _: object = None, f: object = None, *args: Any, **kwargs: Any) -> None:
        self._note(Access.WRITE, kwargs.get("filename", f))

    def _loaded(self, f: object = None, *args: Any, **kwargs: Any) -> None:
        self._note(Access.LOAD, kwargs.get("filename", f))

    def _note(self, access: Access, file: object) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path, stack = os.path.abspath(os.fsdecode(file)), self._recorder.stacks.current()
        # Libraries keep caches and locks in hidden folders, and guard those themselves.
        is_librarys = _is_hidden(path) and not self._recorder.called_by_user()
        if not stack or is_librarys or path.startswith(("/dev/", "/proc/", "/sys/")):
            return
        self._calls[id(stack)] += 1
        if self._calls[id(stack)] <= _MOST_FROM_ONE_PLACE:
            digest = xxh3_64_intdigest(os.fsencode(path))
            self._recorder.emit(FileAccess, access=access, name=os.path.basename(path), path=digest)


def _is_hidden(path: str) -> bool:
    return any(
        part.startswith(".") and part != ".." for part in PurePath(os.path.relpath(path)).parts
    )
