"""Judges each system call that changes a file or opens a connection, from outside the job.

Landlock only makes a call fail, and programs often hide or reword that error. So a seccomp filter
pauses each such call until a `Watcher` has read its path or address. Reads are never paused.
"""

import contextlib
import ctypes
import errno
import os
import re
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from buglab.execution.isolation.libc import call
from buglab.execution.isolation.paths import OPENMP_MARK, SHARED_MEMORY, is_within
from buglab.execution.isolation.plan import Plan
from buglab.execution.network.policy import (
    DNS_PORT,
    READ_BY_PYTHON,
    Policy,
    is_this_machine,
    parse_address,
    sockets_on,
)
from buglab.execution.status import Topic

DEVICES = ("/dev", "/proc")
# Where the address lies in a `sockaddr`. The family comes first, and then the port.
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
_SOCKADDR_BYTES = 24


class _Effect(Enum):
    OPEN = auto()  # the flags follow the path
    ALTER = auto()  # changes an existing file, following symlinks
    ALTER_LINK = auto()
    MAKE = auto()
    REMOVE = auto()
    REPLACE = auto()


class _Path(NamedTuple):
    effect: _Effect
    position: int  # among the call's arguments
    is_at: bool = False  # the argument before it is a folder's descriptor
    is_named: bool = True  # otherwise there is no path, and that descriptor is the file's own


_BY_DESCRIPTOR = (_Path(_Effect.ALTER_LINK, 1, True, is_named=False),)
_RENAME_AT = (_Path(_Effect.REMOVE, 1, True), _Path(_Effect.REPLACE, 3, True))
# Each call's number on x86-64 and on 64-bit Arm, and its paths.
_CALLS = {
    "open": (2, None, (_Path(_Effect.OPEN, 0),)),
    "openat": (257, 56, (_Path(_Effect.OPEN, 1, True),)),
    "creat": (85, None, (_Path(_Effect.REPLACE, 0),)),
    "truncate": (76, 45, (_Path(_Effect.ALTER, 0),)),
    "chmod": (90, None, (_Path(_Effect.ALTER, 0),)),
    "fchmodat": (268, 53, (_Path(_Effect.ALTER, 1, True),)),
    "chown": (92, None, (_Path(_Effect.ALTER, 0),)),
    "fchownat": (260, 54, (_Path(_Effect.ALTER_LINK, 1, True),)),
    "utimensat": (280, 88, (_Path(_Effect.ALTER_LINK, 1, True),)),
    "fchmod": (91, 52, _BY_DESCRIPTOR),
    "fchmodat2": (452, 452, (_Path(_Effect.ALTER_LINK, 1, True),)),
    "fchown": (93, 55, _BY_DESCRIPTOR),
    "lchown": (94, None, (_Path(_Effect.ALTER_LINK, 0),)),
    "setxattr": (188, 5, (_Path(_Effect.ALTER, 0),)),
    "lsetxattr": (189, 6, (_Path(_Effect.ALTER_LINK, 0),)),
    "fsetxattr": (190, 7, _BY_DESCRIPTOR),
    "removexattr": (197, 14, (_Path(_Effect.ALTER, 0),)),
    "lremovexattr": (198, 15, (_Path(_Effect.ALTER_LINK, 0),)),
    "fremovexattr": (199, 16, _BY_DESCRIPTOR),
    "mkdir": (83, None, (_Path(_Effect.MAKE, 0),)),
    "mkdirat": (258, 34, (_Path(_Effect.MAKE, 1, True),)),
    "mknodat": (259, 33, (_Path(_Effect.MAKE, 1, True),)),
    "link": (86, None, (_Path(_Effect.ALTER_LINK, 0), _Path(_Effect.MAKE, 1))),
    "linkat": (265, 37, (_Path(_Effect.ALTER_LINK, 1, True), _Path(_Effect.MAKE, 3, True))),
    "symlink": (88, None, (_Path(_Effect.MAKE, 1),)),
    "symlinkat": (266, 36, (_Path(_Effect.MAKE, 2, True),)),
    "rmdir": (84, None, (_Path(_Effect.REMOVE, 0),)),
    "unlink": (87, None, (_Path(_Effect.REMOVE, 0),)),
    "unlinkat": (263, 35, (_Path(_Effect.REMOVE, 1, True),)),
    "rename": (82, None, (_Path(_Effect.REMOVE, 0), _Path(_Effect.REPLACE, 1))),
    "renameat": (264, 38, _RENAME_AT),
    "renameat2": (316, 276, _RENAME_AT),
}
# For each architecture: its audit tag, and the numbers of `seccomp` and `connect`.
_MACHINES = {"x86_64": (0xC000003E, 317, 42), "aarch64": (0xC00000B7, 277, 203)}
_FIRST_KERNEL = (5, 5)  # the first that lets a paused call continue
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _PAUSE = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _IGNORE_SIGNALS = 1, 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_FLAGS, _SAME_CORE = 0x40082104, 1
_NOTICE = struct.Struct("QIIiIQ6Q")
_AT_CWD, _LONGEST_PATH, _MOST_LINKS = -100, 4096, 40
# Caches that programs can do without. A write to one is refused, but does not end the job.
_DISPENSABLE = re.compile(
    r"/(__pycache__|fontconfig|\.(cache|config)/matplotlib)(/|$)|/\.git/(.*/)?index\.lock$"
)


@dataclass(frozen=True)
class Limits:
    plan: Plan
    covered: dict[str, str]  # each folder under an overlay, and the folder that takes its writes
    own_files_only: bool


def install_filter() -> int | None:
    """Filter this process and all that it starts. Returns a `Watcher`'s descriptor, or None."""
    system = os.uname()
    version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.machine not in _MACHINES or version < _FIRST_KERNEL:
        return None
    tag, seccomp, connect = _MACHINES[system.machine]
    allow, pause = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _PAUSE)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, tag), allow, (_LOAD, 0, 0, 0)]
    steps += [(_IF_EQUAL, 0, 1, connect), pause]
    for number, (first, *_) in _calls_here().items():
        body = [pause]
        if first.effect is _Effect.OPEN:
            flags = (_LOAD, 0, 0, 16 + 8 * (first.position + 1))
            body = [flags, (_IF_ANY_BIT, 0, 1, _WRITING), pause, allow]
        steps += [(_IF_EQUAL, 0, len(body), number), *body]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in (*steps, allow)))
    program = struct.pack("HP", len(steps) + 1, ctypes.addressof(code))
    for newer in (_IGNORE_SIGNALS, 0):
        with contextlib.suppress(OSError):  # a process can have only one watcher
            options = _NEW_LISTENER | _KEEP_SPECULATION | newer
            return call("syscall", seccomp, _SET_FILTER, options, program)
    return None


def _calls_here() -> dict[int, tuple[_Path, ...]]:
    is_arm = os.uname().machine == "aarch64"
    numbered = ((arm if is_arm else intel, paths) for intel, arm, paths in _CALLS.values())
    return {number: paths for number, paths in numbered if number is not None}


class Watcher:
    def __init__(self, listener: int, limits: Limits) -> None:
        self.listener, self._limits, self._calls = listener, limits, _calls_here()
        self._policy = Policy(limits.plan.folder)
        self._view = f"{limits.plan.area}/files"  # holds what only the view shows, by absolute path
        self._made_in_memory: set[str] = set()
        with contextlib.suppress(OSError):  # from Linux 6.6, a busy machine answers much sooner
            call("ioctl", listener, _SET_FLAGS, _SAME_CORE)

    def answer(self) -> bool:
        """Answer one paused call. Returns True if it was a refused write that must end the job."""
        notice = ctypes.create_string_buffer(_NOTICE.size)
        try:
            call("ioctl", self.listener, _RECEIVE, notice)
        except OSError:
            return False  # its process has been killed
        identity, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice.raw)
        if number in self._calls:
            refused = next(self._refused(f"/proc/{pid}", self._calls[number], arguments), None)
            error = 0 if refused is None else errno.EACCES
        else:
            refused, error = None, self._connection_error(f"/proc/{pid}", *arguments[:2])
        is_fatal = refused is not None and not _DISPENSABLE.search(refused)
        if is_fatal:
            with contextlib.suppress(OSError):
                self._policy.status.add(Topic.REFUSED_WRITE, refused)
        reply = struct.pack("QqiI", identity, 0, -error, 0 if error else _CONTINUE)
        with contextlib.suppress(OSError):
            call("ioctl", self.listener, _SEND, reply)
        return is_fatal

    def _connection_error(self, process: str, descriptor: int, address: int) -> int:
        try:
            sockaddr = _read_memory(process, address, _SOCKADDR_BYTES)
            return _judge_connection(process, descriptor, sockaddr, self._policy)
        except PermissionError:  # the program has made itself unreadable
            return (
                0 if self._policy.may_connect("a program", "an unknown host", 0) else errno.EACCES
            )
        except (OSError, OverflowError, ValueError, struct.error):
            return 0  # its process has ended, or its arguments are wrong and the call will fail

    def _refused(
        self, process: str, paths: tuple[_Path, ...], arguments: list[int]
    ) -> Iterator[str]:
        for effect, position, is_at, is_named in paths:
            with contextlib.suppress(OSError, OverflowError):  # then the kernel decides alone
                # `futimens` is `utimensat` with a null path.
                address = arguments[position] if is_named else 0
                given = _read_memory(process, address, _LONGEST_PATH) if address else b""
                name = os.fsdecode(given.partition(b"\0")[0])
                if not name.startswith("/"):
                    at = ctypes.c_int(arguments[position - 1]).value if is_at else _AT_CWD
                    start = os.readlink(f"{process}/cwd" if at == _AT_CWD else f"{process}/fd/{at}")
                    name = f"{start}/{name}"
                root = f"{process}/root"
                path = _resolve(root, name, follow=effect in (_Effect.OPEN, _Effect.ALTER))
                if not address and (not is_at or os.path.dirname(path) == SHARED_MEMORY):
                    continue  # the call will fail, or a driver is setting up its shared memory
                if effect is _Effect.OPEN:
                    flags = arguments[position + 1]
                    effect = _Effect.REPLACE if flags & os.O_CREAT else _Effect.ALTER
                    if _opens_shared_memory(root, path, flags):
                        continue
                if not self._is_allowed(root, path, effect) and self._would_work(
                    root, path, effect
                ):
                    yield path

    def _is_allowed(self, root: str, path: str, effect: _Effect) -> bool:
        limits = self._limits
        if any(is_within(path, folder) for folder in limits.plan.writable):
            return True
        top = next((folder for folder in limits.covered if is_within(path, folder)), None)
        if top is None and is_within(path, SHARED_MEMORY):
            # OpenMP tries forever to remove a mark that an earlier process of its ID has left.
            return path.startswith(OPENMP_MARK) or self._is_jobs_own_memory(root, path)
        if top is None and any(is_within(path, folder) for folder in DEVICES):
            return True
        if top is None or not limits.own_files_only:
            return top is not None
        path = os.path.dirname(path) if effect is _Effect.REMOVE else path
        while len(path) > len(top):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(root + path)
                if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                    return False
            path = os.path.dirname(path)
        return True

    def _is_jobs_own_memory(self, root: str, path: str) -> bool:
        """Whether the job created this in /dev/shm, which native code may do without an overlay."""
        top = "/".join(path.split("/")[:4])
        if not os.path.lexists(root + top) and not os.path.lexists(self._view + top):
            self._made_in_memory.add(top)
        return top in self._made_in_memory

    def _would_work(self, root: str, path: str, effect: _Effect) -> bool:
        """Whether a plain run could make this change. If not, the error is the script's own."""
        folder = os.path.dirname(path)
        if os.path.lexists(root + path):
            changed = folder if effect is _Effect.REMOVE else path
            is_own = effect is not _Effect.REMOVE and os.lstat(root + path).st_uid == os.geteuid()
            return effect is not _Effect.MAKE and (is_own or os.access(root + changed, os.W_OK))
        if effect in (_Effect.MAKE, _Effect.REPLACE):
            return os.access(root + folder, os.W_OK) or os.path.isdir(self._view + folder)
        return os.path.exists(self._view + path)


def _opens_shared_memory(root: str, path: str, flags: int) -> bool:
    """Whether this is `shm_open` or `sem_open` on what another program shares, such as a driver."""
    by_libc = os.path.dirname(path) == SHARED_MEMORY and flags & os.O_NOFOLLOW
    return bool(by_libc) and not flags & os.O_TRUNC and os.path.exists(root + path)


def _read_memory(process: str, address: int, size: int) -> bytes:
    memory = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _resolve(root: str, name: str, *, follow: bool) -> str:
    """Resolve a path as `os.path.realpath` would in the process that has this root folder."""
    path, waiting, links = "", name.rstrip("/").split("/")[::-1], 0
    while waiting and path != "/proc":  # its links would lead elsewhere in this process
        part = waiting.pop()
        if part == "..":
            path = path.rpartition("/")[0]
        elif part not in ("", "."):
            candidate = f"{path}/{part}"
            if (waiting or follow) and links < _MOST_LINKS and os.path.islink(root + candidate):
                target, links = os.readlink(root + candidate), links + 1
                waiting += target.split("/")[::-1]
                candidate = "" if target.startswith("/") else path
            path = candidate
    return path or "/"


def _judge_connection(process: str, descriptor: int, sockaddr: bytes, policy: Policy) -> int:
    """The `errno` with which a `connect` must fail, or 0. `process` is its folder in /proc."""
    (family,), (port,) = struct.unpack_from("H", sockaddr), struct.unpack_from("!H", sockaddr, 2)
    if (
        family not in _ADDRESS_BYTES
        or port == DNS_PORT
        or not _is_unreadable_tcp(process, descriptor)
    ):
        return 0
    host = str(parse_address(socket.inet_ntop(family, sockaddr[_ADDRESS_BYTES[family]])))
    if policy.may_change(host, port):
        return 0
    if is_this_machine(host) and not sockets_on(host, port):
        # Nothing listens there yet. The job's own server may be starting, and the client will
        # retry.
        return errno.ECONNREFUSED if policy.status.has(Topic.TRAINING) else 0
    program = os.path.basename(os.readlink(f"{process}/exe"))
    sender = "native code" if program.startswith("python") else program
    return 0 if policy.may_connect(sender, host, port) else errno.EACCES


def _is_unreadable_tcp(process: str, descriptor: int) -> bool:
    """Whether this is TCP that the Python guard does not check. DNS look-ups connect over UDP."""
    protocol = os.getxattr(f"{process}/fd/{descriptor}", "system.sockprotoname")
    flags = Path(f"{process}/fdinfo/{descriptor}").read_bytes().partition(b"flags:")[2].split()[0]
    return b"TCP" in protocol and not int(flags, 8) & READ_BY_PYTHON
