"""Trials: the script goes on with one thing changed, and each attempt's outcome is recorded.

A trial is a fork of this process. Where forking is not safe, as on a GPU, the process itself makes
the first trial whose result it was not given, and ends. The next job is given that result too.
"""

import contextlib
import ctypes
import math
import os
import pickle
import queue
import random
import select
import shutil
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NoReturn, TypeVar

import numpy as np
import psutil
import torch

from buglab.probe import accelerators
from buglab.probe.context import Context
from buglab.probe.inspection.tape import Tape
from buglab.probe.recorder import Recorder
from buglab.trace.events import Event
from buglab.trace.experiments import (
    FORK_LOST,
    MOST_TRIAL_JOBS,
    Attempt,
    Experiment,
    Inspection,
    Obstacle,
)

AnEvent = TypeVar("AnEvent", bound=Event)
# Alters the run, and may keep measurements in the dictionary that it is given.
Change = Callable[[dict[str, Any]], None]
# A fork that needs a thread of its parent's waits for ever, and then uses next to no CPU time.
_POLL_SECONDS, _IDLE_SHARE = 5.0, 0.05
_OPENMP_HARD_PAUSE = 2
_exit_now = os._exit  # a worker replaces the one in `os`
_remove_folder = shutil.rmtree


class Blocked(Exception):
    """The experiment cannot be made here."""

    def __init__(self, obstacle: Obstacle, detail: str = "") -> None:
        self.obstacle, self.detail = obstacle, detail


def note_attempt(recorder: Recorder, attempt: Attempt) -> None:
    if attempt not in recorder.attempts:
        recorder.attempts.append(attempt)


@contextlib.contextmanager
def attempting(recorder: Recorder, experiment: Experiment) -> Iterator[None]:
    try:
        yield
    except Blocked as blocked:
        note_attempt(recorder, Attempt(experiment, blocked.obstacle, blocked.detail))
    except (Exception, SystemExit) as error:  # a model may exit on a value that it dislikes
        note_attempt(recorder, Attempt(experiment, Obstacle.REPLAY_RAISED, described(error)))
    else:
        note_attempt(recorder, Attempt(experiment))


def described(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


@dataclass
class Trial:
    events: list[Event] = field(default_factory=list)  # from the change on
    measured: dict[str, Any] = field(default_factory=dict)
    error: str = ""  # if the script or the change failed
    tape_was_full: bool = False  # so the change, which listened to the tape, missed some operators

    def of(self, kind: type[AnEvent]) -> list[AnEvent]:
        return [event for event in self.events if isinstance(event, kind)]

    def unless_failed(self) -> "Trial":
        if self.error:
            raise Blocked(Obstacle.TRIAL_FAILED, self.error)
        if self.tape_was_full:
            raise Blocked(Obstacle.TAPE_FULL)
        return self


class TrialBegins(BaseException):
    """Raised in the process that makes a trial, to leave the experiment and go on in the script."""


class Trials:
    def __init__(self, context: Context, tape: Tape, plan: Inspection) -> None:
        self._context, self._may_fork = context, plan.may_fork and sys.platform == "linux"
        self._tape, self._given = tape, list(plan.trials)
        self._jobs_used = len(plan.trials)
        self._patience, self._has_lost_a_fork = plan.patience, False
        self.current: Trial | None = None  # in the process that makes one
        self.until: int | None = None  # the update that ends the current trial, if it asked for one
        self._first_event = 0
        self._pipe: int | None = None
        self._new_folders: list[str] = []  # that a fork has made
        self.unfinished: str = ""  # for the next job: the result of the trial that ended this one

    def run(
        self,
        change: Change = lambda _: None,
        *,
        on_all_ranks: bool = False,
        until: int | None = None,
    ) -> Trial:
        """Return what the script does with this change. With none, that is the control.

        It lasts `until` that update, or else as long as the experiment's `When` says. A trial
        `on_all_ranks` is a job, and each rank is given rank 0's result.
        """
        self.until = until
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if has_peers and not on_all_ranks:
            raise Blocked(Obstacle.SEVERAL_RANKS)
        if self._given:
            trial: Trial = pickle.loads(bytes.fromhex(self._given.pop(0)))
            return trial
        if self._has_lost_a_fork:
            raise Blocked(Obstacle.TRIAL_FAILED, FORK_LOST)
        if has_peers or not self._may_fork or accelerators.seen:
            if self._jobs_used >= MOST_TRIAL_JOBS:
                raise Blocked(Obstacle.TOO_MANY_TRIALS)
            self._begin(change)
        with _keeping_file_positions():
            return self._in_fork(change)

    def end(self, error: str = "") -> None:
        """Hand over the current trial's result. A fork exits here."""
        context, trial = self._context, self.current
        if trial is None or self.unfinished:
            return
        try:
            context.readings.flush()
            trial.events = context.recorder.events[self._first_event :]
            trial.error = error or min(context.recorder.faults, default="").partition("\n")[0]
            trial.tape_was_full = self._tape.has_gaps and bool(self._tape.listeners)
            self.unfinished = pickle.dumps(trial).hex()
            for folder in self._new_folders:
                _remove_folder(folder, ignore_errors=True)
            if self._pipe is not None:
                with open(self._pipe, "wb") as pipe:
                    pipe.write(bytes.fromhex(self.unfinished))
        finally:
            if self._pipe is not None:
                _exit_now(0)

    def _begin(self, change: Change) -> NoReturn:
        recorder = self._context.recorder
        self.current, self._first_event = Trial(), len(recorder.events)
        self._tape.has_gaps = False
        try:
            change(self.current.measured)
        except Exception as error:
            self.end(described(error))
            recorder.stop("")
        raise TrialBegins

    def _in_fork(self, change: Change) -> Trial:
        recorder, threads = self._context.recorder, torch.get_num_threads()
        thread, generators = recorder.thread, (random.getstate(), np.random.get_state())
        has_threads = _release_thread_pool()
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            recorder.thread, self._pipe = thread, writing
            random.setstate(generators[0])  # a fork is seeded anew
            np.random.set_state(generators[1])
            torch.set_num_threads(threads if has_threads else 1)
            _stop_waiting_for_threads()
            self._new_folders = _keep_folders()
            self._begin(change)
        os.close(writing)
        with open(reading, "rb") as pipe:
            result = _answer_of(child, pipe, self._patience)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        if not result:
            self._has_lost_a_fork = True
            raise Blocked(Obstacle.TRIAL_FAILED, FORK_LOST)
        trial: Trial = pickle.loads(result)
        return trial


def _answer_of(fork: int, pipe: BinaryIO, patience: float) -> bytes:
    """Empty if the fork is killed, falls idle, or is still busy after `patience` seconds."""
    used = 0.0
    for _ in range(math.ceil(patience / _POLL_SECONDS)):
        if select.select([pipe], [], [], _POLL_SECONDS)[0]:
            return pipe.read()
        before, used = used, sum(psutil.Process(fork).cpu_times()[:2])
        if used - before < _IDLE_SHARE * _POLL_SECONDS:
            break
    return b""


def _release_thread_pool() -> bool:
    """End OpenMP's threads, so that a fork can start its own. Returns whether that was possible."""
    library = ctypes.CDLL(torch._C.__file__)
    release = getattr(library, "omp_pause_resource_all", None)
    return release is not None and not release(_OPENMP_HARD_PAUSE)


def _stop_waiting_for_threads() -> None:
    """A fork has none. Loggers such as TensorBoard's would wait for theirs to empty a queue."""
    put = queue.Queue.put

    def put_at_once(self: queue.Queue[Any], item: Any, *args: Any, **options: Any) -> None:
        self.maxsize = 0
        put(self, item)

    setattr(queue.Queue, "put", put_at_once)  # noqa: B010
    setattr(queue.Queue, "join", lambda _: None)  # noqa: B010


def _keep_folders() -> list[str]:
    """A fork shares the script's folders. Keep those that exist, and list those that it makes."""
    made: list[str] = []
    make = os.mkdir

    def make_and_list(path: Any, *args: Any, **options: Any) -> None:
        make(path, *args, **options)
        if options.get("dir_fd") is None:
            made.append(os.path.abspath(path))

    def remove_if_new(path: Any, *args: Any, **options: Any) -> None:
        if os.path.abspath(path) in made:
            _remove_folder(path, *args, **options)

    setattr(os, "mkdir", make_and_list)  # noqa: B010
    setattr(shutil, "rmtree", remove_if_new)  # noqa: B010
    return made


@contextlib.contextmanager
def _keeping_file_positions() -> Iterator[None]:
    """A fork shares them, and may read on in a data file that the script holds open."""
    positions = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    yield
    for descriptor, position in positions.items():
        os.lseek(descriptor, position, os.SEEK_SET)
