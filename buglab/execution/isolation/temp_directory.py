"""Sending temporary files into the area."""

import multiprocessing
import os
import tempfile

# A unix socket's whole path must fit in 104 bytes, and libraries add up to 35 to this directory.
_LONGEST_SOCKET_DIRECTORY = 68


def use_temp_directory(directory: str) -> None:
    """Call before the file functions are replaced."""
    tempfile.tempdir = directory
    is_short = len(os.fsencode(directory)) <= _LONGEST_SOCKET_DIRECTORY
    socket_directory = directory if is_short else _short_name_for(directory)
    os.environ["TMPDIR"] = socket_directory
    # DataLoader workers pass tensors over sockets made here. An inherited one is another job's.
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config["tempdir"] = socket_directory


def _short_name_for(directory: str) -> str:
    # The descriptor stays open for the life of the job, and leaves nothing behind.
    through_proc = f"/proc/{os.getpid()}/fd/{os.open(directory, os.O_RDONLY)}"
    if os.path.isdir(through_proc) and os.path.samefile(through_proc, directory):
        return through_proc
    symlink = f"/tmp/buglab-{os.urandom(6).hex()}"
    os.symlink(directory, symlink)
    return symlink
