"""Replaces the file functions in every module that imported them before the job began."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from buglab.execution.isolation import real

# These also keep file functions in classes and default arguments. Searching every module that
# deeply would cost more than a short job takes.
_SEARCHED_DEEPLY = ("glob", "pathlib", "pathlib._local", "shutil", "tempfile")


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Like a built-in function, it is pickled by name and takes no `self` inside a class."""

    def __reduce__(self) -> str:
        return self.__name__


class Bindings:
    """Every reference to the real functions.

    Finding them is slow, so it is a separate step: the server searches once for all its workers.
    """

    def __init__(self, originals: Iterable[Any]) -> None:
        self._originals = {id(original): original for original in originals}
        self._searched_count = 0
        self._last_searched = ""
        self._items: list[tuple[dict[Any, Any], Any]] = []
        self._class_attributes: list[tuple[type, str]] = []
        self._with_defaults: list[FunctionType] = []

    def search_new_modules(self) -> None:
        for name, module in self._take_new_modules():
            if issubclass(type(module), ModuleType) and module is not real:
                # Not vars(), which would wake a lazily loaded module.
                self._search_table(object.__getattribute__(module, "__dict__"))
                if name in _SEARCHED_DEEPLY:
                    self._search_definitions(module)

    def replace(self, replacements: Mapping[Any, Any]) -> None:
        """`replacements` maps each real function or class to its replacement."""
        self.search_new_modules()
        # np.loadtxt and np.savetxt pick their `open` from a table.
        openers = getattr(sys.modules.get("numpy.lib._datasource"), "_file_openers", None)
        self._search_table(getattr(openers, "_file_openers", {}))
        by_id = {id(original): _named_like(original, new) for original, new in replacements.items()}
        for table, key in self._items:
            if id(table.get(key)) in by_id:
                table[key] = by_id[id(table[key])]
        for owner, name in self._class_attributes:
            if id(getattr(owner, name)) in by_id:
                setattr(owner, name, by_id[id(getattr(owner, name))])
        for function in self._with_defaults:
            defaults = function.__defaults__ or ()
            function.__defaults__ = tuple(by_id.get(id(value), value) for value in defaults)
        # shutil asks these sets what a function can do.
        for supported in (
            os.supports_dir_fd,
            os.supports_effective_ids,
            os.supports_fd,
            os.supports_follow_symlinks,
        ):
            supported.update(
                [by_id[id(function)] for function in supported if id(function) in by_id]
            )

    def _take_new_modules(self) -> list[tuple[str, ModuleType]]:
        """The modules not yet searched. In a fork, touching an older one copies its memory."""
        count = len(sys.modules)
        added = max(count - self._searched_count, 0)
        modules = list(itertools.islice(reversed(sys.modules.items()), added + 1))
        newest = modules[0][0]
        if modules.pop()[0] != self._last_searched or count < self._searched_count:
            modules = list(sys.modules.items())  # The first search, or some have been removed.
        self._searched_count, self._last_searched = count, newest
        return modules

    def _holds_original(self, values: Iterable[Any]) -> bool:
        return not self._originals.keys().isdisjoint(map(id, values))

    def _search_table(self, table: dict[Any, Any]) -> None:
        if self._holds_original(table.values()):
            self._items += [(table, key) for key in table if id(table[key]) in self._originals]

    def _search_definitions(self, module: ModuleType) -> None:
        for owner, name, value in _definitions_in(module):
            if isinstance(owner, type) and id(value) in self._originals:
                self._class_attributes.append((owner, name))
            elif isinstance(value, FunctionType) and self._holds_original(value.__defaults__ or ()):
                self._with_defaults.append(value)


def _definitions_in(module: ModuleType) -> Iterator[tuple[object, str, object]]:
    """Owner, name and value of all that the module and its own classes hold."""
    for name, value in vars(module).items():
        yield module, name, value
        if isinstance(value, type) and value.__module__ == module.__name__:
            for attribute, member in vars(value).items():
                yield value, attribute, member.__func__ if type(member) is staticmethod else member


def _named_like(original: Any, replacement: Callable[..., Any]) -> Any:
    if isinstance(replacement, type):
        return replacement
    builtin = _Builtin(replacement)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(builtin, attribute, getattr(original, attribute))
    return builtin
