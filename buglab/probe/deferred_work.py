"""Arithmetic on copies, put off and done in batches.

Between two training steps the processor's caches lose the code that does it, and fetching that
code again costs more than the arithmetic.
"""

import collections
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from buglab.probe.recorder import Recorder

_MOST_TASKS = 48
_STORE_BYTES = 2**18
_ALIGNMENT = 64


class Backlog:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Outside the C heap, where waiting copies would count as the script's memory.
        self._store = memoryview(mmap.mmap(-1, _STORE_BYTES, flags=mmap.MAP_PRIVATE))
        self._used = 0
        self._tasks: collections.deque[tuple[Callable[..., None], Any]] = collections.deque()
        self._is_busy = False

    def add(self, task: Callable[..., None], data: bytes, *arguments: Any) -> None:
        """Calls `task(data, *arguments)`, now or later. The task must not keep the data."""
        if self._is_busy:  # a garbage collection, in the middle of the code below, led here
            self._tasks.append((task, (data, *arguments)))
            return
        self._is_busy = True
        try:
            start, end = self._used, self._used + len(data)
            if end > _STORE_BYTES or len(self._tasks) >= _MOST_TASKS:
                self._tasks.append((task, (data, *arguments)))
                self.clear()
            else:
                copy = self._store[start:end]
                copy[:] = data
                self._used = end + -end % _ALIGNMENT
                self._tasks.append((task, (copy, *arguments)))
        finally:
            self._is_busy = False

    def clear(self) -> None:
        with np.errstate(all="ignore"):  # or NumPy would warn in the script's name
            while self._tasks:
                task, arguments = self._tasks.popleft()
                try:
                    task(*arguments)
                except Exception as error:
                    self._recorder.fault(task, error)
        self._used = 0
