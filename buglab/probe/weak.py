"""Remembering things about the script's objects without keeping them alive."""

import weakref
from typing import Generic, TypeVar

Value = TypeVar("Value")


class WeakMap(Generic[Value]):
    """A weak dictionary keyed by identity, since tensors have no usable `==`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], Value]] = {}

    def __contains__(self, item: object) -> bool:
        return id(item) in self._entries

    def __setitem__(self, item: object, value: Value) -> None:
        key, entries = id(item), self._entries
        entries[key] = weakref.ref(item, lambda _: entries.pop(key, None)), value

    def get(self, item: object) -> Value | None:
        entry = self._entries.get(id(item))
        return None if entry is None else entry[1]

    def alive(self) -> list[object]:
        return [item for ref, _ in list(self._entries.values()) if (item := ref()) is not None]

    def discard(self, item: object) -> None:
        self._entries.pop(id(item), None)


class Numbering:
    """Numbers objects in the order in which they are met."""

    def __init__(self) -> None:
        self._numbers = WeakMap[int]()
        self._count = 0

    def __contains__(self, item: object) -> bool:
        return item in self._numbers

    def __call__(self, item: object) -> int:
        number = self._numbers.get(item)
        if number is None:
            number = self._numbers[item] = self._count
            self._count += 1
        return number
