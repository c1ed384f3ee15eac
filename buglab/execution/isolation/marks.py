"""How the area records what is not file content.

A mark is a dangling symlink: one system call makes or reads it, nothing can follow it to the
user's files, and it travels with its directory on a rename.
"""

from buglab.execution.isolation import real

PREFIX = "buglab-mark:"

# In place of a file: PREFIX alone for one that was deleted, PREFIX + path for one that was renamed.
DELETED = PREFIX

# Inside a directory: PREFIX + the user's directory whose files show through it.
ORIGINAL_NAME = ".buglab-original"
# Inside a directory: the script has set its permissions, so the user's no longer count.
OWN_MODE_NAME = ".buglab-own-mode"
RESERVED_NAMES = frozenset({ORIGINAL_NAME, OWN_MODE_NAME})


def pointing_at(original: str) -> str:
    return PREFIX + original


def read(location: str) -> str | None:
    """The user's path that the mark points at: "" for a deletion, None if there is no mark."""
    try:
        target = real.readlink(location)
    except OSError:
        return None
    return target.removeprefix(PREFIX) if target.startswith(PREFIX) else None
