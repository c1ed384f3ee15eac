"""A job's private write area: a copy-on-write view of the file system, inside one process.

The script reads the user's files where they are. What it writes, renames or deletes is recorded in
the area instead. Only Python's own file functions are replaced, so this is not a sandbox.
"""

from buglab.execution.isolation.installation import Overlay, install, prepare

__all__ = ["Overlay", "install", "prepare"]
