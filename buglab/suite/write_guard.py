"""Keeps tests that run in a copy of the project from changing the user's own files.

The copy holds each file under its own absolute path, and has links in place of large data. A write
through such a link would reach the original, or be refused by Landlock. So the link is first
replaced with a private file. `hook` loads this module into each Python process of the tests.
"""

from __future__ import annotations

import _thread
import errno
import os
import shutil

from ..execution.isolation.paths import is_within
from ..execution.status import Status, Topic

_PATHS = (str, bytes, os.PathLike)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events, with the positions of each path and of the descriptor that it is relative to.
_OF_NAMES = {
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
}
_OF_CONTENTS = ("os.truncate", "os.chmod", "os.utime")
EVENTS = frozenset({"open", "shutil.rmtree", *_OF_NAMES, *_OF_CONTENTS})


class CopyPaths:
    """Says where the user's files are in the copy."""

    def __init__(
        self, tree: str, copied: list[str], shared: list[str], writable: list[str]
    ) -> None:
        self.tree, self._writable = tree, writable
        self._copied, self._shared = copied, [*shared, *writable, os.path.dirname(tree)]

    def is_original(self, real: str) -> bool:
        """Whether this is one of the user's files that the copy has. A venv's files are not."""
        holders = [f for f in (*self._copied, *self._shared) if is_within(real, f)]
        return bool(holders) and max(holders, key=len) in self._copied

    def in_copy(self, path: str) -> str:
        """The path in the copy if this names one of the user's files, or else the same path."""
        try:
            real = os.path.realpath(path)
        except (OSError, ValueError):
            return path
        return self.tree + real if self.is_original(real) else path

    def make_private(self, path: str, keep_contents: bool = False) -> None:
        """Replace each link out of the copy on the way to `path`, so that it can be written."""
        current = self.tree
        for part in path[len(self.tree) + 1 :].split(os.sep):
            current = os.path.join(current, part)
            if not os.path.islink(current):
                continue
            real = os.path.realpath(current)
            if is_within(real, self.tree) or not self._leads_to_original(current):
                current = real
            elif os.path.isdir(real):
                names = os.listdir(real)
                os.unlink(current)
                os.mkdir(current)
                for name in names:
                    os.symlink(os.path.join(real, name), os.path.join(current, name))
            elif os.path.isfile(real) or not os.path.exists(real):
                os.unlink(current)
                if keep_contents and os.path.exists(real):
                    shutil.copy2(real, current)

    def _leads_to_original(self, link: str) -> bool:
        # A link that a test has made, to its temporary folder say, must keep its meaning.
        kept, real = (os.path.dirname(self.tree), *self._writable), os.path.realpath(link)
        return is_within(link, self.tree) and not any(is_within(real, current) for current in kept)


class WriteGuard:
    def __init__(self, paths: CopyPaths, status: Status) -> None:
        self._paths, self._status = paths, status
        self._busy: set[int] = set()
        self.is_on = True
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = _thread.RLock()

    def audit(self, event: str, args: tuple[object, ...]) -> None:
        if event == "open":
            if isinstance(flags := args[2], int) and flags & _WRITING:
                self.before_writing(args[0], keep_contents=not flags & os.O_TRUNC)
        elif event in _OF_CONTENTS:
            self.before_writing(args[0], keep_contents=True)
        elif event == "shutil.rmtree":  # it continues by descriptors, and refuses a symlink
            self._before(args[0], follow=True)
        elif event != "os.mkdir" or not os.path.lexists(args[0]):  # type: ignore[arg-type]
            for path, descriptor in _OF_NAMES[event]:
                if args[descriptor] in (None, -1):
                    self._before(args[path], follow=False)

    def before_writing(self, path: object, keep_contents: bool = False) -> None:
        self._before(path, follow=True, keep_contents=keep_contents)

    def _before(self, path: object, follow: bool, keep_contents: bool = False) -> None:
        thread = _thread.get_ident()
        if not self.is_on or thread in self._busy or not isinstance(path, _PATHS):
            return
        self._busy.add(thread)
        try:
            name = os.path.abspath(os.fsdecode(path))
            changed = name if follow else os.path.dirname(name)
            if is_within(changed, self._paths.tree):
                with self._lock:
                    self._paths.make_private(changed, keep_contents)
            if self._paths.is_original(os.path.realpath(changed)):
                self._refuse(name)
        finally:
            self._busy.discard(thread)

    def _refuse(self, name: str) -> None:
        self._status.add(Topic.REFUSED_WRITE, name)
        reason = "buglab keeps the tests from changing your project; use a relative path"
        raise PermissionError(errno.EACCES, reason, name)
