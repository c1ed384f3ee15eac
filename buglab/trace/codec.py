"""Turning the trace's records into JSON values and back, guided by their annotations."""

import base64
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

from buglab.trace.sites import Site, Stack

Convert = Callable[[Any], Any]


class UnknownName(Exception):
    """The file names a kind of record, or a field, that this version does not have."""


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


class Encoder:
    """Stacks repeat on every step, so records refer to them by number."""

    def __init__(self) -> None:
        self._sites: dict[Site, int] = {}
        self._numbers: dict[int, int] = {}
        self._numbered: list[Stack] = []  # keeps each id above in use
        self._plans: dict[type, tuple[Convert, list[tuple[int, Convert]]]] = {}
        self.stacks: list[list[int]] = []

    @property
    def sites(self) -> list[dict[str, Any]]:
        return [self.mapping(site) for site in self._sites]

    def row(self, record: Any) -> list[Any]:
        kind: type = type(record)
        if kind not in self._plans:
            hints = field_types(kind)
            converters = enumerate(map(self._converter, hints.values()))
            self._plans[kind] = operator.attrgetter(*hints), [(i, f) for i, f in converters if f]
        values_of, converters_at = self._plans[kind]
        row = list(values_of(record))
        for index, convert in converters_at:
            row[index] = convert(row[index])
        return row

    def mapping(self, record: Any) -> dict[str, Any]:
        kind: type = type(record)
        return dict(zip(field_types(kind), self.row(record), strict=True))

    def _converter(self, hint: Any) -> Convert | None:
        if hint == Stack:
            return self._stack_number
        if hint is bytes:
            return lambda value: base64.b64encode(value).decode("ascii")
        return None

    def _stack_number(self, stack: Stack) -> int:
        number = self._numbers.get(id(stack))
        if number is None:
            number = self._numbers[id(stack)] = len(self.stacks)
            self._numbered.append(stack)
            self.stacks.append([self._sites.setdefault(site, len(self._sites)) for site in stack])
        return number


class Decoder:
    """Trusts numbers and text, which the file's checksum vouches for."""

    def __init__(self, sites: list[dict[str, Any]], stacks: list[list[int]]) -> None:
        self._stacks: list[Stack] = []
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
        return self._readers[key](list(mapping.values()))

    def reader(self, kind: type, names: list[str]) -> Callable[[list[Any]], Any]:
        """Fields that the file lacks get their defaults. The reader alters the row it is given."""
        hints = field_types(kind)
        if unknown := [name for name in names if name not in hints]:
            raise UnknownName(f"{kind.__name__}.{unknown[0]}")
        converters = enumerate(self._converter(hints[name]) for name in names)
        converters_at = [(index, convert) for index, convert in converters if convert]
        is_in_order = names == list(hints)

        def read(row: list[Any]) -> Any:
            for index, convert in converters_at:
                if row[index] is not None:
                    row[index] = convert(row[index])
            return kind(*row) if is_in_order else kind(**dict(zip(names, row, strict=True)))

        return read

    def _converter(self, hint: Any) -> Convert | None:
        """None where JSON's own value will do."""
        origin, arguments = get_origin(hint), get_args(hint)
        if hint == Stack:
            return self._stacks.__getitem__
        if hint is bytes:
            return base64.b64decode
        if dataclasses.is_dataclass(hint) and isinstance(hint, type):
            return functools.partial(self.record, hint)
        if type(None) in arguments:
            return self._converter(arguments[0])
        if origin in (tuple, list) and (item := self._converter(arguments[0])):
            return lambda values: origin(map(item, values))
        return tuple if origin is tuple else None
