"""Ending processes and removing their folders, whatever state a script left them in."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def may_have_children(pid: int) -> bool:
    """A cheap check before `descendants`, for which psutil scans every process on the machine."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as children:
                if children.read(1):
                    return True
    except OSError:
        return True
    return False


def kill_descendants(pid: int) -> None:
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    # Stopped first, or it would see its children die and take that for a failure of its own.
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGSTOP)
    kill_descendants(pid)  # those that have left the group are found only through their parent
    kill_group(pid)
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)  # it may not have its own group yet


def remove_folder(folder: str | Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):  # the script has made a directory read-only
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    with contextlib.suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)
