"""Sets the clock ahead and makes it run fast, so that every date, duration and rate changes."""

import ctypes
import datetime
import gc
import sys
import time
import timeit
import types
from collections.abc import Callable
from typing import Any

_SPEED = 1009
# This changes the year, month, day, weekday, hour and half of the day.
_AHEAD = datetime.timedelta(days=400, hours=12, minutes=31, seconds=31).total_seconds()
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")


def speed_up() -> None:
    real_time, wall = time.time, _running_fast(time.time, _AHEAD)
    fast = {}
    for name in (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS)):
        ahead = {"time": _AHEAD, "time_ns": int(_AHEAD) * 10**9}.get(name, 0)
        clock = getattr(time, name)
        fast[id(clock)] = _for_scripts(clock, _running_fast(clock, ahead))
        setattr(time, name, fast[id(clock)])
    timeit.default_timer = time.perf_counter
    # A library that is imported already, such as tqdm, holds the real clock under its own name.
    for module_name, module in list(sys.modules.items()):
        if not _is_on_real_time(module_name) and type(module) is types.ModuleType:
            names = vars(module).items()
            vars(module).update({key: fast[id(value)] for key, value in names if id(value) in fast})

    def with_fast_default(function: Callable[..., Any], given: int, now: Callable[[], Any]) -> Any:
        """These read the clock in native code, unless they are given a time."""

        def call(*args: Any) -> Any:
            is_timed = len(args) > given and args[given] is not None
            return (
                function(*args)
                if is_timed or _needs_real_time()
                else function(*args[:given], now())
            )

        return staticmethod(call)

    def local(localtime: Any = time.localtime) -> Any:
        return localtime(wall())

    for name, given, now in (
        ("localtime", 0, wall),
        ("gmtime", 0, wall),
        ("ctime", 0, wall),
        ("asctime", 0, local),
        ("strftime", 1, local),
    ):
        setattr(time, name, with_fast_default(getattr(time, name), given, now))

    def fast_now(kind: Any, tz: Any = None) -> Any:
        return kind.fromtimestamp(real_time() if _needs_real_time() else wall(), tz)

    def fast_utcnow(kind: Any) -> Any:
        return kind.fromtimestamp(wall(), datetime.UTC).replace(tzinfo=None)

    # Patch the class itself, because a subclass would break `isinstance`, pickle and pandas.
    methods = gc.get_referents(vars(datetime.datetime))[0]
    methods.update(now=classmethod(fast_now), utcnow=classmethod(fast_utcnow))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def _running_fast(clock: Callable[[], Any], ahead: float) -> Callable[[], Any]:
    start = clock()
    return lambda: start + ahead + (clock() - start) * _SPEED


def _for_scripts(clock: Callable[[], Any], fast: Callable[[], Any]) -> Callable[[], Any]:
    def read() -> Any:
        return clock() if _needs_real_time() else fast()

    # Like the built-in function, it must take no `self` when a class holds it.
    return staticmethod(read)


def _needs_real_time() -> bool:
    return _is_on_real_time(str(sys._getframe(2).f_globals.get("__name__")))


def _is_on_real_time(module: str) -> bool:
    """Python, torch and buglab keep the real clock, so that their time-outs stay the same."""
    package = module.partition(".")[0]
    # Which has no time-outs.
    is_python = package in sys.stdlib_module_names and package != "logging"
    return is_python or package in ("torch", "buglab")
