"""Turning the trace's dataclasses into JSON values and back, guided by their annotations.

A field may hold numbers, text, bytes, enums, stacks and other dataclasses, alone or nested in
tuples, lists, dicts and `X | None`.
"""

import base64
import dataclasses
import functools
from collections.abc import Callable
from enum import EnumType
from typing import Any, get_args, get_origin, get_type_hints

from buglab.trace.sites import Site, Stack

Convert = Callable[[Any], Any]


class UnknownName(Exception):
    """The file names an event, a field or an enum's value that this version does not have."""


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _unchanged(value: Any) -> Any:
    return value


def _converter(hint: Any, for_leaf: Callable[[Any], Convert | None]) -> Convert:
    """Build the conversion for a type, applying `for_leaf` to the types inside its containers."""
    if convert := for_leaf(hint):
        return convert
    origin, arguments = get_origin(hint), get_args(hint)
    parts = [_converter(argument, for_leaf) for argument in arguments]
    if origin is dict:
        key = int if arguments[0] is int else parts[0]  # JSON's keys are text
        return lambda values: {key(name): parts[1](value) for name, value in values.items()}
    if all(part is _unchanged for part in parts):
        return tuple if origin is tuple else _unchanged
    if type(None) in arguments:
        return lambda value: None if value is None else parts[0](value)
    if origin is list or ... in arguments:
        return lambda values: origin(map(parts[0], values))
    return lambda values: tuple(part(value) for part, value in zip(parts, values, strict=True))


class Encoder:
    """Turns records into JSON values. Stacks repeat on every step, so they become numbers."""

    def __init__(self) -> None:
        self._sites: dict[Site, int] = {}
        self._numbers: dict[int, int] = {}
        self._numbered: list[Stack] = []  # keeps each id above in use
        self._fields: dict[type, list[tuple[str, Convert]]] = {}
        self.stacks: list[list[int]] = []

    @property
    def sites(self) -> list[dict[str, Any]]:
        return [self.mapping(site) for site in self._sites]

    def row(self, record: Any) -> list[Any]:
        kind: type = type(record)
        if kind not in self._fields:
            hints = field_types(kind).items()
            self._fields[kind] = [(name, _converter(hint, self._for_leaf)) for name, hint in hints]
        return [convert(getattr(record, name)) for name, convert in self._fields[kind]]

    def mapping(self, record: Any) -> dict[str, Any]:
        kind: type = type(record)
        return dict(zip(field_types(kind), self.row(record), strict=True))

    def _for_leaf(self, hint: Any) -> Convert | None:
        if hint == Stack:
            return self._stack_number
        if hint is bytes:
            return lambda value: base64.b64encode(value).decode("ascii")
        if isinstance(hint, EnumType):
            return lambda member: member.value
        return self.mapping if dataclasses.is_dataclass(hint) else None

    def _stack_number(self, stack: Stack) -> int:
        number = self._numbers.get(id(stack))
        if number is None:
            number = self._numbers[id(stack)] = len(self.stacks)
            self._numbered.append(stack)
            self.stacks.append([self._sites.setdefault(site, len(self._sites)) for site in stack])
        return number


class Decoder:
    """Turns JSON values into records. It trusts numbers and text: the file has a checksum.

    `migrations` has a reader for each type that the file's format stored in another way.
    """

    def __init__(
        self, sites: list[dict[str, Any]], stacks: list[list[int]], migrations: dict[Any, Convert]
    ) -> None:
        self._stacks: list[Stack] = []
        self._leaves = {Stack: self._stacks.__getitem__, bytes: base64.b64decode, **migrations}
        self._readers: dict[tuple[type, tuple[str, ...]], Convert] = {}
        known = [self.record(Site, site) for site in sites]
        # Equal stacks become one object, which analysis then groups by identity.
        unique: dict[Stack, Stack] = {}
        for numbers in stacks:
            stack = tuple(known[number] for number in numbers)
            self._stacks.append(unique.setdefault(stack, stack))

    def record(self, kind: type, mapping: dict[str, Any]) -> Any:
        key = kind, tuple(mapping)
        if key not in self._readers:
            self._readers[key] = self.reader(kind, list(mapping))
        return self._readers[key](mapping.values())

    def reader(self, kind: type, names: list[str]) -> Convert:
        """Make the function that reads a row of these fields. The others get their defaults."""
        hints = field_types(kind)
        if unknown := [name for name in names if name not in hints]:
            raise UnknownName(f"{kind.__name__}.{unknown[0]}")
        converters = [_converter(hints[name], self._for_leaf) for name in names]
        return lambda row: kind(
            **{name: read(value) for name, read, value in zip(names, converters, row, strict=True)}
        )

    def _for_leaf(self, hint: Any) -> Convert | None:
        if hint in self._leaves:
            return self._leaves[hint]
        if isinstance(hint, EnumType):
            return functools.partial(_member, hint)
        return (
            functools.partial(self.record, hint) if hasattr(hint, "__dataclass_fields__") else None
        )


def _member(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise UnknownName(f"{kind.__name__} {value!r}") from None
