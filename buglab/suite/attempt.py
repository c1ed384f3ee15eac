"""Running the test command once, and ending everything that it started."""

import contextlib
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from buglab.execution import processes
from buglab.suite.workspace import Workspace

_POLL_SECONDS = 0.2
_OUTPUT_BYTES, _OUTPUT_LINES = 8_000, 60
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Attempt:
    code: int | None  # None if it was stopped
    reached: bool
    refused_writes: list[str]
    output: str
    seconds: float


def attempt(
    command: str, workspace: Workspace, timeout: float, should_stop: Callable[[], bool]
) -> Attempt:
    began = time.monotonic()
    with workspace.output.open("ab") as output:
        shell = subprocess.Popen(
            workspace.command(command),
            shell=True,
            cwd=workspace.cwd,
            env=workspace.environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    # One that leaves the group cannot be found once its parent has ended.
    started: set[psutil.Process] = set()
    code = None
    try:
        while code is None and time.monotonic() - began < timeout and not should_stop():
            started.update(processes.descendants(shell.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = shell.wait(_POLL_SECONDS)
    finally:
        if code is None:
            processes.kill_tree(shell.pid)
        processes.kill_group(shell.pid)
        for process in started:
            with contextlib.suppress(psutil.Error):
                process.kill()
        shell.wait()
    return Attempt(
        code,
        workspace.was_reached(),
        workspace.refused_writes(),
        workspace.as_original(_last_lines(workspace.output)),
        time.monotonic() - began,
    )


def _last_lines(file: Path) -> str:
    with file.open("rb") as output:
        output.seek(max(0, file.stat().st_size - _OUTPUT_BYTES))
        text = _COLOUR.sub("", output.read().decode(errors="replace"))
    return "\n".join(text.splitlines()[-_OUTPUT_LINES:]).strip("\n")
