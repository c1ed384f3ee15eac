"""A clock that runs fast, so that every printed duration and rate comes out differently."""

import ctypes
import datetime
import gc
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

_SPEED = 1009
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")


def speed_up() -> None:
    for name in _CLOCKS:
        for variant in (name, f"{name}_ns"):
            setattr(time, variant, _fast(getattr(time, variant)))
    timeit.default_timer = time.perf_counter

    now = datetime.datetime.now
    real_now = vars(datetime.datetime)["now"]
    start = now()

    def fast_now(kind: Any, tz: Any = None) -> Any:
        ahead = datetime.timedelta() if _needs_real_time() else (now() - start) * (_SPEED - 1)
        return real_now(kind, tz) + ahead

    # In the class itself: a subclass in its place would break `isinstance`, pickle and pandas.
    gc.get_referents(vars(datetime.datetime))[0]["now"] = classmethod(fast_now)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def _fast(clock: Callable[[], Any]) -> Callable[[], Any]:
    start = clock()

    def read() -> Any:
        return clock() if _needs_real_time() else start + (clock() - start) * _SPEED

    # Like the built-in function, it must take no `self` when a class holds it.
    return staticmethod(read)


def _needs_real_time() -> bool:
    """Whether Python, torch or buglab reads the clock: their time-outs must keep their length."""
    caller = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
    return caller in sys.stdlib_module_names or caller in ("torch", "buglab")
