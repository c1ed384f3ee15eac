"""The files that the script writes, renames, deletes and loads."""

import builtins
import io
import os
import shutil
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.recorder import MUTED, Observation
from buglab.probe.tensors import shard_of
from buglab.trace.model import Write
from buglab.trace.ranks import Access, FileAccess

_PATHS = (str, bytes, os.PathLike)
_MOST_FROM_ONE_SITE = 200
_DEVICES = ("/dev/", "/proc/", "/sys/")


class FileWriteObserver:
    """For `diff`: when and where each file is written, and the moment before one is deleted."""

    def __init__(self, context: Context) -> None:
        self._context, self._recorder = context, context.recorder
        self.writes: dict[str, Write] = {}  # by real path
        self.before_deleting: Callable[[str], None] = lambda path: None
        self._open: list[tuple[weakref.ref[Any], Write]] = []
        patch = context.recorder.patch
        patch(builtins, "open", self._opened)
        patch(io, "open", self._opened)
        for name in ("rename", "replace"):
            patch(os, name, self._renamed)
        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patch(owner, name, self._deleting)
        context.before_save.append(self._saved)
        context.after_each_update.append(self._updated)

    def _opened(self, file: object, mode: str = "r", *args: Any, **kw: Any) -> Observation | None:
        is_writing = isinstance(file, _PATHS) and mode.strip("rbt")
        return self._opened_to_write(file, mode) if is_writing else None

    def _opened_to_write(self, file: object, mode: str) -> Observation:
        handle = yield None
        write = self._record(file, appends="a" in mode)
        self._open.append((weakref.ref(handle), write))

    def _saved(self, obj: object, file: object) -> None:
        if isinstance(file, _PATHS):
            self._record(file)

    def _updated(self, step: int) -> None:
        """Treat a file that stays open through an update as a log."""
        for reference, write in self._open:
            write.is_log |= not getattr(reference(), "closed", True)
        self._open.clear()

    def _record(self, file: Any, *, appends: bool = False) -> Write:
        self._context.updates.notice_hand_updates()
        path, step = os.path.realpath(os.fsdecode(file)), self._recorder.step
        earlier, frames = self.writes.pop(path, None), self._recorder.library_frames()
        is_log = any(frame.f_globals.get("__name__") == "logging" for frame in frames)
        is_log |= appends and earlier is not None and (earlier.is_log or earlier.step < step)
        stack = self._recorder.stacks.current()
        is_named = bool(stack) and (not frames or _was_given(frames[-1], os.path.basename(path)))
        write = self.writes[path] = Write(step, stack, is_named, is_log, appends)
        return write

    def _renamed(self, src: Any, dst: Any, **descriptors: Any) -> Observation:
        source, target = (os.path.realpath(os.fsdecode(path)) for path in (src, dst))
        yield MUTED
        if os.path.isdir(target):
            for path in [path for path in self.writes if path.startswith(source + os.sep)]:
                self.writes[target + path.removeprefix(source)] = self.writes.pop(path)
        elif (write := self.writes.pop(source, None)) is not None:
            self.writes[target] = replace(write, is_named=self._record(target).is_named)

    def _deleting(self, path: Any, *args: Any, **kwargs: Any) -> Observation:
        if kwargs.get("dir_fd") is None and not os.path.islink(path):
            self.before_deleting(os.path.realpath(os.fsdecode(path)))
        yield MUTED


def _was_given(frame: FrameType, name: str) -> bool:
    """Whether the script passed this file's name to the library's function, as to `np.save`."""
    values = list(frame.f_locals.values())
    for value in [value for value in values if type(value) in (tuple, dict)]:
        values += value.values() if isinstance(value, dict) else value
    given = (os.path.basename(os.fsdecode(v)) for v in values if isinstance(v, str | os.PathLike))
    return name in given


class FileObserver:
    """For a job of several ranks: the files that this rank writes, and the checkpoints it loads."""

    def __init__(self, context: Context) -> None:
        self._recorder = recorder = context.recorder
        self._parameters = context.parameters
        self._calls = Counter[int]()
        recorder.patch(builtins, "open", self._opened)
        recorder.patch(io, "open", self._opened)
        recorder.patch(os, "rename", self._renamed)
        recorder.patch(os, "replace", self._renamed)
        recorder.patch(torch, "load", self._loaded)
        recorder.patch_on_import("safetensors.torch", "load_file", self._loaded)
        context.before_save.append(self._saved)

    def _opened(self, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if "w" in mode or "a" in mode:
            self._note(Access.WRITE if "w" in mode else Access.APPEND, file)

    def _saved(self, obj: object, file: object) -> None:
        if event := self._note(Access.WRITE, file):
            saved = tensors.tensors_in(obj, depth=6, distributed=True)
            shards = (shard_of(each) for each in saved)
            live = self._parameters.among().members
            aliases = (each.follow() for each in live if each.shard and not each.shard.is_whole)
            memory = {alias.data_ptr() for alias in aliases if alias is not None}
            event.holds_shard = any(each and not each.is_whole for each in shards) or bool(
                memory and any(tensors.local(each).data_ptr() in memory for each in saved)
            )

    def _renamed(self, src: Any, dst: Any, **descriptors: Any) -> Observation:
        yield MUTED
        for path in (dst, *Path(os.fsdecode(dst)).rglob("*")):
            self._note(Access.RENAME, path)

    def _loaded(self, f: object = None, *args: Any, **kwargs: Any) -> None:
        self._note(Access.LOAD, kwargs.get("filename", f))

    def _note(self, access: Access, file: object) -> FileAccess | None:
        if not isinstance(file, _PATHS):
            return None
        path, stack = os.path.abspath(os.fsdecode(file)), self._recorder.stacks.current()
        # Libraries keep caches and locks in hidden folders, and guard those themselves.
        is_library_file = _is_hidden(path) and not self._recorder.called_by_user()
        self._calls[id(stack)] += 1
        is_repeated = self._calls[id(stack)] > _MOST_FROM_ONE_SITE
        if is_library_file or is_repeated or path.startswith(_DEVICES) or not stack:
            return None
        name, digest = os.path.basename(path), xxh3_64_intdigest(os.fsencode(path))
        return self._recorder.emit(FileAccess, access=access, name=name, path=digest)


def _is_hidden(path: str) -> bool:
    return any(
        part.startswith(".") and part != ".." for part in PurePath(os.path.relpath(path)).parts
    )
