"""A clock that runs fast, so that every printed duration and rate comes out differently."""

import datetime
import sys
import time
from collections.abc import Callable
from typing import Any

_SPEED = 1009
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")


def speed_up() -> None:
    for name in _CLOCKS:
        for variant in (name, f"{name}_ns"):
            setattr(time, variant, _fast(getattr(time, variant)))

    real = datetime.datetime
    start = real.now()

    class FastDatetime(real):  # type: ignore[valid-type,misc]
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            return real.now(tz) + (real.now() - start) * (_SPEED - 1)

    setattr(datetime, "datetime", FastDatetime)  # noqa: B010


def _fast(clock: Callable[[], Any]) -> Callable[[], Any]:
    start = clock()

    def read() -> Any:
        # Time-outs inside Python and torch must keep their length.
        caller = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        if caller in sys.stdlib_module_names or caller in ("torch", "buglab"):
            return clock()
        return start + (clock() - start) * _SPEED

    return read
