"""The process that starts workers, and `Launcher`, through which the runner talks to it.

The server forks each worker with torch already imported, or starts it as a new interpreter. When
the runner ends, for whatever reason, the server kills every worker and removes the scratch folder.
"""

import contextlib
import gc
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from buglab.errors import CannotJudge
from buglab.execution import hardware, processes, protocol
from buglab.execution.isolation.kernel import CannotMount, Watch
from buglab.execution.target import PACKAGE_FOLDER

# As Python, the loader, C++, OpenBLAS and a thread that gets no stack report it.
_NO_MEMORY = re.compile(
    r"MemoryError|[Cc]annot allocate memory|failed to map segment|bad_alloc|[Mm]emory allocation"
    r"|out of memory|pthread_create failed"
)
FORK_FOR_GPU = "fork-for-gpu"  # fork if importing torch has left CUDA untouched, or else spawn
_SET_BY_TORCH = {"TORCHINDUCTOR_CACHE_DIR"}  # on import, so a spawned worker has it too
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv[1]); import buglab; del sys.path[0]; "
    "from buglab.{module} import main; main(*sys.argv[2:])"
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


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main(*arguments)` of a module of buglab."""
    # -P keeps the working directory from shadowing what buglab itself imports.
    code = _BOOTSTRAP.format(module=module)
    return [sys.executable, "-P", "-c", code, str(PACKAGE_FOLDER.parent), *arguments]


def main(method: str, scratch: str) -> NoReturn:
    # Ray, for one, kills the direct children of a process that ends. The server must outlive that.
    if server := os.fork():
        os.close(0)
        os.close(1)
        status = os.waitpid(server, 0)[1]
        os._exit(os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0)
    running: dict[int, str] = {}
    try:
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit())
        _Server(method, running).serve()
    except (BrokenPipeError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()  # the runner reads the log, and then removes the folder
        sys.stderr.flush()
        scratch = ""
    finally:
        for pid in running:
            processes.kill_tree(pid)
        processes.kill_children()
        processes.remove_folder(scratch)
        os._exit(0)


class _Server:
    def __init__(self, method: str, running: dict[int, str]) -> None:
        self._method, self._running = method, running
        self._replies = os.dup(1)
        os.dup2(2, 1)  # whatever an import prints must not reach the replies
        if method != "spawn":
            gc.disable()
            from buglab.execution.worker import process

            process.warm_up()
        if method == FORK_FOR_GPU and not hardware.driver_is_untouched():
            self._method = "spawn"
        self._watch = Watch(self._on_refusal)
        self._wake_up, self._on_signal = os.pipe()
        os.set_blocking(self._on_signal, False)
        signal.set_wakeup_fd(self._on_signal)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        unread = b""
        while True:
            ready = self._watch.wait([0, self._wake_up])
            if self._wake_up in ready:
                os.read(self._wake_up, 4096)
            if 0 in ready:
                if not (data := os.read(0, 65536)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for folder, environment in map(json.loads, lines):
                    pid = self._start(folder, environment)
                    self._running[pid] = folder
                    self._reply(folder=folder, pid=pid)
            while self._running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (finished := self._running.pop(ended[0], None)) is not None:
                    processes.kill_group(ended[0])
                    processes.kill_children(but=self._running)
                    self._reply(folder=finished, code=os.waitstatus_to_exitcode(ended[1]))

    def _on_refusal(self, pid: int, path: str) -> None:
        if pid in self._running:
            record = Path(self._running[pid], protocol.REFUSED_FILE)
            with contextlib.suppress(OSError), record.open("xb") as file:
                file.write(os.fsencode(path))
            processes.kill_tree(pid)

    def _reply(self, **reply: object) -> None:
        os.write(self._replies, json.dumps(reply).encode() + b"\n")

    def _start(self, folder: str, environment: dict[str, str]) -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the BLAS threads are idle
            pid = os.fork()
        if pid == 0:
            try:
                self._become_worker(folder, environment)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        return pid

    def _confine(self, folder: Path) -> None:
        """Here, and not in the worker, which may have started threads by importing torch."""
        real_root = os.open("/", os.O_RDONLY)
        os.set_inheritable(real_root, True)
        try:
            plan = pickle.loads((folder / protocol.PLAN_FILE).read_bytes())
            made = self._watch.confine(plan, root=os.getpid())
        except CannotMount:
            os._exit(protocol.CANNOT_MOUNT)  # it may be unable to write any file now
        (folder / protocol.CONFINEMENT_FILE).write_bytes(pickle.dumps((made, real_root)))

    def _become_worker(self, folder: str, environment: dict[str, str]) -> NoReturn:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in (self._wake_up, self._on_signal, self._replies):
            os.close(descriptor)
        processes.open_standard_input(environment)
        processes.send_output_to(os.path.join(folder, protocol.OUTPUT_FILE))
        processes.adopt_orphans()
        self._confine(Path(folder))
        if self._method == "spawn":
            # Importing torch writes in the temporary folder, before the write area is switched on.
            command = python_command("execution.worker.process", folder)
            os.execve(sys.executable, command, environment | {"TMPDIR": folder})
        from buglab.execution.worker import process

        for name in os.environ.keys() - environment.keys() - _SET_BY_TORCH:
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        process.main(folder, is_forked=True)
