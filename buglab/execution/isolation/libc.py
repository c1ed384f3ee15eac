"""Calls the Linux functions that `os` lacks."""

import ctypes
import functools
import os


def call(name: str, *arguments: object) -> int:
    """Raises `OSError` as the functions of `os` do."""
    words = (ctypes.c_long(item) if isinstance(item, int) else item for item in arguments)
    result: int = getattr(_library(), name)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
