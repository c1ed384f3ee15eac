"""The ranks that are started together: what each is told, and when they are all stopped."""

import multiprocessing.spawn
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch.multiprocessing.spawn import start_processes

from buglab.execution import processes, progress, protocol
from buglab.execution.worker import unprobed
from buglab.execution.worker.lookout import TICK_SECONDS
from buglab.execution.worker.messages import mark, publish
from buglab.probe import setup

_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 0.2
# How long all the ranks that still run must have waited for one another, after which nothing can
# be on its way. Less will do once a rank has given them a reason to wait.
_DEADLOCK_SECONDS, _CAPPED_SECONDS, _FAILED_SECONDS = 2.0, 0.5, 0.1
_SETTLING_SECONDS = 1.0  # for the others to reach a collective or a failure, once one has failed
_STOPPING_SECONDS = 2.0  # for a rank to hear that it must stop


@dataclass(frozen=True)
class Rank:
    launch: int  # a script can call `mp.spawn` more than once
    number: int
    world_size: int


def torchrun_variables(rank: int, world_size: int) -> dict[str, str]:
    """The environment that torchrun gives a rank on one machine. Nothing listens at the port."""
    numbers = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), 0),
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_PORT": 29_500,
    }
    names = {"MASTER_ADDR": "127.0.0.1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    return names | {name: str(number) for name, number in numbers.items()}


class Launch:
    """A rank that has ended stays alive until all have, so that it breaks no other's connection."""

    def __init__(self, job_folder: Path, number: int, size: int) -> None:
        self._folder = protocol.launch_folder(job_folder, number)
        self._folders = [self._folder / str(rank) for rank in range(size)]
        self._processes: list[BaseProcess] = []

    def start(self, entry: Callable[[int], None], method: str, *, daemon: bool = False) -> Any:
        """Call `entry(rank)` in new processes, and return torch's `ProcessContext` of them."""
        preparation_data = multiprocessing.spawn.get_preparation_data

        def without_script(name: str) -> dict[str, Any]:
            """A rank seeds itself, and imports the script once its probe is in place."""
            data = preparation_data(name)
            left_out = ("init_main_from", setup.SPAWN_KEY)
            return {key: data[key] for key in data if not key.startswith(left_out)}

        for folder in self._folders:
            folder.mkdir(parents=True)
        multiprocessing.spawn.get_preparation_data = without_script
        try:
            with unprobed.starting_ranks():
                context = start_processes(entry, (), len(self._folders), False, daemon, method)
        except Exception:  # such as a function that cannot be pickled: the script's to handle
            processes.remove_folder(self._folder)
            raise
        finally:
            multiprocessing.spawn.get_preparation_data = preparation_data
        self._processes = context.processes
        return context

    def watch(self) -> None:
        """Wait until the ranks have all ended, or stop them once they cannot go on."""
        start, deadline = time.monotonic(), float("inf")
        while running := self._running():
            statuses = {self._status(folder) for folder in self._folders} - {None, "finished"}
            patience = _CAPPED_SECONDS if statuses else _DEADLOCK_SECONDS
            if statuses - {"capped"}:
                patience = _FAILED_SECONDS
                deadline = min(deadline, time.monotonic() + _SETTLING_SECONDS)
            ticks = min(progress.count_in(folder / protocol.WAITED_FILE) for folder in running)
            if ticks * TICK_SECONDS >= patience or time.monotonic() > deadline:
                self.stop()
                break
            # Looking takes a core from one rank, and so stalls all. A long job is in less haste.
            time.sleep(min(_POLL_SECONDS * (1 + time.monotonic() - start), _SLOWEST_POLL_SECONDS))

    def has_finished(self) -> bool:
        return all(self._status(folder) == "finished" for folder in self._folders)

    def stop(self) -> None:
        """Have each rank write its trace where it stands."""
        mark(self._folder / protocol.STOP_FILE)
        deadline = time.monotonic() + _STOPPING_SECONDS
        while running := self._running():
            is_writing = any((folder / protocol.ENDING_FILE).exists() for folder in running)
            if not is_writing and time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """Let the ranks exit."""
        mark(self._folder / protocol.RELEASE_FILE)

    def _running(self) -> list[Path]:
        for folder, process in zip(self._folders, self._processes, strict=False):
            if self._status(folder) is None and process.exitcode is not None:
                publish(folder / protocol.EXIT_CODE_FILE, str(process.exitcode))
                publish(folder / protocol.STATUS_FILE, "died")
        return [folder for folder in self._folders if self._status(folder) is None]

    @staticmethod
    def _status(folder: Path) -> str | None:
        file = folder / protocol.STATUS_FILE
        return file.read_text(encoding="ascii") if file.exists() else None


def await_release(rank_folder: Path) -> None:
    while not (rank_folder.parent / protocol.RELEASE_FILE).exists():
        time.sleep(_POLL_SECONDS)
