"""Wraps a library's functions once the script imports it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...probe.imports import when_imported


def patch_on_import(name: str, patch: Callable[..., None], *args: Any) -> None:
    """Call `patch(module, *args)` once the module has been imported."""
    when_imported(name, lambda: patch(sys.modules[name], *args))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper(original, *args, **kwargs)` in place of `owner.name`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
