"""A process that imports torch once, does no work with it, and forks a worker for each job.

It reads job folders from standard input and reports on standard output. When its input closes,
which happens however its parent ends, it kills every worker.
"""

import contextlib
import gc
import json
import os
import select
import shutil
import signal
import sys
import warnings
from pathlib import Path


def serve(scratch: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever an import prints must not reach the replies
    gc.disable()
    import torch._dynamo  # noqa: F401  (the first optimizer would import it, in every job)

    from buglab.execution import worker

    worker.warm_up()
    gc.freeze()  # or the first collection in each worker would copy every page
    gc.enable()

    wake_up, on_signal = os.pipe()
    os.set_blocking(on_signal, False)
    signal.set_wakeup_fd(on_signal)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    running: dict[int, str] = {}
    unread = b""

    def start(folder: str) -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the BLAS threads are idle
            pid = os.fork()
        if pid == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for descriptor in (wake_up, on_signal, replies.fileno()):
                os.close(descriptor)
            worker.run_job(Path(folder))
        return pid

    try:
        while True:
            ready, _, _ = select.select([0, wake_up], [], [])
            if wake_up in ready:
                os.read(wake_up, 4096)
            if 0 in ready:
                if not (data := os.read(0, 65536)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for folder in map(json.loads, lines):
                    pid = start(folder)
                    running[pid] = folder
                    print(json.dumps({"folder": folder, "pid": pid}), file=replies)
            while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _kill_group(ended[0])
                code = os.waitstatus_to_exitcode(ended[1])
                print(json.dumps({"folder": running.pop(ended[0]), "code": code}), file=replies)
    except BrokenPipeError:
        pass
    finally:
        for pid in running:
            _kill_group(pid)
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)  # it may not have its own group yet
                os.waitpid(pid, 0)
        shutil.rmtree(scratch, ignore_errors=True)
        sys.stderr.flush()
        os._exit(0)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
