"""Confines a new process with what the kernel offers: overlays, Landlock and a seccomp filter.

Overlays make writes private, in a mount namespace that only the job sees. Landlock refuses the
writes that no overlay takes. The filter lets the parent process name each one that is refused.
"""

import contextlib
import errno
import glob
import os
import pickle
import re
import select
import socket
import stat
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buglab.execution.isolation import seccomp
from buglab.execution.isolation.libc import call
from buglab.execution.isolation.paths import SHARED_MEMORY, is_within
from buglab.execution.isolation.plan import CannotMount, Plan
from buglab.execution.status import Status, Topic

_NO_NEW_PRIVILEGES = 38
_IN_MEMORY = (SHARED_MEMORY, "/dev/mqueue", "/dev/hugepages")
_LONGEST_MESSAGE = 2**17
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_CAPABILITIES_VERSION = 0x20080522
# Each overlay costs time, and scripts seldom write here.
_SYSTEM = (
    *("/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/lost+found", "/proc"),
    *("/run", "/sbin", "/snap", "/sys", "/usr", "/var"),
)
# Only these file systems are local. Even listing another kind may wait for a server.
_LOCAL_KINDS = (b"ext4", b"xfs", b"btrfs", b"zfs", b"f2fs", b"tmpfs", b"overlay")
_MOST_OVERLAYS = 24
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_NAMES = sum(1 << bit for bit in range(4, 14))  # remove, make, and move between folders
_VERSION_WITH_MOVES, _VERSION_WITH_TRUNCATE = 2, 3


@dataclass(frozen=True)
class Confinement:
    covered: dict[str, str] = field(default_factory=dict)  # as in `seccomp.Limits`
    has_landlock: bool = False
    is_watched: bool = False

    @property
    def notes(self) -> list[str]:
        notes = []
        if not self.covered and not self.has_landlock:
            notes.append(
                "neither an overlay nor Landlock was available, so subprocesses and native code "
                "may have changed real files"
            )
        elif not self.covered and not self.is_watched:
            notes.append("seccomp was not available, so a blocked write may have gone unreported")
        if not self.is_watched:
            notes.append(
                "connections could be guarded only in Python, so other programs and native code "
                "may have changed other hosts"
            )
        return notes


class Confiner:
    """Create it before forking. Each child calls `confine`, and the parent keeps calling `wait`."""

    def __init__(self, on_refusal: Callable[[int], None]) -> None:
        """`on_refusal` gets the pid of a child once one of its writes has been refused."""
        self._on_refusal = on_refusal
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self._watchers: dict[int, tuple[int, seccomp.Watcher]] = {}

    def confine(self, plan: Plan, root: int) -> Confinement:
        """Confine this process and all that it starts, permanently. It must have one thread.

        `root` is the process that adopts the job's orphans: this one, or its parent.
        """
        status = Status(plan.folder)
        status.add(Topic.ALLOWED, [plan.reachable, root])
        confinement = self._confine(plan)
        for note in confinement.notes:
            status.add(Topic.NOTE, note)
        return confinement

    def _confine(self, plan: Plan) -> Confinement:
        for inherited in self._watchers:
            os.close(inherited)
        with self._inbox, self._outbox:
            if not plan.use_kernel:
                return Confinement()
            try:
                covered, own_files_only = (
                    _mount_overlays(plan) if plan.use_overlays else ({}, False)
                )
            except OSError as error:
                raise CannotMount from error
            call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
            allowed = (*covered, *plan.writable, *_IN_MEMORY)
            has_landlock = _restrict_writes(allowed, seccomp.DEVICES)
            if (listener := seccomp.install_filter()) is not None:
                limits = seccomp.Limits(plan, covered, own_files_only)
                socket.send_fds(self._outbox, [pickle.dumps((os.getpid(), limits))], [listener])
                os.close(listener)
            return Confinement(covered, has_landlock, listener is not None)

    def wait(self, descriptors: Sequence[int]) -> list[int]:
        """Answer the children's paused calls until one of these is readable. Returns those."""
        while True:
            poll = select.poll()
            for descriptor in (*descriptors, self._inbox.fileno(), *self._watchers):
                poll.register(descriptor, select.POLLIN)
            events = dict(poll.poll())
            for listener in events.keys() & self._watchers.keys():
                pid, watcher = self._watchers[listener]
                if not events[listener] & select.POLLIN:  # all its processes have ended
                    del self._watchers[listener]
                    os.close(listener)
                elif watcher.answer():
                    self._on_refusal(pid)
            if self._inbox.fileno() in events:
                message, (listener,), _, _ = socket.recv_fds(self._inbox, _LONGEST_MESSAGE, 1)
                pid, limits = pickle.loads(message)
                self._watchers[listener] = pid, seccomp.Watcher(listener, limits)
            if ready := [descriptor for descriptor in descriptors if descriptor in events]:
                return ready


def write_under_overlays(files: Mapping[str, bytes], plan: Plan, confinement: Confinement) -> None:
    """Replace files privately, and drop their bytecode. Raises unless an overlay covers each."""
    for name, data in files.items():
        path, bytecode = Path(name).resolve(), Path(name).with_name("__pycache__").resolve()
        for each in map(str, (path, bytecode)):
            is_covered = any(is_within(each, root) for root in confinement.covered)
            if not is_covered or any(is_within(each, folder) for folder in plan.writable):
                raise CannotMount
        try:
            mode = path.stat().st_mode
            for stale in (path, *bytecode.glob(f"{glob.escape(path.stem)}.*.pyc")):
                stale.unlink()  # the source too, since it may be read-only
            path.write_bytes(data)
            path.chmod(stat.S_IMODE(mode))
        except OSError as error:
            raise CannotMount from error


def _mount_overlays(plan: Plan) -> tuple[dict[str, str], bool]:
    """Mount the overlays. After an `OSError` this process cannot be used any more.

    Returns a mapping from each covered folder to the folder that takes its writes, and whether the
    process is now in a user namespace. There an overlay cannot change another owner's files.
    """
    mounts = _mount_points()
    needed = [_widest_coverable(folder, mounts) for folder in plan.project]
    if needed[0] is None:
        raise OSError(errno.EXDEV, "another file system is mounted inside the project")
    wanted = [
        *needed,
        *(_widest_coverable(folder, mounts) for folder in _likely_write_targets(plan, mounts)),
    ]
    roots = [
        root
        for root in dict.fromkeys(wanted)
        if root is not None and not any(is_within(root, path) for path in plan.writable)
    ][:_MOST_OVERLAYS]
    sockets = _sockets(roots)
    own_files_only = _unshare()
    # Opened first, because the overlays will hide them.
    kept = {}
    for path in dict.fromkeys((*plan.writable, *sockets)):
        with contextlib.suppress(OSError):
            kept[path] = os.open(path, os.O_PATH)
    os.makedirs(plan.area, exist_ok=True)
    area = os.open(plan.area, os.O_PATH)
    _require_user_attributes(plan.area)
    covered = {}
    if not any(is_within(SHARED_MEMORY, path) for path in plan.writable):
        with contextlib.suppress(OSError):
            covered[SHARED_MEMORY] = _cover_shared_memory(f"{plan.area}/memory")
    for index, root in enumerate(roots):
        try:
            _overlay(root, f"/proc/self/fd/{area}/{index}", plan.project)
            covered[root] = f"{plan.area}/{index}"
        except OSError:
            if root in needed:
                raise
    os.close(area)
    for path, real in sorted(kept.items()):
        if any(is_within(path, root) for root in covered):
            source = f"/proc/self/fd/{real}".encode()
            with contextlib.suppress(FileNotFoundError):  # a socket's server has just ended
                call("mount", source, os.fsencode(path), None, _BIND | _RECURSIVE, None)
        os.close(real)
    if own_files_only and os.geteuid():  # or the script could write its read-only files
        call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))
    return covered, own_files_only


def _unshare() -> bool:
    """Enter a new mount namespace, and return whether that needed a user namespace.

    Root needs none, and inside one would lose access to other users' files.
    """
    user, group, has_user_namespace = os.geteuid(), os.getegid(), False
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_bytes(b"deny")
        Path("/proc/self/uid_map").write_bytes(b"%d %d 1" % (user, user))
        Path("/proc/self/gid_map").write_bytes(b"%d %d 1" % (group, group))
        has_user_namespace = True
    call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)  # no mount may spread outside
    return has_user_namespace


def _require_user_attributes(folder: str) -> None:
    """Without them an overlay mounts, but cannot remove a folder. tmpfs has them from 6.6."""
    os.setxattr(folder, "user.buglab", b"")


def _cover_shared_memory(folder: str) -> str:
    """Cover /dev/shm, keeping its writes in memory. Returns the folder that takes them."""
    os.mkdir(folder)
    call("mount", b"tmpfs", os.fsencode(folder), b"tmpfs", 0, None)
    _require_user_attributes(folder)
    memory = os.open(folder, os.O_PATH)
    try:
        _overlay(SHARED_MEMORY, f"/proc/self/fd/{memory}/upper", ())
    finally:
        os.close(memory)
    return f"{folder}/upper"


def _overlay(root: str, upper: str, project: Iterable[str]) -> None:
    os.mkdir(upper)
    os.mkdir(f"{upper}.work")
    os.chmod(upper, stat.S_IMODE(os.stat(root).st_mode) | stat.S_IRWXU)
    for folder in project:
        if is_within(folder, root):
            # The folders above a project often belong to root, so the kernel could not copy them.
            os.makedirs(upper + folder.removeprefix(root), exist_ok=True)
    lower = os.open(root, os.O_PATH)
    # Without `userxattr` a folder cannot be removed. Without `volatile` the end syncs the disk.
    layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={upper}.work"
    try:
        options = f"{layers},userxattr,volatile".encode()
        call("mount", b"overlay", os.fsencode(root), b"overlay", 0, options)
    finally:
        os.close(lower)


def _mount_points() -> dict[str, bool]:
    """Each mount point, and whether it is a local disk that can be written."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, escaped, kind, options, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        found[os.fsdecode(point)] = kind in _LOCAL_KINDS and options.startswith(b"rw")
    return found


def _widest_coverable(folder: str, mounts: Iterable[str]) -> str | None:
    """The highest folder around this one that has no mount inside. An overlay would hide that."""
    widest = None
    while folder != "/" and not any(point.startswith(f"{folder}/") for point in mounts):
        widest, folder = folder, os.path.dirname(folder)
        if widest in mounts or folder == SHARED_MEMORY:
            break
    return widest


def _likely_write_targets(plan: Plan, mounts: dict[str, bool]) -> list[str]:
    with os.scandir(plan.project[0]) as entries:
        linked = [entry.path for entry in entries if entry.is_symlink()]
    named = map(os.path.realpath, (os.path.expanduser("~"), "/tmp", "/var/tmp", *linked))
    top = [f"/{name}" for name in sorted(os.listdir("/"))]
    others = [
        path
        for path in (*top, *mounts)
        if mounts.get(path, True)
        and not any(is_within(path, system) for system in _SYSTEM)
        and _has_entries(path)
    ]
    return [
        path
        for path in (*named, *others)
        if not is_within(path, "/dev") and not os.path.islink(path) and os.path.isdir(path)
    ]


def _has_entries(folder: str) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


def _sockets(roots: list[str]) -> set[str]:
    """The Unix sockets of running servers, such as a database. An overlay would cut them off."""
    bound = map(os.fsdecode, set(re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())))
    return {path for path in bound if any(is_within(path, root) for root in roots)}


def _restrict_writes(writable: Iterable[str], devices: Iterable[str]) -> bool:
    """Have Landlock refuse every other write, and return whether the kernel supports that.

    Under `devices`, files can be written, but not created or removed.
    """
    try:
        version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return False
    if version < _VERSION_WITH_MOVES:
        return False  # it would refuse every move between two folders, private ones too
    contents = _WRITE_FILE | (_TRUNCATE if version >= _VERSION_WITH_TRUNCATE else 0)
    everything = contents | _CHANGE_NAMES
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    rights = dict.fromkeys(devices, contents)
    rights |= {path: everything if os.path.isdir(path) else contents for path in writable}
    for path, allowed in rights.items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", allowed, descriptor)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True
