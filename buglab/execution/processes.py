"""Sets up, measures and kills processes, and removes the folders that they leave behind."""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Container, Mapping
from pathlib import Path

import psutil

from buglab.execution.isolation.libc import call

_SET_CHILD_SUBREAPER = 36
_TERMINAL_VARIABLE = "BUGLAB_TERMINAL"
_ROWS, _COLUMNS = 24, 80


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _may_have_children(pid: int) -> bool:
    """A cheap check before `descendants`, for which psutil scans every process on the machine."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as children:
                if children.read(1):
                    return True
    except OSError:
        return True
    return False


def resident_bytes(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def descendants_bytes(pid: int, *, exact_above: int) -> int:
    """The private memory of a job's subprocesses, or 0 if it is surely below `exact_above`.

    A forked process counts its parent's pages as resident, and telling them apart is slow.
    """
    family = descendants(pid) if _may_have_children(pid) else []
    if sum(resident_bytes(process.pid) for process in family) <= exact_above:
        return 0
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def unwatched_torch(pid: int, mark: str) -> str:
    """The command of a descendant that has loaded torch, and does not hold the file `mark` open."""

    def has_torch(process: psutil.Process) -> bool:
        return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()

    for process in descendants(pid) if _may_have_children(pid) else []:
        with contextlib.suppress(psutil.Error, OSError):
            command = process.cmdline()
            if command != psutil.Process(pid).cmdline() and has_torch(process):  # and is no fork
                is_marked = any(file.path == mark for file in process.open_files())
                if not is_marked and has_torch(process):  # or else it has just ended
                    return " ".join(command)
    return ""


def adopt_orphans() -> None:
    """Become the parent of every orphaned descendant, so that it can still be killed."""
    if sys.platform == "linux":
        call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_children(but: Container[int] = ()) -> None:
    """Kill this process's children, then the orphans that this leaves it, until there are none."""
    while doomed := [pid for pid in _children() if pid not in but]:
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.waitpid(pid, 0)


def _children() -> list[int]:
    try:
        listed = Path(f"/proc/self/task/{os.getpid()}/children").read_bytes()
    except OSError:
        return [child.pid for child in psutil.Process().children()]
    return [int(pid) for pid in listed.split()]


def kill_descendants(pid: int) -> None:
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    # Stop it first, or it would see its children die and report that as its own failure.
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


def send_output_to(path: str | Path) -> None:
    """Redirect descriptors 1 and 2, which captures native code and child processes too."""
    output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for target in (1, 2):
        os.dup2(output, target)
    os.close(output)


def read_tail(path: Path, size: int) -> str:
    """The last `size` bytes of an output file, from the start of a line if possible."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(path.stat().st_size - size, 0))
            text = file.read(size).decode(errors="replace")
    except OSError:
        return ""
    return text.partition("\n")[2] or text if start else text


def terminal_variables() -> dict[str, str]:
    return {_TERMINAL_VARIABLE: "1"} if any(map(os.isatty, (0, 1))) else {}


def open_standard_input(environment: Mapping[str, str]) -> None:
    """Give a job an empty input, which is a terminal if buglab was started from one.

    A script may ask that terminal for its size. The size is fixed, so that every run prints alike.
    """
    source = (
        _new_terminal() if _TERMINAL_VARIABLE in environment else os.open(os.devnull, os.O_RDONLY)
    )
    os.dup2(source, 0)
    os.close(source)


def answer_terminal_size() -> None:
    """Make Python ask standard input for the terminal's size, since the output is a file."""
    if os.isatty(0):
        size_of = os.get_terminal_size

        def get_terminal_size(fd: int = 1, /) -> os.terminal_size:
            return size_of(0 if fd == 1 else fd)

        os.get_terminal_size = get_terminal_size


def _new_terminal() -> int:
    import termios  # Windows lacks it, and must get as far as the runner's error message

    far_end, terminal = os.openpty()
    os.set_inheritable(far_end, True)  # closing it would hang up
    termios.tcsetwinsize(terminal, (_ROWS, _COLUMNS))
    # A read then returns at once with nothing, as at the end of a file.
    *modes, local, input_speed, output_speed, special = termios.tcgetattr(terminal)
    special[termios.VMIN] = special[termios.VTIME] = 0
    settings = [*modes, local & ~termios.ICANON, input_speed, output_speed, special]
    termios.tcsetattr(terminal, termios.TCSANOW, settings)
    return terminal
