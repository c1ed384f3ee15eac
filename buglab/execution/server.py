"""The process that starts workers, and `Launcher`, through which its owner talks to it.

The server forks each worker with torch already imported, or starts it as a new interpreter. A
worker may also be the shell of a test command. When the owner ends, for whatever reason, the server
kills every worker and removes the scratch folder.
"""

import contextlib
import dataclasses
import gc
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from buglab.errors import CannotJudge
from buglab.execution import hardware, processes
from buglab.execution.isolation.kernel import Confiner, write_under_overlays
from buglab.execution.isolation.paths import OPENMP_MARK
from buglab.execution.isolation.plan import CannotMount, NeedsView, Plan, WriteRefused
from buglab.execution.status import OUTPUT_FILE, Status, Topic
from buglab.execution.target import PACKAGE_FOLDER

FORK_FOR_GPU = "fork-for-gpu"  # fork if importing torch has left CUDA untouched, or else spawn
_CANNOT_MOUNT = 78  # an exit code, because a process whose mounts failed may be unable to write
_SET_BY_TORCH = {"TORCHINDUCTOR_CACHE_DIR"}  # on import, so a spawned worker has it too
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv[1]); import buglab; del sys.path[0]; "
    "from buglab.{module} import main; main(*sys.argv[2:])"
)
# How Python, the dynamic loader, C++, OpenBLAS and pthreads report a lack of memory.
_NO_MEMORY = re.compile(
    r"MemoryError|[Cc]annot allocate memory|failed to map segment|bad_alloc|[Mm]emory allocation"
    r"|out of memory|pthread_create failed"
)


class ServerLost(CannotJudge):
    """The server process ended while a job needed it. The script is not at fault."""


class SendRefused(CannotJudge):
    """The network guard refused something that the job tried to send."""


@dataclasses.dataclass(frozen=True)
class ShellCommand:
    text: str
    cwd: Path
    files: Mapping[str, bytes]  # to replace under the overlays first, by their real paths


class Worker:
    """A worker process as the server's owner sees it."""

    def __init__(self, folder: str) -> None:
        self.status = Status(folder)
        self.pid: int | None = None
        self.code: int | None = None
        self.server_failure = ""
        self.ended = threading.Event()

    def kill(self) -> None:
        if self.pid is not None and not self.ended.is_set():
            processes.kill_tree(self.pid)

    def raise_if_invalid(self) -> None:
        """Once it has ended, raise if buglab interfered, so that the result must not be used."""
        status = self.status
        if self.server_failure:
            raise ServerLost(self.server_failure)
        if message := status.first(Topic.REFUSED_SEND):
            raise SendRefused(message)
        if path := status.first(Topic.REFUSED_WRITE):
            raise WriteRefused(path)
        if self.code == _CANNOT_MOUNT and not status.has(Topic.CONFINED):
            raise CannotMount
        if status.has(Topic.NEEDS_VIEW):
            raise NeedsView


class Launcher:
    """Starts a server, asks it for workers, and receives their pids and exit codes."""

    def __init__(self, method: str, environment: Mapping[str, str]) -> None:
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="buglab-")).resolve()
            (requests, self._requests), (self._replies, replies) = Pipe(False), Pipe(False)
            arguments = method, str(self.scratch), str(replies.fileno())
            with requests, replies, (self.scratch / "server.log").open("ab") as log:
                self._server = subprocess.Popen(
                    _python_command("execution.server", *arguments),
                    stdin=requests.fileno(),
                    stdout=log,
                    stderr=log,
                    pass_fds=[replies.fileno()],
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the owner, which then ends the rest
                )
        except OSError as error:
            raise CannotJudge(f"cannot start the process that runs the jobs: {error}") from None
        self.failure = ""
        self._workers: dict[str, Worker] = {}
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._has_answered = False
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    def start(
        self, plan: Plan, environment: Mapping[str, str], command: ShellCommand | None = None
    ) -> Worker:
        """Start a worker that runs the command, or else the job in the plan's folder."""
        with self._lock:
            if self.failure:
                raise ServerLost(self.failure)
            worker = self._workers[plan.folder] = Worker(plan.folder)
        with self._writing, contextlib.suppress(OSError):  # `_read_replies` reports a lost server
            self._requests.send((plan, dict(environment), command))
        return worker

    def close(self) -> None:
        if not self._has_answered and self._server.returncode is None:
            processes.kill_tree(self._server.pid)  # it may still be importing, and not reading
        with self._writing:
            self._requests.close()
        self._server.wait()
        self._reader.join()
        processes.remove_folder(self.scratch)

    def _read_replies(self) -> None:
        with self._replies, contextlib.suppress(EOFError):
            while True:
                self._handle_reply(*self._replies.recv())
        log = ""
        with contextlib.suppress(OSError):
            log = (self.scratch / "server.log").read_text(errors="replace")
        cause = log.strip().rpartition("\n")[2] if "Traceback" in log else "it was killed"
        if not self._has_answered:
            cause = explain_start_up_failure(cause, log, -self._server.wait())
        with self._lock:
            self.failure = f"the process that starts the jobs ended: {cause}"
            for worker in self._workers.values():
                worker.kill()
                worker.server_failure = self.failure
                worker.ended.set()

    def _handle_reply(self, folder: str, pid: int, code: int | None) -> None:
        with self._lock:
            self._has_answered = True
            worker = self._workers[folder]
            worker.pid, worker.code = pid, code
            if code is not None:
                self._workers.pop(folder).ended.set()


def explain_start_up_failure(cause: str, output: str, code: int | None) -> str:
    """Say why a process ended before any script ran in it. `cause` is the default answer."""
    advice = "free some, or raise the limit on it"
    if _NO_MEMORY.search(output):
        return f"it ran out of memory at start-up; {advice}"
    if code == -signal.SIGKILL:
        return f"it was killed at start-up, most likely for running out of memory; {advice}"
    return cause


def _python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main(*arguments)` in a module of buglab."""
    # -P keeps the working directory from shadowing what buglab itself imports.
    code = _BOOTSTRAP.format(module=module)
    return [sys.executable, "-P", "-c", code, str(PACKAGE_FOLDER.parent), *arguments]


def main(method: str, scratch: str, replies: str) -> NoReturn:
    # Ray kills the direct children of a process that ends. Fork, so that the server can clean up.
    if server := os.fork():
        os.close(0)
        os.close(int(replies))
        status = os.waitpid(server, 0)[1]
        os._exit(os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0)
    running: dict[int, str] = {}
    try:
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit())
        _Server(method, running, int(replies)).serve()
    except (BrokenPipeError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        scratch = ""  # the owner reads the log, and then removes the folder
    finally:
        for pid in running:
            processes.kill_tree(pid)
        processes.kill_children()
        processes.remove_folder(scratch)
        os._exit(0)


class _Server:
    def __init__(self, method: str, running: dict[int, str], replies: int) -> None:
        self._method, self._running = method, running
        os.set_inheritable(replies, False)
        self._requests, self._replies = Connection(0), Connection(replies)
        if method != "spawn":
            gc.disable()
            from buglab.execution.worker import process

            process.warm_up()
        if method == FORK_FOR_GPU and not hardware.driver_is_untouched():
            self._method = "spawn"
        self._confiner = Confiner(self._on_refused_write)
        self._wake_up, self._on_signal = os.pipe()
        os.set_blocking(self._on_signal, False)
        signal.set_wakeup_fd(self._on_signal)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        while True:
            ready = self._confiner.wait([0, self._wake_up])
            if self._wake_up in ready:
                os.read(self._wake_up, 4096)
            if 0 in ready:
                try:
                    request = self._requests.recv()
                except (EOFError, OSError):  # the owner has ended
                    return
                self._start(*request)
            while self._running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if (folder := self._running.pop(pid, None)) is not None:
                    processes.kill_group(pid)
                    processes.kill_children(but=self._running)
                    self._replies.send((folder, pid, os.waitstatus_to_exitcode(status)))

    def _on_refused_write(self, pid: int) -> None:
        if pid in self._running:
            processes.kill_tree(pid)

    def _start(self, plan: Plan, environment: dict[str, str], command: ShellCommand | None) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the BLAS threads are idle
            pid = os.fork()
        if pid == 0:
            try:
                self._detach(plan, environment)
                if command is not None:
                    self._run_command(plan, environment, command)
                self._run_job(plan, environment)
            except CannotMount:
                os._exit(_CANNOT_MOUNT)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self._running[pid] = plan.folder
        self._replies.send((plan.folder, pid, None))

    def _detach(self, plan: Plan, environment: dict[str, str]) -> None:
        """Give a new worker its own session, signal handlers and standard streams."""
        os.setsid()
        with contextlib.suppress(OSError):  # made by the fork, and out of reach under an overlay
            os.unlink(f"{OPENMP_MARK}{os.getpid()}_{os.getuid()}")
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.close(self._wake_up)
        os.close(self._on_signal)
        self._replies.close()
        processes.open_standard_input(environment)
        processes.send_output_to(Path(plan.folder, OUTPUT_FILE))

    def _run_command(self, plan: Plan, environment: dict[str, str], command: ShellCommand) -> None:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        # A shell cannot adopt orphans, so each command has a server to itself, which does.
        confinement = self._confiner.confine(plan, root=os.getppid())
        write_under_overlays(command.files, plan, confinement)
        os.chdir(command.cwd)
        Status(plan.folder).add(Topic.CONFINED)
        os.execve("/bin/sh", ["/bin/sh", "-c", command.text], environment)

    def _run_job(self, plan: Plan, environment: dict[str, str]) -> NoReturn:
        processes.adopt_orphans()
        real_root = os.open("/", os.O_RDONLY)
        os.set_inheritable(real_root, True)
        # Confine it before a new interpreter imports torch, which may start threads.
        confinement = self._confiner.confine(plan, root=os.getpid())
        Status(plan.folder).add(Topic.CONFINED, [dataclasses.asdict(confinement), real_root])
        if self._method == "spawn":
            # Importing torch writes in the temporary folder, before the write area is switched on.
            command = _python_command("execution.worker.process", plan.folder)
            os.execve(sys.executable, command, environment | {"TMPDIR": plan.folder})
        from buglab.execution.worker import process

        for name in os.environ.keys() - environment.keys() - _SET_BY_TORCH:
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        process.main(plan.folder, is_forked=True)
