"""Landlock: the kernel refuses this process, and all that it starts, any write elsewhere."""

import contextlib
import os
import struct
from collections.abc import Iterable

from buglab.execution.isolation.libc import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_NAMES = sum(1 << bit for bit in range(4, 14))  # remove, make, and move between folders
_VERSION_WITH_MOVES, _VERSION_WITH_TRUNCATE = 2, 3


def restrict(writable: Iterable[str], devices: Iterable[str]) -> bool:
    """Whether the kernel could. Under `devices`, files can be written but not made or removed."""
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
            place = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", allowed, place)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(place)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True
