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

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.imports import when_imported
from buglab.probe.shards import shard_of
from buglab.trace.ranks import Access, FileAccess

_MOST_FROM_ONE_PLACE = 200
_DEVICES = ("/dev/", "/proc/", "/sys/")


class FileObserver:
    def __init__(self, context: Context) -> None:
        self._recorder = recorder = context.recorder
        self._parameters = context.parameters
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

    def _saved(self, obj: object = None, f: object = None, *args: Any, **kwargs: Any) -> None:
        if event := self._note(Access.WRITE, kwargs.get("filename", f)):
            saved = tensors.tensors_in(obj, depth=6, distributed=True)
            shards = (shard_of(each) for each in saved)
            live = self._parameters.among().members
            aliases = (each.follow() for each in live if each.shard and not each.shard.is_whole)
            memory = {alias.data_ptr() for alias in aliases if alias is not None}
            event.holds_shard = any(each and not each.is_whole for each in shards) or bool(
                memory and any(tensors.local(each).data_ptr() in memory for each in saved)
            )

    def _loaded(self, f: object = None, *args: Any, **kwargs: Any) -> None:
        self._note(Access.LOAD, kwargs.get("filename", f))

    def _note(self, access: Access, file: object) -> FileAccess | None:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path, stack = os.path.abspath(os.fsdecode(file)), self._recorder.stacks.current()
        # Libraries keep caches and locks in hidden folders, and guard those themselves.
        is_librarys = _is_hidden(path) and not self._recorder.called_by_user()
        self._calls[id(stack)] += 1
        if (
            is_librarys
            or path.startswith(_DEVICES)
            or self._calls[id(stack)] > _MOST_FROM_ONE_PLACE
        ):
            return None
        name, digest = os.path.basename(path), xxh3_64_intdigest(os.fsencode(path))
        return (
            self._recorder.emit(FileAccess, access=access, name=name, path=digest)
            if stack
            else None
        )


def _is_hidden(path: str) -> bool:
    return any(
        part.startswith(".") and part != ".." for part in PurePath(os.path.relpath(path)).parts
    )
