"""Arithmetic on copies, put off and done in batches.

Between two training steps the processor's caches lose the code that does it, and fetching that
code again costs more than the arithmetic.
"""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from buglab.probe.recorder import Recorder


class Backlog:
    def __init__(self, recorder: Recorder, length: int) -> None:
        self._recorder, self._length = recorder, length
        self._tasks: collections.deque[tuple[Callable[..., None], Any]] = collections.deque()

    def add(self, task: Callable[..., None], *arguments: Any) -> None:
        self._tasks.append((task, arguments))
        if len(self._tasks) > self._length:
            self.clear()

    def clear(self) -> None:
        with np.errstate(all="ignore"):  # or NumPy would warn in the script's name
            while self._tasks:
                task, arguments = self._tasks.popleft()
                try:
                    task(*arguments)
                except Exception as error:
                    self._recorder.fault(task, error)
