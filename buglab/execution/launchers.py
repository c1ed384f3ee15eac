"""The two ways to start a worker: forked from a server, or as a fresh interpreter."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import psutil

from buglab.errors import CannotJudge

_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
# -P keeps the working directory from shadowing what buglab itself imports.
_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[1]); import buglab; sys.path.pop(); "
    "from buglab.execution.{module} import serve; serve(sys.argv[2])"
)


class Running:
    """A worker that has been asked for."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.code: int | None = None
        self.launch_error = ""
        self.ended = threading.Event()

    def kill(self) -> None:
        if self.pid is None or self.ended.is_set():
            return
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # Children that have left the process group are found only through their parent.
            for victim in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.Error):
                    victim.kill()


def _start_python(
    module: str, argument: Path, environment: Mapping[str, str], stdout: int | IO[bytes], log: Path
) -> subprocess.Popen[bytes]:
    code = _BOOTSTRAP.format(module=module)
    with log.open("ab") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code, _PACKAGE_PARENT, str(argument)],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=errors,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the rest
        )


class ForkLauncher:
    def __init__(self, scratch: Path, environment: Mapping[str, str]) -> None:
        self._log = scratch / "server.log"
        self._server = _start_python(
            "fork_server", scratch, environment, subprocess.PIPE, self._log
        )
        self._workers: dict[str, Running] = {}
        self._lock = threading.Lock()
        self._failure = ""
        threading.Thread(target=self._read_replies, daemon=True).start()

    def start(self, folder: Path) -> Running:
        assert self._server.stdin is not None
        with self._lock:
            if self._failure:
                raise CannotJudge(self._failure)
            running = self._workers[str(folder)] = Running()
            # If the server has gone, the reader of its replies says so.
            with contextlib.suppress(OSError, ValueError):
                self._server.stdin.write(json.dumps(str(folder)).encode() + b"\n")
                self._server.stdin.flush()
        return running

    def close(self) -> None:
        assert self._server.stdin is not None
        with self._lock:
            workers = list(self._workers.values())
            with contextlib.suppress(OSError):
                self._server.stdin.close()
        for running in workers:
            running.kill()
        try:
            # It may still be importing, and so be deaf.
            self._server.wait(timeout=0.3)
        except subprocess.TimeoutExpired:
            server = Running()
            server.pid = self._server.pid
            server.kill()
            self._server.wait()

    def _read_replies(self) -> None:
        assert self._server.stdout is not None
        with self._server.stdout as replies:
            for reply in map(json.loads, replies):
                with self._lock:
                    running = self._workers[reply["folder"]]
                    if "pid" in reply:
                        running.pid = reply["pid"]
                    else:
                        running.code = reply["code"]
                        del self._workers[reply["folder"]]
                        running.ended.set()
        log = ""
        with contextlib.suppress(OSError):
            log = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        with self._lock:
            self._failure = f"the process that starts the jobs ended: {log or 'it was killed'}"
            for running in self._workers.values():
                running.kill()
                running.launch_error = self._failure
                running.ended.set()


def spawn(folder: Path, environment: Mapping[str, str], log: Path) -> Running:
    process = _start_python("spawned", folder, environment, subprocess.DEVNULL, log)
    running = Running()
    running.pid = process.pid

    def wait() -> None:
        running.code = process.wait()
        assert process.stdin is not None
        process.stdin.close()
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        running.ended.set()

    threading.Thread(target=wait, daemon=True).start()
    return running
