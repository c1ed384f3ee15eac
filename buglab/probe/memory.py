"""Measuring the memory that the script holds: the heap and the GPUs, without buglab's own share.

What torch and Python allocate on first use stays in a reading. An edit that moves a call can move
such an allocation, so a mutant that changes nothing may differ from its reference by some 10 kB.
"""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from types import CodeType

import psutil
import torch

from buglab.probe import accelerators
from buglab.trace.events import Checkpoint, Event, Update

_SMALL_OBJECT = 512  # up to this size, Python allocates from arenas of its own, outside the heap


class ScriptMemory:
    """Reads the bytes that the script holds, or None in a job that does not measure memory."""

    def __init__(self, events: list[Event], is_measured: bool) -> None:
        self._events, self._is_measured = events, is_measured
        self._seen_events = self._own_on_host = 0
        self._traced: set[int] = set()

    def read(self) -> int | None:
        """On the host and on the GPUs together: a kept graph has its nodes on the host."""
        return self._on_host() + (self.on_gpu() or 0) if self._is_measured else None

    def on_gpu(self) -> int | None:
        return accelerators.cuda_bytes() if self._is_measured else None

    def traced(self, code: CodeType) -> None:
        """Leave out the table of lines that Python keeps for each function that was traced."""
        if self._is_measured and id(code) not in self._traced:
            self._traced.add(id(code))
            size = max(end for _, end, _ in code.co_lines())  # as long as its bytecode
            self._own_on_host += size if size > _SMALL_OBJECT else 0

    def _on_host(self) -> int:
        new = self._events[self._seen_events :]
        if not self._seen_events or any(map(_leaves_garbage, new)):
            gc.collect()
        self._seen_events += len(new)
        mallinfo2 = _mallinfo2()
        if mallinfo2 is None:
            return psutil.Process().memory_info().rss
        self._own_on_host += sum(
            size
            for event in new
            for value in gc.get_referents(event)
            if type(value) in (str, bytes, dict, list, tuple)
            and (size := sys.getsizeof(value)) > _SMALL_OBJECT
            and value is not event.stack  # which events share
        )
        del new
        info = mallinfo2()
        in_use = int(info.uordblks + info.hblkhd) - _mkl_workspaces()
        return in_use - self._own_on_host - sum(map(sys.getsizeof, (self._events, self._traced)))


def _leaves_garbage(event: Event) -> bool:
    """Start-up and pickling leave unreachable cycles. Collecting at every update would be slow."""
    return type(event) is Checkpoint or (type(event) is Update and event.step == 1)


def source() -> str:
    """Name what is read on this machine."""
    host = "resident set" if _mallinfo2() is None else "C heap"
    return f"CUDA allocator and {host}" if accelerators.uses_cuda() else host


def _mkl_workspaces() -> int:
    """The bytes that MKL keeps for later matrix products, as CUDA's allocator keeps a cache."""
    mem_stat = _mkl_mem_stat()
    return 0 if mem_stat is None else mem_stat(ctypes.byref(ctypes.c_int()))


@functools.cache
def _mkl_mem_stat() -> Callable[[object], int] | None:
    function = getattr(ctypes.CDLL(torch._C.__file__), "mkl_serv_mem_stat", None)
    if function is not None:
        function.restype = ctypes.c_int64
    return function


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _mallinfo2() -> Callable[[], _MallocInfo] | None:
    try:
        function = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        return None
    function.restype = _MallocInfo
    return function
