"""Bytes in use: CUDA's allocator where the script uses it, and otherwise the C heap."""

import ctypes
import functools
from collections.abc import Callable

import psutil
import torch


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


def source() -> str:
    if torch.cuda.is_initialized():
        return "CUDA allocator"
    return "resident set" if _mallinfo2() is None else "C heap"


def bytes_in_use() -> int:
    if torch.cuda.is_initialized():
        # What `memory_allocated` gives, for every device, without flattening a hundred statistics.
        count = len(torch.cuda.default_generators)
        devices = map(torch.cuda.memory_stats_as_nested_dict, range(count))
        return sum(int(stats["allocated_bytes"]["all"]["current"]) for stats in devices)
    mallinfo2 = _mallinfo2()
    if mallinfo2 is None:
        return psutil.Process().memory_info().rss
    info = mallinfo2()
    return int(info.uordblks + info.hblkhd)
