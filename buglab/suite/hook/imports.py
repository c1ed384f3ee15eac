"""Importing from the copy, whichever way leads to the original."""

from __future__ import annotations

import sys
from importlib.machinery import SourceFileLoader

from .places import Places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def redirect_imports(places: Places, patches: dict[str, Callable[[Any], None]]) -> None:
    """Each of `patches` is given the module of its name, once that has been imported."""

    def finder_in_copy(entry: str) -> Any:
        if (moved := places.moved(entry)) != entry:
            for hook in sys.path_hooks:
                try:
                    if hook is not finder_in_copy:
                        return hook(moved)
                except ImportError:
                    continue
        raise ImportError(entry)

    # An editable install's finder names a file, and so never asks the hook above.
    def create_module(loader: Any, spec: Any) -> Any:
        if (moved := places.moved(loader.path)) != loader.path:
            loader.path = spec.origin = moved
            spec.cached = None
            if spec.submodule_search_locations:
                folders = spec.submodule_search_locations
                spec.submodule_search_locations = [places.moved(folder) for folder in folders]
        if spec.name in patches:
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                del loader.exec_module
                execute(module)
                patches[spec.name](module)

            loader.exec_module = exec_module
        return create(loader, spec)

    create = SourceFileLoader.create_module
    SourceFileLoader.create_module = create_module  # type: ignore[method-assign, assignment]
    sys.path_hooks.insert(0, finder_in_copy)
    sys.path_importer_cache.clear()
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])
