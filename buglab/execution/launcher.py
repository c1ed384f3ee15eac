"""The client of `server`: starts it, asks it for workers, and receives their exit codes."""

import contextlib
import json
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from buglab.errors import CannotJudge
from buglab.execution import processes
from buglab.execution.server import python_command

# As Python, the loader, C++, OpenBLAS and a thread that gets no stack report it.
_NO_MEMORY = re.compile(
    r"MemoryError|[Cc]annot allocate memory|failed to map segment|bad_alloc|[Mm]emory allocation"
    r"|out of memory|pthread_create failed"
)


def start_up_failure(cause: str, output: str, code: int | None) -> str:
    """Why a process ended before any script ran in it."""
    advice = "free some, or raise the limit on it"
    if _NO_MEMORY.search(output):
        return f"it ran out of memory at start-up; {advice}"
    if code == -signal.SIGKILL:
        return f"it was killed at start-up, most likely for running out of memory; {advice}"
    return cause


class ServerLost(CannotJudge):
    """The server process ended while a job needed it. The script is not at fault."""


class WorkerHandle:
    """A worker process as the runner sees it. Filled in from the server's replies."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.code: int | None = None
        self.launch_error = ""
        self.ended = threading.Event()

    def kill(self) -> None:
        if self.pid is not None and not self.ended.is_set():
            processes.kill_tree(self.pid)


class Launcher:
    def __init__(self, method: str, environment: Mapping[str, str]) -> None:
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="buglab-")).resolve()
            with (self.scratch / "server.log").open("ab") as log:
                self._server = subprocess.Popen(
                    python_command("execution.server", method, str(self.scratch)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the runner, which then ends the rest
                )
        except OSError as error:
            raise CannotJudge(f"cannot start the process that runs the jobs: {error}") from None
        self.failure = ""
        self._workers: dict[str, WorkerHandle] = {}
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._has_answered = False
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    def start(self, folder: Path, environment: Mapping[str, str]) -> WorkerHandle:
        assert self._server.stdin is not None
        with self._lock:
            if self.failure:
                raise ServerLost(self.failure)
            worker = self._workers[str(folder)] = WorkerHandle()
        # If the server has gone, the reader of its replies says so.
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._server.stdin.write(json.dumps([str(folder), dict(environment)]).encode() + b"\n")
            self._server.stdin.flush()
        return worker

    def close(self) -> None:
        assert self._server.stdin is not None
        if not self._has_answered and self._server.returncode is None:
            processes.kill_tree(
                self._server.pid
            )  # it may be importing still, and not read its input
        with self._writing, contextlib.suppress(OSError):
            self._server.stdin.close()
        self._server.wait()
        self._reader.join()
        processes.remove_folder(self.scratch)

    def _read_replies(self) -> None:
        assert self._server.stdout is not None
        with self._server.stdout as replies:
            for line in replies:
                # A start-up hook of Python's may have printed something.
                if (start := line.find(b'{"folder"')) >= 0:
                    self._handle_reply(json.loads(line[start:]))
        log = ""
        with contextlib.suppress(OSError):
            log = (self.scratch / "server.log").read_text(errors="replace")
        cause = log.strip().rpartition("\n")[2] if "Traceback" in log else "it was killed"
        if not self._has_answered:
            cause = start_up_failure(cause, log, -self._server.wait())
        with self._lock:
            self.failure = f"the process that starts the jobs ended: {cause}"
            for worker in self._workers.values():
                worker.kill()
                worker.launch_error = self.failure
                worker.ended.set()

    def _handle_reply(self, reply: Mapping[str, Any]) -> None:
        with self._lock:
            self._has_answered = True
            worker = self._workers[reply["folder"]]
            if "pid" in reply:
                worker.pid = reply["pid"]
            else:
                worker.code = reply["code"]
                del self._workers[reply["folder"]]
                worker.ended.set()
