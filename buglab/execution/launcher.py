"""The runner's end of a server: asking for workers, and hearing how they ended."""

import contextlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from buglab.errors import CannotJudge
from buglab.execution import processes
from buglab.execution.server import python_command


class ServerLost(CannotJudge):
    """This says nothing about the script."""


class Running:
    """A worker that has been asked for."""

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
                    python_command("server", method, str(self.scratch)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the runner, which then ends the rest
                )
        except OSError as error:
            raise CannotJudge(f"cannot start the process that runs the jobs: {error}") from None
        self.failure = ""
        self._workers: dict[str, Running] = {}
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._has_answered = False
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    def start(self, folder: Path, environment: Mapping[str, str]) -> Running:
        assert self._server.stdin is not None
        with self._lock:
            if self.failure:
                raise ServerLost(self.failure)
            running = self._workers[str(folder)] = Running()
        # If the server has gone, the reader of its replies says so.
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._server.stdin.write(json.dumps([str(folder), dict(environment)]).encode() + b"\n")
            self._server.stdin.flush()
        return running

    def close(self) -> None:
        assert self._server.stdin is not None
        if not self._has_answered and self._server.returncode is None:
            processes.kill_tree(self._server.pid)  # it may be importing still, and so be deaf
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
                    self._take(json.loads(line[start:]))
        log = ""
        with contextlib.suppress(OSError):
            log = (self.scratch / "server.log").read_text(errors="replace")
        cause = log.strip().rpartition("\n")[2] if "Traceback" in log else "it was killed"
        with self._lock:
            self.failure = f"the process that starts the jobs ended: {cause}"
            for running in self._workers.values():
                running.kill()
                running.launch_error = self.failure
                running.ended.set()

    def _take(self, reply: Mapping[str, Any]) -> None:
        with self._lock:
            self._has_answered = True
            running = self._workers[reply["folder"]]
            if "pid" in reply:
                running.pid = reply["pid"]
            else:
                running.code = reply["code"]
                del self._workers[reply["folder"]]
                running.ended.set()
