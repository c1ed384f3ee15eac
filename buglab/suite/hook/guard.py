"""Keeping a test's writes from the user's files: through a link, or by an absolute path.

Without overlays the kernel could only refuse a write through a link, and some kernels do nothing.
"""

from __future__ import annotations

import _thread
import errno
import os

from .places import Places, is_under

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


class Guard:
    def __init__(self, places: Places, refusals: str) -> None:
        self._places, self._refusals = places, refusals
        self._busy: set[int] = set()
        self._lock = _thread.RLock()
        self.is_on = True
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]

    def hear(self, event: str, args: tuple[object, ...]) -> None:
        if event == "open":
            if isinstance(flags := args[2], int) and flags & _WRITING:
                self.before_writing(args[0], keep_contents=not flags & os.O_TRUNC)
        elif event in _OF_CONTENTS:
            self.before_writing(args[0], keep_contents=True)
        elif event == "shutil.rmtree":  # which goes on by descriptors, and refuses a link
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
            if is_under(changed, self._places.tree):
                with self._lock:
                    self._places.make_private(changed, keep_contents)
            if self._places.is_original(os.path.realpath(changed)):
                self._refuse(name)
        finally:
            self._busy.discard(thread)

    def _refuse(self, name: str) -> None:
        with open(self._refusals, "ab") as log:
            log.write(os.fsencode(name) + b"\n")
        reason = "buglab keeps the tests from changing your project; use a relative path"
        raise PermissionError(errno.EACCES, reason, name)
